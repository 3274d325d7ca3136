"""What a user gave `compiled`, and how its machine code is called:

    failed = call(operation, state, action, generator, results)

The operation is `RESET`, `STEP` or `MASK`, and the other four are addresses. A *leaf* is an
innermost space of a Dict or a Tuple, or a plain space itself. The action is its leaves end to end,
each number an int64 or a float64. The results are float64: the reward, whether the episode
terminated, and the observation's leaves. For `MASK`, they are the mask.
"""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Space
from numpy.random import Generator

from upslope.policy.observation_layout import record_dtype

# The operations.
RESET = 0
STEP = 1
MASK = 2

# The places in the results.
REWARD = 0
TERMINATED = 1
RESULTS = 2
"""How many results come before the observation."""

_CapsuleReader = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_capsule_pointer = _CapsuleReader(("PyCapsule_GetPointer", ctypes.pythonapi))


class Definition(NamedTuple):
    """An env as plain functions. Each has a *role*: `reset`, `step`, `mask` or `render`."""

    functions: dict[str, Callable[..., Any]]
    """By role. `mask` and `render` may be missing."""
    options: dict[str, dict[str, Any]]
    """For each role, the values of the function's further parameters, by name."""
    state_size: int
    observation_space: Space[Any]
    action_space: Space[Any]

    def call(self, role: str, *arguments: Any) -> Any:
        """Call one of the functions from Python, with its options after these arguments."""
        return self.functions[role](*arguments, **self.options[role])


def generator_address(rng: Generator) -> int:
    """Return the address of the C structure behind a generator."""
    return int(_capsule_pointer(rng.bit_generator.capsule, b"BitGenerator"))


def holds_floats(leaf: Any) -> bool:
    return bool(leaf.dtype.kind == "f")


def packed_type(leaf: Any) -> type[np.generic]:
    """Return the type in which machine code holds the numbers of an action's leaf."""
    return np.float64 if holds_floats(leaf) else np.int64


def packed_dtype(leaves: Iterable[Any]) -> np.dtype[Any]:
    """Return the record in which machine code holds an action. It has a field for each leaf."""
    return record_dtype([np.dtype((packed_type(leaf), leaf.shape)) for leaf in leaves])
