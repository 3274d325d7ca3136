"""Decides where a run's envs are stepped: in this process or, if they are slow, in workers."""

import math
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Space

from upslope.arrays import Array
from upslope.config.algorithms import A3C
from upslope.config.run import RunConfig, Wrapper
from upslope.envs.compiled.env import compiled_copies
from upslope.envs.interface import Envs
from upslope.envs.lookup import EnvSource
from upslope.envs.make import CheckMemory, make_envs
from upslope.envs.random_state import global_states, seeded_globals, set_global_states
from upslope.envs.recipe import Recipe
from upslope.envs.subproc import make_subproc_envs
from upslope.envs.sync import SyncEnvs
from upslope.errors import Error, InputError, refusing
from upslope.evaluation.variation import drew_from_globals
from upslope.parallel.processes import cores
from upslope.policy.distributions import Distribution, distribution_for
from upslope.policy.masks import masked
from upslope.policy.model import INITIAL_RAW_LOG_STD
from upslope.run.devices import needs_autograd
from upslope.run.isolation import EnvCode
from upslope.run.ram import require_memory

FindEnv = Callable[[], EnvSource]
"""Looks the env up, in this process or in a worker."""

MAX_WORKERS = 16
START_SECONDS = 1.25
"""What starting the workers costs. It has measured 0.55 to 1.2 s."""
MESSAGE_SECONDS = 2.5e-4
"""The time that each worker adds to an exchange: one request to all workers, and their answers."""
MIN_GAIN = 0.25
"""The least share of the envs' time that workers have to save."""

_BUSY_SHARE = 0.9
"""A step that computes for this share of its time does not wait. The rest is the clocks' error."""
_PROBED_STEPS = 6
_PROBE_SEED = 0


class _StepTime(NamedTuple):
    """How long one step of one env took."""

    seconds: float
    busy_seconds: float
    """The part in which it computed. For the rest, it waited."""


@contextmanager
def make_training_envs(
    config: RunConfig, recipe: Recipe, find: FindEnv, frames: int, on_update: object
) -> Iterator[tuple[Envs, int]]:
    """Yield the envs and the number of workers that step them, and close both afterwards.

    `frames` is how many the caller will stack, for the estimate of memory. `on_update` is the
    user's callback, which is only inspected.
    """
    settings = config.algorithm
    source = find()
    if settings.env_workers == "auto":
        workers, find = _resolve_auto(config, recipe, source, find, on_update)
    else:
        workers = settings.env_workers
    resolved = config.replace(algorithm=settings.replace(env_workers=workers))
    check_memory = partial(require_memory, resolved, frames=frames)

    with ExitStack() as stack:
        envs: Envs
        if workers:
            # Making envs may draw random numbers. If the workers fail, those draws are undone.
            untouched_generators = global_states()
            _check_memory_on_a_sample(source, settings.envs, check_memory)
            try:
                envs = stack.enter_context(make_subproc_envs(find, settings.envs, workers))
            except Error:  # Under `auto`, an env that cannot be sent to a worker stays here.
                if settings.env_workers != "auto":
                    raise
                workers = 0
                set_global_states(untouched_generators)
        if not workers:
            envs = stack.enter_context(make_envs(source, settings.envs, check_memory))
        yield envs, workers


def _resolve_auto(
    config: RunConfig, recipe: Recipe, source: EnvSource, find: FindEnv, on_update: object
) -> tuple[int, FindEnv]:
    """Return the number of workers for `auto`, and the function by which they find the env.

    The number depends on a timing, which varies from run to run, and must not change what the run
    computes. So workers are chosen only for an env that plays the same in a worker as it does here.
    """
    settings = config.algorithm
    if isinstance(settings, A3C) or source.vector:
        return 0, find
    with refusing(f"The env {source.label} could not be made"):
        code = EnvCode(source, recipe.wrappers)
    if not code.is_isolated(recipe.options, on_update):
        return 0, find
    # With the fused learner, the workers play a whole rollout for each request. With autograd, this
    # process computes the actions, so it exchanges messages with the workers at every step.
    steps_per_exchange = 1 if needs_autograd(config) else settings.horizon
    steps_per_rank = config.steps // (config.ranks or 1)
    workers = workers_for(source, settings.envs, steps_per_rank, steps_per_exchange)
    if not workers:
        return 0, find
    return workers, partial(_find_unchanged, find, recipe.wrappers, code.outline())


