"""Reads, sets and seeds the random generators of Python and NumPy.

Wherever a generator is asked for, the modules `random` and `np.random` stand for their global ones.
"""

from __future__ import annotations

import random
import sys
from typing import Any, Callable

import numpy as np

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)

EntropySource = Callable[[int], int]
"""From a number of bits to a random integer of that size."""


def state_of(generator: Any) -> Any:
    """Return all that decides a generator's next draws. A `SystemRandom` has no state: None."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):
        return None
    if hasattr(generator, "getstate"):  # It is Python's. NumPy's `RandomState` has `get_state`.
        return generator.getstate()
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    """Give a generator a state from `state_of`, which may have been through JSON since."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif not hasattr(generator, "setstate"):  # It is NumPy's `RandomState`, and not Python's.
        generator.set_state(state)
    elif isinstance(state, list):  # JSON has no tuples, and Python insists on them.
        version, words, spare_normal = state
        generator.setstate((version, tuple(words), spare_normal))
    else:
        generator.setstate(state)


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator in place, so that whatever holds it goes on using it."""
    if isinstance(generator, np.random.Generator):
        bit_generator = generator.bit_generator
        bit_generator.state = type(bit_generator)(seed).state
    else:
        generator.seed(seed)


def seed_global_generators(python_seed: int, numpy_seed: int, torch_seed: int) -> None:
    """Seed the global generators, which envs often draw from. torch's is seeded if it is loaded."""
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    if sys.modules.get("torch") is not None:
        sys.modules["torch"].default_generator.manual_seed(torch_seed)


def replace_entropy_source(source: EntropySource) -> EntropySource:
    """Have NumPy's unseeded generators take their seeds from `source`. Return the previous source.

    Otherwise `default_rng()`, or an env's `np_random` before its first seeded reset, is seeded by
    the system, which nothing can repeat.
    """
    namespace = vars(np.random.bit_generator)
    previous: EntropySource = namespace["randbits"]
    namespace["randbits"] = source
    return previous
