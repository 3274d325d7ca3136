"""Saves, restores and seeds random generators: an env's own, and the three global ones."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np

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


def global_states() -> list[Any]:
    """An env worker loads torch only if its env does."""
    torch = sys.modules.get("torch")
    for_torch = torch and torch.get_rng_state().numpy()
    return [random.getstate(), np.random.get_state(legacy=False), for_torch]


def set_global_states(states: list[Any]) -> None:
    for_python, for_numpy, for_torch = states
    random.setstate(_as_tuples(for_python))
    np.random.set_state(for_numpy)
    if for_torch is not None:
        torch = import_module("torch")
        torch.set_rng_state(torch.from_numpy(for_torch.copy()))


def seed_globals(seed: np.random.SeedSequence) -> None:
    """Users' envs often draw from them."""
    for_python, for_numpy, for_torch = seed.generate_state(3).tolist()
    random.seed(for_python)
    np.random.seed(for_numpy)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(for_torch)


@contextmanager
def seeded_globals(seed: np.random.SeedSequence) -> Iterator[None]:
    saved = global_states()
    seed_globals(seed)
    try:
        yield
    finally:
        set_global_states(saved)


def _as_tuples(state: Any) -> tuple[Any, ...]:
    """JSON gives them back as lists."""
    version, words, spare = state
    return version, tuple(words), spare
