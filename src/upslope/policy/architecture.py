"""The shapes of a policy's layers, and where each lies in the one vector of all parameters.

The actor and the critic are two MLPs that read the same features. A recurrent policy has an LSTM in
front of them. In front of that may stand a *trunk*: convolutions for images, or a user's network.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from upslope.policy.memory import lstm_shapes
from upslope.policy.observation_layout import sides_of

_CONVOLUTIONS = [(16, 20), (32, 9), (32, 4)]
"""For each convolution, its channels, and about the side that it reduces an image to."""


class Views(NamedTuple):
    """Views of the parts of a parameter vector, in the order in which they lie in it.

    They are NumPy arrays if the vector is an array, and torch tensors if it is a tensor.
    """

    actor: list[Any]
    """Each layer is `[inputs + 1, outputs]`, with the bias as its last row."""
    critic: list[Any]
    raw_log_std: Any
    lstm: list[Any]
    trunk: Any
    """All that is left of the vector, still flat."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The sizes of everything but the trunk."""

    features: int
    """The number of inputs, which come from the trunk, or from the encoder if there is no trunk."""
    hidden: tuple[int, ...]
    """The widths of the hidden layers, which are the same in the actor and in the critic."""
    outputs: int
    """The number of the actor's outputs."""
    log_stds: int
    """The number of learned standard deviations: one for each axis of a Gaussian action."""
    critic: bool
    """Whether there is a critic."""
    lstm: int = 0
    """The LSTM's width, or 0 for none. The MLPs read its output beside the features."""
    has_mlps: bool = True
    """False if the trunk itself gives the actor's outputs, and after them the value."""

    @property
    def memory_size(self) -> int:
        """The numbers in the LSTM's hidden state and cell state together."""
        return 2 * self.lstm

    @property
    def actor_widths(self) -> tuple[int, ...]:
        """The number of the actor's inputs, and then of each layer's outputs. Empty with no MLP."""
        if not self.has_mlps:
            return ()
        return (self.features + self.lstm, *self.hidden, self.outputs)

    @property
    def critic_widths(self) -> tuple[int, ...]:
        """The number of the critic's inputs, then of each layer's outputs. Empty with no MLP."""
        if not self.critic or not self.has_mlps:
            return ()
        return (self.features + self.lstm, *self.hidden, 1)

    @property
    def size(self) -> int:
        """The number of parameters."""
        shapes = _mlp_shapes(self.actor_widths) + _mlp_shapes(self.critic_widths)
        shapes += lstm_shapes(self.features, self.lstm)
        return self.log_stds + sum(math.prod(shape) for shape in shapes)

    def split(self, vector: Any) -> Views:
        """Return views of each part of a parameter vector, which may be an array or a tensor."""
        actor, remainder = _cut(vector, _mlp_shapes(self.actor_widths))
        critic, remainder = _cut(remainder, _mlp_shapes(self.critic_widths))
        [raw_log_std], remainder = _cut(remainder, [(self.log_stds,)])
        lstm, remainder = _cut(remainder, lstm_shapes(self.features, self.lstm))
        return Views(actor, critic, raw_log_std, lstm, trunk=remainder)


def _mlp_shapes(widths: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return the shape of each layer between these widths, with one more row for its bias."""
    return [(inputs + 1, outputs) for inputs, outputs in pairwise(widths)]


def _cut(vector: Any, shapes: list[tuple[int, ...]]) -> tuple[list[Any], Any]:
    """Cut views of these shapes from the front of a vector. Return them, and what is left."""
    views = []
    for shape in shapes:
        size = math.prod(shape)
        views.append(vector[:size].reshape(shape))
        vector = vector[size:]
    return views, vector


class Convolution(NamedTuple):
    """One convolutional layer. Each pair is a height and a width."""

    channels: int
    kernel: tuple[int, int]
    stride: tuple[int, int]
    sides: tuple[int, int]
    """The size of its output."""


def convolutions_for(shape: tuple[int, ...]) -> list[Convolution]:
    """Return the convolutions that read an image of this shape.

    The strides follow from the image's size, so every size ends in about 4 × 4 cells.
    """
    height, width = sides_of(shape)
    convolutions = []
    for channels, target_side in _CONVOLUTIONS:
        kernel_height, stride_down = _kernel_and_stride(height, target_side)
        kernel_width, stride_across = _kernel_and_stride(width, target_side)
        height = (height - kernel_height) // stride_down + 1
        width = (width - kernel_width) // stride_across + 1
        convolution = Convolution(
            channels=channels,
            kernel=(kernel_height, kernel_width),
            stride=(stride_down, stride_across),
            sides=(height, width),
        )
        convolutions.append(convolution)
    return convolutions


def _kernel_and_stride(side: int, target_side: int) -> tuple[int, int]:
    """Return a kernel size and a stride that reduce one side of an image to about `target_side`.

    The kernel is longer than the stride, so neighbouring windows overlap. Its length is chosen so
    that the last window ends exactly at the image's edge, and no pixel is left out.
    """
    stride = max(1, side // target_side)
    leftover = side % stride
    if leftover == 0:
        return 2 * stride, stride
    return stride + leftover, stride
