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
"""Where there is no hidden layer to take the width from."""

NAMES = "input.weight", "input.bias", "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"
"""The parameters, with the shapes and the order of a `torch.nn.Linear` and a `torch.nn.LSTM`."""


def lstm_width(settings: Algorithm) -> int:
    """That of the first hidden layer, or 0 if the policy is not recurrent."""
    return (*settings.hidden, DEFAULT_WIDTH)[0] if settings.recurrent else 0


def lstm_shapes(inputs: int, width: int) -> list[tuple[int, ...]]:
    weights, biases = [(4 * width, width)] * 2, [(4 * width,)] * 2
    return [(width, inputs), (width,), *weights, *biases] if width else []


def lstm_step(lstm: Sequence[Array], inputs: Array, memory: Array) -> Array:
    """The next memory (Hochreiter and Schmidhuber, 1997; Gers et al., 2000):

    c' = σ(f) c + σ(i) tanh(g),    h' = σ(o) tanh(c')
    """
    weight, bias, input_weight, hidden_weight, input_bias, hidden_bias = lstm
    inputs = np.tanh(inputs @ weight.T + bias)
    hidden, cell = np.split(memory, 2, axis=1)
    gates = inputs @ input_weight.T + input_bias + hidden @ hidden_weight.T + hidden_bias
    i, f, g, o = np.split(gates, 4, axis=1)
    cell = _sigmoid(f) * cell + _sigmoid(i) * np.tanh(g)
    return np.hstack([_sigmoid(o) * np.tanh(cell), cell])


def _sigmoid(x: Array) -> Array:
    return np.asarray((1 + np.tanh(x / 2)) / 2)  # It cannot overflow.


def dtype_with_memory(features: np.dtype[Any], size: int) -> np.dtype[Any]:
    fields = [features[name] for name in features.names] if features.names else [features]
    return record_dtype([*fields, np.dtype((np.float32, (size,)))])


def with_memory(features: Array, memory: Array, dtype: np.dtype[Any]) -> Array:
    records = np.empty(len(features), dtype)
    for column, values in zip(columns(records), [*columns(features), memory], strict=True):
        column[...] = values
    return records
