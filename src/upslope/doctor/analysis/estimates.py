"""What the networks put out, and which of those outputs a loss regresses on a target."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from upslope.doctor.analysis.graph import Graph, ancestors, by_row
from upslope.doctor.analysis.trace import Array, Backward, Op
from upslope.doctor.recorder.recording import packed

BOUNDS = {
    "relu": (0, np.inf),
    "softplus": (0, np.inf),
    "sigmoid": (0, 1),
    "softmax": (0, 1),
    "tanh": (-1, 1),
    "log_softmax": (-np.inf, 0),
}
_MASKS = {"masked_fill", "where"}
_SUMS = {"add", "sub", "rsub"}
_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss", "l1_loss"}
_SQUARES = {"pow", "square", "abs"}
_VIEWS = {
    *("view", "reshape", "squeeze", "unsqueeze", "flatten", "view_as", "expand", "expand_as"),
    *("to", "float", "double", "type", "cpu", "clone", "contiguous", "detach", "data"),
}
_PICKS = {
    *("gather", "getitem", "take_along_dim", "index_select", "select", "masked_select"),
    *("sum", "max", "amax", "cat", "stack", "t", "T", "unbind", "split", "chunk"),
}


@dataclass(frozen=True, eq=False)
class Output:
    """One forward pass's values: for each action, or one for each row."""

    op: Op
    call: Op
    """Of its widest head. A dueling network has two."""
    rows: Array
    values: Array
    """`[row, action]`."""

    @property
    def network(self) -> frozenset[int]:
        return self.op.layers


class Estimates(NamedTuple):
    """The rows of one regression in one backward pass. The arrays are `[row]`."""

    backward: Backward
    error: Op
    estimate: Op
    target: Op
    outputs: list[Output]
    rows: Array
    actions: Array
    """The column that is trained."""
    values: Array
    errors: Array
    """The target, less the value."""
    columns: float
    """How many of a row's values are typically trained."""
    picked: int
    """How many rows the loss holds. The arrays leave out those whose error is exactly zero."""

    @property
    def network(self) -> frozenset[int]:
        return self.outputs[0].network


def find_outputs(graph: Graph) -> dict[Op, Output]:
    """A pass's output is its head's, after any activation, any mask and any dueling sum."""
    calls_behind: dict[Op, frozenset[Op]] = {}
    latest: dict[Op, Op] = {}
    for op in graph.ops.values():
        if op.applies_any(graph.heads):
            calls_behind[op], latest[op] = frozenset([op]), op
        elif op.layers and (calls := _carried(op, calls_behind)):
            calls_behind[op] = calls
            widest = max(calls, key=lambda call: call.size)
            if op.size == widest.size and op.name not in _VIEWS:
                latest |= dict.fromkeys(calls, op)
    found = {}
    for call, op in latest.items():
        rows, values = graph.rows(call), op.value
        if rows is not None and values is not None and op.size == call.size:
            rows = np.arange(rows.flat[0], rows.flat[-1] + 1)
            if not op.size % len(rows):
                found[op] = Output(op, call, rows, values.reshape(len(rows), -1).astype(float))
    return found


def _carried(op: Op, calls_behind: dict[Op, frozenset[Op]]) -> frozenset[Op] | None:
    known = [calls_behind[parent] for parent in op.parents if parent in calls_behind]
    if not known:
        return None
    calls = frozenset[Op]().union(*known)
    if op.name in _SUMS and len(known) == 2:
        is_dueling = len(calls) == len({call.size for call in calls}) <= 2
        return calls if is_dueling else None
    is_mask = op.name in _MASKS and op.shape[-1:] != (1,) and len(op.shape) > 1
    return known[0] if op.name in (*BOUNDS, *_VIEWS, "mean") or is_mask else None


def find_estimates(
    graph: Graph, outputs: dict[Op, Output], backward: Backward
) -> Iterator[Estimates]:
    for error in _errors(backward):
        left, right = (
            (error.parents[0], _subtracted_number(error))
            if len(error.parents) == 1
            else error.parents[:2]
        )
        for estimate, target in (left, right), (right, left):
            behind = _picked_from(estimate, outputs) if estimate.requires_grad else []
            if behind and (
                found := _read(graph, outputs, backward, error, estimate, target, behind)
            ):
                yield found
                break


