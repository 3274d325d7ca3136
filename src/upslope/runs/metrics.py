"""`metrics.jsonl`: a row for each update."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from upslope.errors import InputError

Row = dict[str, Any]

RECENT = 32
"""Episodes in the mean that a row reports."""


def fair_sample(envs: int) -> int:
    """How many episodes have to end before `return` is fair: the first are the short ones."""
    return RECENT + envs


def line(row: Row) -> bytes:
    return f"{json.dumps(row)}\n".encode()


def read_rows(path: Path) -> Iterator[Row]:
    """Without a line that was cut short, as the last may be by a kill or a full disk."""
    return filter(None, _lines(path))


def damaged_lines(path: Path) -> int:
    """How many lines are no row, apart from the last."""
    return [row is None for row in _lines(path)][:-1].count(True)


def _lines(path: Path) -> Iterator[Row | None]:
    if not path.exists():
        return
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for text in filter(str.strip, file):
                row = None
                with suppress(ValueError, RecursionError):
                    row = json.loads(text)
                yield row if isinstance(row, dict) and type(row.get("step")) is int else None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
