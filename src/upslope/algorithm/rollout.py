"""What the envs did between two updates, and how it is cut into minibatches."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from upslope.arrays import Array
from upslope.envs.info import Episode
from upslope.policy.normalization import Moments

PER_STEP_FIELDS = (
    "features",
    "masks",
    "actions",
    "log_probs",
    "rewards",
    "terminated",
    "truncated",
    "valid",
)
"""The fields of a `Rollout` that are `[time, env, ...]`."""


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """Some steps of every env. Arrays are `[time, env, ...]`, unless they say otherwise."""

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
        """Return the valid steps of a `[time, env, ...]` array, as `[sample, ...]`."""
        steps = array.reshape(self.valid.size, *array.shape[2:])
        if self.valid.all():
            return steps
        return steps.compress(self.valid.ravel(), axis=0)


def joined(*rollouts: Rollout) -> Rollout:
    """Return one rollout with the steps of all, one after the other."""
    if len(rollouts) == 1:
        return rollouts[0]
    arrays = {}
    for name in (*PER_STEP_FIELDS, "final_features"):
        arrays[name] = np.concatenate([getattr(rollout, name) for rollout in rollouts])
    return Rollout(**arrays, next_features=rollouts[-1].next_features)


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
    """Whether a fair sample has been chosen, and some of its episodes have not ended yet."""
    longest_open_episode: int
    moments: list[Moments]
    """Mean and variance of the discounted return, and of each normalized observation part."""
    actions: Array
    """This and the next two are the rollout's own arrays, `[time, env, ...]`."""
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
    A sequence is some consecutive steps of one episode. With None, each sample stands alone."""

    @property
    def size(self) -> int:
        return len(self.features)

    def take(self, indices: Array) -> "Batch":
        """Return a copy of the samples at these indices, with no `starts`."""
        return Batch(
            features=self.features.take(indices, axis=0),
            masks=self.masks.take(indices, axis=0),
            actions=self.actions.take(indices, axis=0),
            old_log_probs=self.old_log_probs.take(indices, axis=0),
            advantages=self.advantages.take(indices, axis=0),
            returns=self.returns.take(indices, axis=0),
        )

    def slice(self, start: int, stop: int) -> "Batch":
        """Return a view of the samples from `start` up to `stop`."""
        if start == 0 and stop >= self.size:
            return self
        return Batch(
            features=self.features[start:stop],
            masks=self.masks[start:stop],
            actions=self.actions[start:stop],
            old_log_probs=self.old_log_probs[start:stop],
            advantages=self.advantages[start:stop],
            returns=self.returns[start:stop],
            starts=None if self.starts is None else self.starts[start:stop],
        )

    def chunks(self, max_size: int) -> Iterator["Batch"]:
        """Yield parts of up to `max_size` samples. Only a sequence longer than that is cut."""
        start = 0
        while start < self.size:
            stop = start + max_size
            if self.starts is not None and stop < self.size:
                # Move `stop` back to the nearest start of a sequence. If there is none after
                # `start`, `argmax` gives 0, and the sequence is cut at `stop`.
                starts_backwards = self.starts[stop:start:-1]
                stop -= int(starts_backwards.argmax())
            yield self.slice(start, stop)
            start = stop


def whole_batch(rollout: Rollout, advantages: Array, returns: Array) -> Batch:
    """Return a rollout's valid steps as one batch. The two arrays are `[time, env]`."""
    return Batch(
        features=rollout.flatten(rollout.features),
        masks=rollout.flatten(rollout.masks),
        actions=rollout.flatten(rollout.actions),
        old_log_probs=rollout.flatten(rollout.log_probs),
        advantages=rollout.flatten(advantages.astype(np.float32)),
        returns=rollout.flatten(returns.astype(np.float32)),
    )


def minibatches(
    rollout: Rollout,
    advantages: Array,
    returns: Array,
    epochs: int,
    parts: int,
    rng: np.random.Generator,
    recurrent: bool = False,
) -> Iterator[Batch]:
    """Shuffle the valid steps in each epoch, and yield them in `parts` nearly equal parts.

    For a `recurrent` policy it shuffles whole sequences, and cuts only between them. No sequence is
    longer than an equal share of the steps, so that every part gets one.
    """
    batch = whole_batch(rollout, advantages, returns)
    edges = [batch.size * part // parts for part in range(parts + 1)]
    if recurrent:
        sequences = _sequences(rollout, max_length=max(1, batch.size // parts))
        for _ in range(epochs):
            yield from _shuffle_sequences(batch, sequences, edges, rng)
    else:
        for _ in range(epochs):
            yield from _shuffle_steps(batch, edges, rng)


def _shuffle_steps(batch: Batch, edges: list[int], rng: np.random.Generator) -> Iterator[Batch]:
    """Shuffle the batch, and yield the parts between consecutive `edges`."""
    parts = list(pairwise(edges))
    if len(parts) > 1:  # The order within a single part changes nothing.
        batch = batch.take(rng.permutation(batch.size))
    for start, stop in parts:
        yield batch.slice(start, stop)


def _shuffle_sequences(
    batch: Batch, sequences: list[Array], edges: list[int], rng: np.random.Generator
) -> Iterator[Batch]:
    """Shuffle the sequences, and yield them in parts that cut no sequence in two.

    `edges` are the positions that would cut the batch into equal parts. Each cut is moved forward
    from its edge to the next boundary between two sequences.
    """
    shuffled = [sequences[index] for index in rng.permutation(len(sequences))]
    lengths = [len(sequence) for sequence in shuffled]
    boundaries = np.cumsum([0, *lengths])
    starts = np.isin(np.arange(batch.size), boundaries)
    batch = batch.take(np.concatenate(shuffled))._replace(starts=starts)
    cuts = boundaries[boundaries.searchsorted(edges)].tolist()
    for start, stop in pairwise(cuts):
        yield batch.slice(start, stop)


def _sequences(rollout: Rollout, max_length: int) -> list[Array]:
    """Group the valid steps into sequences: runs of steps that one env took in one episode.

    Each sequence is an array of indices into the flattened rollout. A run that is longer than
    `max_length` becomes several.
    """
    valid = rollout.valid
    goes_on = valid & ~(rollout.terminated | rollout.truncated)
    # A run begins at the rollout's first step, and after each step from which none goes on.
    begins_run = ~np.vstack([np.zeros_like(valid[:1]), goes_on[:-1]])
    # Each valid step's index in the flattened rollout, `[time, env]`.
    indices = (valid.cumsum() - 1).reshape(valid.shape)

    # Lay out the valid steps one env after another, so that each run is contiguous.
    indices = indices.T[valid.T]
    begins_run = begins_run.T[valid.T]
    positions = np.arange(len(indices))
    start_of_own_run = np.maximum.accumulate(positions * begins_run)
    steps_into_run = positions - start_of_own_run
    sequence_starts = np.flatnonzero(steps_into_run % max_length == 0)
    return np.split(indices, sequence_starts[1:])
