"""Reads what `reset` and `step` return, in whichever of the usual forms a script's env has.

Unlike the trainer, which refuses an unusual form, this guesses. It serves single envs and vector
envs alike. NumPy is taken from `sys.modules`, since it must not be imported before the script does.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from ...portable.env_conventions import TIME_LIMIT_KEY, split_reset, split_step
from .recording import as_array
from .settings import SETTINGS

# Types are known by their names here, since NumPy's cannot be imported.
_BOOLS = {"bool", "bool_"}
_NUMBERS = {"float", "int", "float64", "float32", "int64"}


class Transition(NamedTuple):
    """One call of `step`, of one env or of many."""

    observation: Any
    reward: Any
    """An array, `[env]`."""
    ends: Any
    """An array, `[2, env]`: terminated, and truncated."""
    info: Any


class PlainStep(NamedTuple):
    """One call of a single env's `step`, in plain Python values."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Any


def plain_step(result: Any) -> PlainStep | None:
    """Read the commonest results of `step`, and return None for any other.

    Those are a single env's `observation, reward, done`, perhaps with `truncated` and an info.
    `transition` reads them too, but takes longer than most envs take to step.
    """
    if type(result) is not tuple or not 3 <= len(result) <= 5:
        return None
    observation, reward, terminated, *others = _without_extras(result)
    info = None
    if others and type(others[-1]) is dict:
        info = others.pop()
    truncated = others.pop() if others else False
    has_plain_flags = type(terminated).__name__ in _BOOLS and type(truncated).__name__ in _BOOLS
    if others or not has_plain_flags or type(reward).__name__ not in _NUMBERS:
        return None
    if (terminated or truncated) and info and info.get(TIME_LIMIT_KEY):
        return PlainStep(observation, float(reward), False, True, info)
    return PlainStep(observation, float(reward), bool(terminated), bool(truncated), info)


def positions_in_step(result: Any) -> tuple[int | None, int]:
    """Return where a step's result has its observation, if it has one, and where its reward."""
    if _has_fields(result, "observation", "reward"):
        return result._fields.index("observation"), result._fields.index("reward")
    if _starts_with_reward_and_done(result):
        return None, 0
    if _starts_with_reward_and_observation(result):
        return 1, 0
    if _has_done_before_reward(result):
        return 0, 2
    return 0, 1


def with_item(result: Any, position: int, item: Any) -> Any:
    """Return a copy of a tuple, a named tuple or a list, with one item replaced."""
    items = list(result)
    items[position] = item
    if hasattr(result, "_make"):
        return result._make(items)
    return type(result)(items)


def first_observation(result: Any) -> tuple[Any, dict[Any, Any]]:
    """Return the observation and the info, from what `reset` returned."""
    observation, info = split_reset(result)
    if _has_fields(observation, "observation", "reward"):  # A `TimeStep` of `dm_env`.
        observation = observation.observation
    elif _is_like_a_step(observation):  # `reset` ends in `return self.step(nothing)`, or the like.
        observation = observation[0]
    return observation, info


def _is_like_a_step(result: Any) -> bool:
    """Tell whether a result starts with an array, one number and a bool."""
    if not isinstance(result, tuple) or len(result) < 3 or not hasattr(result[0], "__len__"):
        return False
    return type(result[1]).__name__ in _NUMBERS and type(result[2]).__name__ in _BOOLS


def transition(result: Any) -> Transition | None:
    """Read what `step` returned. Return None if it does not look like an env's step."""
    np = sys.modules["numpy"]
    result = _in_the_usual_order(result)
    parts = split_step(result)
    if parts is None:
        return None
    rewards = flat(parts.reward, num_envs=1)
    if rewards is None:
        return None

    num_envs = rewards.size
    ends = np.zeros((2, num_envs), bool)
    if parts.flags:  # These are the values between the reward and the info, such as `done`.
        are_readable = _fill_ends(ends, parts.flags, has_five_values=len(result) == 5)
        if not are_readable:
            return None
    for env_index in np.flatnonzero(ends.any(axis=0)).tolist():
        if about(parts.info, env_index, num_envs, TIME_LIMIT_KEY):
            ends[:, env_index] = (False, True)  # It was not terminated, but truncated.
    return Transition(parts.observation, rewards[0], ends, parts.info)


def _in_the_usual_order(result: Any) -> Any:
    """Rearrange the less usual results of `step`, so that they start with `observation, reward`."""
    if _has_fields(result, "step_type", "reward", "discount", "observation"):  # From `dm_env`.
        terminated = bool(result.discount == 0)
        result = (result.observation, result.reward or 0.0, terminated, bool(result.last()), {})
    if not isinstance(result, (tuple, list)) or not 2 <= len(result) <= 5:
        return None
    if _starts_with_reward_and_done(result):  # The script reads the state from the env itself.
        reward = result[0]
        done = result[1]
        return (None, reward, done)
    if _starts_with_reward_and_observation(result):
        return (result[1], result[0], *result[2:])
    if _has_done_before_reward(result):
        return (result[0], result[2], result[1])
    return _without_extras(result)


