"""Gives each copy of an env its own copy of the options, so that none can change another's."""

import copy
from typing import Any

import numpy as np

MAX_COPIED_ARRAY_BYTES = 2**20
"""A larger array is taken for a data set, which all copies of the env share."""

_PLAIN_COLLECTIONS = (list, tuple, set)


def own_copy(value: Any) -> Any:
    """Copy the dicts, lists, sets and small arrays in a value, at any nesting.

    Any other object is passed on as it is: it may be a connection, a data frame, or a script's way
    of talking to its envs.
    """
    kind = type(value)
    if isinstance(value, dict):
        copied = copy.copy(value)  # This keeps its class, such as `defaultdict`.
        for key, item in value.items():
            if isinstance(item, dict | list | tuple | set | np.ndarray):
                copied[key] = own_copy(item)
        return copied
    if kind in _PLAIN_COLLECTIONS:
        return kind([own_copy(item) for item in value])
    if kind is np.ndarray and value.flags.writeable and value.nbytes <= MAX_COPIED_ARRAY_BYTES:
        return value.copy(order="K")
    return value


def holds_objects(value: Any) -> bool:
    """Return whether a value holds an object that is not plain data, at any nesting.

    `own_copy` does not copy such an object, so all copies of the env share it.
    """
    if isinstance(value, dict):
        value = list(value.values())
    if type(value) in _PLAIN_COLLECTIONS:
        return any(holds_objects(item) for item in value)
    return not isinstance(value, str | bytes | int | float | np.generic | np.ndarray | None)


def is_unchanged(value: Any, earlier: Any) -> bool:
    """Return whether a value still equals the `own_copy` that was made of it `earlier`."""
    if value is earlier:
        return True
    if type(value) is not type(earlier):
        return False
    if isinstance(earlier, np.ndarray):
        return bool(value.tobytes() == earlier.tobytes())
    try:
        return bool(value == earlier)
    except ValueError:  # An array inside has no single truth value.
        return _items_are_unchanged(value, earlier)


def _items_are_unchanged(value: Any, earlier: Any) -> bool:
    """Compare two dicts, lists or tuples item by item. Anything else counts as changed."""
    keys: Any
    if isinstance(earlier, dict) and value.keys() == earlier.keys():
        keys = earlier.keys()
    elif isinstance(earlier, list | tuple) and len(value) == len(earlier):
        keys = range(len(earlier))
    else:
        return False
    return all(is_unchanged(value[key], earlier[key]) for key in keys)
