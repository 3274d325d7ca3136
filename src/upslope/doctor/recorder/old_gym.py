"""Stands in for the package `gym`, over Gymnasium, where `gym` itself is not installed.

Each `gym` module is a copy of Gymnasium's of the same name, with what old scripts need put back.
Up to version 0.25, Gym's `step` returned *four values*, with a single `done`, and its `reset` only
the observation. The settings say whether the script expects that.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

from .events import Asides
from .old_gym_envs import BASE_CLASSES, Env, FourValueEnv, VectorEnv, as_gymnasium_env
from .recording import current
from .settings import SETTINGS

_RENAMED_WRAPPERS = {
    "FrameStack": "FrameStackObservation",
    "GrayScaleObservation": "GrayscaleObservation",
}
"""Gymnasium's names for them, by Gym's."""
_VIDEO_WRAPPERS = ("Monitor", "RecordVideo")


def install() -> None:
    """Add the stand-in as the last place that an import looks in, so that a real `gym` wins."""
    sys.meta_path.append(_Importer())


class _Importer:
    """Finds and loads `gym` and its submodules, for Python's import system."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Some libraries import `gym` only to learn whether it is installed. So the stand-in is
        # offered only if the script's own source imports `gym`.
        if name.partition(".")[0] != "gym" or not SETTINGS.imports_gym:
            return None
        if not importlib.util.find_spec("gymnasium") or _counterpart(name) is None:
            return None
        return importlib.util.spec_from_loader(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        """Return a new module with all the names of its counterpart in Gymnasium."""
        module = ModuleType(spec.name)
        for name, value in vars(_counterpart(spec.name)).items():
            if not name.startswith("__"):
                setattr(module, name, value)
        return module

    def exec_module(self, module: Any) -> None:
        """Give a module what Gym's had, and Gymnasium's lacks or does otherwise."""
        name = module.__name__
        if name in ("gym", "gym.core") and SETTINGS.four_values:
            for base_class in BASE_CLASSES:
                setattr(module, base_class.__name__, base_class)
        if name == "gym":
            _complete_package(module)
        elif name.startswith("gym.wrappers"):
            _add_wrappers(module)
        elif name == "gym.vector":
            module.SyncVectorEnv = module.AsyncVectorEnv = VectorEnv
            module.make = _make_vector_env
        elif name == "gym.utils.seeding" and SETTINGS.four_values:
            module.np_random = _make_old_generator


def _counterpart(name: str) -> Any:
    """Import Gymnasium's module for one of Gym's, or return None if there is none."""
    if name.startswith("gym.wrappers."):  # Gym had a module for each wrapper.
        name = "gym.wrappers"
    try:
        return importlib.import_module("gymnasium" + name[len("gym") :])
    except ModuleNotFoundError:
        return None


def _complete_package(gym: Any) -> None:
    """Finish the top-level module, and note in the trace that the stand-in is in use.

    The note is an `Asides` event, which holds facts about the run as a whole. It says how many
    values the stand-in's `step` returns.
    """
    if SETTINGS.four_values:
        gym.__version__ = "0.21.0"
        current().add(Asides(stand_in_values=4))
    else:
        gym.__version__ = "0.26.2"
        current().add(Asides(stand_in_values=5))
    _restore_old_attributes(_counterpart("gym"))
    gym.make = _make
    for submodule in ("wrappers", "vector", "utils.seeding"):
        importlib.import_module(f"gym.{submodule}")


def _restore_old_attributes(gymnasium: Any) -> None:
    """Change Gymnasium's own classes where scripts rely on how Gym's behaved."""
    sample = gymnasium.spaces.Discrete.sample

    def sample_python_int(*args: Any, **kwargs: Any) -> int:
        return int(sample(*args, **kwargs))

    def get_from_inner_env(wrapper: Any, name: str) -> Any:
        """Look up a public attribute on the env inside, as Gym's wrappers did."""
        if name == "env" or name.startswith("_"):
            raise AttributeError(f"the stand-in for gym has no attribute {name!r}")
        return getattr(wrapper.env, name)

    gymnasium.spaces.Discrete.sample = sample_python_int
    gymnasium.Wrapper.__getattr__ = get_from_inner_env
    gymnasium.Env.reward_range = Env.reward_range
    vars(gymnasium.logger).update(DEBUG=10, INFO=20, DISABLED=50, set_level=lambda _: None)


def _make_old_generator(seed: int | None = None) -> tuple[Any, int | None]:
    """Stand in for `seeding.np_random`, which returns a generator and its seed.

    Gym's generator had the methods of a `RandomState`, and in its last years `integers` too.
    """
    from numpy.random import RandomState

    class Generator(RandomState):
        integers = RandomState.randint

    return Generator(seed), seed


def _add_wrappers(module: ModuleType) -> None:
    """Give a module Gymnasium's wrappers, under Gym's names too. Those for video do nothing."""
    wrappers = _counterpart("gym.wrappers")
    # This maps each wrapper's name in Gym to its name in Gymnasium. Most are the same.
    new_names = {name: name for name, value in vars(wrappers).items() if isinstance(value, type)}
    new_names.update(_RENAMED_WRAPPERS)
    for old_name, new_name in new_names.items():
        wrapper: Any = getattr(wrappers, new_name, None)
        if SETTINGS.four_values:
            wrapper = _for_four_values(wrapper)
        setattr(module, old_name, wrapper)
    for name in _VIDEO_WRAPPERS:
        setattr(module, name, _leave_unwrapped)


def _for_four_values(wrapper: Callable[..., Any]) -> Callable[..., FourValueEnv]:
    """Adapt one of Gymnasium's wrappers to take, and to give, an env with four values."""

    def wrap(env: Any, *args: Any, **kwargs: Any) -> FourValueEnv:
        return FourValueEnv(wrapper(as_gymnasium_env(env), *args, **kwargs))

    return wrap


def _leave_unwrapped(env: Any, *args: Any, **kwargs: Any) -> Any:
    return env


def _make_vector_env(id: str, num_envs: int = 1, **options: Any) -> VectorEnv:
    """Stand in for `gym.vector.make`. Its other options are ignored."""
    return VectorEnv([lambda: _make(id)] * num_envs)


def _make(id: str, **options: Any) -> Any:
    """Stand in for `gym.make`. A version that Gymnasium has dropped becomes its newest."""
    gymnasium = _counterpart("gym")
    options.pop("new_step_api", None)
    if id not in gymnasium.registry:
        with suppress(ImportError):
            importlib.import_module("ale_py")  # This registers the Atari games.
    if id not in gymnasium.registry and "-v" in id:
        id = id.rpartition("-v")[0]  # Given no version, Gymnasium makes the newest.
    if not SETTINGS.four_values:
        return gymnasium.make(id, **options)

    spec = gymnasium.registry.get(id)
    creator = getattr(spec, "entry_point", None)
    if isinstance(creator, str):
        creator = gymnasium.envs.registration.load_env_creator(creator)
    is_scripts_own = isinstance(creator, type) and issubclass(creator, Env)
    if is_scripts_own:
        return _make_scripts_own_env(creator, spec, options)
    return FourValueEnv(gymnasium.make(id, **options))


def _make_scripts_own_env(env_class: Any, spec: Any, options: dict[str, Any]) -> Any:
    """Make a four-value env that the script has registered, which Gymnasium would refuse."""
    env = env_class(**{**spec.kwargs, **options})
    env.spec = spec
    if not spec.max_episode_steps:
        return env
    time_limit = _counterpart("gym").wrappers.TimeLimit
    return FourValueEnv(time_limit(as_gymnasium_env(env), spec.max_episode_steps))
