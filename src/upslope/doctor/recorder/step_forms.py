"""Reads the results of an env that keeps to no convention: which of the values is the reward?

A *form* says where each part stands in what such an env returns. With it, a result is turned into
Gymnasium's five values, which is all that the rest of the recorder reads, and back again.
"""

from __future__ import annotations

import re
import sys
from numbers import Real
from typing import Any, NamedTuple

from .recording import as_array
from .transitions import flat, with_item

_MAX_VALUES = 6
_ENDING_ATTRIBUTE = re.compile(r"(?i)_?(is_?)?(game_?)?(done|over|ended|terminated|dead|finished)")


class StepForm(NamedTuple):
    """Where the parts stand in a result. A position is None if there is no such part."""

    reward_at: int | None
    """None if the whole result is the reward, or a batch of rewards."""
    done_at: int | None = None
    observation_at: int | None = None
    truncated_at: int | None = None
    is_cost: bool = False
    """Whether a lower number is the better one."""
    done_attribute: str | None = None
    """The game's attribute that says whether the episode is over, if the result does not."""

    @property
    def tells_of_episodes(self) -> bool:
        """Whether it says when an episode ends. If not, each reward counts as an episode."""
        return self.done_at is not None or self.done_attribute is not None

    def five_values(
        self, result: Any, game: Any = None
    ) -> tuple[Any, Any, Any, Any, dict[Any, Any]]:
        """Return a result as an observation, a reward, `terminated`, `truncated` and an info."""
        reward = result if self.reward_at is None else result[self.reward_at]
        rewards = flat(0.0 if reward is None else reward, num_envs=1)[0]
        if self.is_cost:
            rewards = -rewards
        observation = None if self.observation_at is None else result[self.observation_at]
        if self.done_attribute:
            terminated = bool(getattr(game, self.done_attribute))
        else:
            terminated = self.done_at is None or bool(result[self.done_at])
        truncated = self.truncated_at is not None and bool(result[self.truncated_at])
        if rewards.size == 1:
            return observation, rewards.item(), terminated, truncated, {}
        np = sys.modules["numpy"]
        return None, rewards, np.ones(rewards.size, bool), np.zeros(rewards.size, bool), {}

    def with_values(self, result: Any, observation: Any, reward: Any) -> Any:
        """Return a result with another observation and reward, which an experiment has chosen."""
        if self.is_cost:
            reward = -reward
        if self.reward_at is None:
            return _in_the_type_of(result, reward)
        result = with_item(result, self.reward_at, _in_the_type_of(result[self.reward_at], reward))
        if self.observation_at is not None:
            result = with_item(result, self.observation_at, observation)
        return result


def _in_the_type_of(original: Any, rewards: Any) -> Any:
    """Return rewards as a tensor, an array, a list or a number, as the original ones were."""
    np = sys.modules["numpy"]
    if hasattr(original, "new_tensor"):
        return original.detach().float().new_tensor(rewards).reshape(original.shape)
    if isinstance(original, (list, tuple)):
        return type(original)(np.ravel(rewards).tolist())
    if np.ndim(original):
        return np.reshape(rewards, np.shape(original))
    return rewards


def form_of_step(result: Any, reward_hint: int | None, done_hint: int | None) -> StepForm | None:
    """Return the form of a result that holds one reward and says whether the episode is over.

    The hints are the positions that the source names like a reward and like an ending.
    """
    if not isinstance(result, (tuple, list)) or not 2 <= len(result) <= _MAX_VALUES:
        return None
    flags = [position for position, value in enumerate(result) if _is_flag(value)]
    numbers = [position for position, value in enumerate(result) if _is_number(value)]
    if done_hint in numbers and result[done_hint] in (0, 1):
        flags = [done_hint]
    if not flags:
        return None
    done_at = done_hint if done_hint in flags else flags[0]

    if reward_hint in numbers and reward_hint != done_at:
        reward_at = reward_hint
    elif done_at - 1 in numbers:
        reward_at = done_at - 1
    else:
        return None
    truncated_at = done_at + 1 if len(result) == 5 and done_at + 1 in flags else None
    observation_at = None
    for position, value in enumerate(result):
        is_numbered_state = position == 0 and reward_at > 0 and _is_number(value)
        is_array = isinstance(value, (tuple, list)) or bool(getattr(value, "ndim", 0))
        is_other_part = position in (reward_at, done_at)
        if observation_at is None and not is_other_part and (is_numbered_state or is_array):
            observation_at = position
    return StepForm(reward_at, done_at, observation_at, truncated_at)


def form_with_ending_in(game: Any, result: Any, reward_hint: int | None) -> StepForm | None:
    """Return the form of a result with one reward, if an attribute such as `game_over` ends it."""
    names = []
    for name, value in getattr(game, "__dict__", {}).items():
        is_yes_or_no = _is_flag(value) or (isinstance(value, int) and value in (0, 1))
        if is_yes_or_no and _ENDING_ATTRIBUTE.fullmatch(name):
            names.append(name)
    if not names:
        return None
    if _is_number(result):
        return StepForm(reward_at=None, done_attribute=names[0])
    if not isinstance(result, tuple):
        return None
    form = form_of_step((*result, False), reward_hint, done_hint=len(result))
    return form and form._replace(done_at=None, truncated_at=None, done_attribute=names[0])


def form_of_reward(result: Any, reward_hint: int | None, is_cost: bool) -> StepForm | None:
    """Return the form of a result that is, or holds, a reward or a batch of them, and no ending."""
    reward_at = None
    if isinstance(result, tuple) and result:
        reward_at = reward_hint if reward_hint in range(len(result)) else 0
    rewards = result if reward_at is None else result[reward_at]
    if isinstance(rewards, dict) or flat(rewards, num_envs=1) is None:
        return None
    return StepForm(reward_at, is_cost=is_cost)


def _is_flag(value: Any) -> bool:
    if _is_array_of_one(value):
        return bool(as_array(value).dtype == bool)
    return type(value).__name__ in ("bool", "bool_")


def _is_number(value: Any) -> bool:
    """Tell whether a value is one number, perhaps in an array, and no truth value."""
    if _is_array_of_one(value):
        return as_array(value).dtype.kind in "iuf"
    return isinstance(value, Real) and not _is_flag(value)


def _is_array_of_one(value: Any) -> bool:
    return hasattr(value, "__array__") and all(size == 1 for size in getattr(value, "shape", [0]))
