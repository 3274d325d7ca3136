"""The actor and the critic: separate tanh MLPs whose parameters share one flat vector."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

INITIAL_SPREAD = -0.7
"""A Gaussian's first deviation is then 0.5. At 1, a third of the samples are clipped to the bounds,
and a mean far beyond a bound, where no gradient brings it back, can score best."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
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


class Network(nn.Module):
    """Every parameter is a view of `flat`. Adam, gradient clipping and the fused kernels all work
    on that one vector, which holds the actor, the critic and then the spread.
    """

    def __init__(self, architecture: Architecture, device: str = "cpu") -> None:
        super().__init__()
        self.architecture = architecture
        self.spread = nn.Parameter(torch.full((architecture.spread,), INITIAL_SPREAD))
        # Small last weights make the first policy nearly the same in every state.
        self.actor = _mlp(architecture.actor_widths, last_gain=0.01)
        self.critic = _mlp(architecture.critic_widths, last_gain=1) if architecture.critic else None
        self.to(device, torch.float32)
        critic = () if self.critic is None else self.critic.parameters()
        self.parts = [*self.actor.parameters(), *critic, self.spread]
        self.flat = flattened(self.parts).detach()
        views = torch.split(self.flat, [part.numel() for part in self.parts])
        for part, view in zip(self.parts, views, strict=True):
            part.data = view.view(part.t().shape).t()


def flattened(parts: Iterable[Tensor]) -> Tensor:
    """Tensors shaped like `Network.parts`, laid out like `Network.flat`. A matrix is stored as
    `[inputs, outputs]`, torch's transpose, which is the faster for the forward pass."""
    return torch.cat([part.t().reshape(-1) for part in parts])


def _mlp(widths: tuple[int, ...], last_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [_orthogonal(inputs, outputs, math.sqrt(2)), nn.Tanh()]
    return nn.Sequential(*layers, _orthogonal(widths[-2], widths[-1], last_gain))


def _orthogonal(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
