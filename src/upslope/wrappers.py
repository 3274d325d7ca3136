"""Upslope's own wrappers, for `--wrapper` and `wrappers`."""

from typing import Any

import gymnasium
from gymnasium.spaces import Space

from upslope.envs.old_gym import modern_space
from upslope.policy.observation_layout import (
    Path,
    at,
    children_of,
    is_supported,
    leaves_of,
    nest,
    with_children,
)

__all__ = ["DropUnsupported"]


class DropUnsupported(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Drops each part of a Dict or Tuple observation that a policy cannot read, such as text."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        whole = modern_space(env.observation_space)
        self._paths = _supported_paths(whole)
        self.observation_space = _pruned(whole)

    def observation(self, observation: Any) -> Any:
        return nest(self.observation_space, (at(observation, path) for path in self._paths))


def _supported_paths(space: Space[Any]) -> list[Path]:
    return [path for path, leaf in leaves_of(space, "observation") if is_supported(leaf)]


def _pruned(space: Space[Any]) -> Space[Any]:
    children = children_of(space).items()
    kept = {key: _pruned(child) for key, child in children if _supported_paths(child)}
    return with_children(space, kept) if kept else space
