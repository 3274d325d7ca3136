"""What an env has to be, and what its `step` has to return.

Python and NumPy would make something of nearly any value: `[False]` is true, and `None` is NaN. So
each is read here, and one that could be misread is an error. `Layout` checks the observations.
"""

from collections.abc import Mapping, Set, Sized
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from upslope.arrays import Array
from upslope.errors import InputError

NUMBERS = frozenset([float, int, np.float64, np.float32, np.int64])
FLAGS = frozenset([bool, np.bool_])
"""The usual types of a reward and of `terminated`. Values of these need no further reading."""

_NEEDED = ("reset", "step", "observation_space", "action_space")


def require_env(env: Any, label: str) -> None:
    """For what a user's class or function has made."""
    refuse_other_interfaces(env, f"{label} made")
    missing = [name for name in _NEEDED if not hasattr(env, name)]
    if missing and not isinstance(env, VectorEnv):
        raise InputError(
            f"{label} made a {type(env).__name__}, which is not a Gymnasium env: it has no "
            f"{' or '.join(missing)}. For a plain class, train on "
            "upslope.adapt(TheClass, actions=...), which a file can give a name."
        )


def refuse_other_interfaces(env: Any, opening: str) -> None:
    """These have the same four names as a Gymnasium env, and mean something else by them."""
    kind = type(env)
    if callable(getattr(kind, "observation_space", None)) and (
        hasattr(env, "possible_agents") or hasattr(kind, "num_agents")
    ):
        raise InputError(
            f"{opening} a PettingZoo env, which has several agents, and Upslope trains one. Wrap "
            "it in a gymnasium.Env that either controls one agent and plays the others itself, or "
            "takes all their actions as one MultiDiscrete or Box, and returns one reward."
        )
    if hasattr(kind, "step_wait") and hasattr(env, "num_envs") and not isinstance(env, VectorEnv):
        raise InputError(
            f"{opening} a {kind.__name__}, a vector env in the style of Stable-Baselines3's "
            "VecEnv. Upslope makes its own copies: give it the id or the function that makes one "
            "env, and set envs to their number. Its normalization replaces VecNormalize, and "
            "frames replaces VecFrameStack."
        )


def read_step(result: tuple[Any, ...]) -> tuple[Any, float, bool, bool, Mapping[str, Any]]:
    observation, reward, terminated, truncated, info = result
    reward = read_reward(reward)
    ends = read_flag(terminated, "terminated"), read_flag(truncated, "truncated")
    return observation, reward, *ends, read_info(info)


def read_reward(reward: Any) -> float:
    """One real number, which may be alone in a list, an array or a tensor."""
    number = _item(reward[0] if isinstance(reward, list | tuple) and len(reward) == 1 else reward)
    if not isinstance(number, Sized):
        with suppress(TypeError):
            return float(number)
    advice = ""
    if reward is None:
        advice = " Check that every path through the reward's code gives one."
    elif isinstance(number, Sized) and not isinstance(number, str) and number is not np.ma.masked:
        advice = " If there is one for each agent or objective, add them up."
    raise InputError(f"The reward should be one number, but step returned {reward!r:.80}.{advice}")


def read_flag(flag: Any, name: str) -> bool:
    """True or False, or 1 or 0, which may be alone in an array or a tensor. None is false."""
    value = _item(flag)
    with suppress(TypeError):  # As for pandas' NA.
        if value is None or (not isinstance(value, Sized) and value in (0, 1)):
            return bool(value)
    advice = "Check the order of step's values, or convert it with bool()."
    if isinstance(value, Sized) and not isinstance(value, str):
        whole = 'its "__all__"' if isinstance(value, Mapping) and "__all__" in value else "all()"
        advice = f"Upslope trains one agent: return one value for the episode, such as {whole}."
    raise InputError(f"{name} should be True or False, but step returned {flag!r:.80}. {advice}")


def read_info(info: Any) -> Mapping[str, Any]:
    if isinstance(info, Mapping):
        return info
    if info is None or (isinstance(info, str | list | tuple) and not info):
        return {}
    raise InputError(f"info should be a dict, but step returned {info!r:.80}. It may be empty.")


def read_batch(values: Any, name: str, count: int) -> Array:
    """A vector env's rewards, or its `terminated` or `truncated`, as `[env]`."""
    if type(values) is np.ndarray and values.shape == (count,):
        if values.dtype.kind in ("biuf" if name == "reward" else "b"):
            return values
    elif _length(values) != count:
        raise InputError(
            f"A vector env's {name} should have one entry for each env, {count} in all, but step "
            f"returned {values!r:.80}."
        )
    return np.array([read_reward(x) if name == "reward" else read_flag(x, name) for x in values])


def _length(values: Any) -> int | None:
    with suppress(TypeError):
        return None if isinstance(values, Mapping | Set | str) else len(values)
    return None


def _item(value: Any) -> Any:
    """The Python value in an array or a tensor of one element. Anything else stays as it is."""
    with suppress(AttributeError, TypeError, ValueError, RuntimeError):
        return value if np.ma.is_masked(value) else value.item()
    return value
