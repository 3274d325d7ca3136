"""Checks that an object is an env, and that its `step` returns what it should.

Python and NumPy would make something of nearly any value: `[False]` is true, and `None` is NaN. So
each value is read here, and one that could be misread raises `InputError`. Observations are the
exception: `Layout` checks those as it packs them.
"""

from collections.abc import Mapping, Set, Sized
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from upslope.arrays import Array
from upslope.errors import InputError

# The usual types of a reward, and of `terminated` and `truncated`. These need no further reading.
REWARD_TYPES = frozenset([float, int, np.float64, np.float32, np.int64])
FLAG_TYPES = frozenset([bool, np.bool_])

_ENV_ATTRIBUTES = ("reset", "step", "observation_space", "action_space")


def require_env(env: Any, label: str) -> None:
    """Refuse an object that is no env. `label` names the class or function that made it."""
    refuse_other_interfaces(env, f"{label} made")
    missing = [name for name in _ENV_ATTRIBUTES if not hasattr(env, name)]
    if missing and not isinstance(env, VectorEnv):
        raise InputError(
            f"{label} made a {type(env).__name__}, which is not a Gymnasium env: it has no "
            f"{' or '.join(missing)}. For a plain class, train on "
            "upslope.adapt(TheClass, actions=...), which a file can give a name."
        )


def refuse_other_interfaces(env: Any, opening: str) -> None:
    """Refuse a PettingZoo env or a Stable-Baselines3 `VecEnv`.

    Like a Gymnasium env, they have `reset`, `step` and the two spaces, but they mean something else
    by them. `opening` is the start of the error's message, such as "The env is".
    """
    if _is_pettingzoo_env(env):
        raise InputError(
            f"{opening} a PettingZoo env, which has several agents, and Upslope trains one. Wrap "
            "it in a gymnasium.Env that either controls one agent and plays the others itself, or "
            "takes all their actions as one MultiDiscrete or Box, and returns one reward."
        )
    if _is_stable_baselines_vec_env(env):
        raise InputError(
            f"{opening} a {type(env).__name__}, a vector env in the style of Stable-Baselines3's "
            "VecEnv. Upslope makes its own copies: give it the id or the function that makes one "
            "env, and set envs to their number. Its normalization replaces VecNormalize, and "
            "frames replaces VecFrameStack."
        )


def _is_pettingzoo_env(env: Any) -> bool:
    """Recognize PettingZoo by its agents, and by an `observation_space` that is a method."""
    if not callable(getattr(type(env), "observation_space", None)):
        return False
    return hasattr(env, "possible_agents") or hasattr(type(env), "num_agents")


def _is_stable_baselines_vec_env(env: Any) -> bool:
    if isinstance(env, VectorEnv):
        return False
    return hasattr(type(env), "step_wait") and hasattr(env, "num_envs")


def read_step(result: tuple[Any, ...]) -> tuple[Any, float, bool, bool, Mapping[str, Any]]:
    """Check the five values from `step`, and return all but the observation as plain types."""
    observation, reward, terminated, truncated, info = result
    return (
        observation,
        read_reward(reward),
        read_flag(terminated, "terminated"),
        read_flag(truncated, "truncated"),
        read_info(info),
    )


def read_reward(reward: Any) -> float:
    """Return a reward as a float. It may be alone in a list, an array or a tensor."""
    number = reward
    if isinstance(reward, list | tuple) and len(reward) == 1:
        number = reward[0]
    number = _unwrap_scalar(number)
    if not isinstance(number, Sized):
        with suppress(TypeError):
            return float(number)

    message = f"The reward should be one number, but step returned {reward!r:.80}."
    if reward is None:
        message += " Check that every path through the reward's code gives one."
    elif _is_collection(number) and number is not np.ma.masked:
        message += " If there is one for each agent or objective, add them up."
    raise InputError(message)


def read_flag(flag: Any, name: str) -> bool:
    """Return `terminated`, `truncated` or `done` as a bool. `name` says which it is.

    It may also be 1 or 0, and may be alone in an array or a tensor. None counts as false.
    """
    value = _unwrap_scalar(flag)
    if value is None:
        return False
    with suppress(TypeError):  # pandas' NA cannot be compared.
        if not isinstance(value, Sized) and value in (0, 1):
            return bool(value)

    advice = "Check the order of step's values, or convert it with bool()."
    if _is_collection(value):
        example = "all()"
        if isinstance(value, Mapping) and "__all__" in value:  # As in RLlib's multi-agent envs
            example = 'its "__all__"'
        advice = f"Upslope trains one agent: return one value for the episode, such as {example}."
    raise InputError(f"{name} should be True or False, but step returned {flag!r:.80}. {advice}")


def read_info(info: Any) -> Mapping[str, Any]:
    """Return an info as a mapping. None, or an empty string, list or tuple, counts as `{}`."""
    if isinstance(info, Mapping):
        return info
    if info is None or (isinstance(info, str | list | tuple) and not info):
        return {}
    raise InputError(f"info should be a dict, but step returned {info!r:.80}. It may be empty.")


def read_rewards(rewards: Any, count: int) -> Array:
    """Return the rewards of a vector env of `count` envs, as an array of numbers."""
    if type(rewards) is np.ndarray and rewards.shape == (count,) and rewards.dtype.kind in "biuf":
        return rewards
    _require_one_for_each_env(rewards, "reward", count)
    return np.array([read_reward(reward) for reward in rewards])


def read_flags(flags: Any, name: str, count: int) -> Array:
    """Return the `terminated` or `truncated` of a vector env of `count` envs, as a bool array."""
    if type(flags) is np.ndarray and flags.shape == (count,) and flags.dtype.kind == "b":
        return flags
    _require_one_for_each_env(flags, name, count)
    return np.array([read_flag(flag, name) for flag in flags])


def _require_one_for_each_env(values: Any, name: str, count: int) -> None:
    """Refuse anything but a sequence, an array or a tensor with `count` entries."""
    with suppress(TypeError):  # It has no length.
        if not isinstance(values, Mapping | Set | str) and len(values) == count:
            return
    raise InputError(
        f"A vector env's {name} should have one entry for each env, {count} in all, but step "
        f"returned {values!r:.80}."
    )


def _unwrap_scalar(value: Any) -> Any:
    """Return the Python value in an array or a tensor of one element, and anything else as is."""
    with suppress(AttributeError, TypeError, ValueError, RuntimeError):
        if not np.ma.is_masked(value):  # `item` would turn a missing value into a number.
            return value.item()
    return value


def _is_collection(value: Any) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str)
