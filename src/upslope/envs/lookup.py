"""Resolves an env's id, name, class or factory to a function that makes it.

An id is a key of Gymnasium's registry, such as `CartPole-v1`. Its *native vector env* is a class
that it may register beside the single env, which steps all the copies at once.
"""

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
"""A Gymnasium id, `module:name`, `file.py:name`, a class or a factory."""

_WORDS_FOR_NO = ("false", "f", "no", "n", "off", "0", "none", "null", "disable", "disabled")
_NUMBER = re.compile(r"[-+]?([\d.]*\d ?%?|inf|infinity|nan)", re.IGNORECASE)
"""Matches text that was probably meant as a number, such as `010`, `5%` or `inf`."""


@dataclass(frozen=True, kw_only=True)
class EnvSource:
    """An env that has been found, and the means to make it with its options and wrappers."""

    label: str
    """The env's name in messages."""
    make: Callable[[int], Any]
    """Makes one env, or a vector env. It takes the number of copies that is wanted, and ignores it
    unless `vector` is true."""
    vector: bool = False
    """Whether `make` is known to make all the copies at once."""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """For Atari, which stacks its own frames: the options that decide what a policy sees."""
    creator: Any = None
    """The class or function that gets the env's options, or an id's entry point."""
    registered: dict[str, Any] = field(default_factory=dict)
    """The options that an id gives to its creator."""
    warning: str | None = None
    """Something to tell the user about the options."""

    def defaults(self) -> dict[str, Any]:
        """Return the default of each of the env's options, as far as its signature and id tell."""
        defaults = {}
        with suppress(Exception):  # Making the env will say what is wrong with it.
            signature = inspect.signature(_load_creator(self.creator))
            for name, parameter in signature.parameters.items():
                defaults[name] = parameter.default
        return defaults | self.registered


def find_env(
    env: EnvLike,
    options: dict[str, Any],
    preprocessing: dict[str, Any] | None = None,
    scoring: bool = False,
    wrappers: Sequence[Wrapper] = (),
    has_begun: bool = False,
) -> EnvSource:
    """Find an env and its wrappers, without making it yet.

    Args:
        env: A Gymnasium id, `module:name`, `file.py:name`, a class or a factory.
        options: The keyword arguments to make it with.
        preprocessing: The Atari options that a saved policy was trained with. Other envs ignore it.
        scoring: Whether it is for an evaluation, in which each copy must take a seed of its own.
        wrappers: What to put around each copy, innermost first.
        has_begun: Whether the run has begun. Before that, making an env that is wrapped in a
            running normalizer, such as `NormalizeReward`, raises an error. Later it only warns.
    """
    require_secrets(options)
    if isinstance(env, str):
        # A native vector env has no separate copies that could be seeded or wrapped one by one.
        prefer_single = scoring or bool(wrappers)
        source = _find_by_name(env.strip(), options, preprocessing or {}, scoring, prefer_single)
    else:
        source = _factory_source(env, _label_of_factory(env), options)
    wrap_functions = [find_wrapper(wrapper) for wrapper in wrappers]

    def make(count: int) -> Any:
        with sparing_our_warnings():
            made = source.make(count)
            if wrap_functions:
                made = wrapped(made, wrap_functions, source.label)
        _check_normalizers(made, source.label, has_begun)
        return made

    return replace(source, make=make)


def _check_normalizers(env: Any, label: str, has_begun: bool) -> None:
    """Close and refuse an env that has a running normalizer, or only warn if the run has begun."""
    fault = normalizer_fault(env)
    if not fault:
        return
    message = f"{label} is wrapped in {fault}."
    if not has_begun:
        with suppress(Exception):
            env.close()
        raise InputError(message)
    warnings.warn(message, TrainingWarning, stacklevel=1)


