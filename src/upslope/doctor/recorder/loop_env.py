"""Stands in for the env of a script whose own loop works out the reward.

`instrumenting.py` puts a call of this module before each such loop, after its choice of an action,
and before each statement that stores its reward. That statement counts as the env's step.
"""

from __future__ import annotations

import sys
from typing import Any, Callable

from . import env_classes, found_env
from .events import Asides, FoundStep
from .found_env import FoundEnv
from .recording import current
from .settings import SETTINGS
from .step_forms import StepForm
from .transitions import flat

_FORM = StepForm(observation_at=0, reward_at=1, done_at=2)
_envs: dict[int, FoundEnv] = {}
"""By the loop's index in the settings."""


def begin(index: int) -> None:
    """Note that a loop is about to start, which may begin an episode."""
    if index in _envs and SETTINGS.acting_loops[index].plays_one_episode:
        _envs[index].needs_reset = True


def choose(index: int, action: Any) -> Any:
    """Return the action that a loop is to play, which a rerun may swap for a random one."""
    if index in _envs and env_classes.rerun_hook is not None:
        return env_classes.rerun_hook.action_to_play(action)
    return action


def store(index: int, reward: Any, read_others: Callable[[], tuple[Any, Any, Any]]) -> Any:
    """Record a step, and return the reward that the loop is to store.

    `read_others` gives the action, the observation and whether the episode is over.
    """
    if "numpy" not in sys.modules:
        return reward
    try:
        action, observation, has_ended = read_others()
        is_one_number = flat(reward, num_envs=1).size == 1
        result = (observation, reward, bool(has_ended))
    except Exception:  # A name has no value yet, or these are not the values of one step.
        return reward
    if not is_one_number or not found_env.claim("loop"):
        return reward

    env = _envs.get(index) or _new_env(index)
    if env.needs_reset:
        env_classes.observe("reset", found_env.reset, env, (), {})
    true_values = _FORM.five_values(result)

    def step(env: FoundEnv, action: Any) -> Any:
        return true_values

    values = env_classes.observe("step", step, env, (action,), {})
    env.needs_reset = bool(has_ended)
    if values is true_values:
        return reward
    return _FORM.with_values(result, observation, values[1])[1]


def _new_env(index: int) -> FoundEnv:
    loop = SETTINGS.acting_loops[index]
    if not _envs:
        found = FoundStep(
            name=f"The loop at {loop.file}:{loop.position[0]}",
            tells_of_episodes=all(store.ending for store in loop.stores),
        )
        current().add(Asides(found_step=found))
    _envs[index] = FoundEnv(None, _FORM, loop)
    return _envs[index]
