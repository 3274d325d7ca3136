"""A NaN or an infinity reaches the loss or the weights."""

from itertools import islice

import numpy as np

from upslope.doctor.analysis import probabilities
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.trace import Op, Site, unpacked
from upslope.doctor.edits import expressions
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule
from upslope.text import counted

_LAST_OPS = 50
_CAUSES = ("squash", "step-too-large", "unscaled-input", "double-softmax", "reward-scale")


def check(facts: Facts) -> Result:
    spoiled = next(
        (
            b
            for b in facts.trace.backwards
            if not np.isfinite(sum(b.gradient_sizes.values())) or any(map(_broken, b.losses))
        ),
        None,
    )
    # A NaN that reaches no loss matters only if it ends the script.
    last = islice(reversed(facts.graph.ops.values()), _LAST_OPS)
    ending = [op for op in last if op.layers and _has_nan(op)]
    start = next(filter(_broken, spoiled.losses), None) if spoiled else next(reversed(ending), None)
    if start is not None and (spoiled or _is_the_first_nan(facts, start)):
        op = _origin(start)
        sites = [op.site]
        what = f"`{op.name}` makes it from finite inputs"
        if not op.parents or op.enters_network:
            errors = [error for error in facts.trace.numpy_errors if error.time < op.time]
            paid = [
                step
                for step in facts.steps
                if not np.isfinite(step.reward)
                or (
                    step.after
                    and step.after.values is not None
                    and not np.isfinite(step.after.values).all()
                )
            ]
            sites = [*(each.site for each in errors[-1:] or paid[:1]), op.site]
            what = (
                f"NumPy reports {errors[-1].kind}"
                if errors
                else "it comes from the env"
                if paid
                else "it enters torch here"
            )
        return _fault(facts, op.time, "NaN" if _has_nan(op) else "an infinity", what, sites)
    if spoiled:
        # The loss is finite, so some operation's derivative is not.
        bad = [
            op
            for op in spoiled.reached
            if (g := spoiled.gradient(op)) is not None and not np.isfinite(g).all()
        ]
        users = [op for op in spoiled.reached if bad and bad[-1] in op.parents]
        what = (
            f"the loss is finite, but the derivative of `{users[0].name}` is not"
            if users
            else "the loss is finite, but its gradient is not"
        )
        return _fault(
            facts, spoiled.time, "NaN", what, [*(op.site for op in users[:1]), spoiled.site]
        )
    passes = len(facts.trace.backwards)
    return needs.gradients(facts) or Pass(
        f"all was finite in {counted(passes, 'backward pass', 'backward passes')}",
        {"backward_passes": passes},
    )


def _fault(facts: Facts, time: int, kind: str, what: str, sites: list[Site | None]) -> Fault:
    updates = facts.version(time)
    return Fault(
        f"{kind} first appears here, and spoils the training",
        f"after {updates} gradient steps, {what}",
        {"gradient_steps": updates},
        sites,
        caused_by=_CAUSES,
        edits=[expressions.avoid_singularity(site) for site in sites[:1]],
    )


def _is_the_first_nan(facts: Facts, op: Op) -> bool:
    return op is next(each for each in facts.graph.ops.values() if each.layers and _has_nan(each))


def _has_nan(op: Op) -> bool:
    return (
        op.packed is not None
        and op.packed.kind == "f"
        and bool(np.isnan(unpacked(op.packed)).any())
    )


def _broken(op: Op) -> bool:
    return op.packed is not None and not np.isfinite(unpacked(op.packed)).all()


def _origin(op: Op) -> Op:
    while True:
        # Values too large to have been kept are looked through.
        behind = ancestors(op.parents, lambda each: each.packed is None)
        broken = [each for each in behind if _broken(each)]
        masks = {
            each
            for each in broken
            if not _has_nan(each) and probabilities.behind(each, "masked_fill", "where")
        }
        earlier = [each for each in broken if each not in masks]
        if not earlier:
            return op
        op = min(earlier, key=lambda each: each.time)


RULE = Rule(
    name="non-finite",
    family="Numerics",
    tier="general",
    needs=(),
    summary="A NaN or an infinity reaches the loss or the weights",
    verified="every loss and gradient is finite",
    measures="The first loss, gradient or output that is not finite, traced back to the operation "
    "that made it. A `-inf` that masks a logit is fine.",
    why="One NaN in a loss becomes a NaN in every weight after one step, and nothing recovers "
    "from that. The usual sources are the logarithm of zero, a deviation of zero or of one "
    "number, and the inverse of a saturated tanh.",
    fix="Keep the operation away from its singular point: use `log_softmax`, add `1e-8` to a "
    "deviation before dividing, and bound what you exponentiate.",
    bad="returns = (returns - returns.mean()) / returns.std()",
    good="returns = (returns - returns.mean()) / (returns.std(unbiased=False) + 1e-8)",
    check=check,
)
