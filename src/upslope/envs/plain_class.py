"""Implements `upslope.adapt`, which makes a Gymnasium env of a plain class."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Space
from gymnasium.wrappers import TimeLimit

from upslope.config.run import AdaptConfig
from upslope.envs.old_gym import five_values, modern_space, rendered, seeded_reset
from upslope.envs.validation import read_flag
from upslope.errors import InputError
from upslope.portable.env_conventions import split_reset

Encode = Callable[[Any], Any]
"""From the plain object's state to an observation."""


def adapt(
    make: Callable[..., Any],
    *,
    actions: int | Space[Any],
    encode: Encode | None = None,
    max_steps: int | float | None = None,
) -> Callable[..., gymnasium.Env[Any, Any]]:
    """Turn a plain class into a factory of Gymnasium envs, which `train` and `evaluate` take.

    Args:
        make: Builds an object whose `reset()` returns a state, and whose `step(action)` or
            `step(state, action)` returns `(state, reward, done)`, `(state, reward, done, info)` or
            `(state, reward, terminated, truncated, info)`. It gets the factory's keyword
            arguments. The methods `action_masks` and `render` are passed on, and may take `state`.
        actions: How many actions there are, or a Gymnasium space.
        encode: From a state to the observation: numbers, or a dict of them. By default, the state
            itself. A state that is a label, such as a node's number, needs a one-hot code.
        max_steps: A time limit.
    """
    if not callable(make):
        raise InputError(f"adapt takes a class or a function that makes the env, not {make!r:.80}.")
    if encode is not None and not callable(encode):
        raise InputError("encode should be a function from a state to an observation.")
    space = _read_action_space(actions)
    limit = AdaptConfig.model_validate({"max_steps": max_steps}).max_steps

    def factory(**options: Any) -> gymnasium.Env[Any, Any]:
        env = Adapted(make(**options), deepcopy(space), encode)
        if limit is None:
            return env
        return TimeLimit(env, limit)

    name = getattr(make, "__name__", type(make).__name__)
    factory.__name__ = name if name.isidentifier() else "adapted"  # A lambda's is "<lambda>".
    return factory


def _read_action_space(actions: Any) -> Space[Any]:
    """Return the space for `adapt`'s `actions`, which is their number or a space already."""
    actions = modern_space(actions)
    if isinstance(actions, Space):
        return actions
    if isinstance(actions, list | tuple | range):
        raise InputError(f"actions should be their number, {len(actions)}, or a Gymnasium space.")
    return Discrete(AdaptConfig(actions=actions).actions)


class Adapted(gymnasium.Env[Any, Any]):
    """A Gymnasium env around a plain object, which has a `reset` and a `step` as `adapt` describes.

    If the object has an `observation_space`, and there is no `encode`, that space is kept.
    Otherwise the space is inferred from the first observation.
    """

    def __init__(self, plain: Any, action_space: Space[Any], encode: Encode | None) -> None:
        self.plain = plain
        self.action_space = action_space
        self.metadata = getattr(plain, "metadata", self.metadata)
        self._encode = encode or (lambda state: state)
        self._step_takes_state = _takes_state(plain.step, other_arguments=1)
        self.state: Any = None
        self._reset_plain(seed=None)

        space: Any = None
        if not encode:
            space = modern_space(getattr(plain, "observation_space", None))
        self._space_is_inferred = not isinstance(space, Space)
        if self._space_is_inferred:
            space = _infer_space(self._encode(self.state))
        self.observation_space = space

        action_masks = getattr(plain, "action_masks", None)
        if callable(action_masks):
            if _takes_state(action_masks):
                action_masks = self._masks_of_state
            self.action_masks = action_masks

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        info = self._reset_plain(seed)
        return self._observe(), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Step the plain object, keep its new state, and return the observation of that state."""
        if self._step_takes_state:
            result = self.plain.step(self.state, action)
        else:
            result = self.plain.step(action)
        self.state, reward, terminated, truncated, info = five_values(result)
        terminated = read_flag(terminated, "terminated")
        truncated = read_flag(truncated, "truncated")
        return self._observe(), reward, terminated, truncated, info

    def render(self) -> Any:
        """Call the plain object's `render`, with the state or the mode if it takes one of them."""
        render = getattr(self.plain, "render", None)
        if render and "mode" not in inspect.signature(render).parameters and _takes_state(render):
            return render(self.state)
        return rendered(self.plain)

    def close(self) -> None:
        close = getattr(self.plain, "close", None)
        if callable(close):
            close()

    def _reset_plain(self, seed: int | None) -> dict[str, Any]:
        """Reset the plain object, keep its first state, and return its info."""
        self.state, info = split_reset(seeded_reset(self.plain, seed))
        return info

    def _masks_of_state(self) -> Any:
        return self.plain.action_masks(self.state)

    def _observe(self) -> Any:
        """Return the observation of the current state."""
        observation = self._encode(self.state)
        if self._space_is_inferred:
            return _as_arrays(observation, self.observation_space)
        return observation


def _takes_state(method: Callable[..., Any], other_arguments: int = 0) -> bool:
    """Return whether a method takes the state, before this many other arguments.

    For example, `step` has one other argument, the action. `step(s, action)` takes the state, since
    it cannot be called with an action alone. `step(state, action=0)` can be, but it has room for
    one more argument and its first is named `state`, so it takes the state too.
    """
    signature = inspect.signature(method)
    placeholders = [None] * other_arguments
    try:
        signature.bind(*placeholders)
    except TypeError:
        return True
    names = list(signature.parameters)
    return len(names) > other_arguments and names[0] == "state"


def _infer_space(observation: Any) -> Space[Any]:
    """Return a space for observations like this one: a Box with no bounds, or a Dict of them.

    Bytes stay bytes, since they are probably an image. Other numbers become floats.
    """
    if isinstance(observation, Mapping):
        return Dict({key: _infer_space(value) for key, value in observation.items()})
    try:
        array = np.atleast_1d(np.asarray(observation))
    except ValueError:  # It is a ragged list.
        array = None
    if array is None or array.dtype.kind not in "biuf":  # Bools, integers and floats
        raise InputError(
            f"The observation {observation!r:.80} is not an array of numbers. Give adapt an "
            "encode function that makes one from a state."
        )
    if array.dtype == np.uint8:
        return Box(0, 255, array.shape, np.uint8)
    if array.itemsize <= np.dtype(np.float32).itemsize:
        return Box(-np.inf, np.inf, array.shape, np.float32)
    return Box(-np.inf, np.inf, array.shape, np.float64)


def _as_arrays(observation: Any, space: Space[Any]) -> Any:
    """Convert an observation to the array, or the dict of arrays, that its inferred space holds."""
    if isinstance(space, Dict):
        return {key: _as_arrays(observation[key], child) for key, child in space.items()}
    return np.atleast_1d(np.asarray(observation)).astype(space.dtype)
