"""Tells which of an env's `functools` caches hold state. A cache cannot be restored.

Most hold only what would be computed again. One holds state if its function draws at random, or if
the env changes a value that it returned.
"""

import gc
import random
from typing import Any

import numpy as np

from upslope.envs.state.objects import Objects
from upslope.envs.state.reachable_code import operands
from upslope.envs.state.serialization import SCALARS

_RANDOM_SOURCES = {"random", "np_random", "rng", "default_rng", "urandom"}
_GLOBAL_GENERATORS = random.Random, np.random.RandomState


class Caches:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._with_state: list[Any] = []
        self._readings: dict[int, tuple[Any, int | None]] = {}
        """Each cached value and its checksum, by its `id`."""
        self.with_state()

    def with_state(self) -> list[str]:
        """Look at the caches again, and name those that are known to hold state."""
        earlier, self._readings = self._readings, {}
        for cached in self._objects.code.caches:
            if cached in self._with_state or not cached.cache_info().currsize:
                continue
            if _draws_at_random(cached.__wrapped__) or self._has_changed(cached, earlier):
                self._with_state.append(cached)
        return [f"the cache of {cached.__name__}" for cached in self._with_state]

    def _has_changed(self, cached: Any, earlier: dict[int, tuple[Any, int | None]]) -> bool:
        for value in _values_in(cached):
            if type(value) in SCALARS:
                continue
            checksum = self._objects.checksum(value)
            self._readings[id(value)] = value, checksum
            if id(value) in earlier and earlier[id(value)][1] != checksum:
                return True
        return False


def _values_in(cached: Any) -> list[Any]:
    """Return what a cache holds, among a few other objects. Only the garbage collector tells."""
    held = [value for value in gc.get_referents(cached) if value is not vars(cached)]
    if cached.cache_info().maxsize is not None:
        return held
    values: list[Any] = []
    for table in held:
        if type(table) is dict:
            values.extend(table.values())
    return values


def _draws_at_random(function: Any) -> bool:
    """Judge by the names in its code. A function that takes a seed is taken to repeat itself."""
    code = function.__code__
    names = [*code.co_varnames, *operands(code, "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")]
    if any("seed" in name.lower() for name in names):
        return False
    for name in names:
        owner = getattr(function.__globals__.get(name), "__self__", None)
        if name in _RANDOM_SOURCES or isinstance(owner, _GLOBAL_GENERATORS):
            return True
    return False
