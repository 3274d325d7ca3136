"""Reads spaces, and turns observations into flat arrays.

A space may be Gymnasium's or old Gym's, and neither is imported. So its *kind* is the name of its
class, such as "Box".
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Iterator, NamedTuple

import numpy as np

from .attributes import attributes_of, package_of

Array = Any
"""A NumPy array. Its generic type cannot be written in Python 3.8."""

UNBOUNDED = 1e30
"""Envs write the largest float32 for "no bound", so a bound past this counts as none."""

UNBOUNDED_INTEGER = 2**31 - 1
"""In a Box of integers, Gymnasium writes an infinite bound as the dtype's largest number."""

_KINDS = ("Discrete", "MultiDiscrete", "MultiBinary", "Box", "Dict", "Tuple")
_MAX_DEPTH = 4
"""An observation's containers and objects are opened this deep. They may hold cycles."""


class SpaceBounds(NamedTuple):
    """The lowest and the highest value of each number of a space, as floats in its own shape."""

    low: Array
    high: Array


class Leaf(NamedTuple):
    """A part of an observation that is neither a Dict nor a Tuple."""

    subscripts: str
    """How to get it from the whole observation, as in `['arm'][0]`."""
    space: Any
    value: Any


def kind_of(space: Any) -> str | None:
    """Return the name of the standard space that this is, or None if it is none of them."""
    for base in type(space).__mro__:
        if base.__name__ in _KINDS:
            return base.__name__
    return None


def bounds_of(space: Any) -> SpaceBounds | None:
    """Return a space's bounds. A Dict, a Tuple and a space of an unknown kind have none."""
    kind = kind_of(space)
    if kind == "Box":
        return SpaceBounds(space.low.astype(float), space.high.astype(float))
    if kind == "MultiBinary":
        return SpaceBounds(np.zeros(space.shape), np.ones(space.shape))
    if kind == "Discrete":
        counts = np.asarray(space.n, float)
    elif kind == "MultiDiscrete":
        counts = np.asarray(space.nvec, float)
    else:
        return None
    low = getattr(space, "start", 0) + np.zeros_like(counts)
    return SpaceBounds(low, low + counts - 1)


def leaves(space: Any, value: Any, subscripts: str = "") -> Iterator[Leaf]:
    """Yield the leaves of an observation. A part that does not nest as its space does is a leaf."""
    kind = kind_of(space)
    if kind == "Dict" and isinstance(value, Mapping):
        for key, child in space.spaces.items():
            yield from leaves(child, value.get(key), f"{subscripts}[{key!r}]")
    elif kind == "Tuple" and hasattr(value, "__len__") and len(value) == len(space.spaces):
        for index, child in enumerate(space.spaces):
            yield from leaves(child, value[index], f"{subscripts}[{index}]")
    else:
        yield Leaf(subscripts, space, value)


def flattened(space: Any, observation: Any) -> Array:
    """Return a flat copy of an observation's numbers, in the order of `leaves`."""
    if type(observation) is np.ndarray and observation.dtype != object:
        return observation.flatten()
    return _joined([_numbers_in(leaf.value) for leaf in leaves(space, observation)])


def array_of(value: Any) -> Array | None:
    """Return an array itself, a tensor's memory as an array, and None for anything else."""
    if package_of(value) == "torch":
        with suppress(Exception):  # It is on a GPU, or is no tensor.
            return value.detach().numpy()
    if isinstance(value, np.ndarray):
        return value
    return None


def _numbers_in(value: Any, depth: int = 0) -> Array:
    """Return the numbers in any value, as flat floats. Text becomes its checksum.

    A script's env may return anything, such as an object, whose attributes are then read.
    """
    is_number = isinstance(value, (int, float, np.generic))
    array = np.asarray(value) if is_number else array_of(value)
    if array is not None and array.dtype.kind in "biuf":
        return array.astype(float).ravel()
    if isinstance(value, str):
        return np.array([zlib.crc32(value.encode(errors="replace"))], float)
    if array is None and hasattr(value, "__array__"):  # NumPy can convert it, as a pandas table.
        return _numbers_in(np.asarray(value), depth)
    if value is None or depth > _MAX_DEPTH:
        return np.zeros(0)

    if not hasattr(value, "__iter__"):
        parts: Any = attributes_of(value).values()
    elif isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, np.ndarray):
        parts = value.ravel().tolist()
    else:
        parts = value
    return _joined([_numbers_in(part, depth + 1) for part in parts])


def _joined(arrays: list[Array]) -> Array:
    if not arrays:
        return np.zeros(0)
    return np.concatenate(arrays)
