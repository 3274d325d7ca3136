"""The three parts between an observation and an action."""

from dataclasses import dataclass, field
from typing import Any

from upslope.policy.distributions import Distribution
from upslope.policy.network import Architecture, Network
from upslope.policy.observations import Encoder


@dataclass(frozen=True, kw_only=True)
class Agent:
    """What training changes, a policy file stores, and `Policy` offers to users.

    `env` and `env_options` say where it was trained, if that env had a name.
    """

    encoder: Encoder
    network: Network
    distribution: Distribution
    env: str | None = None
    env_options: dict[str, Any] = field(default_factory=dict)


def architecture_for(
    encoder: Encoder, distribution: Distribution, hidden: tuple[int, ...], critic: bool
) -> Architecture:
    return Architecture(
        features=encoder.size,
        hidden=hidden,
        outputs=distribution.size,
        spread=distribution.spread_size,
        critic=critic,
    )
