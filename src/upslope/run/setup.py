"""Checks the settings against the env, resolves every `auto`, and builds the envs and the state."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from upslope.algorithm.learner import Learner
from upslope.algorithm.loop import as_ppo
from upslope.algorithm.soap import Soap
from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.backends import make_trunk
from upslope.config.algorithms import A3C, Algorithm
from upslope.config.file import ENV_SOURCE, NETWORK_SOURCE
from upslope.config.run import RunConfig
from upslope.envs.compiled.env import compiled_copies
from upslope.envs.frame_stack import FrameStack
from upslope.envs.imports import find_network, module_named
from upslope.envs.info import InfoKeys
from upslope.envs.interface import Envs
from upslope.envs.lookup import EnvSource, check_options, find_env
from upslope.envs.random_state import seed_globals, seeded_globals
from upslope.envs.recipe import Recipe
from upslope.envs.state.fingerprint import fingerprint
from upslope.errors import InputError, refusing
from upslope.evaluation.players import check_spaces
from upslope.parallel.ranks import ALONE, Ranks, resolve_ranks
from upslope.policy.architecture import Architecture
from upslope.policy.distributions import Distribution, distribution_for
from upslope.policy.memory import lstm_width
from upslope.policy.model import (
    Agent,
    MakeNetwork,
    Network,
    Origin,
    Trunk,
    architecture_for,
)
from upslope.policy.observation_encoder import Encoder
from upslope.policy.policy import Policy
from upslope.run.choice import with_chosen_algorithm
from upslope.run.devices import SMALL_NETWORK, limited_threads, require_device, resolve_device
from upslope.run.env_worker_count import FindEnv, make_training_envs
from upslope.run.ram import require_memory
from upslope.run.space_settings import resolve_exploration, resolve_for_actions
from upslope.run.warm_start import PathOrText, copy_agent, inherit_settings, initial_agent

# A run's seed is split into numbered, independent streams. `Seeds` takes streams 0 to 2.
_OTHER_RANKS_STREAM = 3
_WEIGHTS_STREAM = 4


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A run that is ready to train. Its envs are open and have been reset."""

    config: RunConfig
    """The settings as they are saved, with no `auto` left but that of `exploration`."""
    recipe: Recipe
    """The user's env and network, which may be Python objects that `config` cannot record."""
    state: State
    envs: Envs
    ranks: Ranks
    threads: int
    source: EnvSource
    fingerprints: dict[str, str]
    """Digests of the user's code, under `ENV_SOURCE` and `NETWORK_SOURCE`."""


class Seeds(NamedTuple):
    """Independent seeds for the three sources of randomness in a rollout."""

    global_generators: np.random.SeedSequence
    envs: np.random.SeedSequence
    actions: np.random.SeedSequence

    @classmethod
    def spawned_from(cls, parent: np.random.SeedSequence) -> Self:
        return cls(*parent.spawn(3))


@dataclass(frozen=True, kw_only=True)
class _Design:
    """The parts of an agent that are known before its weights are allocated."""

    encoder: Encoder
    distribution: Distribution
    trunk: Trunk | None
    """The convolutions or the user's network, which the actor and the critic share."""
    architecture: Architecture

    @property
    def is_heavy(self) -> bool:
        """Whether the agent computes enough to gain from several threads or a GPU."""
        weights = self.architecture.size
        if self.trunk is not None:
            weights += self.trunk.parameter_count + self.trunk.frozen_count
        return weights >= SMALL_NETWORK or bool(self.encoder.images)

    def build(self, origin: Origin, make_network: MakeNetwork | None) -> Agent:
        """Allocate the agent, whose weights are then still to be initialized."""
        return Agent(
            encoder=self.encoder,
            network=Network(self.architecture, self.trunk),
            distribution=self.distribution,
            origin=origin,
            make_network=make_network,
        )


