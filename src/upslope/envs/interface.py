"""The interface through which the trainer steps a batch of envs, whatever their kind."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from gymnasium.spaces import Space

from upslope.arrays import Array


class Step(NamedTuple):
    """One step of every env, with `[env]` first. The next step may overwrite the first two."""

    observations: Array
    """What to act on next, as `Layout.pack` gives it."""
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array
    """False where the env ignored its action, and spent the step on a reset."""
    final_observations: Sequence[Array]
    """The last observation of each truncated episode, in the order of the envs."""
    infos: Sequence[Mapping[str, Any]]
    """Each env's `info` from this step, and not from a reset after it. Worker processes pass on
    only the numbers and truth values."""


class EnvState(NamedTuple):
    data: Any
    """JSON and arrays."""
    replayable: bool
    """Whether the episodes in progress can go on from it. If not, it has only some attributes."""


class Envs(Protocol):
    label: str
    count: int
    observation_space: Space[Any]
    action_space: Space[Any]
    has_time_limit: bool

    @property
    def masks(self) -> Array:
        """`[env, choice]`: the legal actions now. Later steps replace it, and never change it."""

    def reset(self, seed: int) -> Array:
        """Start every env afresh, and return the observations."""

    def step(self, actions: Array) -> Step: ...

    def follow(self) -> None:
        """Call this after the first reset, and before any step, if the envs are to be saved."""

    def save(self, at_start: bool = False) -> EnvState:
        """The envs' state now. With `at_start`, their state when `follow` was called."""

    def restore(self, data: Any) -> list[str]:
        """Load saved state into new envs, after `follow`. Returns the names of the state that was
        not restored. `masks` is stale until the next step. It can also go wrong without raising, so
        check the observations afterwards."""
