"""Upslope's own wrappers, for `--wrapper` and `wrappers`."""

import math
from typing import Any

import gymnasium
from gymnasium.spaces import Space

from upslope.envs.info import MEAN, SUM, numbers_in
from upslope.envs.old_gym import OldGymWrapper, modern_space
from upslope.envs.validation import read_info
from upslope.policy.observation_layout import (
    Path,
    children_of,
    is_supported,
    leaves_of,
    nest,
    value_at,
    with_children,
)

__all__ = ["DropUnsupported", "EpisodeTotals"]


class DropUnsupported(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Drops each part of a Dict or Tuple observation that a policy cannot read, such as text."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        full_space = modern_space(env.observation_space)
        self._paths = _supported_paths(full_space)
        self.observation_space = _without_unsupported(full_space)

    def observation(self, observation: Any) -> Any:
        """Pick out the supported parts, and nest them as the reduced space does."""
        supported_parts = (value_at(observation, path) for path in self._paths)
        return nest(self.observation_space, supported_parts)


def _supported_paths(space: Space[Any]) -> list[Path]:
    """List the keys that lead to each innermost space that a policy can read."""
    paths = []
    for path, leaf in leaves_of(space, "observation"):
        if is_supported(leaf):
            paths.append(path)
    return paths


def _without_unsupported(space: Space[Any]) -> Space[Any]:
    """Return the space with only those of its parts that hold something a policy can read.

    A space that has no such part is returned as it is.
    """
    kept_children = {}
    for key, child in children_of(space).items():
        if _supported_paths(child):
            kept_children[key] = _without_unsupported(child)
    if not kept_children:
        return space
    return with_children(space, kept_children)


class EpisodeTotals(OldGymWrapper):
    """Adds to `info` the sum and the mean of each of its numbers over the episode so far.

    They appear as `episode_sum/KEY` and `episode_mean/KEY`. A step without the key, or with NaN, is
    left out.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._sums: dict[str, float] = {}
        self._counts: dict[str, int] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._sums = {}
        self._counts = {}
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        """Step the env, and add the totals so far to its `info`.

        Every step gets them, since a time limit around this wrapper may end the episode at any.
        """
        observation, reward, terminated, truncated, info = super().step(action)
        info = read_info(info)
        for key, value in numbers_in(info).items():
            if not math.isnan(value):
                self._sums[key] = self._sums.get(key, 0.0) + value
                self._counts[key] = self._counts.get(key, 0) + 1
        means = {key: total / self._counts[key] for key, total in self._sums.items()}
        info = {**info, SUM: dict(self._sums), MEAN: means}
        return observation, reward, terminated, truncated, info
