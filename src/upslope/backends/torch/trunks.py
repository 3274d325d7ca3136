"""The *trunk*: the torch module in front of the actor and the critic.

It is convolutions for the images, or a user's own network. It reads *features*, the encoded
observations: a float32 vector, or records whose *columns* are that vector, each image, and last a
recurrent policy's memory. Its trained parameters are views of the agent's one parameter vector.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from upslope.arrays import Array
from upslope.backends.torch.lstm import without_cudnn
from upslope.errors import InputError, describe
from upslope.policy.architecture import convolutions_for
from upslope.policy.masks import MASKED
from upslope.policy.model import MakeNetwork
from upslope.policy.observation_encoder import Encoder, Pixels
from upslope.policy.observation_layout import channels_last, columns, nest, sides_of

FEATURES = 256
"""How many numbers the convolutions make of one image."""

TRIAL_BATCH = 3
"""The size of the blank batch on which a network is tried out."""

_PREFIX = "trunk."
"""Starts the names of the trunk's arrays in a policy file."""

_ALL_COLUMNS = slice(None)

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


class DeviceRows(np.ndarray[Any, Any]):
    """An array of row numbers, which takes the place of features that have been sent to the device.

    Code that slices or shuffles a batch then moves only these numbers, and no images. `columns_on`
    looks up the features of the rows.
    """

    columns: list[Tensor]
    """The features themselves, which the numbers index."""

    def __array_finalize__(self, source: Any) -> None:
        """Hand the columns on to each slice or copy. NumPy calls this for every new array."""
        self.columns = getattr(source, "columns", [])


def columns_on(features: Array, device: torch.device, wanted: slice = _ALL_COLUMNS) -> list[Tensor]:
    """Return the wanted columns of a batch of features, as tensors on this device."""
    if isinstance(features, DeviceRows):
        rows = torch.from_numpy(features).to(device)
        return [column.index_select(0, rows) for column in features.columns[wanted]]
    return [torch.from_numpy(column).to(device) for column in columns(features)[wanted]]


def build_trunk(encoder: Encoder, make_network: MakeNetwork | None) -> "TorchTrunk":
    """Build the user's network, or else convolutions, on the CPU.

    The caller's random generator is not advanced.
    """
    trunk: TorchTrunk
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        trunk = ImageTrunk(encoder) if make_network is None else UserTrunk(encoder, make_network)
    trunk.to(torch.float32)
    trunk.find_parameters()
    return trunk


class _SentScaling(NamedTuple):
    """The numbers that standardize an image's pixels, and their copy on the device."""

    original: Array
    on_device: Tensor


