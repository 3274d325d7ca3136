"""A run's settings, and how they record its env, its network and its initial policy."""

import sys
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from os import PathLike
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, field_validator

from upslope.config.algorithms import ALGORITHMS, Algorithm, algorithm_named, name_of
from upslope.config.env_options import can_store
from upslope.config.goal import Goal
from upslope.config.validation import AnyCase, Number, Validated, Whole, our_name
from upslope.errors import InputError, did_you_mean, refusing
from upslope.files import absolute

Seed = Annotated[Whole, Field(ge=0, lt=2**63)]

Wrapper = str | Callable[[Any], Any]
"""A class or function that takes an env and returns one, or its name."""

MAX_WRAPPERS = 64

MAX_EPISODES = 10_000_000
"""In one evaluation."""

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
    init: Annotated[str | None, Field(description="A run folder or policy to start from.")] = None
    eval_every: Annotated[
        Whole,
        Field(
            ge=0, description="Steps between evaluations, which choose the best policy; 0 is off."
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
        return Goal.of(self.metric, self.stop_at, bool(self.eval_every))

    @property
    def has_goal(self) -> bool:
        """Whether the user has set one."""
        return self.metric != "return" or self.stop_at is not None

    @field_validator("algorithm", mode="before")
    @classmethod
    def _check_algorithm(cls, algorithm: Any) -> Any:
        if not isinstance(algorithm, tuple(ALGORITHMS.values())):
            raise ValueError("it should be settings, such as upslope.PPO() or upslope.A2C(lr=1e-3)")
        return algorithm

    @field_validator("wrappers", mode="before")
    @classmethod
    def _name_wrappers(cls, wrappers: Any) -> Any:
        return tuple(map(_wrapper_name, read_wrappers(wrappers)))

    @classmethod
    def from_flat(cls, flat: Mapping[str, Any]) -> Self:
        """Read the config's settings and its algorithm's, which stand side by side."""
        kinds: list[type[Validated]] = [cls, *ALGORITHMS.values()]
        names = [name for kind in kinds for name in kind.model_fields]
        for name in flat:
            if name not in names:
                advice = our_name(name) or did_you_mean(name, names)
                advice = advice or " `upslope train --help` lists them."
                raise InputError(f"There is no setting {name!r}.{advice}")
        own = {name: value for name, value in flat.items() if name in cls.model_fields}
        rest = {name: value for name, value in flat.items() if name not in own}
        return cls(**{**own, "algorithm": algorithm_named(flat["algorithm"])(**rest)})

    def flat(self) -> dict[str, Any]:
        """The inverse of `from_flat`."""
        own = {name: value for name, value in self if value not in (None, ())}
        return {**own, "algorithm": name_of(self.algorithm), **dict(self.algorithm)}


class EvalConfig(Validated):
    """An evaluation's settings."""

    episodes: Annotated[Whole, Field(ge=1, le=MAX_EPISODES)]
    seed: Seed


class TuneConfig(Validated):
    """A study's own settings."""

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


def recordable(config: RunConfig, env: object, network: object, init: object) -> RunConfig:
    """The config as it is saved: with the env, the network and `init` as names or absolute
    paths."""
    # A copy, since the env may change a list that it is given.
    options = {
        name: deepcopy(value) if can_store({name: value}) else UNNAMED
        for name, value in config.env_options.items()
    }
    if isinstance(init, str | PathLike) and init != UNNAMED:
        init = str(absolute(init))
    config = config.replace(env_options=options)
    return config.replace(
        env=absolute_name(env) if isinstance(env, str) and not unnamed_options(config) else None,
        network=_or_unnamed(absolute_name(network) if isinstance(network, str) else network),
        init=_or_unnamed(init),
        wrappers=absolute_wrappers(config.wrappers),
    )


def read_wrappers(wrappers: Any) -> tuple[Wrapper, ...]:
    """A list of them, or a single one."""
    each = (
        wrappers if isinstance(wrappers, list | tuple) else [] if wrappers is None else [wrappers]
    )
    if not all(callable(wrapper) or isinstance(wrapper, str) for wrapper in each):
        raise InputError(
            f"wrappers should be a list of classes, functions or their names, not {wrappers!r:.80}."
        )
    if len(each) > MAX_WRAPPERS:
        raise InputError(f"There are over {MAX_WRAPPERS} wrappers. Combine some in a function.")
    return tuple(each)


def absolute_wrappers(wrappers: Iterable[Wrapper]) -> tuple[Wrapper, ...]:
    return tuple(absolute_name(each) if isinstance(each, str) else each for each in wrappers)


def wrapper_flags(names: Iterable[str]) -> list[str]:
    return [word for name in names for word in ("--wrapper", name)]


def _wrapper_name(wrapper: Wrapper) -> str:
    """A class or function has a name if another process could import it by that."""
    if isinstance(wrapper, str):
        return wrapper.strip()
    module, member = (getattr(wrapper, name, "") for name in ("__module__", "__name__"))
    loaded = sys.modules.get(module)
    is_importable = module != "__main__" and getattr(loaded, "__spec__", None) is not None
    return (
        f"{module}:{member}"
        if is_importable and getattr(loaded, member, None) is wrapper
        else UNNAMED
    )


def absolute_name(name: str) -> str:
    location, _, member = name.strip().rpartition(":")
    if location.endswith(".py"):
        with refusing(f"{location} is no path"):
            return f"{absolute(location)}:{member}"
    return name.strip()


def unnamed_options(config: RunConfig) -> list[str]:
    options = config.env_options.items()
    return [name for name, value in options if isinstance(value, str) and value == UNNAMED]


def _or_unnamed(name: Any) -> str | None:
    return name if isinstance(name, str | None) else UNNAMED
