"""Reads the values of a running script's expressions, without running any of its code."""

from __future__ import annotations

import ast
import functools
import linecache
import numbers
import operator
import sys
from collections import deque
from typing import Any

from .events import Loop
from .recording import as_array, is_users

_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}


@functools.lru_cache(maxsize=None)
def nodes_of(filename: str) -> list[Any]:
    """Each node comes before those inside it."""
    return list(ast.walk(ast.parse("".join(linecache.getlines(filename)))))


def peek(node: Any, frame: Any, names: dict[str, Any]) -> Any:
    """The value of a name, an attribute or an item. `names` are the frame's locals."""
    if isinstance(node, ast.Name):
        return names[node.id] if node.id in names else frame.f_globals.get(node.id)
    if isinstance(node, ast.Constant):
        return node.value
    if type(node).__name__ == "Index":  # Python 3.8 puts one around each index.
        return peek(node.value, frame, names)
    if isinstance(node, ast.Tuple):
        return tuple(peek(part, frame, names) for part in node.elts)
    if isinstance(node, ast.Attribute):
        holder = peek(node.value, frame, names)
        own = getattr(holder, "__dict__", {})
        return own.get(node.attr, vars(type(holder)).get(node.attr))
    if isinstance(node, ast.Subscript):
        holder, index = peek(node.value, frame, names), peek(node.slice, frame, names)
        if hasattr(holder, "__array__"):
            holder = as_array(holder)
        if isinstance(holder, dict):
            return dict.get(holder, index)
        if index is not None and isinstance(holder, (list, sys.modules["numpy"].ndarray)):
            return holder[index]
    return None


def peek_number(node: Any, frame: Any, names: dict[str, Any], returned: Any = None) -> float | None:
    """As `peek`, with arithmetic. `returned` is what a call of the user's own has just given."""
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        left, right = (
            peek_number(each, frame, names, returned) for each in (node.left, node.right)
        )
        if left is None or not right:
            return None
        return float(_ARITHMETIC[type(node.op)](left, right))
    if isinstance(node, ast.Call):
        name = getattr(node.func, "id", None)
        if name in ("int", "float") and node.args:
            return peek_number(node.args[0], frame, names, returned)
        holder: Any = peek(node.args[0], frame, names) if name == "len" else None
        value = len(holder) if type(holder) in (list, deque, dict, tuple) else returned
    else:
        value = peek(node, frame, names)
    return float(value) if isinstance(value, numbers.Real) else None


def outermost_loop() -> Loop | None:
    """How far the loop that runs the training has come, if its bounds can be read."""
    frames, frame = [], sys._getframe()
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back  # type: ignore[assignment]
    site = None
    for frame in reversed(frames):
        filename, names = frame.f_code.co_filename, frame.f_locals
        if is_users(filename):
            site = filename, frame.f_lineno
        for loop in _loops_of(filename) if site else ():
            if not frame.f_code.co_firstlineno <= loop.lineno <= frame.f_lineno <= loop.end_lineno:
                continue
            if isinstance(peek(getattr(loop, "iter", None), frame, names), (list, tuple, dict)):
                continue  # It runs over seeds or settings, and each round is a training.
            counts = (_for_loop if isinstance(loop, ast.For) else _while_loop)(loop, frame, names)
            if site is None or counts is None or counts[0] < 0 or counts[1] <= 0:
                return None
            site = (filename, loop.lineno) if is_users(filename) else site
            return Loop(rounds_done=min(counts), rounds=counts[1], site=site)
    return None


@functools.lru_cache(maxsize=None)
def _loops_of(filename: str) -> list[Any]:
    return [node for node in nodes_of(filename) if isinstance(node, (ast.For, ast.While))]


def _for_loop(loop: Any, frame: Any, names: dict[str, Any]) -> tuple[float, float] | None:
    calls = (node for node in ast.walk(loop.iter) if isinstance(node, ast.Call))
    ranges = [call for call in calls if ast.dump(call.func).count("range'")]
    held = peek(loop.iter, frame, names)
    held = getattr(held, "__dict__", {}).get("iterable", held)  # A progress bar.
    bounds: list[Any] = [held.start, held.stop] if isinstance(held, range) else [None]
    if ranges:
        bounds = [0, *(peek_number(each, frame, names) for each in ranges[0].args[:2])][-2:]
    current = peek_number(loop.target, frame, names)
    if current is None or None in bounds:
        return None
    return current - bounds[0], bounds[1] - bounds[0]


def _while_loop(loop: Any, frame: Any, names: dict[str, Any]) -> tuple[float, float] | None:
    for node in ast.walk(loop.test):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Lt, ast.LtE)):
            done, total = (peek_number(n, frame, names) for n in (node.left, node.comparators[0]))
            if done is not None and total is not None and done.is_integer():
                return done, total
    return None
