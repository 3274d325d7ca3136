"""Copies a user's functions for Numba, with all that they read, and names the result.

Numba bakes globals into the code. So machine code is reused only where every function and constant
is the same, and none is kept on disk.
"""

import builtins
import dis
import hashlib
import marshal
import random
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Literal

import numba
import numpy as np
from numba.extending import is_jitted

from upslope.envs.compiled.messages import refusal
from upslope.envs.compiled.operations import REPORT, reporting
from upslope.envs.state.reachable_code import UserCode, operands
from upslope.errors import did_you_mean

_SCALARS = bool, int, float, complex, str, bytes, np.generic, type(None)
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator

Target = Literal["digest", "numba", "python"]
Report = Callable[[float, bool, Any], Any]


def inner_jit(function: FunctionType) -> Any:
    """Only other compiled code can call the result."""
    return numba.njit(boundscheck=True, no_cfunc_wrapper=True, no_cpython_wrapper=True)(function)


class Freezer:
    """`freeze` returns what the `target` should see: Numba, or plain Python, for which `@njit`
    helpers are plain functions too. For "digest" it only adds to `digest`, which is quick enough to
    do for every copy of an env. With `report`, the functions pass it each operation's value."""

    def __init__(self, home: str | None, target: Target, report: Report | None = None) -> None:
        self._code = UserCode()
        self._home = str(home)
        self._target = target
        self._report = report
        self._code.adopt(home)
        self.digest = hashlib.sha256()
        self.functions: dict[FunctionType, Any] = {}
        self.others: list[Any] = []
        """These are known by their addresses, and so have to be kept alive."""

    def note(self, *facts: object) -> None:
        self.digest.update(repr(facts).encode())

    def freeze(self, value: Any, reader: CodeType) -> Any:
        value = value.py_func if is_jitted(value) and self._is_own(value.__module__) else value
        if isinstance(value, FunctionType) and self._is_own(value.__module__):
            return self.function(value)
        if isinstance(value, ModuleType) and self._is_own(value.__name__):
            return self._module(value, reader, {value})
        if isinstance(value, np.ndarray):
            self.note(value.dtype, value.shape)
            self.digest.update(value.tobytes())
            return value if self._target == "digest" else _read_only(value)
        if isinstance(value, list | tuple):  # Numba takes no list as a constant.
            self.note(type(value), getattr(value, "_fields", None), len(value))
            items = [self.freeze(item, reader) for item in value]
            if isinstance(value, tuple):
                return getattr(value, "_make", tuple)(items)
            return items if self._target == "python" else _alike(items)
        self.note(value if isinstance(value, _SCALARS) else id(value), type(value))
        self.others.append(value)
        return value

    def function(self, function: FunctionType) -> Any:
        if function in self.functions:
            self.note(list(self.functions).index(function))
            return self.functions[function]
        code, given = function.__code__, function.__globals__
        namespace = {"__name__": str(function.__module__), "__builtins__": given["__builtins__"]}
        cells = tuple(CellType() for _ in code.co_freevars)
        copy = FunctionType(code, namespace, function.__name__, None, cells)
        if self._report is not None:
            copy.__code__ = reporting(code)
            namespace[REPORT] = self._report
        copy.__defaults__ = function.__defaults__ and self._each(function.__defaults__, code)
        copy.__kwdefaults__ = dict(function.__kwdefaults__ or {})
        self._each(tuple(copy.__kwdefaults__.values()), code)
        self.functions[function] = inner_jit(copy) if self._target == "numba" else copy
        self.digest.update(_marshalled(code))

        read = {name: given[name] for name in operands(code, "LOAD_GLOBAL") if name in given}
        closed = [cell.cell_contents for cell in function.__closure__ or ()]
        _refuse_hazards(code, read | dict(zip(code.co_freevars, closed, strict=True)))
        _refuse_unknown_names(code, {*given, *dir(builtins)})
        namespace.update(zip(read, self._each(tuple(read.values()), code), strict=True))
        for cell, value in zip(cells, closed, strict=True):
            cell.cell_contents = self.freeze(value, code)
        return self.functions[function]

    def _each(self, values: tuple[Any, ...], reader: CodeType) -> tuple[Any, ...]:
        return tuple(self.freeze(value, reader) for value in values)

    def _module(self, module: ModuleType, reader: CodeType, outer: set[ModuleType]) -> ModuleType:
        """As much of it as the reader may use."""
        copy = ModuleType(module.__name__)
        for name in operands(reader, "LOAD_ATTR", "LOAD_METHOD"):
            if name not in vars(module):
                continue
            value = vars(module)[name]
            if not (isinstance(value, ModuleType) and self._is_own(value.__name__)):
                setattr(copy, name, self.freeze(value, reader))
            elif value not in outer:
                setattr(copy, name, self._module(value, reader, outer | {value}))
        return copy

    def _is_own(self, module: str | None) -> bool:
        return str(module) == self._home or self._code.owns(module)


def _alike(items: list[Any]) -> tuple[Any, ...]:
    """Numba can index a tuple by a variable only if its items have one type."""
    return tuple(map(float, items) if {*map(type, items)} == {int, float} else items)


def _read_only(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    copy = array.copy()
    copy.flags.writeable = False
    return copy


_marshalled = cache(marshal.dumps)


def _refuse_hazards(code: CodeType, names: dict[str, Any]) -> None:
    """What Numba would compile without a word, and then get wrong."""
    for line, name, attribute in _loads(code):
        value = names.get(name)
        if (
            value is random
            or value is np.random
            or (value is np and attribute == "random")
            or isinstance(getattr(value, "__self__", value), _GENERATORS)
        ):
            reason = "Draw from rng, as in rng.random(). No other generator is seeded or saved."
            raise refusal(code.co_filename, line, reason)
        if attribute == "flat":
            raise refusal(code.co_filename, line, "Numba checks no index of flat. Use ravel().")


def _refuse_unknown_names(code: CodeType, known: set[str]) -> None:
    """Numba would not give their line."""
    unknown = {*operands(code, "LOAD_GLOBAL")} - known
    for line, name, _ in _loads(code):
        if name in unknown:
            advice = did_you_mean(name, [*code.co_varnames, *known])
            raise refusal(code.co_filename, line, f"{name} is not defined.{advice}")


@cache
def _loads(code: CodeType) -> list[tuple[int, str, str]]:
    """The line of each read of a global, a closure's variable or an attribute, and their names."""

    def walk(code: CodeType) -> Iterator[tuple[int, str, str]]:
        for first, second in pairwise(dis.get_instructions(code)):
            name = first.argval if first.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else ""
            attribute = second.argval if second.opname in ("LOAD_ATTR", "LOAD_METHOD") else ""
            if name or attribute:
                yield (first.positions and first.positions.lineno) or 0, name, attribute
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from walk(constant)

    return list(walk(code))
