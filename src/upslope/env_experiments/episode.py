"""The record of one episode that an experiment has played."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterable, NamedTuple

import numpy as np

from ..portable.spaces import Array
from .variables import Value, Variable


@dataclass(eq=False)
class PlayedEpisode:
    """An episode, as far as it was played. Its `len` is its number of steps.

    A *time* in it is 0 after `reset`, 1 after the first step, and so on.
    """

    seed: int
    observations: list[Array] = field(default_factory=list)
    """Flat, by time. The first is from `reset`, so there is one more than there are steps."""
    first_mask: Array | None = None
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    values: list[dict[Variable, Value | None]] = field(default_factory=list)
    """By time, the values of the env's variables that were recorded. Empty if none were."""
    terminated: bool = False
    truncated: bool = False
    success: bool | None = None
    """None unless the env's info says."""
    error: str | None = None
    """The traceback, if the env raised."""

    def __len__(self) -> int:
        return len(self.rewards)

    def __bool__(self) -> bool:
        """An episode is true even with no steps, which `__len__` alone would make false."""
        return True

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated

    @property
    def total(self) -> float:
        """The sum of its rewards."""
        return sum(self.rewards)

    @property
    def num_live_values(self) -> int:
        """How many entries of `values` are from before the episode had ended."""
        if self.ended:
            return max(len(self.values) - 1, 0)
        return len(self.values)

    def value(self, variable: Variable, time: int) -> Value | None:
        """Return what a variable held at a time, or None if it was not recorded or had no value."""
        return variable.part_of(self.values[time].get(variable.whole))

    def key(self, variable: Variable, time: int) -> Any:
        """Return a variable's value at a time in a form that can be compared, or None."""
        value = self.value(variable, time)
        if value is None:
            return None
        return value.key

    def pays_like(self, other: PlayedEpisode) -> bool:
        """Return whether the rewards and the endings agree, as far as both episodes were played."""
        steps = min(len(self), len(other))
        if self.rewards[:steps] != other.rewards[:steps]:
            return False
        return self._ending_after(steps) == other._ending_after(steps)

    def matches(self, other: PlayedEpisode) -> bool:
        """Return whether the observations agree too, as far as both episodes were played."""
        return self.pays_like(other) and self.looks_like(other)

    def looks_like(self, other: PlayedEpisode, from_time: int = 0) -> bool:
        """Return whether the observations agree, as far as both episodes were played."""
        pairs = zip(self.observations[from_time:], other.observations[from_time:])
        for observation, other_observation in pairs:
            if not same(observation, other_observation):
                return False
        return True

    def _ending_after(self, steps: int) -> tuple[bool, bool]:
        """Return `terminated` and `truncated` as they were after this many steps."""
        if steps < len(self):
            return False, False
        return self.terminated, self.truncated


class Moment(NamedTuple):
    """A time in an episode, at which both its observation and the env's attributes are known."""

    episode: PlayedEpisode
    time: int


def with_steps(episodes: Iterable[PlayedEpisode]) -> list[PlayedEpisode]:
    """List the episodes in which at least one step was taken."""
    return [episode for episode in episodes if episode.rewards]


def without_errors(episodes: Iterable[PlayedEpisode]) -> list[PlayedEpisode]:
    """List the episodes in which the env did not raise."""
    return [episode for episode in episodes if not episode.error]


def total_steps(episodes: Iterable[PlayedEpisode]) -> int:
    return sum(len(episode) for episode in episodes)


def mean_length(episodes: list[PlayedEpisode]) -> float:
    return total_steps(episodes) / len(episodes)


def same(one: Array, other: Array) -> bool:
    """Return whether two arrays are equal bit for bit, so that a NaN equals a NaN."""
    return bool(np.asarray(one).tobytes() == np.asarray(other).tobytes())
