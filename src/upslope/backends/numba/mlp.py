"""A tanh MLP's forward and backward passes.

Activations are `[unit, row]`, so one vector register holds one unit for several rows, and a layer
of any width runs at the same pace. Rows are padded with zeros to whole tiles. Each layer's inputs
end in a unit that is always 1, which makes its biases the last row of its weights.

A small layer's products are computed here, in tiles that stay in registers: BLAS would spend a
third of its time on copying such operands. It takes over for large layers.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

from upslope.arrays import Array, aligned_zeros
from upslope.backends.numba import kernel

CHUNK = 480
"""Rows in one pass, so that the activations stay in the CPU's cache. A whole number of tiles."""

_LANES = 16 if "+avx512f" in get_host_cpu_features() else 8
_TILE_ROWS = 2 * _LANES
_SMALL_LAYER = 20_000
"""In weights."""

# tanh(x) ≈ x P(x²) / Q(x²), highest power first: a minimax fit of the relative error on [0, 8].
_TANH_P = np.array([1.529244868e-8, 2.193911560e-5, 3.574312803e-3, 1.344679488e-1, 1], np.float32)
_TANH_Q = np.array([8.547689429e-7, 3.415717753e-4, 2.617480183e-2, 4.678012419e-1, 1], np.float32)
_TANH_RANGE = np.float32(8)


class Mlp:
    """A gradient takes a `forward` and a `backward` for each `CHUNK` of rows."""

    def __init__(self, widths: tuple[int, ...], parameters: Array, gradient: Array) -> None:
        self._widths = np.array(widths)
        self._parameters = parameters
        self._gradient = gradient
        self._activations = aligned_zeros(CHUNK * (sum(widths) + len(widths)))
        self._scratch = aligned_zeros(max(max(CHUNK, a + 1) * b for a, b in pairwise(widths)))

    def forward(self, features: Array) -> Array:
        """`[rows, features]` to `[rows, outputs]`. Keeps the activations for `backward`."""
        assert len(features) <= CHUNK
        return _forward(self._widths, self._parameters, features, self._activations)

    def backward(self, output_gradient: Array) -> None:
        """Add these rows' share to the parameters' gradient."""
        memory = self._activations, self._scratch, self._gradient
        _backward(self._widths, self._parameters, output_gradient, *memory)

    def __call__(self, features: Array) -> Array:
        """The outputs for any number of rows."""
        if len(features) <= CHUNK:
            return _forward(self._widths, self._parameters, features, self._activations)
        starts = range(0, len(features), CHUNK)
        return np.concatenate([self.forward(features[start : start + CHUNK]) for start in starts])


@kernel
def _forward(widths: Array, parameters: Array, features: Array, memory: Array) -> Array:
    """Each layer is `above = tanh(weights.T @ below)`, the last without the tanh."""
    rows, units = len(features), _units(widths, len(features), memory)
    _lay_out(features, units)
    first, start = 0, 0
    for layer in range(1, len(widths)):
        inputs, outputs = widths[layer - 1] + 1, widths[layer]
        weights = parameters[start : start + inputs * outputs].reshape(inputs, outputs)
        below, above = units[first : first + inputs], units[first + inputs :][:outputs]
        for row in range(below.shape[1]):
            below[-1, row] = 1
        if weights.size > _SMALL_LAYER:
            np.dot(weights.T, below, above)
        else:
            _mix(weights, 1, outputs, below, above)
        if layer < len(widths) - 1:
            tanh_in_place(above.reshape(-1))
        first, start = first + inputs, start + weights.size
    result = np.empty((rows, widths[-1]), np.float32)
    for unit in range(widths[-1]):
        for row in range(rows):
            result[row, unit] = units[first + unit, row]
    return result


@kernel
def _backward(
    widths: Array,
    parameters: Array,
    output_gradient: Array,
    memory: Array,
    scratch: Array,
    gradient: Array,
) -> None:
    """Backpropagation. Each activation is overwritten with the gradient before its tanh:

    ∇weights += below @ above.T,    below ← (weights @ above) (1 − below²)
    """
    units = _units(widths, len(output_gradient), memory)
    first, end = len(units) - widths[-1], len(parameters)
    _lay_out(output_gradient, units[first:])
    for layer in range(len(widths) - 1, 0, -1):
        inputs, outputs = widths[layer - 1] + 1, widths[layer]
        start = end - inputs * outputs
        weights = parameters[start:end].reshape(inputs, outputs)
        below, above = units[first - inputs : first], units[first : first + outputs]

        share, sums = scratch[: weights.size].reshape(weights.shape), gradient[start:end]
        if weights.size > _SMALL_LAYER:
            np.dot(below, above.T, share)
        else:
            _dots(below, above, share)
        for index in range(weights.size):
            sums[index] += scratch[index]

        if layer > 1:
            tanhs = below[:-1].reshape(-1)
            passed = scratch[: tanhs.size].reshape(inputs - 1, below.shape[1])
            if weights.size > _SMALL_LAYER:
                np.dot(weights[:-1], above, passed)
            else:
                _mix(weights, outputs, 1, above, passed)
            for index in range(tanhs.size):
                tanhs[index] = scratch[index] * (np.float32(1) - tanhs[index] * tanhs[index])
        first, end = first - inputs, start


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
def _units(widths: Array, rows: int, memory: Array) -> Array:
    """Every layer's activations, from the features to the outputs, as one `[unit, row]`."""
    count, padded = -1, rows + -rows % _TILE_ROWS
    for width in widths:
        count += width + 1
    return memory[: count * padded].reshape(count, padded)


