"""Which input is behind each vector of activations, in a recurrent network?

Such a network slices its input by time, and stacks its outputs again. So the vectors that reach
its last layer may come from many calls, and in another order. The inputs of all calls are numbered
through the trace, and those numbers are handed down from op to op, an *op* being a tensor with the
call that made it. A *vector* is one slice of a tensor along its last axis.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from upslope.doctor.analysis.trace import Array, Op, unpacked


class Memory(NamedTuple):
    """The hidden state of one recurrent layer, around one step of one sequence."""

    call: Op
    """The layer's call."""
    before: int
    """The fingerprint of the hidden state that the step read."""
    after: int
    """The fingerprint of the hidden state that it left."""


class Sequences:
    """The inputs behind the hidden ops of recurrent networks."""

    def __init__(self, ops: Iterable[Op], first_inputs: dict[Op, int]) -> None:
        """Follow `ops` in order. `first_inputs` numbers the first input of each forward pass."""
        self.inputs: dict[Op, Array] = {}
        """`[vector]`: the input behind each vector of an op, or -1."""
        self.memories: dict[int, dict[int, Memory]] = {}
        """By input, and then by layer. It holds only the calls that took a single step."""
        for op in ops:
            inputs: Array | None = None
            if op in first_inputs:
                inputs = first_inputs[op] + np.arange(len(op.network_input.states))
            elif op.layers and op.shape:
                inputs = self._inherit_inputs(op)
            if inputs is not None and op.recurrence:
                inputs = self._pass_through_recurrence(op, inputs)
            if inputs is not None and len(inputs) and op.size % len(inputs) == 0:
                self.inputs[op] = inputs

    def _inherit_inputs(self, op: Op) -> Array | None:
        """Return the number of the network input behind each vector of an op, from its parents'.

        Most ops, such as `tanh`, leave the vectors in order. An op such as `torch.stack(outputs)`
        or `hidden[:, -1]` rearranges them, and their numbers are then rearranged in the same way.
        Returns None if the numbers cannot be told.
        """
        parents = op.parents
        if op.recurrence:  # Its other parents are its memory and its weights.
            parents = parents[:1]
        known = [self.inputs[parent] for parent in parents if parent in self.inputs]
        if not known or op.rows_taken is None:
            # The op keeps its vectors in order. A parent with fewer of them is broadcast.
            return max(known, key=len, default=None)

        # `rows_taken` gives the position of each of the op's vectors among all its parents'.
        sources = []
        for parent in parents:
            vector_count = math.prod(parent.shape[:-1])
            inputs = self.inputs.get(parent, np.array([-1]))
            if vector_count % len(inputs):
                return None
            sources.append(inputs.repeat(vector_count // len(inputs)))
        sources.append(np.array([-1]))  # Padding is taken from position -1.
        return np.asarray(np.concatenate(sources)[unpacked(op.rows_taken)].ravel())

    def _pass_through_recurrence(self, call: Op, inputs: Array) -> Array | None:
        """Return the numbers of the inputs behind one output of a recurrent layer.

        In `output, hidden = gru(x, hidden)`, `call` is one of the two results, and `inputs` numbers
        the vectors of `x`. `output` has a vector for each of them, while `hidden` has one only for
        each sequence's last. If the call took a single step, its hidden states are also noted in
        `memories`.
        """
        recurrence = call.recurrence
        assert recurrence is not None
        is_main_output = recurrence.output == 0
        took_single_step = len(recurrence.memory_before) == len(inputs)  # One memory per input.
        if is_main_output and took_single_step:
            for number, before, after in zip(
                inputs.tolist(), recurrence.memory_before, recurrence.memory_after, strict=True
            ):
                self.memories.setdefault(number, {})[call.layer] = Memory(call, before, after)
        # A cell, such as `LSTMCell`, takes one step, so each of its results has a vector per input.
        if is_main_output or call.name.endswith("_cell"):
            return inputs

        # The final hidden state, `[layer, sequence, unit]`, follows each sequence's last input.
        input_shape = call.parents[0].shape  # [step, sequence, feature], unless `batch_first`.
        if len(input_shape) != 3 or math.prod(input_shape[:2]) != len(inputs):
            return None
        by_step = inputs.reshape(input_shape[:2])
        if recurrence.batch_first:
            by_step = by_step.T
        num_layers = call.shape[0]
        return np.tile(by_step[-1], num_layers)
