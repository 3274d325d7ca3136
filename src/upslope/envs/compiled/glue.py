"""Writes the Python source that joins a user's functions to the memory that the kernel passes.

The source depends on the env's spaces, and on the types that Numba has inferred for what each
function returns. For `Discrete(2)` actions and two float32 observations, a step comes down to:

    step = users_step(state, pointer_at(action, 0, np.int64)[0], rng)
    results[0] = step[1]
    results[1] = step[2]
    results[2 + 0] = np.float32(step[0][0])
    results[2 + 1] = np.float32(step[0][1])

A line returns 1, for failure, if a value does not fit its space. A *leaf* is an innermost space of
a Dict or a Tuple, or a plain space itself. `definition.py` has the layout of the memory.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict, Space, Tuple
from numba import types

from upslope.envs.compiled.definition import (
    MASK,
    RESET,
    RESULTS,
    REWARD,
    TERMINATED,
    packed_type,
)
from upslope.envs.compiled.extensions import NUMBERS
from upslope.policy.observation_layout import children_of

_PARAMETERS = "operation, state, action, generator, address"

NumbaType = Any
"""A type from `numba.types`, which has no annotations."""


class Expression(NamedTuple):
    """A piece of source, such as `step[0]`, and the type of its value."""

    source: str
    type: NumbaType

    def item(self, index_source: object, item_type: NumbaType) -> "Expression":
        """Return the expression for `self[index]`."""
        return Expression(f"{self.source}[{index_source}]", item_type)

    def describe_type(self) -> str:
        """Name the type for a message."""
        if isinstance(self.type, types.NoneType | types.Optional):
            return "None"
        return f"{self.type!s:.80}"


def dispatch_function(state_size: int, lines_by_role: dict[str, list[str]]) -> list[str]:
    """Write the function that runs the lines of `reset`, `step` or `mask`, as `operation` says.

    Its `address` is that of the results. Before a reset, it fills the state with zeros.
    """
    body = [
        "results = pointer_at(address, 0, np.float64)",
        f"if operation == {RESET}:",
        f"    for i in range({state_size}): pointer_at(state, 0, np.float64)[i] = 0",
        *_indented(lines_by_role["reset"]),
        f"elif operation == {MASK}:",
        *_indented(lines_by_role.get("mask", ["pass"])),
        "else:",
        *_indented(lines_by_role["step"]),
        "return 0",
    ]
    return [f"def call({_PARAMETERS}):", *_indented(body)]


def guard_function(dispatch_name: str) -> list[str]:
    """Write the function that calls the dispatch function, and returns 1 if that raises an error.

    They are two functions because Numba takes seconds to compile a long `try`.
    """
    return [
        f"def call({_PARAMETERS}):",
        f"    try: return {dispatch_name}({_PARAMETERS})",
        "    except Exception: return 1",
    ]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


# Reading the arguments.


def state_argument(state_size: int) -> str:
    """Write the expression for the state, as an array."""
    return f"carray(pointer_at(state, 0, np.float64), {state_size})"


def action_argument(space: Space[Any], leaves: Iterable[Any]) -> str:
    """Write the expression for the action, nested as its space is. `leaves` are in their order."""
    leaf_sources = []
    offset = 0
    for leaf in leaves:
        pointer = f"pointer_at(action, {offset}, np.{packed_type(leaf).__name__})"
        shape = tuple(int(length) for length in leaf.shape)
        if shape:
            leaf_sources.append(f"carray({pointer}, {shape})")
        else:
            leaf_sources.append(f"{pointer}[0]")
        offset += math.prod(shape)
    return _nested(space, iter(leaf_sources))


def _nested(space: Space[Any], leaf_sources: Iterator[str]) -> str:
    """Write the dict or the tuple that a space describes, taking the next source for each leaf."""
    if isinstance(space, Dict):
        # Numba resolves a dict's keys at compile time only if its values differ in type. An extra
        # entry whose value is None makes sure that they do.
        entries = ["'': None"]
        for key, child in children_of(space).items():
            entries.append(f"{key!r}: {_nested(child, leaf_sources)}")
        return "{" + ", ".join(entries) + "}"
    if isinstance(space, Tuple):
        parts = []
        for child in children_of(space).values():
            parts.append(_nested(child, leaf_sources))
        return f"({', '.join(parts)},)"
    return next(leaf_sources)


# Storing the results. These functions raise `TypeError` for a value that can never fit. Its message
# is worded to follow the name of the user's function.


def store_step(step: Expression, observation_space: Space[Any]) -> list[str]:
    """Write the lines that store an `(observation, reward, terminated)` in the results."""
    is_tuple = isinstance(step.type, types.BaseTuple)
    if not is_tuple or len(step.type) != 3:
        given = f"{len(step.type)} values" if is_tuple else step.describe_type()
        raise TypeError(
            "should return (observation, reward, terminated) on every path, but "
            f"returns {given}. A time limit is max_steps."
        )
    observation = step.item(0, step.type[0])
    reward = step.item(1, step.type[1])
    terminated = step.item(2, step.type[2])
    _require_number(reward, "reward")
    _require_number(terminated, "terminated")

    only_reward_is_bool = isinstance(reward.type, types.Boolean) and not isinstance(
        terminated.type, types.Boolean
    )
    look_swapped = only_reward_is_bool or isinstance(terminated.type, types.Float)
    if look_swapped:  # As in `return observation, done, reward`
        raise TypeError("should return the reward second, and third True or False for terminated.")
    return [
        f"results[{REWARD}] = {reward.source}",
        f"results[{TERMINATED}] = {terminated.source}",
        *store_observation(observation, observation_space),
    ]


def store_observation(observation: Expression, space: Space[Any]) -> list[str]:
    """Write the lines that store an observation's leaves, end to end, in the results."""
    lines = []
    offset = RESULTS
    for value, leaf in _leaf_values(observation, space):
        lines += _store_numbers(value, leaf.shape, leaf.dtype, str(offset))
        offset += math.prod(leaf.shape)
    return lines


