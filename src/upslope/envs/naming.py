"""From what a user calls an env to a way of making it."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from upslope.envs.checks import refusing
from upslope.errors import InputError, did_you_mean

EnvLike = str | Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class EnvSource:
    label: str
    """For messages."""
    name: str | None
    """Finds the env again from any folder. None for a Python object."""
    make: Callable[[], Any]
    make_native: Callable[[int], Any] | None = None
    """Makes the env's own vector form, if it has one, with that many copies."""


def find_env(env: EnvLike, options: dict[str, Any]) -> EnvSource:
    """Resolve a Gymnasium id, `module:name`, `file.py:name`, a class or a factory."""
    if isinstance(env, str):
        return _named(env.strip(), options)
    if isinstance(env, gymnasium.Env | VectorEnv) or not callable(env):
        raise InputError(
            f"The env is {env!r:.100}, but Upslope has to make its own copies. Give a Gymnasium "
            "id, an env class, or a function that makes a new env each time."
        )
    label = getattr(env.func if isinstance(env, partial) else env, "__name__", type(env).__name__)
    return EnvSource(label=label, name=None, make=partial(env, **options))


def _named(name: str, options: dict[str, Any]) -> EnvSource:
    location, _, member = name.rpartition(":")
    if not location:
        if member.endswith(".py"):
            raise InputError(f"Say which env in the file to use, as in {member}:MyEnv.")
        return _registered(member, name, options)
    if location.endswith(".py"):
        path = Path(location).expanduser().resolve()
        if not path.is_file():
            raise InputError(f"There is no file {path}. Check the path before the colon.")
        name = f"{path}:{member}"
        with refusing(f"Importing {location} failed"):
            module = _import_file(path, path.read_bytes())
    else:
        with refusing(f"Importing {location} failed"):
            module = importlib.import_module(location)
    if callable(factory := getattr(module, member, None)):
        return EnvSource(label=member, name=name, make=partial(factory, **options))
    if member in gymnasium.registry:
        return _registered(member, name, options)
    members = [key for key, value in vars(module).items() if callable(value)]
    raise InputError(
        f"{location} has no class or function {member!r}, and registers no such id."
        + did_you_mean(member, [*members, *gymnasium.registry])
    )


def _registered(env_id: str, name: str, options: dict[str, Any]) -> EnvSource:
    spec = gymnasium.registry.get(env_id)
    if spec is None:
        advice = _suggest_id(env_id) or " If a package registers it, write PACKAGE:ID."
        raise InputError(f"There is no env {env_id!r}.{advice}")
    make_plain = partial(gymnasium.make, spec, **options)
    make_native = partial(gymnasium.make_vec, spec, **options)
    if spec.entry_point is None:
        return EnvSource(label=env_id, name=name, make=make_native, make_native=make_native)
    # gymnasium.make applies these as wrappers. A vector form lacks them, or has its own rules.
    wrapped = spec.additional_wrappers or "max_episode_steps" in options
    if wrapped or spec.vector_entry_point is None:
        return EnvSource(label=env_id, name=name, make=make_plain)
    return EnvSource(label=env_id, name=name, make=make_plain, make_native=make_native)


def _suggest_id(env_id: str) -> str:
    """Prefer the newest version of the same env, which spelling alone would not."""
    family = env_id.casefold().rsplit("-v", 1)[0]
    relatives = [
        spec
        for spec in gymnasium.registry.values()
        if spec.id.casefold().rsplit("-v", 1)[0] == family
    ]
    if not relatives:
        return did_you_mean(env_id, gymnasium.registry, cutoff=0.75)
    best = max(
        relatives, key=lambda spec: (spec.id.casefold() == env_id.casefold(), spec.version or 0)
    )
    return f" Did you mean {best.id!r}?"


@cache
def _import_file(path: Path, source: bytes) -> ModuleType:
    """Run the file as a module, again only after an edit. It sees its neighbours, as scripts do."""
    sys.path.insert(0, str(path.parent))
    module = ModuleType(f"_upslope_env_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(source, path, "exec"), vars(module))
    return module
