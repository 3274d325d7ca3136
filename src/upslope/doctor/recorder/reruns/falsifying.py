"""The flow test's side of a rerun: logs each action, and falsifies what the env returns.

Two reruns with the same seed take the same actions. If they still do when one of them is lied to
about the rewards, or about the observations, then that signal does not reach the policy.
"""

from __future__ import annotations

import copy
import os
import random
import struct
import threading
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ....portable.env_conventions import layers_of
from ....portable.spaces import flattened
from ..found_env import FoundEnv
from ..recording import as_array
from ..settings import SETTINGS, RerunPlan
from ..transitions import first_observation, flat, positions_in_step, transition, with_item
from .env_call import EnvCall, give_up

ACTIONS = "actions"
"""The file with a record for each of the script's calls of `step`."""
RECORD_FIELDS = ("action", "gradient_steps", "falsified")
"""A checksum of the action, and the running counts of optimizer steps and of falsified values."""
_RECORD = struct.Struct("=3I")
_POOL_SIZE = 256
"""This many true observations are kept, to be given in place of later ones."""


class Falsifier:
    """Logs the actions of the script's main thread, and falsifies the plan's signal."""

    def __init__(self, plan: RerunPlan) -> None:
        self._plan = plan
        self._process = os.getpid()
        self._file = Path(SETTINGS.traces, ACTIONS).open("wb", buffering=0)  # noqa: SIM115
        # A `SystemRandom` cannot be repeated, and the global generator is the script's.
        self._random = random.Random(0)
        self._action_checksum = 0
        self._falsified_count = 0
        self._largest_reward = 0.0
        self._pools: dict[int, list[Any]] = {}
        """The first observations of each env, by its `id`."""
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        """By the `id` of an env, that env and the copy that is stepped in its place."""

    def before_call(self, call: EnvCall) -> EnvCall:
        """Note the action, which the env may write over. Return the call to make."""
        if not self._is_in_main_thread():
            return call
        if self._plan.falsified and isinstance(call.env, FoundEnv) and call.env.loop:
            give_up(
                "the script's own loop is the env, and may use its values before it stores them"
            )
        if call.name == "step":
            self._action_checksum = _checksum(call.action)
        if self._plan.closes_side_channels:
            return call._replace(env=self._stand_in_for(call.env))
        return call

    def after_call(self, call: EnvCall, result: Any, gradient_steps: int) -> Any:
        """Log the action of a step, and return the result that the script is to get."""
        if not self._is_in_main_thread():
            return result
        try:
            if call.name == "step":
                result = self._falsify_step(call.env, result)
            elif self._plan.falsified == "observation":
                result = self._falsify_reset(call.env, result)
        except Exception:
            give_up(f"the env's {self._plan.falsified} has a form that cannot be falsified")
        if call.name == "step":
            record = _RECORD.pack(self._action_checksum, gradient_steps, self._falsified_count)
            self._file.write(record)
        return result

    def _is_in_main_thread(self) -> bool:
        """Tell whether this is the script's main thread. The order of others' steps is chance."""
        return (
            threading.current_thread() is threading.main_thread() and os.getpid() == self._process
        )

    def _falsify_step(self, env: Any, result: Any) -> Any:
        if not self._plan.falsified:
            return result
        observation_at, reward_at = positions_in_step(result)
        if self._plan.falsified == "reward":
            result = with_item(result, reward_at, self._false_reward(result[reward_at]))
        falsifies_observation = self._plan.falsified == "observation"
        if self._plan.closes_side_channels:
            # A script may work out its own reward from the info, or from the state that it reached.
            # No action is chosen from an episode's last observation, so only that one is changed.
            result = self._with_false_info(result)
            outcome = transition(result)
            is_last = outcome is not None and outcome.ends.any() and outcome.reward.size == 1
            falsifies_observation = falsifies_observation or is_last
        if observation_at is None or result[observation_at] is None:
            if self._plan.falsified == "observation":
                give_up("the env returns no observation")
            return result
        false_observation = self._other_observation(env, result[observation_at])
        if falsifies_observation:
            return with_item(result, observation_at, false_observation)
        return result

    def _falsify_reset(self, env: Any, result: Any) -> Any:
        observation, _ = first_observation(result)
        if observation is None:
            return result
        false_observation = self._other_observation(env, observation)
        if observation is result:
            return false_observation
        fields = getattr(result, "_fields", ())
        position = fields.index("observation") if "observation" in fields else 0
        return with_item(result, position, false_observation)

    def _false_reward(self, reward: Any) -> Any:
        """Negate a reward and add noise to it. Without the noise, a constant would tell nothing."""
        self._largest_reward = max(self._largest_reward, float(np.abs(as_array(reward)).max()))
        noise = self._random.uniform(-2, 2) * (self._largest_reward or 1.0)
        self._falsified_count += 1
        return (noise - reward) * self._plan.reward_factor

    def _other_observation(self, env: Any, observation: Any) -> Any:
        """Return a copy of one of the env's first observations, drawn at random."""
        pool = self._pools.setdefault(id(env), [])
        if len(pool) < _POOL_SIZE:
            pool.append(copy.deepcopy(observation))
        other = self._random.choice(pool)
        if self._plan.falsified == "observation":
            is_same = np.array_equal(flattened(None, other), flattened(None, observation))
            self._falsified_count += not is_same
        return copy.deepcopy(other)

    def _with_false_info(self, result: Any) -> Any:
        """Return a step's result with noise on the plain numbers in its info, if it has one."""
        if not isinstance(result[-1], dict):
            return result
        info = dict(result[-1])
        for key, value in info.items():
            if isinstance(value, (int, float, np.number)) and not isinstance(value, bool):
                info[key] = value + self._random.choice((-1, 1))
        return with_item(result, len(result) - 1, info)

    def _stand_in_for(self, env: Any) -> Any:
        """Return a copy of an env to call in its place, so that the env itself stays as it was.

        A script that reads the env's attributes, or its screen, then acts differently. An env that
        copying would rebuild, or that cannot be copied, stands in for itself.
        """
        if id(env) not in self._stand_ins:
            stand_in = env
            if not hasattr(layers_of(env)[-1], "__setstate__"):
                try:
                    stand_in = copy.deepcopy(env)
                except Exception:
                    stand_in = env
            self._stand_ins[id(env)] = (env, stand_in)
        return self._stand_ins[id(env)][1]


def _checksum(action: Any) -> int:
    numbers = flat(action, num_envs=1)
    if numbers is None:
        return zlib.crc32(repr(action).encode())
    return zlib.crc32(numbers.tobytes())
