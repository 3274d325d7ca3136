"""Old log-probabilities keep their graph."""

import numpy as np

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.trace import Array, Backward, Op
from upslope.doctor.edits import expressions
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule
from upslope.text import counted


def check(facts: Facts) -> Result:
    for batch in facts.batches:
        backward = batch.backward
        for comparison in batch.surrogate.ratios.values():
            sides = comparison.parents
            if len(sides) != 2 or not all(side in batch.surrogate.scored for side in sides):
                continue
            if not sides[0].live_layers & sides[1].live_layers:  # A copy that is never stepped.
                continue
            pulls = [_pull(backward, side, comparison.name == "div") for side in sides]
            gross = sum(np.abs(pull).sum() for pull in pulls)
            share = float(abs(sum(pull.sum() for pull in pulls)) / gross) if gross else 0.0
            return Fault(
                "the policy gradient cancels itself",
                "gradients flow through the old probabilities as well as the new, and sum to "
                f"{share:.1g} of their size",
                {"net_over_gross": share},
                [comparison.site, min(sides, key=lambda side: side.time).site],
                edits=[expressions.detach([(comparison, min(sides, key=_first_pass))])],
            )
    ratios = sum(len(batch.surrogate.ratios) for batch in facts.batches)
    return Pass(
        f"in {counted(ratios, 'ratio')}, the policy gets its gradient through one side only",
        {"ratios": ratios},
    )


def _first_pass(side: Op) -> int:
    """When the network made it. It may have been stacked or indexed much later."""
    return min(op.time for op in ancestors([side], lambda op: op.requires_grad) if op.layer_call)


def _pull(backward: Backward, side: Op, probability: bool) -> Array:
    """The gradient by the log-probability."""
    gradient, values = backward.gradient(side), side.value
    if gradient is None or values is None:
        return np.zeros(1)
    return np.asarray(gradient * values if probability else gradient)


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
