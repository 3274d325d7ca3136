"""Saves, restores and seeds random generators: an env's own, and the three global ones."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from upslope.portable.import_hooks import after_import

Generator = np.random.Generator | np.random.RandomState | random.Random


def state_of(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(_as_tuples(state))


_for_torch: Any = None
"""While torch is not imported: the seed or the state that its generator gets once it is. So an env
that draws from torch is seeded however late it imports it, and other runs never load it."""


def global_states() -> list[Any]:
    torch = sys.modules.get("torch")
    for_torch = torch.get_rng_state().numpy() if torch else _for_torch
    return [random.getstate(), np.random.get_state(legacy=False), for_torch]


def set_global_states(states: list[Any]) -> None:
    for_python, for_numpy, for_torch = states
    random.setstate(_as_tuples(for_python))
    np.random.set_state(for_numpy)
    _set_torch(for_torch)


def seed_globals(seed: np.random.SeedSequence) -> None:
    """Users' envs often draw from them."""
    for_python, for_numpy, for_torch = seed.generate_state(3).tolist()
    random.seed(for_python)
    np.random.seed(for_numpy)
    _set_torch(for_torch)


def _set_torch(state: Any) -> None:
    """`state` is a seed, an array from `get_rng_state`, or None for a generator never seeded."""
    global _for_torch
    torch = sys.modules.get("torch")
    if torch is None:
        _for_torch = state
    elif state is None:
        torch.default_generator.seed()
    elif isinstance(state, int):
        torch.default_generator.manual_seed(state)
    else:
        torch.set_rng_state(torch.from_numpy(state.copy()))


after_import("torch", lambda _: None if _for_torch is None else _set_torch(_for_torch))


@contextmanager
def seeded_globals(seed: np.random.SeedSequence) -> Iterator[None]:
    saved = global_states()
    seed_globals(seed)
    try:
        yield
    finally:
        set_global_states(saved)


@contextmanager
def seeded_entropy(seed: np.random.SeedSequence) -> Iterator[None]:
    """Make NumPy's unseeded generators repeatable, such as `default_rng()` or an env's `np_random`
    before its first reset. They would take their seeds from the system."""
    module = vars(np.random.bit_generator)
    from_system = module["randbits"]
    module["randbits"] = random.Random(int(seed.generate_state(1)[0])).getrandbits
    try:
        yield
    finally:
        module["randbits"] = from_system


def _as_tuples(state: Any) -> tuple[Any, ...]:
    """JSON gives them back as lists."""
    version, words, spare = state
    return version, tuple(words), spare
