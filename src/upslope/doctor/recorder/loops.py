"""Reads how far a running script has come in its training loop, such as round 30 of 1,000."""

from __future__ import annotations

import ast
import functools
import sys
import traceback
from types import FrameType
from typing import NamedTuple

from .events import Loop, Site
from .peek import FrameVariables, syntax_nodes
from .recording import is_users


class _Rounds(NamedTuple):
    done: float
    total: float


def outermost_loop() -> Loop | None:
    """Return the progress of the outermost running loop, or None if its bounds cannot be read.

    The loop may be in a library that the user's code has called. One over a list, a tuple or a dict
    is passed over: it runs over seeds or settings, and each of its rounds is a training.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    # The innermost line of the user's code so far. A loop inside a library is reported at this
    # line, which is where the user called the library.
    users_call = None
    for frame in reversed(frames):  # From the outermost in.
        filename = frame.f_code.co_filename
        if is_users(filename):
            users_call = filename, frame.f_lineno
        if users_call is None:
            continue
        for loop in _running_loops(frame):
            scope = FrameVariables(frame)
            if not _runs_over_a_collection(loop, scope):
                site = (filename, loop.lineno) if is_users(filename) else users_call
                return _read_progress(loop, scope, site)
    return None


def _running_loops(frame: FrameType) -> list[ast.For | ast.While]:
    """List the loops of a frame's function that hold its current line, outermost first."""
    running = []
    for loop in _loops_in(frame.f_code.co_filename):
        is_in_function = frame.f_code.co_firstlineno <= loop.lineno
        if is_in_function and loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0):
            running.append(loop)
    return running


@functools.lru_cache(maxsize=None)
def _loops_in(filename: str) -> list[ast.For | ast.While]:
    return [node for node in syntax_nodes(filename) if isinstance(node, (ast.For, ast.While))]


def _runs_over_a_collection(loop: ast.For | ast.While, scope: FrameVariables) -> bool:
    return isinstance(loop, ast.For) and isinstance(scope.value_of(loop.iter), (list, tuple, dict))


def _read_progress(loop: ast.For | ast.While, scope: FrameVariables, site: Site) -> Loop | None:
    """Return how far a loop has come, or None if its counts are unreadable or make no sense."""
    if isinstance(loop, ast.For):
        rounds = _rounds_of_for_loop(loop, scope)
    else:
        rounds = _rounds_of_while_loop(loop, scope)
    if rounds is None or rounds.done < 0 or rounds.total <= 0:
        return None
    return Loop(rounds_done=min(rounds.done, rounds.total), rounds=rounds.total, site=site)


def _rounds_of_for_loop(loop: ast.For, scope: FrameVariables) -> _Rounds | None:
    """Read a loop such as `for episode in range(1, episodes)`."""
    start, stop = _range_bounds(loop.iter, scope)
    counter = scope.number_of(loop.target)
    if counter is None or start is None or stop is None:
        return None
    return _Rounds(done=counter - start, total=stop - start)


def _range_bounds(iterable: ast.expr, scope: FrameVariables) -> tuple[float | None, float | None]:
    """Return the start and the stop of the range that a `for` runs over, each None if unknown."""
    for node in ast.walk(iterable):
        # The dump quotes names, so this matches any that ends in "range", as `trange` and `arange`.
        if isinstance(node, ast.Call) and "range'" in ast.dump(node.func) and node.args:
            if len(node.args) == 1:
                return 0, scope.number_of(node.args[0])
            return scope.number_of(node.args[0]), scope.number_of(node.args[1])
    value = scope.value_of(iterable)
    # A progress bar, such as tqdm's, holds the range in its attribute `iterable`.
    value = getattr(value, "__dict__", {}).get("iterable", value)
    if isinstance(value, range):
        return value.start, value.stop
    return None, None


def _rounds_of_while_loop(loop: ast.While, scope: FrameVariables) -> _Rounds | None:
    """Read a loop such as `while steps < total_steps`, whose counter is a whole number."""
    for node in ast.walk(loop.test):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Lt, ast.LtE)):
            counter = scope.number_of(node.left)
            limit = scope.number_of(node.comparators[0])
            if counter is not None and limit is not None and counter.is_integer():
                return _Rounds(done=counter, total=limit)
    return None
