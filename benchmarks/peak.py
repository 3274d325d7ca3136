"""Measure the most arithmetic that one core can do, by a loop of fused multiply-adds."""

import timeit

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from upslope.backends.numba import LANES

SUMS = 12
"""The independent vectors in the loop. They hide each instruction's latency, and fit the
registers."""
ROUNDS = 10_000_000
VECTOR = ir.VectorType(ir.FloatType(), LANES)


@intrinsic
def _multiply_and_add(_context, numbers, _rounds):
    """Repeat `x = x × 0.5 + 0.5` on `SUMS` vectors of an array, which stay in registers."""

    def emit(context, builder, _signature, arguments):
        array, rounds = arguments
        data = context.make_array(numbers)(context, builder, array).data
        vectors = builder.bitcast(data, VECTOR.as_pointer())
        places = [builder.gep(vectors, [rounds.type(index)]) for index in range(SUMS)]
        sums = [cgutils.alloca_once_value(builder, builder.load(at, align=4)) for at in places]
        function_type = ir.FunctionType(VECTOR, [VECTOR] * 3)
        name = f"llvm.fmuladd.v{LANES}f32"
        fused = cgutils.get_or_insert_function(builder.module, function_type, name)
        half = VECTOR([0.5] * LANES)
        with cgutils.for_range(builder, rounds):
            for total in sums:
                builder.store(builder.call(fused, [builder.load(total), half, half]), total)
        for place, total in zip(places, sums, strict=True):
            builder.store(builder.load(total), place, align=4)

    return types.void(numbers, types.intp), emit


@numba.njit
def _run_loop(numbers, rounds):
    _multiply_and_add(numbers, rounds)


def peak_flops():
    """Return the most float32 operations a second. A multiply-add counts as two."""
    numbers = np.zeros(SUMS * LANES, np.float32)
    seconds = min(timeit.repeat(lambda: _run_loop(numbers, ROUNDS), number=1, repeat=20))
    assert (numbers == 1).all(), "The loop has not run."
    return 2 * len(numbers) * ROUNDS / seconds
