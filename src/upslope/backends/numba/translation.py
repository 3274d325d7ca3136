"""Translates an agent's network into the passes that `passes.py` runs.

Every layer is a convolution here: a dense one has a single position. A layer's outputs are
`[sample, position, channel]`, with the channels padded to whole vectors. A *window* is the inputs
that the kernel covers at one position, and its *corner* is where it starts. With the windows as the
rows of a matrix, a layer and its gradients are three matrix products:

    outputs = windows @ weights
    ∇weights += windowsᵀ @ ∇outputs
    ∇windows += ∇outputs @ weightsᵀ

No window is ever copied: a product finds its numbers through *tables* of *places*, which are
offsets into the memory. No weight is read here either. A layer is described by the *indices* of its
weights in the parameter vector, in an array of the weights' own shape.
"""

import math
from typing import NamedTuple

import numpy as np

from upslope.arrays import Array
from upslope.backends.numba import LANES, passes
from upslope.backends.numba.memory_plan import CACHE_LINE, MemoryPlan, Units, round_up
from upslope.backends.numba.passes import OPERATION, Operation
from upslope.backends.numba.program import (
    CHUNK,
    COPY,
    GRADIENT,
    TRANSPOSED_COPY,
    ImageScaling,
    NetworkProgram,
)
from upslope.backends.numba.vectors import TILE_ROWS
from upslope.policy.architecture import convolutions_for
from upslope.policy.model import Agent
from upslope.policy.observation_encoder import Encoder, Pixels
from upslope.policy.observation_layout import channels_last, sides_of

_CHUNK_INPUTS = 2**17
"""With large observations, a chunk has fewer samples, and about this many inputs in all."""

_MAX_THIN_OUTPUTS = 4
"""Up to this many outputs, dot products are quicker than a matrix product."""

_CONFLICTING_STRIDE = 128
"""Rows that lie a multiple of this many numbers apart compete for the same few cache lines."""

_BACKWARD_OF = {passes.TANH: passes.TANH_BACKWARD, passes.RELU: passes.RELU_BACKWARD}


class _Connection(NamedTuple):
    """The weights between some units and a layer that reads them."""

    source: Units
    indices: Array
    """`[kernel height, kernel width, channel, output]`."""
    stride: tuple[int, int] = (1, 1)

    def corners(self) -> Array:
        """Return where each window starts within a sample, as `[height, width]`."""
        places = self.source.places
        rows = places.shape[0] - self.indices.shape[0] + 1
        columns = places.shape[1] - self.indices.shape[1] + 1
        return places[: rows : self.stride[0], : columns : self.stride[1], 0]


def translate(agent: Agent) -> NetworkProgram:
    """Return the program that computes the agent's network and its gradient."""
    network = agent.network
    indices = np.arange(len(network.parameters))
    layers = network.architecture.split(indices)
    plan = MemoryPlan(_chunk_size(agent.encoder))
    writer = _PassWriter(plan, len(indices))

    features = writer.add_trunk(agent.encoder, network.unflatten(indices))
    trunk_end = len(writer.forward)
    outputs = writer.add_mlp(features, layers.actor)
    actor_end = len(writer.forward)
    values = None
    if layers.critic:
        values = writer.add_mlp(features, layers.critic)

    return NetworkProgram(
        architecture=network.architecture,
        actor=np.array(writer.forward[:actor_end], OPERATION),
        critic=np.array(writer.forward[:trunk_end] + writer.forward[actor_end:], OPERATION),
        forward=np.array(writer.forward, OPERATION),
        backward=np.array(writer.backward_pass(), OPERATION),
        plan=plan,
        offsets=plan.joined_tables(),
        parameter_places=writer.parameter_places,
        scalings=writer.scalings,
        outputs=outputs,
        values=values,
    )


def _chunk_size(encoder: Encoder) -> int:
    """Return how many samples a pass takes at a time. They fill a whole number of tiles."""
    inputs = encoder.size + encoder.pixel_count
    return min(CHUNK, TILE_ROWS * math.ceil(_CHUNK_INPUTS / inputs / TILE_ROWS))


