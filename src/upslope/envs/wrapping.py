"""Implements the `wrappers` setting: finds a user's wrappers, and puts them around an env."""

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
from upslope.policy.observation_layout import children_of
from upslope.portable.env_conventions import MASK_NAME, MASKS_NAME, layers_of

Wrap = Callable[[Any], Any]
"""A class or a function that takes an env, and returns it wrapped."""

_NEW_STYLE_BASES = (gymnasium.ObservationWrapper, gymnasium.RewardWrapper, gymnasium.ActionWrapper)
"""A wrapper that is built on one of these calls its env in Gymnasium's style, never old Gym's."""

_HOW_TO_GIVE_ARGUMENTS = (
    "To give it more, name a function that does, as in: "
    "def limited(env): return TimeLimit(env, 200)"
)


def find_wrapper(wrapper: Wrapper) -> Wrap:
    """Return a wrapper, importing it if it is a name. It has to be callable with an env alone."""
    wrap = _import_wrapper(wrapper) if isinstance(wrapper, str) else wrapper
    try:
        inspect.signature(wrap).bind(None)  # This tries one argument, without calling the wrapper.
    except TypeError as error:
        raise InputError(
            f"The wrapper {_name_of(wrap)} cannot be called with an env alone: {error}. "
            + _HOW_TO_GIVE_ARGUMENTS
        ) from None
    except ValueError:  # It has no signature.
        pass
    return wrap


def _import_wrapper(name: str) -> Wrap:
    """Import `module:name` or `file.py:name`. Refuse a bare name, and a call with arguments."""
    if ":" not in name:
        example = "FlattenObservation"
        if hasattr(gymnasium.wrappers, name.strip()):
            example = name.strip()
        raise InputError(
            f"Name the wrapper {name!r} with its module or file, as in "
            f"gymnasium.wrappers:{example} or file.py:MyWrapper."
        )
    member = name.rpartition(":")[2]
    if "(" in member:
        raise InputError(f"The wrapper {name} has arguments. {_HOW_TO_GIVE_ARGUMENTS}")
    return import_callable(name)


def wrapped(env: Any, wrappers: Sequence[Wrap], label: str) -> Any:
    """Put the wrappers around an env, with the first one innermost. `label` names the env."""
    require_env(env, label)
    for wrap in wrappers:
        the_wrapper = f"The wrapper {_name_of(wrap)}"
        _require_both_single_or_both_vector(env, wrap, label)
        with refusing(f"{the_wrapper} failed on {label}"):
            outer = _apply_wrapper(wrap, env)
        if not hasattr(outer, "step"):
            raise InputError(
                f"{the_wrapper} returned no env, but {outer!r:.80}. It should take the env, and "
                "return it wrapped."
            )
        require_env(outer, the_wrapper)
        if _shows_a_mask(env) and not _shows_a_mask(outer):
            warnings.warn(
                f"{the_wrapper} hides the action mask of {label}. Unless the mask is in info too, "
                "every action now counts as legal. Give the wrapper an action_masks() method, or "
                "leave it out.",
                TrainingWarning,
                stacklevel=1,
            )
        env = outer
    return env


def _require_both_single_or_both_vector(env: Any, wrap: Wrap, label: str) -> None:
    """Refuse a single env's wrapper class for a vector env, and the reverse."""
    wrapper_class = _without_partial(wrap)
    if not isinstance(wrapper_class, type):
        return
    if isinstance(env, VectorEnv) and issubclass(wrapper_class, gymnasium.Wrapper):
        raise InputError(
            f"{_name_of(wrap)} wraps a single env, and {label} is a vector env. Use a "
            "gymnasium.vector.VectorWrapper, or give the single env: for an Atari game, the "
            "env option obs_type=rgb does."
        )
    if not isinstance(env, VectorEnv) and issubclass(wrapper_class, VectorWrapper):
        raise InputError(
            f"{_name_of(wrap)} wraps a vector env, and {label} is a single env. Use a wrapper from "
            "gymnasium.wrappers, and not from gymnasium.wrappers.vector."
        )


def _apply_wrapper(wrap: Wrap, env: Any) -> Any:
    """Return `wrap(env)`, with an adapter between the two only where the wrapper needs one.

    A wrapper that is built on Gymnasium's classes needs an adapter in two cases. It refuses an env
    that is not a `gymnasium.Env`, so such an env is put in `Adapted`. And it calls
    `reset(seed=...)`, so an env in old Gym's style, which takes no seed, is put in `OldGymWrapper`.
    """
    try:
        outer = wrap(env)
    except (AssertionError, TypeError):  # This is how Gymnasium refuses another class of env.
        if isinstance(env, gymnasium.Env | VectorEnv):
            raise
        return wrap(Adapted(env, modern_space(env.action_space), encode=None))
    for layer in layers_of(outer, gymnasium.Wrapper):
        if isinstance(layer, _NEW_STYLE_BASES) and layer.env is env and not takes_seed(env):
            layer.env = OldGymWrapper(env)
    return outer


def _shows_a_mask(env: Any) -> bool:
    """Return whether an env has an action mask in its observation space, or as an attribute.

    A mask in `info` is not found, since it shows only once the env is stepped.
    """
    observation_keys = children_of(modern_space(env.observation_space))
    layers = layers_of(env, gymnasium.Wrapper)
    for name in MASK_NAME, MASKS_NAME:
        if name in observation_keys:
            return True
        for layer in layers:
            # The class is asked first, since a property may fail before the first reset.
            if hasattr(type(layer), name) or hasattr(layer, name):
                return True
    return False


def _name_of(wrap: Wrap) -> str:
    return str(getattr(_without_partial(wrap), "__name__", type(wrap).__name__))


def _without_partial(wrap: Wrap) -> Any:
    """Return the class or function inside a `functools.partial`, and anything else as it is."""
    return getattr(wrap, "func", wrap)
