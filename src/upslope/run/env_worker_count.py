"""Where a run's envs are stepped: in this process or, if they are slow, in worker processes."""

import math
import pickle
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import islice

import numpy as np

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
from upslope.parallel.processes import cores
from upslope.policy.distributions import distribution_for
from upslope.policy.masks import masked
from upslope.policy.model import INITIAL_RAW_LOG_STD
from upslope.run.devices import needs_autograd
from upslope.run.isolation import EnvCode
from upslope.run.ram import require_memory

FindEnv = Callable[[], EnvSource]

MAX_WORKERS = 16
START_SECONDS = 3.0
"""What starting the workers costs, with room to spare."""
MESSAGE_SECONDS = 2.5e-4
"""What each worker adds to every exchange."""
GAIN = 0.25
"""The least share of the envs' time that workers have to save."""

_PROBED_STEPS = 6


@contextmanager
def make_training_envs(
    config: RunConfig,
    recipe: Recipe,
    find: FindEnv,
    frames: int,
    on_update: object,
) -> Iterator[tuple[Envs, int]]:
    """Yield the envs, and how many workers step them.

    `auto` goes by a timing, which must not change what the run computes. So it starts workers only
    for an env that plays the same in them.
    """
    settings, source = config.algorithm, find()
    options, wrappers = recipe.options, recipe.wrappers
    workers = settings.env_workers
    if workers == "auto":
        workers = 0
        if not isinstance(settings, A3C) and not source.vector:
            with refusing(f"The env {source.label} could not be made"):
                code = EnvCode(source, wrappers)
            if code.is_isolated(options, on_update):
                horizon = 1 if needs_autograd(config) else settings.horizon
                steps = config.steps // (config.ranks or 1)
                workers = workers_for(source, settings.envs, steps, horizon)
            if workers:
                find = partial(_find_unchanged, find, wrappers, code.outline())
    resolved = config.replace(algorithm=settings.replace(env_workers=workers))
    check_memory = partial(require_memory, resolved, frames=frames)
    with ExitStack() as stack:
        envs: Envs
        if workers:
            untouched = global_states()
            _check_memory_on_a_sample(source, settings.envs, check_memory)
            try:
                envs = stack.enter_context(make_subproc_envs(find, settings.envs, workers))
            except Error:  # Under `auto`, an env that cannot be sent to a worker stays here.
                if settings.env_workers != "auto":
                    raise
                workers = 0
                set_global_states(untouched)
        if not workers:
            envs = stack.enter_context(make_envs(source, settings.envs, check_memory))
        yield envs, workers


def _find_unchanged(
    find: Callable[[], EnvSource], wrappers: Sequence[Wrapper], outline: list[str]
) -> EnvSource:
    """Find the env in a worker. Raises `InputError` if it is not as the script has left it."""
    source = find()
    if EnvCode(source, wrappers).outline() != outline:
        raise InputError("The script has changed the env's module.")
    return source


def _check_memory_on_a_sample(source: EnvSource, count: int, check_memory: CheckMemory) -> None:
    """No worker sees what the others take, so the size of the whole is judged here first."""
    with make_envs(source, 1 + count // 8, lambda a, b, _, size: check_memory(a, b, count, size)):
        pass


def workers_for(source: EnvSource, count: int, steps: int, horizon: int) -> int:
    """Resolves `auto` from the quickest of a few steps. A fast env takes only one.

    A vector env and a compiled one have their own ways of stepping many. An env that fails here is
    left to fail in training, which saves the run and says why.
    """
    if count == 1:
        return 0
    workers, quickest = 0, (math.inf, math.inf)
    with suppress(Exception), closing(_timed_steps(source)) as timings:
        for timing in islice(timings, _PROBED_STEPS):
            quickest = min(quickest, timing)
            if not (workers := best_count(*quickest, count, steps, cores(), horizon)):
                break
    return workers


def best_count(
    seconds: float, busy: float, count: int, steps: int, cores: int, horizon: int = 1
) -> int:
    """A step of one env takes `seconds`, of which it computes for `busy` and waits for the rest.
    The workers take `horizon` steps for each exchange with the parent."""

    def total(workers: int) -> float:
        slowest = max(-(-count // workers) * seconds, count * busy / cores)
        return START_SECONDS + steps / count * (slowest + workers * MESSAGE_SECONDS / horizon)

    best = min(range(2, min(count, MAX_WORKERS) + 1), key=total)
    return best if total(best) < (1 - GAIN) * steps * seconds else 0


def _timed_steps(source: EnvSource) -> Generator[tuple[float, float], None, None]:
    """Yield the seconds and the busy seconds of legal steps in a spare copy. An env that may not
    have workers, as when a library draws from a global generator for it, takes no time."""
    with (
        warnings.catch_warnings(action="ignore"),
        seeded_globals(np.random.SeedSequence(0)),
        ExitStack() as stack,
    ):
        untouched = pickle.dumps(global_states())
        envs = stack.enter_context(make_envs(source, 1))
        if not isinstance(envs, SyncEnvs) or compiled_copies(envs):
            return
        envs.reset(0)
        distribution, rng = distribution_for(envs.action_space, "auto"), np.random.default_rng(0)
        raw_log_std = np.full(distribution.log_stds, INITIAL_RAW_LOG_STD)
        while True:  # With the actions of an untrained policy.
            outputs = masked(np.zeros((1, distribution.size)), envs.masks)
            actions = distribution.to_env(
                distribution.sample(outputs, raw_log_std, distribution.noise(rng, 1))
            )
            started, computed = time.perf_counter(), time.process_time()
            envs.step(actions)
            timing = time.perf_counter() - started, time.process_time() - computed
            yield timing if pickle.dumps(global_states()) == untouched else (0, 0)
