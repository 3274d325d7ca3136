"""Runs a pass through the network: a list of operations on one block of memory.

Every matrix product is the same operation, because it finds its rows and its terms through *tables*
of offsets into the memory. So one routine serves a dense layer, a convolution and both their
gradients, and nothing is transposed or unfolded on the way. All tables lie end to end in one array,
`offsets`. `translation.py` writes the operations and the tables. `at(array, i)` is a pointer to the
i-th number of the array.
"""

from typing import NamedTuple

import numpy as np

from upslope.arrays import Array
from upslope.backends.numba import LANES, kernel, vectors
from upslope.backends.numba.pointers import Pointer, as_floats, at
from upslope.backends.numba.vectors import SHORT_TILE_ROWS, TILE_ROWS

# The kinds of operation
MULTIPLY = 0  # A matrix product: see `_multiply`.
DOT = 1  # A dense layer with few outputs: see `_dot_products`.
READ_FLOATS = 2  # Copies float32 features into the target.
READ_BYTES = 3  # Copies uint8 pixels into the target.
SCALE = 4  # Standardizes the target's pixels.
TANH = 5
RELU = 6
TANH_BACKWARD = 7  # Multiplies the gradient in the target by the slope at the source's activations.
RELU_BACKWARD = 8
CLEAR = 9  # Sets the target to zero.


class Operation(NamedTuple):
    """One step of a pass. Unless it says otherwise, a field that names a place is an offset into
    the memory. Every kind but `MULTIPLY` writes `[sample, width]` numbers at `target`."""

    kind: int
    target: int
    """For `MULTIPLY`, where the table of the target's rows starts in `offsets`."""
    source: int = 0
    """Where the right factor, the scaling or the activations start. For `READ_FLOATS` and
    `READ_BYTES`, it is the byte at which the field starts within a sample's features."""
    width: int = 0
    stride: int = 0
    """The distance from one row of the source to the next."""
    left_rows: int = 0
    """Where the table of the left factor's rows starts. For `DOT`, the place of the inputs."""
    left_terms: int = 0
    """Where the table starts that finds each term within a row of the left factor."""
    rows: int = 0
    terms: int = 0
    sums_samples: int = 0
    """If true, each sample brings `terms` terms to the sums, as in the gradient of weights.
    Otherwise each sample brings `rows` rows."""
    adds: int = 0
    """Whether a product is added to the target, or replaces it."""


OPERATION = np.dtype([(name, np.int64) for name in Operation._fields])
"""A kernel gets a pass as an array of these records."""

# A product takes its terms in blocks, so that the part of the right factor in use stays in the
# CPU's cache. A block has about this many of its numbers, and never fewer than this many terms.
_BLOCK_NUMBERS = 8192
_MIN_BLOCK_TERMS = 64

_HAS_WIDE_TILES = LANES == 16


@kernel(inner=True)
def run(
    operations: Array, memory: Array, offsets: Array, features: Pointer, first: int, samples: int
) -> None:
    """Run the operations for `samples` samples of a batch, starting at sample `first`.

    `features` points to the bytes of the whole batch.
    """
    for index in range(len(operations)):
        operation = operations[index]
        kind = operation.kind
        target = at(memory, operation.target)
        source = at(memory, operation.source)
        size = samples * operation.width
        if kind == MULTIPLY:
            _multiply(operation, at(memory, 0), at(offsets, 0), samples)
        elif kind == DOT:
            _dot_products(operation, at(memory, 0), samples)
        elif kind == TANH:
            vectors.tanh(target, target, size)
        elif kind == RELU:
            vectors.relu(target, target, size)
        elif kind == TANH_BACKWARD:
            vectors.tanh_backward(target, source, size)
        elif kind == RELU_BACKWARD:
            vectors.relu_backward(target, source, size)
        elif kind == CLEAR:
            for unit in range(size):
                target[unit] = 0
        elif kind == SCALE:
            _scale(target, source, operation.width, samples)
        else:  # It is `READ_FLOATS` or `READ_BYTES`.
            _read(operation, target, at(features, first * operation.stride), samples)


