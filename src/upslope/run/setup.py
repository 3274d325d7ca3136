"""Checks the settings against the env, resolves every `auto`, and builds the envs and the state."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.backends import make_trunk
from upslope.config.algorithms import A3C, Algorithm
from upslope.config.file import ENV_SOURCE, NETWORK_SOURCE
from upslope.config.run import (
    UNNAMED,
    RunConfig,
    Wrapper,
    absolute_name,
    absolute_wrappers,
    recordable,
    unnamed_options,
)
from upslope.envs.frame_stack import FrameStack
from upslope.envs.imports import find_network, module_named
from upslope.envs.info import InfoKeys
from upslope.envs.interface import Envs
from upslope.envs.lookup import EnvLike, EnvSource, check_options, find_env
from upslope.envs.random_state import seed_globals, seeded_globals
from upslope.envs.state.fingerprint import combined, fingerprint
from upslope.envs.wrapping import find_wrapper
from upslope.errors import InputError, refusing
from upslope.evaluation.players import check_spaces
from upslope.parallel.ranks import ALONE, Ranks, resolve_ranks
from upslope.policy.distributions import Categorical, Distribution, distribution_for
from upslope.policy.memory import lstm_width
from upslope.policy.model import Agent, MakeNetwork, Network, Origin, architecture_for
from upslope.policy.observation_encoder import Encoder
from upslope.policy.policy import Policy
from upslope.run.devices import SMALL_NETWORK, limited_threads, require_device, resolve_device
from upslope.run.env_worker_count import make_training_envs
from upslope.run.memory import require_memory
from upslope.run.warm_start import PathOrText, copy_agent, inherit_settings, initial_agent


@dataclass(frozen=True, kw_only=True)
class Setup:
    config: RunConfig
    """With no `auto` left."""
    state: State
    envs: Envs
    ranks: Ranks
    threads: int
    source: EnvSource
    fingerprints: dict[str, str]
    """Of the user's own code, under `env_source` and `network_source`."""
    env: EnvLike
    env_options: dict[str, Any]
    wrappers: Sequence[Wrapper]
    network: MakeNetwork | str | None
    """These four may be Python objects, which `config` cannot record."""


