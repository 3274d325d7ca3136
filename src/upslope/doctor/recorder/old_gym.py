"""A stand-in for `gym`, over Gymnasium, for where `gym` itself is not installed."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import types
from contextlib import suppress
from typing import Any

from .events import Asides
from .recording import current
from .settings import SETTINGS

_RENAMED_WRAPPERS = {
    "FrameStack": "FrameStackObservation",
    "GrayScaleObservation": "GrayscaleObservation",
}
_VIDEO_WRAPPERS = ("Monitor", "RecordVideo")


class _Finder:
    """Last on the search path, so that a real `gym` wins."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        # Libraries look for `gym` to learn whether it is there. Only the script's need counts.
        if name.partition(".")[0] != "gym" or not SETTINGS.imports_gym:
            return None
        if not importlib.util.find_spec("gymnasium") or _real(name) is None:
            return None
        return importlib.util.spec_from_loader(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> types.ModuleType:
        module = types.ModuleType(spec.name)
        real = vars(_real(spec.name))
        vars(module).update({key: value for key, value in real.items() if key[:2] != "__"})
        return module

    def exec_module(self, module: Any) -> None:
        name, four_values = module.__name__, SETTINGS.four_values
        if four_values and name in ("gym", "gym.core"):
            vars(module).update({cls.__name__: cls for cls in _OLD_CLASSES})
        if name.startswith("gym.wrappers"):
            _add_wrappers(module)
        elif name == "gym.vector":
            module.SyncVectorEnv = module.AsyncVectorEnv = _VectorEnv
            module.make = lambda id, num_envs=1, **_: _VectorEnv([lambda: _make(id)] * num_envs)
        elif name == "gym.utils.seeding" and four_values:
            module.np_random = _old_generator
        elif name == "gym":
            current().add(Asides(stand_in_values=4 if four_values else 5))
            _add_old_attributes()
            module.__version__ = "0.21.0" if four_values else "0.26.2"
            module.make = _make
            for part in ("wrappers", "vector", "utils.seeding"):
                importlib.import_module(f"gym.{part}")


def install() -> None:
    sys.meta_path.append(_Finder())


def _real(name: str) -> Any:
    """Gym had a module for each wrapper."""
    name = "gym.wrappers" if name.startswith("gym.wrappers.") else name
    with suppress(ModuleNotFoundError):
        return importlib.import_module("gymnasium" + name[len("gym") :])


def _add_old_attributes() -> None:
    gymnasium = _real("gym")

    def forward(wrapper: Any, name: str) -> Any:
        if name == "env" or name.startswith("_"):
            raise AttributeError(f"the stand-in for gym has no attribute {name!r}")
        return getattr(wrapper.env, name)

    gymnasium.Wrapper.__getattr__ = forward
    gymnasium.Env.reward_range = Env.reward_range
    sample = gymnasium.spaces.Discrete.sample
    gymnasium.spaces.Discrete.sample = lambda *args, **kwargs: int(sample(*args, **kwargs))
    vars(gymnasium.logger).update(DEBUG=10, INFO=20, DISABLED=50, set_level=lambda _: None)


def _old_generator(seed: Any = None) -> Any:
    """Gym's had the methods of a `RandomState`, and in its last years `integers` too."""
    from numpy.random import RandomState

    class Generator(RandomState):
        integers = RandomState.randint

    return Generator(seed), seed


def _add_wrappers(module: Any) -> None:
    def for_four_values(wrapper: Any) -> Any:
        return lambda env, *args, **kwargs: _FourValues(wrapper(_modern(env), *args, **kwargs))

    real = _real("gym.wrappers")
    names = {name: name for name, value in vars(real).items() if isinstance(value, type)}
    for old, new in {**names, **_RENAMED_WRAPPERS}.items():
        wrapper = getattr(real, new, None)
        setattr(module, old, for_four_values(wrapper) if SETTINGS.four_values else wrapper)
    vars(module).update(dict.fromkeys(_VIDEO_WRAPPERS, lambda env, *_, **__: env))


def _make(id: str, **options: Any) -> Any:
    gymnasium = _real("gym")
    options.pop("new_step_api", None)
    if id not in gymnasium.registry:
        with suppress(ImportError):
            importlib.import_module("ale_py")
    if id not in gymnasium.registry and "-v" in id:
        id = id.rpartition("-v")[0]  # Gymnasium then takes its newest version.
    if not SETTINGS.four_values:
        return gymnasium.make(id, **options)
    spec = gymnasium.registry.get(id)
    creator = spec and spec.entry_point
    if isinstance(creator, str):
        creator = gymnasium.envs.registration.load_env_creator(creator)
    if isinstance(creator, type) and issubclass(creator, Env):  # The script registered it.
        env = creator(**{**spec.kwargs, **options})
        env.spec, limit = spec, spec.max_episode_steps
        return _FourValues(gymnasium.wrappers.TimeLimit(_modern(env), limit)) if limit else env
    return _FourValues(gymnasium.make(id, **options))


def _modern(env: Any) -> Any:
    """The same env, for Gymnasium's wrappers."""
    base: Any = _real("gym").Env
    if isinstance(env, (base, _FourValues)):
        return vars(env).get("_modern", env)

    class FiveValues(base):  # type: ignore[misc]
        observation_space, action_space = env.observation_space, env.action_space

        def __getattr__(self, name: str) -> Any:
            return getattr(env, name)

        def reset(self, *, seed: Any = None, options: Any = None) -> Any:
            if seed is not None:
                env.seed(seed)
            return env.reset(), {}

        def step(self, action: Any) -> Any:
            observation, reward, done, info = env.step(action)
            truncated = info.get("TimeLimit.truncated", False)
            return observation, reward, done and not truncated, truncated, info

    return FiveValues()


class Env:
    metadata: Any = {}  # noqa: RUF012
    spec = None
    reward_range = -float("inf"), float("inf")

    @property
    def unwrapped(self) -> Any:
        return self

    def seed(self, seed: int | None = None) -> Any:
        return [seed]

    def render(self, *args: Any, **kwargs: Any) -> Any:
        return None

    def close(self) -> None:
        pass


class Wrapper:
    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        if name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, **options: Any) -> Any:
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        return self.env.step(action)


