"""The array type, and two small helpers. Docstrings give each array's shape."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def require_finite(numbers: Array, what: str) -> Array:
    finite = np.isfinite(numbers)
    if False in finite.tobytes():  # On every step, and several times faster than all().
        raise ValueError(f"{what} is not a finite number: it reads as {numbers[~finite][0]}")
    return numbers


def aligned_zeros(size: int) -> Array:
    """A float32 vector that starts on a cache line. Matrix products run faster there, and their
    rounding does not depend on where the allocator happened to put the vector."""
    memory = np.zeros(size + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size]