def _label_of_factory(factory: Any) -> str:
    """Return the name of a class or function that makes envs, and refuse any other object."""
    refuse_other_interfaces(factory, "The env is")
    if isinstance(factory, gymnasium.Env | VectorEnv) or not callable(factory):
        raise InputError(
            f"The env is {factory!r:.100}, but Upslope has to make its own copies. Give a "
            "Gymnasium id, an env class, or a function that makes a new env each time."
        )
    function = factory.func if isinstance(factory, partial) else factory
    return getattr(function, "__name__", type(factory).__name__)


def _factory_source(factory: Callable[..., Any], label: str, options: dict[str, Any]) -> EnvSource:
    """Return the source that calls a class or a function, each time with a copy of the options."""
    return EnvSource(label=label, make=lambda _: factory(**own_copy(options)), creator=factory)


def _find_by_name(
    name: str,
    options: dict[str, Any],
    preprocessing: dict[str, Any],
    scoring: bool,
    prefer_single: bool,
) -> EnvSource:
    """Find the env that a string names, which can take three forms.

    - An id, such as `CartPole-v1`.
    - A class or a function in a module or a file, such as `maze.py:Maze`.
    - An id that is registered by importing a module or a file, such as `mazes:Maze-v0`.

    With `prefer_single`, an id's single env is made even if it has a native vector env too. The
    other arguments are those of `find_env`.
    """
    env_id = name
    if ":" in name[1:]:  # A colon at the very start has no module before it.
        named = import_named(name)
        factory = getattr(named.module, named.member, None)
        if callable(factory):
            return _factory_source(factory, named.member, options)
        env_id = named.member  # Importing the module may have registered it.
        if env_id not in gymnasium.registry:
            location = name.rpartition(":")[0]
            raise InputError(
                f"{location} has no class or function {env_id!r}, and registers no such id."
                + did_you_mean(env_id, [*named.callables, *gymnasium.registry])
            )
    elif name.endswith(".py"):
        raise InputError(f"Say which env in the file to use, as in {name}:MyEnv.")

    spec = _find_spec(env_id)
    if atari.is_game(spec, options):
        return _atari_source(env_id, atari.game_options(spec, preprocessing, options, scoring))
    return _registered_source(env_id, spec, options, prefer_single)


def _find_spec(env_id: str) -> EnvSpec:
    """Return an id's entry in Gymnasium's registry. Raises `InputError` if it has none."""
    if env_id not in gymnasium.registry:
        atari.register_games(env_id)
    if env_id not in gymnasium.registry:
        advice = _suggest_id(env_id) or " If a package registers it, write PACKAGE:ID."
        raise InputError(f"There is no env {env_id!r}.{advice}")
    return gymnasium.registry[env_id]


def _suggest_id(env_id: str) -> str:
    """Return " Did you mean ...?" for an unknown id, or "" if no id is like it.

    The best suggestion is the same id with other capitals, and the next best is the newest version
    of the same env. Only if the env has no version at all is an id of similar spelling suggested.
    """
    versions = []
    for spec in gymnasium.registry.values():
        if _unversioned(spec.id) == _unversioned(env_id):
            versions.append(spec)
    if not versions:
        return did_you_mean(env_id, gymnasium.registry, cutoff=0.75)

    def preference(spec: EnvSpec) -> tuple[bool, int]:
        differs_only_in_case = spec.id.casefold() == env_id.casefold()
        return differs_only_in_case, spec.version or 0

    return f" Did you mean {max(versions, key=preference).id!r}?"


def _unversioned(env_id: str) -> str:
    """Return "cartpole" for "CartPole-v1"."""
    return env_id.casefold().rsplit("-v", 1)[0]


def _atari_source(env_id: str, game_options: dict[str, Any]) -> EnvSource:
    """Return the source of an Atari game, which always comes as a vector env."""
    return EnvSource(
        label=env_id,
        make=partial(atari.make_games, **game_options),
        vector=True,
        preprocessing={name: game_options[name] for name in atari.PREPROCESSING},
        registered=atari.DEFAULTS,
        warning=atari.warning_for(game_options),
    )


