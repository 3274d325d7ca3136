"""What the envs did between two updates, and how it is cut into minibatches."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from upslope.arrays import Array
from upslope.policy.normalization import Moments


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """Arrays are `[time, env, ...]`, unless they say otherwise."""

    features: Array
    """The observations, normalized and encoded as the actor saw them."""
    masks: Array
    """Action masks: true for each legal action."""
    actions: Array
    log_probs: Array
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array
    """False for a step not to learn from, such as one that a vector env spent on a reset."""
    final_features: Array
    """`[truncation, ...]`: where each truncated episode stopped, by time and then by env."""
    next_features: Array
    """`[env, ...]`: where each env stands after the last step."""

    def flatten(self, array: Array) -> Array:
        """The valid steps of a `[time, env, ...]` array, as `[sample, ...]`."""
        steps = array.reshape(self.valid.size, *array.shape[2:])
        return steps if self.valid.all() else steps.compress(self.valid.ravel(), axis=0)


class Statistics(NamedTuple):
    """What a rollout adds to the run's totals, and what callbacks need to know of it."""

    steps: int
    ready_steps: int
    """The steps to learn from now. Only REINFORCE holds some back."""
    episodes: int
    recent: list[tuple[float, float]]
    """The return and the length of the last episodes that ended."""
    longest_open_episode: int
    moments: list[Moments]
    """Mean and variance of the discounted return, and of each normalized observation part."""
    actions: Array
    rewards: Array
    valid: Array


class Batch(NamedTuple):
    """A minibatch, or all of a rollout's valid steps. Arrays are contiguous `[sample, ...]`."""

    features: Array
    masks: Array
    actions: Array
    old_log_probs: Array
    advantages: Array
    returns: Array

    @property
    def size(self) -> int:
        return len(self.features)

    def take(self, rows: Array) -> "Batch":
        return Batch._make([array.take(rows, axis=0) for array in self])

    def slice(self, start: int, stop: int) -> "Batch":
        if start == 0 and stop >= self.size:
            return self
        return Batch._make([array[start:stop] for array in self])


def minibatches(
    rollout: Rollout,
    advantages: Array,
    returns: Array,
    epochs: int,
    parts: int,
    rng: np.random.Generator,
) -> Iterator[Batch]:
    """Each epoch shuffles the valid steps, and cuts them into `parts` nearly equal parts."""
    arrays = rollout.features, rollout.masks, rollout.actions, rollout.log_probs
    targets = advantages.astype(np.float32), returns.astype(np.float32)
    batch = Batch(*map(rollout.flatten, arrays + targets))
    edges = [batch.size * part // parts for part in range(parts + 1)]
    for _ in range(epochs):
        shuffled = batch.take(rng.permutation(batch.size)) if parts > 1 else batch
        for start, stop in pairwise(edges):
            yield shuffled.slice(start, stop)
