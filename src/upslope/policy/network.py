"""The actor and the critic: tanh MLPs, on an optional shared trunk, in one flat vector."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

INITIAL_SPREAD = -0.7
"""A Gaussian's first deviation is then 0.5. At 1, a third of the samples are clipped to the bounds,
and a mean far beyond a bound, where no gradient brings it back, can score best."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Of all but the trunk."""

    features: int
    hidden: tuple[int, ...]
    outputs: int
    spread: int
    critic: bool

    @property
    def actor_widths(self) -> tuple[int, ...]:
        return (self.features, *self.hidden, self.outputs)

    @property
    def critic_widths(self) -> tuple[int, ...]:
        return (self.features, *self.hidden, 1) if self.critic else ()

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.spread + mlp_size(self.actor_widths) + mlp_size(self.critic_widths)


def mlp_size(widths: tuple[int, ...]) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))


class Trunk(nn.Module):
    """From `Encoder.tensors` to `[batch, size]`."""

    size: int


class Network(nn.Module):
    """Every trained parameter is a view of `flat`. Adam, gradient clipping and the fused kernels
    all work on that one vector, which holds the actor, the critic, the spread and then the trunk.
    """

    def __init__(
        self, architecture: Architecture, trunk: Trunk | None = None, device: str = "cpu"
    ) -> None:
        super().__init__()
        self.architecture, self.trunk = architecture, trunk
        self.spread = nn.Parameter(torch.full((architecture.spread,), INITIAL_SPREAD))
        # Small last weights make the first policy nearly the same in every state.
        self.actor = _mlp(architecture.actor_widths, last_gain=0.01)
        self.critic = _mlp(architecture.critic_widths, last_gain=1) if architecture.critic else None
        self.to(device, torch.float32)

        mlps = [*self.actor.parameters(), *(self.critic.parameters() if self.critic else ())]
        shared = [part for part in (trunk.parameters() if trunk else ()) if part.requires_grad]
        self.parts = [*mlps, self.spread, *shared]
        # Each part's axes, from the outermost in memory. An MLP's matrix is `[inputs, outputs]`,
        # torch's transpose, which is the faster for the fused forward pass. A trunk keeps its own.
        self._orders = [
            *(tuple(reversed(range(part.ndim))) for part in (*mlps, self.spread)),
            *(part.dim_order() for part in shared),
        ]
        self.flat = self.flattened(self.parts).detach()
        views = torch.split(self.flat, [part.numel() for part in self.parts])
        for part, order, view in zip(self.parts, self._orders, views, strict=True):
            part.data = view.view(part.permute(order).shape).movedim(tuple(sorted(order)), order)

    def flattened(self, tensors: Iterable[Tensor]) -> Tensor:
        """Tensors shaped like `parts`, laid out like `flat`."""
        pairs = zip(tensors, self._orders, strict=True)
        return torch.cat([tensor.permute(order).reshape(-1) for tensor, order in pairs])


def _mlp(widths: tuple[int, ...], last_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [orthogonal(nn.Linear(inputs, outputs)), nn.Tanh()]
    return nn.Sequential(*layers, orthogonal(nn.Linear(widths[-2], widths[-1]), last_gain))


def orthogonal(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
