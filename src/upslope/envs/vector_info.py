"""Converts between the `info` of a Gymnasium vector env and one `info` for each of its envs.

A vector env's `info` is *batched*: each key holds a *column*, which is an array with a value for
each env. Beside a key, `_key` may say which envs gave it:

    {"cost": array([0.5, 0.0]), "_cost": array([True, False])}  means  [{"cost": 0.5}, {}]
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from upslope.arrays import Array


class SplitInfos(Sequence[dict[str, Any]]):
    """A batched info as a sequence with one info for each env, which is split only when read."""

    def __init__(self, batched: dict[str, Any], count: int) -> None:
        self._batched = batched
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        """Return the info that one env's `step` returned.

        If the vector env has reset that env in the same step, the top level has the info from the
        reset, and the info from the step is under "final_info".
        """
        index = range(self._count)[index]  # This raises the `IndexError` that ends an iteration.
        info = self._entries_of_env(self._batched, index)
        return info.get("final_info", info)

    def _entries_of_env(self, batched: dict[str, Any], index: int) -> dict[str, Any]:
        """Pick one env's values out of a batched info.

        A value that is not an array with one entry for each env is taken to apply to every env.
        """
        entries = {}
        for key, value in batched.items():
            is_presence_key = str(key).startswith("_") and key[1:] in batched
            if is_presence_key:
                continue
            was_given = batched.get(f"_{key}")
            if was_given is not None and not was_given[index]:
                continue
            if isinstance(value, dict):
                entries[key] = self._entries_of_env(value, index)
            elif isinstance(value, np.ndarray) and value.shape[:1] == (self._count,):
                entries[key] = value[index]
            else:
                entries[key] = value
        return entries


def as_batched(info: Any, env: VectorEnv[Any, Any, Any]) -> Any:
    """Return a vector env's info batched, even if `DictInfoToList` has made a list of it."""
    if not isinstance(info, list | tuple):
        return info
    batched: dict[str, Any] = {}
    for index, env_info in enumerate(info):
        batched = env.unwrapped._add_info(batched, env_info, index)
    return batched


def widen_columns_on_demand(env: VectorEnv[Any, Any, Any]) -> None:
    """Patch a vector env, so that it widens a column's type before it puts a value in it.

    Gymnasium gives a column the type of the first env's value. If the first env reports
    `{"cost": 0}` and the second `{"cost": 0.7}`, the column holds integers, and the 0.7 becomes 0.
    """
    add_info = env._add_info

    def widen_and_add(batched: dict[str, Any], info: dict[str, Any], index: int) -> dict[str, Any]:
        for key, value in info.items():
            column = batched.get(key)
            if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
                batched[key] = _widened(column, value)
        return add_info(batched, info, index)

    vars(env)["_add_info"] = widen_and_add


def _widened(column: Array, value: Any) -> Array:
    """Return a column of numbers in a type that can also hold `value`."""
    if isinstance(value, int | float | np.generic | np.ndarray):
        common_type = np.promote_types(column.dtype, np.asarray(value).dtype)
        return column.astype(common_type, copy=False)
    if column.ndim == 1:
        return column.astype(object)
    return column
