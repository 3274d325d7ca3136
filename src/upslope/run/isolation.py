"""Whether an env plays the same in a worker process as in this one.

It does if its copies share nothing with each other or with the user's script. This is judged from
the env's code, and any doubt counts against the workers.
"""

import dis
import random
import sys
import warnings
from collections.abc import Iterator, Sequence
from enum import Enum
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from gymnasium.envs.registration import load_env_creator
from gymnasium.spaces import Space

from upslope.config.run import Wrapper
from upslope.envs.lookup import EnvSource
from upslope.envs.options import holds_objects, is_unchanged, own_copy
from upslope.envs.state.reachable_code import UserCode, operands
from upslope.envs.wrapping import find_wrapper
from upslope.errors import TrainingWarning

_CONSTANTS = (str, bytes, int, float, range, Enum, np.generic, np.dtype, type(None))
_STORES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
_LOADS = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
_HIDDEN_DRAWS = {"rvs", "sample", "torch"}
"""SciPy, pandas and torch draw from global generators unless they are given another."""


class EnvCode:
    """The user's own code that an env and its wrappers can run."""

    def __init__(self, source: EnvSource, wrappers: Sequence[Wrapper]) -> None:
        creator = source.creator
        if isinstance(creator, str):
            creator = load_env_creator(creator)
        self._code = UserCode()
        self._arguments = [
            *getattr(creator, "args", ()),
            *getattr(creator, "keywords", {}).values(),
        ]
        for maker in creator, *map(find_wrapper, wrappers):
            self._code.adopt(getattr(getattr(maker, "func", maker), "__module__", None))
            self._code.add(maker)
        if not isinstance(getattr(creator, "func", creator), type | FunctionType):
            self._arguments.append(creator)  # A bound method or a callable object has state.

    def is_isolated(self, options: dict[str, Any], on_update: object) -> bool:
        """Say whether the copies can be told nothing, by each other or by the script."""
        if holds_objects(options) or not all(map(_is_constant, self._arguments)):
            return False
        variables = self.data_variables()
        if not all(map(_is_constant, variables.values())):
            return False
        names = {key.rpartition(".")[2].partition("#")[0] for key in variables}
        if names & self._operands(*_STORES) or self._operands("STORE_GLOBAL"):
            return False
        if self._operands(*_LOADS) & _HIDDEN_DRAWS or any(map(_draws, self._code.functions)):
            return False
        script = UserCode()
        script.add(on_update)
        can_be_told = bool(variables) or bool(self._operands(*_LOADS) & {"environ", "getenv"})
        return not (can_be_told and script.functions)

    def outline(self) -> list[str]:
        """Describe the code and its constants. A worker imports them afresh, so if the script has
        set or replaced some, the worker's outline differs."""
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

    def _operands(self, *operations: str) -> set[str]:
        names: set[str] = set()
        for function in self._code.functions:
            names.update(operands(function.__code__, *operations))
        return names


class SteeringWatch:
    """A callback that warns if the script changes what envs in other processes have copied."""

    def __init__(self, code: EnvCode, options: dict[str, Any]) -> None:
        self._code, self._options = code, options
        self._first = own_copy(self._values())

    def __call__(self, _: object) -> None:
        for name, value in self._values().items():
            if name in self._first and not is_unchanged(value, self._first[name]):
                del self._first[name]
                warnings.warn(
                    f"{name} has changed here, but the envs are in worker processes, and keep "
                    "their own copy of it. For them to follow it, set env_workers to 0, and use "
                    "A2C in the place of A3C.",
                    TrainingWarning,
                    stacklevel=1,
                )

    def _values(self) -> dict[str, Any]:
        """Return what the env's code can read, with each object's own public attributes."""
        values = self._code.data_variables() | self._options
        for name, value in list(values.items()):
            for attribute, inner in getattr(value, "__dict__", {}).items():
                if not attribute.startswith("_"):
                    values[f"{name}.{attribute}"] = inner
        return values


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    return isinstance(value, (*_CONSTANTS, type, FunctionType))


def _draws(function: FunctionType) -> bool:
    """Say whether a function uses Python's or NumPy's global generator, which is per process."""
    generators = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]
    for value in _dotted_values(function.__code__, function.__globals__):
        owner = getattr(value, "__self__", None)
        if any(owner is generator for generator in generators):
            return True
    return False


def _dotted_values(code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """Yield what names such as `np`, `np.random` and `np.random.rand` in the code stand for."""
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
