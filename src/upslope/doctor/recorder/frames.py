"""Finds the place in the user's own code from which the running call was made."""

from __future__ import annotations

import sys
import traceback
from types import CodeType, FrameType

from .events import Site, Span
from .recording import is_users

_BYTES_PER_INSTRUCTION = 2
_LOOP_ENV = f"{__package__}.loop_env"

_spans: dict[tuple[int, int], Span | None] = {}
"""By the `id` of a code object and the offset of an instruction in it."""
_held_code: list[CodeType] = []
"""Keeps those code objects alive, so that other code cannot take their addresses."""


def users_frame() -> FrameType | None:
    """Return the innermost running frame of the user's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def users_site() -> Site | None:
    """Return the innermost running line of the user's own code."""
    return site_of(users_frame())


def users_stack() -> tuple[Site, ...]:
    """Return all the running lines of the user's own code, innermost first."""
    sites = []
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        filename = frame.f_code.co_filename
        if is_users(filename):
            sites.append((filename, line))
    return tuple(sites)


def chain_of_calls() -> list[tuple[CodeType, int]]:
    """Return the code and the line of each running frame. Each place of play has its own chain.

    A loop that is its own env may store its rewards on several lines, and those count as one.
    """
    chain = []
    has_called_loop_env = False
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        chain.append((frame.f_code, 0 if has_called_loop_env else line))
        has_called_loop_env = frame.f_globals.get("__name__") == _LOOP_ENV
    return chain


def site_of(frame: FrameType | None) -> Site | None:
    """Return the file and the line that a frame is running."""
    if frame is None:
        return None
    return frame.f_code.co_filename, frame.f_lineno


def span_of(frame: FrameType | None) -> Span | None:
    """Return the lines and columns of the expression that a frame is running.

    Python knows them from version 3.11 on.
    """
    if frame is None or not hasattr(frame.f_code, "co_positions"):
        return None
    key = id(frame.f_code), frame.f_lasti
    if key not in _spans:
        _held_code.append(frame.f_code)
        _spans[key] = _read_span(frame.f_code, frame.f_lasti)
    return _spans[key]


def _read_span(code: CodeType, offset: int) -> Span | None:
    positions = list(code.co_positions())
    first_line, last_line, first_column, last_column = positions[offset // _BYTES_PER_INSTRUCTION]
    if first_line is None or last_line is None or first_column is None or last_column is None:
        return None
    return first_line, first_column, last_line, last_column
