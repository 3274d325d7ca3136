"""Checks on what a user's env does. The caller adds which env, and when."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from upslope.arrays import Array
from upslope.errors import InputError, describe


@contextmanager
def refusing(what_failed: str) -> Iterator[None]:
    """Turn an exception in a user's env, before any work has started, into a refusal."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what_failed}: {describe(error)}") from error


def first_observation(reset: Any) -> Any:
    if not (isinstance(reset, tuple) and len(reset) == 2 and isinstance(reset[1], dict | None)):
        raise ValueError("reset() should return (obs, info), with a dict for info")
    return reset[0]


def require_shape(observation: Any, shape: tuple[int, ...]) -> Array:
    array = np.asarray(observation)
    if array.shape != shape:
        raise ValueError(f"an observation has shape {array.shape}, but its space says {shape}")
    return array


def require_finite(numbers: Array, what: str) -> Array:
    finite = np.isfinite(numbers)
    if np.count_nonzero(finite) < finite.size:  # Faster than all(), on every step.
        raise ValueError(f"{what} is not a finite number: it reads as {numbers[~finite][0]}")
    return numbers
