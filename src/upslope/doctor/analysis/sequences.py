"""Follows the rows of a recurrent network's input through its hidden layers.

Such a network slices its input by time, and stacks its outputs again. So the rows that reach its
head may come from many calls, and in another order.
"""

from typing import NamedTuple

import numpy as np

from upslope.doctor.analysis.trace import Array, Op, unpacked


class Memory(NamedTuple):
    """The fingerprints of the hidden state that one row read, and of the one that it left."""

    call: Op
    before: int
    after: int


class Sequences:
    def __init__(self, ops: list[Op], first_inputs: dict[Op, int]) -> None:
        """The network's inputs are numbered through all its calls, from `first_inputs` on."""
        self.inputs: dict[Op, Array] = {}
        """The input behind each row of an op, or -1."""
        self.memories: dict[int, dict[int, Memory]] = {}
        """By input, and then by layer, where a call took a single step."""
        for op in ops:
            found: Array | None
            if op in first_inputs:
                found = first_inputs[op] + np.arange(len(op.network_input.states))
            else:
                found = self._from_parents(op) if op.layers and op.shape else None
            if found is not None and op.recurrence:
                found = self._through_recurrence(op, found)
            if found is not None and len(found) and op.size % len(found) == 0:
                self.inputs[op] = found

    def _from_parents(self, op: Op) -> Array | None:
        parents = op.parents[:1] if op.recurrence else op.parents
        known = [self.inputs[parent] for parent in parents if parent in self.inputs]
        if not known or op.rows_taken is None:
            return max(known, key=len, default=None)
        parts = []
        for parent in parents:
            count = int(np.prod(parent.shape[:-1]))
            inputs = self.inputs.get(parent, np.array([-1]))
            if count % len(inputs):
                return None
            parts.append(inputs.repeat(count // len(inputs)))
        return np.asarray(np.concatenate([*parts, [-1]])[unpacked(op.rows_taken)].ravel())

    def _through_recurrence(self, call: Op, inputs: Array) -> Array | None:
        recurrence, shape = call.recurrence, call.parents[0].shape
        assert recurrence is not None
        before, after = recurrence.memory_before, recurrence.memory_after
        if len(before) == len(inputs) and not recurrence.output:
            for row, *pair in zip(inputs.tolist(), before, after, strict=True):
                self.memories.setdefault(row, {})[call.layer] = Memory(call, *pair)
        if not recurrence.output or call.name.endswith("_cell"):
            return inputs
        if len(shape) != 3 or shape[0] * shape[1] != len(inputs):
            return None
        # The final hidden state, `[layer, sequence, unit]`, follows each sequence's last input.
        table = inputs.reshape(shape[:2])
        return np.tile(table[:, -1] if recurrence.batch_first else table[-1], call.shape[0])
