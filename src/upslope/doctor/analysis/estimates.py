"""What do the networks give, and which of those values does a loss regress on a target?

A value-based loss is some function of Q(s, a) − y, for a target y. Such differences are found in
the loss. One side must hold a network's outputs unchanged, and is the *estimate*. The gradient at
those outputs then shows which action's value each row trains.

An *op* is a tensor with the call that made it. A *head* is a network's last layer, and a network is
known by its heads. A *row* is one input in one forward pass, and its *state* is that input's
fingerprint.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from upslope.doctor.analysis.fields import concatenated
from upslope.doctor.analysis.graph import SUMS, Graph, ancestors, by_row, row_range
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
"""The activations that may follow a head, each with the range of its values."""
_MASKS = {"masked_fill", "where"}
_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss", "l1_loss"}
_MAGNITUDES = {"pow", "square", "abs"}
_VIEWS = {
    "view", "reshape", "squeeze", "unsqueeze", "flatten", "view_as", "expand", "expand_as",
    "to", "float", "double", "type", "cpu", "clone", "contiguous", "detach", "data",
}  # fmt: skip
"""These keep all of a tensor's values."""
_PICKS = {
    "gather", "getitem", "take_along_dim", "index_select", "select", "masked_select",
    "sum", "max", "amax", "cat", "stack", "t", "T", "unbind", "split", "chunk",
}  # fmt: skip
"""These keep some of them. So does a sum, after a one-hot mask."""


@dataclass(frozen=True, eq=False)
class Output:
    """The result of one forward pass, after any activation, mask or dueling sum."""

    op: Op
    """The tensor that holds it."""
    call: Op
    """The call of its widest head. A dueling network has two heads."""
    rows: Array
    """`[row]`, consecutive and in order."""
    values: Array
    """`[row, action]`. A critic that gives one value has one column."""

    @property
    def network(self) -> frozenset[int]:
        """The heads that it comes from."""
        return self.op.layers


class Estimates(NamedTuple):
    """One regression in one backward pass. Its arrays leave out the rows that get no gradient."""

    backward: Backward
    error: Op
    """The subtraction, or the loss function, that compares the next two."""
    estimate: Op
    target: Op
    outputs: list[Output]
    """The forward passes that the estimate is picked from, in order. Usually there is one."""
    rows: Array
    """`[row]`, in ascending order."""
    actions: Array
    """`[row]`: the column of the output that is trained."""
    values: Array
    """`[row]`: the estimate."""
    errors: Array
    """`[row]`: the target, less the estimate."""
    trained_per_row: float
    """How many of a row's values are trained, as a median over the rows."""
    row_count: int
    """How many rows the loss holds, including those whose error is exactly zero."""

    @property
    def network(self) -> frozenset[int]:
        """The heads that are trained."""
        return self.outputs[0].network

    def at_rows(self, arrays: list[Array]) -> Array:
        """Pick the entries for `rows` from one `[row, ...]` array for each of `outputs`."""
        output_rows = concatenated(self.outputs, "rows")
        return np.asarray(np.concatenate(arrays)[np.searchsorted(output_rows, self.rows)])

    def is_aligned_with(self, output: Output) -> bool:
        """Tell whether the estimate is from a single pass, and this one has just as many rows.

        The two are then taken to read the same batch, in the same order.
        """
        return len(self.outputs) == 1 and len(output.rows) == len(self.outputs[0].rows)


def values_of_states(values_by_state: dict[int, Array], states: Array, num_actions: int) -> Array:
    """Look up each state's values, as `[state, action]` and with NaN for those that have none."""
    values = np.full((len(states), num_actions), np.nan)
    for position, state in enumerate(states.tolist()):
        if state in values_by_state:
            values[position] = values_by_state[state]
    return values


def find_outputs(graph: Graph) -> dict[Op, Output]:
    """Return the final result of each forward pass, keyed by the tensor that holds it.

    For a plain Q network that is the last layer's output. For a dueling network it is
    `value + advantage - advantage.mean()`, and for an actor it may be `tanh(layer(x))`.
    """
    outputs = {}
    for call, op in _results_of_head_calls(graph).items():
        rows = graph.rows(call)
        values = op.value
        # Of a dueling network's two heads, only the wider one has the size of the result.
        if rows is None or values is None or op.size != call.size:
            continue
        rows = row_range(rows)
        if op.size % len(rows) == 0:
            outputs[op] = Output(op, call, rows, values.reshape(len(rows), -1).astype(float))
    return outputs


def _results_of_head_calls(graph: Graph) -> dict[Op, Op]:
    """Map each call of a network's last layer to the tensor that ends its forward pass.

    An activation, a mask or a dueling sum after the layer still belongs to the pass, so for
    `tanh(layer(x))` the result is the `tanh`. An op that only reshapes or shrinks the values is
    followed too, but is never the result.
    """
    head_calls_of: dict[Op, frozenset[Op]] = {}
    result_of: dict[Op, Op] = {}
    for op in graph.ops.values():
        if op.applies_any(graph.heads):
            head_calls_of[op] = frozenset([op])
            result_of[op] = op
        elif op.layers:
            calls = _head_calls_continued_by(op, head_calls_of)
            if not calls:
                continue
            head_calls_of[op] = calls
            if op.name not in _VIEWS and op.size == max(call.size for call in calls):
                result_of |= dict.fromkeys(calls, op)
    return result_of


