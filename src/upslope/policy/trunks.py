"""Trunks: a network that the actor and the critic share, between the features and their MLPs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Space
from torch import Tensor, nn

from upslope.errors import InputError, describe
from upslope.policy.convolutions import FEATURES, Convolutions
from upslope.policy.encoder import Encoder
from upslope.policy.network import Trunk, on_cpu
from upslope.policy.observations import nest

MakeNetwork = Callable[[Space[Any]], nn.Module]


class ImageTrunk(Trunk):
    """The vector, joined with what convolutions find in each image."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.images = nn.ModuleList(Convolutions(part.shape) for part in encoder.images.values())
        self.size = encoder.size + FEATURES * len(self.images)

    def forward(self, vector: Tensor, *images: Tensor) -> Tensor:
        found = (read(image) for read, image in zip(self.images, images, strict=True))
        return torch.cat([vector, *found], dim=1)


class OwnTrunk(Trunk):
    """The user's module. It gets float32 tensors in the shape and the nesting of the space."""

    def __init__(self, encoder: Encoder, make: MakeNetwork) -> None:
        super().__init__()
        self._encoder = encoder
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
            with torch.no_grad():
                blank = encoder.tensors(np.zeros(3, encoder.dtype), torch.device("cpu"))
                features = self(*blank)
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

    def forward(self, vector: Tensor, *images: Tensor) -> Any:
        parts, pictures = self._encoder.parts, iter(images)
        pieces = vector.split([part.size for part in parts], dim=1)  # type: ignore[no-untyped-call]
        # Copies, so that the module can change its input in place without harm to the rollout.
        leaves = (
            piece.reshape(-1, *part.shape).clone() if part.size else next(pictures).contiguous()
            for part, piece in zip(parts, pieces, strict=True)
        )
        with _without_cudnn() if self._recurrent else nullcontext():
            return self.module(nest(self._encoder.space, leaves))


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN's recurrent layers have no backward pass in evaluation mode. `cudnn.flags` would also
    reset the user's other flags, and raises once they have set `fp32_precision`."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def trunk_for(encoder: Encoder, make: MakeNetwork | None) -> Trunk | None:
    with on_cpu():
        if make is not None:
            return OwnTrunk(encoder, make)
        return ImageTrunk(encoder) if encoder.images else None
