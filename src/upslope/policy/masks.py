"""Action masks: one truth value for each choice, true where it is legal.

A MultiDiscrete or MultiBinary action is several *groups* of choices, and its mask is theirs, end to
end. A continuous action has no choices, so its mask is empty.
"""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete, Space

from upslope.arrays import Array
from upslope.errors import InputError
from upslope.policy.observation_layout import MAX_CHOICES, Layout, columns
from upslope.text import counted

KEY, PLURAL_KEY = "action_mask", "action_masks"

MASKED = -1e30
"""A masked choice's logit. Its probability is exactly 0, and unlike with −∞, so is `p log p`."""


class Choices:
    def __init__(self, space: Space[Any]) -> None:
        counts: Any = ()
        if isinstance(space, Discrete):
            counts = space.n
        elif isinstance(space, MultiDiscrete):
            counts = space.nvec
        elif isinstance(space, MultiBinary):
            counts = np.full(space.shape, 2)
        if np.sum(counts, dtype=float) > MAX_CHOICES:
            raise InputError(
                f"The action space {space!s:.200} has over {MAX_CHOICES:,} choices, and each needs "
                "an output of its own. Split the action into parts, with MultiDiscrete, or if it "
                "is a quantity, use a Box."
            )
        self.counts = np.ravel(counts).astype(np.int64)
        """The choices in each group."""
        self.edges = np.concatenate([[0], self.counts.cumsum()])
        self.size = int(self.edges[-1])

    def read(self, mask: Any) -> Array:
        """One state's mask as users write it: whole, or a sequence of one for each group."""
        if isinstance(mask, dict | set):
            raise ValueError(f"an action mask should be a list or an array, and not {mask!r:.80}")
        if isinstance(mask, tuple | list) and mask and np.ndim(mask[0]) > 0:
            mask = np.concatenate([np.ravel(group) for group in mask])
        numbers = np.asarray(mask).reshape(-1)
        self._require_size(len(numbers))
        return numbers

    def legal(self, numbers: Array) -> Array:
        """`[batch, size]` of 0 and 1, as truth values, with a legal choice in every group."""
        self._require_size(numbers.shape[1])
        masks: Array = numbers == 1
        if np.count_nonzero(masks) + np.count_nonzero(numbers == 0) < masks.size:
            stray = numbers[~masks & (numbers != 0)][0]
            raise ValueError(
                f"an action mask holds {stray}. It should hold 1 or True for each legal action, "
                "and 0 or False for the rest"
            )
        if not np.logical_or.reduceat(masks, self.edges[:-1], axis=1).all():
            raise ValueError(
                "an action mask leaves no legal action. End the episode in such a state, or keep "
                "one action legal"
            )
        return masks

    def _require_size(self, entries: int) -> None:
        if entries != self.size:
            raise ValueError(
                f"an action mask needs one entry for each of the {counted(self.size, 'action')}, "
                f"and this one has {entries}"
            )


def mask_leaf(layout: Layout, size: int, frames: int = 1) -> int | None:
    """Which leaf of a Dict observation is the mask of `size` choices. Under the plural name, a leaf
    of another size is only an observation: it may hold several agents' masks."""
    for index, (path, leaf) in enumerate(layout.leaves.items() if size else ()):
        fits = math.prod(leaf.shape or ()) == size * frames
        if path == (KEY,) or (path == (PLURAL_KEY,) and fits and (KEY,) not in layout.leaves):
            return index
    return None


def mask_in(observations: Array, leaf: int, frames: int = 1) -> Array:
    """The masks that a batch of Dict observations carries; in a stack, the newest frame's."""
    column = columns(observations)[leaf]
    return (column[:, -1] if frames > 1 else column).reshape(len(column), -1)