class _PassWriter:
    """Writes the forward and the backward operations of one layer after another.

    Each `add_` method allocates the memory that its layers need, and returns their outputs.
    """

    def __init__(self, plan: MemoryPlan, parameter_count: int) -> None:
        self._plan = plan
        self.forward: list[Operation] = []
        self._backward_by_layer: list[list[Operation]] = []
        self.scalings: list[ImageScaling] = []
        # Every parameter starts with spare places that no pass uses. Those stay for a copy that it
        # does not need: a bias has no transposed copy, and a log-std is in no layer at all.
        self.parameter_places = np.empty((3, parameter_count), np.uint32)
        for row in COPY, TRANSPOSED_COPY, GRADIENT:
            self.parameter_places[row] = plan.allocate(1)

    def backward_pass(self) -> list[Operation]:
        """Return the operations that clear the units' gradients, and go back through the layers."""
        operations = []
        for units in self._plan.units:
            if units.gradient is not None and units.accumulates:
                operations.append(Operation(passes.CLEAR, target=units.gradient, width=units.size))
        for layer in reversed(self._backward_by_layer):
            operations += layer
        return operations

    def add_trunk(self, encoder: Encoder, indices_by_name: dict[str, Array]) -> list[Units]:
        """Add what `ImageTrunk` computes: the feature vector, and each image's convolutions."""
        record = encoder.dtype
        features = []
        if encoder.size:
            places = np.arange(encoder.size).reshape(1, 1, -1)
            vector = self._add_read(
                passes.READ_FLOATS, places, first_byte=0, sample_bytes=record.itemsize
            )
            features.append(vector)
        for number, image in enumerate(encoder.images.values()):
            assert record.fields is not None
            # A sample's features are a record, with the vector in "f0" and the images after it.
            field_name = f"f{number + 1}"
            first_byte = record.fields[field_name][1]  # NumPy gives a field's type and its offset.
            pixels = self._add_image(image, first_byte, record.itemsize)
            parameters = []
            for name, indices in indices_by_name.items():
                if f".images.{number}." in name:
                    parameters.append(indices)
            features.append(self._add_convolutions(pixels, image.shape, parameters))
        return features

    def _add_read(self, kind: int, places: Array, first_byte: int, sample_bytes: int) -> Units:
        """Add an operation that copies one field of each sample's features into the memory."""
        units = self._plan.allocate_units(places, places.size)
        self.forward.append(
            Operation(
                kind, target=units.start, source=first_byte, width=units.size, stride=sample_bytes
            )
        )
        return units

    def _add_image(self, image: Pixels, first_byte: int, sample_bytes: int) -> Units:
        """Add the operations that read an image from the features, and standardize its pixels."""
        kind = passes.READ_BYTES if image.dtype.base == np.uint8 else passes.READ_FLOATS
        pixels = self._add_read(kind, _pixel_places(image.shape), first_byte, sample_bytes)
        scaling = self._plan.allocate(2 * pixels.size)
        self.scalings.append(ImageScaling(image, scaling))
        self.forward.append(
            Operation(passes.SCALE, target=pixels.start, source=scaling, width=pixels.size)
        )
        return pixels

    def _add_convolutions(
        self, units: Units, image_shape: tuple[int, ...], parameters: list[Array]
    ) -> Units:
        """Add the convolutions of one image, and the dense layer after them.

        `parameters` has the indices of each layer's weights and then of its bias, in torch's
        shapes. There, a convolution's weights are `[output, channel, height, width]`.
        """
        strides = [convolution.stride for convolution in convolutions_for(image_shape)]
        strides.append((1, 1))  # This is the dense layer's.
        all_weights = parameters[0::2]
        all_biases = parameters[1::2]
        for stride, weights, bias in zip(strides, all_weights, all_biases, strict=True):
            if weights.ndim == 2:  # The dense layer is a kernel that covers all that is left.
                height, width, channels = units.places.shape
                weights = weights.reshape(-1, channels, height, width)
            connection = _Connection(units, weights.transpose(2, 3, 1, 0), stride)
            units = self._add_layer([connection], bias, passes.RELU)
        return units

    def add_mlp(self, sources: list[Units], layers: list[Array]) -> Units:
        """Add dense layers with tanh between them. The first reads all `sources`, side by side.

        Each of `layers` is `[inputs + 1, outputs]` of indices, with the bias last.
        """
        *hidden_layers, last_layer = layers
        for layer in hidden_layers:
            sources = [self._add_dense_layer(sources, layer, passes.TANH)]
        if hidden_layers and last_layer.shape[1] <= _MAX_THIN_OUTPUTS:
            return self._add_thin_layer(sources[0], last_layer)
        return self._add_dense_layer(sources, last_layer, activation=None)

    def _add_dense_layer(self, sources: list[Units], layer: Array, activation: int | None) -> Units:
        """Add a dense layer, `[inputs + 1, outputs]`, as a convolution with a 1 × 1 kernel."""
        connections = []
        start = 0
        for source in sources:
            stop = start + source.places.size
            connections.append(_Connection(source, layer[None, None, start:stop]))
            start = stop
        bias = layer[-1]
        outputs = self._add_layer(connections, bias, activation)
        outputs.accumulates = False  # Only the next layer reads them, in a single product.
        return outputs

    def _add_layer(
        self, connections: list[_Connection], bias: Array, activation: int | None
    ) -> Units:
        """Add `outputs = activation(Σ source ⋆ weights + bias)`, and its backward operations."""
        height, width = connections[0].corners().shape
        padded_channels = round_up(len(bias), LANES)
        places = np.arange(height * width * padded_channels).reshape(height, width, -1)
        outputs = self._plan.allocate_units(places[:, :, : len(bias)], places.size)
        outputs.gradient = self._plan.allocate(self._plan.chunk * outputs.size)

        backward = []
        if activation is not None:
            kind = _BACKWARD_OF[activation]
            backward.append(
                Operation(kind, target=outputs.gradient, source=outputs.start, width=outputs.size)
            )
        for connection in connections:
            bias_if_first = bias if connection is connections[0] else None
            product, weight_gradient = self._weight_products(connection, bias_if_first, outputs)
            self.forward.append(product)
            backward.append(weight_gradient)
            if connection.source.gradient is not None:
                backward += self._source_gradient_products(connection, outputs)
        if activation is not None:
            self.forward.append(Operation(activation, target=outputs.start, width=outputs.size))
        self._backward_by_layer.append(backward)
        return outputs

    def _weight_products(
        self, connection: _Connection, bias: Array | None, outputs: Units
    ) -> tuple[Operation, Operation]:
        """Return the products `outputs = windows @ weights` and `∇weights += windowsᵀ @ ∇outputs`.

        A bias is one more row of weights, whose input is always 1. A layer's first connection has
        the bias. The others have none, and add to the outputs of the first.
        """
        assert outputs.gradient is not None
        plan = self._plan
        source = connection.source
        kernel_height, kernel_width, _, channels = connection.indices.shape
        window = source.places[:kernel_height, :kernel_width].ravel()
        indices = connection.indices.reshape(len(window), channels)
        if bias is not None:
            # `source.ones` is laid out like the source, so this offset finds a 1 from any corner.
            window = np.append(window, source.ones - source.start)
            indices = np.vstack([indices, bias])

        # The weights and their gradient each lie as `[unit of a window, output channel]`.
        width = round_up(channels, LANES)
        stride = _row_stride(width)
        row_starts = np.arange(len(window)) * stride
        weights = plan.allocate(len(window) * stride)
        gradient = plan.allocate(len(window) * stride)
        places = row_starts[:, None] + np.arange(channels)
        self.parameter_places[COPY, indices] = weights + places
        self.parameter_places[GRADIENT, indices] = gradient + places

        corners = connection.corners()
        corner_table = plan.add_sample_table(source.start, source.size, corners)
        window_table = plan.add_table(window)
        forward = Operation(
            passes.MULTIPLY,
            target=plan.add_sample_table(outputs.start, outputs.size, outputs.places[:, :, 0]),
            source=weights,
            width=width,
            stride=stride,
            left_rows=corner_table,
            left_terms=window_table,
            rows=corners.size,
            terms=len(window),
            adds=bias is None,
        )
        # Swapping its two tables transposes the left factor.
        backward = Operation(
            passes.MULTIPLY,
            target=plan.add_table(gradient + row_starts),
            source=outputs.gradient,
            width=width,
            stride=width,
            left_rows=window_table,
            left_terms=corner_table,
            rows=len(window),
            terms=corners.size,
            sums_samples=True,
            adds=True,
        )
        return forward, backward

    def _source_gradient_products(self, connection: _Connection, outputs: Units) -> list[Operation]:
        """Return the products that compute `∇windows += ∇outputs @ weightsᵀ`.

        A product writes adjacent numbers, and a window's units are adjacent only within a row of
        the kernel. So there is one product for each such row.
        """
        plan = self._plan
        source = connection.source
        assert source.gradient is not None
        assert outputs.gradient is not None
        _, kernel_width, _, channels = connection.indices.shape
        corners = connection.corners()
        columns = source.places[0, :kernel_width]  # [kernel width, input channel]
        width = round_up(int(columns.max()) + 1, LANES)
        stride = _row_stride(width)
        # The transposed weights lie as `[output channel, unit of the kernel's row]`.
        places = columns[:, :, None] + np.arange(channels) * stride
        positions = plan.add_sample_table(outputs.gradient, outputs.size, outputs.places[:, :, 0])
        channel_table = plan.add_table(np.arange(channels))

        products = []
        for kernel_row, indices in enumerate(connection.indices):
            transposed_weights = plan.allocate(channels * stride)
            self.parameter_places[TRANSPOSED_COPY, indices] = transposed_weights + places
            row_start = source.gradient + source.places[kernel_row, 0, 0]
            product = Operation(
                passes.MULTIPLY,
                target=plan.add_sample_table(row_start, source.size, corners),
                source=transposed_weights,
                width=width,
                stride=stride,
                left_rows=positions,
                left_terms=channel_table,
                rows=corners.size,
                terms=channels,
                adds=source.accumulates,
            )
            products.append(product)
        return products

    def _add_thin_layer(self, source: Units, layer: Array) -> Units:
        """Add a last layer with so few outputs that a matrix product would be mostly padding.

        Its weights lie as `[output, input]`, so that the vectors run along the inputs. Each row
        ends in its bias. `layer` is `[inputs + 1, outputs]` of indices.
        """
        plan = self._plan
        count = layer.shape[1]
        outputs = plan.allocate_units(np.arange(count).reshape(1, 1, -1), count)
        # The bias's gradient reads a whole vector from each sample, also from the last.
        outputs.gradient = plan.allocate(plan.chunk * count + LANES)
        outputs.accumulates = False

        stride = source.size + LANES
        weights = plan.allocate(count * stride)
        weight_gradient = plan.allocate(count * stride)
        bias_gradient = plan.allocate(LANES)
        columns = np.append(source.places, source.size)  # Each input's column, and then the bias's.
        places = columns[:, None] + np.arange(count) * stride
        self.parameter_places[COPY, layer] = weights + places
        self.parameter_places[GRADIENT, layer[:-1]] = weight_gradient + places[:-1]
        self.parameter_places[GRADIENT, layer[-1]] = bias_gradient + np.arange(count)

        forward = Operation(
            passes.DOT,
            target=outputs.start,
            source=weights,
            width=count,
            stride=stride,
            left_rows=source.start,
            rows=count,
            terms=source.size,
        )
        self.forward.append(forward)
        self._backward_by_layer.append(
            self._thin_layer_products(source, outputs, forward, weight_gradient, bias_gradient)
        )
        return outputs

    def _thin_layer_products(
        self,
        source: Units,
        outputs: Units,
        forward: Operation,
        weight_gradient: int,
        bias_gradient: int,
    ) -> list[Operation]:
        """Return the backward products of a thin layer, whose weights are `[output, input]`.

        They compute, in this order:

            ∇weights += ∇outputsᵀ @ inputs
            ∇bias += onesᵀ @ ∇outputs
            ∇inputs = ∇outputs @ weights
        """
        assert source.gradient is not None
        assert outputs.gradient is not None
        plan = self._plan
        count = outputs.size
        first_unit = np.zeros(1, int)
        output_table = plan.add_table(np.arange(count))
        sample_table = plan.add_sample_table(outputs.gradient, count, first_unit)
        to_weights = Operation(
            passes.MULTIPLY,
            target=plan.add_table(weight_gradient + np.arange(count) * forward.stride),
            source=source.start,
            width=source.size,
            stride=source.size,
            left_rows=output_table,
            left_terms=sample_table,
            rows=count,
            terms=1,
            sums_samples=True,
            adds=True,
        )
        to_bias = Operation(
            passes.MULTIPLY,
            target=plan.add_table(np.array([bias_gradient])),
            source=outputs.gradient,
            width=LANES,
            stride=count,
            left_rows=plan.add_table(np.array([source.ones])),
            left_terms=plan.add_table(np.arange(plan.chunk)),
            rows=1,
            terms=1,
            sums_samples=True,
            adds=True,
        )
        to_inputs = Operation(
            passes.MULTIPLY,
            target=plan.add_sample_table(source.gradient, source.size, first_unit),
            source=forward.source,
            width=source.size,
            stride=forward.stride,
            left_rows=sample_table,
            left_terms=output_table,
            rows=1,
            terms=count,
        )
        return [to_weights, to_bias, to_inputs]


def _pixel_places(shape: tuple[int, ...]) -> Array:
    """Return where each pixel lies in a flattened image, as `[height, width, channel]`.

    Every axis but the two sides, such as that of stacked frames, counts as channels.
    """
    places = np.arange(math.prod(shape)).reshape(shape)
    if channels_last(shape):
        places = np.moveaxis(places, -1, -3)
    planes = places.reshape(-1, *sides_of(shape))
    return planes.transpose(1, 2, 0)


def _row_stride(width: int) -> int:
    """Return how far apart to lay rows of weights of this width, so that they share the cache."""
    if width % _CONFLICTING_STRIDE == 0:
        return width + CACHE_LINE
    return width
