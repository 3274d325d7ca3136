"""Upslope's own wrappers, for `--wrapper` and `wrappers`."""

from typing import Any

import gymnasium
from gymnasium.spaces import Dict, Space

from upslope.envs.old_gym import modern_space
from upslope.policy.observation_layout import children_of, is_supported, leaves_of, with_children

__all__ = ["DropUnsupported"]


class DropUnsupported(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Drops each part of a Dict or Tuple observation that a policy cannot read, such as text."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        whole = modern_space(env.observation_space)
        self.observation_space, self._kept = _supported(whole)

    def observation(self, observation: Any) -> Any:
        return _picked(observation, self._kept)


def _supported(space: Space[Any]) -> tuple[Space[Any], Any]:
    """What is left of the space, and for a Dict or a Tuple, its kind and the keys that are kept."""
    children = {
        key: _supported(child)
        for key, child in children_of(space).items()
        if any(is_supported(leaf) for _, leaf in leaves_of(child, "observation"))
    }
    if not children:
        return space, None
    spaces, kept = ({key: pair[index] for key, pair in children.items()} for index in (0, 1))
    return with_children(space, spaces), (isinstance(space, Dict), kept)


def _picked(observation: Any, kept: Any) -> Any:
    if kept is None:
        return observation
    is_dict, keys = kept
    parts = {key: _picked(observation[key], inner) for key, inner in keys.items()}
    return parts if is_dict else tuple(parts.values())
