"""Arithmetic on whole vectors of `LANES` float32 numbers, for use inside Numba kernels.

The vectors are LLVM's portable ones, which it maps onto whatever the CPU has. No index is checked.

Each public name is a Numba *intrinsic*. Numba calls it while it compiles a kernel, with the types
of the arguments. It returns its signature, and a function `emit` that writes its code through a
`builder` of LLVM's instructions. So a Python `for` here is unrolled at compile time, and only
`cgutils.for_range` makes a loop that runs in the kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from upslope.backends.numba import LANES

TILE_ROWS = 6
"""Six rows of two vectors, with their operands, fill AVX2's sixteen registers."""

SHORT_TILE_ROWS = 4

Builder = Any
"""An `llvmlite.ir.IRBuilder`."""

Value = Any
"""An `llvmlite.ir.Value`: it stands for a number, a vector or a pointer of the running kernel."""

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_LANE_INDEX = ir.IntType(32)
_ALIGNMENT = 4
"""In bytes. A vector in memory may start at any float32."""

# tanh(x) ≈ x P(x²) / Q(x²), highest power first: a minimax fit of the relative error on [0, 8].
_TANH_P = 1.529244868e-8, 2.193911560e-5, 3.574312803e-3, 1.344679488e-1, 1.0
_TANH_Q = 8.547689429e-7, 3.415717753e-4, 2.617480183e-2, 4.678012419e-1, 1.0
_TANH_RANGE = 8.0


def _constant(number: float) -> Value:
    """Return a vector with this number in every lane."""
    return _VECTOR([number] * LANES)


def _broadcast(builder: Builder, number: Value) -> Value:
    """Emit a vector with this number, which is known only at run time, in every lane."""
    zeros = _VECTOR(None)
    in_first_lane = builder.insert_element(zeros, number, _LANE_INDEX(0))
    always_first_lane = ir.VectorType(_LANE_INDEX, LANES)(None)
    return builder.shuffle_vector(in_first_lane, zeros, always_first_lane)


def _load_vector(builder: Builder, numbers: Value, index: Value) -> Value:
    """Emit a load of the `index`-th vector from a pointer to float32 numbers."""
    vectors = builder.bitcast(numbers, _VECTOR.as_pointer())
    return builder.load(builder.gep(vectors, [index]), align=_ALIGNMENT)


def _store_vector(builder: Builder, numbers: Value, index: Value, vector: Value) -> None:
    """Emit a store into the `index`-th vector from a pointer to float32 numbers."""
    vectors = builder.bitcast(numbers, _VECTOR.as_pointer())
    builder.store(vector, builder.gep(vectors, [index]), align=_ALIGNMENT)


def _multiply_add(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    """Emit `a × b + c`, which is one instruction on a CPU that has it."""
    function_type = ir.FunctionType(_VECTOR, [_VECTOR, _VECTOR, _VECTOR])
    name = f"llvm.fmuladd.v{LANES}f32"
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, [a, b, c])


def _limit(builder: Builder, x: Value, comparison: str, limit: float) -> Value:
    """Emit `limit if x <comparison> limit else x`, for "<" or ">". A NaN stays a NaN."""
    is_beyond = builder.fcmp_ordered(comparison, x, _constant(limit))
    return builder.select(is_beyond, _constant(limit), x)


def _polynomial(builder: Builder, coefficients: Sequence[float], x: Value) -> Value:
    """Emit a polynomial in `x` by Horner's rule. The highest power's coefficient comes first."""
    total = _constant(coefficients[0])
    for coefficient in coefficients[1:]:
        total = _multiply_add(builder, total, x, _constant(coefficient))
    return total


# Activations and their derivatives


