"""Judges whether an env plays the same in a worker process as in this one.

It does if it is *isolated*: its copies share nothing with each other or with the user's script.
This is judged from the env's bytecode, and any doubt counts against the workers.
"""

import dis
import random
import sys
from collections.abc import Iterator, Sequence
from enum import Enum
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from gymnasium.envs.registration import load_env_creator
from gymnasium.spaces import Space

from upslope.config.run import Wrapper
from upslope.envs.lookup import EnvSource
from upslope.envs.options import holds_objects
from upslope.envs.wrapping import find_wrapper
from upslope.portable.reachable_code import UserCode, operands

_CONSTANT_TYPES = (str, bytes, int, float, range, Enum, np.generic, np.dtype, type(None))

# The bytecode operations that set or read a variable which may be shared.
_STORES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
_LOADS = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")

_HIDDEN_DRAWS = {"rvs", "sample", "torch"}
"""Names that suggest a draw from a global generator inside a library: SciPy's `rvs`, pandas'
`sample` and torch all use one, unless they are given another generator."""

_ENVIRONMENT_READS = {"environ", "getenv"}


class EnvCode:
    """The user's own code that an env and its wrappers can run."""

    def __init__(self, source: EnvSource, wrappers: Sequence[Wrapper]) -> None:
        creator = source.creator
        if isinstance(creator, str):
            creator = load_env_creator(creator)
        self._bound_values = _values_bound_in(creator)
        self._code = UserCode()
        makers = [creator]
        for wrapper in wrappers:
            makers.append(find_wrapper(wrapper))
        for maker in makers:
            # The maker's package counts as the user's own code, even if it is installed.
            self._code.adopt(getattr(_without_partial(maker), "__module__", None))
            self._code.add(maker)

    def is_isolated(self, options: dict[str, Any], on_update: object) -> bool:
        """Say whether no copy of the env can be affected by another copy, or by the user's script.

        `options` are the env's keyword arguments, and `on_update` is the user's callback, if any.
        """
        # A mutable object among the env's arguments is shared by all the copies.
        if holds_objects(options) or not _is_constant(tuple(self._bound_values)):
            return False
        if self._can_change_shared_variables() or self._may_draw_from_globals():
            return False
        return not self._can_be_steered_by(on_update)

    def outline(self) -> list[str]:
        """Describe the code and its constants, in lines that can be compared between processes.

        A worker imports them afresh, so if the script has set or replaced some, the worker's
        outline differs.
        """
        outline = [function.__qualname__ for function in self._code.functions]
        for key, value in self._code.variables.items():
            if isinstance(value, Space) or not holds_objects(value):
                outline.append(f"{key} = {value!r}")
        return sorted(outline)

    def data_variables(self) -> dict[str, Any]:
        """Return the globals and class attributes, apart from code, spaces and `metadata`."""
        variables = {}
        for key, value in self._code.variables.items():
            is_code = callable(value) or isinstance(value, ModuleType)
            if not (is_code or isinstance(value, Space) or key.endswith(".metadata")):
                variables[key] = value
        return variables

    def _can_change_shared_variables(self) -> bool:
        """Say whether some global or class attribute is mutable, or the code may assign to one."""
        assigned_names = self._names_used_by(*_STORES)
        for key, value in self.data_variables().items():
            # A key is qualified, as in `Maze.size`, and may end in `#2` to tell namesakes apart.
            name = key.rpartition(".")[2].partition("#")[0]
            if not _is_constant(value) or name in assigned_names:
                return True
        return bool(self._names_used_by("STORE_GLOBAL"))

    def _may_draw_from_globals(self) -> bool:
        """Say whether the code may use a global generator, of which each process has its own."""
        if self._names_used_by(*_LOADS) & _HIDDEN_DRAWS:
            return True
        return any(_names_a_global_draw(function) for function in self._code.functions)

    def _can_be_steered_by(self, on_update: object) -> bool:
        """Say whether the user's callback could change something that the env reads.

        It could if it has any code of the user's own, and the env reads a global, a class attribute
        or an environment variable. A curriculum that sets `Maze.size` in `on_update` is an example.
        """
        script = UserCode()
        script.add(on_update)
        if not script.functions:
            return False
        reads_environment = bool(self._names_used_by(*_LOADS) & _ENVIRONMENT_READS)
        return reads_environment or bool(self.data_variables())

    def _names_used_by(self, *operations: str) -> set[str]:
        """Return the names that these bytecode operations are applied to, anywhere in the code."""
        names: set[str] = set()
        for function in self._code.functions:
            names.update(operands(function.__code__, *operations))
        return names


def _without_partial(maker: Any) -> Any:
    """Return the function inside a `functools.partial`, and anything else as it is."""
    return getattr(maker, "func", maker)


def _values_bound_in(creator: Any) -> list[Any]:
    """Return what an env's creator carries into every copy, such as a `partial`'s arguments."""
    values = list(getattr(creator, "args", ()))
    values += getattr(creator, "keywords", {}).values()
    # A bound method or a callable object may have state, which all the copies share.
    if not isinstance(_without_partial(creator), type | FunctionType):
        values.append(creator)
    return values


def _is_constant(value: Any) -> bool:
    """Say whether a value is immutable all the way down. Classes and functions count as such."""
    if isinstance(value, tuple | frozenset):
        return all(_is_constant(item) for item in value)
    return isinstance(value, (*_CONSTANT_TYPES, type, FunctionType))


def _names_a_global_draw(function: FunctionType) -> bool:
    """Say whether a function names a method of a global generator, such as `np.random.rand`."""
    # `random.random` and `np.random.rand` are bound methods of these two private objects.
    python_generator = vars(random)["_inst"]
    numpy_generator = vars(np.random.mtrand)["_rand"]
    for value in _dotted_values(function.__code__, function.__globals__):
        owner = getattr(value, "__self__", None)
        if owner is python_generator or owner is numpy_generator:
            return True
    return False


def _dotted_values(code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """Yield what names such as `np`, `np.random` and `np.random.rand` in the code stand for.

    Each bytecode instruction yields one value: a global, an attribute of the module that the
    instruction before it loaded, or else None. Nested functions are searched too.
    """
    value = None
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname == "LOAD_GLOBAL":
            value = namespace.get(name)
        elif instruction.opname in _LOADS and isinstance(value, ModuleType):
            value = getattr(value, name, None)
        elif instruction.opname.startswith("LOAD_FAST") and name == "random":
            value = sys.modules["random"]  # It was imported inside the function.
        else:
            value = None
        yield value
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _dotted_values(constant, namespace)
