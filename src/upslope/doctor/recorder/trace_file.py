"""Writes and reads the two files that each recorded thread leaves.

The `.trace` file is a run of pickles, each a list of `(clock, event)`. The script could write
anything there, so the file holds only plain values and the reader unpickles no class. A record of
`events.py` is written as the tuple `(name, *fields)`, which pickle marks as a "persistent id", and
the reader builds the record again from its own table of names.

The `.progress` file gets a line of counts with each pickle, for the supervisor to follow.
"""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any, Iterator, NamedTuple, NoReturn

from . import events
from .events import Event


def _find_record_types() -> dict[str, type]:
    """Return every class that `events.py` defines, by its name."""
    record_types = {}
    for name, member in vars(events).items():
        if isinstance(member, type) and member.__module__ == events.__name__:
            record_types[name] = member
    return record_types


_RECORD_TYPES_BY_NAME = _find_record_types()
_RECORD_TYPES = frozenset(_RECORD_TYPES_BY_NAME.values())


class ThreadProgress(NamedTuple):
    """A line of the `.progress` file: the counts of one thread so far."""

    events: int = 0
    env_steps: int = 0
    attempts: int = 0
    """How often it has turned from playing to learning."""
    updates: int = 0
    """How many of those attempts moved the weights."""
    moves: int = 0
    """How often the weights were seen to have changed, which may be many times in an update."""
    optimizers: int = 0
    """Above zero once it has built an optimizer. Each group of parameters adds 1."""
    finished: int = 0
    """1 once its recording has ended."""
    stops_itself: int = 0
    """1 if it learns and plays, so that its recorder will say when it has shown enough."""


def append_progress(file: Path, progress: ThreadProgress) -> None:
    with file.open("a") as stream:
        print(*progress, file=stream)


def read_progress(file: Path) -> ThreadProgress | None:
    """Return the last whole line of a `.progress` file, or None if it has none yet."""
    whole_lines = file.read_text().split("\n")[:-1]
    if not whole_lines:
        return None
    counts = [int(word) for word in whole_lines[-1].split()]
    return ThreadProgress(*counts)


def append_events(file: Path, clocked_events: list[tuple[int, Event]]) -> int:
    """Add events to a `.trace` file, and return its new size in bytes."""
    with file.open("ab") as stream:
        _PlainPickler(stream, protocol=4).dump(clocked_events)
        return stream.tell()


def read_events(file: Path) -> Iterator[tuple[int, Event]]:
    """Yield each event of a `.trace` file as a pair: its time in nanoseconds, and the event."""
    with file.open("rb") as stream:
        while True:
            try:
                yield from _PlainUnpickler(stream).load()
            except (EOFError, pickle.UnpicklingError):  # The writer may be killed at any byte.
                return


class _PlainPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        """Return the plain form of a record, or None for a value that is plain already."""
        if type(value) not in _RECORD_TYPES:
            return None
        if isinstance(value, tuple):
            return (type(value).__name__, *value)
        return (type(value).__name__, *vars(value).values())


class _PlainUnpickler(pickle.Unpickler):
    def persistent_load(self, plain: tuple[Any, ...]) -> Any:
        """Build a record from its name and its fields."""
        record_type = _RECORD_TYPES_BY_NAME[plain[0]]
        return record_type(*plain[1:])

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("A trace holds only plain values.")
