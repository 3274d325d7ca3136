"""The network that reads images by default."""

import math

import torch
from torch import Tensor, nn

from upslope.policy.network import orthogonal
from upslope.policy.observations import channels_last, sides_of

FEATURES = 256
_LAYERS = [(16, 20), (32, 9), (32, 4)]
"""Each convolution's channels, and about the side that it reduces the image to."""


class Convolutions(nn.Module):
    """`[batch, *shape]` to `[batch, FEATURES]`. The strides follow from the image's size, so every
    size ends in about 4 × 4 cells, and each kernel is chosen to leave no edge pixel out."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._last, self._sides = channels_last(shape), sides_of(shape)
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
