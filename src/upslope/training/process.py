"""Process-wide state that a run depends on. Each is set for the run, and put back afterwards."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from threadpoolctl import threadpool_limits


@contextmanager
def seeded_globals(seed: np.random.SeedSequence) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's global generators, which users' envs often draw from."""
    saved = random.getstate(), np.random.get_state(), torch.get_rng_state()
    for_python, for_numpy, for_torch = seed.generate_state(3).tolist()
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        torch.set_rng_state(saved[2])


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch, and every BLAS that is loaded by now, to one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(threads)
