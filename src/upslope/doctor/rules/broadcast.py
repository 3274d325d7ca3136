"""Two tensors of one number for each step broadcast to a T×T table in a loss.

The check reads the shapes of every op that feeds a loss. It looks for one that spreads a column of
steps across a row of steps, as (T, 1) − (T,) does. A length is taken for a number of steps if some
forward pass, batch or update has just that many. Such an op is called a *crossing*.

An op's `layers` are the nearest layers that it comes from, and its `live_layers` are those of them
that its gradient would reach.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.trace import Op
from upslope.doctor.edits.shapes import align_shapes
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.portable.wording import counted

_SUMS = {"add", "sub", "rsub"}
_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss", "l1_loss"}
_BROADCASTING = _SUMS | _LOSSES | {"mul", "div", "min", "max", "where", "log_prob"}
_LINEAR = _SUMS | {"neg", "mean", "sum", "view", "reshape", "flatten", "squeeze", "to", "float"}


class _Shapes(NamedTuple):
    """The shapes of an op's two inputs, and the shape that they are broadcast to."""

    left: tuple[int, ...]
    right: tuple[int, ...]
    result: tuple[int, ...]


def check(facts: Facts) -> Result:
    """Report the first op in a loss that pairs every step with every other, and does harm."""
    step_counts = _known_step_counts(facts)
    losses = []
    for backward in facts.trace.backwards:
        losses += backward.losses
    ops = sorted(ancestors(losses), key=lambda op: op.time)

    crossings = {}
    for op in ops:
        if shapes := _find_crossed_indexing(op) or _find_crossed_operands(op, step_counts):
            crossings[op] = shapes
    if crossings and (fault := _find_harmful_crossing(crossings, ops)):
        return fault

    checked_count = sum(_combines_two_tensors(op) for op in ops)
    if not checked_count:
        return Skip("no loss combines two tensors", applies=False)
    return Pass(
        measured=f"none of {counted(checked_count, 'operation')} on two tensors has a harmful "
        "broadcast",
        evidence={"operations": checked_count},
    )


def _known_step_counts(facts: Facts) -> set[int]:
    """Return how many steps the script's forward passes, batches and updates hold."""
    counts = set()
    for forward_pass in facts.graph.passes:
        counts.add(len(forward_pass.network_input.states))
    for batch in facts.batches:
        counts.add(len(batch.rows))
    for update in facts.updates:
        counts.add(update.end - update.start)
    return counts


def _combines_two_tensors(op: Op) -> bool:
    return op.name in _BROADCASTING and len(op.parents) > 1


def _find_crossed_indexing(op: Op) -> _Shapes | None:
    """Return the shapes if an op picks every step's action from every step's row.

    That is what `log_probs[:, actions]` does.
    """
    if op.name != "getitem" or not op.live_layers or len(op.shape) != 2:
        return None
    table_shape = op.parents[0].shape
    if len(table_shape) != 2:
        return None
    steps, actions = table_shape
    if op.shape == (steps, steps) and steps > actions:
        return _Shapes(left=table_shape, right=(steps,), result=op.shape)
    return None


def _find_crossed_operands(op: Op, step_counts: set[int]) -> _Shapes | None:
    """Return the shapes if an op's two inputs both hold steps, but along different axes."""
    if not _combines_two_tensors(op):
        return None
    left = _left_operand(op)
    right = op.parents[-1]
    larger_size = max(left.size, right.size)
    if op.name == "log_prob" and op.size <= larger_size:  # A crossing would have made it larger.
        return None
    if left.shape == right.shape or min(left.size, right.size) < 2:
        return None
    # If the steps' axes line up, other axes are crossed on purpose, as in quantile regression.
    if _share_an_axis(left, right):
        return None
    # If neither input comes from a network, the table is taken to be meant, as one of discounts is.
    if not left.layers and not right.layers:
        return None
    try:
        shape = np.broadcast_shapes(left.shape, right.shape)
    except ValueError:
        return None

    # For (T, 1) and (T,), the result is T times as large as either input, so `growth` is T.
    growth = np.prod(shape) // larger_size
    # For a `log_prob` the sizes may differ, so it is enough that the left input has an axis of T.
    hold_same_steps = left.size == right.size or (op.name == "log_prob" and growth in left.shape)
    is_of_steps = growth in step_counts or left.size in step_counts
    if growth > 1 and hold_same_steps and is_of_steps:
        return _Shapes(left=left.shape, right=right.shape, result=shape)
    return None


def _left_operand(op: Op) -> Op:
    """Return an op's first input or, for a Gaussian's `log_prob`, the mean.

    The Gaussian's other input may be a covariance, which has axes of its own.
    """
    if op.name == "log_prob":
        for parent in op.parents:
            if parent.time == op.distribution_parameters.get("loc"):  # An op's time is also its id.
                return parent
    return op.parents[0]


def _share_an_axis(left: Op, right: Op) -> bool:
    """Tell whether two tensors with equally many axes have the same length, above 1, in one."""
    if len(left.shape) != len(right.shape):
        return False
    for left_length, right_length in zip(left.shape, right.shape, strict=True):
        if left_length == right_length and left_length > 1:
            return True
    return False


def _find_harmful_crossing(crossings: dict[Op, _Shapes], ops: list[Op]) -> Fault | None:
    """Return a fault for the first crossing that changes a loss, of which `ops` are the parts."""
    consumers = defaultdict(list)
    for op in ops:
        for parent in op.parents:
            consumers[parent].append(op)
    for op, shapes in crossings.items():
        # The mean of a broadcast sum is the sum of the two means, and so does no harm.
        if op.name in _SUMS and _is_only_summed(op, consumers):
            continue
        return Fault(
            message="every step is paired with every other step",
            measured=f"`{op.name}` takes shapes {shapes.left} and {shapes.right}, and works on "
            f"{shapes.result}",
            evidence=shapes._asdict(),
            sites=[op.site],
            edits=[align_shapes(op, shapes.left, shapes.right)],
        )
    return None


def _is_only_summed(op: Op, consumers: dict[Op, list[Op]]) -> bool:
    """Tell whether a tensor goes only through linear ops until it is a single number."""
    if op.size == 1:
        return True
    for consumer in consumers[op]:
        is_linear = consumer.name in _LINEAR or _scales_by_a_number(consumer, op)
        if not is_linear or not _is_only_summed(consumer, consumers):
            return False
    return True


def _scales_by_a_number(consumer: Op, tensor: Op) -> bool:
    """Tell whether an op is a product or a quotient of this tensor and a single number."""
    if consumer.name not in ("mul", "div") or consumer.parents.count(tensor) != 1:
        return False
    return all(parent is tensor or parent.size == 1 for parent in consumer.parents)


RULE = Rule(
    name="broadcast",
    family="Shapes",
    tier="general",
    needs=(needs.gradients,),
    summary="Per-step tensors blow up to T×T in a loss",
    verified="no tensor in a loss pairs one step with another",
    measures="The shapes of every operation that feeds a loss, and whether any spreads a column "
    "of steps across a row of steps.",
    why="A column of shape (T, 1) and a vector of shape (T,) broadcast to a T×T table without an "
    "error. Every step is then paired with every other, so each gets the batch's average in place "
    "of its own number.",
    fix="Give both tensors the shape (T,), with `.squeeze(-1)` or `.view(-1)` on the column.",
    bad="advantages = returns - critic(states)",
    good="advantages = returns - critic(states).squeeze(-1)",
    check=check,
)