def _registered_source(
    env_id: str, spec: EnvSpec, options: dict[str, Any], prefer_single: bool
) -> EnvSource:
    """Return the source of a registered id, which makes its native vector env where possible."""
    # Only `gymnasium.make` applies an id's extra wrappers, and knows these two options.
    needs_gymnasium_make = (
        spec.additional_wrappers or "max_episode_steps" in options or "obs_type" in options
    )
    wants_single = prefer_single or needs_gymnasium_make
    has_only_vector = spec.entry_point is None
    is_vector = has_only_vector or (spec.vector_entry_point is not None and not wants_single)

    def make(count: int) -> Any:
        if is_vector:
            return gymnasium.make_vec(spec, count, **own_copy(options))
        return gymnasium.make(_accepting_old_gym(spec), **own_copy(options))

    return EnvSource(
        label=env_id, make=make, vector=is_vector, creator=spec.entry_point, registered=spec.kwargs
    )


def _accepting_old_gym(spec: EnvSpec) -> EnvSpec:
    """Return a spec that puts its env in `OldGymWrapper`, beneath Gymnasium's own wrappers."""
    creator = _load_creator(spec.entry_point)

    def create_modernized(**arguments: Any) -> Any:
        env = creator(**arguments)
        if isinstance(env, gymnasium.Env):
            return OldGymWrapper(env)
        return env

    if hasattr(creator, "metadata"):  # `gymnasium.make` looks there for render modes.
        vars(create_modernized).update(metadata=creator.metadata)
    return replace(spec, entry_point=create_modernized)


def _load_creator(entry_point: Any) -> Any:
    """Return the class or function that an id's entry point is, or that it names."""
    if isinstance(entry_point, str):
        return load_env_creator(entry_point)
    return entry_point


def require_secrets(options: dict[str, Any]) -> None:
    """Refuse options that were recorded without their secrets, such as an API key.

    If the secrets are there, they are remembered, so that they can be removed from later messages.
    """
    withheld_names = withheld_options(options)
    if withheld_names:
        name = withheld_names[0]
        raise InputError(
            f"The env option {name!r} holds a key or a password, which is never stored. Give it "
            f"again: --env-option {name}=..., or in Python, in env_options with the others."
        )
    remember_secrets(options)


def check_options(
    env: EnvLike, options: dict[str, Any], trained_with: dict[str, Any] | None = None
) -> None:
    """Refuse an option that is text such as "no" or "5%", where its default is a bool or a number.

    `trained_with` has the options of an existing run. Text that the run was trained with is
    accepted, so that the run can still be used.
    """
    trained_with = trained_with or {}
    for name, value in options.items():
        if not isinstance(value, str) or value == trained_with.get(name):
            continue
        says_no = value.strip().lower() in _WORDS_FOR_NO
        looks_like_number = _NUMBER.fullmatch(value.strip())
        if not says_no and not looks_like_number:
            continue
        default = find_env(env, options).defaults().get(name)
        if says_no and isinstance(default, bool):
            raise InputError(
                f"The env option {name} is the text {value!r}, which Python counts as true. "
                f"Write {name}=false, with no quotes, or in Python, False."
            )
        if looks_like_number and type(default) in (int, float):
            raise InputError(
                f"The env option {name} is the text {value!r}, but its default is the number "
                f"{default}. Write it as Python would, such as 10, 0.1, or 1e999 for infinity."
            )


def registrations() -> dict[str, bytes]:
    """Pickle each entry of Gymnasium's registry, for `register` to load in another process."""
    pickled_specs = {}
    for env_id, spec in gymnasium.registry.items():
        with suppress(Exception):  # An entry that cannot be pickled matters only if it is used.
            pickled_specs[env_id] = cloudpickle.dumps(spec)
    return pickled_specs


def register(pickled_specs: dict[str, bytes]) -> None:
    """Add the ids from another process's `registrations` that this process does not have."""
    # Importing the env's package will register some of them a second time.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for env_id, pickled_spec in pickled_specs.items():
        if env_id not in gymnasium.registry:
            with suppress(Exception):  # An entry that cannot be loaded matters only if it is used.
                gymnasium.registry[env_id] = pickle.loads(pickled_spec)
