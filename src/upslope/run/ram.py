"""Estimates how much RAM a run needs, so that one too large is refused before it starts."""

import math
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
from gymnasium.spaces import Space

from upslope.config.algorithms import GePPO
from upslope.config.run import RunConfig
from upslope.errors import InputError
from upslope.parallel.processes import cores
from upslope.parallel.ranks import local_ranks
from upslope.policy.distributions import distribution_for
from upslope.policy.memory import lstm_width
from upslope.policy.model import Trunk, architecture_for
from upslope.policy.observation_encoder import Encoder, OneHot
from upslope.portable.wording import counted
from upslope.run.choice import with_chosen_algorithm
from upslope.run.devices import MAX_FUSED_THREADS, SMALL_NETWORK, needs_autograd

_FLOAT_BYTES = 4

_PARAMETER_BYTES = 12 * _FLOAT_BYTES
"""The weight, its gradient and Adam's moments; their copies for a checkpoint, and its bytes."""

_THREAD_BYTES = 4 * _FLOAT_BYTES
"""For each weight and each of the fused learner's threads: two copies, and two of its gradient."""

_STEP_BYTES = 150
"""Besides a step's observation and action: rewards, values, running totals and advantages."""

_HIDDEN_UNIT_BYTES = 12
"""For each step of a minibatch: what autograd keeps of a hidden unit."""

_LSTM_UNIT_BYTES = 200
"""For each step of a minibatch: a unit's gates and states, their gradients, and the padding."""

_A3C_WORKER_BYTES = 200e6
"""An A3C worker's own Python and libraries."""

_ENV_WORKER_BYTES = 150e6
"""An env worker's own Python and libraries, with Numba, which it acts with."""

_WIDE_ONE_HOT = 100_000
"""This many one-hot inputs are probably a mistake in the observation space."""

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_memory(
    config: RunConfig,
    observations: Space[Any],
    actions: Space[Any],
    env_count: int,
    env_bytes: float = 0,
    *,
    frames: int = 1,
    trunk: Trunk | None = None,
) -> None:
    """Refuse settings that need more memory than the machine has, or this process may take.

    `observations` is the space of one frame, `frames` is how many frames are stacked, and
    `env_bytes` is what one copy of the env takes. The `trunk` is the convolutions or the user's
    network in front of the actor and the critic. It is given only once it has been built.
    """
    encoder = Encoder(observations, normalize=False)
    estimate = _Estimate(config, encoder, actions, env_count, env_bytes, frames, trunk)
    bytes_by_use = estimate.bytes_by_use()

    # The machine has to hold all the processes of the run. If it can, check the second limit, which
    # `ulimit` sets for each process alone.
    needed = local_ranks() * sum(bytes_by_use.values())
    limit = machine_bytes()
    limited_by = "this machine has"
    if needed <= limit:
        needed = estimate.bytes_in_one_process()
        limit = process_bytes()
        limited_by = "ulimit leaves this process"
    if needed > limit:
        largest_use = max(bytes_by_use, key=lambda use: bytes_by_use[use])
        raise InputError(
            f"These settings need about {_gigabytes(needed)} of memory, and {limited_by} "
            f"{_gigabytes(limit)}. The most goes to {largest_use}.{_one_hot_note(encoder)}"
        )


