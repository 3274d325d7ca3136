"""Draws random legal actions, one at a time, in the form that an env takes them.

A *mask* has one truth value for each choice of a discrete action, true where it is legal. The mask
of a MultiDiscrete, a Dict or a Tuple is those of its discrete parts, end to end.
"""

from __future__ import annotations

import copy
from typing import Any, Sequence

import numpy as np

from .spaces import UNBOUNDED, UNBOUNDED_INTEGER, Array, SpaceBounds, bounds_of, kind_of


class RandomActions:
    """Draws uniformly from the legal actions of a space, and normally along an unbounded axis.

    If the space is None, or has no bounds, it picks among `examples` instead.
    """

    def __init__(self, space: Any, examples: Sequence[Any] = ()) -> None:
        self.space = space
        self.examples = examples
        bounds = bounds_of(space)
        self.kind = kind_of(space) if bounds else None
        """Such as "Box". It is None for a Dict, a Tuple or no space, whose bounds are empty."""
        bounds = bounds or SpaceBounds(np.zeros(0), np.zeros(0))
        self.low: Array = bounds.low
        self.high: Array = bounds.high
        self.is_continuous = self.kind == "Box" and space.dtype.kind == "f"
        limit = UNBOUNDED if self.is_continuous else UNBOUNDED_INTEGER
        self.bounded = (self.low > -limit) & (self.high < limit)
        """For each number of the action, whether it has both a lower and an upper bound."""
        self._is_all_bounded = self.bounded.all()
        # Arithmetic on an infinite bound would give NaN, and a warning. So 0 stands in for it.
        self._finite_low = np.where(self.bounded, self.low, 0)
        self._finite_high = np.where(self.bounded, self.high, 0)
        self._first_choice = int(self.low) if self.kind == "Discrete" else 0

        self._parts: dict[Any, RandomActions] = {}
        """For a Dict or a Tuple, what draws each of its parts, by key or by index."""
        self._mask_size = 0
        for key, child in _children(space).items():
            self._parts[key] = RandomActions(child)
            self._mask_size += self._parts[key]._mask_size
        if self.kind not in (None, "Box"):  # It is a Discrete, a MultiDiscrete or a MultiBinary.
            self._mask_size = int(self._choice_counts().sum())

    def draw(self, rng: np.random.Generator, mask: Array | None = None) -> Any:
        """Return one action. With no mask, every action is legal."""
        if self._parts and not self.examples:
            return self._draw_parts(rng, mask)
        if self.kind is None:
            return copy.deepcopy(_pick(self.examples, rng.random()))
        if self.kind == "Discrete":
            legal = range(self.space.n) if mask is None else np.flatnonzero(mask)
            return self._first_choice + int(_pick(legal, rng.random()))
        return self._draw_array(rng, mask)

    def _draw_array(self, rng: np.random.Generator, mask: Array | None) -> Array:
        """Draw from a Box, a MultiDiscrete or a MultiBinary."""
        fractions = rng.random(self.low.shape)
        if self.kind != "Box" and mask is not None:
            action = self.low + self._pick_legal_choices(fractions, mask)
        elif self.is_continuous:
            action = self._finite_low * (1 - fractions) + self._finite_high * fractions
        else:
            action = np.floor(self.low + self._choice_counts() * fractions)
        if not self._is_all_bounded:
            normal = rng.standard_normal(fractions.shape)
            if not self.is_continuous:
                normal = normal.round()
            action = np.where(self.bounded, action, normal.clip(self.low, self.high))
        return np.asarray(action, self.space.dtype)

    def _pick_legal_choices(self, fractions: Array, mask: Array) -> Array:
        """Return the index of a legal choice for each number of the action.

        `fractions` holds a uniform draw from 0 to 1 for each number, which picks among its choices.
        """
        # These are the positions in the mask at which the second and later numbers' choices start.
        starts = self._choice_counts().astype(int).cumsum()[:-1]
        choices = []
        for part_of_mask, fraction in zip(np.split(mask, starts), fractions.flat):
            choices.append(_pick(np.flatnonzero(part_of_mask), fraction))
        return np.reshape(choices, self.low.shape)

    def _draw_parts(self, rng: np.random.Generator, mask: Array | None) -> Any:
        """Draw from a Dict or a Tuple, giving each part its own stretch of the mask."""
        action = {}
        start = 0
        for key, part in self._parts.items():
            stop = start + part._mask_size
            action[key] = part.draw(rng, None if mask is None else mask[start:stop])
            start = stop
        if kind_of(self.space) == "Dict":
            return action
        return tuple(action.values())

    def _choice_counts(self) -> Array:
        return self.high - self.low + 1


def _pick(options: Any, fraction: float) -> Any:
    """Return the option that lies this fraction of the way through them, for 0 ≤ fraction < 1."""
    return options[int(fraction * len(options))]


def _children(space: Any) -> dict[Any, Any]:
    """Return the spaces in a Dict by key, or those in a Tuple by index. Others have none."""
    kind = kind_of(space)
    if kind == "Dict":
        return dict(space.spaces)
    if kind == "Tuple":
        return dict(enumerate(space.spaces))
    return {}