def _head_calls_continued_by(op: Op, head_calls_of: dict[Op, frozenset[Op]]) -> frozenset[Op]:
    """Return the last layers' calls whose forward pass an op is still part of, if any.

    `head_calls_of` has the same answer for the earlier ops. A pass continues through an activation,
    a reshape, a mask such as `q.masked_fill(illegal, -1e9)`, and the mean and the sums of a dueling
    network. Anything else, such as `q.gather(1, actions)`, is a use of the finished result.
    """
    by_parent = [head_calls_of[parent] for parent in op.parents if parent in head_calls_of]
    if not by_parent:
        return frozenset()
    if op.name in SUMS and len(by_parent) == 2:
        # A dueling network has Q = V + A − mean(A), from two heads of different sizes.
        calls = by_parent[0] | by_parent[1]
        sizes = {call.size for call in calls}
        if len(calls) <= 2 and len(sizes) == len(calls):
            return calls
        return frozenset()
    masks_actions = op.name in _MASKS and len(op.shape) > 1 and op.shape[-1] != 1
    if op.name in BOUNDS or op.name in _VIEWS or op.name == "mean" or masks_actions:
        return by_parent[0]
    return frozenset()


def find_estimates(
    graph: Graph, outputs: dict[Op, Output], backward: Backward
) -> Iterator[Estimates]:
    """Yield each regression of a network's outputs on a target, in one backward pass.

    An example is `F.mse_loss(q.gather(1, actions), target)`. A script may write the two sides in
    either order, so both are tried. `outputs` holds the result of every forward pass.
    """
    reader = _RegressionReader(graph, outputs, backward)
    for error in _find_errors(backward):
        left = error.parents[0]
        right = error.parents[1] if len(error.parents) > 1 else _number_as_op(error)
        estimates = reader.read(error, estimate=left, target=right)
        if estimates is None:
            estimates = reader.read(error, estimate=right, target=left)
        if estimates:
            yield estimates


def _find_errors(backward: Backward) -> list[Op]:
    """Find the ops in a loss that compare a prediction with a target.

    Those are loss functions such as `F.mse_loss(q, target)`, and the subtraction in
    `(q - target) ** 2`, in `(q - target).abs()` or in `error * error`.
    """
    errors = []
    for op in backward.reached:
        is_self_product = op.name == "mul" and len(op.parents) == 2 and len(set(op.parents)) == 1
        if op.name in _LOSSES:
            errors.append(op)
        elif op.name in _MAGNITUDES or is_self_product:
            for operand in ancestors(op.parents[:1], lambda view: view.name in _VIEWS):
                if operand.name in ("sub", "rsub"):
                    errors.append(operand)
    return list(dict.fromkeys(errors))


def _number_as_op(error: Op) -> Op:
    """Make an op to stand for a target that was a Python number, and so was not recorded.

    In `q[action] - 1.5`, only the estimate and the difference are tensors. The target is worked out
    from those two.
    """
    estimate = error.parents[0].value
    difference = error.value
    target = Op(error.time, "source", [], error.site, error.shape, requires_grad=False)
    if estimate is not None and difference is not None:
        if error.name != "rsub":  # An `rsub` is target − estimate.
            difference = -difference
        target.packed = packed(np.asarray(estimate + difference))
    return target


