"""What Numba lacks, written in LLVM's own terms: pointers, and arithmetic on whole vectors.

The vectors are LLVM's portable ones, which it maps onto whatever the CPU has. Each intrinsic
returns its signature and the code to emit. No index is checked.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from upslope.backends.numba import LANES

TILE_ROWS = 6
"""Six rows of two vectors, with their operands, fill AVX2's sixteen registers."""

Pointer = Any

_VECTOR = ir.VectorType(ir.FloatType(), LANES)

# tanh(x) ≈ x P(x²) / Q(x²), highest power first: a minimax fit of the relative error on [0, 8].
_TANH_P = 1.529244868e-8, 2.193911560e-5, 3.574312803e-3, 1.344679488e-1, 1.0
_TANH_Q = 8.547689429e-7, 3.415717753e-4, 2.617480183e-2, 4.678012419e-1, 1.0
_TANH_RANGE = 8.0


@intrinsic
def at(_: Any, numbers: Any, index: Any) -> Any:
    """A pointer into a contiguous array, or a pointer moved on. Indexing one has no test for a
    negative index, so its loops vectorize."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = values[0]
        if isinstance(numbers, types.Array):
            first = context.make_array(numbers)(context, builder, first).data
        return builder.gep(first, [values[1]])

    item = types.uint8 if numbers.dtype == types.boolean else numbers.dtype  # As it is stored.
    return types.CPointer(item)(numbers, types.intp), emit


def _cast(item: Any) -> Any:
    pointer = types.CPointer(item)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(pointer))

    return intrinsic(lambda _, given: (pointer(given), emit))


as_floats, as_integers = _cast(types.float32), _cast(types.int64)


@intrinsic
def call_env(
    _: Any, address: Any, operation: Any, state: Any, action: Any, rng: Any, results: Any
) -> Any:
    """By its address, so that one cached kernel serves every compiled env."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, *arguments = values
        kind = ir.FunctionType(ir.IntType(64), [each.type for each in arguments])
        return builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)

    return types.int64(types.intp, types.int64, state, action, types.intp, results), emit


def _fma(builder: Any, *operands: Any) -> Any:
    """a × b + c."""
    kind, name = ir.FunctionType(_VECTOR, [_VECTOR] * 3), f"llvm.fmuladd.v{LANES}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _all(number: float) -> Any:
    return _VECTOR([number] * LANES)


def _elementwise(formula: Callable[[Any, Any, Any], Any]) -> Any:
    """An intrinsic for `target[i] = formula(target[i], source[i])`, on a multiple of `LANES`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        *pointers, count = values
        firsts = [builder.bitcast(pointer, _VECTOR.as_pointer()) for pointer in pointers]
        with cgutils.for_range(builder, builder.udiv(count, count.type(LANES))) as loop:
            places = [builder.gep(first, [loop.index]) for first in firsts]
            operands = [builder.load(place, align=4) for place in places]
            builder.store(formula(builder, *operands), places[0], 4)

    return intrinsic(lambda _, target, source, size: (types.void(target, source, types.intp), emit))


def _limited(builder: Any, x: Any, comparison: str, limit: float) -> Any:
    """The limit, where x is beyond it. A NaN stays."""
    return builder.select(builder.fcmp_ordered(comparison, x, _all(limit)), _all(limit), x)


@_elementwise
def tanh(builder: Any, x: Any, _: Any) -> Any:
    """Within 4e-7 of the true one."""
    x = _limited(builder, _limited(builder, x, ">", _TANH_RANGE), "<", -_TANH_RANGE)
    square = builder.fmul(x, x)
    p, q = (
        reduce(lambda total, term: _fma(builder, total, square, term), map(_all, coefficients))
        for coefficients in (_TANH_P, _TANH_Q)
    )
    return builder.fdiv(builder.fmul(x, p), q)


@_elementwise
def relu(builder: Any, x: Any, _: Any) -> Any:
    return _limited(builder, x, "<", 0.0)


@_elementwise
def tanh_slope(builder: Any, gradient: Any, output: Any) -> Any:
    return builder.fmul(gradient, _fma(builder, builder.fsub(_all(0), output), output, _all(1)))


@_elementwise
def relu_slope(builder: Any, gradient: Any, output: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", output, _all(0)), gradient, _all(0))


@intrinsic
def dot(_: Any, first: Any, second: Any, size: Any) -> Any:
    """Of a multiple of `LANES` numbers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        *pointers, count = values
        firsts = [builder.bitcast(pointer, _VECTOR.as_pointer()) for pointer in pointers]
        total = cgutils.alloca_once_value(builder, _all(0))
        with cgutils.for_range(builder, builder.udiv(count, count.type(LANES))) as loop:
            factors = [builder.load(builder.gep(each, [loop.index]), align=4) for each in firsts]
            builder.store(_fma(builder, *factors, builder.load(total)), total)
        sums, lane = builder.load(total), ir.IntType(32)
        while half := sums.type.count // 2:
            sides = (ir.VectorType(lane, half)([*range(i, i + half)]) for i in (0, half))
            sums = builder.fadd(*(builder.shuffle_vector(sums, sums, side) for side in sides))
        return builder.extract_element(sums, lane(0))

    return types.float32(first, second, types.intp), emit


