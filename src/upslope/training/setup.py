"""Check a config against its env, resolve every `auto`, and build what the loop needs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from upslope.arrays import Array
from upslope.config.algorithms import A3C, Algorithm
from upslope.config.file import ENV_SOURCE, NETWORK_SOURCE
from upslope.config.run import RunConfig
from upslope.envs.frame_stack import FrameStack
from upslope.envs.imports import find_network, module_named
from upslope.envs.interface import Envs
from upslope.envs.lookup import EnvLike, EnvSource, find_env
from upslope.envs.random_state import seed_globals, seeded_globals
from upslope.envs.state.fingerprint import fingerprint
from upslope.errors import refusing
from upslope.learners.autograd import AutogradLearner
from upslope.learners.averaging import Averaging
from upslope.learners.protocol import Adam, Learner, Objective
from upslope.policy.agent import Agent, Origin, architecture_for
from upslope.policy.distributions import Categorical, Distribution, distribution_for
from upslope.policy.encoder import Encoder
from upslope.policy.network import Network
from upslope.policy.trunks import MakeNetwork, trunk_for
from upslope.ranks import ALONE, Ranks
from upslope.training import warm
from upslope.training.agreement import require_same_run, shared_by
from upslope.training.devices import SMALL_NETWORK, one_thread, placed, require_device
from upslope.training.episodes import Episodes
from upslope.training.memory import require_memory
from upslope.training.placement import open_training_envs
from upslope.training.recipe import recipe_for
from upslope.training.state import State


@dataclass(frozen=True, kw_only=True)
class Materials:
    """What a config works on. Unlike its settings, these may be Python objects."""

    env: EnvLike
    env_options: dict[str, Any] = field(default_factory=dict)
    network: MakeNetwork | str | None = None
    init: Agent | None = None


@dataclass(frozen=True)
class Setup:
    config: RunConfig
    """With no `auto` left."""
    state: State
    envs: Envs
    learner: Learner
    ranks: Ranks
    source: EnvSource
    fingerprints: dict[str, str]
    """Of the user's own code, under `env_source` and `network_source`."""


@contextmanager
def set_up(
    config: RunConfig,
    materials: Materials,
    seeds: np.random.SeedSequence | None = None,
    ranks: Ranks = ALONE,
) -> Iterator[Setup]:
    """Whatever can be refused is refused on entry. Nothing is written."""
    require_device(config)
    config, init = shared_by(ranks, config), materials.init
    settings = config.algorithm if init is None else warm.inherit(config.algorithm, init)
    for_globals, for_envs, for_actions = (seeds or np.random.SeedSequence(config.seed)).spawn(3)
    with ExitStack() as stack:
        preprocessing = dict(init.origin.preprocessing) if init else {}
        if settings.frames != "auto":
            preprocessing["stack_num"] = settings.frames
        find = partial(find_env, materials.env, materials.env_options, preprocessing)
        source = find()
        make_network = find_network(materials.network)
        fingerprints = _fingerprints(materials, source, make_network)
        stack.enter_context(seeded_globals(for_globals))
        frames = (source.preprocessing or preprocessing).get("stack_num", 1)
        to_stack = 1 if source.preprocessing else frames
        opening = open_training_envs(config.replace(algorithm=settings), find, to_stack)
        envs, env_workers = stack.enter_context(opening)
        settings = settings.replace(env_workers=env_workers)
        if to_stack > 1:
            envs = FrameStack(envs, to_stack)

        encoder = Encoder(
            envs.observation_space,
            settings.normalize_observations,
            None if init is None else init.encoder.images,
        )
        if init is not None:
            warm.check_spaces(init, envs)
        distribution = distribution_for(envs.action_space, settings.distribution)
        settings = _fitted(settings, envs, distribution, frames)
        trunk, critic = trunk_for(encoder, make_network), recipe_for(settings).critic
        shape = architecture_for(encoder, trunk, distribution, settings.hidden, critic)
        size = shape.size + sum(part.numel() for part in (trunk.parameters() if trunk else ()))
        heavy = size >= SMALL_NETWORK or bool(encoder.images)
        config = placed(config.replace(algorithm=settings), encoder, trunk, heavy, ranks)
        if trunk is not None:
            require_memory(config, encoder.space, envs.action_space, envs.count, trunk=trunk)
        if config.backend == "fused":
            import upslope.learners.fused.learner  # noqa: F401  Its BLAS is limited once loaded.
        if isinstance(settings, A3C) or not heavy:
            stack.enter_context(one_thread())
        agent = Agent(
            encoder=encoder,
            network=Network(shape, trunk, config.device),
            distribution=distribution,
            origin=Origin(
                env=config.env,
                env_options=config.env_options if config.env else {},
                frames=frames,
                preprocessing=source.preprocessing,
            ),
            make_network=make_network,
        )
        if init is not None:
            warm.copy(init, agent)
        require_same_run(config, agent, ranks)
        ranks.copy_first(agent.network.flat)
        if not ranks.first:  # Until here all drew the same, so that frozen weights are equal too.
            own = np.random.SeedSequence(config.seed, spawn_key=(3, ranks.rank))
            for_globals, for_envs, for_actions = own.spawn(3)
            seed_globals(for_globals)

        state = State(
            agent=agent,
            weights=agent.weights(),
            adam=Adam.start(agent.network.flat),
            rng=np.random.default_rng(for_actions),
            observations=first_observations(envs, encoder, for_envs),
            episodes=Episodes(envs.count),
        )
        learner = learner_for(config, state)
        yield Setup(
            config,
            state,
            envs,
            Averaging(learner, ranks) if config.ranks else learner,
            ranks,
            source,
            fingerprints,
        )


def first_observations(envs: Envs, encoder: Encoder, seed: np.random.SeedSequence) -> Array:
    with refusing(f"The env {envs.label} could not be reset"):
        observations = envs.reset(int(seed.generate_state(1)[0] >> 2))
        encoder.encode(observations)
    return observations


def learner_for(config: RunConfig, state: State) -> Learner:
    objective = Objective(
        clip=recipe_for(config.algorithm).clip,
        value_weight=config.algorithm.value_weight,
        entropy_weight=config.algorithm.entropy,
        max_grad_norm=config.algorithm.max_grad_norm,
    )
    if config.backend == "autograd":
        return AutogradLearner(state.agent, state.adam, objective)
    from upslope.learners.fused.learner import FusedLearner  # Only this path pays for Numba.

    return FusedLearner(state.agent, state.adam, objective)


def _fingerprints(
    materials: Materials, source: EnvSource, make_network: MakeNetwork | None
) -> dict[str, str]:
    found = {
        ENV_SOURCE: fingerprint(source.creator, module_named(materials.env)),
        NETWORK_SOURCE: make_network and fingerprint(make_network, module_named(materials.network)),
    }
    return {name: text for name, text in found.items() if text}


def _fitted(settings: Algorithm, envs: Envs, distribution: Distribution, frames: int) -> Algorithm:
    """Resolve the settings that follow from the env."""
    changes: dict[str, object] = {
        "envs": envs.count,
        "distribution": distribution.name,
        "frames": frames,
    }
    if getattr(settings, "gae_lambda", None) == "auto":
        # Measured: the discrete control tasks gain from longer credit, and the continuous ones,
        # with their dense rewards, from leaning on the critic.
        changes["gae_lambda"] = 0.98 if isinstance(distribution, Categorical) else 0.9
    return settings.replace(**changes)
