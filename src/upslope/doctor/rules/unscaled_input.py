"""Inputs are far from unit scale."""

import numpy as np

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.rules.rule import Fault, Results, Rule, Skip

LARGE = 25
SMALL = 0.02


def check(facts: Facts) -> Results:
    early = facts.trained_steps[:1000].tolist() or range(min(1000, len(facts.steps)))
    inputs = [read for index in early if (read := facts.inputs[index]) is not None]
    inputs = [read for read in inputs if read.shape == inputs[0].shape]
    entries = facts.graph.entries[facts.policy_calls[0]] if facts.policy_calls else ()
    if len(inputs) < 10 or not entries or entries[0].details["indices"]:
        yield Skip("the network's inputs are indices, or too few were seen")
        return
    values = np.array(inputs).reshape(len(inputs), -1)
    sizes, largest = np.sqrt((values**2).mean(axis=0)), float(np.abs(values).max())
    made = [op.site for op in ancestors(entries[0].parents[:1]) if op.name != "parameter"]
    if sizes.max() > LARGE or 0 < largest < SMALL:
        yield Fault(
            f"the network's inputs are far too {'large' if largest > 1 else 'small'}",
            f"they reach {largest:.3g}, and the largest feature is typically {sizes.max():.3g}",
            {"largest": largest, "typical": float(sizes.max())},
            [*made[:4], entries[0].site],
            severity="warning",
        )


RULE = Rule(
    name="unscaled-input",
    family="Numerics",
    summary="Inputs are far from unit scale",
    verified="the network's inputs are near unit scale",
    measures="The size of the numbers that enter the policy's first layer, against limits of 25 "
    "for a feature's root mean square and 0.02 for the largest value.",
    why="Initial weights and learning rates assume inputs of about 1. With inputs in the "
    "hundreds, the policy starts out nearly certain, units saturate, and each step moves the "
    "outputs far too much. Tiny inputs leave it unable to tell states apart.",
    fix="Divide pixels by 255, once. Scale other features by their range or by running "
    "statistics, and one-hot encode indices.",
    bad="logits = net(torch.from_numpy(frames).float())",
    good="logits = net(torch.from_numpy(frames).float() / 255)",
    check=check,
)
