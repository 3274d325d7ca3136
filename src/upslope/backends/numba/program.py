"""Translates an agent's network into the passes that `passes.py` runs, and lays out their memory.

A pass takes a *chunk* of samples, few enough that their activations stay in the CPU's cache. Every
layer is a convolution here: a dense one has a single position. Its outputs are
`[sample, position, channel]`, with the channels padded to whole vectors. The memory holds a copy of
each layer's weights, padded likewise, and another that is transposed for the backward pass.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from upslope.arrays import Array, aligned_zeros
from upslope.backends.numba import LANES, passes
from upslope.backends.numba.intrinsics import TILE_ROWS
from upslope.backends.numba.passes import OPERATION, Operation
from upslope.policy.model import Agent, convolutions_for
from upslope.policy.observation_encoder import Pixels
from upslope.policy.observation_layout import channels_last, sides_of

CHUNK = 96
_CHUNK_INPUTS = 2**17
"""With large observations, a chunk has fewer samples, and about this many numbers."""
_THIN = 4
"""Up to this many outputs, dot products are quicker than tiles."""

_SLOPES = {passes.TANH: passes.TANH_SLOPE, passes.RELU: passes.RELU_SLOPE}


@dataclass
class Units:
    """A layer's inputs or outputs, for a chunk."""

    start: int
    size: int
    """For each sample."""
    places: Array
    """`[height, width, channel]`: where each unit lies within a sample."""
    ones: int
    """Where as many ones start. They are the inputs that a bias weighs."""
    gradient: int | None = None
    """Where the loss's gradient at these units starts. Observations have none."""
    accumulates: bool = True
    """Whether that is a sum of several products, and so has to start from zero."""


class Weights(NamedTuple):
    source: Units
    indices: Array
    """`[kernel height, kernel width, channel, output]`, into the parameter vector."""


