"""`env_workers = "auto"`: whether an env is slow enough to gain from worker processes."""

import math
import time
import warnings
from collections.abc import Generator
from contextlib import closing, suppress
from itertools import islice

import numpy as np
import torch

from upslope.arrays import Array
from upslope.envs.lookup import EnvSource
from upslope.envs.make import make_envs
from upslope.envs.random_state import seeded_globals
from upslope.envs.sync import SyncEnvs
from upslope.policy.distributions import Distribution, distribution_for
from upslope.policy.distributions.categorical import masked
from upslope.policy.network import INITIAL_SPREAD
from upslope.processes import cores

MAX_WORKERS = 16
START_SECONDS = 2.0
"""What starting the workers costs, with room to spare."""
MESSAGE_SECONDS = 2.5e-4
"""What each worker adds to every step."""
GAIN = 0.25
"""The least share of the envs' time that workers have to save."""

_PROBED_STEPS = 6


def workers_for(source: EnvSource, count: int, steps: int) -> int:
    """Goes by the quickest of a few steps, so a quick env is hardly touched.

    A vector env has its own way of stepping many. An env that fails here is left to fail in
    training, which saves the run and says why.
    """
    if source.vector or count == 1:
        return 0
    workers, quickest = 0, (math.inf, math.inf)
    with suppress(Exception), closing(_timed_steps(source)) as timings:
        for timing in islice(timings, _PROBED_STEPS):
            quickest = min(quickest, timing)
            if not (workers := best_count(*quickest, count, steps, cores())):
                break
    return workers


def best_count(seconds: float, busy: float, count: int, steps: int, cores: int) -> int:
    """A step of one env takes `seconds`, of which it computes for `busy` and waits for the rest."""

    def total(workers: int) -> float:
        slowest = max(-(-count // workers) * seconds, count * busy / cores)
        return START_SECONDS + steps / count * (slowest + workers * MESSAGE_SECONDS)

    best = min(range(2, min(count, MAX_WORKERS) + 1), key=total)
    return best if total(best) < (1 - GAIN) * steps * seconds else 0


def _timed_steps(source: EnvSource) -> Generator[tuple[float, float], None, None]:
    """The seconds and the busy seconds of legal steps in a spare copy. The run is not touched."""
    with (
        warnings.catch_warnings(action="ignore"),
        seeded_globals(np.random.SeedSequence(0)),
        make_envs(source, 1) as envs,
    ):
        if not isinstance(envs, SyncEnvs):
            return
        envs.reset(0)
        distribution, rng = distribution_for(envs.action_space, "auto"), np.random.default_rng(0)
        while True:
            actions = distribution.decode(_samples(distribution, envs.masks, rng))
            started, computed = time.perf_counter(), time.process_time()
            envs.step(actions)
            yield time.perf_counter() - started, time.process_time() - computed


def _samples(distribution: Distribution, masks: Array, rng: np.random.Generator) -> Array:
    """As an untrained policy draws them."""
    outputs = torch.zeros(1, distribution.size, dtype=torch.float32, device="cpu")
    spread = outputs.new_zeros(distribution.spread_size)
    return distribution.sample(masked(outputs, masks), spread + INITIAL_SPREAD, rng).numpy()