class TorchTrunk(nn.Module):
    """Implements `policy.model.Trunk`. A subclass's `forward` takes what `tensors` returns."""

    size: int
    """The number of its outputs."""
    gives_outputs = False
    cpu_failure: str | None = None
    """Why it runs only on a GPU, as a network does whose `forward` names one."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self._encoder = encoder
        self._device = torch.device("cpu")
        self._scalings: dict[int, _SentScaling] = {}

    def find_parameters(self) -> None:
        """Count the parameters, and note how each lies in memory, once every layer is built."""
        self.trained = self._trained_parameters()
        self.parameter_count = 0
        self.frozen_count = 0
        for parameter in self.parameters():
            if parameter.requires_grad:
                self.parameter_count += parameter.numel()
            else:
                self.frozen_count += parameter.numel()
        # For each parameter, the order of its axes in memory, from the outermost. A convolution's
        # weights, for example, have their channels last. They keep that order in the flat vector.
        self._axis_orders = [parameter.dim_order() for parameter in self.trained]

    def share(self, vector: Array) -> None:
        """Move the trained parameters into `vector`, and keep views of it."""
        for view, parameter in zip(self._views_of(vector), self.trained, strict=True):
            view[...] = parameter.detach().cpu().numpy()
        self.attach(torch.from_numpy(vector))

    def attach(self, vector: Tensor) -> None:
        """Move to the vector's device, and make the trained parameters views of it."""
        self.to(vector.device)
        self._device = vector.device
        self._scalings = {}
        self.trained = self._trained_parameters()  # Moving may have replaced them.
        start = 0
        for parameter, order in zip(self.trained, self._axis_orders, strict=True):
            stop = start + parameter.numel()
            # Shape the piece as the parameter lies in memory, then move each axis back to its
            # place.
            in_memory_order = vector[start:stop].view(parameter.permute(order).shape)
            parameter.data = in_memory_order.movedim(tuple(range(len(order))), order)
            start = stop

    def flatten(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Flatten tensors that are shaped like `trained`, into the pieces of a parameter vector."""
        pieces = []
        for tensor, order in zip(tensors, self._axis_orders, strict=True):
            pieces.append(tensor.permute(order).reshape(-1))
        return pieces

    def unflatten(self, vector: Array) -> dict[str, Array]:
        """Return the trained parameters that a parameter vector holds. No device is touched."""
        views_by_id = {}
        for parameter, view in zip(self.trained, self._views_of(vector), strict=True):
            views_by_id[id(parameter)] = view
        # A parameter that two layers share has two names. Looking it up by `id` serves both.
        arrays = {}
        for name, entry in self.state_dict(prefix=_PREFIX, keep_vars=True).items():
            if id(entry) in views_by_id:
                arrays[name] = views_by_id[id(entry)]
        return arrays

    def untrained(self, *, frozen: bool) -> dict[str, Array]:
        """Return copies of the frozen parameters, or else of the buffers."""
        trained_ids = {id(parameter) for parameter in self.trained}
        arrays = {}
        for name, entry in self.state_dict(prefix=_PREFIX, keep_vars=True).items():
            is_parameter = isinstance(entry, nn.Parameter)
            if id(entry) not in trained_ids and is_parameter == frozen:
                arrays[name] = entry.detach().cpu().numpy().copy()
        return arrays

    def arrays(self) -> dict[str, Array]:
        """Return every parameter and buffer, by its name in a policy file."""
        arrays = {}
        for name, entry in self.state_dict(prefix=_PREFIX).items():
            arrays[name] = entry.cpu().numpy()
        return arrays

    def load(self, arrays: Mapping[str, Array]) -> None:
        """Set every parameter and buffer to the array that has its name in a policy file."""
        entries = {}
        for name in self.state_dict():
            entries[name] = torch.tensor(arrays[_PREFIX + name], device="cpu")
        self.load_state_dict(entries)

    @torch.inference_mode()
    def run(self, features: Array) -> Array:
        """Return the trunk's outputs as an array, with no gradient."""
        return self.read(features).cpu().numpy()

    def read(self, features: Array) -> Tensor:
        """Return the trunk's outputs, `[batch, size]`, for a batch of features."""
        rows = len(features)
        padded_rows = _padded_batch_size(rows)  # So that torch sees only a few batch sizes.
        if padded_rows > rows:
            # With "clip", the indices past the end all take the last row.
            features = features.take(range(padded_rows), axis=0, mode="clip")
        outputs: Tensor = self(*self.tensors(features))
        return outputs[:rows]

    def tensors(self, features: Array) -> list[Tensor]:
        """Return the feature vector, and then each image with its pixels standardized."""
        without_memory = slice(1 + len(self._encoder.images))
        vector, *images = columns_on(features, self._device, without_memory)
        tensors = [vector]
        for (index, part), image in zip(self._encoder.images.items(), images, strict=True):
            centre, scale = self._scaling_on_device(index, part)
            tensors.append((image - centre).mul_(scale))
        return tensors

    def _scaling_on_device(self, index: int, image: Pixels) -> Tensor:
        """Return the centre and the scale that standardize an image's pixels, on the device.

        They are cached by the image's `index`, and are copied to the device again only after the
        encoder has replaced them with new statistics.
        """
        sent = self._scalings.get(index)
        if sent is None or sent.original is not image.scaling:
            sent = _SentScaling(image.scaling, torch.from_numpy(image.scaling).to(self._device))
            self._scalings[index] = sent
        return sent.on_device

    def _trained_parameters(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def _views_of(self, vector: Array) -> list[Array]:
        """Return a view of the vector in the shape of each trained parameter."""
        views = []
        start = 0
        for parameter, order in zip(self.trained, self._axis_orders, strict=True):
            stop = start + parameter.numel()
            shape_in_memory = [parameter.shape[axis] for axis in order]
            inverse_order = np.argsort(order)
            views.append(vector[start:stop].reshape(shape_in_memory).transpose(inverse_order))
            start = stop
        return views


def _padded_batch_size(rows: int) -> int:
    """Round a batch size up to one of eight sizes for each power of two, such as 100 to 104.

    torch caches a convolution's kernels for every batch size that it meets. REINFORCE has a new
    batch size at each update, so without rounding, that cache would grow to gigabytes.
    """
    # The spacing is an eighth of the largest power of two that fits in `rows`, and at least 1.
    spacing = 1 << max(0, rows.bit_length() - 4)
    rows_to_next_multiple = -rows % spacing
    return rows + rows_to_next_multiple


class UserTrunk(TorchTrunk):
    """The user's module. It gets float32 tensors in the shape and the nesting of the space.

    Building it raises `InputError` if the module fails on a blank batch, or returns no matrix.
    """

    def __init__(self, encoder: Encoder, make_network: MakeNetwork) -> None:
        super().__init__(encoder)
        if isinstance(make_network, nn.Module):
            raise InputError(
                "network is a module, but should be its class, or a function that takes the "
                "observation space and builds one."
            )
        try:
            module = make_network(encoder.space)
            if not isinstance(module, nn.Module):
                raise TypeError(f"it built a {type(module).__name__}, not a torch.nn.Module")
            # Always in evaluation mode. With dropout or batch statistics, an update would not see
            # the policy that acted, and a row's answer would depend on the others.
            self.module = module.to("cpu", torch.float32).eval()
            self._is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
            outputs = self._try_out()
        except Exception as error:
            raise InputError(
                f"The network failed on the observation space {encoder.space!s:.200}: "
                f"{describe(error)}"
            ) from error
        self.gives_outputs = isinstance(outputs, tuple | list) and len(outputs) == 2
        if self.gives_outputs:
            _check_outputs_and_value(*outputs)
            outputs = _side_by_side(*outputs)
        self.size = _count_outputs(outputs)

    @torch.no_grad()
    def _try_out(self) -> Any:
        """Return the module's answer to a blank batch: on the CPU, or if that fails, on a GPU."""
        blank = self.tensors(np.zeros(TRIAL_BATCH, self._encoder.dtype))
        try:
            return self(*blank)
        except Exception as error:
            if not torch.cuda.is_available():
                raise
            self.cpu_failure = describe(error)  # This sends `forward` to the GPU.
        return self(*blank)

    def forward(self, vector: Tensor, *images: Tensor) -> Any:
        """Run the user's module, on a GPU if it cannot run where the trunk is."""
        if self.cpu_failure is None or self._device.type != "cpu":
            return self._call(self.module, vector, images)

        # Outside training the weights stay in NumPy's vector, so each pass sends the GPU a copy.
        weights = {}
        for name, weight in chain(self.module.named_parameters(), self.module.named_buffers()):
            weights[name] = weight.to("cuda")

        def module_on_gpu(observations: Any) -> Any:
            return torch.func.functional_call(self.module, weights, (observations,))

        return self._call(module_on_gpu, vector.to("cuda"), [image.to("cuda") for image in images])

    def _call(self, module: Callable[[Any], Any], vector: Tensor, images: Sequence[Tensor]) -> Any:
        """Call the module on the features, arranged as the observation space is."""
        observations = self._as_observations(vector, images)
        with without_cudnn() if self._is_recurrent else nullcontext():
            result = module(observations)
        if self.gives_outputs:
            return _side_by_side(*result)
        return result

    def _as_observations(self, vector: Tensor, images: Sequence[Tensor]) -> Any:
        """Cut the features into a tensor for each plain space, nested as the whole space is."""
        remaining_images = iter(images)
        leaves = []
        start = 0
        for part in self._encoder.parts:
            if isinstance(part, Pixels):
                leaves.append(next(remaining_images).contiguous())
            else:
                numbers = vector[:, start : start + part.size].reshape(-1, *part.shape)
                # A copy, so that the module can change it in place without harm to the rollout.
                leaves.append(numbers.clone())
                start += part.size
        return nest(self._encoder.space, iter(leaves))


def _side_by_side(outputs: Tensor, value: Tensor) -> Tensor:
    """Join a network's own outputs and its value into `[batch, output + 1]`.

    A logit of −∞, as for a row of padding, becomes `MASKED`, whose entropy is not NaN.
    """
    outputs = outputs.flatten(1).clamp(min=MASKED)
    return torch.cat([outputs, value.reshape(-1, 1)], dim=1)


def _check_outputs_and_value(outputs: Any, value: Any) -> None:
    """Raise `InputError` unless a module's pair for the trial batch has the right shapes."""
    shapes = []
    for part in outputs, value:
        shapes.append(tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__)
    has_outputs = isinstance(outputs, Tensor) and outputs.ndim > 1 and len(outputs) == TRIAL_BATCH
    if not has_outputs or shapes[1] not in ((TRIAL_BATCH,), (TRIAL_BATCH, 1)):
        raise InputError(
            "The network returned a tuple, which should be its outputs, [batch, output], and its "
            f"value, [batch]. For a batch of {TRIAL_BATCH}, it gave {shapes[0]} and {shapes[1]}."
        )


def _count_outputs(outputs: Any) -> int:
    """Return the width of what a user's module gave for the trial batch.

    Raises `InputError` unless that is one tensor of `[batch, features]`.
    """
    shape = tuple(outputs.shape) if isinstance(outputs, Tensor) else ()
    if len(shape) == 2 and shape[0] == TRIAL_BATCH and shape[1] > 0:
        return shape[1]
    returned = f"shape {shape}" if shape else f"a {type(outputs).__name__}"
    raise InputError(
        "The network should return one tensor of [batch, features], or its outputs and its value. "
        f"For a batch of {TRIAL_BATCH}, it returned {returned}."
    )


class ImageTrunk(TorchTrunk):
    """The feature vector, joined with what convolutions find in each image."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.images = nn.ModuleList()
        for image in encoder.images.values():
            self.images.append(Convolutions(image.shape))
        self.size = encoder.size + FEATURES * len(self.images)

    def forward(self, vector: Tensor, *images: Tensor) -> Tensor:
        pieces = [vector]
        for convolutions, image in zip(self.images, images, strict=True):
            pieces.append(convolutions(image))
        return torch.cat(pieces, dim=1)


class Convolutions(nn.Module):
    """Turns images, `[batch, *shape]`, into `[batch, FEATURES]`.

    It has three convolutions and a dense layer, each with a ReLU. Every axis of `shape` but the two
    sides, such as that of stacked frames, counts as channels.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._has_channels_last = channels_last(shape)
        channels = math.prod(shape) // math.prod(sides_of(shape))
        convolutions = convolutions_for(shape)
        layers: list[nn.Module] = []
        for convolution in convolutions:
            layer = nn.Conv2d(
                channels, convolution.channels, convolution.kernel, convolution.stride
            )
            layers += [_initialized(layer), nn.ReLU(inplace=True)]
            channels = convolution.channels
        dense = nn.Linear(channels * math.prod(convolutions[-1].sides), FEATURES)
        layers += [nn.Flatten(), _initialized(dense), nn.ReLU(inplace=True)]
        self.layers = nn.Sequential(*layers)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        if self._has_channels_last:
            images = images.movedim(-1, -3)
        # The added axis gives a channel to an image that has none.
        planes = images.unsqueeze(1).flatten(1, -3)  # [batch, channel, height, width]
        features: Tensor = self.layers(planes)
        return features


def _initialized(layer: Layer) -> Layer:
    """Give the layer orthogonal weights, with the gain that suits a ReLU, and a bias of zero."""
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, math.sqrt(2))
    nn.init.zeros_(layer.bias)
    return layer
