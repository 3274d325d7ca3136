"""Check a job against its env, resolve every `auto`, and build what the loop needs."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from upslope.envs.checks import refusing, require_finite
from upslope.envs.naming import EnvSource
from upslope.envs.vector import Envs, open_envs
from upslope.errors import InputError
from upslope.learners.autograd import AutogradLearner
from upslope.learners.protocol import Adam, Learner, Objective
from upslope.policy.agent import Agent, architecture_for
from upslope.policy.distributions import Categorical, Distribution, distribution_for
from upslope.policy.network import Architecture, Network
from upslope.policy.observations import encoder_for
from upslope.settings.algorithms import Algorithm
from upslope.settings.job import Job
from upslope.training.episodes import Episodes
from upslope.training.process import one_thread, seeded_globals
from upslope.training.recipe import recipe_for
from upslope.training.state import State

MAX_NUMBERS = 2**28
"""The most parameters in a network, and the most numbers in a rollout."""

_NUMBERS_A_STEP = 16
"""Roughly what a step costs besides its observation and action: rewards, values, totals."""

SMALL_NETWORK = 250_000
"""Below this many parameters, one operation is too short for a second thread to be worth waking."""


@dataclass(frozen=True)
class Setup:
    job: Job
    """With no `auto` left."""
    state: State
    envs: Envs
    learner: Learner


@contextmanager
def set_up(job: Job, source: EnvSource) -> Iterator[Setup]:
    """Whatever can be refused is refused on entry. Nothing is written."""
    job = _placed(job)
    make_learner = _learner_class(job.backend)
    for_globals, for_envs, for_actions = np.random.SeedSequence(job.seed).spawn(3)
    with ExitStack() as stack:
        stack.enter_context(seeded_globals(for_globals))
        envs = stack.enter_context(open_envs(source, job.algorithm.envs))
        encoder = encoder_for(envs.observation_space, job.algorithm.normalize_observations)
        distribution = distribution_for(envs.action_space, job.algorithm.distribution)
        settings = _fitted(job.algorithm, envs, distribution)
        recipe = recipe_for(settings)

        architecture = architecture_for(encoder, distribution, settings.hidden, recipe.critic)
        _check_size(architecture, envs.count * (settings.horizon + recipe.max_pending))
        if architecture.size < SMALL_NETWORK:
            stack.enter_context(one_thread())
        agent = Agent(
            encoder=encoder,
            network=Network(architecture, job.device),
            distribution=distribution,
            env=job.env,
            env_options=job.env_options,
        )

        with refusing(f"The env {envs.label} could not be reset"):
            observations = envs.reset(int(for_envs.generate_state(1)[0] >> 2))
            encoder.encode(require_finite(observations, "an observation"))
        state = State(
            agent=agent,
            adam=Adam.start(agent.network.flat),
            rng=np.random.default_rng(for_actions),
            observations=observations,
            episodes=Episodes(envs.count),
        )
        objective = Objective(
            clip=recipe.clip,
            value_weight=settings.value_weight,
            entropy_weight=settings.entropy,
            max_grad_norm=settings.max_grad_norm,
        )
        learner = make_learner(agent, state.adam, objective)
        yield Setup(job.replace(algorithm=settings), state, envs, learner)


def _placed(job: Job) -> Job:
    """Resolve `device` and `backend`."""
    device = "cpu" if job.device == "auto" else job.device
    if device == "cpu":
        return job.replace(device=device, backend="fused" if job.backend == "auto" else job.backend)
    cuda = re.fullmatch(r"cuda(?::(0|[1-9][0-9]{0,3}))?", device)
    if cuda is None:
        raise InputError(f"There is no device {device!r}. Use auto, cpu, cuda or cuda:N.")
    if job.backend == "fused":
        raise InputError("The fused learner runs on the CPU. Leave backend or device at 'auto'.")
    if int(cuda[1] or 0) >= torch.cuda.device_count():
        raise InputError(
            f"There is no device {device!r}: torch sees {torch.cuda.device_count()} GPUs. "
            "Leave device at 'auto'."
        )
    return job.replace(backend="autograd")


def _fitted(settings: Algorithm, envs: Envs, distribution: Distribution) -> Algorithm:
    """Resolve the settings that follow from the env."""
    changes: dict[str, object] = {"envs": envs.count, "distribution": distribution.name}
    if getattr(settings, "gae_lambda", None) == "auto":
        # Measured: the discrete control tasks gain from longer credit, and the continuous ones,
        # with their dense rewards, from leaning on the critic.
        changes["gae_lambda"] = 0.98 if isinstance(distribution, Categorical) else 0.9
    return settings.replace(**changes)


def _learner_class(backend: str) -> Callable[[Agent, Adam, Objective], Learner]:
    if backend == "autograd":
        return AutogradLearner
    from upslope.learners.fused.learner import FusedLearner  # Only this path pays for Numba.

    return FusedLearner


def _check_size(architecture: Architecture, steps: int) -> None:
    if architecture.size > MAX_NUMBERS:
        raise InputError(
            f"The network would have {architecture.size:,} parameters, and the limit is "
            f"{MAX_NUMBERS:,}. Lower hidden, or give the env smaller spaces."
        )
    numbers = steps * (architecture.features + architecture.outputs + _NUMBERS_A_STEP)
    if numbers > MAX_NUMBERS:
        raise InputError(
            f"A rollout of {steps:,} steps would hold {numbers:,} numbers, and the limit is "
            f"{MAX_NUMBERS:,}. Lower envs or horizon (or REINFORCE's max_pending)."
        )
