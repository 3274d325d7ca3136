"""Which observations are images, and the convolutional network that reads them by default."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from upslope.policy.network import orthogonal

MIN_SIDE = 8
"""A smaller grid is read as a vector."""

FEATURES = 256
_LAYERS = [(16, 20), (32, 9), (32, 4)]
"""Each convolution's channels, and about the side that it reduces the image to."""


def is_image(space: Space[Any]) -> bool:
    """By its values: 0 to 255 on two axes or more; uint8, or 0 to 1, on three or more."""
    if not isinstance(space, Box) or len(space.shape) < 2 or 0 in space.shape:
        return False
    bounds = (space.low.min(), space.low.max(), space.high.min(), space.high.max())
    deep = len(space.shape) >= 3 and (space.dtype == np.uint8 or bounds == (0, 0, 1, 1))
    return (deep or bounds == (0, 0, 255, 255)) and min(_sides(space.shape)) >= MIN_SIDE


def top_of(image: Any) -> float:
    """The brightest that a pixel of this Box may be."""
    return float(image.high.max()) or 1


def _channels_last(shape: tuple[int, ...]) -> bool:
    """Of the last three axes, the outer one beside a square is the channels; or else the shorter.
    Any axes before those, such as stacked frames, are channels too."""
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    return first == middle != last if middle in (first, last) else last < first


def _sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[-3:-1] if _channels_last(shape) else shape[-2:]


class Convolutions(nn.Module):
    """`[batch, *shape]` to `[batch, FEATURES]`. The strides follow from the image's size, so every
    size ends in about 4 × 4 cells, and each kernel is chosen to leave no edge pixel out."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._last, self._sides = _channels_last(shape), _sides(shape)
        sides, inputs = self._sides, math.prod(shape) // math.prod(self._sides)
        layers: list[nn.Module] = []
        for channels, target in _LAYERS:
            kernel, stride, sides = zip(*(_axis(side, target) for side in sides), strict=True)
            layers += [orthogonal(nn.Conv2d(inputs, channels, kernel, stride)), nn.ReLU(True)]
            inputs = channels
        dense = orthogonal(nn.Linear(inputs * math.prod(sides), FEATURES))
        self.layers = nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU(True))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        planes = (images.movedim(-1, -3) if self._last else images).unsqueeze(1).flatten(1, -3)
        features: Tensor = self.layers(planes)
        return features


def _axis(side: int, target: int) -> tuple[int, int, int]:
    """The kernel, the stride and the output's side."""
    stride = max(1, side // target)
    kernel = stride + (side % stride or stride)
    return kernel, stride, (side - kernel) // stride + 1
