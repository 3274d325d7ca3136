"""Gradient steps on one batch."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from upslope.errors import RunError
from upslope.learners.protocol import Batch, Diagnostics, Learner


def update(
    batch: Batch,
    learner: Learner,
    rng: np.random.Generator,
    *,
    lr: float,
    epochs: int,
    minibatches: int,
    target_kl: float,
) -> dict[str, float | None]:
    """Returns the diagnostics' means over the steps taken."""
    records: list[tuple[float, ...]] = []
    for minibatch in _minibatches(batch, rng, epochs, minibatches):
        diagnostics = learner.differentiate(minibatch)
        if records and diagnostics.approx_kl > target_kl:
            break
        records.append((*diagnostics, learner.descend(lr)))
        if not all(map(math.isfinite, records[-1])):
            raise RunError(
                "The loss or its gradient is no longer finite. Lower lr, or leave "
                "normalize_observations and normalize_rewards on."
            )
    means = [sum(column) / len(column) for column in zip(*records, strict=True)]
    names = (*Diagnostics._fields, "grad_norm")
    return {**dict(zip(names, means, strict=True)), "gradient_steps": len(records)}


def _minibatches(
    batch: Batch, rng: np.random.Generator, epochs: int, minibatches: int
) -> Iterator[Batch]:
    """Each sample once an epoch, in parts that differ in size by at most one."""
    parts = min(minibatches, batch.size)
    edges = [batch.size * part // parts for part in range(parts + 1)]
    for _ in range(epochs):
        shuffled = batch.take(rng.permutation(batch.size)) if parts > 1 else batch
        for start, stop in pairwise(edges):
            yield shuffled.part(start, stop)
