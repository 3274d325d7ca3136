"""Dropout or batch norm makes acting and learning disagree."""

import numpy as np

from upslope.doctor.analysis.consistency import consistency
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.rules import needs
from upslope.doctor.rules.policy_mismatch import agreement
from upslope.doctor.rules.rule import Fault, Result, Rule, Skip


def check(facts: Facts) -> Result:
    found = consistency(facts)
    if not found.noise:
        return Skip("the policy has no dropout or batch norm in training mode", applies=False)
    if not found.other_outputs:
        return agreement(found)
    gap = float(np.median([pair.output_gap for pair in found.other_outputs]))
    first = found.noise[0]
    return Fault(
        f"{first.name.replace('_', ' ')} changes the policy between acting and learning",
        f"for the same state and weights, the outputs differ by {gap:.0%} of their size",
        {"relative_gap": gap},
        [op.origin for op in found.noise],
    )


RULE = Rule(
    name="train-mode-noise",
    family="Shapes",
    tier="sampling",
    needs=(needs.log_probs,),
    summary="Dropout or batch norm makes acting and learning disagree",
    verified="the network gives one answer for one state",
    measures="The policy's output for the same input and the same weights, when acting and when "
    "learning.",
    why="The loss must use the probabilities that the actions were drawn from. Dropout draws a "
    "new mask in each pass, and batch norm mixes the rows of a batch, so learning sees another "
    "policy than the one that acted.",
    fix="Remove the layer. If you need normalization, `nn.LayerNorm` treats every state alike.",
    bad="nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5), nn.ReLU(), nn.Linear(64, 2))",
    good="nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))",
    check=check,
)