@contextmanager
def set_up(
    config: RunConfig,
    env: EnvLike,
    network: MakeNetwork | str | None = None,
    init: Policy | PathOrText | None = None,
    ranks: Ranks = ALONE,
    *,
    wrappers: Sequence[Wrapper] | None = None,
    start: Agent | None = None,
    seeds: np.random.SeedSequence | None = None,
    on_update: object = None,
) -> Iterator[Setup]:
    """Bad input is refused on entry, and nothing is written. A resumed run and an A3C worker give
    the agent to `start` from, and `init` is then only recorded. `wrappers` are those that
    `config` names, unless some are Python objects. `on_update` is only looked at, since it may
    steer the envs."""
    wrappers = absolute_wrappers(config.wrappers if wrappers is None else wrappers)
    require_named(config, network, wrappers)
    has_begun = start is not None
    if start is None:
        check_options(env, config.env_options)
        start = initial_agent(init, network)
    if network is None and start is not None:
        network = start.make_network
    options, config = config.env_options, recordable(config, env, network, init)
    env = absolute_name(env) if isinstance(env, str) else env
    network = absolute_name(network) if isinstance(network, str) else network
    require_device(config)
    config = resolve_ranks(config, ranks)
    settings = config.algorithm if start is None else inherit_settings(config.algorithm, start)
    for_globals, for_envs, for_actions = (seeds or np.random.SeedSequence(config.seed)).spawn(3)

    with ExitStack() as stack:
        preprocessing = dict(start.origin.preprocessing) if start else {}
        if settings.frames != "auto":
            preprocessing["stack_num"] = settings.frames
        find = partial(
            find_env, env, options, preprocessing, wrappers=wrappers, has_begun=has_begun
        )
        source, make_network = find(), find_network(network)
        fingerprints = {
            ENV_SOURCE: env_fingerprint(source, env, wrappers),
            NETWORK_SOURCE: make_network and fingerprint(make_network, module_named(network)),
        }
        stack.enter_context(seeded_globals(for_globals))
        frames = (source.preprocessing or preprocessing).get("stack_num", 1)
        to_stack = 1 if source.preprocessing else frames
        opening = make_training_envs(
            config.replace(algorithm=settings), find, to_stack, options, wrappers, on_update
        )
        envs, env_workers = stack.enter_context(opening)
        if to_stack > 1:
            envs = FrameStack(envs, to_stack)

        if start is None:
            normalize, images = settings.normalize_observations, None
        else:  # `copy_agent` gives statistics to just the parts that have them in `start`.
            normalize, images = False, start.encoder.images
            check_spaces(start, envs)
        encoder = Encoder(envs.observation_space, normalize, images, make_network is not None)
        distribution = distribution_for(envs.action_space, settings.distribution)
        settings = _resolve_auto(settings, envs, distribution, frames, env_workers)
        trunk, critic = make_trunk(encoder, make_network), getattr(settings, "baseline", True)
        shape = architecture_for(
            encoder, trunk, distribution, settings.hidden, critic, lstm_width(settings)
        )
        size = shape.size + (trunk.parameter_count + trunk.frozen_count if trunk else 0)
        heavy = size >= SMALL_NETWORK or bool(encoder.images)
        config = resolve_device(config.replace(algorithm=settings), encoder, trunk, heavy, ranks)
        if trunk is not None:
            require_memory(config, encoder.space, envs.action_space, envs.count, trunk=trunk)
        one_thread = isinstance(settings, A3C) or not heavy
        threads = stack.enter_context(limited_threads(config.backend, one_thread))

        agent = Agent(
            encoder=encoder,
            network=Network(shape, trunk),
            distribution=distribution,
            origin=Origin(
                env=config.env,
                env_options=config.env_options if config.env else {},
                wrappers=config.wrappers,
                frames=frames,
                preprocessing=source.preprocessing,
            ),
            make_network=make_network,
        )
        for_weights = np.random.SeedSequence(config.seed, spawn_key=(4,))
        agent.network.initialize(np.random.default_rng(for_weights))
        if start is not None:
            copy_agent(start, agent)
        if config.init is not None:  # The weights were learned for these statistics.
            encoder.freeze()
        if ranks.count > 1:
            from upslope.run.distributed import start_together

            start_together(config, agent.network, ranks)
        if not ranks.first:  # Until here all drew the same, so that frozen weights are equal too.
            own = np.random.SeedSequence(config.seed, spawn_key=(3, ranks.rank))
            for_globals, for_envs, for_actions = own.spawn(3)
            seed_globals(for_globals)

        observations = reset_envs(envs, encoder, for_envs)
        info_keys = InfoKeys(config.goal.info_key)
        yield Setup(
            config=config,
            state=State(agent, np.random.default_rng(for_actions), observations, info_keys),
            envs=envs,
            ranks=ranks,
            threads=threads,
            source=source,
            fingerprints={name: text for name, text in fingerprints.items() if text},
            env=env,
            env_options=options,
            wrappers=wrappers,
            network=network,
        )


def reset_envs(envs: Envs, encoder: Encoder, seed: np.random.SeedSequence) -> Array:
    with refusing(f"The env {envs.label} could not be reset"):
        observations = envs.reset(int(seed.generate_state(1)[0] >> 2))
        encoder.encode(observations)
    return observations


def env_fingerprint(source: EnvSource, env: EnvLike, wrappers: Sequence[Wrapper]) -> str | None:
    """The wrappers count as part of the env."""
    makers = (source.creator, env), *((find_wrapper(each), each) for each in wrappers)
    return combined([fingerprint(maker, module_named(name)) for maker, name in makers])


def require_named(
    config: RunConfig, network: MakeNetwork | str | None, wrappers: Sequence[Wrapper]
) -> None:
    if UNNAMED in wrappers:
        raise InputError(
            "A wrapper of the run was a Python object. Name each wrapper with --wrapper, or in "
            "Python, give them all again as wrappers."
        )
    if network == UNNAMED:
        raise InputError(
            "The network of the run was a Python object. Name it with --network, or in Python, "
            "give it again as network."
        )
    for name in unnamed_options(config):
        raise InputError(
            f"The env option {name!r} of the run was a Python object. Give it again, in "
            "env_options or with --env-option."
        )


def _resolve_auto(
    settings: Algorithm, envs: Envs, distribution: Distribution, frames: int, env_workers: int
) -> Algorithm:
    """Resolve the settings that follow from the env."""
    changes: dict[str, object] = {
        "envs": envs.count,
        "distribution": distribution.name,
        "frames": frames,
        "env_workers": env_workers,
    }
    if getattr(settings, "gae_lambda", None) == "auto":
        # Measured: the discrete control tasks gain from longer credit, and the continuous ones,
        # with their dense rewards, from leaning on the critic.
        changes["gae_lambda"] = 0.98 if distribution.name == Categorical.name else 0.9
    return settings.replace(**changes)
