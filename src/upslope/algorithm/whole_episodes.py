"""REINFORCE's Monte Carlo returns: steps wait until their episode has ended."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from upslope.algorithm.collector import Collector
from upslope.algorithm.rollout import Rollout, Statistics
from upslope.algorithm.state import State


class WholeEpisodeCollector:
    """Holds back the steps of unfinished episodes, and puts them in front of the next rollout.

    A step keeps the log-probability that it was taken with, so the loss's ratio corrects for the
    updates that happen while it waits. Once an env has `max_pending` steps waiting, or the run
    ends, they are released, and their returns are cut as at a time limit.
    """

    def __init__(
        self, collector: Collector, max_pending: int, steps: int, gather: Callable[[int], list[int]]
    ) -> None:
        """`gather` collects one value from each process that trains with this one."""
        self._collector, self._gather = collector, gather
        self._max_pending, self._steps = max_pending, steps

    def collect(self, state: State) -> tuple[Rollout, Statistics]:
        rollout, statistics = self._collector.collect(state)
        episodes = state.open_episodes
        if episodes.pending is not None:
            rollout, episodes.pending = _joined(episodes.pending, rollout), None
        if state.step + statistics.steps < self._steps:
            rollout, episodes.pending = _split_finished(rollout, self._max_pending)
        ready = max(self._gather(int(np.count_nonzero(rollout.valid))))
        return rollout, statistics._replace(ready_steps=ready)


def _joined(earlier: Rollout, later: Rollout) -> Rollout:
    arrays = {
        name: np.concatenate([array, getattr(later, name)])
        for name, array in vars(earlier).items()
        if name != "next_features"
    }
    return replace(later, **arrays)


def _split_finished(rollout: Rollout, max_pending: int) -> tuple[Rollout, Rollout | None]:
    """The steps whose return is known, and those that have to wait."""
    finished = np.logical_or.accumulate((rollout.terminated | rollout.truncated)[::-1])[::-1]
    waiting = rollout.valid & ~finished
    waiting &= waiting.sum(axis=0) < max_pending
    ready = replace(rollout, valid=rollout.valid & ~waiting)
    if not waiting.any():
        return ready, None
    first = int(waiting.any(axis=1).argmax())
    arrays = {name: array[first:] for name, array in vars(replace(rollout, valid=waiting)).items()}
    arrays["final_features"] = rollout.final_features[np.count_nonzero(rollout.truncated[:first]) :]
    arrays["next_features"] = rollout.next_features
    return ready, Rollout(**arrays)
