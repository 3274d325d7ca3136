"""A tanh MLP's forward and backward passes, on its slice of the flat parameters."""

from itertools import pairwise

import numpy as np
import torch

from upslope.arrays import Array
from upslope.learners.fused.compiling import kernel

CHUNK = 240
"""Rows in one pass. The activations then stay in the CPU's cache, and at a width of 64 each product
is small enough (under a million multiplications) for OpenBLAS to skip copying its operands."""

# tanh(x) ≈ x P(x²) / Q(x²), highest power first: a minimax fit of the relative error on [0, 8].
_TANH_P = np.array([1.529244868e-8, 2.193911560e-5, 3.574312803e-3, 1.344679488e-1, 1], np.float32)
_TANH_Q = np.array([8.547689429e-7, 3.415717753e-4, 2.617480183e-2, 4.678012419e-1, 1], np.float32)
_TANH_RANGE = np.float32(8)


class Mlp:
    """A gradient takes one `begin`, then a `forward` and a `backward` for each `CHUNK` of rows."""

    def __init__(self, widths: tuple[int, ...], parameters: Array, gradient: Array) -> None:
        self._widths = np.array(widths)
        self._parameters = parameters
        self._gradient = gradient
        self._transposed = _aligned(len(parameters))
        self._activations = _aligned(CHUNK * sum(widths[1:]))
        largest = max(max(CHUNK, inputs) * outputs for inputs, outputs in pairwise(widths))
        self._scratch = _aligned(3, largest)

    def begin(self) -> None:
        """Copy the weights, transposed: a product with a transposed view is half as fast."""
        _transpose(self._widths, self._parameters, self._transposed)

    def forward(self, features: Array) -> Array:
        """`[rows, features]` to `[rows, outputs]`. Keeps the activations for `backward`."""
        assert len(features) <= CHUNK
        return _forward(self._widths, self._parameters, features, self._activations)

    def backward(self, features: Array, output_gradient: Array) -> None:
        """Add these rows' share to the parameters' gradient."""
        _backward(
            self._widths,
            self._transposed,
            features,
            self._activations,
            self._scratch,
            output_gradient,
            self._gradient,
        )

    def __call__(self, features: Array) -> Array:
        """The outputs for any number of rows."""
        if len(features) <= CHUNK:
            return self.forward(features)
        starts = range(0, len(features), CHUNK)
        return np.concatenate([self.forward(features[start : start + CHUNK]) for start in starts])


def _aligned(*shape: int) -> Array:
    """Memory from torch, which starts it on a cache line. The products run faster there."""
    return torch.empty(shape, dtype=torch.float32).numpy()


@kernel
def _matrix(memory: Array, start: int, rows: int, columns: int) -> Array:
    return memory[start : start + rows * columns].reshape(rows, columns)


@kernel
def tanh_in_place(numbers: Array) -> None:
    """Within 4e-7 of tanh. Unlike the library's, it has no branch or call, so it vectorizes."""
    for index in range(len(numbers)):
        x = numbers[index]
        x = _TANH_RANGE if x > _TANH_RANGE else x  # min() and max() could swallow a NaN.
        x = -_TANH_RANGE if x < -_TANH_RANGE else x
        square, p, q = x * x, _TANH_P[0], _TANH_Q[0]
        for power in range(1, len(_TANH_P)):
            p = p * square + _TANH_P[power]
            q = q * square + _TANH_Q[power]
        numbers[index] = x * p / q


@kernel
def _forward(widths: Array, parameters: Array, features: Array, activations: Array) -> Array:
    """Each layer is `above = tanh(below @ weights + biases)`, the last without the tanh."""
    rows, last = len(features), len(widths) - 1
    below, start, kept = features, 0, 0
    for layer in range(1, last + 1):
        inputs, outputs = widths[layer - 1], widths[layer]
        end = start + (inputs + 1) * outputs
        above, biases = _matrix(activations, kept, rows, outputs), parameters[end - outputs : end]
        np.dot(below, _matrix(parameters, start, inputs, outputs), above)
        for row in range(rows):
            for unit in range(outputs):
                above[row, unit] += biases[unit]
        if layer < last:
            tanh_in_place(above.reshape(-1))
        below, start, kept = above, end, kept + CHUNK * outputs
    return below.copy()


@kernel
def _transpose(widths: Array, parameters: Array, transposed: Array) -> None:
    """Every layer but the first, through which no gradient has to pass."""
    start = (widths[0] + 1) * widths[1]
    for layer in range(2, len(widths)):
        inputs, outputs = widths[layer - 1], widths[layer]
        weights = _matrix(parameters, start, inputs, outputs)
        flipped = _matrix(transposed, start, outputs, inputs)
        for source in range(inputs):
            for unit in range(outputs):
                flipped[unit, source] = weights[source, unit]
        start += (inputs + 1) * outputs


@kernel
def _backward(
    widths: Array,
    transposed: Array,
    features: Array,
    activations: Array,
    scratch: Array,
    output_gradient: Array,
    gradient: Array,
) -> None:
    """From the last layer down. `above` is the gradient at a layer's output, before its tanh:

    ∇weights = below.T @ above,  ∇biases = Σ above,  next above = (above @ weights.T) (1 − below²)
    """
    rows = len(features)
    above, end, kept = output_gradient, len(gradient), len(activations)
    for layer in range(len(widths) - 1, 0, -1):
        inputs, outputs = widths[layer - 1], widths[layer]
        start = end - (inputs + 1) * outputs
        kept -= CHUNK * outputs
        below = _matrix(activations, kept - CHUNK * inputs, rows, inputs) if layer > 1 else features

        np.dot(below.T, above, _matrix(scratch[0], 0, inputs, outputs))
        weight_gradient, product = gradient[start : end - outputs], scratch[0]
        for index in range(len(weight_gradient)):
            weight_gradient[index] += product[index]
        bias_gradient = gradient[end - outputs : end]
        for row in range(rows):
            for unit in range(outputs):
                bias_gradient[unit] += above[row, unit]

        if layer > 1:
            passed = _matrix(scratch[1 + layer % 2], 0, rows, inputs)
            np.dot(above, _matrix(transposed, start, outputs, inputs), passed)
            flat, tanhs = passed.reshape(-1), below.reshape(-1)
            for index in range(len(flat)):
                flat[index] *= np.float32(1) - tanhs[index] * tanhs[index]
            above = passed
        end = start
