"""The tape as a graph: which layers a tensor comes from, and which input row each element does.

A *head* is a layer that no other layer reads. A *row* is one input in one forward pass; rows are
numbered through the whole trace, and a row's *state* is the fingerprint of that input.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np

from upslope.doctor.analysis.sequences import Memory, Sequences
from upslope.doctor.analysis.trace import Array, Op, Trace, unpacked

SOFTMAXES = ("softmax", "log_softmax", "Categorical.logits")

_NONE: frozenset[int] = frozenset()
_MAX_ENTRIES = 4
_MAX_DEPTH = 60
_SLICES = ("getitem", "split", "narrow", "select")


class Graph:
    def __init__(self, trace: Trace) -> None:
        self.ops = trace.ops
        self.named: dict[str, list[Op]] = defaultdict(list)
        self.calls: dict[int, list[Op]] = defaultdict(list)
        """Each layer's calls. A layer is known by the node of its weight."""
        self.feeds: dict[int, set[int]] = defaultdict(set)
        """The layers that each layer reads."""
        self.entries: dict[Op, tuple[Op, ...]] = {}
        """For a layer's call, the calls where its input entered the network."""
        _split_heads(trace)
        for op in trace.ops.values():
            self.named[op.name].append(op)
            self._trace_lineage(op)
        self.heads = set(self.calls).difference(*self.feeds.values())
        actions = trace.asides.continuous_actions
        self.actors = self._actors(actions.size if actions else 0)
        """The layers that give a continuous action, and that a critic reads."""
        self._rows: dict[Op, Array | None] = {}
        self._pooled: set[int] = set()
        """The rows that are made from several inputs."""
        self._number_rows()

    def _trace_lineage(self, op: Op) -> None:
        layers = live = _NONE
        for parent in op.parents:
            if not parent.layers <= layers:
                layers = layers | parent.layers if layers else parent.layers
            if not parent.live_layers <= live:
                live = live | parent.live_layers if live else parent.live_layers
        if op.layer_call:
            layer = op.layer
            self.calls[layer].append(op)
            self.feeds[layer] |= layers
            self.entries[op] = (op,) if op.enters_network else self._entries_behind(op)
            layers = live = frozenset([layer])
        elif op.name == "tensor":  # It copies the numbers, even if it requires a gradient.
            live = _NONE
        elif op.name == "sample" or (op.packed and op.packed.kind != "f"):
            layers = _NONE
        op.layers, op.live_layers = layers, live if op.requires_grad else _NONE

    def _actors(self, size: int) -> set[int]:
        """They give `size` numbers, or a deviation for each as well. What reads them reads data
        too, unlike what follows a hidden layer."""
        shapes = {layer: self.ops[layer].shape for layer in self.calls.keys() & self.ops.keys()}
        firsts = {shapes.get(op.layer) for op in self.entries if op.enters_network}
        return {
            layer
            for reader, shape in shapes.items()
            for layer in self.feeds[reader]
            if (width := self.calls[layer][0].shape[-1:]) in ((size,), (2 * size,))
            if shape in firsts or shape[-1:] != width
        }

    def reads_an_actor(self, head: int) -> bool:
        return any(self.feeds[layer] & self.actors for layer in self.body([head]))

    def _entries_behind(self, call: Op) -> tuple[Op, ...]:
        start = call.parents[:1] if call.recurrence else call.parents
        behind = ancestors(start, lambda op: bool(op.layers) and op not in self.entries)
        found = {entry for op in behind for entry in self.entries.get(op, ())}
        return tuple(sorted(found, key=lambda op: op.time)[-_MAX_ENTRIES:])

    def _number_rows(self) -> None:
        self.passes = [op for op in self.entries if op.enters_network]
        """Where each forward pass entered the network."""
        read = [entry.network_input.states for entry in self.passes]
        starts = np.cumsum([0, *map(len, read)])
        first_inputs = dict(zip(self.passes, starts.tolist(), strict=False))
        input_states = np.fromiter(chain(*read, [-1]), np.int64)
        recurrent = {head for head in self.heads if self.recurrent_layers([head])}
        self._sequences = Sequences(list(self.ops.values()) if recurrent else [], first_inputs)
        states, inputs = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        known, total, candidates = dict[object, Array](), 0, self._candidates()
        last_layers = self.heads | self.actors
        calls = (call for last in last_layers for call in self.calls[last] if self.entries[call])
        for call in sorted(calls, key=lambda op: op.time):
            entries = self.entries[call]
            parts = [entry.network_input.states for entry in entries]
            followed, own = self._sequences.inputs.get(call, ()), math.prod(call.shape[:-1])
            count = own if call.name == "linear" or len(followed) == own else len(parts[0])
            count //= candidates.get(call, 1)
            if not count or call.size % count:
                continue
            one_kind = len({entry.layer for entry in entries}) == 1
            if len(followed) == count and one_kind and call.layer in recurrent:
                numbers = np.asarray(followed)
                key: object = numbers.tobytes()
                found = input_states[numbers]
            elif any(len(each) % count for each in parts):
                continue
            else:
                key, found = entries, _combined(parts, count)
                numbers = first_inputs[entries[0]] + np.arange(count)
                if len(parts[0]) != count and key not in known:
                    self._pooled.update(range(total, total + count))
            if key not in known:
                known[key], total = np.arange(total, total + count), total + count
                states.append(found)
                inputs.append(numbers)
            if len(known[key]) == count:
                self._rows[call] = known[key].repeat(call.size // count).reshape(call.shape)
        self.states, self._inputs = np.concatenate(states), np.concatenate(inputs)
        # A row of padding counts with the latest pass before it.
        placed = np.where(self._inputs < 0, np.maximum.accumulate(self._inputs), self._inputs)
        self.pass_of = (np.searchsorted(starts, placed, "right") - 1).clip(min=0)
        self._offsets = self._inputs - starts[self.pass_of]
        self.row_times = np.array([entry.time for entry in self.passes], int)[self.pass_of]

    def _candidates(self) -> dict[Op, int]:
        """A head may score each action apart, from an input of its own. Those then make one row."""
        narrow = {head for head in self.heads if self.calls[head][0].shape[-1:] == (1,)}
        found = {}
        for op in self.on(narrow, *SOFTMAXES):
            behind = ancestors([op], lambda each: bool(each.layers) and each not in self.entries)
            calls = [each for each in behind if each in self.entries]
            if len(calls) == 1 and calls[0].size == op.size:
                found[calls[0]] = next((length for length in op.shape[::-1] if length > 1), 1)
        return found

    def input(self, row: int) -> Array | None:
        """What the network read, unless it was too large to keep."""
        entry, offset = self.passes[self.pass_of[row]], self._offsets[row]
        if entry.network_input.values is None or offset < 0 or row in self._pooled:
            return None
        inputs = unpacked(entry.network_input.values)
        return inputs[offset] if offset < len(inputs) else None

    def memories(self, row: int) -> dict[int, Memory]:
        """The hidden state that each recurrent layer had for this row."""
        return self._sequences.memories.get(int(self._inputs[row]), {})

    def recurrent_layers(self, heads: Iterable[int]) -> set[int]:
        return {layer for layer in self.body(heads) if self.calls[layer][0].recurrence}

    def checksums(self, heads: set[int]) -> dict[Op, int]:
        """For each call of these heads, a number for the weights that its forward pass used."""
        bodies = {head: self.body([head]) for head in heads}
        latest, found = dict[int, int](), {}
        for call in self.entries:
            layer = call.layer
            latest[layer] = call.checksum
            if layer in heads:
                found[call] = hash(frozenset(latest.get(each, 0) for each in bodies[layer]))
        return found

    def rows(self, op: Op, depth: int = 0) -> Array | None:
        """The row behind each element, or None where rows have been mixed."""
        if op not in self._rows:
            known = bool(op.parents) and op not in self.entries and depth < _MAX_DEPTH
            self._rows[op] = self._derive_rows(op, depth + 1) if known else None
        return self._rows[op]

    def _derive_rows(self, op: Op, depth: int) -> Array | None:
        parents = [parent for parent in op.parents if parent.layers]
        if op.taken:
            parts = [self.rows(parent, depth) if parent.layers else None for parent in op.parents]
            filled = [
                np.full(parent.size, -1) if part is None else part.ravel()
                for parent, part in zip(op.parents, parts, strict=True)
            ]
            return np.asarray(np.concatenate(filled)[unpacked(op.taken)])
        if op.name in ("setitem", "cat", "stack") or not op.size:
            return None
        # Of a new and an old log-probability, the new one decides.
        candidates = [
            self.rows(p, depth) for p in [p for p in parents if p.requires_grad] or parents
        ]
        known = [rows for rows in candidates if rows is not None and rows.size]
        if not known:
            return None
        rows = max(known, key=lambda each: each.flat[0]) if op.name in ("sub", "div") else known[0]
        if rows.size == op.size:
            return rows.reshape(op.shape)
        if rows.size % op.size == 0:
            grouped = rows.reshape(op.size, -1)
            same = (grouped[:, 0] == grouped[:, -1]).all()
            return grouped[:, 0].reshape(op.shape) if same else None
        if op.shape[: rows.ndim] == rows.shape and "." in op.name:  # A distribution's own tensor.
            return rows.repeat(op.size // rows.size).reshape(op.shape)
        try:
            return np.broadcast_to(rows, op.shape)
        except ValueError:
            return None

    def body(self, heads: Iterable[int]) -> set[int]:
        """The heads, and all the layers behind them. An actor is no part of its critic."""
        found, waiting = set[int](), list(heads)
        while waiting:
            layer = waiting.pop()
            if layer not in found:
                found.add(layer)
                waiting += self.feeds[layer] - self.actors
        return found

    def width(self, layer: int) -> int:
        call = self.calls[layer][0]
        rows = self.rows(call)
        if call.name == "linear" or rows is None:
            return call.shape[-1] if call.shape else 1
        return call.size // len(np.unique(rows))

    def on(self, layers: set[int], *names: str) -> list[Op]:
        """The ops with these names that follow one of these layers, in order."""
        ops = [op for name in names for op in self.named.get(name, ())]
        found = [op for op in ops if any(parent.layers & layers for parent in op.parents)]
        return sorted(found, key=lambda op: op.time)


def _split_heads(trace: Trace) -> None:
    """Where one layer gives the logits and the value too, the value becomes a head of its own."""
    slices = [
        op for op in trace.ops.values() if op.name in _SLICES and op.parents[0].name == "linear"
    ]
    normalized = (op for op in trace.ops.values() if op.name.endswith(("softmax", ".logits")))
    logits = {op.parents[0] for op in normalized} if slices else set()
    picked = [
        op.parents[0] for op in slices if op in logits and op.shape[-1:] < op.parents[0].shape[-1:]
    ]
    layers = {call.layer for call in picked if call.shape[-1] > 2}
    for op in slices:
        call = op.parents[0]
        if call.layer in layers and op not in logits and op.size * call.shape[-1] == call.size:
            op.name, op.parents = "column", call.parents
            assert call.layer_call is not None
            op.layer_call = call.layer_call._replace(layer=-call.layer)
            op.module_site, op.arguments = call.module_site, call.arguments
            op.taken = op.rows_taken = None


def ancestors(ops: Iterable[Op], through: Callable[[Op], bool] = lambda _: True) -> Iterator[Op]:
    """The ops and all that they come from, nearest first. Stops at those that `through` refuses."""
    waiting = list(ops)
    seen = set(waiting)
    for op in waiting:
        yield op
        if through(op):
            fresh = [parent for parent in dict.fromkeys(op.parents) if parent not in seen]
            seen.update(fresh)
            waiting += fresh


def by_row(rows: Array | None, *arrays: Array) -> list[Array] | None:
    """The distinct rows in order, then each array as `[row, element]`."""
    if rows is None or not rows.size:
        return None
    rows = rows.ravel()
    if rows.size == 1 or (rows[0] == rows[-1] and rows.tobytes() == rows[:1].tobytes() * rows.size):
        return [rows[:1], *(array.reshape(1, -1) for array in arrays)] if rows[0] >= 0 else None
    distinct, counts = np.unique(rows, return_counts=True)
    if distinct[0] < 0 or (counts != counts[0]).any():
        return None
    order = np.argsort(rows, kind="stable")
    shaped = (array.reshape(rows.size, -1)[order].reshape(len(distinct), -1) for array in arrays)
    return [distinct, *shaped]


def _combined(inputs: list[list[int]], count: int) -> Array:
    if len(inputs) == 1 and len(inputs[0]) == count:
        return np.array(inputs[0], np.int64)
    parts = np.hstack([np.reshape(each, (count, -1)) for each in inputs])
    return np.asarray(parts @ np.arange(1, 2 * parts.shape[1], 2) ** 2)
