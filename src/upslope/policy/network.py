"""The actor and the critic: tanh MLPs, on an optional shared trunk, in one flat vector."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from upslope.arrays import Array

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


def on_cpu() -> torch.device:
    """A context for building modules, whatever a program has given `torch.set_default_device`.
    Elsewhere, each new tensor names its device, so that an env's own code keeps that default."""
    return torch.device("cpu")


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
        with on_cpu():
            self.spread = nn.Parameter(torch.full((architecture.spread,), INITIAL_SPREAD))
            # Small last weights make the first policy nearly the same in every state.
            self.actor = _mlp(architecture.actor_widths, last_gain=0.01)
            self.critic = _mlp(architecture.critic_widths, 1) if architecture.critic else None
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

    def unflattened(self, flat: Array) -> dict[str, Array]:
        """A copy of `flat`, as the trained entries of `state_dict`. The device is not touched."""
        pieces = np.split(flat, np.cumsum([part.numel() for part in self.parts])[:-1])
        arrays = {
            id(part): piece.reshape([part.shape[axis] for axis in order]).transpose(
                np.argsort(order)
            )
            for part, order, piece in zip(self.parts, self._orders, pieces, strict=True)
        }
        entries = self.state_dict(keep_vars=True).items()
        return {name: arrays[id(entry)] for name, entry in entries if id(entry) in arrays}

    def untrained(self, *, frozen: bool) -> dict[str, Array]:
        """Copies of the rest of `state_dict`: either the frozen parameters, or the buffers."""
        trained = set(map(id, self.parts))
        return {
            name: entry.detach().cpu().numpy().copy()
            for name, entry in self.state_dict(keep_vars=True).items()
            if id(entry) not in trained and isinstance(entry, nn.Parameter) == frozen
        }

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
