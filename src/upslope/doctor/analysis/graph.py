"""Which layers does a tensor come from, and which input is behind each of its elements?

An *op* is a tensor with the call that made it, and its parents are that call's inputs. Both answers
are handed down from parents to children.

A *layer* is known by the number of its weight's op. A *head* is a layer that no other layer reads.
A layer's call is an *entry* if it reads data, and so begins a forward pass. A *row* is one input in
one forward pass. Rows are numbered through the whole trace, and a row's *state* is the fingerprint
of its input.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from upslope.doctor.analysis.fields import by_time, times_of
from upslope.doctor.analysis.numbering import RowNumbering
from upslope.doctor.analysis.sequences import Memory, Sequences
from upslope.doctor.analysis.trace import Array, Op, Trace, unpacked

SOFTMAXES = ("softmax", "log_softmax", "Categorical.logits")
SUMS = ("add", "sub", "rsub")

_NO_LAYERS: frozenset[int] = frozenset()
_SLICES = ("getitem", "split", "narrow", "select")
_MAX_ENTRIES = 4
"""A call keeps only its latest entries, or a recurrent network's would pile up."""
_MAX_DEPTH = 60
"""Rows are followed back through this many ops at most, which bounds the recursion."""


class Graph:
    """The ops of a trace, indexed by name and by layer, with the rows behind them.

    Building it fills in each op's `layers` and `live_layers`.
    """

    def __init__(self, trace: Trace) -> None:
        self.ops = trace.ops
        """Every op, by its time."""
        self.named: dict[str, list[Op]] = defaultdict(list)
        """The ops with each name, in order."""
        self.calls: dict[int, list[Op]] = defaultdict(list)
        """Each layer's calls, in order."""
        self.entries: dict[Op, tuple[Op, ...]] = {}
        """For every call of a layer, the calls at which its input entered the network."""
        self.passes: list[Op] = []
        """The entry of each forward pass, in order."""
        self._inputs_of_layer: dict[int, set[int]] = defaultdict(set)
        _split_value_columns(trace)
        for op in trace.ops.values():
            self.named[op.name].append(op)
            self._inherit_layers(op)
            if op.enters_network:
                self.passes.append(op)

        self.heads = set(self.calls).difference(*self._inputs_of_layer.values())
        """The layers that no other layer reads."""
        actions = trace.asides.continuous_actions
        self.actors = self._find_actors(actions.size if actions else 0)
        """The layers that give a continuous action which a critic reads, as in DDPG."""

        self.action_critics = self._find_action_critics()
        """The heads of the critics that read those actions."""

        self._rows: dict[Op, Array | None] = {}
        numbering = self._number_rows()
        self._sequences = numbering.sequences
        self._pooled_rows = numbering.pooled_rows
        self._inputs = numbering.inputs()
        self.states = numbering.states()
        """`[row]`: the fingerprint of each row's input."""
        self.pass_of = numbering.pass_of_each(self._inputs)
        """`[row]`: the index in `passes` of each row's forward pass."""
        self._offsets_in_pass = self._inputs - numbering.pass_starts[self.pass_of]
        self.row_times = times_of(self.passes)[self.pass_of]
        """`[row]`: when each row's forward pass began."""

    # Layers.

    def _inherit_layers(self, op: Op) -> None:
        """Record which layers a tensor comes from, given that its inputs have been dealt with.

        `op.layers` becomes the nearest layers behind the tensor, and `op.live_layers` those of them
        that its gradient would reach. For `policy(x).softmax(-1)` both hold the policy's last
        layer. After a `.detach()`, `live_layers` is empty. If the op is itself a call of a layer,
        it is also added to this graph's indexes of calls.
        """
        layers = _NO_LAYERS
        live_layers = _NO_LAYERS
        # An op shares its parent's set where it can, since a tape holds a great many ops.
        for parent in op.parents:
            if not layers:
                layers = parent.layers
            elif not parent.layers <= layers:
                layers = layers | parent.layers
            if not live_layers:
                live_layers = parent.live_layers
            elif not parent.live_layers <= live_layers:
                live_layers = live_layers | parent.live_layers

        if op.layer_call:
            self.calls[op.layer].append(op)
            self._inputs_of_layer[op.layer] |= layers
            self.entries[op] = self._find_entries(op)
            layers = live_layers = frozenset([op.layer])
        elif op.name == "tensor":  # `torch.tensor(x)` copies x, and passes no gradient back to it.
            live_layers = _NO_LAYERS
        elif op.name == "sample" or (op.packed and op.packed.kind != "f"):
            # A random draw, or a tensor that is not of floats, such as an index, counts as data.
            layers = _NO_LAYERS

        if not op.requires_grad:
            live_layers = _NO_LAYERS
        op.layers = layers
        op.live_layers = live_layers

    def _find_entries(self, call: Op) -> tuple[Op, ...]:
        """Return the calls at which the data behind a layer's call entered the network.

        For the call of `fc2` in `fc2(relu(fc1(x)))`, that is the call of `fc1`. A network with
        several inputs has several such calls, and only the latest few are returned.
        """
        if call.enters_network:
            return (call,)
        inputs = call.parents
        if call.recurrence:  # Follow only its first argument, and not its hidden state.
            inputs = inputs[:1]
        entries: set[Op] = set()
        for op in ancestors(inputs, self._is_between_layers):
            entries.update(self.entries.get(op, ()))
        return tuple(sorted(entries, key=by_time)[-_MAX_ENTRIES:])

    def _is_between_layers(self, op: Op) -> bool:
        """Tell whether an op comes from some layer, and is no layer's call itself."""
        return bool(op.layers) and op not in self.entries

    def _find_actors(self, action_size: int) -> set[int]:
        """Find the layers whose output is an action that another layer reads.

        In DDPG's `critic(state, actor(state))`, that is the last layer of `actor`.

        An actor gives `action_size` numbers, or twice as many if it has a standard deviation for
        each. A hidden layer may be as wide by chance, so width alone is not enough. But the layer
        that reads an action also reads the observation, and that shows in one of two ways. Either
        its weight has the shape of some network's first layer, or it takes a different number of
        inputs than the actor gives.
        """
        weight_shapes = {}
        for layer in self.calls.keys() & self.ops.keys():
            weight_shapes[layer] = self.ops[layer].shape
        first_layer_shapes = {weight_shapes.get(entry.layer) for entry in self.passes}

        actors = set()
        for reader, weight_shape in weight_shapes.items():
            for layer in self._inputs_of_layer[reader]:
                # The widths are tuples, since a scalar has no last axis.
                width = self.calls[layer][0].shape[-1:]
                width_read = weight_shape[-1:]
                is_action_sized = width in ((action_size,), (2 * action_size,))
                reads_data_too = weight_shape in first_layer_shapes or width_read != width
                if is_action_sized and reads_data_too:
                    actors.add(layer)
        return actors

    def _find_action_critics(self) -> set[int]:
        """Find the heads with a layer behind them that reads an actor."""
        critics = set()
        for head in self.heads:
            for layer in self.body([head]):
                if self._inputs_of_layer[layer] & self.actors:
                    critics.add(head)
        return critics

    def body(self, heads: Iterable[int]) -> set[int]:
        """Return the heads and all the layers behind them. An actor is no part of its critic."""
        layers = set()
        waiting = list(heads)
        while waiting:
            layer = waiting.pop()
            if layer not in layers:
                layers.add(layer)
                waiting += self._inputs_of_layer[layer] - self.actors
        return layers

    def recurrent_layers(self, heads: Iterable[int]) -> set[int]:
        """Return the recurrent layers among these heads and behind them."""
        return {layer for layer in self.body(heads) if self.calls[layer][0].recurrence}

    def width(self, layer: int) -> int:
        """Return how many numbers a layer gives for each row."""
        call = self.calls[layer][0]
        rows = self.rows(call)
        if call.name != "linear" and rows is not None:
            return call.size // len(np.unique(rows))
        if not call.shape:
            return 1
        return call.shape[-1]

    def wide(self, layers: Iterable[int]) -> set[int]:
        """Return those of the layers that give several numbers for each row."""
        return {layer for layer in layers if self.width(layer) > 1}

    def has_any(self, *names: str) -> bool:
        """Tell whether some op has one of these names."""
        return any(self.named.get(name) for name in names)

    def calls_of(self, layers: Iterable[int]) -> list[Op]:
        """Return all the calls of these layers, in order."""
        calls = []
        for layer in layers:
            calls += self.calls[layer]
        return sorted(calls, key=by_time)

    def ops_after(self, layers: set[int], *names: str) -> list[Op]:
        """Return the ops with these names that work on one of these layers' outputs, in order."""
        ops = []
        for name in names:
            for op in self.named.get(name, ()):
                if layers_read_by(op) & layers:
                    ops.append(op)
        return sorted(ops, key=by_time)

    def checksums(self, heads: set[int]) -> dict[Op, int]:
        """Return a checksum of the whole network's weights, for each call of these last layers.

        It combines the latest checksums of the last layer and of all the layers behind it. So two
        calls with the same checksum were computed with the same weights throughout.
        """
        bodies = {head: self.body([head]) for head in heads}
        latest_by_layer: dict[int, int] = {}
        checksums = {}
        for call in self.entries:  # Its keys are the calls of all layers, in order.
            latest_by_layer[call.layer] = call.checksum
            if call.layer in heads:
                in_use = frozenset(latest_by_layer.get(layer, 0) for layer in bodies[call.layer])
                checksums[call] = hash(in_use)
        return checksums

    # Rows.

    def _number_rows(self) -> RowNumbering:
        """Give a number to each input that the script's networks computed an output for.

        Such a number is called a row. If `policy(x)` is called first on one observation and then on
        a batch of three, the first call gets row 0 and the second gets rows 1, 2 and 3.

        Only the outputs of networks' last layers are numbered here, and stored in `self._rows`.
        Tensors that are computed from those get their rows on demand, in `rows`. The numbering that
        is returned knows which input each row stands for.
        """
        recurrent_heads = set()
        for head in self.heads:
            if self.recurrent_layers([head]):
                recurrent_heads.add(head)
        numbering = RowNumbering(self.passes)
        # A recurrent network may be fed one time step at a time, and have its outputs stacked
        # later. `Sequences` tracks which input is behind each of those outputs.
        if recurrent_heads:
            numbering.sequences = Sequences(self.ops.values(), numbering.first_inputs)
        inputs_per_row = self._count_inputs_per_row()
        # The heads are the last layers that no other layer reads. A DDPG actor's last layer is read
        # by its critic, so the actors are added.
        for call in self.calls_of(self.heads | self.actors):
            first_layer_calls = self.entries[call]  # They hold the inputs that are to be numbered.
            if first_layer_calls:
                self._rows[call] = numbering.assign_rows(
                    call,
                    first_layer_calls,
                    inputs_per_row=inputs_per_row.get(call, 1),
                    is_recurrent=call.layer in recurrent_heads,
                )
        return numbering

    def _count_inputs_per_row(self) -> dict[Op, int]:
        """Find the calls of last layers that score each action from an input of its own.

        An example is `score(features).squeeze(-1).softmax(-1)`, where `features` has one vector for
        each action. The layer gives one number for each vector, and the softmax makes one choice of
        them, so those vectors together count as one row. Returns the number of vectors in a row,
        for each such call.
        """
        narrow_heads = {head for head in self.heads if self.calls[head][0].shape[-1:] == (1,)}
        counts = {}
        for softmax in self.ops_after(narrow_heads, *SOFTMAXES):
            behind = ancestors([softmax], self._is_between_layers)
            calls = list(self.entries.keys() & behind)  # The calls of layers that it reads.
            if len(calls) == 1 and calls[0].size == softmax.size:
                for length in softmax.shape:  # The last axis that is longer than 1 counts.
                    if length > 1:
                        counts[calls[0]] = length
        return counts

    def input(self, row: int) -> Array | None:
        """Return what the network read for a row, or None if that was not kept as one input."""
        packed = self.passes[self.pass_of[row]].network_input.values
        offset: int = self._offsets_in_pass[row]
        if packed is None or offset < 0 or row in self._pooled_rows:
            return None
        inputs = unpacked(packed)
        if offset >= len(inputs):
            return None
        row_input: Array = inputs[offset]
        return row_input

    def memories(self, row: int) -> dict[int, Memory]:
        """Return the hidden state that each recurrent layer read and left for this row."""
        return self._sequences.memories.get(int(self._inputs[row]), {})

    def rows(self, op: Op, depth: int = 0) -> Array | None:
        """Return the row behind each element of an op, in its shape. None if rows were mixed.

        For the logits of rows 7 and 8, over three actions, this is `[[7, 7, 7], [8, 8, 8]]`.
        """
        if op not in self._rows:
            self._rows[op] = self._derive_rows(op, depth)
        return self._rows[op]

    def _derive_rows(self, op: Op, depth: int) -> Array | None:
        """Work out the row behind each element of a tensor, from the tensors that it was made from.

        Indexing, as in `log_probs[indices]`, moves the rows along with the elements. Arithmetic
        keeps the rows of one operand. Returns None if the rows cannot be told, as after a mean over
        the batch. `depth` counts the levels of recursion so far.
        """
        is_layer_call = op in self.entries  # Only `_number_rows` gives rows to one of those.
        if not op.parents or is_layer_call or depth >= _MAX_DEPTH:
            return None
        if op.taken:
            # The op only rearranges elements. `taken` is each one's position in the joined parents.
            sources = [self._flat_rows(parent, depth + 1) for parent in op.parents]
            return np.asarray(np.concatenate(sources)[unpacked(op.taken)])
        # These mix several tensors, so without `taken` no one parent's rows describe them.
        if op.name in ("setitem", "cat", "stack") or not op.size:
            return None
        parent_rows = self._rows_of_deciding_parent(op, depth + 1)
        if parent_rows is None:
            return None
        return _fit_rows_to(op, parent_rows)

    def _flat_rows(self, op: Op, depth: int) -> Array:
        """Return an op's rows along one axis, with -1 throughout if they are not known."""
        if op.layers:
            rows = self.rows(op, depth)
            if rows is not None:
                return rows.ravel()
        return np.full(op.size, -1)

    def _rows_of_deciding_parent(self, op: Op, depth: int) -> Array | None:
        """Choose the operand whose rows an op's result takes over, and return those rows.

        Operands can come from different forward passes, as in `log_prob - old_log_prob`. The result
        should then have the rows of the new pass, which is the one being trained. So operands with
        a gradient are preferred. If that leaves several, a subtraction or a division takes the one
        with the later rows, and any other op takes the first.
        """
        parents = []
        with_gradient = []
        for parent in op.parents:
            if parent.layers:
                parents.append(parent)
                if parent.requires_grad:
                    with_gradient.append(parent)
        candidates = []
        for parent in with_gradient or parents:
            rows = self.rows(parent, depth)
            if rows is not None and rows.size:
                candidates.append(rows)
        if not candidates:
            return None
        if op.name in ("sub", "div"):
            return max(candidates, key=lambda rows: rows.flat[0])
        return candidates[0]


