"""A run's settings, and how they record its env, its network and its initial policy.

Settings hold only what a file can: code is recorded by a name such as `file.py:MyEnv`, and a Python
object that has no such name is recorded as `UNNAMED`.
"""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from os import PathLike
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, field_validator

from upslope.config.algorithms import ALGORITHMS, AUTO, Algorithm, algorithm_named, name_of
from upslope.config.env_options import can_store
from upslope.config.foreign_names import advise_on_foreign_name
from upslope.config.goal import Goal
from upslope.config.validation import AnyCase, Number, Validated, Whole
from upslope.errors import InputError, did_you_mean, refusing
from upslope.files import absolute

Seed = Annotated[Whole, Field(ge=0, lt=2**63)]

Wrapper = str | Callable[[Any], Any]
"""A class or function that takes an env and returns one, or its name."""

MAX_WRAPPERS = 64

MAX_EPISODES = 10_000_000
"""The most episodes in one evaluation."""

_EVALUATIONS_IN_A_RUN = 10

UNNAMED = "(a Python object)"
"""Recorded in place of a Python object, so that a rerun asks for it and does not leave it out."""


class RunConfig(Validated):
    """A run's settings. `env` is None where the env is a Python object, which has no name."""

    algorithm: Algorithm
    env: str | None = None
    env_options: dict[str, Any] = Field(default_factory=dict)
    wrappers: tuple[str, ...] = ()
    steps: Annotated[
        Whole, Field(ge=1, description="Total env steps. The last rollout may go past it.")
    ] = 100_000
    seed: Annotated[Seed, Field(description="Seeds the weights, the actions and the envs.")] = 0
    device: Annotated[
        str,
        AnyCase,
        Field(
            description="`cpu`, `cuda` or `cuda:N`. `auto` uses a GPU for images or a big network."
        ),
    ] = "auto"
    backend: Annotated[
        Literal["auto", "fused", "autograd"],
        AnyCase,
        Field(description="`fused` (Numba) or `autograd` (PyTorch). `auto` prefers `fused`."),
    ] = "auto"
    network: Annotated[
        str | None, Field(description="A network of your own, as `file.py:name` or `module:name`.")
    ] = None
    init: Annotated[
        str | None,
        Field(
            description="A run folder or policy to start from, or a rule to imitate first, as "
            "`file.py:name`."
        ),
    ] = None
    eval_env: Annotated[
        str | None, Field(description="The env that evaluations play, if not the training's own.")
    ] = None
    eval_env_options: dict[str, Any] | None = None
    """None stands for `env_options`."""
    eval_every: Annotated[
        Whole,
        Field(
            ge=0,
            description="Steps between evaluations, which choose the best policy. 0 is off, or "
            "with an evaluation env, a tenth of `steps`.",
        ),
    ] = 0
    eval_episodes: Annotated[
        Whole, Field(ge=1, le=MAX_EPISODES, description="Episodes in each evaluation.")
    ] = 10
    metric: Annotated[
        str,
        StringConstraints(strip_whitespace=True),
        Field(
            description="The row's key that chooses the best policy, such as `info/fill_rate`. "
            "A leading `-` means that lower is better."
        ),
    ] = "return"
    stop_at: Annotated[
        Annotated[Number, Field(allow_inf_nan=False)] | None,
        Field(description="The run stops once the metric reaches this value."),
    ] = None
    ranks: Annotated[Whole, Field(ge=1)] | None = None
    """A record of how many processes `torchrun` started, if it started several."""

    @property
    def goal(self) -> Goal:
        """The metric that the run is judged by, and the value at which it stops."""
        return Goal.of(self.metric, self.stop_at, evaluates=self.eval_every > 0)

    @property
    def has_eval_env(self) -> bool:
        """Whether evaluations play an env of their own, or the same with options of their own."""
        return self.eval_env is not None or self.eval_env_options is not None

    def with_evaluations(self) -> Self:
        """Return the config with evaluations switched on, if it has an env for them."""
        if self.eval_every or not self.has_eval_env:
            return self
        return self.replace(eval_every=max(1, self.steps // _EVALUATIONS_IN_A_RUN))

    @property
    def has_goal(self) -> bool:
        """Whether the user has chosen a metric other than the return, or a value to stop at."""
        return self.metric != "return" or self.stop_at is not None

    @field_validator("algorithm", mode="before")
    @classmethod
    def _check_algorithm(cls, algorithm: Any) -> Any:
        if not isinstance(algorithm, tuple(ALGORITHMS.values())):
            raise ValueError("it should be settings, such as upslope.PPO() or upslope.A2C(lr=1e-3)")
        return algorithm

    @field_validator("wrappers", mode="before")
    @classmethod
    def _name_wrappers(cls, wrappers: Any) -> tuple[str, ...]:
        return tuple(_wrapper_name(wrapper) for wrapper in read_wrappers(wrappers))

    @classmethod
    def from_flat(cls, flat: Mapping[str, Any]) -> Self:
        """Build a config from one mapping that holds the run's settings beside its algorithm's,
        such as `{"algorithm": "ppo", "steps": 1000, "lr": 0.01}`."""
        cls._refuse_unknown(flat)
        run_settings = {}
        algorithm_settings = {}
        for name, value in flat.items():
            if name in cls.model_fields:
                run_settings[name] = value
            else:
                algorithm_settings[name] = value
        settings_class = algorithm_named(flat.get("algorithm", AUTO))
        run_settings["algorithm"] = settings_class(**algorithm_settings)
        return cls(**run_settings)

    def flat(self) -> dict[str, Any]:
        """Return the mapping that `from_flat` reads. The run's empty settings are left out."""
        flat = {}
        for name, value in self:
            if value not in (None, ()):
                flat[name] = value
        flat["algorithm"] = name_of(self.algorithm)
        flat.update(dict(self.algorithm))
        return flat

    @classmethod
    def _refuse_unknown(cls, names: Iterable[str]) -> None:
        """Raise `InputError` for a name that is no setting of a run, nor of any algorithm."""
        known = list(cls.model_fields)
        for settings_class in ALGORITHMS.values():
            known.extend(settings_class.model_fields)
        for name in names:
            if name in known:
                continue
            advice = advise_on_foreign_name(name) or did_you_mean(name, known)
            if not advice:
                advice = " `upslope train --help` lists them."
            raise InputError(f"There is no setting {name!r}.{advice}")


class EvalConfig(Validated):
    """An evaluation's settings."""

    episodes: Annotated[Whole, Field(ge=1, le=MAX_EPISODES)]
    seed: Seed


class TuneConfig(Validated):
    """The settings of `upslope tune` itself, as against those of the runs that it trains."""

    trials: Annotated[
        Whole, Field(ge=1, le=10_000, description="Trials in the whole study, with the defaults.")
    ] = 40
    confirm: Annotated[
        Whole,
        Field(ge=2, le=1000, description="Fresh seeds on which the winner meets the defaults."),
    ] = 5
    jobs: Annotated[
        Annotated[Whole, Field(ge=1, le=256)] | None, Field(description="Trials to run at a time.")
    ] = None


class AdaptConfig(Validated):
    """The numbers that `adapt` takes."""

    actions: Annotated[Whole, Field(ge=1, lt=2**31)] = 1
    max_steps: Annotated[Whole, Field(ge=1)] | None = None


class CompiledConfig(Validated):
    """The numbers that `compiled` takes."""

    state_size: Annotated[Whole, Field(ge=0, le=2**24)] = 0
    max_steps: Annotated[Whole, Field(ge=1)] | None = None


def recordable(
    config: RunConfig, env: object, network: object, init: object, eval_env: object
) -> RunConfig:
    """Return the config as it is saved, with the envs, the network and `init` that the user gave.

    Paths become absolute. The env becomes None if it is a Python object, or if one of its options
    is. Any other Python object becomes `UNNAMED`.
    """
    config = config.replace(env_options=_recordable_options(config.env_options))
    if config.eval_env_options is not None:
        config = config.replace(eval_env_options=_recordable_options(config.eval_env_options))

    env_name = None
    if isinstance(env, str) and not unnamed_options(config.env_options):
        env_name = absolute_name(env)
    return config.replace(
        env=env_name,
        eval_env=_code_name(eval_env),
        network=_code_name(network),
        init=_init_name(init),
        wrappers=absolute_wrappers(config.wrappers),
    )


def _recordable_options(options: dict[str, Any]) -> dict[str, Any]:
    recorded = {}
    for name, value in options.items():
        if can_store({name: value}):
            recorded[name] = deepcopy(value)  # The env may change a list that it is given.
        else:
            recorded[name] = UNNAMED
    return recorded


def _code_name(code: object) -> str | None:
    """Return what the settings record for a network or an evaluation env."""
    if code is None:
        return None
    if isinstance(code, str):
        return absolute_name(code)
    return UNNAMED


def names_a_rule(init: object) -> bool:
    """Say whether `init` is a name such as `rules.py:greedy`, and not the path of a policy."""
    if not isinstance(init, str):
        return False
    location, _, member = init.strip().rpartition(":")
    is_module = len(location) > 1 and all(part.isidentifier() for part in location.split("."))
    is_code = member.isidentifier() and (is_module or location.endswith(".py"))
    return is_code and not os.path.exists(init)  # noqa: PTH110  It never raises.


def _init_name(init: object) -> str | None:
    """Return what the settings record for the policy or the rule that a run starts from."""
    if init is None or names_a_rule(init):
        return _code_name(init)
    if isinstance(init, str | PathLike) and init != UNNAMED:
        return str(absolute(init))
    return UNNAMED


def unnamed_options(options: Mapping[str, Any]) -> list[str]:
    """List the env options that were Python objects, and so are recorded without their value."""
    names = []
    for name, value in options.items():
        if isinstance(value, str) and value == UNNAMED:
            names.append(name)
    return names


def absolute_name(name: str) -> str:
    """Make the path in `file.py:member` absolute. Any other name is only stripped of spaces."""
    name = name.strip()
    location, _, member = name.rpartition(":")
    if not location.endswith(".py"):
        return name
    with refusing(f"{location} is no path"):
        return f"{absolute(location)}:{member}"


def read_wrappers(wrappers: Any) -> tuple[Wrapper, ...]:
    """Check the user's `wrappers`, which may be a list, a single one or None, and return them."""
    if wrappers is None:
        return ()
    listed = tuple(wrappers) if isinstance(wrappers, list | tuple) else (wrappers,)
    for wrapper in listed:
        if not callable(wrapper) and not isinstance(wrapper, str):
            raise InputError(
                "wrappers should be a list of classes, functions or their names, "
                f"not {wrappers!r:.80}."
            )
    if len(listed) > MAX_WRAPPERS:
        raise InputError(f"There are over {MAX_WRAPPERS} wrappers. Combine some in a function.")
    return listed


def absolute_wrappers(wrappers: Iterable[Wrapper]) -> tuple[Wrapper, ...]:
    """Make the path absolute in each wrapper that is named as `file.py:member`."""
    resolved: list[Wrapper] = []
    for wrapper in wrappers:
        if isinstance(wrapper, str):
            resolved.append(absolute_name(wrapper))
        else:
            resolved.append(wrapper)
    return tuple(resolved)


def wrapper_flags(names: Iterable[str]) -> list[str]:
    """Return the words that give these wrappers on a command line."""
    flags = []
    for name in names:
        flags += ["--wrapper", name]
    return flags


def _wrapper_name(wrapper: Wrapper) -> str:
    """Return the name by which another process could import the wrapper, or else `UNNAMED`."""
    if isinstance(wrapper, str):
        return wrapper.strip()
    module_name = getattr(wrapper, "__module__", "")
    member = getattr(wrapper, "__name__", "")
    module = sys.modules.get(module_name)
    # A script's `__main__`, or a module that was built in memory, cannot be imported by name.
    is_importable = module_name != "__main__" and getattr(module, "__spec__", None) is not None
    # A lambda or a nested function is not found in its module under its own name.
    if is_importable and getattr(module, member, None) is wrapper:
        return f"{module_name}:{member}"
    return UNNAMED
