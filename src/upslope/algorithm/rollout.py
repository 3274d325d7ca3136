"""What the envs did between two updates, and how it is cut into minibatches."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from upslope.arrays import Array
from upslope.envs.info import Episode
from upslope.policy.normalization import Moments


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """Arrays are `[time, env, ...]`, unless they say otherwise."""

    features: Array
    """The observations, normalized and encoded as the actor saw them, each with the memory that a
    recurrent policy had before it."""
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
    recent: list[Episode]
    """The last episodes that ended."""
    sample: Array | None
    """A fair sample of episodes, if one has just been completed. See `fair_sample.py`."""
    awaits_sample: bool
    """Whether one has been chosen, and some of its episodes go on."""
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
    starts: Array | None = None
    """For a recurrent policy, true where a sequence starts, as one also does at the first sample.
    With None, each sample stands alone."""

    @property
    def size(self) -> int:
        return len(self.features)

    def take(self, rows: Array) -> "Batch":
        """These samples, each standing alone."""
        return Batch(*[array.take(rows, axis=0) for array in self[:-1]])

    def slice(self, start: int, stop: int) -> "Batch":
        if start == 0 and stop >= self.size:
            return self
        return Batch._make([None if array is None else array[start:stop] for array in self])

    def chunks(self, most: int) -> Iterator["Batch"]:
        """Parts of up to `most` samples. Only a sequence that is longer than that is cut."""
        start = 0
        while start < self.size:
            stop = start + most
            if self.starts is not None and stop < self.size:
                stop -= int(self.starts[stop:start:-1].argmax())
            yield self.slice(start, stop)
            start = stop


def minibatches(
    rollout: Rollout,
    advantages: Array,
    returns: Array,
    epochs: int,
    parts: int,
    rng: np.random.Generator,
    recurrent: bool = False,
) -> Iterator[Batch]:
    """Each epoch shuffles the valid steps, and cuts them into `parts` nearly equal parts.

    For a `recurrent` policy it shuffles whole sequences, and cuts only between them. No sequence is
    longer than an equal share of the steps, so that every part gets one.
    """
    arrays = rollout.features, rollout.masks, rollout.actions, rollout.log_probs
    targets = advantages.astype(np.float32), returns.astype(np.float32)
    batch = Batch(*map(rollout.flatten, arrays + targets))
    edges = shares = [batch.size * part // parts for part in range(parts + 1)]
    sequences = _sequences(rollout, longest=max(1, batch.size // parts)) if recurrent else []
    for _ in range(epochs):
        if recurrent:
            order = [sequences[index] for index in rng.permutation(len(sequences))]
            firsts = np.cumsum([0, *map(len, order)])
            starts = np.isin(np.arange(batch.size), firsts)
            shuffled = batch.take(np.concatenate(order))._replace(starts=starts)
            edges = firsts[firsts.searchsorted(shares)].tolist()
        else:
            shuffled = batch.take(rng.permutation(batch.size)) if parts > 1 else batch
        for start, stop in pairwise(edges):
            yield shuffled.slice(start, stop)


def _sequences(rollout: Rollout, longest: int) -> list[Array]:
    """For each run of steps that one env took in one episode, its rows among the valid steps."""
    valid = rollout.valid
    goes_on = valid & ~(rollout.terminated | rollout.truncated)
    starts = ~np.vstack([np.zeros_like(valid[:1]), goes_on[:-1]])
    rows = (valid.cumsum() - 1).reshape(valid.shape)
    rows, starts = rows.T[valid.T], starts.T[valid.T]  # One env after another.
    place = np.arange(len(rows))
    steps_in = place - np.maximum.accumulate(place * starts)
    return np.split(rows, np.flatnonzero(steps_in % longest == 0)[1:])
