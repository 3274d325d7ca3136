"""Finds an activation that keeps a critic's or a Q network's values from reaching their targets.

A *regression* is a loss that trains values toward targets. The check takes the torch call that
gives the values, and if that has a bounded range, as a sigmoid does, counts the targets outside it.
"""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.estimates import BOUNDS, Estimates, find_estimates
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip

_PASSES_READ = 60
"""How many of a policy gradient's backward passes are searched for regressions."""


def check(facts: Facts) -> Result:
    """Check that the targets lie within the range of the value network's last activation."""
    regressions = _value_regressions(facts)
    if not regressions:
        return Skip("no regression of values could be read")
    network_output = regressions[0].outputs[0]
    last_call = network_output.op  # It is the activation, if the network ends in one.
    # Each error is the target minus the value.
    targets = np.concatenate([regression.values + regression.errors for regression in regressions])
    if last_call.name not in BOUNDS or not len(targets):
        return Pass(
            measured=f"no activation bounds the values, in {len(targets):,} rows",
            evidence={"rows": len(targets)},
        )

    low, high = BOUNDS[last_call.name]
    is_outside = (targets < low - thresholds.RECOMPUTED) | (targets > high + thresholds.RECOMPUTED)
    share = float(is_outside.mean())
    measured = (
        f"`{last_call.name}` keeps them from {low:g} to {high:g}, and {share:.0%} of "
        f"{len(targets):,} targets lie outside"
    )
    # A softmax also ties the values to each other, which is wrong whatever the targets are.
    if share < thresholds.DISAGREEING and "softmax" not in last_call.name:
        return Pass(measured=measured, evidence={"outside": share})
    return Fault(
        message="the values cannot reach their targets",
        measured=measured,
        evidence={"outside": share},
        sites=[last_call.origin, last_call.site],
    )


def _value_regressions(facts: Facts) -> list[Estimates]:
    """Return the regressions of a value-based script's network, or else of the critic."""
    if facts.replay:
        return facts.replay.audited_regressions
    regressions = []
    for backward in facts.trace.backwards[:_PASSES_READ]:
        for regression in find_estimates(facts.graph, facts.outputs, backward):
            if regression.network <= facts.critic:
                regressions.append(regression)
    return regressions


RULE = Rule(
    name="value-range",
    family="Numerics",
    tier="returns",
    needs=(needs.values, needs.gradients),
    summary="An activation keeps the estimates from ever reaching their targets",
    verified="the values can reach their targets",
    measures="The range of any activation after a critic's or a Q network's last layer, against "
    "the targets that it is trained toward.",
    why="A value is a sum of rewards, of any size and sign. Behind a sigmoid, a tanh, a softmax or "
    "a ReLU it is pushed to the bound, where all states and actions look alike and no gradient is "
    "left.",
    fix="End the network with its linear layer.",
    bad="return F.softmax(self.q_values(hidden), dim=-1)",
    good="return self.q_values(hidden)",
    check=check,
)
