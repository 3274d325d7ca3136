"""Resolves an env's id, name, class or factory to a function that makes it."""

import inspect
import pickle
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from upslope.config.run import Wrapper
from upslope.credentials import remember_secrets, withheld_options
from upslope.envs import atari
from upslope.envs.imports import import_named
from upslope.envs.normalizers import normalizer_fault
from upslope.envs.old_gym import OldGymWrapper
from upslope.envs.options import own_copy
from upslope.envs.validation import refuse_other_interfaces
from upslope.envs.wrapping import find_wrapper, wrapped
from upslope.errors import InputError, TrainingWarning, did_you_mean, sparing_our_warnings

EnvLike = str | Callable[..., Any]

_NO = ("false", "f", "no", "n", "off", "0", "none", "null", "disable", "disabled")
_NUMBER = re.compile(r"[-+]?([\d.]*\d ?%?|inf|infinity|nan)", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class EnvSource:
    label: str
    """For messages."""
    make: Callable[[int], Any]
    """Makes one env, or a vector env. Where the number of copies can be chosen, it is this."""
    vector: bool = False
    """Whether `make` is known to make all the copies at once."""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """For Atari, which stacks its own frames."""
    creator: Any = None
    """The class or function that gets the env's options, or an id's entry point."""
    registered: dict[str, Any] = field(default_factory=dict)
    """The options that an id gives it."""
    warning: str | None = None

    def defaults(self) -> dict[str, Any]:
        """Of the env's options, as far as its signature tells."""
        own: dict[str, Any] = {}
        with suppress(Exception):  # Making the env will say what is wrong with it.
            named = isinstance(self.creator, str)
            signature = inspect.signature(load_env_creator(self.creator) if named else self.creator)
            own = {name: each.default for name, each in signature.parameters.items()}
        return own | self.registered


def find_env(
    env: EnvLike,
    options: dict[str, Any],
    preprocessing: dict[str, Any] | None = None,
    scoring: bool = False,
    wrappers: Sequence[Wrapper] = (),
    has_begun: bool = False,
) -> EnvSource:
    """Resolve a Gymnasium id, `module:name`, `file.py:name`, a class or a factory.

    `preprocessing` applies to an Atari id. For `scoring`, each copy must take a seed of its own.
    An env with a running normalizer is refused when it is made, unless its run `has_begun`.
    """
    require_secrets(options)
    source = _unwrapped(env, options, preprocessing or {}, scoring, scoring or bool(wrappers))
    wraps = list(map(find_wrapper, wrappers))

    def make(count: int) -> Any:
        with sparing_our_warnings():
            made = source.make(count)
            if wraps:
                made = wrapped(made, wraps, source.label)
        if fault := normalizer_fault(made):
            message = f"{source.label} is wrapped in {fault}."
            if not has_begun:
                with suppress(Exception):
                    made.close()
                raise InputError(message)
            warnings.warn(message, TrainingWarning, stacklevel=1)
        return made

    return replace(source, make=make)


def require_secrets(options: dict[str, Any]) -> None:
    """Refuse options that were recorded without their secrets. Later messages leave out the secrets
    of options that pass."""
    for name in withheld_options(options):
        raise InputError(
            f"The env option {name!r} holds a key or a password, which is never stored. Give it "
            f"again: --env-option {name}=..., or in Python, in env_options with the others."
        )
    remember_secrets(options)


def _unwrapped(
    env: EnvLike,
    options: dict[str, Any],
    preprocessing: dict[str, Any],
    scoring: bool,
    single: bool,
) -> EnvSource:
    """`single` passes over an id's native vector env."""
    if not isinstance(env, str):
        refuse_other_interfaces(env, "The env is")
        if isinstance(env, gymnasium.Env | VectorEnv) or not callable(env):
            raise InputError(
                f"The env is {env!r:.100}, but Upslope has to make its own copies. Give a "
                "Gymnasium id, an env class, or a function that makes a new env each time."
            )
        inner = env.func if isinstance(env, partial) else env
        label = getattr(inner, "__name__", type(env).__name__)
        return EnvSource(label=label, make=lambda _: env(**own_copy(options)), creator=env)

    name = label = env.strip()
    if ":" in name[1:]:
        named = import_named(name)
        location, label = name.rpartition(":")[0], named.member
        if callable(factory := getattr(named.module, label, None)):
            return EnvSource(
                label=label, make=lambda _: factory(**own_copy(options)), creator=factory
            )
        if label not in gymnasium.registry:
            raise InputError(
                f"{location} has no class or function {label!r}, and registers no such id."
                + did_you_mean(label, [*named.callables, *gymnasium.registry])
            )
    elif name.endswith(".py"):
        raise InputError(f"Say which env in the file to use, as in {name}:MyEnv.")

    spec = _spec(label)
    if not atari.is_game(spec, options):
        source = _registered(label, spec, options, single)
        return replace(source, creator=spec.entry_point, registered=spec.kwargs)
    options = atari.game_options(spec, preprocessing, options, scoring)
    used = {key: options[key] for key in atari.PREPROCESSING}
    make = partial(atari.make_games, **options)
    return EnvSource(
        label=label,
        make=make,
        vector=True,
        preprocessing=used,
        registered=atari.DEFAULTS,
        warning=atari.warning_for(options),
    )


def check_options(
    env: EnvLike, options: dict[str, Any], trained_with: dict[str, Any] | None = None
) -> None:
    """Refuse a text option whose default is a truth value or a number, unless the run was
    `trained_with` that same text."""
    for name, value in options.items():
        if not isinstance(value, str) or value == (trained_with or {}).get(name):
            continue
        says_no, is_number = value.strip().lower() in _NO, _NUMBER.fullmatch(value.strip())
        default = find_env(env, options).defaults().get(name) if says_no or is_number else None
        if says_no and isinstance(default, bool):
            raise InputError(
                f"The env option {name} is the text {value!r}, which Python counts as true. "
                f"Write {name}=false, with no quotes, or in Python, False."
            )
        if is_number and type(default) in (int, float):
            raise InputError(
                f"The env option {name} is the text {value!r}, but its default is the number "
                f"{default}. Write it as Python would, such as 10, 0.1, or 1e999 for infinity."
            )


def _spec(env_id: str) -> EnvSpec:
    if env_id not in gymnasium.registry:
        atari.register_games(env_id)
    if env_id not in gymnasium.registry:
        advice = _suggest_id(env_id) or " If a package registers it, write PACKAGE:ID."
        raise InputError(f"There is no env {env_id!r}.{advice}")
    return gymnasium.registry[env_id]


def _registered(label: str, spec: EnvSpec, options: dict[str, Any], single: bool) -> EnvSource:
    entry = spec.entry_point
    # Extra wrappers and these options need `gymnasium.make`, so skip the native vector env.
    plain = spec.additional_wrappers or {"max_episode_steps", "obs_type"} & {*options} or single
    if entry is None or (spec.vector_entry_point is not None and not plain):
        return EnvSource(
            label=label,
            make=lambda count: gymnasium.make_vec(spec, count, **own_copy(options)),
            vector=True,
        )

    def make(_: int) -> Any:
        creator = load_env_creator(entry) if isinstance(entry, str) else entry

        def modernized(**arguments: Any) -> Any:
            env = creator(**arguments)
            return OldGymWrapper(env) if isinstance(env, gymnasium.Env) else env

        if hasattr(creator, "metadata"):  # `make` looks there for render modes.
            vars(modernized).update(metadata=creator.metadata)
        return gymnasium.make(replace(spec, entry_point=modernized), **own_copy(options))

    return EnvSource(label=label, make=make)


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


def registrations() -> dict[str, bytes]:
    pickled = {}
    for env_id, spec in gymnasium.registry.items():
        with suppress(Exception):  # One that cannot travel matters only if it is made.
            pickled[env_id] = cloudpickle.dumps(spec)
    return pickled


def register(registrations: dict[str, bytes]) -> None:
    for env_id, pickled in registrations.items():
        if env_id not in gymnasium.registry:
            with suppress(Exception):
                gymnasium.registry[env_id] = pickle.loads(pickled)
