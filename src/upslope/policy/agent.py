"""An agent: the encoder, the network and the distribution between an observation and an action."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from upslope.arrays import Array
from upslope.policy.distributions import Distribution
from upslope.policy.masks import MASKED
from upslope.policy.network import Architecture, MakeNetwork, Network, Trunk
from upslope.policy.normalization import Moments
from upslope.policy.observation_encoder import Encoder


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where an agent was trained, and what was done to that env's observations."""

    env: str | None = None
    """None if the env had no name."""
    env_options: dict[str, Any] = field(default_factory=dict)
    frames: int = 1
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """For Atari: the emulator's options that make an observation."""


class Snapshot(NamedTuple):
    """A copy of all that training changes in an agent."""

    parameters: Array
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

    def snapshot(self) -> Snapshot:
        moments = [part.moments for part in self.encoder.parts]
        return Snapshot(self.network.parameters.copy(), moments)

    def outputs(self, observations: Array, masks: Array) -> Array:
        """The distribution's parameters for a batch from `Layout.pack`, with the masks applied."""
        outputs = self.network.actor_outputs(self.encoder.encode(observations))
        return np.where(masks, outputs, MASKED) if masks.size else outputs

    def act(self, observations: Array, masks: Array, rng: np.random.Generator | None) -> Array:
        """Actions for the env: sampled, or the likeliest ones if there is no `rng`."""
        outputs = self.outputs(observations, masks)
        if rng is None:
            actions = self.distribution.mode(outputs)
        else:
            actions = self.distribution.sample(outputs, self.network.raw_log_std, rng)
        return self.distribution.to_env(actions)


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
        log_stds=distribution.log_stds,
        critic=critic,
    )