@contextmanager
def set_up(
    config: RunConfig,
    recipe: Recipe,
    *,
    ranks: Ranks = ALONE,
    init: Policy | PathOrText | None = None,
    resumed: Agent | None = None,
    seed: np.random.SeedSequence | None = None,
    on_update: object = None,
) -> Iterator[Setup]:
    """Yield a run that is ready to train, and close its envs afterwards.

    Bad input is refused on entry, and nothing is written.

    Args:
        config: The settings. Its env, options, wrappers and network are replaced by the recipe's.
        recipe: What to make the envs and the network from.
        ranks: The processes that `torchrun` started.
        init: The policy that a new run starts from, in place of `config.init`.
        resumed: The agent of a run that has begun: for a resume, an A3C worker, or a policy that
            has imitated a rule. The run's `init` is then only recorded.
        seed: Seeds the envs and the actions in place of `config.seed`.
        on_update: The user's callback. It is only inspected, since it may steer the envs.
    """
    if init is None:
        init = config.init
    start = _starting_agent(recipe, init, resumed)
    if recipe.network is None and start is not None:
        recipe = replace(recipe, network=start.make_network)
    config = _checked_config(recipe.recorded_in(config, init), ranks, start)
    recipe = recipe.with_absolute_names()
    seeds = Seeds.spawned_from(seed or np.random.SeedSequence(config.seed))

    # The user's code is imported and fingerprinted before an env is made, which may import more.
    preprocessing = _requested_preprocessing(config.algorithm, start)
    find = _env_finder(recipe, preprocessing, has_begun=resumed is not None)
    source = find()
    make_network = find_network(recipe.network)
    fingerprints = _fingerprints(recipe, make_network)

    with ExitStack() as stack:
        stack.enter_context(seeded_globals(seeds.global_generators))
        origin = _origin(config, source, preprocessing)
        envs, config = stack.enter_context(_open_envs(config, recipe, find, origin, on_update))
        design = _design_agent(config.algorithm, envs, make_network, start)
        suits_geppo = not design.is_heavy and not compiled_copies(envs)
        config = with_chosen_algorithm(config, suits_geppo)
        config = _resolve_for_design(config, design, envs, ranks)

        one_thread = isinstance(config.algorithm, A3C) or not design.is_heavy
        threads = stack.enter_context(limited_threads(config.backend, one_thread))
        agent = design.build(origin, make_network)
        _initialize_weights(agent, config, ranks, start)
        yield Setup(
            config=config,
            recipe=recipe,
            state=_first_state(agent, envs, config, ranks, seeds),
            envs=envs,
            ranks=ranks,
            threads=threads,
            source=source,
            fingerprints=fingerprints,
        )


def learner_for(setup: Setup) -> Learner:
    """Build the fused learner, which is the default on the CPU, or the one that uses autograd."""
    state = setup.state
    settings = as_ppo(setup.config.algorithm)
    if setup.config.backend == "fused":
        from upslope.backends.numba.learner import FusedLearner

        return FusedLearner(state.agent, state.adam, settings, setup.threads)
    from upslope.backends.torch.learner import AutogradLearner

    return AutogradLearner(state.agent, state.adam, settings, setup.config.device)


def reset_envs(envs: Envs, encoder: Encoder, seed: np.random.SeedSequence) -> Array:
    """Reset the envs and return their observations. Refuses any that the encoder cannot read."""
    # The shift leaves 30 of the 32 bits, since the seeds from 2**30 up are kept for evaluations.
    env_seed = int(seed.generate_state(1)[0] >> 2)
    with refusing(f"The env {envs.label} could not be reset"):
        observations = envs.reset(env_seed)
        encoder.encode(observations)  # Called only so that it raises for a bad observation.
    return observations


def _starting_agent(
    recipe: Recipe, init: Policy | PathOrText | None, resumed: Agent | None
) -> Agent | None:
    """Check the recipe, and return the agent that the run starts from, or None for new weights."""
    recipe.require_complete()
    if resumed is not None:
        return resumed
    check_options(recipe.env, recipe.options)
    return initial_agent(init, recipe.network)


def _checked_config(config: RunConfig, ranks: Ranks, start: Agent | None) -> RunConfig:
    """Check the settings that need no env, and fill in those that are already decided.

    They are decided by the ranks, and by `start`: the trained agent that the run starts from, if
    any.
    """
    require_device(config)
    config = resolve_ranks(config, ranks)
    if start is None:
        return config
    return config.replace(algorithm=inherit_settings(config.algorithm, start))


def _requested_preprocessing(settings: Algorithm, start: Agent | None) -> dict[str, Any]:
    """Return the preprocessing of observations that the settings and the starting agent ask for.

    The keys are the Atari emulator's options. For any env, `stack_num` is the number of frames to
    stack.
    """
    preprocessing: dict[str, Any] = {}
    if start is not None:
        preprocessing.update(start.origin.preprocessing)
    if settings.frames != "auto":
        preprocessing["stack_num"] = settings.frames
    return preprocessing


def _env_finder(recipe: Recipe, preprocessing: dict[str, Any], has_begun: bool) -> FindEnv:
    """Return a function that finds the training env, in this process or in an env worker.

    It does not hold the whole recipe, since the network would make each worker import torch.
    """
    return partial(
        find_env,
        recipe.env,
        recipe.options,
        preprocessing,
        wrappers=recipe.wrappers,
        has_begun=has_begun,
    )


def _fingerprints(recipe: Recipe, make_network: MakeNetwork | None) -> dict[str, str]:
    """Return digests of the env's code and the network's, where they are the user's own."""
    fingerprints = {}
    if env_digest := recipe.env_fingerprint():
        fingerprints[ENV_SOURCE] = env_digest
    if make_network is None:
        return fingerprints
    if network_digest := fingerprint(make_network, module_named(recipe.network)):
        fingerprints[NETWORK_SOURCE] = network_digest
    return fingerprints


