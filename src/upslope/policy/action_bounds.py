"""The values that a plain action space allows, and the way to them from a policy's own scale.

On that scale, a choice counts from 0, and a continuous action's bounds are −1 and +1.
"""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space

from upslope.arrays import Array
from upslope.errors import InputError
from upslope.portable.spaces import UNBOUNDED, UNBOUNDED_INTEGER

_LARGEST_EXACT_INTEGER = 2.0**53
"""Beyond it, a float64 skips integers."""


class Bounds:
    """Maps ±1 onto the bounds of a Box. An axis that lacks either bound is not scaled."""

    def __init__(self, space: Box) -> None:
        self._space = space
        low = space.low.astype(np.float64)
        high = space.high.astype(np.float64)
        self.bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
        """For each axis, whether it has both bounds."""
        low = np.where(self.bounded, low, -1.0)
        high = np.where(self.bounded, high, 1.0)
        self.centre = (high + low) / 2
        self.radius = (high - low) / 2

    def require(self, distribution: str) -> None:
        """Raise `InputError`, naming this distribution, unless every axis has both bounds."""
        if not self.bounded.all():
            raise InputError(
                f"The {distribution} distribution needs finite bounds on every axis, and the "
                f"action space is {self._space!s:.200}. Bound it, or use 'gaussian'."
            )

    def reached(self, actions: Array, limit: float) -> Array:
        """Say for each of `[batch, axis]` whether it reaches ±`limit` on an axis with bounds."""
        return np.asarray((np.abs(actions) >= limit) & self.bounded.ravel())

    @property
    def nonzero_radius(self) -> Array:
        """The radius to divide by: it is 1 on an axis whose two bounds are equal."""
        return np.where(self.radius > 0, self.radius, 1)

    def unscale(self, actions: Array) -> Array:
        """Undo `rescale`: turn a batch of the space's actions into `[batch, axis]`."""
        space = self._space
        clipped = actions.reshape(len(actions), *space.shape).clip(space.low, space.high)
        return np.asarray((clipped - self.centre) / self.nonzero_radius).reshape(len(actions), -1)

    def rescale(self, actions: Array) -> Array:
        """Turn `[batch, axis]` on the scale of ±1 into a batch of actions inside the space."""
        space = self._space
        scaled = self.centre + self.radius * actions.reshape(len(actions), *space.shape)
        clipped: Array = np.minimum(np.maximum(scaled, space.low), space.high)
        return clipped.astype(space.dtype)


def first_choices(space: Space[Any]) -> Array:
    """Return a discrete space's `start`, the value from which its choices count, as a flat array.

    A MultiBinary has no `start`, so the result for it is `[0]`.
    """
    return np.ravel(getattr(space, "start", 0))


def holds_integers(box: Box) -> bool:
    """Say whether a Box holds integers or truth values, and not floats."""
    return box.low.dtype.kind != "f"


def integer_bounds(box: Box) -> Array:
    """Return a Box's lowest and highest integers, `[2, axis]`, within those a float64 can hold."""
    return _flat_bounds(box).clip(-_LARGEST_EXACT_INTEGER, _LARGEST_EXACT_INTEGER)


def range_before_rounding(box: Box) -> Array:
    """Return the lowest and the highest value, `[2, axis]`, of a continuous action for this Box.

    For integers, the range reaches 0.5 further on each side, so that after rounding, the two at the
    ends have as large a share as the others. For example, 1 to 6 becomes 0.5 to 6.5.
    """
    if not holds_integers(box):
        return _flat_bounds(box)
    bounds = integer_bounds(box)
    # An integer type has no infinity, so a huge bound stands for no bound, and is made infinite.
    low_margin, high_margin = np.where(np.abs(bounds) >= UNBOUNDED_INTEGER, np.inf, 0.5)
    low, high = bounds
    return np.array([low - low_margin, high + high_margin])


def _flat_bounds(box: Box) -> Array:
    """Return a Box's bounds as float64 `[2, axis]`."""
    return np.array([box.low.ravel(), box.high.ravel()], np.float64)