def _fit_rows_to(op: Op, rows: Array) -> Array | None:
    """Give a parent's rows the shape of an op that reshapes, reduces or broadcasts that parent.

    Rows `[[7, 7], [8, 8]]` become `[7, 8]` after `.sum(-1)`. After `.sum(0)` each element mixes two
    rows, and None is returned, as it is if the shapes do not fit at all.
    """
    if rows.size == op.size:
        return rows.reshape(op.shape)
    if rows.size % op.size == 0:
        reduced = rows.reshape(op.size, -1)  # [element of the op, element that went into it]
        mixes_rows = (reduced[:, 0] != reduced[:, -1]).any()
        if mixes_rows:
            return None
        return reduced[:, 0].reshape(op.shape)
    # The op is no plain reshape or reduction, so it is taken for a broadcast. That adds axes at the
    # front, but a distribution's tensor may have gained them at the end.
    is_held_by_distribution = "." in op.name  # Such as `Categorical.logits`.
    only_adds_last_axes = op.shape[: rows.ndim] == rows.shape
    if is_held_by_distribution and only_adds_last_axes:
        return rows.repeat(op.size // rows.size).reshape(op.shape)
    try:
        return np.broadcast_to(rows, op.shape)
    except ValueError:
        return None


def _split_value_columns(trace: Trace) -> None:
    """Where one layer gives the logits and the value too, make the value a head of its own.

    Some scripts write `logits, value = out[:, :-1], out[:, -1]`. The rest of the analysis expects
    the policy and the critic to end in different layers. So each op that slices out the value's
    column is rewritten as a call of a new layer, whose number is minus that of the real one.
    """
    slices = []
    logits = set()
    for op in trace.ops.values():
        if op.name in _SLICES and op.parents[0].name == "linear":
            slices.append(op)
        elif op.name.endswith(("softmax", ".logits")):
            logits.update(op.parents[:1])

    # A layer is shared with a critic if only some of its columns are used as logits.
    shared_layers = set()
    for op in slices:
        call = op.parents[0]
        drops_columns = op.shape[-1:] < call.shape[-1:]
        # Two logits and a value take three columns at least.
        if op in logits and drops_columns and call.shape[-1] > 2:
            shared_layers.add(call.layer)

    for op in slices:
        call = op.parents[0]
        if call.layer in shared_layers and op not in logits:
            is_one_column = op.size * call.shape[-1] == call.size
            if is_one_column:
                _rewrite_as_layer_call(op, call)


def _rewrite_as_layer_call(column: Op, call: Op) -> None:
    """Make a slice of a layer's output look like a layer of its own, on the same inputs."""
    assert call.layer_call is not None
    column.name = "column"
    column.parents = call.parents
    column.layer_call = call.layer_call._replace(layer=-call.layer)
    column.module_site = call.module_site
    column.arguments = call.arguments
    column.taken = None
    column.rows_taken = None


def ancestors(ops: Iterable[Op], through: Callable[[Op], bool] = lambda _: True) -> Iterator[Op]:
    """Yield the ops and all that they come from, nearest first.

    An op for which `through` is false is yielded, but the search does not go on to its parents.
    """
    queue = list(ops)
    seen = set(queue)
    for op in queue:
        yield op
        if through(op):
            for parent in op.parents:
                if parent not in seen:
                    seen.add(parent)
                    queue.append(parent)


def ancestors_since_draw(ops: Iterable[Op]) -> Iterator[Op]:
    """Yield the ops and what they come from, going no further back than a drawn action."""
    return ancestors(ops, lambda op: op.name != "sample")


def layers_read_by(op: Op) -> set[int]:
    """Return the nearest layers that an op's inputs come from."""
    layers: set[int] = set()
    for parent in op.parents:
        layers |= parent.layers
    return layers


def row_range(rows: Array) -> Array:
    """Return each row of a head's call once. Its rows are consecutive, and in order."""
    return np.arange(rows.flat[0], rows.flat[-1] + 1)


def by_row(rows: Array | None, *arrays: Array) -> list[Array] | None:
    """Group the elements of arrays by the row behind each.

    Returns the distinct rows in order, and then each array as `[row, element]`. So rows
    `[8, 7, 8, 7]` and the array `[a, b, c, d]` give `[7, 8]` and `[[b, d], [a, c]]`. Returns None
    if a row is unknown, or if the rows do not all have as many elements.
    """
    if rows is None or not rows.size:
        return None
    rows = rows.ravel()
    # Most calls are on the single row of one env step. Comparing bytes is the fastest test of that.
    is_single_row = rows[0] == rows[-1] and rows.tobytes() == rows[:1].tobytes() * rows.size
    if is_single_row:
        if rows[0] < 0:
            return None
        grouped = [rows[:1]]
        for array in arrays:
            grouped.append(array.reshape(1, -1))
        return grouped

    distinct_rows, counts = np.unique(rows, return_counts=True)
    if distinct_rows[0] < 0 or (counts != counts[0]).any():
        return None
    order = np.argsort(rows, kind="stable")
    grouped = [distinct_rows]
    for array in arrays:
        grouped.append(array.reshape(rows.size, -1)[order].reshape(len(distinct_rows), -1))
    return grouped