@kernel
def _lay_out(source: Array, units: Array) -> None:
    """From `[row, unit]`, into the first of `units`."""
    for unit in range(source.shape[1]):
        for row in range(len(source)):
            units[unit, row] = source[row, unit]
        for row in range(len(source), units.shape[1]):
            units[unit, row] = 0


@kernel
def _mix(weights: Array, unit_stride: int, term_stride: int, terms: Array, sums: Array) -> None:
    """`sums[u] = Σ weights.flat[u × unit_stride + t × term_stride] terms[t]`, in tiles of four
    units by two vectors. A tile that overhangs does the last unit again."""
    rows, last = terms.shape[1], len(sums) - 1
    for row in range(0, rows, _TILE_ROWS):
        for u0 in range(0, len(sums), 4):
            u1, u2, u3 = min(u0 + 1, last), min(u0 + 2, last), min(u0 + 3, last)
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = _repeat(np.float32(0))
            for term in range(len(terms)):
                a, b = _load(terms, term * rows + row), _load(terms, term * rows + row + _LANES)
                w0 = _repeat(weights.flat[np.uint64(term * term_stride + u0 * unit_stride)])
                w1 = _repeat(weights.flat[np.uint64(term * term_stride + u1 * unit_stride)])
                w2 = _repeat(weights.flat[np.uint64(term * term_stride + u2 * unit_stride)])
                w3 = _repeat(weights.flat[np.uint64(term * term_stride + u3 * unit_stride)])
                a0, a1, a2, a3 = _fma(w0, a, a0), _fma(w1, a, a1), _fma(w2, a, a2), _fma(w3, a, a3)
                b0, b1, b2, b3 = _fma(w0, b, b0), _fma(w1, b, b1), _fma(w2, b, b2), _fma(w3, b, b3)
            for unit, a, b in (u0, a0, b0), (u1, a1, b1), (u2, a2, b2), (u3, a3, b3):
                _store(sums, unit * rows + row, a)
                _store(sums, unit * rows + row + _LANES, b)


@kernel
def _dots(left: Array, right: Array, dots: Array) -> None:
    """`dots = left @ right.T`, in tiles of four by two, which overhang as in `_mix`."""
    rows, last = left.shape[1], len(left) - 1
    for u0 in range(0, len(left), 4):
        u1, u2, u3 = min(u0 + 1, last), min(u0 + 2, last), min(u0 + 3, last)
        for first in range(0, len(right), 2):
            second = min(first + 1, len(right) - 1)
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = _repeat(np.float32(0))
            for row in range(0, rows, _LANES):
                a, b = _load(right, first * rows + row), _load(right, second * rows + row)
                x0, x1 = _load(left, u0 * rows + row), _load(left, u1 * rows + row)
                x2, x3 = _load(left, u2 * rows + row), _load(left, u3 * rows + row)
                a0, a1, a2, a3 = _fma(x0, a, a0), _fma(x1, a, a1), _fma(x2, a, a2), _fma(x3, a, a3)
                b0, b1, b2, b3 = _fma(x0, b, b0), _fma(x1, b, b1), _fma(x2, b, b2), _fma(x3, b, b3)
            for unit, a, b in (u0, a0, b0), (u1, a1, b1), (u2, a2, b2), (u3, a3, b3):
                dots[unit, first], dots[unit, second] = _sum(a), _sum(b)


# Numba has no vector type, and finds no such tiles in plain loops. What follows lends it LLVM's.
# It stays in this file, since Numba's cache would miss a change to it in another.
# Each function returns its signature and the code to emit. Indices are flat, and are not checked.

_LLVM_VECTOR = ir.VectorType(ir.FloatType(), _LANES)


class _Vector(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _Vector("vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _LLVM_VECTOR))


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    numbers = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(numbers, [values[1]]), _LLVM_VECTOR.as_pointer())


@intrinsic
def _load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return _VECTOR(array, index), emit


@intrinsic
def _store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=4)

    return types.void(array, index, vector), emit


@intrinsic
def _repeat(_: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        index = ir.IntType(32)
        vector = builder.insert_element(_LLVM_VECTOR(None), values[0], index(0))
        return builder.shuffle_vector(vector, vector, ir.VectorType(index, _LANES)(None))

    return _VECTOR(types.float32), emit


@intrinsic
def _fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    """`x y + z`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        product = builder.fmul(*values[:2], flags=["contract"])
        return builder.fadd(product, values[2], flags=["contract"])

    return _VECTOR(x, y, z), emit


@intrinsic
def _sum(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        number, name = ir.FloatType(), f"llvm.vector.reduce.fadd.v{_LANES}f32"
        kind = ir.FunctionType(number, [number, _LLVM_VECTOR])
        reduce = get_or_insert_function(builder.module, kind, name)
        return builder.call(reduce, [number(0), values[0]], fastmath=["reassoc", "nsz"])

    return types.float32(vector), emit
