"""The three parts between an observation and an action."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from upslope.arrays import Array
from upslope.policy.distributions import Distribution
from upslope.policy.distributions.categorical import masked
from upslope.policy.encoder import Encoder
from upslope.policy.held import Features, columns_on
from upslope.policy.network import Architecture, Network, Trunk
from upslope.policy.normalization import Moments
from upslope.policy.trunks import MakeNetwork


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where an agent was trained, and what was done to that env's observations."""

    env: str | None = None
    """None if the env had no name."""
    env_options: dict[str, Any] = field(default_factory=dict)
    frames: int = 1
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """For Atari: the emulator's options that make an observation."""


class Weights(NamedTuple):
    """All that training changes in an agent, at one moment."""

    flat: Array
    moments: list[Moments | None]
    """For each part of the encoder."""


@dataclass(frozen=True, kw_only=True)
class Agent:
    """What training changes, a policy file stores, and `Policy` offers to users."""

    encoder: Encoder
    network: Network
    distribution: Distribution
    origin: Origin = field(default_factory=Origin)
    make_network: MakeNetwork | None = None
    """What built the trunk, if that is the user's own."""

    def weights(self) -> Weights:
        flat = self.network.flat.cpu().numpy().copy()
        return Weights(flat, [part.moments for part in self.encoder.parts])

    def inputs(self, features: Features) -> Tensor:
        """What the actor and the critic read, `[batch, architecture.features]`."""
        trunk, device = self.network.trunk, self.network.flat.device
        if trunk is None:
            return columns_on(features, device)[0]
        inputs: Tensor = trunk(*self.encoder.tensors(_padded(features), device))
        return inputs[: len(features)]

    def outputs(self, inputs: Tensor, masks: Array) -> Tensor:
        """The distribution's parameters, with no chance left for a masked action."""
        return masked(self.network.actor(inputs), masks)

    @torch.inference_mode()
    def decide(self, observations: Array, masks: Array, rng: np.random.Generator | None) -> Array:
        """Env actions for a batch from `Layout.pack`: the likeliest ones, if there is no `rng`."""
        outputs = self.outputs(self.inputs(self.encoder.encode(observations)), masks)
        if rng is None:
            samples = self.distribution.mode(outputs)
        else:
            samples = self.distribution.sample(outputs, self.network.spread, rng)
        return self.distribution.decode(samples.cpu().numpy())


def _padded(features: Features) -> Features:
    """With its last row repeated, up to one of eight sizes in each doubling.

    torch keeps a convolution's kernels for every batch size that it meets, scattered through the
    heap. A new size at each update, as in REINFORCE, would hold on to gigabytes.
    """
    rows = len(features)
    missing = -rows % 2 ** max(0, rows.bit_length() - 4)
    return features.take(range(rows + missing), axis=0, mode="clip") if missing else features


def architecture_for(
    encoder: Encoder,
    trunk: Trunk | None,
    distribution: Distribution,
    hidden: tuple[int, ...],
    critic: bool,
) -> Architecture:
    return Architecture(
        features=encoder.size if trunk is None else trunk.size,
        hidden=hidden,
        outputs=distribution.size,
        spread=distribution.spread_size,
        critic=critic,
    )