class _RegressionReader:
    """Reads the regressions of one backward pass."""

    def __init__(self, graph: Graph, outputs: dict[Op, Output], backward: Backward) -> None:
        self._graph = graph
        self._outputs = outputs
        self._backward = backward

    def read(self, error: Op, estimate: Op, target: Op) -> Estimates | None:
        """Read one comparison in a loss: which Q-values does it train, and how wrong is each?

        In `F.mse_loss(q.gather(1, actions), y)`, `error` is the whole call, `estimate` is its first
        argument, and `target` is `y`. The action that is trained for each input is the column of
        `q` with the largest gradient. Returns None if `estimate` does not hold a network's outputs,
        or if the numbers needed were not recorded.
        """
        sources = self._outputs_held_by(estimate)
        if not sources:
            return None
        num_actions = sources[0].values.shape[1]
        errors_by_row = self._errors_by_row(estimate, target, num_actions)
        sources.sort(key=lambda output: output.rows[0])
        gradients = self._gradient_sizes(sources)
        if errors_by_row is None or gradients is None:
            return None
        rows, errors = errors_by_row

        # Look up each of the loss's rows among the rows of the forward passes.
        source_rows = concatenated(sources, "rows")
        positions = np.searchsorted(source_rows, rows).clip(max=len(source_rows) - 1)
        values = concatenated(sources, "values")[positions]  # [row, action]
        gradients = gradients.reshape(len(source_rows), -1)[positions]  # [row, action]
        is_found = source_rows[positions] == rows
        is_trained = is_found & (gradients.max(axis=1) > 0)

        # A script may start from `targets = target_net(states)`, and overwrite only the entries of
        # the actions taken. The other actions then get gradients too, which are ignored here.
        has_target_for_each_action = errors.shape[1] > 1
        if has_target_for_each_action and ((gradients[is_trained] > 0).sum(axis=1) > 1).any():
            is_copied = self._are_copied(target, rows, targets=values + errors)
            gradients = np.where(is_copied, 0, gradients)
            is_trained &= gradients.max(axis=1) > 0

        trained = np.flatnonzero(is_trained)
        actions = gradients[trained].argmax(axis=1)
        trained_per_row = 1.0
        if len(trained):
            trained_per_row = float(np.median((gradients[trained] > 0).sum(axis=1)))
        return Estimates(
            backward=self._backward,
            error=error,
            estimate=estimate,
            target=target,
            outputs=sources,
            rows=rows[trained],
            actions=actions,
            values=values[trained, actions],
            errors=errors[trained, actions if has_target_for_each_action else 0],
            trained_per_row=trained_per_row,
            row_count=len(rows),
        )

    def _outputs_held_by(self, tensor: Op) -> list[Output]:
        """Return the forward passes whose values a tensor holds unchanged, with their gradients.

        `q_net(states).gather(1, actions)` holds the values of one pass, and a stack of single
        Q-values holds those of many. Only the passes of the first network found are returned. For a
        target such as `reward + gamma * next_q` the list is empty, since arithmetic has changed the
        values.
        """
        if not tensor.requires_grad:
            return []
        held: list[Output] = []
        for op in ancestors([tensor], lambda op: op.requires_grad and op not in self._outputs):
            output = self._outputs.get(op)
            if output is None:
                if op.requires_grad and not self._keeps_values(op):
                    return []
            elif not held or output.network == held[0].network:
                held.append(output)
        return held

    def _keeps_values(self, op: Op) -> bool:
        """Tell whether an op only reshapes values or picks among them, as a one-hot mask does."""
        if op.name == "mul":  # A `[row, action]` product with an output is taken for such a mask.
            multiplies_an_output = not self._outputs.keys().isdisjoint(op.parents)
            return len(op.shape) > 1 and multiplies_an_output
        return op.name in _VIEWS or op.name in _PICKS

    def _errors_by_row(self, estimate: Op, target: Op, num_actions: int) -> list[Array] | None:
        """Return the estimate's rows, and target − estimate as `[row, action]` or `[row, 1]`.

        The first shape is for a loss over all the actions, as in `F.mse_loss(q, targets)`. The
        second is for a loss over the action taken. Returns None if the numbers were not recorded,
        or if the estimate is broadcast against the target.
        """
        estimates = estimate.value
        targets = target.value
        rows = self._graph.rows(estimate)
        if estimates is None or targets is None or rows is None:
            return None
        if math.prod(np.broadcast_shapes(estimates.shape, targets.shape)) != estimates.size:
            return None  # The estimate is broadcast, which is a fault with a rule of its own.
        errors = (targets.astype(float) - estimates).reshape(estimates.shape)

        distinct_rows, first_positions = np.unique(rows, return_index=True)
        has_error_for_each_action = len(distinct_rows) * num_actions == rows.size
        if has_error_for_each_action:
            grouped = by_row(rows, errors)
            if grouped is not None:
                return grouped
        is_known = distinct_rows >= 0
        first_error_of_each_row = errors.ravel()[first_positions[is_known], None]
        return [distinct_rows[is_known], first_error_of_each_row]

    def _gradient_sizes(self, outputs: list[Output]) -> Array | None:
        """Return the absolute gradients at these outputs, end to end. None if one was not kept."""
        gradients = []
        for output in outputs:
            gradient = self._backward.gradient(output.op)
            if gradient is None:
                return None
            gradients.append(gradient.ravel())
        return np.asarray(np.abs(np.concatenate(gradients)))

    def _are_copied(self, target: Op, rows: Array, targets: Array) -> Array:
        """Tell which `[row, action]` targets are only another pass's values for the same state.

        Some scripts fill a table of targets so, and then overwrite the entry of the action taken.
        """
        states = self._graph.states
        num_actions = targets.shape[1]
        values_by_state: dict[int, Array] = {}
        for op in ancestors([target], lambda op: op not in self._outputs):
            output = self._outputs.get(op)
            if output is not None and output.values.shape[1] == num_actions:
                values_by_state.update(
                    zip(states[output.rows].tolist(), output.values, strict=True)
                )
        copies = values_of_states(values_by_state, states[rows], num_actions)
        return np.asarray(np.isclose(targets, copies, rtol=1e-6, atol=1e-7))
