"""Any action as an element of one array.

As with observations, a batch of Dict or Tuple actions is a record array with a field for each leaf,
so code that stores or slices actions sees one array. Here it is turned into what an env takes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, Space, Tuple

from upslope.arrays import Array
from upslope.errors import InputError
from upslope.policy.observation_layout import (
    Path,
    at,
    columns,
    is_supported,
    leaves_of,
    nest,
    place_of,
    record_dtype,
)


class ActionLayout:
    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.leaves: dict[Path, Any] = dict(leaves_of(space, "action"))
        for path, leaf in self.leaves.items():
            if isinstance(leaf, dict | tuple | list):
                raise InputError(
                    f"The action space{place_of(path)} is a plain {type(leaf).__name__}. Put it "
                    f"in gymnasium.spaces.{'Dict' if isinstance(leaf, dict) else 'Tuple'}(...)."
                )
            if not is_supported(leaf):
                raise InputError(
                    f"The action space {leaf!s:.200}{place_of(path)} is not supported: it should "
                    "be a Discrete, MultiDiscrete, MultiBinary or Box of one number or more, or a "
                    "Dict or Tuple of those. Convert it with a gymnasium.ActionWrapper."
                )
        self.nested = isinstance(space, Dict | Tuple)
        fields = [np.dtype((leaf.dtype, leaf.shape or ())) for leaf in self.leaves.values()]
        self.dtype = record_dtype(fields) if self.nested else fields[0]
        self._is_discrete = [isinstance(leaf, Discrete) for leaf in self.leaves.values()]

    def each(self, actions: Array) -> list[Any]:
        """One action for each env. A Discrete leaf is an int, and any other an array."""
        if not self.nested:
            return _rows(actions, self._is_discrete[0])
        leaves = map(_rows, self.split(actions), self._is_discrete)
        return [nest(self.space, iter(row)) for row in zip(*leaves, strict=True)]

    def batched(self, actions: Array) -> Any:
        """As a vector env takes them: the space's dicts and tuples, with a batch at each leaf."""
        return nest(self.space, iter(self.split(actions))) if self.nested else actions

    def pack(self, actions: Sequence[Any]) -> Array:
        """The inverse of `each`."""
        return self.join([[at(action, path) for action in actions] for path in self.leaves])

    def split(self, actions: Array) -> list[Array]:
        """A contiguous batch for each leaf."""
        return [np.ascontiguousarray(column) for column in columns(actions)]

    def join(self, leaves: Sequence[Any]) -> Array:
        """The inverse of `split`."""
        actions = np.zeros(len(leaves[0]), self.dtype)
        for column, values in zip(columns(actions), leaves, strict=True):
            column[...] = np.reshape(values, column.shape)
        return actions


def _rows(batch: Array, is_discrete: bool) -> list[Any]:
    rows: list[Any] = batch.tolist() if is_discrete else [batch[i, ...] for i in range(len(batch))]
    return rows
