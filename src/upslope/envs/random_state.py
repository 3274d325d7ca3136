"""Saves, restores and seeds the three global generators: Python's, NumPy's and torch's.

torch is never imported here. Until something else imports it, the state that its generator should
have is kept aside. So an env that draws from torch is seeded however late it imports it, and other
runs never load it.
"""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from upslope.arrays import Array
from upslope.portable.generators import (
    replace_entropy_source,
    seed_global_generators,
    set_state,
    state_of,
)
from upslope.portable.import_hooks import after_import

_TorchState = int | Array | None
"""A seed, an array from `torch.get_rng_state`, or None for a generator that was never seeded."""

_pending_torch_state: _TorchState = None
"""What torch's generator gets once torch is imported."""


def global_states() -> list[Any]:
    """Return the states of Python's, NumPy's and torch's generators, as checkpoints store them."""
    torch_state = _pending_torch_state
    if torch := sys.modules.get("torch"):
        torch_state = torch.get_rng_state().numpy()
    return [state_of(random), state_of(np.random), torch_state]


def set_global_states(states: list[Any]) -> None:
    """Put back what `global_states` returned."""
    python_state, numpy_state, torch_state = states
    set_state(random, python_state)
    set_state(np.random, numpy_state)
    _set_torch_state(torch_state)


def seed_globals(seed: np.random.SeedSequence) -> None:
    """Seed the three global generators, since users' envs often draw from them."""
    python_seed, numpy_seed, torch_seed = seed.generate_state(3).tolist()
    seed_global_generators(python_seed, numpy_seed, torch_seed)
    if sys.modules.get("torch") is None:
        _set_torch_state(torch_seed)


@contextmanager
def seeded_globals(seed: np.random.SeedSequence) -> Iterator[None]:
    """Seed the global generators within this block, and put their states back after it."""
    saved = global_states()
    seed_globals(seed)
    try:
        yield
    finally:
        set_global_states(saved)


@contextmanager
def seeded_entropy(seed: np.random.SeedSequence) -> Iterator[None]:
    """Make the NumPy generators that are created without a seed in this block repeatable."""
    entropy = random.Random(int(seed.generate_state(1)[0]))
    previous_source = replace_entropy_source(entropy.getrandbits)
    try:
        yield
    finally:
        replace_entropy_source(previous_source)


def _set_torch_state(state: _TorchState) -> None:
    """Give torch's generator a state, or keep the state for it if torch is not imported yet."""
    global _pending_torch_state
    torch = sys.modules.get("torch")
    if torch is None:
        _pending_torch_state = state
    elif state is None:
        torch.default_generator.seed()
    elif isinstance(state, int):
        torch.default_generator.manual_seed(state)
    else:
        torch.set_rng_state(torch.from_numpy(state.copy()))


def _apply_pending_torch_state(_torch: ModuleType) -> None:
    if _pending_torch_state is not None:
        _set_torch_state(_pending_torch_state)


after_import("torch", _apply_pending_torch_state)
