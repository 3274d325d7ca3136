"""Dropout or batch norm makes acting and learning disagree."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.consistency import consistency
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.replay import Replay
from upslope.doctor.analysis.trace import Op
from upslope.doctor.edits import network
from upslope.doctor.edits.edit import Edits
from upslope.doctor.rules import needs
from upslope.doctor.rules.policy_mismatch import agreement
from upslope.doctor.rules.rule import Fault, Result, Rule, Skip


def check(facts: Facts) -> Result:
    if facts.replay:
        return _in_values(facts, facts.replay)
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
        edits=_edits(found.noise),
    )


def _edits(noise: list[Op]) -> list[Edits]:
    drops = [op for op in noise if "dropout" in op.name]
    return [network.remove_layers(drops) if drops else network.normalize_each_row(noise)]


def _in_values(facts: Facts, replay: Replay) -> Result:
    """Dropout in the estimates alone only regularizes them."""
    acting = [call for calls in list(facts.play.calls.values())[-1:] for call in calls]
    for passes, what in (
        (acting, "chooses the actions"),
        ([replay.ours[-1].target], "makes the targets"),
    ):
        behind = list(ancestors(passes, lambda op: bool(op.layers)))
        drops = [
            op for op in behind if (op.arguments.dropout_share or 0) >= thresholds.HEAVY_DROPOUT
        ]
        norms = [
            op for op in behind if op.arguments.uses_batch_statistics and not facts.play.improves
        ]
        if drops or norms:
            return Fault(
                f"{'dropout' if drops else 'batch norm'} is in training mode while the network "
                f"{what}",
                f"each pass drops {drops[0].arguments.dropout_share:.0%} of a layer's units "
                "at random"
                if drops
                else "each row's value depends on its batch, and the returns are not rising",
                {"dropped": drops[0].arguments.dropout_share if drops else 0},
                [op.origin for op in drops or norms],
                severity="warning",
                fix="Remove the layer, or call `eval()` for acting and on the target network.",
                edits=_edits(drops or norms),
            )
    return Skip("nothing is in training mode while acting or in the targets", applies=False)


RULE = Rule(
    name="train-mode-noise",
    family="Shapes",
    tier="sampling",
    needs=(needs.objective,),
    summary="Dropout or batch norm makes acting and learning disagree",
    verified="the network gives one answer for one state",
    measures="The policy's output for the same input and the same weights, when acting and when "
    "learning. In a value-based script, whether batch norm, or a dropout of 10% or more, is on "
    "while acting, or in the targets.",
    why="The loss must use the probabilities that the actions were drawn from. Dropout draws a "
    "new mask in each pass, and batch norm mixes the rows of a batch, so learning sees another "
    "policy than the one that acted.",
    fix="Remove the layer. If you need normalization, `nn.LayerNorm` treats every state alike.",
    bad="nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5), nn.ReLU(), nn.Linear(64, 2))",
    good="nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))",
    check=check,
    repair_removes_subject=True,
)
