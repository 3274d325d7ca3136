"""Follows the user's own lines for a while, since lists and NumPy leave nothing on the tape.

Two things are noted: the numbers that a statement stores after each env step, among which are any
rewards that the script shapes, and the factors that it reads, among which is the discount.
"""

from __future__ import annotations

import ast
import functools
import sys
from collections import deque
from typing import Any, NamedTuple

from .events import Line, Stored
from .gates import Gate, gates_of
from .peek import nodes_of, peek
from .recording import Recording, as_array, is_users, packed

MAX_NOTES = 40_000
"""After this many, or in a long warm-up, only lines that have not run before are noted."""
_ENOUGH_STEPS = 800
"""Tracing halves a script's speed, so it ends after this many env steps and one update."""
_MAX_ARRAY = 2**13
_STORING_METHODS = ("append", "extend", "insert", "appendleft")


class Statement(NamedTuple):
    site: tuple[str, int]
    stores: list[ast.expr]
    factors: list[ast.expr]
    arguments: list[ast.expr]


@functools.lru_cache(maxsize=None)
def _statements(filename: str) -> dict[int, Statement]:
    by_line: dict[int, Statement] = {}
    for node in nodes_of(filename):
        head: Any = node.iter if isinstance(node, ast.For) else node
        if isinstance(node, ast.stmt) and not hasattr(head, "body"):
            parts = list(ast.walk(head))
            products = [p for p in parts if isinstance(getattr(p, "op", 0), (ast.Mult, ast.Pow))]
            factors = [side for p in products for side in ast.iter_child_nodes(p)]
            arguments = [arg for p in parts if isinstance(p, ast.Call) for arg in p.args]
            statement = Statement((filename, node.lineno), _stores(node), factors, arguments)  # type: ignore[arg-type]
            if node.lineno in by_line:  # They are joined by a semicolon.
                for ours, theirs in zip(statement[1:], by_line[node.lineno][1:]):
                    ours.extend(theirs)
            by_line.update(dict.fromkeys(range(node.lineno, head.end_lineno + 1), statement))
    return by_line


def _stores(node: Any) -> list[ast.expr]:
    if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.For)):
        targets = getattr(node, "targets", None) or [node.target]  # type: ignore[union-attr]
        return [part for target in targets for part in getattr(target, "elts", [target])]
    method = getattr(getattr(node, "value", None), "func", None)
    if isinstance(method, ast.Attribute) and method.attr in _STORING_METHODS:
        return [method.value]
    return []


class Lines:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._running: dict[Any, Statement | Gate | None] = {}
        self._returned: Any = None
        self._last_step: dict[tuple[str, int], int] = {}
        self.notes = 0
        self.is_on = True

    def on_call(self, frame: Any, event: str, argument: Any) -> Any:
        code = frame.f_code
        comprehension = code.co_name[0] == "<" and code.co_name != "<module>"
        is_paused = self._recording.paused > self._recording.is_resting
        if is_users(code.co_filename) and not comprehension and not is_paused:
            return self.on_line
        return None

    def on_line(self, frame: Any, event: str, argument: Any) -> Any:
        previous = self._running.pop(frame, None)
        try:
            statement: Statement | Gate | None = None
            if event == "line":
                filename, line = frame.f_code.co_filename, frame.f_lineno
                statement = _statements(filename).get(line)
                if not self._recording.backwards:
                    statement = gates_of(filename).get(line, statement)
                self._running[frame] = statement
            if isinstance(previous, Gate) and previous is not statement:
                previous.note(self._recording, frame, self._returned)
            elif isinstance(previous, Statement) and previous is not statement:
                self._note(previous, frame)
            self._returned = argument if event == "return" else None
        except Exception:  # An index out of range, say. A note is only ever a help.
            pass
        return self.on_line

    def _note(self, statement: Statement, frame: Any) -> None:
        last = self._last_step.get(statement.site)
        if last is not None and (self.notes >= MAX_NOTES or self._recording.is_resting):
            return
        self._last_step[statement.site] = self._recording.steps
        names = frame.f_locals
        if last is None:
            factors, arguments = (
                [
                    float(value)
                    for node in nodes
                    if isinstance(value := peek(node, frame, names), float)
                ]
                for nodes in (statement.factors, statement.arguments)
            )
            self._recording.add(Line(site=statement.site, factors=factors, arguments=arguments))
        again = last == self._recording.steps
        stored = []
        for target in statement.stores:
            value = peek(target, frame, names)
            if isinstance(value, (list, deque)) and value:
                value = value[-1]
            parts = value.values() if isinstance(value, dict) else value
            for part in list(parts)[:12] if isinstance(value, (tuple, dict)) else [value]:
                stored.append(_numbers(part, only_indices=again))
        if any(part is not None for part in stored):
            self.notes += 1
            self._recording.add(Stored(site=statement.site, values=stored))


def _numbers(value: Any, only_indices: bool) -> Any:
    """Between env steps, only a shuffle's indices are worth noting more than once."""
    if isinstance(value, (int, float)):
        return None if only_indices else float(value)
    if not hasattr(value, "__array__") or not hasattr(value, "shape"):
        return None
    array = as_array(value)
    indices = array.ndim == 1 and array.dtype.kind in "iu" and 1 < array.size <= _MAX_ARRAY
    if indices or (not only_indices and array.dtype.kind in "biuf" and 0 < array.size <= 64):
        return packed(array) if array.size > 1 else float(array.item())
    return None


def pause(recording: Recording) -> None:
    """Inside an env's call, where the tracer would only be asked about each function."""
    if recording.lines and recording.lines.is_on:
        sys.settrace(None)


def follow(recording: Recording, steps: int) -> None:
    """Called after each call of an env. It begins at the first step, so that imports run at full
    speed."""
    if recording.lines is None and steps:
        recording.lines = Lines(recording)
        frame: Any = sys._getframe()
        while frame is not None:
            if is_users(frame.f_code.co_filename):
                frame.f_trace = recording.lines.on_line
            frame = frame.f_back
    lines = recording.lines
    if lines and lines.is_on:
        is_enough = steps >= _ENOUGH_STEPS or lines.notes >= MAX_NOTES or recording.is_resting
        lines.is_on = not (recording.updates and is_enough)
        sys.settrace(lines.on_call if lines.is_on else None)
