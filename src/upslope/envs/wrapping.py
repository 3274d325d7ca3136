"""The `wrappers` setting: finds a user's wrappers, and puts them around an env."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper

from upslope.config.run import Wrapper
from upslope.envs.imports import import_callable
from upslope.envs.old_gym import OldGymWrapper, modern_space, takes_seed
from upslope.envs.plain_class import Adapted
from upslope.envs.validation import require_env
from upslope.errors import InputError, TrainingWarning, refusing
from upslope.policy.masks import KEY, PLURAL_KEY
from upslope.policy.observation_layout import children_of
from upslope.portable.env_conventions import layers_of

Wrap = Callable[[Any], Any]

_NEW_STYLE = gymnasium.ObservationWrapper, gymnasium.RewardWrapper, gymnasium.ActionWrapper
_FOR_ARGUMENTS = (
    "To give it more, name a function that does, as in: "
    "def limited(env): return TimeLimit(env, 200)"
)


def find_wrapper(wrapper: Wrapper) -> Wrap:
    """Refuses one that cannot be called with an env alone."""
    if isinstance(wrapper, str) and ":" not in wrapper:
        own = hasattr(gymnasium.wrappers, wrapper.strip())
        raise InputError(
            f"Name the wrapper {wrapper!r} with its module or file, as in "
            f"gymnasium.wrappers:{wrapper.strip() if own else 'FlattenObservation'} or "
            "file.py:MyWrapper."
        )
    if isinstance(wrapper, str) and "(" in wrapper.rpartition(":")[2]:
        raise InputError(f"The wrapper {wrapper} has arguments. {_FOR_ARGUMENTS}")
    wrap = import_callable(wrapper) if isinstance(wrapper, str) else wrapper
    try:
        inspect.signature(wrap).bind(None)
    except TypeError as error:
        raise InputError(
            f"The wrapper {_label(wrap)} cannot be called with an env alone: {error}. "
            + _FOR_ARGUMENTS
        ) from None
    except ValueError:  # It has no signature.
        pass
    return wrap


def wrapped(env: Any, wrappers: Sequence[Wrap], label: str) -> Any:
    """The first wrapper is the innermost."""
    require_env(env, label)
    for wrap in wrappers:
        _require_same_kind(env, wrap, label)
        with refusing(f"The wrapper {_label(wrap)} failed on {label}"):
            outer = _wrap(env, wrap)
        if not hasattr(outer, "step"):
            raise InputError(
                f"The wrapper {_label(wrap)} returned no env, but {outer!r:.80}. It should take "
                "the env, and return it wrapped."
            )
        require_env(outer, f"The wrapper {_label(wrap)}")
        if _shows_a_mask(env) and not _shows_a_mask(outer):
            warnings.warn(
                f"The wrapper {_label(wrap)} hides the action mask of {label}. Unless the mask is "
                "in info too, every action now counts as legal. Give the wrapper an "
                "action_masks() method, or leave it out.",
                TrainingWarning,
                stacklevel=1,
            )
        env = outer
    return env


def _wrap(env: Any, wrap: Wrap) -> Any:
    """A wrapper gets the env as it is, unless it is built on Gymnasium's, which take only a
    `gymnasium.Env` in the new style."""
    try:
        outer = wrap(env)
    except (AssertionError, TypeError):
        if isinstance(env, gymnasium.Env | VectorEnv):
            raise
        return wrap(Adapted(env, modern_space(env.action_space), None))
    for layer in layers_of(outer, gymnasium.Wrapper):
        if isinstance(layer, _NEW_STYLE) and layer.env is env and not takes_seed(env):
            layer.env = OldGymWrapper(env)
    return outer


def _shows_a_mask(env: Any) -> bool:
    """In its observation, or as an attribute. One in `info` shows only once it is stepped."""
    keys = children_of(modern_space(env.observation_space))
    layers = layers_of(env, gymnasium.Wrapper)
    return any(
        name in keys or any(hasattr(type(layer), name) or hasattr(layer, name) for layer in layers)
        for name in (KEY, PLURAL_KEY)
    )


def _require_same_kind(env: Any, wrap: Wrap, label: str) -> None:
    if not isinstance(kind := _unbound(wrap), type):
        return
    if isinstance(env, VectorEnv) and issubclass(kind, gymnasium.Wrapper):
        raise InputError(
            f"{_label(wrap)} wraps a single env, and {label} is a vector env. Use a "
            "gymnasium.vector.VectorWrapper, or give the single env: for an Atari game, the "
            "env option obs_type=rgb does."
        )
    if not isinstance(env, VectorEnv) and issubclass(kind, VectorWrapper):
        raise InputError(
            f"{_label(wrap)} wraps a vector env, and {label} is a single env. Use a wrapper from "
            "gymnasium.wrappers, and not from gymnasium.wrappers.vector."
        )


def _label(wrap: Wrap) -> str:
    return str(getattr(_unbound(wrap), "__name__", type(wrap).__name__))


def _unbound(wrap: Wrap) -> Any:
    """The class or function inside a `partial`."""
    return getattr(wrap, "func", wrap)
