"""The user's own parts of a run: the envs, their options, their wrappers and the network."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from upslope.config.run import (
    UNNAMED,
    RunConfig,
    Wrapper,
    absolute_name,
    absolute_wrappers,
    recordable,
    unnamed_options,
)
from upslope.credentials import withheld_options
from upslope.envs.imports import module_named
from upslope.envs.lookup import EnvLike, EnvSource, find_env
from upslope.envs.state.fingerprint import combined, fingerprint
from upslope.envs.wrapping import find_wrapper
from upslope.errors import InputError
from upslope.policy.model import MakeNetwork


@dataclass(frozen=True)
class Recipe:
    """What to make a run's envs and its network from, as the user gave it.

    Any part may be a live Python object. A `RunConfig` records only what can be written to a file,
    and has `UNNAMED` in place of such an object.
    """

    env: EnvLike
    options: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[Wrapper, ...] = ()
    network: MakeNetwork | str | None = None
    eval_env: EnvLike | None = None
    eval_options: dict[str, Any] | None = None
    """For these two, None stands for the training's own."""

    @classmethod
    def named_in(cls, config: RunConfig) -> Self:
        """Return the recipe that a config records. The config has to name its env."""
        assert config.env is not None
        return cls(
            env=config.env,
            options=config.env_options,
            wrappers=config.wrappers,
            network=config.network,
            eval_env=config.eval_env,
            eval_options=config.eval_env_options,
        )

    def for_evaluation(self) -> "Recipe":
        """Return the recipe of the env that the run's evaluations play."""
        env = self.env if self.eval_env is None else self.eval_env
        options = self.options if self.eval_options is None else self.eval_options
        return Recipe(env, options, self.wrappers)

    def recorded_in(self, config: RunConfig, init: object) -> RunConfig:
        """Return the config as it is saved, with the parts of this recipe filled in.

        `init` is the policy that the run starts from, as the user gave it. It is recorded too.
        """
        config = config.replace(
            env_options=self.options, eval_env_options=self.eval_options, wrappers=self.wrappers
        )
        return recordable(config, self.env, self.network, init, self.eval_env)

    def with_absolute_names(self) -> Self:
        """Return a copy in which each `file.py:name` has the file's absolute path."""
        changes: dict[str, Any] = {"wrappers": absolute_wrappers(self.wrappers)}
        for part in "env", "eval_env", "network":
            name = getattr(self, part)
            if isinstance(name, str):
                changes[part] = absolute_name(name)
        return replace(self, **changes)

    def require_complete(self) -> None:
        """Refuse a recipe that was read from a file, and lacks a part that was a Python object."""
        if UNNAMED in self.wrappers:
            raise InputError(
                "A wrapper of the run was a Python object. Name each wrapper with --wrapper, or in "
                "Python, give them all again as wrappers."
            )
        if self.network == UNNAMED:
            raise InputError(
                "The network of the run was a Python object. Name it with --network, or in Python, "
                "give it again as network."
            )
        if self.eval_env == UNNAMED:
            raise InputError(
                "The evaluation env of the run was a Python object. Name it with --eval-env, or in "
                "Python, give it again as eval_env."
            )
        if names := unnamed_options(self.options):
            raise InputError(
                f"The env option {names[0]!r} of the run was a Python object. Give it again, in "
                "env_options or with --env-option."
            )
        eval_options = self.eval_options or {}
        if names := unnamed_options(eval_options) + withheld_options(eval_options):
            raise InputError(
                f"The evaluation's option {names[0]!r} was a Python object or a secret, and is not "
                "stored. Give it again, in eval_env_options or with --eval-env-option."
            )

    def scoring_source(self, preprocessing: dict[str, Any], has_begun: bool = False) -> EnvSource:
        """Find the env for an evaluation, in which each copy takes a seed of its own.

        `preprocessing` has the Atari options that the policy was trained with. An env that is
        wrapped in a running normalizer is refused, or only gets a warning if the run `has_begun`.
        """
        return find_env(
            self.env,
            self.options,
            preprocessing,
            scoring=True,
            wrappers=self.wrappers,
            has_begun=has_begun,
        )

    def env_fingerprint(self) -> str | None:
        """Return a digest of the user's code in the envs and their wrappers, if there is any."""
        creator = find_env(self.env, self.options).creator
        # Importing a wrapper's module may patch the env's code. So every wrapper is imported before
        # the first fingerprint is taken.
        wrap_functions = [find_wrapper(wrapper) for wrapper in self.wrappers]
        digests = [fingerprint(creator, module_named(self.env))]
        for wrap, wrapper in zip(wrap_functions, self.wrappers, strict=True):
            digests.append(fingerprint(wrap, module_named(wrapper)))
        if self.eval_env is not None:
            eval_creator = find_env(self.eval_env, {}).creator
            digests.append(fingerprint(eval_creator, module_named(self.eval_env)))
        return combined(digests)
