"""Presents any env that `train` takes to the experiments, read just as `train` reads it."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from upslope.arrays import Array
from upslope.env_experiments.driver import StepOutcome
from upslope.envs.gymnasium_vector import VectorEnvs
from upslope.envs.make import close_env
from upslope.envs.masks import MaskReader
from upslope.envs.old_gym import five_values, modern_space, start
from upslope.envs.sync import modernize
from upslope.envs.validation import read_step
from upslope.errors import InputError
from upslope.policy.action_layout import ActionLayout
from upslope.policy.distributions import distribution_for
from upslope.policy.observation_layout import Layout, columns, nest
from upslope.portable.env_conventions import layers_of
from upslope.portable.random_actions import RandomActions


def driver_for(env: Any, label: str, make: Callable[[], Any]) -> "SingleEnv | FirstOfMany":
    """Refuses spaces that `train` would."""
    driver: SingleEnv | FirstOfMany
    if type(env) is SyncVectorEnv:
        driver = SingleEnv(env.envs[0], env.env_fns[0])
    else:
        driver = FirstOfMany(env, label) if isinstance(env, VectorEnv) else SingleEnv(env, make)
    distribution_for(driver.actions.space, "auto")
    return driver


class SingleEnv:
    """Unlike `SyncEnvs`, it passes an observation on as it is, even outside its space."""

    def __init__(self, env: Any, make: Callable[[], Any]) -> None:
        modernize(env)
        self._make = make
        self.renew: Callable[[], None] | None = self._renew
        self.env, self.observation_space = env, modern_space(env.observation_space)
        self.actions = RandomActions(modern_space(env.action_space))
        self._layout = Layout(self.observation_space)
        self._reader = MaskReader(self._layout, self.actions.space, 1)
        self._is_attached = False

    def reset(self, seed: int | None) -> tuple[Any, Array | None]:
        observation, info = start(self.env, seed)
        if not self._is_attached:
            self._reader.attach([layers_of(self.env, gymnasium.Wrapper)])
            self._is_attached = True
        return observation, self._mask(observation, info)

    def step(self, action: Any) -> StepOutcome:
        result = read_step(five_values(self.env.step(action)))
        observation, reward, terminated, truncated, info = result
        if not math.isfinite(reward):
            raise InputError(f"step returned a reward of {reward}.")
        mask = None if terminated or truncated else self._mask(observation, info)
        return StepOutcome(observation, mask, reward, terminated, truncated, info)

    def _renew(self) -> None:
        old, self.env, self._is_attached = self.env, self._make(), False
        modernize(self.env)
        close_env(old)

    def _mask(self, observation: Any, info: Any) -> Array | None:
        reader = self._reader
        given = reader.given(observation, info) if reader.applies else []
        if not (given or reader.asks_envs or (reader.applies and reader.in_observations)):
            return None
        packed = np.empty(1, self._layout.dtype)
        if reader.in_observations:
            packed[0] = self._layout.pack(observation)
        mask: Array = reader.read(packed, dict(enumerate(given)), None)[0]
        return mask


class FirstOfMany:
    """The first env of a vector env. The others take the same actions, where they may."""

    renew: Callable[[], None] | None = None

    def __init__(self, env: VectorEnv[Any, Any, Any], label: str) -> None:
        self.env, self._envs = env, VectorEnvs(label, env)
        self.observation_space = env.single_observation_space
        self.actions = RandomActions(env.single_action_space)
        self._layout = ActionLayout(env.single_action_space)
        self._rng = np.random.default_rng(0)

    def reset(self, seed: int | None) -> tuple[Any, Array | None]:
        return self._first(self._envs.reset(seed))  # type: ignore[arg-type]

    def step(self, action: Any) -> StepOutcome:
        envs = self._envs
        others = [
            action if mask.all() else self.actions.draw(self._rng, mask) for mask in envs.masks[1:]
        ]
        step = envs.step(self._layout.pack([action, *others]))
        observation, mask = self._first(step.observations)
        return StepOutcome(
            observation,
            mask,
            reward=float(step.rewards[0]),
            terminated=bool(step.terminated[0]),
            truncated=bool(step.truncated[0]),
            info=step.infos[0],
        )

    def _first(self, observations: Array) -> tuple[Any, Array | None]:
        mask = self._envs.masks[0]
        parts = (np.array(column[0]) for column in columns(observations))
        return nest(self.observation_space, parts), None if mask.all() else mask
