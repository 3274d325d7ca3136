"""Per-step tensors blow up to T×T in a loss."""

import numpy as np

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.trace import Op
from upslope.doctor.rules.rule import Fault, Results, Rule

_PAIRWISE = {"add", "sub", "rsub", "mul", "div", "min", "max", "where", "log_prob"}
_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss", "l1_loss"}


def check(facts: Facts) -> Results:
    counts = {
        len(facts.graph.passes[each].details["states"]) for each in range(len(facts.graph.passes))
    }
    counts |= {len(batch.rows) for batch in facts.batches}
    counts |= {update.end - update.start for update in facts.updates}
    suspects = {op: shapes for op in facts.graph.ops.values() if (shapes := _crossed(op, counts))}
    losses = [loss for backward in facts.trace.backwards for loss in backward.losses]
    used = [op for op in ancestors(losses) if op in suspects] if suspects else []
    for op in sorted(used, key=lambda each: each.time)[:1]:
        left, right, result = suspects[op]
        yield Fault(
            "every step is paired with every other step",
            f"`{op.name}` takes shapes {left} and {right}, and works on {result}",
            {"left": left, "right": right, "result": result},
            [op.site],
        )


def _crossed(op: Op, counts: set[int]) -> tuple[tuple[int, ...], ...] | None:
    """Two tensors of one number for each step, spread along different axes."""
    if op.name == "getitem" and op.live_layers and len(op.shape) == len(op.parents[0].shape) == 2:
        rows, actions = op.parents[0].shape  # Every step's action, picked from every step's row.
        crossed = op.shape == (rows, rows) and rows > actions
        return (op.parents[0].shape, (rows,), op.shape) if crossed else None
    if (op.name not in _PAIRWISE and op.name not in _LOSSES) or len(op.parents) < 2:
        return None
    left, right = op.parents[0], op.parents[-1]
    if op.name == "log_prob" and op.size <= max(left.size, right.size):
        return None
    if left.shape == right.shape or min(left.size, right.size) < 2:
        return None
    try:
        shape = np.broadcast_shapes(left.shape, right.shape)
    except ValueError:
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