def _without_extras(result: Any) -> Any:
    """Drop the values, such as a score, that the env's source puts between reward and `done`."""
    if SETTINGS.late_ending is None:
        return result
    length, done_at = SETTINGS.late_ending
    if len(result) != length:
        return result
    return (*result[:2], *result[done_at:])


def _has_done_before_reward(result: Any) -> bool:
    if len(result) < 3:
        return False
    return type(result[1]).__name__ in _BOOLS and type(result[2]).__name__ in _NUMBERS


def _starts_with_reward_and_observation(result: Any) -> bool:
    return isinstance(result[0], float) and bool(sys.modules["numpy"].ndim(result[1]))


def _starts_with_reward_and_done(result: Any) -> bool:
    """Return whether a result starts with a number and a bool, and so has no observation.

    A vector env gives a batch of each. A result that starts with an integer and two bools does have
    an observation: those are a numbered state, a reward that is a bool, and `done`.
    """
    bools = (bool, sys.modules["numpy"].bool_)
    if len(result) == 2 and hasattr(result[1], "__len__"):
        dones = as_array(result[1])
        return bool(dones.dtype == bool and dones.shape == as_array(result[0]).shape)
    if not isinstance(result[1], bools):
        return False
    if isinstance(result[0], int):
        return len(result) == 2 or not isinstance(result[2], bools)
    return isinstance(result[0], float)


def _fill_ends(ends: Any, flags: list[Any], has_five_values: bool) -> bool:
    """Fill in `ends`, whose two rows say for each env whether it is terminated, and truncated.

    `flags` are the values that `step` returned between the reward and the info. `has_five_values`
    says that it returned five values in all, as in Gymnasium. Returns False, and sets nothing, if
    the first numeric flag is missing or is not all zeros and ones, so that it cannot be `done`.
    """
    np = sys.modules["numpy"]
    num_envs = ends.shape[1]
    numeric_flags = []
    for flag in flags:
        numbers = None if isinstance(flag, dict) else flat(flag, num_envs=1)
        if numbers is not None and numbers.size in (1, num_envs):
            numeric_flags.append(numbers[0])
    if not numeric_flags:
        return False

    terminated = numeric_flags[0]
    has_two_flags = len(numeric_flags) == 2
    is_second_a_bool = has_two_flags and as_array(flags[1]).dtype == bool
    if is_second_a_bool:
        # The env may give a discount, such as 0.99, in the place of `terminated`. It is read as 1.
        terminated = np.where((terminated > 0) & (terminated < 1), 1, terminated)
    if not set(terminated.tolist()) <= {0, 1}:
        return False
    ends[0] = terminated
    is_second_truncated = is_second_a_bool or (has_two_flags and has_five_values)
    if is_second_truncated:
        ends[1] = numeric_flags[1]
    return True


def _has_fields(result: Any, *names: str) -> bool:
    """Return whether this is a named tuple with at least these fields."""
    return isinstance(result, tuple) and set(names) <= set(getattr(result, "_fields", ()))


def about(info: Any, env_index: int, num_envs: int, key: str) -> Any:
    """Return what an info says of one env under a key, or None.

    A vector env's info is a list with a dict for each env, or a dict with an array under each key.
    """
    is_one_for_each_env = isinstance(info, (list, tuple)) and len(info) == num_envs
    if is_one_for_each_env and isinstance(info[env_index], dict):
        return info[env_index].get(key)
    if not isinstance(info, dict):
        return None
    value: Any = info.get(key)
    has_row_for_each_env = getattr(value, "shape", ())[:1] == (num_envs,)
    if has_row_for_each_env:
        return value[env_index]
    return value


def flat(value: Any, num_envs: int) -> Any:
    """Return the numbers in a value as floats, `[env, number]`. None if it holds anything else."""
    if isinstance(value, dict):
        return _side_by_side(value.values(), num_envs)
    if isinstance(value, (tuple, list)):
        if len(value) != num_envs:  # Its items are the parts of one batch, as for a Tuple space.
            return _side_by_side(value, num_envs)
        value = _side_by_side(value, num_envs=1)  # It has an item for each env.
        if value is None:
            return None
    array = as_array(value)
    if array.dtype.kind not in "biuf" or not array.size or array.size % num_envs:
        return None
    return array.astype(sys.modules["numpy"].float64).reshape(num_envs, -1)


def _side_by_side(parts: Any, num_envs: int) -> Any:
    """Join the numbers of several values into one `[env, number]`. None if any has no numbers."""
    blocks = []
    for part in parts:
        block = flat(part, num_envs)
        if block is None:
            return None
        blocks.append(block)
    if not blocks:
        return None
    return sys.modules["numpy"].hstack(blocks)
