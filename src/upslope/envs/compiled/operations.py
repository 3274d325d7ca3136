"""Tells rounding from a real difference between compiled code and Python, and finds its line.

The results of a whole call cannot tell the two apart, because a threshold or a chaotic system can
turn a difference in the last bit into a difference of any size. So both forms of the env, compiled
and Python, are rewritten to report the value of each operation. The compiled form runs first, and
its values are recorded. Python then runs, and wherever its own value differs from the recorded one
only by rounding, it goes on with the recorded one. Each operation is thus compared on equal inputs.
"""

import ast
import ctypes
import linecache
import math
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

from upslope.arrays import Array
from upslope.envs.compiled.extensions import NUMBERS

REPORT = "_upslope_report"
"""The global that rewritten code calls, as `value = report(line, is_comparison, value)`."""

_UNREPORTED_CALLS = re.compile(r"p?range|(nd)?enumerate|ndindex|(nd)?iter|zip|isinstance")
_SINGLE_PRECISION = (np.float16, np.float32)

_MAX_RECORDED_NUMBERS = 300_000
_ENTRIES_PER_NUMBER = 3
_recording: deque[float] = deque(maxlen=_ENTRIES_PER_NUMBER * _MAX_RECORDED_NUMBERS)
"""For each number that compiled code has reported: its line, whether it is a float, its value."""
_append_to_recording = ctypes.CFUNCTYPE(None, ctypes.c_double)(_recording.append)
"""As a C function, which compiled code can call."""


class SourceLine(NamedTuple):
    file: str
    line: int


def are_near(first: Array, second: Array) -> bool:
    """Return whether rounding in float32 may explain how two arrays differ."""
    return bool(np.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True))


# Rewriting the user's functions.


def reporting(code: CodeType) -> CodeType:
    """Return a function's code, rewritten to report the value of each of its operations.

    The function's whole file is rewritten, and the function is then looked up in the result. If it
    cannot be found there, as when it has no source, its code is returned unchanged.
    """
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename))
    matches = []
    for candidate in _rewritten_functions(source, code.co_filename):
        if _identity(candidate) == _identity(code):
            matches.append(candidate)
    if len(matches) != 1:
        return code
    return matches[0]


def _identity(code: CodeType) -> tuple[object, ...]:
    """Return what tells a function from the others in its file, and survives the rewriting."""
    return code.co_name, code.co_firstlineno, code.co_varnames, code.co_freevars


@cache
def _rewritten_functions(source: str, file: str) -> list[CodeType]:
    """Rewrite a whole file, and list its functions. None of it is run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = _ReportInserter().visit(ast.parse(source))
            module = compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return []
    return list(_functions_in(module))


def _functions_in(code: CodeType) -> Iterator[CodeType]:
    """Yield the functions that are defined in some code, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _functions_in(constant)


class _ReportInserter(ast.NodeTransformer):
    """Turns `a * b` into `report(line, False, a * b)`, and follows `x += y` by a report of `x`."""

    def visit(self, node: ast.AST) -> Any:
        """Rewrite the node's children, and then the node. Returns what takes its place."""
        if isinstance(node, ast.Raise | ast.Assert):
            return node  # Numba needs to see the exception itself.
        is_operation = _is_reported_operation(node)  # Judged before its children become calls.
        self.generic_visit(node)
        if isinstance(node, ast.expr) and is_operation:
            return _wrap_in_report(node)
        # `x += y` is followed by `x = report(line, False, x)`, which evaluates the target again.
        # That is unsafe if the target has a call in it, as in `counts[rng.integers(3)] += 1`.
        if isinstance(node, ast.AugAssign) and not _contains(node.target, ast.Call):
            new_value = deepcopy(node.target)
            new_value.ctx = ast.Load()
            reassignment = ast.Assign([node.target], _wrap_in_report(new_value))
            return [node, ast.copy_location(reassignment, node)]
        return node


def _is_reported_operation(node: ast.AST) -> bool:
    """Say whether a node is a call, a comparison, an indexing or arithmetic that can be reported.

    A call that makes an iterator, such as `range(n)`, is not reported. Nor is an expression whose
    value Numba must know at compile time, such as `x is None`, or `-1`, which has no variable.
    """
    if isinstance(node, ast.Call):
        function_name = ast.unparse(node.func).rpartition(".")[2]
        return not _UNREPORTED_CALLS.fullmatch(function_name)
    if isinstance(node, ast.Compare):
        return not isinstance(node.ops[0], ast.Is | ast.IsNot)
    if isinstance(node, ast.Subscript):
        return isinstance(node.ctx, ast.Load)
    return isinstance(node, ast.BinOp | ast.UnaryOp) and _contains(node, ast.Name)


def _contains(node: ast.AST, node_type: type[ast.AST]) -> bool:
    return any(isinstance(inner, node_type) for inner in ast.walk(node))


def _wrap_in_report(node: ast.expr) -> ast.expr:
    """Return the expression `report(line, is_comparison, node)`."""
    line = ast.Constant(float(node.lineno))
    is_comparison = ast.Constant(isinstance(node, ast.Compare))
    call = ast.Call(ast.Name(REPORT, ast.Load()), [line, is_comparison, node], [])
    return ast.copy_location(call, node)