def store_mask(mask: Expression, choices: int) -> list[str]:
    """Write the lines that store one number for each choice, at the start of the results."""
    return _store_numbers(mask, (choices,), np.dtype(float), offset="0")


def _require_number(value: Expression, name: str) -> None:
    if not isinstance(value.type, NUMBERS):
        raise TypeError(f"returns {value.describe_type()} as {name}, and not one number.")


def _leaf_values(value: Expression, space: Space[Any]) -> Iterator[tuple[Expression, Any]]:
    """Yield the expression for each leaf of an observation, with that leaf's space."""
    children = children_of(space)
    if not children:
        yield value, space
        return
    part_types = _part_types(value.type, space)
    if part_types.keys() != children.keys():
        form = "a dict with the keys" if isinstance(space, Dict) else "a tuple with the parts"
        raise TypeError(
            f"should return {form} of {space!s:.200}, but returns {value.describe_type()}."
        )
    for key, child in children.items():
        yield from _leaf_values(value.item(repr(key), part_types[key]), child)


def _part_types(container: NumbaType, space: Space[Any]) -> dict[Any, NumbaType]:
    """Return the type of each item of a returned tuple or dict, by its index or key.

    The result is empty unless `container` is a tuple for a Tuple space, or a dict for a Dict space.
    """
    if isinstance(space, Tuple) and isinstance(container, types.BaseTuple):
        return dict(enumerate(container))
    if isinstance(space, Dict) and isinstance(container, types.LiteralStrKeyDict):
        return dict(zip(container.fields, container.types, strict=True))
    if isinstance(space, Dict) and isinstance(container, types.DictType):
        # Its values are all of one type, and its keys are known only when the code runs.
        return dict.fromkeys(children_of(space), container.value_type)
    return {}


def _store_numbers(
    value: Expression, shape: tuple[int, ...], dtype: np.dtype[Any], offset: str
) -> list[str]:
    """Write the lines that store a number, or nested sequences of them, from `results[offset]` on.

    `offset` is source too, since it may depend on the counter of a loop around these lines.
    """
    if isinstance(value.type, NUMBERS) and math.prod(shape) == 1:
        return _store_number(value, dtype, offset)
    if isinstance(value.type, types.Array) and value.type.ndim == 0:  # `array[()]` is its number.
        return _store_numbers(value.item("()", value.type.dtype), shape, dtype, offset)
    has_fixed_items = isinstance(value.type, types.BaseTuple | types.LiteralList)
    if shape and has_fixed_items and len(value.type.types) == shape[0]:
        return _store_item_by_item(value, shape, dtype, offset)
    if shape and isinstance(value.type, types.Array | types.List):
        return _store_in_a_loop(value, shape, dtype, offset)
    raise TypeError(
        f"returns {value.describe_type()}, where its space asks for numbers of shape {shape}."
    )


def _store_number(value: Expression, dtype: np.dtype[Any], offset: str) -> list[str]:
    """Write the lines that convert one number to this dtype, and store it.

    A float dtype may round the number. With any other dtype, the lines return 1, for failure, if
    the conversion changes the number, as it would change 0.5 to 0.
    """
    type_name = dtype.name.replace("bool", "bool_")
    lines = [f"results[{offset}] = np.{type_name}({value.source})"]
    if dtype.kind != "f":
        lines.append(f"if results[{offset}] != {value.source}: return 1")
    return lines


def _store_item_by_item(
    sequence: Expression, shape: tuple[int, ...], dtype: np.dtype[Any], offset: str
) -> list[str]:
    """Write lines for each item of a tuple. Their types may differ, which rules out a loop."""
    item_shape = shape[1:]
    lines = []
    for index, item_type in enumerate(sequence.type.types):
        item_offset = f"{offset} + {index * math.prod(item_shape)}"
        lines += _store_numbers(sequence.item(index, item_type), item_shape, dtype, item_offset)
    return lines


def _store_in_a_loop(
    sequence: Expression, shape: tuple[int, ...], dtype: np.dtype[Any], offset: str
) -> list[str]:
    """Write a loop over an array or a list, whose length is known only when the code runs."""
    item_type = sequence.type.dtype
    if isinstance(sequence.type, types.Array) and sequence.type.ndim > 1:
        item_type = sequence.type.copy(ndim=sequence.type.ndim - 1)
    item_shape = shape[1:]
    counter = f"i{len(shape)}"  # Each of several nested loops gets its own.
    item_offset = f"{offset} + {counter} * {math.prod(item_shape)}"
    body = _store_numbers(sequence.item(counter, item_type), item_shape, dtype, item_offset)
    return [
        f"if len({sequence.source}) != {shape[0]}: return 1",
        f"for {counter} in range({shape[0]}):",
        *_indented(body),
    ]
