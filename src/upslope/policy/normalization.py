"""Running mean and variance, for normalizing observations and rewards."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from upslope.arrays import Array


@dataclass(frozen=True)
class Moments:
    """The mean and variance of all samples so far."""

    count: int
    mean: Array
    variance: Array

    @classmethod
    def empty(cls, *shape: int) -> Self:
        """Return the moments of no samples. A mean of 0 and a variance of 1 normalize nothing."""
        return cls(0, np.zeros(shape), np.ones(shape))

    @classmethod
    def of(cls, samples: Array) -> Self:
        """Return the moments of `[sample, ...]`, taken over its first axis."""
        if len(samples) == 0:
            return cls.empty(*samples.shape[1:])
        series = np.moveaxis(samples, 0, -1).copy()  # NumPy is slow at summing short rows.
        return cls(len(samples), series.mean(axis=-1), series.var(axis=-1))

    def merged(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of samples together.

        With the other set's share s of all samples, and the shift δ from this mean to its mean:

            mean' = mean + s δ
            variance' = (1 − s) variance + s other.variance + s (1 − s) δ²

        No raw squares are summed, so a large mean costs no digits.
        """
        if other.count == 0:
            return self
        count = self.count + other.count
        share = other.count / count
        shift = other.mean - self.mean
        within_sets = (1 - share) * self.variance + share * other.variance
        between_sets = share * (1 - share) * shift**2
        return Moments(count, self.mean + share * shift, within_sets + between_sets)


class RunningMeanStd:
    """Moments that grow in place.

    The one vector `memory` holds the count, then the means, and then the variances. A3C's workers
    share the moments by replacing that vector with one that lies in shared memory.
    """

    def __init__(self, start: Moments) -> None:
        self._shape = start.mean.shape
        self.memory = np.empty(1 + 2 * start.mean.size)
        self.write(start)

    def read(self) -> Moments:
        """Return a copy of the moments as they stand."""
        mean, variance = self._means_and_variances().copy()
        return Moments(int(self.memory[0]), mean, variance)

    def merge(self, moments: Moments) -> None:
        """Take in the moments of further samples."""
        self.write(self.read().merged(moments))

    def write(self, moments: Moments) -> None:
        """Replace the moments with these."""
        self._means_and_variances()[:] = [moments.mean, moments.variance]
        self.memory[0] = moments.count

    def _means_and_variances(self) -> Array:
        """Return a view of the means and the variances in `memory`, as `[2, *shape]`."""
        return self.memory[1:].reshape(2, *self._shape)
