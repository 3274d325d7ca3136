"""The torch module in front of the actor and the critic: convolutions, or a user's network."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from upslope.arrays import Array
from upslope.backends.torch.lstm import without_cudnn
from upslope.errors import InputError, describe
from upslope.policy.model import MakeNetwork, convolutions_for
from upslope.policy.observation_encoder import Encoder
from upslope.policy.observation_layout import channels_last, columns, nest, sides_of

FEATURES = 256

_PREFIX = "trunk."
_ALL = slice(None)

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


class DeviceRows(np.ndarray[Any, Any]):
    """Row numbers that stand for features on the device. Slicing and shuffling move no images."""

    columns: list[Tensor]

    def __array_finalize__(self, source: Any) -> None:
        self.columns = getattr(source, "columns", [])


def columns_on(features: Array, device: torch.device, wanted: slice = _ALL) -> list[Tensor]:
    """Those that are wanted of: the feature vector, each image, and a recurrent policy's memory."""
    if isinstance(features, DeviceRows):
        rows = torch.from_numpy(features).to(device)
        return [column.index_select(0, rows) for column in features.columns[wanted]]
    return [torch.from_numpy(column).to(device) for column in columns(features)[wanted]]


def build_trunk(encoder: Encoder, make: MakeNetwork | None) -> "TorchTrunk":
    """It is built on the CPU, and does not advance the caller's generator."""
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        trunk = ImageTrunk(encoder) if make is None else UserTrunk(encoder, make)
    trunk.to(torch.float32).find_parameters()
    return trunk