# What compiled code reports to.


def record(line: float, is_comparison: bool, value: Any) -> Any:
    """Record the numbers in a value, and return it. Only compiled code can call this."""
    raise NotImplementedError


# Numba wants each overload's signature to equal its implementation's, so they have no annotations.
# mypy: disable-error-code="no-untyped-def"


@overload(record)
def _overload_record(line, is_comparison, value):
    """Give Numba the implementation of `record` for a type: it passes types here, not values."""
    is_array = isinstance(value, types.Array)
    number_type = value.dtype if is_array else value
    is_float = float(isinstance(number_type, types.Float))

    def record_nothing(line, is_comparison, value):
        return value

    def record_number(line, is_comparison, value):
        _append_to_recording(line)
        _append_to_recording(is_float)
        _append_to_recording(np.float64(value))
        return value

    def record_array(line, is_comparison, value):
        for number in value.flat:
            record(line, is_comparison, number)
        return value

    if not isinstance(number_type, NUMBERS):
        return record_nothing
    if is_array:
        return record_array
    return record_number


# What plain Python reports to.


class _RecordedValue(NamedTuple):
    """What one operation gave in the compiled form."""

    numbers: Array
    is_float: bool


class Follower:
    """Compares each operation in Python with what the compiled form recorded for it.

    Call `start`, then run the compiled form with `record` as its report, and then run Python's with
    this object as its report.
    """

    def __init__(self) -> None:
        self.first_difference: SourceLine | None = None
        """The first operation that differed by more than rounding."""
        self._is_in_step = True
        """Whether both forms have made the same operations so far."""

    def start(self) -> None:
        """Forget the previous call."""
        _recording.clear()
        self.first_difference = None
        self._is_in_step = True

    def __call__(self, line: float, is_comparison: bool, value: Any) -> Any:
        """Return Python's value, or the compiled form's if the two differ only by rounding."""
        numbers = _numbers_in(value)
        if numbers is None:
            return value
        compiled = self._next_recorded(line, numbers.shape)
        if compiled is None or np.array_equal(numbers, compiled.numbers, equal_nan=True):
            return value
        if self._is_rounding(numbers, compiled, is_comparison):
            return _in_type_of(value, compiled.numbers)
        if self.first_difference is None:
            users_frame = sys._getframe(1)
            self.first_difference = SourceLine(users_frame.f_code.co_filename, int(line))
        return value

    def _is_rounding(self, numbers: Array, compiled: _RecordedValue, is_comparison: bool) -> bool:
        """Say whether rounding explains why Python's numbers differ from the compiled ones.

        Until the first real difference, both forms give each operation the same inputs. Then a
        comparison, or an operation in float32, can differ only because Numba has kept more digits,
        so any difference in those counts as rounding. In other floats, only a small one does.

        After the first real difference the inputs differ too, so only a small difference in float32
        counts as rounding.
        """
        is_single_precision = numbers.dtype in _SINGLE_PRECISION
        if self.first_difference is not None:
            return is_single_precision and are_near(numbers, compiled.numbers)
        if is_comparison or is_single_precision:
            return True
        return compiled.is_float and are_near(numbers, compiled.numbers)

    def _next_recorded(self, line: float, shape: tuple[int, ...]) -> _RecordedValue | None:
        """Take the compiled form's next value from the recording, if it is from the same line.

        Returns None once the two forms have gone different ways, or if the recording overflowed.
        """
        size = math.prod(shape)
        entry_count = _ENTRIES_PER_NUMBER * size
        has_overflowed = len(_recording) == _recording.maxlen
        if has_overflowed or len(_recording) < entry_count:
            self._is_in_step = False
        if not self._is_in_step:
            return None
        entries = [_recording.popleft() for _ in range(entry_count)]
        lines, float_flags, numbers = np.reshape(entries, (size, _ENTRIES_PER_NUMBER)).T
        if (lines != line).any():
            self._is_in_step = False
            return None
        return _RecordedValue(numbers.reshape(shape), is_float=bool(float_flags[0]))


def _numbers_in(value: object) -> Array | None:
    """Return a value as an array, or None if it has no numbers that compiled code would record."""
    if not isinstance(value, int | float | np.generic | np.ndarray):
        return None
    if type(value) is int:  # It may be too large for any of NumPy's integers, or even for a float.
        try:
            return np.asarray(value, np.float64)
        except OverflowError:
            return np.asarray(np.inf)
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "biuf" or numbers.size == 0:
        return None
    return numbers


def _in_type_of(value: Any, compiled: Array) -> Any:
    """Return the compiled numbers in the type of Python's value, if that holds them exactly.

    An array is changed in place where it can be, since it may be a view of the state.
    """
    converted = compiled.astype(np.asarray(value).dtype)
    if not np.array_equal(converted, compiled, equal_nan=True):
        return compiled[()]  # This makes a scalar of an array with no axes, and keeps any other.
    if not isinstance(value, np.ndarray):
        return type(value)(converted)
    if not value.flags.writeable:
        return converted
    value[...] = converted
    return value