@kernel(inline=True)
def _read(operation: Operation, target: Pointer, features: Pointer, samples: int) -> None:
    """Copy one field of each sample's features into `target`, as float32 `[sample, width]`."""
    width = operation.width
    for sample in range(samples):
        row = at(target, sample * width)
        field = at(features, sample * operation.stride + operation.source)
        if operation.kind == READ_FLOATS:
            for unit in range(width):
                row[unit] = as_floats(field)[unit]
        else:
            for unit in range(width):
                row[unit] = field[unit]


@kernel(inline=True)
def _scale(pixels: Pointer, scaling: Pointer, width: int, samples: int) -> None:
    """Standardize `[sample, width]` pixels in place.

    `scaling` is `[2, width]`: what to subtract from each pixel, and what to multiply it by then.
    """
    for sample in range(samples):
        row = at(pixels, sample * width)
        for unit in range(width):
            row[unit] = (row[unit] - scaling[unit]) * scaling[width + unit]


@kernel(inline=True)
def _dot_products(layer: Operation, memory: Pointer, samples: int) -> None:
    """Compute a dense layer with one dot product for each sample and output:

        outputs[sample, output] = inputs[sample] · weights[output] + bias[output]

    Each output's bias is stored right after its weights.
    """
    inputs = at(memory, layer.left_rows)
    outputs = at(memory, layer.target)
    input_count = layer.terms
    output_count = layer.rows
    for output in range(output_count):
        weights = at(memory, layer.source + output * layer.stride)
        for sample in range(samples):
            total = vectors.dot(at(inputs, sample * input_count), weights, input_count)
            outputs[sample * layer.width + output] = total + weights[input_count]


@kernel(inner=True)
def _multiply(product: Operation, memory: Pointer, offsets: Pointer, samples: int) -> None:
    """Compute a matrix product. For each row r, and each column c below `product.width`:

        memory[target_rows[r] + c] (+)=
            Σₜ memory[left_rows[r] + left_terms[t]] × memory[source + t × stride + c]

    The terms t are taken in blocks, and each block adds to the sums of those before it.
    """
    rows = product.rows
    terms = product.terms
    if product.sums_samples:
        terms *= samples
    else:
        rows *= samples

    block = _MIN_BLOCK_TERMS + _BLOCK_NUMBERS // product.width
    first_term = 0
    while first_term < terms:
        # A remainder of under half a block joins the last block.
        block_terms = terms - first_term
        if block_terms >= block + block // 2:
            block_terms = block
        _multiply_block(product, memory, offsets, rows, first_term, block_terms)
        first_term += block_terms


@kernel(inline=True)
def _multiply_block(
    product: Operation, memory: Pointer, offsets: Pointer, rows: int, first_term: int, terms: int
) -> None:
    """Compute the part of a product that comes from `terms` of its terms, from `first_term` on.

    The target is covered with *tiles*: blocks of a few rows by one, two or four vectors, whose sums
    stay in the CPU's registers.
    """
    width = product.width
    stride = product.stride
    left_terms = at(offsets, product.left_terms + first_term)
    adds = product.adds != 0 or first_term > 0
    row = 0
    while row < rows:
        remaining = rows - row
        # Seven or eight rows, as when eight envs act, take two short tiles and not two tall ones.
        is_short = remaining <= SHORT_TILE_ROWS or TILE_ROWS < remaining <= 2 * SHORT_TILE_ROWS
        tile_rows = SHORT_TILE_ROWS if is_short else TILE_ROWS
        height = min(remaining, tile_rows)
        target_rows = at(offsets, product.target + row)
        left_rows = at(offsets, product.left_rows + row)

        column = 0
        while column < width:
            target = at(memory, column)
            right = at(memory, product.source + first_term * stride + column)
            factors = memory, left_rows, left_terms, right, stride, terms
            if column + LANES == width:  # Only one vector is left.
                vectors.narrow_tile(target, target_rows, *factors, height, adds)
                column += LANES
            elif is_short:
                vectors.short_tile(target, target_rows, *factors, height, adds)
                column += 2 * LANES
            elif _HAS_WIDE_TILES and column + 4 * LANES <= width:
                vectors.wide_tile(target, target_rows, *factors, height, adds)
                column += 4 * LANES
            else:
                vectors.tile(target, target_rows, *factors, height, adds)
                column += 2 * LANES
        row += tile_rows
