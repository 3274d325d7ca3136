"""A recurrent policy's memory: a tanh layer and an LSTM, which the actor and the critic share.

A *memory* is the LSTM's hidden state and its cell state, side by side, and is zero when an episode
starts. A step's features carry the memory from before that step, as their last field. So any step
can be evaluated alone, and any step can start a sequence.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from upslope.arrays import Array
from upslope.config.algorithms import Algorithm
from upslope.policy.observation_layout import columns, record_dtype

DEFAULT_WIDTH = 64
"""The LSTM's width where there is no hidden layer to take it from."""

GATES = 4
"""The LSTM's weights and biases stack its input, forget, cell and output gates, in that order."""

LSTM_NAMES = (
    "input.weight",
    "input.bias",
    "weight_ih_l0",
    "weight_hh_l0",
    "bias_ih_l0",
    "bias_hh_l0",
)
"""The parameters, with the shapes and the order of a `torch.nn.Linear` and a `torch.nn.LSTM`."""


def lstm_width(settings: Algorithm) -> int:
    """Return the LSTM's width: that of the first hidden layer, or 0 if there is no LSTM."""
    if not settings.recurrent:
        return 0
    if not settings.hidden:
        return DEFAULT_WIDTH
    return settings.hidden[0]


def lstm_shapes(inputs: int, width: int) -> list[tuple[int, ...]]:
    """Return the shape of each parameter in `LSTM_NAMES`. A width of 0 has no parameters."""
    if width == 0:
        return []
    gate_weights = (GATES * width, width)
    gate_biases = (GATES * width,)
    return [(width, inputs), (width,), gate_weights, gate_weights, gate_biases, gate_biases]


def lstm_step(lstm: Sequence[Array], inputs: Array, memory: Array) -> Array:
    """Return the next memory, `[batch, 2 × width]`, after these inputs, `[batch, feature]`.

    With the hidden state h and the cell state c (Hochreiter and Schmidhuber, 1997; Gers et al.,
    2000):

        x = tanh(W inputs + b)
        i, f, g, o = Wₓ x + bₓ + Wₕ h + bₕ
        c' = σ(f) c + σ(i) tanh(g)
        h' = σ(o) tanh(c')
    """
    layer_weights, layer_bias, input_weights, hidden_weights, input_bias, hidden_bias = lstm
    hidden, cell = np.split(memory, 2, axis=1)
    x = np.tanh(inputs @ layer_weights.T + layer_bias)
    gates = x @ input_weights.T + input_bias + hidden @ hidden_weights.T + hidden_bias
    i, f, g, o = np.split(gates, GATES, axis=1)
    next_cell = _sigmoid(f) * cell + _sigmoid(i) * np.tanh(g)
    next_hidden = _sigmoid(o) * np.tanh(next_cell)
    return np.hstack([next_hidden, next_cell])


def _sigmoid(x: Array) -> Array:
    """Return `1 / (1 + exp(−x))`, in a form that cannot overflow."""
    return np.asarray((1 + np.tanh(x / 2)) / 2)


def dtype_with_memory(features: np.dtype[Any], size: int) -> np.dtype[Any]:
    """Return the type of a record with the fields of `features`, and then a memory of this size.

    `features` is either the type of a plain vector, which becomes one field, or a record type.
    """
    fields = [features]
    if features.names:
        fields = [features[name] for name in features.names]
    fields.append(np.dtype((np.float32, (size,))))
    return record_dtype(fields)


def with_memory(features: Array, memory: Array, dtype: np.dtype[Any]) -> Array:
    """Join a batch of features and its memories into records. `dtype_with_memory` gives `dtype`."""
    records = np.empty(len(features), dtype)
    fields = [*columns(features), memory]
    for column, values in zip(columns(records), fields, strict=True):
        column[...] = values
    return records
