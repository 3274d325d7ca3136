"""Gives each copy of an env its own copy of the options, so that none can change another's."""

import copy
from typing import Any

import numpy as np

MAX_COPIED_ARRAY_BYTES = 2**20
"""A larger array is taken for a data set, which all copies of the env share."""

_CONTAINERS = (dict, list, tuple, set, np.ndarray)


def own_copy(value: Any) -> Any:
    """Copy the dicts, lists, sets and small arrays in a value, at any nesting.

    Any other object is passed on as it is: it may be a connection, a data frame, or a script's way
    of talking to its envs.
    """
    if isinstance(value, dict):
        entries = copy.copy(value)
        for key, item in value.items():
            if isinstance(item, _CONTAINERS):
                entries[key] = own_copy(item)
        return entries
    if type(value) in (list, tuple, set):
        return type(value)(map(own_copy, value))
    is_array = type(value) is np.ndarray and value.flags.writeable
    if is_array and value.nbytes <= MAX_COPIED_ARRAY_BYTES:
        return value.copy(order="K")
    return value


def holds_objects(value: Any) -> bool:
    """Say whether copies of the env share some part of this value that they could change."""
    if isinstance(value, dict):
        return any(map(holds_objects, value.values()))
    if type(value) in (list, tuple, set):
        return any(map(holds_objects, value))
    return not isinstance(value, str | bytes | int | float | np.generic | np.ndarray | None)


def is_unchanged(value: Any, first: Any) -> bool:
    """Compare a value with an `own_copy` that was made of it earlier."""
    if value is first:
        return True
    if type(value) is not type(first):
        return False
    if isinstance(first, np.ndarray):
        return bool(value.tobytes() == first.tobytes())
    try:
        return bool(value == first)
    except ValueError:  # An array inside has no single truth value.
        if isinstance(first, dict):
            return value.keys() == first.keys() and all(
                is_unchanged(value[key], first[key]) for key in first
            )
        is_sequence = isinstance(first, list | tuple)
        return is_sequence and len(value) == len(first) and all(map(is_unchanged, value, first))