def _origin(config: RunConfig, source: EnvSource, requested: dict[str, Any]) -> Origin:
    """Return the policy's record of what it is trained on.

    An Atari env reports the preprocessing that it applies. For any other env, the number of frames
    comes from the `requested` preprocessing.
    """
    preprocessing = source.preprocessing or requested
    return Origin(
        env=config.env,
        env_options=config.env_options if config.env else {},
        wrappers=config.wrappers,
        frames=preprocessing.get("stack_num", 1),
        preprocessing=source.preprocessing,
    )


@contextmanager
def _open_envs(
    config: RunConfig, recipe: Recipe, find: FindEnv, origin: Origin, on_update: object
) -> Iterator[tuple[Envs, RunConfig]]:
    """Yield the training envs, and the config with `envs`, `frames` and `env_workers` resolved."""
    # An env with its own preprocessing, which is Atari's, has stacked its frames already.
    frames_to_stack = 1 if origin.preprocessing else origin.frames
    with make_training_envs(config, recipe, find, frames_to_stack, on_update) as (envs, workers):
        if frames_to_stack > 1:
            envs = FrameStack(envs, frames_to_stack)
        resolved = {"envs": envs.count, "frames": origin.frames, "env_workers": workers}
        yield envs, config.replace(algorithm=config.algorithm.replace(**resolved))


def _design_agent(
    settings: Algorithm, envs: Envs, make_network: MakeNetwork | None, start: Agent | None
) -> _Design:
    """Choose the encoder, the distribution and the layers that fit the envs' spaces.

    `start` is the trained agent that the run starts from, if any.
    """
    has_own_network = make_network is not None
    if start is None:
        normalize = settings.normalize_observations
        encoder = Encoder(envs.observation_space, normalize, for_own_network=has_own_network)
    else:
        check_spaces(start, envs)
        # Nothing is normalized yet. `copy_agent` later turns normalization on for exactly those
        # parts of the observation that `start` normalizes.
        encoder = Encoder(
            envs.observation_space,
            normalize=False,
            images=start.encoder.images,
            for_own_network=has_own_network,
        )
    distribution = distribution_for(envs.action_space, settings.distribution)
    trunk = make_trunk(encoder, make_network)
    has_critic = getattr(settings, "baseline", True)  # Only REINFORCE can do without.
    architecture = architecture_for(
        encoder, trunk, distribution, settings.hidden, has_critic, lstm_width(settings)
    )
    if not architecture.has_mlps and settings.hidden and "hidden" in settings.model_fields_set:
        raise InputError(
            "The network gives its own outputs, so no layers follow. Leave hidden out."
        )
    return _Design(
        encoder=encoder, distribution=distribution, trunk=trunk, architecture=architecture
    )


def _resolve_for_design(config: RunConfig, design: _Design, envs: Envs, ranks: Ranks) -> RunConfig:
    """Resolve the last `auto` settings, and refuse a trunk that does not fit in memory."""
    algorithm = config.algorithm.replace(hidden=design.architecture.hidden)
    algorithm = resolve_exploration(algorithm, design.encoder)
    config = config.replace(algorithm=resolve_for_actions(algorithm, design.distribution))
    config = resolve_device(config, design.encoder, design.trunk, design.is_heavy, ranks)
    if design.trunk is not None:
        observations = design.encoder.space
        require_memory(config, observations, envs.action_space, envs.count, trunk=design.trunk)
    return config


def _initialize_weights(agent: Agent, config: RunConfig, ranks: Ranks, start: Agent | None) -> None:
    """Draw the agent's weights or copy them from `start`, and make them equal on all ranks."""
    seed = np.random.SeedSequence(config.seed, spawn_key=(_WEIGHTS_STREAM,))
    agent.network.initialize(np.random.default_rng(seed))
    if as_ppo(config.algorithm).optimizer == "soap":
        agent.network.limit_first_noise()
    if start is not None:
        copy_agent(start, agent)
    if config.init is not None:
        # The copied weights were learned with the copied means and variances of the observations,
        # so those must not move.
        agent.encoder.freeze()
    if ranks.count > 1:
        from upslope.run.distributed import start_together

        start_together(config, agent.network, ranks)


def _first_state(agent: Agent, envs: Envs, config: RunConfig, ranks: Ranks, seeds: Seeds) -> State:
    """Reset the envs, and return the training state at step 0."""
    # Until here all ranks have used the same seeds, so that any frozen weights of a user's network,
    # which are never exchanged, are equal. From here on, each rank needs episodes of its own.
    if not ranks.is_first:
        rank_seed = np.random.SeedSequence(config.seed, spawn_key=(_OTHER_RANKS_STREAM, ranks.rank))
        seeds = Seeds.spawned_from(rank_seed)
        seed_globals(seeds.global_generators)
    observations = reset_envs(envs, agent.encoder, seeds.envs)
    info_keys = InfoKeys(config.goal.info_key)
    state = State(agent, np.random.default_rng(seeds.actions), observations, info_keys)
    if as_ppo(config.algorithm).optimizer == "soap":
        state.adam = Soap(agent.network.parameters, agent.network.architecture)
    return state
