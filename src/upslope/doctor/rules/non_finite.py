"""Finds a NaN or an infinity that reaches the loss or the weights, and traces it to its source.

An *op* is one recorded torch call with its result, and its *parents* are the ops that it read. The
check takes the first backward pass whose loss or gradient is not finite, and walks back through
the parents to the op that first went wrong.
"""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from upslope.doctor.analysis import probabilities
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.steps import ObservedStep
from upslope.doctor.analysis.trace import Backward, Op, Site, unpacked
from upslope.doctor.edits.numerics import avoid_singularity
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule
from upslope.portable.wording import counted

_LAST_OPS = 50
"""A NaN that first appears within this many ops of the end is taken to have ended the script."""
_CAUSES = ("squash", "step-too-large", "unscaled-input", "double-softmax", "reward-scale")
"""The rules whose faults would explain this one."""


def check(facts: Facts) -> Result:
    """Report the first loss or gradient that is not finite, or a NaN that ended the script."""
    for backward in facts.trace.backwards:
        for loss in backward.losses:
            if _is_non_finite(loss):
                return _value_fault(facts, _trace_to_source(loss))
        if not np.isfinite(sum(backward.gradient_sizes.values())):
            return _gradient_fault(facts, backward)

    # A NaN that reaches no loss matters only if it ends the script.
    if fatal_nan := _find_fatal_nan(facts):
        return _value_fault(facts, _trace_to_source(fatal_nan))

    if skip := needs.gradients(facts):
        return skip
    passes = len(facts.trace.backwards)
    return Pass(
        measured=f"all was finite in {counted(passes, 'backward pass', 'backward passes')}",
        evidence={"backward_passes": passes},
    )


def _find_fatal_nan(facts: Facts) -> Op | None:
    """Return the first op that holds a NaN from a network, if the script stopped soon after it."""
    ops = facts.graph.ops.values()
    last_ops = list(islice(reversed(ops), _LAST_OPS))
    if _first_network_nan(last_ops) is None:  # Most scripts have none, and need no full search.
        return None
    first_nan = _first_network_nan(ops)
    if first_nan in last_ops:
        return first_nan
    return None


def _first_network_nan(ops: Iterable[Op]) -> Op | None:
    """Return the first of these ops that comes from a network's layers and holds a NaN."""
    for op in ops:
        if op.layers and _has_nan(op):
            return op
    return None


def _trace_to_source(op: Op) -> Op:
    """Follow a NaN or an infinity back through the torch calls, and return the one that made it.

    Logits such as `logits.masked_fill(illegal, -inf)` are infinite on purpose, so the search does
    not follow them.
    """
    while True:
        spoiled_inputs = []
        # If the recorder did not keep an input's values, the search goes on to that input's own.
        for earlier in ancestors(op.parents, through=lambda ancestor: ancestor.packed is None):
            if _is_non_finite(earlier) and not _is_masked_logits(earlier):
                spoiled_inputs.append(earlier)
        if not spoiled_inputs:
            return op
        op = min(spoiled_inputs, key=lambda spoiled: spoiled.time)


def _value_fault(facts: Facts, source: Op) -> Fault:
    """Describe the first op whose value is not finite.

    If that op reads data from outside torch, the value may have come from NumPy or from the env.
    """
    numpy_errors = [error for error in facts.trace.numpy_errors if error.time < source.time]
    reads_outside_data = not source.parents or source.enters_network
    if not reads_outside_data:
        explanation = f"`{source.name}` makes it from finite inputs"
        sites = [source.site]
    elif numpy_errors:
        explanation = f"NumPy reports {numpy_errors[-1].kind}"
        sites = [numpy_errors[-1].site, source.site]
    elif env_step := _first_non_finite_step(facts):
        explanation = "it comes from the env"
        sites = [env_step.site, source.site]
    else:
        explanation = "it enters torch here"
        sites = [source.site]
    kind = "NaN" if _has_nan(source) else "an infinity"
    return _fault(facts, source.time, kind, explanation, sites)


def _first_non_finite_step(facts: Facts) -> ObservedStep | None:
    """Return the first env step that gave a reward or an observation that is not finite."""
    for step in facts.steps:
        if not np.isfinite(step.reward):
            return step
        if step.after is None or step.after.values is None:
            continue
        if not np.isfinite(step.after.values).all():
            return step
    return None


def _gradient_fault(facts: Facts, backward: Backward) -> Fault:
    """Describe a backward pass whose loss is finite, so that some op's derivative is not."""
    culprit = _find_singular_op(backward)
    if culprit:
        explanation = f"the loss is finite, but the derivative of `{culprit.name}` is not"
        sites = [culprit.site, backward.site]
    else:
        explanation = "the loss is finite, but its gradient is not"
        sites = [backward.site]
    return _fault(facts, backward.time, "NaN", explanation, sites)


def _find_singular_op(backward: Backward) -> Op | None:
    """Return the op nearest the loss that sent back a gradient that is not finite."""
    last_spoiled = None
    for op in backward.reached:  # They are in the order of running, so the loss comes last.
        gradient = backward.gradient(op)
        if gradient is not None and not np.isfinite(gradient).all():
            last_spoiled = op
    # The spoiled op only received that gradient. It was sent by an op that reads the spoiled one.
    for op in backward.reached:
        if last_spoiled in op.parents:
            return op
    return None


def _fault(facts: Facts, time: int, kind: str, explanation: str, sites: list[Site | None]) -> Fault:
    """Build the fault for a `kind` of value, "NaN" or "an infinity", that appeared at `time`."""
    gradient_steps = facts.version(time)
    return Fault(
        message=f"{kind} first appears here, and spoils the training",
        measured=f"after {gradient_steps} gradient steps, {explanation}",
        evidence={"gradient_steps": gradient_steps},
        sites=sites,
        caused_by=_CAUSES,
        edits=[avoid_singularity(sites[0])],
    )


def _has_nan(op: Op) -> bool:
    """Tell whether an op's values were kept (in `packed`), are floats, and include a NaN."""
    if op.packed is None or op.packed.kind != "f":
        return False
    return bool(np.isnan(unpacked(op.packed)).any())


def _is_non_finite(op: Op) -> bool:
    return op.packed is not None and not np.isfinite(unpacked(op.packed)).all()


def _is_masked_logits(op: Op) -> bool:
    """Tell whether an op's infinities come from a mask, which puts them there on purpose."""
    return not _has_nan(op) and probabilities.behind(op, "masked_fill", "where") is not None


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
