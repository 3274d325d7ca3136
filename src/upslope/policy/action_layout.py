"""Holds any action as an element of one array.

A Dict or Tuple space is a tree, whose *leaves* are the plain spaces. As with observations, a batch
of such actions is a record array with a field for each leaf, so code that stores or slices actions
sees one array. Here it is turned into what an env takes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, Space, Tuple

from upslope.arrays import Array
from upslope.errors import InputError
from upslope.policy.observation_layout import (
    Path,
    columns,
    is_supported,
    leaves_of,
    nest,
    path_text,
    record_dtype,
    value_at,
)


class ActionLayout:
    """Converts between the array for a batch of actions, and the forms that envs take.

    Raises `InputError` for a space that no policy can act in.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.leaves: dict[Path, Any] = dict(leaves_of(space, "action"))
        self.nested = isinstance(space, Dict | Tuple)
        self._is_discrete = []
        fields = []
        for path, leaf in self.leaves.items():
            _require_supported(leaf, path)
            self._is_discrete.append(isinstance(leaf, Discrete))
            fields.append(np.dtype((leaf.dtype, leaf.shape or ())))
        self.dtype = record_dtype(fields) if self.nested else fields[0]
        """`np.empty(count, dtype)` holds that many actions."""

    def per_env(self, actions: Array) -> list[Any]:
        """Return one action for each env. A Discrete leaf is an int, and any other an array."""
        if not self.nested:
            return _unstack(actions, self._is_discrete[0])
        values_by_leaf = []
        for batch, is_discrete in zip(self.split(actions), self._is_discrete, strict=True):
            values_by_leaf.append(_unstack(batch, is_discrete))
        env_actions = []
        for leaf_values in zip(*values_by_leaf, strict=True):
            env_actions.append(nest(self.space, iter(leaf_values)))
        return env_actions

    def batched(self, actions: Array) -> Any:
        """Return the form for a vector env: dicts and tuples, with a batch at each leaf."""
        if not self.nested:
            return actions
        return nest(self.space, iter(self.split(actions)))

    def pack(self, actions: Sequence[Any]) -> Array:
        """Put one action for each env into an array. This is the inverse of `per_env`."""
        values_by_leaf = []
        for path in self.leaves:
            values_by_leaf.append([value_at(action, path) for action in actions])
        return self.join(values_by_leaf)

    def split(self, actions: Array) -> list[Array]:
        """Return a contiguous batch for each leaf."""
        return [np.ascontiguousarray(column) for column in columns(actions)]

    def join(self, leaves: Sequence[Any]) -> Array:
        """Put a batch for each leaf into one array. This is the inverse of `split`."""
        actions = np.zeros(len(leaves[0]), self.dtype)
        for column, values in zip(columns(actions), leaves, strict=True):
            column[...] = np.reshape(values, column.shape)
        return actions


def _require_supported(leaf: Any, path: Path) -> None:
    """Raise `InputError` unless this leaf of an action space is of a kind that a policy acts in."""
    if isinstance(leaf, dict | tuple | list):
        container = "Dict" if isinstance(leaf, dict) else "Tuple"
        raise InputError(
            f"The action space{path_text(path)} is a plain {type(leaf).__name__}. Put it "
            f"in gymnasium.spaces.{container}(...)."
        )
    if not is_supported(leaf):
        raise InputError(
            f"The action space {leaf!s:.200}{path_text(path)} is not supported: it should "
            "be a Discrete, MultiDiscrete, MultiBinary or Box of one number or more, or a "
            "Dict or Tuple of those. Convert it with a gymnasium.ActionWrapper."
        )


def _unstack(batch: Array, is_discrete: bool) -> list[Any]:
    """Return the elements of one leaf's batch: ints for a Discrete leaf, and otherwise arrays."""
    if is_discrete:
        choices: list[int] = batch.tolist()
        return choices
    if batch.ndim > 1:
        return list(batch)
    # With the dots, an action of the shape () is still an array, and not a scalar.
    return [batch[index, ...] for index in range(len(batch))]