def _elementwise(formula: Callable[[Builder, Value, Value], Value]) -> Any:
    """Turn a formula on two vectors into an intrinsic that takes `(target, source, size)`.

    The intrinsic sets `target[i] = formula(target[i], source[i])` for `size` numbers, which must
    be a multiple of `LANES`.
    """

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> None:
        target, source, size = arguments
        with cgutils.for_range(builder, builder.udiv(size, size.type(LANES))) as loop:
            target_vector = _load_vector(builder, target, loop.index)
            source_vector = _load_vector(builder, source, loop.index)
            result = formula(builder, target_vector, source_vector)
            _store_vector(builder, target, loop.index, result)

    def define(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
        return types.void(target, source, types.intp), emit

    return intrinsic(define)


@_elementwise
def tanh(builder: Builder, x: Value, _: Value) -> Value:
    """Emit `tanh x` as a ratio of two polynomials, which is within 4e-7 of the true value."""
    x = _limit(builder, x, ">", _TANH_RANGE)
    x = _limit(builder, x, "<", -_TANH_RANGE)
    square = builder.fmul(x, x)
    p = _polynomial(builder, _TANH_P, square)
    q = _polynomial(builder, _TANH_Q, square)
    return builder.fdiv(builder.fmul(x, p), q)


@_elementwise
def relu(builder: Builder, x: Value, _: Value) -> Value:
    """Emit `max(x, 0)`."""
    return _limit(builder, x, "<", 0.0)


@_elementwise
def tanh_backward(builder: Builder, gradient: Value, output: Value) -> Value:
    """Emit the gradient before a tanh, from the one after it: `gradient × (1 − output²)`."""
    negated_output = builder.fsub(_constant(0), output)
    slope = _multiply_add(builder, negated_output, output, _constant(1))
    return builder.fmul(gradient, slope)


@_elementwise
def relu_backward(builder: Builder, gradient: Value, output: Value) -> Value:
    """Emit the gradient before a ReLU, from the one after it: `gradient if output > 0 else 0`."""
    is_active = builder.fcmp_ordered(">", output, _constant(0))
    return builder.select(is_active, gradient, _constant(0))


# Dot products


@intrinsic
def dot(typing_context: Any, first: Any, second: Any, size: Any) -> Any:
    """Return `Σᵢ first[i] × second[i]` over `size` numbers, which must be a multiple of `LANES`."""
    return types.float32(first, second, types.intp), _emit_dot


def _emit_dot(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
    """Emit a loop that keeps a sum of products in each lane, and then add up the lanes."""
    first, second, size = arguments
    sums = cgutils.alloca_once_value(builder, _constant(0))
    with cgutils.for_range(builder, builder.udiv(size, size.type(LANES))) as loop:
        first_vector = _load_vector(builder, first, loop.index)
        second_vector = _load_vector(builder, second, loop.index)
        builder.store(_multiply_add(builder, first_vector, second_vector, builder.load(sums)), sums)
    return _sum_lanes(builder, builder.load(sums))


def _sum_lanes(builder: Builder, vector: Value) -> Value:
    """Emit the sum of a vector's numbers, by adding its two halves until one number is left."""
    while vector.type.count > 1:
        half = vector.type.count // 2
        lanes = ir.VectorType(_LANE_INDEX, half)
        lower = builder.shuffle_vector(vector, vector, lanes(list(range(half))))
        upper = builder.shuffle_vector(vector, vector, lanes(list(range(half, 2 * half))))
        vector = builder.fadd(lower, upper)
    return builder.extract_element(vector, _LANE_INDEX(0))


# Matrix products


class _Tile(NamedTuple):
    """The arguments of a *tile*: a block of a matrix product that is small enough for its sums to
    stay in registers. For each of its rows r and columns c, it computes

        target[target_rows[r] + c] (+)=
            Σₜ left[left_rows[r] + left_terms[t]] × right[t × stride + c]

    Each sum runs in the order of its terms, so a row's result never depends on the shape of the
    tile, or on the other rows.
    """

    target: Value
    target_rows: Value
    left: Value
    left_rows: Value
    left_terms: Value
    right: Value
    stride: Value
    terms: Value
    """The number of terms in each sum."""
    rows: Value
    """How many rows to write. A tile computes all of its rows, even where fewer are wanted."""
    adds: Value
    """Whether the sums are added to the target, or replace it."""


def _tile_intrinsic(height: int, vectors: int) -> Any:
    """Return the intrinsic for a tile of `height` rows and `vectors × LANES` columns.

    It takes the fields of `_Tile` as its arguments.
    """

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> None:
        operands = _Tile(*arguments)
        sums = _sum_products(builder, operands, height, vectors)
        with builder.if_else(operands.adds) as (when_adding, when_replacing):
            with when_adding:
                _write_sums(builder, operands, sums, adds=True)
            with when_replacing:
                _write_sums(builder, operands, sums, adds=False)

    def define(
        typing_context: Any,
        target: Any,
        target_rows: Any,
        left: Any,
        left_rows: Any,
        left_terms: Any,
        right: Any,
        stride: Any,
        terms: Any,
        rows: Any,
        adds: Any,
    ) -> Any:
        pointers = target, target_rows, left, left_rows, left_terms, right
        return types.void(*pointers, types.intp, types.intp, types.intp, types.boolean), emit

    return intrinsic(define)


def _sum_products(builder: Builder, tile: _Tile, height: int, vectors: int) -> list[list[Value]]:
    """Emit the loop over a tile's terms. Return the variables that hold its sums, `[row][vector]`.

    For each term, one row of the right factor is loaded once, and serves every row of the tile.
    """
    integer = tile.terms.type
    left_rows = []
    sums = []
    for row in range(height):
        left_rows.append(_look_up(builder, tile.left, tile.left_rows, integer(row)))
        sums.append([cgutils.alloca_once_value(builder, _constant(0)) for _ in range(vectors)])

    with cgutils.for_range(builder, tile.terms) as loop:
        term_offset = builder.load(builder.gep(tile.left_terms, [loop.index]))
        right_row = builder.gep(tile.right, [builder.mul(loop.index, tile.stride)])
        right_vectors = []
        for vector in range(vectors):
            right_vectors.append(_load_vector(builder, right_row, integer(vector)))
        for left_row, row_sums in zip(left_rows, sums, strict=True):
            left = _broadcast(builder, builder.load(builder.gep(left_row, [term_offset])))
            for right, total in zip(right_vectors, row_sums, strict=True):
                builder.store(_multiply_add(builder, left, right, builder.load(total)), total)
    return sums


def _write_sums(builder: Builder, tile: _Tile, sums: list[list[Value]], *, adds: bool) -> None:
    """Emit the stores of a tile's first `tile.rows` rows of sums into its target."""
    integer = tile.terms.type
    for row, row_sums in enumerate(sums):
        is_wanted = builder.icmp_signed(">", tile.rows, integer(row))
        with builder.if_then(is_wanted, likely=True):
            target_row = _look_up(builder, tile.target, tile.target_rows, integer(row))
            for vector, total in enumerate(row_sums):
                result = builder.load(total)
                if adds:
                    earlier = _load_vector(builder, target_row, integer(vector))
                    result = builder.fadd(earlier, result)
                _store_vector(builder, target_row, integer(vector), result)


def _look_up(builder: Builder, numbers: Value, offsets: Value, entry: Value) -> Value:
    """Emit the pointer `numbers + offsets[entry]`."""
    offset = builder.load(builder.gep(offsets, [entry]))
    return builder.gep(numbers, [offset])


tile = _tile_intrinsic(TILE_ROWS, vectors=2)
short_tile = _tile_intrinsic(SHORT_TILE_ROWS, vectors=2)
narrow_tile = _tile_intrinsic(TILE_ROWS, vectors=1)
wide_tile = _tile_intrinsic(TILE_ROWS, vectors=4)
"""Only AVX-512, which has twice the registers, can hold this one."""
