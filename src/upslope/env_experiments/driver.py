"""The one interface through which the experiments call an env, whichever interface it has."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Protocol

from ..portable.random_actions import RandomActions
from ..portable.spaces import Array


class StepOutcome(NamedTuple):
    """What one step of an env gave."""

    observation: Any
    mask: Array | None
    """True for each legal choice of the next action. None if all are legal."""
    reward: float
    terminated: bool
    truncated: bool
    info: Any


class Driver(Protocol):
    """Calls one env. `check` calls it as `train` would, and the doctor as the script did."""

    env: Any
    observation_space: Any
    actions: RandomActions
    renew: Callable[[], None] | None
    """Replaces `env` with a new instance. None if the driver cannot make one."""

    def reset(self, seed: int | None) -> tuple[Any, Array | None]:
        """Start an episode. Return the observation, and the mask of legal actions or None."""

    def step(self, action: Any) -> StepOutcome:
        """Take one action."""
