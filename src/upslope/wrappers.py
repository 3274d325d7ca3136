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
    at,
    children_of,
    is_supported,
    leaves_of,
    nest,
    with_children,
)

__all__ = ["DropUnsupported", "EpisodeTotals"]


class DropUnsupported(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Drops each part of a Dict or Tuple observation that a policy cannot read, such as text."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        whole = modern_space(env.observation_space)
        self._paths = _supported_paths(whole)
        self.observation_space = _pruned(whole)

    def observation(self, observation: Any) -> Any:
        return nest(self.observation_space, (at(observation, path) for path in self._paths))


class EpisodeTotals(OldGymWrapper):
    """Adds to `info` the sum and the mean of each of its numbers over the episode so far, as
    `episode_sum/KEY` and `episode_mean/KEY`. A step without the key, or with NaN, is left out."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._sums: dict[str, float] = {}
        self._counts: dict[str, int] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._sums, self._counts = {}, {}
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        *result, info = super().step(action)
        sums, counts, info = self._sums, self._counts, read_info(info)
        for key, value in numbers_in(info).items():
            if not math.isnan(value):
                sums[key], counts[key] = sums.get(key, 0.0) + value, counts.get(key, 0) + 1
        # At every step, since a time limit around this wrapper may end the episode at any.
        means = {key: total / counts[key] for key, total in sums.items()}
        return *result, {**info, SUM: dict(sums), MEAN: means}


def _supported_paths(space: Space[Any]) -> list[Path]:
    return [path for path, leaf in leaves_of(space, "observation") if is_supported(leaf)]


def _pruned(space: Space[Any]) -> Space[Any]:
    children = children_of(space).items()
    kept = {key: _pruned(child) for key, child in children if _supported_paths(child)}
    return with_children(space, kept) if kept else space