def _find_unchanged(find: FindEnv, wrappers: Sequence[Wrapper], outline: list[str]) -> EnvSource:
    """Find the env in a worker. Raises `InputError` if its code differs from the parent's.

    `outline` describes the env's code and constants in the parent process. A worker imports the env
    afresh, so it misses a change that the user's script has made, such as `maze.SIZE = 20`.
    """
    source = find()
    if EnvCode(source, wrappers).outline() != outline:
        raise InputError("The script has changed the env's module.")
    return source


def _check_memory_on_a_sample(source: EnvSource, env_count: int, check_memory: CheckMemory) -> None:
    """Make an eighth of the envs here, and judge from them whether all fit in memory.

    The workers cannot check that themselves, since none of them sees what the others take.
    """

    def check_all(observations: Space[Any], actions: Space[Any], _: int, env_bytes: float) -> None:
        check_memory(observations, actions, env_count, env_bytes)

    with make_envs(source, 1 + env_count // 8, check_all):
        pass  # `make_envs` has called `check_all`, which raises if the envs do not fit.


def workers_for(source: EnvSource, env_count: int, steps: int, steps_per_exchange: int) -> int:
    """Time a few steps of the env, and choose the number of workers by the quickest of them.

    The timing stops as soon as a step is too quick for workers to pay, so a fast env is stepped
    only once. An env that fails here is left to fail in training, which saves the run and says why.
    """
    if env_count == 1:
        return 0
    workers = 0
    quickest = _StepTime(math.inf, math.inf)
    with suppress(Exception), closing(_time_steps(source)) as step_times:
        for step_time in islice(step_times, _PROBED_STEPS):
            quickest = min(quickest, step_time)
            seconds, busy_seconds = quickest
            workers = best_count(
                seconds, busy_seconds, env_count, steps, cores(), steps_per_exchange
            )
            if not workers:
                break
    return workers


def best_count(
    seconds: float,
    busy_seconds: float,
    env_count: int,
    steps: int,
    core_count: int,
    steps_per_exchange: int = 1,
) -> int:
    """Return the number of workers that takes `steps` steps soonest, or 0 if none saves enough.

    A step of one env takes `seconds`, of which it computes for `busy_seconds` and waits for the
    rest. The workers step every env `steps_per_exchange` times for each exchange with the parent.
    """
    if busy_seconds > _BUSY_SHARE * seconds:
        busy_seconds = seconds

    def seconds_with(workers: int) -> float:
        # One step of all the envs lasts until the worker with the most envs is done, and at least
        # as long as the cores need for all the computing.
        stepping = max(
            math.ceil(env_count / workers) * seconds, env_count * busy_seconds / core_count
        )
        messaging = workers * MESSAGE_SECONDS / steps_per_exchange
        return START_SECONDS + steps / env_count * (stepping + messaging)

    best = min(range(2, min(env_count, MAX_WORKERS) + 1), key=seconds_with)
    seconds_to_beat = (1 - MIN_GAIN) * steps * seconds
    if seconds_with(best) < seconds_to_beat:
        return best
    return 0


def _time_steps(source: EnvSource) -> Generator[_StepTime, None, None]:
    """Step a spare copy of the env for ever, and yield how long each step took.

    It yields nothing for a vector env or a compiled one, which have their own ways of stepping many
    copies.

    An env that draws from a global random generator, perhaps through a library, would play
    differently in workers. For such a step it yields a time of zero, so that no workers are chosen.
    """
    with (
        warnings.catch_warnings(action="ignore"),
        seeded_globals(np.random.SeedSequence(_PROBE_SEED)),
        make_envs(source, 1) as envs,
    ):
        if not isinstance(envs, SyncEnvs) or compiled_copies(envs):
            return
        envs.reset(_PROBE_SEED)
        distribution = distribution_for(envs.action_space, "auto")
        rng = np.random.default_rng(_PROBE_SEED)
        while True:
            actions = _untrained_action(distribution, envs.masks, rng)
            started = time.perf_counter()
            busy_before = time.process_time()
            envs.step(actions)
            step_time = _StepTime(time.perf_counter() - started, time.process_time() - busy_before)
            if drew_from_globals(_PROBE_SEED):
                step_time = _StepTime(0, 0)
            yield step_time


def _untrained_action(distribution: Distribution, masks: Array, rng: np.random.Generator) -> Array:
    """Draw a legal action for a single env, as an untrained policy would."""
    outputs = masked(np.zeros((1, distribution.size)), masks)
    raw_log_std = np.full(distribution.log_stds, INITIAL_RAW_LOG_STD)
    sample = distribution.sample(outputs, raw_log_std, distribution.noise(rng, 1))
    return distribution.to_env(sample)
