"""What a user gave `compiled`, and how its machine code is called:

    failed = call(operation, state, action, generator, results)

The last four are addresses. The action is its leaves end to end, each number an int64 or a float64.
The results are float64: the reward, whether the episode terminated, and the observation's leaves.
For `MASK`, they are the mask.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium.spaces import Space
from numpy.random import Generator

RESET, STEP, MASK = range(3)
RESULTS = 2
"""Where the observation starts."""

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Definition(NamedTuple):
    functions: dict[str, Callable[..., Any]]
    """By role: `reset`, `step`, and perhaps `mask` and `render`."""
    options: dict[str, dict[str, Any]]
    """For each role, the values of the function's further parameters."""
    state_size: int
    observation_space: Space[Any]
    action_space: Space[Any]

    def call(self, role: str, *arguments: Any) -> Any:
        """In plain Python."""
        return self.functions[role](*arguments, **self.options[role])


def generator_address(rng: Generator) -> int:
    """Return the address of the C structure behind a generator."""
    return int(_capsule_pointer(rng.bit_generator.capsule, b"BitGenerator"))


def holds_floats(leaf: Any) -> bool:
    return bool(leaf.dtype.kind == "f")
