"""Presents any env that `train` takes to the experiments, read just as `train` reads it.

The experiments call an env through a *driver*, whose interface is in `env_experiments/driver.py`. A
*mask* is true for each legal choice of the next action, and may be None if all are legal.
"""

import math
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from upslope.arrays import Array
from upslope.env_experiments.driver import Driver, StepOutcome
from upslope.envs.gymnasium_vector import VectorEnvs
from upslope.envs.make import close_env
from upslope.envs.masks import MaskReader, MasksByEnv
from upslope.envs.old_gym import five_values, modern_space, modernize, start
from upslope.envs.validation import read_step
from upslope.errors import InputError
from upslope.policy.action_layout import ActionLayout
from upslope.policy.distributions import distribution_for
from upslope.policy.observation_layout import Layout, columns, nest
from upslope.portable.env_conventions import layers_of
from upslope.portable.random_actions import RandomActions


def driver_for(env: Any, label: str, make: Callable[[], Any]) -> Driver:
    """Return the driver for an env, which may be a single env or a vector env.

    `label` names the env in messages. `make` makes a new instance, for experiments that cannot put
    the old one back as it was. Raises `InputError` for a space that `train` would refuse.
    """
    driver: Driver
    if type(env) is SyncVectorEnv:  # Its copies are in this process, so one can be driven directly.
        driver = SingleEnv(env.envs[0], env.env_fns[0])
    elif isinstance(env, VectorEnv):
        driver = FirstOfMany(env, label)
    else:
        driver = SingleEnv(env, make)
    # This raises `InputError` if no policy can be made for the action space.
    distribution_for(driver.actions.space, "auto")
    return driver


class SingleEnv:
    """Drives one env. Unlike training, it passes on an observation that is outside its space."""

    def __init__(self, env: Any, make: Callable[[], Any]) -> None:
        modernize(env)
        self.env = env
        self.observation_space = modern_space(env.observation_space)
        self.actions = RandomActions(modern_space(env.action_space))
        self.renew: Callable[[], None] | None = self._renew
        self._make = make
        self._layout = Layout(self.observation_space)
        self._mask_reader = MaskReader(self._layout, self.actions.space, count=1)
        self._has_looked_for_masks = False

    def reset(self, seed: int | None) -> tuple[Any, Array | None]:
        """Start an episode, and return its observation and its mask."""
        observation, info = start(self.env, seed)
        if not self._has_looked_for_masks:
            self._mask_reader.attach([layers_of(self.env, gymnasium.Wrapper)])
            self._has_looked_for_masks = True
        return observation, self._read_mask(observation, info)

    def step(self, action: Any) -> StepOutcome:
        """Take one action. Raises `InputError` for a result that training would refuse."""
        result = five_values(self.env.step(action))
        observation, reward, terminated, truncated, info = read_step(result)
        if not math.isfinite(reward):
            raise InputError(f"step returned a reward of {reward}.")
        mask = None
        if not terminated and not truncated:  # A final state may have no legal action.
            mask = self._read_mask(observation, info)
        return StepOutcome(observation, mask, reward, terminated, truncated, info)

    def _renew(self) -> None:
        """Replace the env with a new instance, and close the old one."""
        old_env = self.env
        self.env = self._make()
        self._has_looked_for_masks = False
        modernize(self.env)
        close_env(old_env)

    def _read_mask(self, observation: Any, info: Any) -> Array | None:
        """Return the env's mask, from wherever it gives one, or None if it gives none."""
        reader = self._mask_reader
        if not reader.has_choices:
            return None
        masks: MasksByEnv = {}
        reader.collect(masks, 0, observation, info)
        if not masks and not reader.asks_envs and not reader.in_observations:
            return None
        batch_of_one = np.empty(1, self._layout.dtype)
        # Packing raises an error for an observation that does not fit its space, and the
        # experiments need to see such observations. So it is packed only if it holds the mask.
        if reader.in_observations:
            batch_of_one[0] = self._layout.pack(observation)
        mask: Array = reader.read(batch_of_one, masks)[0]
        return mask


class FirstOfMany:
    """Drives the first env of a vector env.

    The other envs have to step too. Each takes the same action as the first, unless its mask
    forbids some actions, in which case it takes a random legal one.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any], label: str) -> None:
        self.env: Any = env
        self._envs = VectorEnvs(label, env)
        self.observation_space: Any = env.single_observation_space
        self.actions = RandomActions(env.single_action_space)
        self.renew: Callable[[], None] | None = None
        self._action_layout = ActionLayout(env.single_action_space)
        self._rng = np.random.default_rng(0)

    def reset(self, seed: int | None) -> tuple[Any, Array | None]:
        """Reset all the envs, and return the first one's observation and mask."""
        observations = self._envs.reset(seed)
        return self._first_observation(observations), self._first_mask()

    def step(self, action: Any) -> StepOutcome:
        """Step all the envs, and return what the first one's action led to."""
        actions = [action]
        for mask in self._envs.masks[1:]:
            if mask.all():
                actions.append(action)
            else:
                actions.append(self.actions.draw(self._rng, mask))
        step = self._envs.step(self._action_layout.pack(actions))
        return StepOutcome(
            observation=self._first_observation(step.observations),
            mask=self._first_mask(),
            reward=float(step.rewards[0]),
            terminated=bool(step.terminated[0]),
            truncated=bool(step.truncated[0]),
            info=step.infos[0],
        )

    def _first_observation(self, observations: Array) -> Any:
        """Return a copy of the first env's observation, in the dicts and tuples of its space."""
        leaves = (np.array(column[0]) for column in columns(observations))
        return nest(self.observation_space, leaves)

    def _first_mask(self) -> Array | None:
        mask: Array = self._envs.masks[0]
        if mask.all():
            return None
        return mask