def _errors(backward: Backward) -> list[Op]:
    """The losses of two tensors, and the differences that are squared."""
    found = []
    for op in backward.reached:
        if op.name in _LOSSES:
            found.append(op)
        elif op.name in _SQUARES or (
            op.name == "mul" and len(op.parents) == 2 and len(set(op.parents)) == 1
        ):
            behind = ancestors(op.parents[:1], lambda each: each.name in _VIEWS)
            found += [each for each in behind if each.name in ("sub", "rsub")]
    return list(dict.fromkeys(found))


def _subtracted_number(error: Op) -> Op:
    """Stands for a target that was a Python number, and so is not on the tape."""
    estimate, difference, value = error.parents[0].value, error.value, None
    if estimate is not None and difference is not None:
        value = packed(np.asarray(estimate + (difference if error.name == "rsub" else -difference)))
    return Op(error.time, "source", [], error.site, error.shape, False, value)


def _picked_from(op: Op, outputs: dict[Op, Output]) -> list[Output]:
    """The outputs whose values this tensor holds unchanged. A target has been added to."""
    found = []
    for each in ancestors([op], lambda each: each.requires_grad and each not in outputs):
        is_masking = (
            each.name == "mul" and len(each.shape) > 1 and any(p in outputs for p in each.parents)
        )
        if each in outputs:
            found.append(outputs[each])
        elif each.requires_grad and not (each.name in _VIEWS or each.name in _PICKS or is_masking):
            return []
    return [each for each in found if each.network == found[0].network]


def _read(
    graph: Graph,
    known: dict[Op, Output],
    backward: Backward,
    error: Op,
    estimate: Op,
    target: Op,
    outputs: list[Output],
) -> Estimates | None:
    ours, theirs, rows = estimate.value, target.value, graph.rows(estimate)
    gradients = [backward.gradient(each.op) for each in outputs]
    if ours is None or theirs is None or rows is None or any(each is None for each in gradients):
        return None
    if np.prod(np.broadcast_shapes(ours.shape, theirs.shape)) != ours.size:
        return None  # A broadcast, which has a rule of its own.
    errors = (theirs.astype(float) - ours).reshape(ours.shape)
    grouped = (
        by_row(rows, errors)
        if len(np.unique(rows)) * outputs[0].values.shape[1] == rows.size
        else None
    )
    if grouped is None:
        kept, first = np.unique(rows, return_index=True)
        grouped = [kept[kept >= 0], errors.ravel()[first[kept >= 0], None]]
    rows, errors = grouped
    order = sorted(range(len(outputs)), key=lambda index: outputs[index].rows[0])
    outputs = [outputs[index] for index in order]
    all_rows = np.concatenate([each.rows for each in outputs])
    pulls = np.abs(np.concatenate([np.ravel(gradients[index]) for index in order]))  # type: ignore[arg-type]
    at = np.searchsorted(all_rows, rows).clip(max=len(all_rows) - 1)
    pulls = pulls.reshape(len(all_rows), -1)[at]
    kept = (all_rows[at] == rows) & (pulls.max(axis=1) > 0)
    if errors.shape[1] > 1 and kept.any() and (pulls > 0).sum(axis=1)[kept].max() > 1:
        own = np.concatenate([each.values for each in outputs])[at]
        pulls = np.where(_copied(graph, known, target, rows, own + errors), 0, pulls)
        kept &= pulls.max(axis=1) > 0
    actions = pulls.argmax(axis=1)
    values = np.concatenate([each.values for each in outputs])[at, actions]
    errors = errors[np.arange(len(rows)), actions if errors.shape[1] > 1 else 0]
    columns = float(np.median((pulls > 0).sum(axis=1)[kept])) if kept.any() else 1
    arrays = rows[kept], actions[kept], values[kept], errors[kept]
    return Estimates(backward, error, estimate, target, outputs, *arrays, columns, len(rows))


def _copied(
    graph: Graph, outputs: dict[Op, Output], target: Op, rows: Array, goals: Array
) -> Array:
    """Which of a table of targets are only another pass's values for the same state."""
    tables = {
        int(graph.states[row]): values
        for op in ancestors([target], lambda op: op not in outputs)
        if op in outputs and outputs[op].values.shape[1] == goals.shape[1]
        for row, values in zip(outputs[op].rows, outputs[op].values, strict=True)
    }
    missing = np.full(goals.shape[1], np.nan)
    copies = np.array([tables.get(state, missing) for state in graph.states[rows].tolist()])
    return np.asarray(np.isclose(goals, copies, rtol=1e-6, atol=1e-7))
