"""Tells which of an env's `functools` caches hold state. A cache cannot be restored.

Most hold only what would be computed again. One holds state if its function draws at random, or if
the env changes a value that it returned.
"""

import gc
import random
from typing import Any, NamedTuple

import numpy as np

from upslope.envs.state.marks import checksum_of
from upslope.envs.state.objects import EnvObjects
from upslope.envs.state.serialization import SCALARS
from upslope.portable.reachable_code import operands

_NAMES_OF_RANDOM_SOURCES = {"random", "np_random", "rng", "default_rng", "urandom"}
_GLOBAL_GENERATOR_CLASSES = (random.Random, np.random.RandomState)


class _CachedValue(NamedTuple):
    """A value in a cache, and its checksum. Holding the value keeps its `id` from being reused."""

    value: Any
    checksum: int | None


class CacheWatch:
    """Watches the caches in the envs' code, from the time when the envs are fresh."""

    def __init__(self, objects: EnvObjects) -> None:
        self._objects = objects
        self._caches_with_state: list[Any] = []
        self._values_by_id: dict[int, _CachedValue] = {}
        self._look()

    def find_caches_with_state(self) -> list[str]:
        """Look at the caches again, and name all that have been seen to hold state."""
        self._look()
        return [f"the cache of {cached.__name__}" for cached in self._caches_with_state]

    def _look(self) -> None:
        """Checksum the cached values, and note each cache that turns out to hold state."""
        earlier = self._values_by_id
        self._values_by_id = {}
        for cached in self._objects.code.cached_functions:
            if cached in self._caches_with_state or not cached.cache_info().currsize:
                continue
            if _draws_at_random(cached.__wrapped__) or self._has_a_changed_value(cached, earlier):
                self._caches_with_state.append(cached)

    def _has_a_changed_value(self, cached: Any, earlier: dict[int, _CachedValue]) -> bool:
        """Note the checksums of a cache's values. Return whether one differs from the last look."""
        for value in _values_in(cached):
            if type(value) in SCALARS:
                continue
            checksum = checksum_of(self._objects, value)
            self._values_by_id[id(value)] = _CachedValue(value, checksum)
            if id(value) in earlier and earlier[id(value)].checksum != checksum:
                return True
        return False


def _values_in(cached: Any) -> list[Any]:
    """Return what a cache holds, among a few other objects. Only the garbage collector can tell.

    A cache with a size limit refers to its values directly. One without keeps them in a dict.
    """
    has_size_limit = cached.cache_info().maxsize is not None
    values: list[Any] = []
    for referent in gc.get_referents(cached):
        if referent is vars(cached):  # This dict holds its attributes, such as `__wrapped__`.
            continue
        if has_size_limit:
            values.append(referent)
        elif type(referent) is dict:
            values.extend(referent.values())
    return values


def _draws_at_random(function: Any) -> bool:
    """Guess from the names in a function's code whether it draws random numbers.

    A function that mentions a seed is taken to repeat itself.
    """
    code = function.__code__
    names = [*code.co_varnames, *operands(code, "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")]
    if "seed" in " ".join(names).lower():
        return False
    for name in names:
        # After `from random import choice`, that name is a method of the global generator.
        bound_to = getattr(function.__globals__.get(name), "__self__", None)
        if name in _NAMES_OF_RANDOM_SOURCES or isinstance(bound_to, _GLOBAL_GENERATOR_CLASSES):
            return True
    return False