class TorchTrunk(nn.Module):
    """Implements `policy.model.Trunk`. A subclass's `forward` takes what `tensors` returns."""

    size: int
    cpu_failure: str | None = None
    """Why it runs only on a GPU, as a network does whose `forward` names one."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self._encoder, self._device = encoder, torch.device("cpu")
        self._scalings: dict[int, tuple[Array, Tensor]] = {}

    def find_parameters(self) -> None:
        self.trained: list[Tensor] = [part for part in self.parameters() if part.requires_grad]
        self.parameter_count = sum(part.numel() for part in self.trained)
        total = sum(part.numel() for part in self.parameters())
        self.frozen_count = total - self.parameter_count
        # Each parameter's axes, from the outermost in memory. It keeps that layout in the vector.
        self._orders = [part.dim_order() for part in self.trained]

    def share(self, vector: Array) -> None:
        for piece, part in zip(self._split(vector), self.trained, strict=True):
            piece[...] = part.detach().cpu().numpy()
        self.attach(torch.from_numpy(vector))

    def attach(self, vector: Tensor) -> None:
        """Move to the vector's device, and make the trained parameters views of it."""
        self.to(vector.device)
        self._device, self._scalings = vector.device, {}
        self.trained = [part for part in self.parameters() if part.requires_grad]
        pieces = torch.split(vector, [part.numel() for part in self.trained])
        for part, order, piece in zip(self.trained, self._orders, pieces, strict=True):
            part.data = piece.view(part.permute(order).shape).movedim(tuple(sorted(order)), order)

    def flatten(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Tensors that are shaped like `trained`, as pieces of such a vector."""
        pairs = zip(tensors, self._orders, strict=True)
        return [tensor.permute(order).reshape(-1) for tensor, order in pairs]

    def unflatten(self, vector: Array) -> dict[str, Array]:
        arrays = dict(zip(map(id, self.trained), self._split(vector), strict=True))
        entries = self.state_dict(prefix=_PREFIX, keep_vars=True).items()
        return {name: arrays[id(entry)] for name, entry in entries if id(entry) in arrays}

    def untrained(self, *, frozen: bool) -> dict[str, Array]:
        trained = set(map(id, self.trained))
        return {
            name: entry.detach().cpu().numpy().copy()
            for name, entry in self.state_dict(prefix=_PREFIX, keep_vars=True).items()
            if id(entry) not in trained and isinstance(entry, nn.Parameter) == frozen
        }

    def arrays(self) -> dict[str, Array]:
        return {
            name: entry.cpu().numpy() for name, entry in self.state_dict(prefix=_PREFIX).items()
        }

    def load(self, arrays: Mapping[str, Array]) -> None:
        names = self.state_dict()
        self.load_state_dict({k: torch.tensor(arrays[_PREFIX + k], device="cpu") for k in names})

    @torch.inference_mode()
    def run(self, features: Array) -> Array:
        return self.read(features).cpu().numpy()

    def read(self, features: Array) -> Tensor:
        """Run the trunk. The batch is padded to one of eight sizes for each power of two, because
        torch caches a convolution's kernels for every batch size. REINFORCE has a new size at each
        update, and would fill gigabytes."""
        rows = len(features)
        if missing := -rows % 2 ** max(0, rows.bit_length() - 4):
            features = features.take(range(rows + missing), axis=0, mode="clip")
        outputs: Tensor = self(*self.tensors(features))
        return outputs[:rows]

    def tensors(self, features: Array) -> list[Tensor]:
        """The feature vector, and then each image, standardized."""
        vector, *images = columns_on(features, self._device, slice(1 + len(self._encoder.images)))
        for index, part in enumerate(self._encoder.images.values()):
            if index not in self._scalings or self._scalings[index][0] is not part.scaling:
                on_device = torch.from_numpy(part.scaling).to(self._device)
                self._scalings[index] = part.scaling, on_device
            centre, scale = self._scalings[index][1]
            images[index] = (images[index] - centre).mul_(scale)
        return [vector, *images]

    def _split(self, vector: Array) -> Iterator[Array]:
        start = 0
        for part, order in zip(self.trained, self._orders, strict=True):
            piece, start = vector[start : start + part.numel()], start + part.numel()
            yield piece.reshape([part.shape[axis] for axis in order]).transpose(np.argsort(order))


class UserTrunk(TorchTrunk):
    """The user's module. It gets float32 tensors in the shape and the nesting of the space."""

    def __init__(self, encoder: Encoder, make: MakeNetwork) -> None:
        super().__init__(encoder)
        if isinstance(make, nn.Module):
            raise InputError(
                "network is a module, but should be its class, or a function that takes the "
                "observation space and builds one."
            )
        try:
            module = make(encoder.space)
            if not isinstance(module, nn.Module):
                raise TypeError(f"it built a {type(module).__name__}, not a torch.nn.Module")
            # Always in evaluation mode. With dropout or batch statistics, an update would not see
            # the policy that acted, and a row's answer would depend on the others.
            self.module = module.to("cpu", torch.float32).eval()
            self._recurrent = any(isinstance(part, nn.RNNBase) for part in module.modules())
            features = self._try_out()
        except Exception as error:
            raise InputError(
                f"The network failed on the observation space {encoder.space!s:.200}: "
                f"{describe(error)}"
            ) from error
        shape = tuple(features.shape) if isinstance(features, Tensor) else ()
        if len(shape) != 2 or shape[0] != 3 or shape[1] == 0:
            raise InputError(
                "The network should return one tensor of [batch, features]. For a batch of 3, it "
                f"returned {f'shape {shape}' if shape else f'a {type(features).__name__}'}."
            )
        self.size = shape[1]

    @torch.no_grad()
    def _try_out(self) -> Any:
        """Run a blank batch on the CPU, and if that fails, on a GPU."""
        blank = self.tensors(np.zeros(3, self._encoder.dtype))
        try:
            return self(*blank)
        except Exception as error:
            if not torch.cuda.is_available():
                raise
            self.cpu_failure = describe(error)
        return self(*blank)

    def forward(self, vector: Tensor, *images: Tensor) -> Any:
        if self.cpu_failure is None or self._device.type != "cpu":
            return self._call(self.module, vector, images)
        # Outside training the weights stay in NumPy's vector, so each pass sends the GPU a copy.
        weights = {}
        for name, weight in chain(self.module.named_parameters(), self.module.named_buffers()):
            weights[name] = weight.to("cuda")

        def module(observations: Any) -> Any:
            return torch.func.functional_call(self.module, weights, (observations,))

        return self._call(module, vector.to("cuda"), [image.to("cuda") for image in images])

    def _call(self, module: Callable[[Any], Any], vector: Tensor, images: Iterable[Tensor]) -> Any:
        parts, pictures = self._encoder.parts, iter(images)
        pieces = vector.split([part.size for part in parts], dim=1)  # type: ignore[no-untyped-call]
        # Copies, so that the module can change its input in place without harm to the rollout.
        leaves = (
            piece.reshape(-1, *part.shape).clone() if part.size else next(pictures).contiguous()
            for part, piece in zip(parts, pieces, strict=True)
        )
        with without_cudnn() if self._recurrent else nullcontext():
            return module(nest(self._encoder.space, leaves))


class ImageTrunk(TorchTrunk):
    """The vector, joined with what convolutions find in each image."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.images = nn.ModuleList(Convolutions(part.shape) for part in encoder.images.values())
        self.size = encoder.size + FEATURES * len(self.images)

    def forward(self, vector: Tensor, *images: Tensor) -> Tensor:
        found = (read(image) for read, image in zip(self.images, images, strict=True))
        return torch.cat([vector, *found], dim=1)


class Convolutions(nn.Module):
    """`[batch, *shape]` to `[batch, FEATURES]`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._last = channels_last(shape)
        inputs = math.prod(shape) // math.prod(sides_of(shape))
        layers: list[nn.Module] = []
        convolutions = list(convolutions_for(shape))
        for channels, kernel, stride, _ in convolutions:
            layers += [_orthogonal(nn.Conv2d(inputs, channels, kernel, stride)), nn.ReLU(True)]
            inputs = channels
        dense = _orthogonal(nn.Linear(inputs * math.prod(convolutions[-1].sides), FEATURES))
        self.layers = nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU(True))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        planes = (images.movedim(-1, -3) if self._last else images).unsqueeze(1).flatten(1, -3)
        features: Tensor = self.layers(planes)
        return features


def _orthogonal(layer: Layer) -> Layer:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, math.sqrt(2))
    nn.init.zeros_(layer.bias)
    return layer
