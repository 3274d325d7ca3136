"""The array type, and two small helpers. Docstrings give each array's shape."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_CACHE_LINE_BYTES = 64
_FLOAT32_BYTES = 4


def require_finite(numbers: Array, what: str) -> Array:
    """Return the numbers. Raises `ValueError`, which calls them `what`, if one is not finite."""
    finite = np.isfinite(numbers)
    if False in finite.tobytes():  # It runs on every step, several times faster than all().
        raise ValueError(f"{what} is not a finite number: it reads as {numbers[~finite][0]}")
    return numbers


def aligned_zeros(size: int) -> Array:
    """Return a float32 vector of zeros that starts on a cache line.

    Matrix products run faster there, and their rounding does not depend on where the allocator
    happened to put the vector.
    """
    padded = np.zeros(size + _CACHE_LINE_BYTES // _FLOAT32_BYTES, np.float32)
    bytes_to_next_line = -padded.ctypes.data % _CACHE_LINE_BYTES
    start = bytes_to_next_line // _FLOAT32_BYTES
    return padded[start : start + size]
