"""How many rows does a call of a network's last layer have, and which inputs are they?

An *entry* is a layer's call that reads data, and so begins a forward pass. The *inputs* that
entries read are numbered through the whole trace. A *row* is what a last layer gives one output
for. Usually it is one input, but a network may pool several, or read an observation in several
parts. Two last layers on the same inputs, such as a policy and its critic, share their rows. A
row's *state* is a fingerprint of its inputs.
"""

import math

import numpy as np

from upslope.doctor.analysis.sequences import Sequences
from upslope.doctor.analysis.trace import Array, Op


class RowNumbering:
    """Hands out row numbers to the calls of last layers, which must come in order."""

    def __init__(self, passes: list[Op]) -> None:
        """Number the inputs of `passes`, which holds the entry of every forward pass."""
        input_states: list[int] = []
        self.first_inputs: dict[Op, int] = {}
        """The number of each entry's first input."""
        for entry in passes:
            self.first_inputs[entry] = len(input_states)
            input_states += entry.network_input.states
        self.pass_starts = np.array([*self.first_inputs.values(), len(input_states)])
        """`[pass + 1]`: the number of each pass's first input, and then the count of all inputs."""
        self.sequences = Sequences([], {})
        """Set this for a recurrent network, which reorders its inputs on the way to its head."""
        self.pooled_rows: set[int] = set()
        """The rows that are made from several inputs."""
        # The last state is that of padding, whose input has the number -1.
        self._input_states = np.array([*input_states, -1], np.int64)
        self._rows_by_source: dict[bytes | tuple[Op, ...], Array] = {}
        """The rows given out so far, by the bytes of their inputs' numbers or by their entries."""
        self._row_count = 0
        self._states = [np.empty(0, np.int64)]
        self._inputs = [np.empty(0, np.int64)]

    def assign_rows(
        self, call: Op, entries: tuple[Op, ...], *, inputs_per_row: int, is_recurrent: bool
    ) -> Array | None:
        """Number the rows of one call of a last layer, and return the row of each of its outputs.

        For the logits of two observations over three actions, the result may be
        `[[7, 7, 7], [8, 8, 8]]`. It is None if the outputs cannot be shared out among the inputs.

        `entries` are the calls of first layers that `call` comes from. `inputs_per_row` is 1,
        unless the network scores each action from an input of its own, as in
        `Categorical(logits=actor(state_action_pairs).squeeze(-1))`. Then it is the number of
        actions. `is_recurrent` says whether the network has a recurrent layer.
        """
        # Only in a recurrent network is the input behind each of the call's vectors followed.
        followed_inputs = self.sequences.inputs.get(call, ())
        input_count = math.prod(call.shape[:-1])
        if call.name != "linear" and len(followed_inputs) != input_count:
            # The leading axes of another layer, such as a convolution, need not all be rows.
            input_count = len(entries[0].network_input.states)
        row_count = input_count // inputs_per_row
        if not row_count or call.size % row_count:
            return None

        first_layers = {entry.layer for entry in entries}
        rows: Array | None
        # A recurrent network's outputs may be stacked from many passes, so each gets the row of the
        # input that it was followed from. That needs all inputs to enter by one first layer.
        if is_recurrent and len(followed_inputs) == row_count and len(first_layers) == 1:
            rows = self._rows_of_inputs(np.asarray(followed_inputs))
        else:
            rows = self._rows_of_entries(entries, row_count)
        if rows is None or len(rows) != row_count:
            return None
        outputs_per_row = call.size // row_count
        return rows.repeat(outputs_per_row).reshape(call.shape)

    def _rows_of_inputs(self, inputs: Array) -> Array:
        """Return one row for each of these inputs. The same inputs get the same rows again."""
        source = inputs.tobytes()
        if source not in self._rows_by_source:
            self._rows_by_source[source] = self._add_rows(self._input_states[inputs], inputs)
        return self._rows_by_source[source]

    def _rows_of_entries(self, entries: tuple[Op, ...], count: int) -> Array | None:
        """Return `count` rows for the forward pass that began at these calls of first layers.

        There are several such calls if the network reads an observation in parts, such as an image
        and a vector. The inputs of each call are shared out evenly among the rows, and the result
        is None if they cannot be. A second last layer on the same pass gets the same rows again.
        """
        parts = []  # For each entry, the states of its inputs as `[row, input]`.
        for entry in entries:
            states = np.array(entry.network_input.states, np.int64)
            if len(states) % count:
                return None
            parts.append(states.reshape(count, -1))
        if entries not in self._rows_by_source:
            inputs = self.first_inputs[entries[0]] + np.arange(count)
            rows = self._add_rows(_combine_states(np.hstack(parts)), inputs)
            inputs_per_row = parts[0].shape[1]
            if inputs_per_row != 1:
                self.pooled_rows.update(rows.tolist())
            self._rows_by_source[entries] = rows
        return self._rows_by_source[entries]

    def _add_rows(self, states: Array, inputs: Array) -> Array:
        """Number as many new rows as there are inputs, and return them."""
        rows = np.arange(self._row_count, self._row_count + len(inputs))
        self._row_count += len(inputs)
        self._states.append(states)
        self._inputs.append(inputs)
        return rows

    def states(self) -> Array:
        """Return the state of every row so far."""
        return np.concatenate(self._states)

    def inputs(self) -> Array:
        """Return the number of every row's input, or -1 for padding."""
        return np.concatenate(self._inputs)

    def pass_of_each(self, inputs: Array) -> Array:
        """Return the index of each input's pass. Padding counts with the latest pass before it."""
        is_padding = inputs < 0
        latest_so_far = np.maximum.accumulate(inputs)
        real_inputs = np.where(is_padding, latest_so_far, inputs)
        return (np.searchsorted(self.pass_starts, real_inputs, "right") - 1).clip(min=0)


def _combine_states(states: Array) -> Array:
    """Make one fingerprint for each row from `[row, input]` ones. A single one stays as it is."""
    # Each input has a weight of its own (1, 9, 25 ...), so that their order matters.
    weights = np.arange(1, 2 * states.shape[1], 2) ** 2
    return np.asarray(states @ weights)
