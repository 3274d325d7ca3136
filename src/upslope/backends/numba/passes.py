"""Runs a pass through the network: a list of operations on one block of memory.

Every product is the same operation, because it finds its rows and its terms through tables of
offsets. So one routine serves a dense layer, a convolution and both their gradients, and nothing is
transposed or unfolded on the way. `program.py` writes the operations and the tables.
"""

from typing import Any, NamedTuple

import numpy as np

from upslope.arrays import Array
from upslope.backends.numba import LANES, intrinsics, kernel
from upslope.backends.numba.intrinsics import (
    TILE_ROWS,
    Pointer,
    as_floats,
    at,
    narrow_tile,
    short_tile,
    tile,
    wide_tile,
)

MULTIPLY, DOT, READ_FLOATS, READ_BYTES, SCALE, TANH, RELU, TANH_SLOPE, RELU_SLOPE, CLEAR = range(10)


class Operation(NamedTuple):
    """Places are offsets into the memory. The operations but `MULTIPLY` change `width` numbers for
    each sample, from `target` on."""

    kind: int
    target: int
    """For a product, where the table of its rows starts."""
    source: int = 0
    """The right factor; a byte in a sample's features; a scaling; or a slope's activations."""
    width: int = 0
    stride: int = 0
    """From one row of the source to the next."""
    left_rows: int = 0
    left_terms: int = 0
    """Where the left factor's two tables start. For `DOT`, the first is where its inputs do."""
    rows: int = 0
    terms: int = 0
    sums_samples: int = 0
    """Whether `terms` is for each sample, as in a weight's gradient. Otherwise `rows` is."""
    add: int = 0
    """Whether a product is added to the target."""


OPERATION = np.dtype([(name, np.int64) for name in Operation._fields])

_BLOCK = 8192
"""The numbers of a right factor that are used at a time, so that they stay in the CPU's cache."""


@kernel(inner=True)
def run(
    operations: Array, memory: Array, offsets: Array, features: Pointer, first: int, samples: int
) -> None:
    """On `samples` of the features' samples, from the `first`. `features` points to bytes."""
    for index in range(len(operations)):
        operation = operations[index]
        kind, width = operation.kind, operation.width
        target, source = at(memory, operation.target), at(memory, operation.source)
        if kind == MULTIPLY:
            _multiply(operation, at(memory, 0), at(offsets, 0), samples)
        elif kind == DOT:
            inputs, size = at(memory, operation.left_rows), operation.terms
            for output in range(operation.rows):
                weights = at(source, output * operation.stride)
                for sample in range(samples):
                    total = intrinsics.dot(at(inputs, sample * size), weights, size)
                    target[sample * width + output] = total + weights[size]
        elif kind == TANH:
            intrinsics.tanh(target, target, samples * width)
        elif kind == RELU:
            intrinsics.relu(target, target, samples * width)
        elif kind == TANH_SLOPE:
            intrinsics.tanh_slope(target, source, samples * width)
        elif kind == RELU_SLOPE:
            intrinsics.relu_slope(target, source, samples * width)
        elif kind == CLEAR:
            for i in range(samples * width):
                target[i] = 0
        else:
            for sample in range(samples):
                row = at(target, sample * width)
                given = at(features, (first + sample) * operation.stride + operation.source)
                if kind == READ_FLOATS:
                    for i in range(width):
                        row[i] = as_floats(given)[i]
                elif kind == READ_BYTES:
                    for i in range(width):
                        row[i] = given[i]
                else:  # The source has what to subtract, and then what to multiply by.
                    for i in range(width):
                        row[i] = (row[i] - source[i]) * source[width + i]


@kernel(inner=True)
def _multiply(product: Any, memory: Pointer, offsets: Pointer, samples: int) -> None:
    rows = product.rows * (1 if product.sums_samples else samples)
    terms = product.terms * (samples if product.sums_samples else 1)
    width, stride = product.width, product.stride
    block = 64 + _BLOCK // width
    first = 0
    while first < terms:
        count = terms - first if terms - first < block + block // 2 else block
        left_terms, add = at(offsets, product.left_terms + first), product.add + first > 0
        row = 0
        while row < rows:
            # Eight rows, as when eight envs act, are two tiles of four.
            height = rows - row
            is_short = height <= 4 or height == 7 or height == 8
            height = (height if height < 4 else 4) if is_short else height
            into, left_rows = (
                at(offsets, product.target + row),
                at(offsets, product.left_rows + row),
            )
            column = 0
            while column < width:
                target, right = at(memory, column), product.source + first * stride + column
                factors = memory, left_rows, left_terms, at(memory, right), stride, count
                if column + LANES == width:
                    narrow_tile(target, into, *factors, height, add)
                elif is_short:
                    short_tile(target, into, *factors, height, add)
                elif LANES == 16 and column + 4 * LANES <= width:
                    wide_tile(target, into, *factors, height, add)
                    column += 2 * LANES
                else:
                    tile(target, into, *factors, height, add)
                column += 2 * LANES
            row += 4 if is_short else TILE_ROWS
        first += count
