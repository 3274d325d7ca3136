"""Many envs, stepped under one contract whatever their autoreset mode."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, Space
from gymnasium.vector import AutoresetMode, VectorEnv

from upslope.arrays import Array
from upslope.envs.checks import first_observation, refusing, require_shape
from upslope.envs.naming import EnvSource
from upslope.errors import InputError, describe


class Step(NamedTuple):
    """One step of every env, with `[env]` first. The next step may overwrite the first two."""

    observations: Array
    """What to act on next."""
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array
    """False where the env ignored its action, and spent the step on a reset."""
    final_observations: Sequence[Array]
    """The last observation of each truncated episode, in the order of the envs."""


class Envs(Protocol):
    label: str
    count: int
    observation_space: Space[Any]
    action_space: Space[Any]
    has_time_limit: bool

    def reset(self, seed: int) -> Array:
        """Start every env afresh, and return the observations."""

    def step(self, actions: Array) -> Step: ...


class PlainEnvs:
    """Ordinary envs in a loop. Each is reset as its episode ends, so every step is valid."""

    def __init__(self, label: str, envs: list[gymnasium.Env[Any, Any]]) -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise InputError(
                f"{label} returns the same env each time it is called. Make a new one inside it."
            )
        self.label, self.count = label, len(envs)
        self.observation_space = envs[0].observation_space
        self.action_space = envs[0].action_space
        self.has_time_limit = _has_time_limit(envs[0])
        self._envs = envs
        self._shape = self.observation_space.shape or ()
        self._discrete = isinstance(self.action_space, Discrete)
        self._valid = np.ones(self.count, bool)

    def reset(self, seed: int) -> Array:
        starts = (
            first_observation(env.reset(seed=seed + index)) for index, env in enumerate(self._envs)
        )
        return np.array([require_shape(start, self._shape).copy() for start in starts], np.float64)

    def step(self, actions: Array) -> Step:
        observations = np.empty((self.count, *self._shape))
        rewards = np.empty((self.count, 1))  # A column accepts a reward of shape (1,) too.
        terminations, truncations = np.zeros(self.count, bool), np.zeros(self.count, bool)
        finals = []
        for index, env in enumerate(self._envs):
            action = int(actions[index]) if self._discrete else actions[index, ...]
            result = env.step(action)
            if len(result) != 5:
                raise ValueError("step() should return (obs, reward, terminated, truncated, info)")
            observation, rewards[index], terminated, truncated, _ = result
            if terminated or truncated:
                terminations[index], truncations[index] = bool(terminated), bool(truncated)
                if truncated:
                    finals.append(require_shape(observation, self._shape).copy())
                observation, _ = env.reset()
            observations[index] = require_shape(observation, self._shape)
        return Step(observations, rewards[:, 0], terminations, truncations, self._valid, finals)


class GymnasiumEnvs:
    """A Gymnasium vector env, in any of its three autoreset modes."""

    def __init__(self, label: str, env: VectorEnv[Any, Any, Any]) -> None:
        self.label, self.count = label, env.num_envs
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.has_time_limit = _has_time_limit(env)
        self._env = env
        self._all, self._none = np.ones(self.count, bool), np.zeros(self.count, bool)
        self._shape = (self.count, *(self.observation_space.shape or ()))
        # The attribute comes first: some envs share their metadata between instances.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))

    def reset(self, seed: int) -> Array:
        self._valid = self._all
        return require_shape(self._env.reset(seed=seed)[0], self._shape)

    def step(self, actions: Array) -> Step:
        observations, rewards, terminated, truncated, info = self._env.step(actions)
        valid, finals = self._valid, []
        if np.count_nonzero(terminated) or np.count_nonzero(truncated):
            terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
            last = info["final_obs"] if self._mode is AutoresetMode.SAME_STEP else observations
            finals = [np.array(last[index]) for index in truncated.nonzero()[0]]
            if self._mode is AutoresetMode.NEXT_STEP:
                self._valid = ~(terminated | truncated)
            elif self._mode is AutoresetMode.DISABLED:
                observations, _ = self._env.reset(options={"reset_mask": terminated | truncated})
        else:
            terminated = truncated = self._none
            self._valid = self._all
        observations = require_shape(observations, self._shape)
        return Step(observations, rewards, terminated, truncated, valid, finals)


@contextmanager
def open_envs(source: EnvSource, count: int, native: bool = True) -> Iterator[Envs]:
    """`count` copies of an env, closed on exit. A user's own vector env keeps its own count."""
    with ExitStack() as stack:

        def make() -> Any:
            env = source.make_native(count) if native and source.make_native else source.make()
            if not isinstance(env, gymnasium.Env | VectorEnv):
                raise InputError(
                    f"{source.label} made a {type(env).__name__}, which is not a Gymnasium env. "
                    "Subclass gymnasium.Env, and give it an observation_space and an action_space."
                )
            stack.callback(_close, env)
            return env

        envs: Envs
        with refusing(f"The env {source.label} could not be made"):
            first = make()
            if isinstance(first, VectorEnv):
                envs = GymnasiumEnvs(source.label, first)
            else:
                envs = PlainEnvs(source.label, [first, *(make() for _ in range(count - 1))])
        yield envs


def _close(env: gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any]) -> None:
    """The work is done by now, and an error here must not cost its result."""
    try:
        env.close()
    except Exception as error:
        warnings.warn(f"The env could not be closed: {describe(error)}", stacklevel=1)


def _has_time_limit(env: gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any]) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            return True
        env = env.env
    return isinstance(env, VectorEnv) and bool(env.spec and env.spec.max_episode_steps)