class ObservationWrapper(Wrapper):
    def reset(self, **options: Any) -> Any:
        return self.observation(self.env.reset(**options))

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        return (self.observation(observation), *rest)


class RewardWrapper(Wrapper):
    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        return (observation, self.reward(reward), *rest)


class ActionWrapper(Wrapper):
    def step(self, action: Any) -> Any:
        return self.env.step(self.action(action))


_OLD_CLASSES = (Env, Wrapper, ObservationWrapper, RewardWrapper, ActionWrapper)


class _FourValues(Wrapper):
    def __init__(self, env: Any) -> None:
        vars(self).update(_modern=env, _seed=None)

    def __setattr__(self, name: str, value: Any) -> None:
        """As for `env._max_episode_steps = 1000`."""
        if name in vars(self) or callable(value):
            vars(self)[name] = value
        else:
            self._modern.set_wrapper_attr(name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "_modern":
            raise AttributeError(name)
        if name in ("env", "unwrapped"):  # How scripts shed the time limit.
            return _FourValues(self._modern.unwrapped)
        try:
            return self._modern.get_wrapper_attr(name)
        except AttributeError:
            raise AttributeError(f"the stand-in for gym has no attribute {name!r}") from None

    def seed(self, seed: Any = None) -> Any:
        self._seed = seed
        return [seed]

    def reset(self, **options: Any) -> Any:
        seed, self._seed = options.get("seed", self._seed), None
        return self._modern.reset(seed=seed)[0]

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self._modern.step(action)
        if truncated:
            info["TimeLimit.truncated"] = not terminated
        return observation, reward, terminated or truncated, info

    def render(self, *args: Any, **kwargs: Any) -> None:
        return None


class _VectorEnv:
    """Gym's vector envs reset a finished copy within the same step."""

    def __init__(self, env_fns: Any, **_: Any) -> None:
        vector = _real("gym.vector")
        makers = [lambda make=make: _modern(make()) for make in env_fns]
        self._envs = vector.SyncVectorEnv(makers, autoreset_mode="SameStep")

    def __getattr__(self, name: str) -> Any:
        if name == "_envs":
            raise AttributeError(name)
        return getattr(self._envs, name)

    def reset(self, **options: Any) -> Any:
        result = self._envs.reset(**options)
        return result[0] if SETTINGS.four_values else result

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, info = self._envs.step(actions)
        done, finals = terminated | truncated, info.get("final_obs")
        infos: list[dict[str, Any]] = [{} for _ in done]
        for index in done.nonzero()[0]:
            ending = info["final_info"].get("episode")
            if ending:
                infos[index]["episode"] = {key: each[index] for key, each in ending.items()}
            infos[index]["terminal_observation"] = finals[index]
            infos[index]["TimeLimit.truncated"] = not terminated[index]
        if SETTINGS.four_values:
            return observations, rewards, done, infos
        if done.any():
            info.update(final_observation=finals, final_info=[each or None for each in infos])
        return observations, rewards, terminated, truncated, info
