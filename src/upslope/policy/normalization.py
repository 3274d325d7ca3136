"""Running mean and variance, for normalizing observations and rewards."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from upslope.arrays import Array


@dataclass(frozen=True)
class Moments:
    """The mean and variance of all samples so far. Before the first, they are 0 and 1."""

    count: int
    mean: Array
    variance: Array

    @classmethod
    def empty(cls, *shape: int) -> Self:
        return cls(0, np.zeros(shape), np.ones(shape))

    @classmethod
    def of(cls, samples: Array) -> Self:
        """Of `[sample, ...]`."""
        if len(samples) == 0:
            return cls.empty(*samples.shape[1:])
        series = np.moveaxis(samples, 0, -1).copy()  # NumPy is slow at summing short rows.
        return cls(len(samples), series.mean(axis=-1), series.var(axis=-1))

    def merged(self, other: "Moments") -> "Moments":
        """No raw squares are summed, so a large mean costs no digits."""
        if other.count == 0:
            return self
        count = self.count + other.count
        share, shift = other.count / count, other.mean - self.mean
        within = (1 - share) * self.variance + share * other.variance
        return Moments(count, self.mean + share * shift, within + share * (1 - share) * shift**2)


class RunningMeanStd:
    """Moments that grow in place, in one vector. A3C's workers point it at shared memory."""

    def __init__(self, start: Moments) -> None:
        self._shape = start.mean.shape
        self.memory = np.empty(1 + 2 * start.mean.size)
        self.write(start)

    def read(self) -> Moments:
        mean, variance = self.memory[1:].reshape(2, *self._shape).copy()
        return Moments(int(self.memory[0]), mean, variance)

    def merge(self, moments: Moments) -> None:
        self.write(self.read().merged(moments))

    def write(self, moments: Moments) -> None:
        self.memory[1:].reshape(2, *self._shape)[:] = moments.mean, moments.variance
        self.memory[0] = moments.count
