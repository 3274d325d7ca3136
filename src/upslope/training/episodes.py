"""Totals over episodes, which run on from one rollout into the next."""

import math
from collections import deque
from typing import Any

import numpy as np

from upslope.arrays import Array
from upslope.objectives.advantages import discounted_sums
from upslope.policy.normalization import Moments, RunningMeanStd
from upslope.storage.logs import RECENT
from upslope.training.rollout import Rollout


class Episodes:
    def __init__(self, envs: int) -> None:
        self.count = 0
        self.recent: deque[tuple[float, float]] = deque(maxlen=RECENT)
        """The return and the length of each."""
        self.unfinished = np.zeros((envs, 3))
        """For each env: the episode's return, its length and its discounted return, so far."""
        self.discounted = RunningMeanStd(Moments.empty())
        """Of the discounted return so far, over all steps."""

    def record(self, rollout: Rollout, gamma: float) -> None:
        rewards, ended = rollout.rewards * rollout.valid, rollout.ended
        terms = np.stack([rewards, rollout.valid, rewards], axis=-1)
        totals = _running_totals(terms, np.array([1, 1, gamma]), ended, self.unfinished)
        self.unfinished = totals[-1] * ~ended[-1, :, None]
        self.count += int(ended.sum())
        self.recent.extend((total, length) for total, length, _ in totals[ended][-RECENT:].tolist())
        self.discounted.include(rollout.counted(totals[:, :, 2]))

    def longest(self) -> int:
        """The steps in the longest episode that is still going."""
        return int(self.unfinished[:, 1].max())

    def reward_scale(self) -> float:
        """The discounted return's root mean square. Its deviation alone would be zero where every
        episode pays the same, and rewards would then need clipping, which changes the task."""
        moments = self.discounted.read()
        return math.sqrt(moments.variance + moments.mean**2) or 1.0

    def metrics(self) -> dict[str, float | None]:
        means = [sum(column) / len(column) for column in zip(*self.recent, strict=True)]
        mean_return, mean_length = means or (None, None)
        return {"return": mean_return, "length": mean_length, "episodes": self.count}

    def save(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "recent": list(self.recent),
            "unfinished": self.unfinished,
            "discounted": self.discounted.memory.copy(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.count, self.unfinished = saved["count"], saved["unfinished"]
        self.recent.extend((total, length) for total, length in saved["recent"])
        self.discounted.memory[:] = saved["discounted"]


def _running_totals(terms: Array, discounts: Array, ended: Array, carried: Array) -> Array:
    """`totals[t] = terms[t] + discounts * totals[t − 1]` within each episode, `[time, env, kind]`,
    starting from `carried`. It is a return, summed with time reversed."""
    terms[0] += discounts * carried
    continues = ~np.roll(ended, 1, axis=0)
    return discounted_sums(terms[::-1], (discounts * continues[:, :, None])[::-1])[::-1]
