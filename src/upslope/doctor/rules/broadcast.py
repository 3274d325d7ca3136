"""Per-step tensors blow up to T×T in a loss."""

from collections import defaultdict

import numpy as np

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.trace import Op
from upslope.doctor.edits import expressions
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.text import counted

_PAIRWISE = {"add", "sub", "rsub", "mul", "div", "min", "max", "where", "log_prob"}
_SUMS = {"add", "sub", "rsub"}
_LINEAR = {*_SUMS, "neg", "mean", "sum", "view", "reshape", "flatten", "squeeze", "to", "float"}
_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss", "l1_loss"}


def check(facts: Facts) -> Result:
    counts = {len(entry.network_input.states) for entry in facts.graph.passes}
    counts |= {len(batch.rows) for batch in facts.batches}
    counts |= {update.end - update.start for update in facts.updates}
    losses = [loss for backward in facts.trace.backwards for loss in backward.losses]
    inside = sorted(ancestors(losses), key=lambda op: op.time)
    suspects = {op: shapes for op in inside if (shapes := _crossed(op, counts))}
    users = defaultdict(list)
    for op in inside if suspects else ():
        for parent in op.parents:
            users[parent].append(op)
    for op in suspects:
        if op.name in _SUMS and _only_summed(op, users):
            continue
        left, right, result = suspects[op]
        return Fault(
            "every step is paired with every other step",
            f"`{op.name}` takes shapes {left} and {right}, and works on {result}",
            {"left": left, "right": right, "result": result},
            [op.site],
            edits=[expressions.align_shapes(op, left, right)],
        )
    pairwise = sum(
        len(op.parents) > 1 and (op.name in _PAIRWISE or op.name in _LOSSES) for op in inside
    )
    if not pairwise:
        return Skip("no loss combines two tensors", applies=False)
    return Pass(
        f"none of {counted(pairwise, 'operation')} on two tensors has a harmful broadcast",
        {"operations": pairwise},
    )


def _only_summed(op: Op, users: dict[Op, list[Op]]) -> bool:
    """The mean of a broadcast sum is the sum of the two means, and so does no harm."""
    return op.size == 1 or all(
        (user.name in _LINEAR or _scales(user, op)) and _only_summed(user, users)
        for user in users[op]
    )


def _scales(user: Op, op: Op) -> bool:
    by_a_number = all(parent is op or parent.size == 1 for parent in user.parents)
    return user.name in ("mul", "div") and by_a_number and user.parents.count(op) == 1


def _crossed(op: Op, counts: set[int]) -> tuple[tuple[int, ...], ...] | None:
    """Two tensors of one number for each step, spread along different axes."""
    if op.name == "getitem" and op.live_layers and len(op.shape) == len(op.parents[0].shape) == 2:
        rows, actions = op.parents[0].shape  # Every step's action, picked from every step's row.
        crossed = op.shape == (rows, rows) and rows > actions
        return (op.parents[0].shape, (rows,), op.shape) if crossed else None
    if (op.name not in _PAIRWISE and op.name not in _LOSSES) or len(op.parents) < 2:
        return None
    left, right = op.parents[0], op.parents[-1]
    if op.name == "log_prob":  # A covariance has axes of its own.
        left = next(
            (each for each in op.parents if each.time == op.distribution_parameters.get("loc")),
            left,
        )
    if op.name == "log_prob" and op.size <= max(left.size, right.size):
        return None
    if left.shape == right.shape or min(left.size, right.size) < 2:
        return None
    try:
        shape = np.broadcast_shapes(left.shape, right.shape)
    except ValueError:
        return None
    # A table for each row, as of quantiles against quantiles, is made on purpose.
    if len(left.shape) == len(right.shape) and any(
        ours == theirs > 1 for ours, theirs in zip(left.shape, right.shape, strict=True)
    ):
        return None
    grown = np.prod(shape) // max(left.size, right.size)
    steps = [[length for length in each.shape if length > 1] for each in (left, right)]
    # A table of discounts is built the same way, but from neither rewards nor a network.
    learned = left.layers or right.layers
    alike = left.size == right.size or (op.name == "log_prob" and grown in steps[0])
    if grown > 1 and learned and alike and (grown in counts or left.size in counts):
        return left.shape, right.shape, shape
    return None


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
