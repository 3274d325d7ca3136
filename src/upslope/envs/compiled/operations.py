"""Tells rounding from a real difference between compiled code and Python, and finds its line.

The results of a call cannot tell them apart: a threshold or a chaotic system turns a last bit into
any difference at all. So both forms are rewritten to report the value of each operation. The
compiled form records its values. Python then takes over each one that differs only by rounding, and
so goes on to compare every operation on the same inputs.
"""

import ast
import ctypes
import linecache
import re
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload

from upslope.envs.compiled.extensions import NUMBERS

REPORT = "_upslope_report"
"""The global that rewritten code calls, as `value = report(line, is_comparison, value)`."""

_MAX_NUMBERS = 300_000
_UNREPORTED_CALLS = re.compile(r"p?range|(nd)?enumerate|ndindex|(nd)?iter|zip|isinstance")
_SINGLE_PRECISION = np.float16, np.float32

_recorded: deque[float] = deque(maxlen=3 * _MAX_NUMBERS)
"""For each number: its line, whether it is a float, and its value."""
_append = ctypes.CFUNCTYPE(None, ctypes.c_double)(_recorded.append)


class Difference(NamedTuple):
    file: str
    line: int


def are_near(first: Any, second: Any) -> bool:
    """Return whether rounding in float32 may explain how two arrays differ."""
    return bool(np.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True))


def reporting(code: CodeType) -> CodeType:
    """Rewrite a function to report its operations. One that has no source is returned as it is."""
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename))
    matches = []
    for candidate in _rewritten(source, code.co_filename):
        if _identity(candidate) == _identity(code):
            matches.append(candidate)
    if len(matches) != 1:
        return code
    return matches[0]


def _identity(code: CodeType) -> tuple[Any, ...]:
    return code.co_name, code.co_firstlineno, code.co_varnames, code.co_freevars


@cache
def _rewritten(source: str, file: str) -> list[CodeType]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.fix_missing_locations(_Rewriter().visit(ast.parse(source)))
            module = compile(tree, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return []
    return list(_functions_in(module))


def _functions_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _functions_in(constant)


class _Rewriter(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Raise | ast.Assert):
            return node  # Numba needs to see the exception itself.
        is_reported = _is_operation(node)
        self.generic_visit(node)
        if isinstance(node, ast.expr) and is_reported:
            return _reported(node)
        if isinstance(node, ast.AugAssign) and not _contains(node.target, ast.Call):
            value = deepcopy(node.target)
            value.ctx = ast.Load()
            return [node, ast.copy_location(ast.Assign([node.target], _reported(value)), node)]
        return node


def _is_operation(node: ast.AST) -> bool:
    """Leave out iterators, and what Numba must know as it compiles, such as `is None`."""
    if isinstance(node, ast.Call):
        return not _UNREPORTED_CALLS.fullmatch(ast.unparse(node.func).rpartition(".")[2])
    if isinstance(node, ast.Compare):
        return not isinstance(node.ops[0], ast.Is | ast.IsNot)
    if isinstance(node, ast.Subscript):
        return isinstance(node.ctx, ast.Load)
    return isinstance(node, ast.BinOp | ast.UnaryOp) and _contains(node, ast.Name)


def _contains(node: ast.AST, kind: type[ast.AST]) -> bool:
    return any(isinstance(inner, kind) for inner in ast.walk(node))


def _reported(node: ast.expr) -> ast.expr:
    line = ast.Constant(float(node.lineno))
    is_comparison = ast.Constant(isinstance(node, ast.Compare))
    call = ast.Call(ast.Name(REPORT, ast.Load()), [line, is_comparison, node], [])
    return ast.copy_location(call, node)


def record(line: float, is_comparison: bool, value: Any) -> Any:
    """Record the numbers in a value, and return it. Only compiled code can call this."""
    raise NotImplementedError


# Numba wants each overload's signature to equal its implementation's, so they have no annotations.
# mypy: disable-error-code="no-untyped-def"


@overload(record)
def _record(line, is_comparison, value):
    item = value.dtype if isinstance(value, types.Array) else value
    is_float = float(isinstance(item, types.Float))

    def of_number(line, is_comparison, value):
        _append(line)
        _append(is_float)
        _append(np.float64(value))
        return value

    def of_array(line, is_comparison, value):
        for number in value.flat:
            record(line, is_comparison, number)
        return value

    if not isinstance(item, NUMBERS):
        return lambda line, is_comparison, value: value
    return of_array if isinstance(value, types.Array) else of_number


class Follower:
    """Python's side of `record`. Call `start`, then the compiled form, and then Python's."""

    def __init__(self) -> None:
        self.difference: Difference | None = None
        """The first operation that differed by more than rounding."""
        self._is_in_step = True

    def start(self) -> None:
        _recorded.clear()
        self.difference = None
        self._is_in_step = True

    def __call__(self, line: float, is_comparison: bool, value: Any) -> Any:
        if not isinstance(value, int | float | np.generic | np.ndarray):
            return value
        try:
            numbers = np.asarray(value, np.float64 if type(value) is int else None)
        except OverflowError:
            numbers = np.asarray(np.inf)
        if numbers.dtype.kind not in "biuf" or not numbers.size:
            return value
        taken = self._take(line, numbers.size)
        if taken is None:
            return value
        compiled = taken[:, 2].reshape(numbers.shape)
        if np.array_equal(numbers, compiled, equal_nan=True):
            return value

        is_float = bool(taken[0, 1])
        is_single = numbers.dtype in _SINGLE_PRECISION  # Numba may have kept more digits.
        if self.difference is not None:
            is_rounding = is_single and are_near(numbers, compiled)
        else:
            is_rounding = is_comparison or is_single or (is_float and are_near(numbers, compiled))
        if is_rounding:
            return _replaced(value, compiled)
        if self.difference is None:
            self.difference = Difference(sys._getframe(1).f_code.co_filename, int(line))
        return value

    def _take(self, line: float, count: int) -> Any:
        """Return the next records, `[count, 3]`. Returns None once the two forms have gone
        different ways, or if the call made too many to keep."""
        if not 3 * count <= len(_recorded) < 3 * _MAX_NUMBERS:
            self._is_in_step = False
        if not self._is_in_step:
            return None
        taken = np.reshape([_recorded.popleft() for _ in range(3 * count)], (count, 3))
        if (taken[:, 0] != line).any():
            self._is_in_step = False
            return None
        return taken


def _replaced(value: Any, compiled: Any) -> Any:
    """Give the compiled numbers in the value's own type, if that holds them exactly."""
    converted = compiled.astype(np.asarray(value).dtype)
    if not np.array_equal(converted, compiled, equal_nan=True):
        return compiled[()]
    if not isinstance(value, np.ndarray):
        return type(value)(converted)
    if not value.flags.writeable:
        return converted
    value[...] = converted  # It may be a view of the state.
    return value
