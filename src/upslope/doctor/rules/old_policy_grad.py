"""Finds a PPO ratio whose old log-probability has kept its graph.

The ratio is exp(log π − log π_old), or π / π_old. Its subtraction or division is the *comparison*,
and the two operands of that are its *sides*. If gradients reach the same layers through both
sides, they are opposite, and cancel. An *op* is one recorded torch call with its result.
"""

import numpy as np

from upslope.doctor.analysis.batches import LossBatch
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.trace import Array, Backward, Op
from upslope.doctor.edits.gradients import detach
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule
from upslope.portable.wording import counted


def check(facts: Facts) -> Result:
    """Report the first ratio that trains the policy through both of its sides."""
    ratios = 0
    for batch in facts.batches:
        for comparison in batch.surrogate.ratios.values():
            if _trains_both_sides(batch, comparison):
                return _cancelling_fault(batch.backward, comparison)
            ratios += 1
    return Pass(
        measured=f"in {counted(ratios, 'ratio')}, the policy gets its gradient through one side "
        "only",
        evidence={"ratios": ratios},
    )


def _trains_both_sides(batch: LossBatch, comparison: Op) -> bool:
    """Tell whether both sides hold log-probabilities whose gradients reach the same layers."""
    sides = comparison.parents
    made_from_log_probs = batch.surrogate.scored
    if len(sides) != 2 or not made_from_log_probs.issuperset(sides):
        return False
    # The old side may keep its graph without harm, if it comes from a copy that is never stepped.
    # An op's `live_layers` are the nearest layers that its gradient would reach.
    return not sides[0].live_layers.isdisjoint(sides[1].live_layers)


def _cancelling_fault(backward: Backward, comparison: Op) -> Fault:
    """Describe how little is left of the two sides' gradients g: |Σ g| / Σ |g|."""
    sides = comparison.parents
    net = 0
    gross = 0
    for side in sides:
        gradient = _log_prob_gradient(backward, side, holds_probabilities=comparison.name == "div")
        net += gradient.sum()
        gross += np.abs(gradient).sum()
    net_over_gross = float(abs(net) / gross) if gross else 0.0

    # The operand that was made first is not always the old policy's: a script may call
    # `torch.stack(old_log_probs)` after it has computed the new log-probabilities. So the old
    # operand is recognized by when the network ran for it.
    earlier_side = min(sides, key=lambda side: side.time)
    old_side = min(sides, key=_forward_pass_time)
    return Fault(
        message="the policy gradient cancels itself",
        measured="gradients flow through the old probabilities as well as the new, and sum to "
        f"{net_over_gross:.1g} of their size",
        evidence={"net_over_gross": net_over_gross},
        sites=[comparison.site, earlier_side.site],
        edits=[detach([(comparison, old_side)])],
    )


def _log_prob_gradient(backward: Backward, side: Op, *, holds_probabilities: bool) -> Array:
    """Return ∂loss/∂log π at one side, or a zero if that was not recorded."""
    gradient = backward.gradient(side)
    values = side.value
    if gradient is None or values is None:
        return np.zeros(1)
    if holds_probabilities:
        return np.asarray(gradient * values)  # ∂loss/∂log π = π · ∂loss/∂π
    return gradient


def _forward_pass_time(side: Op) -> int:
    """Return when the network computed a side, which may have been stacked or indexed later."""
    history = ancestors([side], through=lambda op: op.requires_grad)
    return min(op.time for op in history if op.layer_call)


RULE = Rule(
    name="old-policy-grad",
    family="Gradients",
    tier="sampling",
    needs=(needs.ratio,),
    summary="Old log-probabilities keep their graph",
    verified="no gradient flows through a ratio's denominator",
    measures="The gradients that reach the two sides of PPO's ratio, and what is left of them "
    "when they are added.",
    why="The old probability is meant to be a constant. If it keeps its graph, the ratio's "
    "denominator is trained too, and on fresh data its gradient is exactly the opposite of the "
    "numerator's. The policy stands still.",
    fix="Detach the old log-probability when you store it, or act under `torch.no_grad()`.",
    bad="old_log_probs.append(dist.log_prob(action))",
    good="old_log_probs.append(dist.log_prob(action).detach())",
    check=check,
)
