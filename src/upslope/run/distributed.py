"""Training under `torchrun`. With these wrappers, the ranks compute what one process would."""

from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upslope.algorithm.collector import Collector
from upslope.algorithm.learner import Diagnostics, Learner
from upslope.algorithm.rollout import Batch, Rollout, Statistics
from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.config.run import RunConfig
from upslope.errors import InputError
from upslope.parallel.ranks import Ranks
from upslope.policy.model import Network
from upslope.policy.normalization import Moments
from upslope.run.divergence import LearnerWrapper
from upslope.storage.logs import RECENT


class DistributedCollector:
    """Each rank keeps its own rollout, and gets the statistics of all."""

    def __init__(self, collector: Collector, ranks: Ranks) -> None:
        self._collector, self._ranks = collector, ranks

    def collect(self, state: State) -> tuple[Rollout, Statistics]:
        rollout, own = self._collector.collect(state)
        shared = own.steps, own.episodes, own.recent, own.moments
        steps, episodes, recent, moments = zip(*self._ranks.gather(shared), strict=True)
        # Each rank's last episodes take turns, so that the recent ones are not all from one rank.
        turns = [some[-i] for i in range(RECENT, 0, -1) for some in recent if len(some) >= i]
        return rollout, own._replace(
            steps=sum(steps),
            ready_steps=max(steps),
            episodes=sum(episodes),
            recent=turns,
            moments=[reduce(Moments.merged, parts) for parts in zip(*moments, strict=True)],
        )


class DistributedLearner(LearnerWrapper):
    """Averages the gradients. Each rank weighs as much as it has samples, which may be none."""

    def __init__(self, learner: Learner, ranks: Ranks) -> None:
        super().__init__(learner)
        self._ranks, self._gradient = ranks, _as_tensor(learner.gradient)
        # One message holds the gradient, the diagnostics and the number of samples.
        self._sums = self._gradient.new_empty(len(self._gradient) + len(Diagnostics._fields) + 1)

    def compute_gradients(self, batch: Batch) -> Diagnostics:
        sums, length = self._sums, len(self._gradient)
        if batch.size:
            diagnostics = self.learner.compute_gradients(batch)
            torch.cat([self._gradient, sums.new_tensor([*diagnostics, 1])], out=sums)
            sums *= batch.size
        else:
            sums.zero_()
        self._ranks.sum(sums)
        *totals, size = sums[length:].tolist()
        torch.div(sums[:length], size, out=self._gradient)
        return Diagnostics(*(total / size for total in totals))

    def all_gather(self, numbers: Array) -> Array:
        return np.concatenate(self._ranks.gather(numbers))

    def finish_update(self) -> None:
        # Another kind of CPU may round a step differently.
        self._ranks.copy_first(_as_tensor(self.learner.parameters))
        self.learner.finish_update()


def start_together(config: RunConfig, network: Network, ranks: Ranks) -> None:
    """Give every rank the first one's weights. Ranks whose settings differ are refused, since they
    would wait for each other for ever. Their paths and env workers may differ."""
    free = ("env", "env_options", "wrappers", "network", "init", "env_workers")
    own = {name: value for name, value in config.flat().items() if name not in free}
    own["the number of wrappers"] = len(config.wrappers)
    own["the number of weights"] = len(network.parameters)
    first, *others = ranks.gather(own)
    for rank, settings in enumerate(others, 1):
        for name, value in first.items():
            if settings.get(name) != value:
                raise InputError(
                    f"{name} is {value} on rank 0, and {settings.get(name)} on rank {rank}. Give "
                    "every rank the same env and settings: each derives its own env seeds."
                )
    ranks.copy_first(_as_tensor(network.parameters))


def _as_tensor(vector: Any) -> Tensor:
    return vector if isinstance(vector, Tensor) else torch.from_numpy(vector)
