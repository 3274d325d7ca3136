"""REINFORCE's Monte Carlo returns: steps wait until their episode has ended."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from upslope.algorithm.collector import Collector
from upslope.algorithm.rollout import PER_STEP_FIELDS, Rollout, Statistics, joined
from upslope.algorithm.state import State
from upslope.arrays import Array


@dataclass
class WholeEpisodeCollector:
    """Holds back the steps of unfinished episodes, and puts them in front of the next rollout.

    A step keeps the log-probability that it was taken with, so the loss's ratio corrects for the
    updates that happen while it waits. Once an env has `max_pending` steps waiting, or the run
    ends, they are released, and their returns are cut as at a time limit.
    """

    collector: Collector
    max_pending: int
    total_steps: int
    """The length of the whole run."""
    gather: Callable[[int], list[int]]
    """Collects one value from each process that trains with this one."""

    def collect(self, state: State) -> tuple[Rollout, Statistics]:
        """Play the next rollout, and return one in which the steps to learn from now are valid."""
        rollout, statistics = self.collector.collect(state)
        episodes = state.open_episodes
        if episodes.pending is not None:
            rollout = joined(episodes.pending, rollout)
            episodes.pending = None
        is_last_rollout = state.step + statistics.steps >= self.total_steps
        if not is_last_rollout:
            waiting = _waiting_steps(rollout, self.max_pending)
            episodes.pending = _held_back(rollout, waiting)
            rollout = replace(rollout, valid=rollout.valid & ~waiting)
        ready_steps = int(np.count_nonzero(rollout.valid))
        # Under torchrun all the processes have to take the same number of gradient steps, so each
        # reports the largest count that any of them has.
        return rollout, statistics._replace(ready_steps=max(self.gather(ready_steps)))


def _waiting_steps(rollout: Rollout, max_pending: int) -> Array:
    """Mark the steps whose episode has not ended yet, `[time, env]`.

    In an env that has `max_pending` such steps or more, none is marked, which releases them all.
    """
    ended = rollout.terminated | rollout.truncated
    has_an_end_ahead = np.logical_or.accumulate(ended[::-1])[::-1]
    waiting: Array = rollout.valid & ~has_an_end_ahead
    waiting &= waiting.sum(axis=0) < max_pending
    return waiting


def _held_back(rollout: Rollout, waiting: Array) -> Rollout | None:
    """Return the rollout from its first waiting step on, with only the waiting steps valid."""
    if not waiting.any():
        return None
    first = int(waiting.any(axis=1).argmax())
    arrays = {name: getattr(rollout, name)[first:] for name in PER_STEP_FIELDS}
    arrays["valid"] = waiting[first:]
    # `final_features` has a row for each truncation, so drop the rows of those before `first`.
    earlier_truncations = np.count_nonzero(rollout.truncated[:first])
    return Rollout(
        **arrays,
        final_features=rollout.final_features[earlier_truncations:],
        next_features=rollout.next_features,
    )