class _Estimate:
    """The memory that a run takes, worked out from its settings and its spaces.

    Under `torchrun`, it is the memory of one rank: one of the processes that `torchrun` starts.
    """

    def __init__(
        self,
        config: RunConfig,
        encoder: Encoder,
        actions: Space[Any],
        env_count: int,
        env_bytes: float,
        frames: int,
        trunk: Trunk | None,
    ) -> None:
        # The envs are made before an algorithm is chosen, so this has to foresee the choice.
        config = with_chosen_algorithm(config, suits_geppo=not encoder.images)
        settings = config.algorithm
        self._config = config
        self._encoder = encoder
        self._env_count = env_count
        self._env_bytes = env_bytes
        self._frames = frames
        self._trunk = trunk

        # The sizes of the layers, for the default distribution of these actions and with a critic.
        distribution = distribution_for(actions, "auto")
        self._architecture = architecture_for(
            encoder, trunk, distribution, settings.hidden, critic=True, lstm=lstm_width(settings)
        )

        self._new_steps = env_count * settings.horizon
        """How many steps all the envs take together in one rollout."""
        max_pending_per_env = getattr(settings, "max_pending", 0)  # Only REINFORCE has the setting.
        reused_steps = (getattr(settings, "reuse", 1) - 1) * self._new_steps
        self._earlier_steps = min(env_count * max_pending_per_env + reused_steps, config.steps)
        """How many steps of earlier rollouts REINFORCE may hold back, or GePPO keeps."""

    def bytes_by_use(self) -> dict[str, float]:
        """Return the bytes that each use of memory takes, summed over this process and its workers.

        Each key is a phrase for the error message, which names the use and the setting that reduces
        it, as in "16 copies of the env. Lower envs".
        """
        settings = self._config.algorithm
        a3c_workers = getattr(settings, "workers", 0)
        env_workers = 0 if settings.env_workers == "auto" else settings.env_workers

        held_steps = counted(self._new_steps + self._earlier_steps, "step")
        rollouts = f"rollouts of {held_steps}. Lower envs or horizon"
        if self._earlier_steps > self._new_steps:
            rollouts += ", or reuse" if isinstance(settings, GePPO) else ", or max_pending"
        rollout_copies = max(1, a3c_workers)
        if env_workers:  # Each holds its own envs' share, and the shares add up to a second copy.
            rollout_copies *= 2
        network_copies = 1 + a3c_workers / 2  # A worker's network is counted at half the cost.
        env_copies = (1 + a3c_workers) * self._env_count

        network = f"a network of {self._count_parameters():,} parameters. Lower hidden"
        envs = f"{counted(self._env_count, 'copy', 'copies')} of the env. Lower envs"
        a3c_processes = f"{counted(a3c_workers, 'process', 'processes')}. Lower workers"
        env_processes = f"{counted(env_workers, 'process', 'processes')}. Lower env_workers"
        return {
            rollouts: rollout_copies * self._rollout_bytes(),
            network: network_copies * self._network_bytes(),
            envs: env_copies * self._env_bytes,
            a3c_processes: a3c_workers * _A3C_WORKER_BYTES,
            env_processes: env_workers * _ENV_WORKER_BYTES,
        }

    def bytes_in_one_process(self) -> float:
        """Return the bytes that one rollout, one network and one set of envs take."""
        return self._rollout_bytes() + self._network_bytes() + self._env_count * self._env_bytes

    def _rollout_bytes(self) -> int:
        """Return the bytes of one rollout while it is learned from."""
        held_steps = self._new_steps + self._earlier_steps
        lstm_state_bytes = _FLOAT_BYTES * self._architecture.memory_size
        feature_bytes = self._frames * self._encoder.dtype.itemsize + lstm_state_bytes
        # A step is held three times over: in the rollout, in the batch and in the shuffled batch.
        step_bytes = 3 * (feature_bytes + 2 * self._architecture.outputs) + _STEP_BYTES
        observation_bytes = self._frames * self._encoder.layout.dtype.itemsize
        minibatch_steps = held_steps // self._config.algorithm.minibatches
        return int(
            held_steps * step_bytes
            + 2 * self._new_steps * observation_bytes
            + minibatch_steps * self._activation_bytes()
        )

    def _activation_bytes(self) -> int:
        """Return the bytes of activations that autograd keeps in RAM for each step of a minibatch.

        The estimate is 0 for the fused learner, on a GPU, and for observations with images.
        """
        config = self._config
        lstm_units = lstm_width(config.algorithm)
        uses_autograd = config.backend == "autograd" or config.network or lstm_units
        on_cpu = config.device in ("auto", "cpu")
        if not uses_autograd or not on_cpu or self._encoder.images:
            return 0
        return _HIDDEN_UNIT_BYTES * sum(config.algorithm.hidden) + _LSTM_UNIT_BYTES * lstm_units

    def _count_parameters(self) -> int:
        """Count the network's weights, as far as they are known before a trunk is built."""
        if self._trunk is not None:
            return self._architecture.size + self._trunk.parameter_count + self._trunk.frozen_count
        # The size of a user's network, and of its output, is unknown until it has been built.
        inputs = 0 if self._config.network else self._frames * self._encoder.size
        return replace(self._architecture, features=inputs).size

    def _network_bytes(self) -> int:
        """Return the bytes of one network, with all that the learner and a checkpoint add."""
        parameters = self._count_parameters()
        if needs_autograd(self._config):
            return parameters * _PARAMETER_BYTES
        threads = min(cores(), MAX_FUSED_THREADS) if parameters >= SMALL_NETWORK else 1
        return parameters * (_PARAMETER_BYTES + threads * _THREAD_BYTES)


def machine_bytes() -> float:
    """Return the machine's memory, or the container's limit if that is lower."""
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
        usage = process.memory_info()
        for resource, used in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
            soft_limit, _ = process.rlimit(resource)
            if soft_limit != psutil.RLIM_INFINITY:
                room = min(room, max(0, soft_limit - used))
    return room


def _one_hot_note(encoder: Encoder) -> str:
    """Return a sentence for the error message if a discrete observation has very many values.

    The sentence starts with a space. For any other observation, the result is empty.
    """
    inputs = sum(part.size for part in encoder.parts if isinstance(part, OneHot))
    if inputs < _WIDE_ONE_HOT:
        return ""
    return (
        f" The likely cause is the observation's {inputs:,} discrete values, each of which is an "
        "input. If they are a quantity, use a Box."
    )


def _gigabytes(size: float) -> str:
    """Spell a number of bytes in GB, with a decimal below 100."""
    if size < 1e11:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e9:,.0f} GB"