class Program:
    def __init__(self, agent: Agent) -> None:
        network, encoder = agent.network, agent.encoder
        self.architecture = network.architecture
        inputs = encoder.size + sum(math.prod(image.shape) for image in encoder.images.values())
        self.chunk = min(CHUNK, TILE_ROWS * math.ceil(_CHUNK_INPUTS / inputs / TILE_ROWS))
        self._size, self._tables, self._entries = 0, list[Array](), 0
        self._units: list[Units] = []
        self._forward: list[Operation] = []
        self._backward: list[list[Operation]] = []
        self.scalings: list[tuple[Pixels, int]] = []
        """Each image, and where its scaling belongs."""
        # A parameter that has no such place gets one that nothing else uses.
        unused = [[self._allocate(1)] for _ in range(3)]
        self.places = np.full((3, len(network.parameters)), unused, np.uint32)
        """For each parameter: where its copy, its transposed copy and its gradient lie."""

        indices = np.arange(len(network.parameters))
        features = self._trunk(agent, network.unflatten(indices))
        views, shared = network.architecture.split(indices), len(self._forward)
        self.outputs = self._mlp(features, views.actor)
        own = len(self._forward)
        self.values = self._mlp(features, views.critic) if views.critic else None

        self.actor = np.array(self._forward[:own], OPERATION)
        self.critic = np.array(self._forward[:shared] + self._forward[own:], OPERATION)
        self.forward = np.array(self._forward, OPERATION)
        self.backward = np.array(self._backward_pass(), OPERATION)
        self.offsets = np.concatenate(self._tables)

    def new_memory(self) -> Array:
        """Each thread needs its own."""
        memory = aligned_zeros(self._size)
        for units in self._units:
            memory[units.ones :][: self.chunk * units.size] = 1
        return memory

    def views(self, memory: Array, units: Units | None) -> tuple[Array, Array]:
        """A last layer's outputs and their gradient, each `[sample, padded width]`."""
        if units is None:
            return np.zeros((0, 1), np.float32), np.zeros((0, 1), np.float32)
        shape, size = (self.chunk, units.size), self.chunk * units.size
        outputs, gradient = memory[units.start :][:size], memory[units.gradient :][:size]
        return outputs.reshape(shape), gradient.reshape(shape)

    def _trunk(self, agent: Agent, indices: dict[str, Array]) -> list[Units]:
        """The feature vector, and what `ImageTrunk`'s convolutions find in each image."""
        encoder, features = agent.encoder, []
        record = encoder.dtype
        if encoder.size:
            places = np.arange(encoder.size).reshape(1, 1, -1)
            features.append(self._read(passes.READ_FLOATS, places, 0, record.itemsize))
        for number, image in enumerate(encoder.images.values()):
            assert record.fields is not None
            places = np.arange(math.prod(image.shape)).reshape(image.shape)
            planes = np.moveaxis(places, -1, -3) if channels_last(image.shape) else places
            places = planes.reshape(-1, *sides_of(image.shape)).transpose(1, 2, 0)
            kind = passes.READ_BYTES if image.dtype.base == np.uint8 else passes.READ_FLOATS
            units = self._read(kind, places, record.fields[f"f{number + 1}"][1], record.itemsize)
            scaling = self._allocate(2 * units.size)
            self.scalings.append((image, scaling))
            self._forward.append(Operation(passes.SCALE, units.start, scaling, units.size))

            own = (array for name, array in indices.items() if f".images.{number}." in name)
            strides = [*(layer.stride for layer in convolutions_for(image.shape)), (1, 1)]
            for stride, weights, bias in zip(strides, own, own, strict=True):
                if weights.ndim == 2:  # The dense layer's kernel covers all that is left.
                    weights = weights.reshape(-1, *units.places.transpose(2, 0, 1).shape)
                kernel = Weights(units, weights.transpose(2, 3, 1, 0))
                units = self._layer([kernel], bias, passes.RELU, stride)
            features.append(units)
        return features

    def _mlp(self, sources: list[Units], layers: list[Array]) -> Units:
        for layer in layers:
            if layer is layers[-1] and len(layers) > 1 and layer.shape[1] <= _THIN:
                return self._thin_layer(sources[0], layer)
            edges = np.cumsum([source.places.size for source in sources])
            *parts, bias = np.split(layer[None, None], edges, axis=2)
            activation = None if layer is layers[-1] else passes.TANH
            sources = [self._layer(list(map(Weights, sources, parts)), bias.ravel(), activation)]
            sources[0].accumulates = False
        return sources[0]

    def _thin_layer(self, source: Units, layer: Array) -> Units:
        """A last layer with few outputs, which would be mostly padding. Its weights are stored
        `[output, input]`, so that the vectors run along the inputs."""
        count, size, line = layer.shape[1], source.size, source.size + LANES
        outputs = self._new_units(np.arange(count).reshape(1, 1, -1), count)
        outputs.gradient, outputs.accumulates = self._allocate(self.chunk * count + LANES), False
        copy, gradient = (self._allocate(count * line) for _ in range(2))
        lines, of_bias = np.arange(count) * line, self._allocate(LANES)
        places = np.append(source.places, size)[:, None] + lines
        self.places[0, layer], self.places[2, layer] = copy + places, gradient + places
        self.places[2, layer[-1]] = of_bias + np.arange(count)
        dot = Operation(passes.DOT, outputs.start, copy, count, line, source.start)
        self._forward.append(dot._replace(rows=count, terms=size))

        assert source.gradient is not None
        each, first = self._table(np.arange(count)), np.zeros(1, int)
        samples = self._rows(outputs.gradient, count, first)
        ones = self._table(first + source.ones), self._rows(0, 1, first)
        product = partial(Operation, passes.MULTIPLY)
        summed = partial(product, terms=1, sums_samples=True, add=True)
        to_source = self._rows(source.gradient, size, first)
        self._backward.append(
            [
                summed(
                    self._table(gradient + lines), source.start, size, size, each, samples, count
                ),
                summed(self._table(first + of_bias), outputs.gradient, LANES, count, *ones, 1),
                product(to_source, copy, size, line, samples, each, rows=1, terms=count),
            ]
        )
        return outputs

    def _read(self, kind: int, places: Array, byte: int, sample_bytes: int) -> Units:
        units = self._new_units(places, places.size)
        self._forward.append(Operation(kind, units.start, byte, units.size, sample_bytes))
        return units

    def _layer(
        self,
        inputs: list[Weights],
        bias: Array,
        activation: int | None,
        stride: tuple[int, ...] = (1, 1),
    ) -> Units:
        """`outputs = activation(Σ source ⋆ weights + bias)`, and its backward pass."""
        width, corners = _padded(len(bias)), _corners(inputs[0], stride)
        places = np.arange(corners.size * width).reshape(*corners.shape, width)
        outputs = self._new_units(places[:, :, : len(bias)], places.size)
        outputs.gradient = self._allocate(self.chunk * outputs.size)
        backward = []
        if activation is not None:
            slope = _SLOPES[activation]
            backward.append(Operation(slope, outputs.gradient, outputs.start, outputs.size))
        for weights in inputs:
            own_bias = bias if weights is inputs[0] else None
            backward.append(self._products(weights, own_bias, stride, outputs))
            if weights.source.gradient is not None:
                backward += self._source_gradient(weights, stride, outputs)
        if activation is not None:
            self._forward.append(Operation(activation, outputs.start, width=outputs.size))
        self._backward.append(backward)
        return outputs

    def _products(
        self, weights: Weights, bias: Array | None, stride: tuple[int, ...], outputs: Units
    ) -> Operation:
        """Adds `outputs = windows @ weights` to the forward pass, and returns
        `∇weights += windowsᵀ @ ∇outputs`. A bias is one more row of weights. Without it, the
        product adds to that of the layer's first source."""
        source, indices = weights
        window = source.places[: indices.shape[0], : indices.shape[1]].ravel()
        indices = indices.reshape(len(window), -1)
        if bias is not None:
            window, indices = (
                np.append(window, source.ones - source.start),
                np.vstack([indices, bias]),
            )
        corners, width = _corners(weights, stride), _padded(indices.shape[1])
        lines = np.arange(len(window)) * _line(width)
        copy, gradient = (self._allocate(len(window) * _line(width)) for _ in range(2))
        places = lines[:, None] + np.arange(indices.shape[1])
        self.places[0, indices], self.places[2, indices] = copy + places, gradient + places

        windows, terms = self._rows(source.start, source.size, corners), self._table(window)
        target = self._rows(outputs.start, outputs.size, outputs.places[:, :, 0])
        forward = Operation(passes.MULTIPLY, target, copy, width, _line(width), windows, terms)
        self._forward.append(
            forward._replace(rows=corners.size, terms=len(window), add=bias is None)
        )
        assert outputs.gradient is not None
        target = self._table(gradient + lines)
        backward = Operation(
            passes.MULTIPLY, target, outputs.gradient, width, width, terms, windows
        )
        return backward._replace(rows=len(window), terms=corners.size, sums_samples=True, add=True)

    def _source_gradient(
        self, weights: Weights, stride: tuple[int, ...], outputs: Units
    ) -> list[Operation]:
        """`∇windows += ∇outputs @ weightsᵀ`, for each kernel row, whose units are adjacent."""
        source, indices = weights
        assert source.gradient is not None
        assert outputs.gradient is not None
        corners, count = _corners(weights, stride), indices.shape[-1]
        columns = source.places[0, : indices.shape[1]]
        width = _padded(int(columns.max()) + 1)
        left_rows = self._rows(outputs.gradient, outputs.size, outputs.places[:, :, 0])
        terms, products = self._table(np.arange(count)), []
        for first, row in zip(source.places[:, 0, 0], indices, strict=False):
            copy = self._allocate(count * _line(width))
            self.places[1, row] = copy + columns[:, :, None] + np.arange(count) * _line(width)
            target = self._rows(source.gradient + first, source.size, corners)
            product = Operation(
                passes.MULTIPLY, target, copy, width, _line(width), left_rows, terms
            )
            products.append(
                product._replace(rows=corners.size, terms=count, add=source.accumulates)
            )
        return products

    def _backward_pass(self) -> list[Operation]:
        clears = [
            Operation(passes.CLEAR, units.gradient, width=units.size)
            for units in self._units
            if units.gradient is not None and units.accumulates
        ]
        return clears + [operation for layer in reversed(self._backward) for operation in layer]

    def _new_units(self, places: Array, size: int) -> Units:
        start, ones = self._allocate(self.chunk * size), self._allocate(self.chunk * size)
        self._units.append(Units(start, size, places, ones))
        return self._units[-1]

    def _allocate(self, size: int) -> int:
        """Each block starts on a cache line."""
        start, self._size = self._size, self._size + size + -size % 16
        if self._size >= 2**32:
            raise MemoryError
        return start

    def _rows(self, start: int, size: int, places: Array) -> int:
        """A table of these places in every sample."""
        return self._table(start + size * np.arange(self.chunk)[:, None] + places.ravel())

    def _table(self, offsets: Array) -> int:
        """Its last entry is repeated, since a tile may read past the last row."""
        self._tables += [offsets.ravel().astype(np.int64), np.full(TILE_ROWS, offsets.flat[-1])]
        start, self._entries = self._entries, self._entries + offsets.size + TILE_ROWS
        return start


def _corners(weights: Weights, stride: tuple[int, ...]) -> Array:
    """`[height, width]`: where each window starts within a sample."""
    places, (height, width, *_) = weights.source.places, weights.indices.shape
    down, across = places.shape[0] - height + 1, places.shape[1] - width + 1
    return places[: down : stride[0], : across : stride[1], 0]


def _padded(width: int) -> int:
    return width + -width % LANES


def _line(width: int) -> int:
    """From one row of weights to the next. Rows that lie a large power of two apart would compete
    for the same few places in the cache."""
    return width + 16 * (width % 128 == 0)
