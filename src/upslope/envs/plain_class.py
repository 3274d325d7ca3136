"""`upslope.adapt`: a plain class as a Gymnasium env."""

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
    space = modern_space(actions)
    if not isinstance(space, Space):
        if isinstance(space, list | tuple | range):
            raise InputError(f"actions should be their number, {len(space)}, or a Gymnasium space.")
        space = Discrete(AdaptConfig(actions=space).actions)
    limit = AdaptConfig.model_validate({"max_steps": max_steps}).max_steps

    def factory(**options: Any) -> gymnasium.Env[Any, Any]:
        env = Adapted(make(**options), deepcopy(space), encode)
        return env if limit is None else TimeLimit(env, limit)

    name = getattr(make, "__name__", type(make).__name__)
    factory.__name__ = name if name.isidentifier() else "adapted"
    return factory


class Adapted(gymnasium.Env[Any, Any]):
    """Without `encode`, an `observation_space` of the object's own is kept. Otherwise the space
    follows from the first observation."""

    def __init__(self, plain: Any, actions: Space[Any], encode: Encode | None) -> None:
        self.plain, self.action_space = plain, actions
        self.metadata = getattr(plain, "metadata", self.metadata)
        self._encode = encode or (lambda state: state)
        self._step_takes_state = _takes_state(plain.step, others=1)
        self.state: Any = None
        self._start(None)
        declared = modern_space(None if encode else getattr(plain, "observation_space", None))
        self._inferred = not isinstance(declared, Space)
        self.observation_space = _space_of(self._encode(self.state)) if self._inferred else declared
        if callable(masks := getattr(plain, "action_masks", None)):
            self.action_masks = self._masks_of_state if _takes_state(masks, others=0) else masks

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        info = self._start(seed)
        return self._observation(), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        arguments = (self.state, action) if self._step_takes_state else (action,)
        self.state, reward, terminated, truncated, info = five_values(self.plain.step(*arguments))
        ends = read_flag(terminated, "terminated"), read_flag(truncated, "truncated")
        return self._observation(), reward, *ends, info

    def render(self) -> Any:
        draw = getattr(self.plain, "render", None)
        if draw and "mode" not in inspect.signature(draw).parameters and _takes_state(draw, 0):
            return draw(self.state)
        return rendered(self.plain)

    def close(self) -> None:
        if callable(close := getattr(self.plain, "close", None)):
            close()

    def _start(self, seed: int | None) -> dict[str, Any]:
        self.state, info = split_reset(seeded_reset(self.plain, seed))
        return info

    def _masks_of_state(self) -> Any:
        return self.plain.action_masks(self.state)

    def _observation(self) -> Any:
        observation = self._encode(self.state)
        return _arrays(observation, self.observation_space) if self._inferred else observation


def _takes_state(method: Callable[..., Any], others: int) -> bool:
    """Whether it needs more than `others` arguments, or has room for one more named `state`."""
    signature = inspect.signature(method)
    try:
        signature.bind(*range(others))
    except TypeError:
        return True
    return len(signature.parameters) > others and next(iter(signature.parameters)) == "state"


def _space_of(observation: Any) -> Space[Any]:
    if isinstance(observation, Mapping):
        return Dict({key: _space_of(value) for key, value in observation.items()})
    try:
        array = np.atleast_1d(np.asarray(observation))
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"The observation {observation!r:.80} is not an array of numbers. Give adapt an "
            "encode function that makes one from a state."
        )
    if array.dtype == np.uint8:
        return Box(0, 255, array.shape, np.uint8)
    return Box(-np.inf, np.inf, array.shape, np.float32 if array.itemsize <= 4 else np.float64)


def _arrays(observation: Any, space: Space[Any]) -> Any:
    if isinstance(space, Dict):
        return {key: _arrays(observation[key], child) for key, child in space.items()}
    return np.atleast_1d(np.asarray(observation)).astype(space.dtype)
