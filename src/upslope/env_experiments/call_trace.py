"""Records which statements of the env's own code run in one call of `reset` or `step`."""

from __future__ import annotations

import ast
import functools
import linecache
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..portable.attributes import attributes_of
from .episode import PlayedEpisode
from .results import Site
from .subject import Subject, TraceRequest
from .variables import frozen

_MAX_INNER_LINES = 20_000
"""After this many lines inside helper functions, only those of the outermost call are kept."""
_MAX_INNER_LINES_WITH_VALUES = 1_000
"""After this many, the variables of a call are no longer read, since that is slow."""


class _RanLine(NamedTuple):
    number: int
    calls: list[Call]


class RanStatement(NamedTuple):
    """A statement that ran, and the calls of the env's own functions that it made."""

    node: ast.stmt
    calls: list[Call]


class Call:
    """One call of a function of the env's own: the lines that ran, and the calls that each made."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.lines: list[_RanLine] = []
        self.values: dict[str, Any] = {}
        """Comparable forms of its variables as it returned: `x` for a local, `.x` for `self.x`."""

    @property
    def name(self) -> str:
        return self.code.co_name

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.code.co_varnames[: self.code.co_argcount]

    @property
    def header(self) -> Site:
        """The line on which the function's definition starts."""
        return self.code.co_filename, self.code.co_firstlineno

    def site(self, statement: ast.stmt) -> Site:
        return self.code.co_filename, statement.lineno

    def statements(self) -> list[RanStatement]:
        """List the statements in the order in which they ran, once even if one spans many lines."""
        statements_by_line = _statements_by_line(self.code.co_filename)
        statements: list[RanStatement] = []
        for line in self.lines:
            for node in statements_by_line.get(line.number, ()):
                if not statements or statements[-1].node is not node:
                    statements.append(RanStatement(node, []))
                statements[-1].calls.extend(line.calls)
        return statements

    def inner_calls(self) -> list[Call]:
        """List the calls that this one made itself, in order."""
        calls = []
        for line in self.lines:
            calls += line.calls
        return calls


def last_call_named(calls: list[Call], *names: str | None) -> Call | None:
    """Return the last of the calls whose function has one of these names."""
    for call in reversed(calls):
        if call.name in names:
            return call
    return None


def trace(subject: Subject, episode: PlayedEpisode, time: int) -> list[Call]:
    """Replay an episode, and trace its call at `time`, where 0 is `reset` and 1 the first step.

    Returns the outermost calls of the env's own code within it.
    """
    tracer = _Tracer()
    actions = iter(episode.actions)

    def recorded_action(_observation: Any, _mask: Any) -> Any:
        return next(actions)

    subject.play(
        episode.seed, recorded_action, steps=time, watch=TraceRequest(time, tracer.on_event)
    )
    return tracer.outermost_calls


class _Tracer:
    """Builds the tree of calls from the events of `sys.settrace`."""

    def __init__(self) -> None:
        self.outermost_calls: list[Call] = []
        self._stack: list[Call] = []
        self._num_inner_lines = 0

    def on_event(self, frame: FrameType, event: str) -> None:
        if event == "call":
            self._enter(Call(frame.f_code))
        elif event == "line":
            self._note_line(frame.f_lineno)
        elif event == "return":
            call = self._stack.pop()
            if self._num_inner_lines < _MAX_INNER_LINES_WITH_VALUES:
                call.values = _values_in(frame)

    def _enter(self, call: Call) -> None:
        """Add a call to the line that is running, and make it the present one."""
        if not self._stack:
            self.outermost_calls.append(call)
        elif self._stack[-1].lines:
            running_line = self._stack[-1].lines[-1]
            running_line.calls.append(call)
        self._stack.append(call)

    def _note_line(self, number: int) -> None:
        if len(self._stack) > 1:
            self._num_inner_lines += 1
            if self._num_inner_lines >= _MAX_INNER_LINES:
                return
        self._stack[-1].lines.append(_RanLine(number, []))


def _values_in(frame: FrameType) -> dict[str, Any]:
    """Return comparable forms of the data in a frame's locals and in the attributes of `self`."""
    variables = dict(frame.f_locals)
    instance = variables.pop("self", None)
    for name, value in attributes_of(instance).items():
        variables[f".{name}"] = value
    values = {}
    for name, value in variables.items():
        with suppress(TypeError, ValueError):  # It is not data.
            values[name] = frozen(value)
    return values


@functools.lru_cache(maxsize=None)
def syntax_tree(file: str) -> ast.Module:
    """Parse a file or a notebook's cell. One that cannot be read or parsed counts as empty."""
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.parse("")


@functools.lru_cache(maxsize=None)
def _statements_by_line(file: str) -> dict[int, list[ast.stmt]]:
    """Return the statements on each line. An `if`, a `for` and the like have only their head."""
    statements = [node for node in ast.walk(syntax_tree(file)) if isinstance(node, ast.stmt)]
    statements.sort(key=lambda statement: (statement.lineno, statement.col_offset))
    by_line: dict[int, list[ast.stmt]] = {}
    for statement in statements:
        if body := getattr(statement, "body", None):
            last_line = max(body[0].lineno - 1, statement.lineno)
        else:
            last_line = statement.end_lineno or statement.lineno
        for line in range(statement.lineno, last_line + 1):
            by_line.setdefault(line, []).append(statement)
    return by_line
