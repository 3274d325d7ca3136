"""Estimates how much memory a run needs, so that one too large is refused before it starts."""

import math
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
from gymnasium.spaces import Space

from upslope.config.run import RunConfig
from upslope.errors import InputError
from upslope.parallel.processes import cores
from upslope.parallel.ranks import local_ranks
from upslope.policy.distributions import distribution_for
from upslope.policy.memory import lstm_width
from upslope.policy.model import Trunk, architecture_for
from upslope.policy.observation_encoder import Encoder, OneHot
from upslope.run.devices import MAX_FUSED_THREADS, SMALL_NETWORK, needs_autograd
from upslope.text import counted

_PARAMETER_BYTES = 4 * 12
"""The weight, its gradient and Adam's moments; their copies for a checkpoint, and its bytes."""

_THREAD_BYTES = 4 * 4
"""For each weight and each of the fused learner's threads: two copies, and two of its gradient."""

_STEP_BYTES = 150
"""Besides a step's observation and action: rewards, values, running totals and advantages."""

_LSTM_UNIT_BYTES = 200
"""For each step of a minibatch: a unit's gates and states, their gradients, and the padding."""

_WORKER_BYTES = 200e6
"""An A3C worker's own Python and libraries."""
_ENV_WORKER_BYTES = 150e6
"""With Numba, which it acts with."""

_WIDE_ONE_HOT = 100_000

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_memory(
    config: RunConfig,
    observations: Space[Any],
    actions: Space[Any],
    envs: int,
    env_bytes: float = 0,
    *,
    frames: int = 1,
    trunk: Trunk | None = None,
) -> None:
    """`observations` is the space of one frame, and `env_bytes` what one copy of the env takes."""
    settings, encoder = config.algorithm, Encoder(observations, normalize=False)
    distribution = distribution_for(actions, "auto")
    width = lstm_width(settings)
    shape = architecture_for(encoder, trunk, distribution, settings.hidden, True, width)
    inputs = shape.features if trunk else 0 if config.network else frames * encoder.size
    parameters = replace(shape, features=inputs).size
    parameters += trunk.parameter_count + trunk.frozen_count if trunk else 0

    steps = envs * settings.horizon
    waiting = min(envs * getattr(settings, "max_pending", 0), config.steps)
    # A step is held three times over: in the rollout, in the batch and in the shuffled batch.
    feature_bytes = frames * encoder.dtype.itemsize + 4 * shape.memory_size
    step_bytes = 3 * (feature_bytes + 2 * shape.outputs) + _STEP_BYTES
    rollout = (steps + waiting) * step_bytes + 2 * steps * frames * encoder.layout.dtype.itemsize
    on_cpu = config.device in ("auto", "cpu")
    if on_cpu and not encoder.images and (config.backend == "autograd" or config.network or width):
        activations = 12 * sum(settings.hidden) + _LSTM_UNIT_BYTES * width
        rollout += (steps + waiting) // settings.minibatches * activations

    threads = min(cores(), MAX_FUSED_THREADS) if parameters >= SMALL_NETWORK else 1
    parameter_bytes = _PARAMETER_BYTES + (0 if needs_autograd(config) else threads * _THREAD_BYTES)
    workers = getattr(settings, "workers", 0)
    copies = max(1, workers)
    steppers = 0 if settings.env_workers == "auto" else settings.env_workers
    needs = {
        f"rollouts of {counted(steps + waiting, 'step')}. Lower envs or horizon"
        + ", or max_pending" * (waiting > steps): copies * (1 + bool(steppers)) * rollout,
        f"a network of {parameters:,} parameters. Lower hidden": (
            (1 + workers / 2) * parameters * parameter_bytes
        ),
        f"{counted(envs, 'copy', 'copies')} of the env. Lower envs": (1 + workers)
        * envs
        * env_bytes,
        f"{counted(workers, 'process', 'processes')}. Lower workers": workers * _WORKER_BYTES,
        f"{counted(steppers, 'process', 'processes')}. Lower env_workers": steppers
        * _ENV_WORKER_BYTES,
    }
    needed = local_ranks() * sum(needs.values())
    limit, limited_by = machine_bytes(), "this machine has"
    if needed <= limit:
        needed = rollout + parameters * parameter_bytes + envs * env_bytes
        limit, limited_by = process_bytes(), "ulimit leaves this process"
    if needed > limit:
        raise InputError(
            f"These settings need about {_size(needed)} of memory, and {limited_by} "
            f"{_size(limit)}. The most goes to {max(needs, key=needs.__getitem__)}."
            + _one_hot_note(encoder)
        )


def machine_bytes() -> float:
    limits = [psutil.virtual_memory().total]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def process_bytes() -> float:
    """Return how much more this process may allocate under `ulimit -v` and `ulimit -d`."""
    room = math.inf
    if sys.platform == "linux":  # Other systems lack these limits, or do not enforce them.
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            limit, _ = process.rlimit(kind)
            if limit != psutil.RLIM_INFINITY:
                room = min(room, max(0, limit - taken))
    return room


def _one_hot_note(encoder: Encoder) -> str:
    inputs = sum(part.size for part in encoder.parts if isinstance(part, OneHot))
    if inputs < _WIDE_ONE_HOT:
        return ""
    return (
        f" The likely cause is the observation's {inputs:,} discrete values, each of which is an "
        "input. If they are a quantity, use a Box."
    )


def _size(size: float) -> str:
    return f"{size / 1e9:,.{1 if size < 1e11 else 0}f} GB"
