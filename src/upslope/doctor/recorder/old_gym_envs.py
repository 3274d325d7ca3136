"""The env classes of the stand-in for `gym`, and the adapters between its envs and Gymnasium's.

Up to version 0.25, Gym's `step` returned *four values*, `observation, reward, done, info`, and its
`reset` only the observation. An entry of the info said whether a time limit had caused `done`.
Gymnasium is imported only once the script has asked for `gym`.
"""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any, Callable, ClassVar, Iterable

from ...portable.env_conventions import TIME_LIMIT_KEY
from .settings import SETTINGS


class Env:
    """Stands in for `gym.Env`, as the base of a script's own env with four values."""

    metadata: ClassVar[dict[str, Any]] = {}
    spec = None
    reward_range = -float("inf"), float("inf")

    @property
    def unwrapped(self) -> Any:
        return self

    def seed(self, seed: int | None = None) -> list[int | None]:
        return [seed]

    def render(self, *args: Any, **kwargs: Any) -> None:
        return None

    def close(self) -> None:
        pass


class Wrapper:
    """Stands in for `gym.Wrapper`, which passes on whatever it lacks to the env inside."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        if name == "env":  # It is not set yet, as during unpickling.
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, **options: Any) -> Any:
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        return self.env.step(action)


class ObservationWrapper(Wrapper):
    """Passes each observation through the subclass's `observation` method."""

    def reset(self, **options: Any) -> Any:
        return self.observation(self.env.reset(**options))

    def step(self, action: Any) -> Any:
        observation, *other_values = self.env.step(action)
        return (self.observation(observation), *other_values)


class RewardWrapper(Wrapper):
    """Passes each reward through the subclass's `reward` method."""

    def step(self, action: Any) -> Any:
        observation, reward, *other_values = self.env.step(action)
        return (observation, self.reward(reward), *other_values)


class ActionWrapper(Wrapper):
    """Passes each action through the subclass's `action` method."""

    def step(self, action: Any) -> Any:
        return self.env.step(self.action(action))


BASE_CLASSES = (Env, Wrapper, ObservationWrapper, RewardWrapper, ActionWrapper)


class FourValueEnv(Wrapper):
    """Gives a Gymnasium env the interface with four values."""

    def __init__(self, env: Any) -> None:
        vars(self).update(_gymnasium_env=env, _next_seed=None)  # This gets past `__setattr__`.

    def __setattr__(self, name: str, value: Any) -> None:
        """Pass an assignment such as `env._max_episode_steps = 1000` on to the Gymnasium env.

        This object's own attributes, and any method that the script replaces, are set here.
        """
        if name in vars(self) or callable(value):
            vars(self)[name] = value
        else:
            self._gymnasium_env.set_wrapper_attr(name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "_gymnasium_env":  # It is not set yet, as during unpickling.
            raise AttributeError(name)
        if name in ("env", "unwrapped"):  # This is how scripts shed the time limit.
            return FourValueEnv(self._gymnasium_env.unwrapped)
        try:
            return self._gymnasium_env.get_wrapper_attr(name)
        except AttributeError:
            raise AttributeError(f"the stand-in for gym has no attribute {name!r}") from None

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Keep a seed for the next reset, which is where Gymnasium takes it."""
        self._next_seed = seed
        return [seed]

    def reset(self, **options: Any) -> Any:
        seed = options.get("seed", self._next_seed)
        self._next_seed = None
        return self._gymnasium_env.reset(seed=seed)[0]  # The observation, without the info.

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self._gymnasium_env.step(action)
        if truncated:
            info[TIME_LIMIT_KEY] = not terminated
        return observation, reward, terminated or truncated, info

    def render(self, *args: Any, **kwargs: Any) -> None:
        return None


def as_gymnasium_env(env: Any) -> Any:
    """Return an env in the form that Gymnasium's wrappers take, whichever form it has."""
    gymnasium = import_module("gymnasium")
    if isinstance(env, (gymnasium.Env, FourValueEnv)):
        return vars(env).get("_gymnasium_env", env)  # A `FourValueEnv` gives up the env inside.
    base_class: Any = gymnasium.Env

    class FiveValueEnv(base_class):  # type: ignore[misc]
        """Gives the script's own env, with its four values, the interface of Gymnasium."""

        observation_space = env.observation_space
        action_space = env.action_space

        def __getattr__(self, name: str) -> Any:
            return getattr(env, name)

        def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
            if seed is not None:
                env.seed(seed)
            return env.reset(), {}

        def step(self, action: Any) -> Any:
            observation, reward, done, info = env.step(action)
            truncated = info.get(TIME_LIMIT_KEY, False)
            return observation, reward, done and not truncated, truncated, info

    return FiveValueEnv()


class VectorEnv:
    """Stands in for Gym's vector envs, which reset a finished env within the same step."""

    def __init__(self, env_fns: Iterable[Callable[[], Any]], **options: Any) -> None:
        vector = import_module("gymnasium.vector")
        makers = [partial(_make_for_gymnasium, make) for make in env_fns]
        self._envs = vector.SyncVectorEnv(makers, autoreset_mode="SameStep")

    def __getattr__(self, name: str) -> Any:
        if name == "_envs":  # It is not set yet, as during unpickling.
            raise AttributeError(name)
        return getattr(self._envs, name)

    def reset(self, **options: Any) -> Any:
        observations, info = self._envs.reset(**options)
        if SETTINGS.four_values:
            return observations
        return observations, info

    def step(self, actions: Any) -> Any:
        """Step every env, and report the endings in the way that the script's Gym did."""
        observations, rewards, terminated, truncated, info = self._envs.step(actions)
        done = terminated | truncated
        env_infos: list[dict[str, Any]] = [{} for _ in done]
        for index in done.nonzero()[0]:
            env_infos[index] = _info_of_ending(info, index, terminated[index])
        if SETTINGS.four_values:
            return observations, rewards, done, env_infos
        if done.any():
            info["final_observation"] = info["final_obs"]
            info["final_info"] = [env_info or None for env_info in env_infos]
        return observations, rewards, terminated, truncated, info


def _make_for_gymnasium(make: Callable[[], Any]) -> Any:
    return as_gymnasium_env(make())


def _info_of_ending(vector_info: dict[str, Any], index: int, is_terminated: bool) -> dict[str, Any]:
    """Return Gym's info for one env whose episode ended, from Gymnasium's info for all of them."""
    info: dict[str, Any] = {}
    statistics = vector_info["final_info"].get("episode")
    if statistics:
        info["episode"] = {name: values[index] for name, values in statistics.items()}
    info["terminal_observation"] = vector_info["final_obs"][index]
    info[TIME_LIMIT_KEY] = not is_terminated
    return info
