"""Finds a softmax that normalizes over the batch, and not over the actions.

A *row* is one input in one forward pass, and the graph knows which row each element of a tensor
comes from. A softmax over the actions sums only elements of one row.
"""

import numpy as np

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.trace import Array, Op
from upslope.doctor.edits.shapes import set_axis
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.portable.wording import counted


def check(facts: Facts) -> Result:
    """Report the first softmax on the network's outputs that runs along the wrong axis."""
    graph = facts.graph
    calls = 0
    for softmax in graph.ops_after(facts.acting, "softmax", "log_softmax"):
        logits = softmax.parents[0]
        rows = graph.rows(logits)
        values = softmax.value
        if rows is None or values is None or values.ndim == 0:
            continue
        comes_straight_from_layer = logits in graph.entries
        if not facts.policy and not comes_straight_from_layer:
            # With no policy, this may be attention or a contrastive loss, which rightly mix rows.
            continue

        axis = _normalized_axis(softmax, values.ndim)
        if _is_batch_axis(axis, rows, values.shape):
            return _wrong_axis_fault(softmax, values, axis)
        calls += 1

    if not calls:
        return Skip("no softmax is called on the network's outputs", applies=False)
    return Pass(
        measured=f"none of {counted(calls, 'call')} mixes two states",
        evidence={"calls": calls},
    )


def _normalized_axis(softmax: Op, ndim: int) -> int:
    """Return the call's `dim`, or else the one that torch picks from the number of axes."""
    if softmax.arguments.dim is not None:
        return int(softmax.arguments.dim)
    if ndim in (1, 3):
        return 0
    return 1


def _is_batch_axis(axis: int, rows: Array, shape: tuple[int, ...]) -> bool:
    """Tell whether an axis runs across states. `rows` holds the row of each element."""
    is_last_axis = axis % len(shape) == len(shape) - 1
    mixes_rows = bool(np.ptp(rows, axis=axis).any())
    # A batch of one state has no rows to mix, but a softmax over it makes every probability 1.
    is_batch_of_one = shape[axis] == 1 and shape[-1] > 1
    # A softmax over the last axis may span several of the network's inputs and still be right, as
    # when the network is run once for each action to score it.
    return (mixes_rows and not is_last_axis) or is_batch_of_one


def _wrong_axis_fault(softmax: Op, values: Array, axis: int) -> Fault:
    """Describe the wrong axis by what a state's probabilities add up to, which should be 1."""
    probabilities = values if softmax.name == "softmax" else np.exp(values)
    total = float(probabilities.sum(axis=-1).mean())
    return Fault(
        message="the softmax runs over the batch and not over the actions",
        measured=f"on shape {softmax.shape}, axis {axis} is normalized, and a state's "
        f"probabilities sum to {total:.3g}",
        evidence={"shape": softmax.shape, "axis": axis, "sum": total},
        sites=[softmax.origin, softmax.site],
        edits=[set_axis(softmax, -1)],
    )


RULE = Rule(
    name="softmax-axis",
    family="Shapes",
    tier="general",
    needs=(needs.network,),
    summary="Probabilities are normalized over the batch",
    verified="each softmax runs over the actions of one state",
    measures="Whether the elements that a softmax sums over come from one input row, and what "
    "each state's probabilities add up to.",
    why="Along the batch's axis, a softmax makes states compete with each other and not actions. "
    "`dim=0` is right for a single state, so acting works and only learning is wrong: the same "
    "state gets other probabilities in a batch than alone.",
    fix="Use `dim=-1`, which is the action axis for one state and for a batch.",
    bad="nn.Softmax(dim=0)",
    good="nn.Softmax(dim=-1)",
    check=check,
)
