"""Training under `torchrun`. With these wrappers, the ranks compute what one process would.

A *rank* is one of the processes that `torchrun` has started. Each has its own envs.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from upslope.algorithm.collector import Collector
from upslope.algorithm.learner import Diagnostics, Learner
from upslope.algorithm.rollout import Batch, Rollout, Statistics
from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.config.run import RunConfig
from upslope.envs.info import Episode
from upslope.errors import InputError
from upslope.parallel.ranks import Ranks
from upslope.policy.model import Network
from upslope.policy.normalization import Moments
from upslope.run.divergence import LearnerWrapper
from upslope.storage.logs import RECENT

_MAY_DIFFER = (
    "env",
    "env_options",
    "eval_env",
    "eval_env_options",
    "wrappers",
    "network",
    "init",
    "env_workers",
)
"""The settings that ranks need not agree on: those that hold paths, and the env workers."""


class _RankTotals(NamedTuple):
    """The part of one rank's `Statistics` that the others need."""

    steps: int
    episodes: int
    recent: list[Episode]
    moments: list[Moments]


class DistributedCollector:
    """Each rank keeps its own rollout, and gets the statistics of all."""

    def __init__(self, collector: Collector, ranks: Ranks) -> None:
        self._collector = collector
        self._ranks = ranks

    def collect(self, state: State) -> tuple[Rollout, Statistics]:
        """Play this rank's rollout, and return it with statistics that count every rank's."""
        rollout, local = self._collector.collect(state)
        local_totals = _RankTotals(local.steps, local.episodes, local.recent, local.moments)
        all_totals = self._ranks.gather(local_totals)
        steps = [totals.steps for totals in all_totals]
        return rollout, local._replace(
            steps=sum(steps),
            ready_steps=max(steps),
            episodes=sum(totals.episodes for totals in all_totals),
            recent=_interleave_recent(all_totals),
            moments=_merge_moments(all_totals),
        )


def _interleave_recent(all_totals: list[_RankTotals]) -> list[Episode]:
    """Merge the ranks' recent episodes, oldest first, by taking one from each rank in turn.

    The run keeps only the end of this list, which would otherwise come from the last rank alone.
    """
    episodes = []
    for from_end in range(RECENT, 0, -1):
        for totals in all_totals:
            if len(totals.recent) >= from_end:
                episodes.append(totals.recent[-from_end])
    return episodes


def _merge_moments(all_totals: list[_RankTotals]) -> list[Moments]:
    """Return each mean and variance over the steps of all ranks."""
    merged = list(all_totals[0].moments)
    for totals in all_totals[1:]:
        for index, moments in enumerate(totals.moments):
            merged[index] = merged[index].merged(moments)
    return merged


class DistributedLearner(LearnerWrapper):
    """Averages the gradients. Each rank weighs as much as it has samples, which may be none."""

    def __init__(self, learner: Learner, ranks: Ranks) -> None:
        super().__init__(learner)
        self._ranks = ranks
        self._gradient = _as_tensor(learner.gradient)
        message_size = len(self._gradient) + len(Diagnostics._fields) + 1
        self._message = self._gradient.new_empty(message_size)
        """What the ranks add up: the gradient, the diagnostics and a 1, each multiplied by this
        rank's number of samples. The last entry of the sum is thus the total number of samples."""

    def compute_gradients(self, batch: Batch) -> Diagnostics:
        """Set the gradient to the mean over all ranks' samples, and return their diagnostics."""
        message = self._message
        if batch.size:
            diagnostics = self.learner.compute_gradients(batch)
            torch.cat([self._gradient, message.new_tensor([*diagnostics, 1])], out=message)
            message *= batch.size
        else:
            message.zero_()
        self._ranks.sum(message)

        gradient_size = len(self._gradient)
        *diagnostic_sums, sample_count = message[gradient_size:].tolist()
        torch.div(message[:gradient_size], sample_count, out=self._gradient)
        return Diagnostics._make(total / sample_count for total in diagnostic_sums)

    def all_gather(self, numbers: Array) -> Array:
        """Join these numbers with those of the other ranks, in the ranks' order."""
        return np.concatenate(self._ranks.gather(numbers))

    def finish_update(self) -> None:
        """Give every rank the first one's weights, since different CPUs may round differently."""
        self._ranks.copy_first(_as_tensor(self.learner.parameters))
        self.learner.finish_update()


def start_together(config: RunConfig, network: Network, ranks: Ranks) -> None:
    """Give every rank the first one's weights.

    Ranks whose settings differ are refused, since they would wait for each other for ever.
    """
    local_settings = config.flat()
    for name in _MAY_DIFFER:
        local_settings.pop(name, None)
    local_settings["the number of wrappers"] = len(config.wrappers)
    local_settings["the number of weights"] = len(network.parameters)

    settings_by_rank = ranks.gather(local_settings)
    for rank, settings in enumerate(settings_by_rank[1:], start=1):
        for name, first_value in settings_by_rank[0].items():
            if settings.get(name) != first_value:
                raise InputError(
                    f"{name} is {first_value} on rank 0, and {settings.get(name)} on rank {rank}. "
                    "Give every rank the same env and settings: each derives its own env seeds."
                )
    ranks.copy_first(_as_tensor(network.parameters))


def _as_tensor(vector: Any) -> Tensor:
    """Return a tensor that shares its memory with this array or tensor."""
    return vector if isinstance(vector, Tensor) else torch.from_numpy(vector)