def _tile(height: int, vectors: int) -> Any:
    """An intrinsic for up to `height` rows and `vectors × LANES` columns of a product:

        target[target_rows[r] + c] (+)= Σₜ left[left_rows[r] + terms[t]] × right[t × stride + c]

    It computes all `height` rows, and writes the first `rows`. Each sum runs in the order of its
    terms, so a row's result never depends on the tile, or on the other rows.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, target_rows, left, left_rows, terms, right, stride, count, rows, add = values
        index, lane, zero = count.type, ir.IntType(32), _VECTOR(None)

        def looked_up(pointer: Any, table: Any, entry: Any) -> Any:
            return builder.gep(pointer, [builder.load(builder.gep(table, [entry]))])

        def vectors_at(pointer: Any) -> list[Any]:
            first = builder.bitcast(pointer, _VECTOR.as_pointer())
            return [builder.gep(first, [index(vector)]) for vector in range(vectors)]

        starts = [looked_up(left, left_rows, index(row)) for row in range(height)]
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(vectors)] for _ in starts]
        with cgutils.for_range(builder, count) as loop:
            term = builder.load(builder.gep(terms, [loop.index]))
            places = vectors_at(builder.gep(right, [builder.mul(loop.index, stride)]))
            factors = [builder.load(place, align=4) for place in places]
            for start, totals in zip(starts, sums, strict=True):
                number = builder.load(builder.gep(start, [term]))
                first = builder.insert_element(zero, number, lane(0))
                repeated = builder.shuffle_vector(first, zero, ir.VectorType(lane, LANES)(None))
                for factor, total in zip(factors, totals, strict=True):
                    builder.store(_fma(builder, repeated, factor, builder.load(total)), total)

        with builder.if_else(add) as branches:
            for branch, adds in zip(branches, (True, False), strict=True):
                with branch:
                    for row, totals in enumerate(sums):
                        with builder.if_then(builder.icmp_signed(">", rows, index(row)), True):
                            places = vectors_at(looked_up(target, target_rows, index(row)))
                            for place, total in zip(places, map(builder.load, totals), strict=True):
                                old = builder.load(place, align=4) if adds else None
                                builder.store(builder.fadd(old, total) if adds else total, place, 4)

    def typed(_, target, target_rows, left, left_rows, terms, right, stride, count, rows, add):  # type: ignore[no-untyped-def]
        pointers = target, target_rows, left, left_rows, terms, right
        return types.void(*pointers, types.intp, types.intp, types.intp, types.boolean), emit

    return intrinsic(typed)


tile, short_tile, narrow_tile = _tile(TILE_ROWS, 2), _tile(4, 2), _tile(TILE_ROWS, 1)
wide_tile = _tile(TILE_ROWS, 4)
"""For AVX-512, which has twice the registers."""
