"""A run's logs: `metrics.jsonl`, TensorBoard's event files and `status.json`."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from upslope.errors import InputError
from upslope.files import Log, appending, replace_file
from upslope.storage.folder import METRICS, STATUS, RunFolder
from upslope.storage.tensorboard_events import opening_events, scalars_event

Row = dict[str, Any]

RECENT = 32
"""Episodes in the mean that a row reports."""


def warm_up_episodes(envs: int) -> int:
    """Return how many episodes have to end before a run is judged by them."""
    return RECENT + envs


def _json_line(row: Row) -> bytes:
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


def _new_event_file(folder: Path) -> Path:
    """One for each stretch of training. TensorBoard reads them in the order of their names."""
    return folder / f"events.out.tfevents.{time.time():.6f}"


def _event(row: Row) -> bytes:
    scalars = {}
    for name, value in row.items():
        if value is not None and name != "step":
            scalars[name] = value
    return scalars_event(row["step"], scalars)


class Logs:
    def __init__(self, folder: RunFolder, step: int, stack: ExitStack) -> None:
        self._folder, self._step, self._stack = folder, step, stack
        self._metrics = self._open(lambda path: path / METRICS)
        self._events: Log | None = None

    def append(self, row: Row) -> None:
        if self._events is None:
            self._events = self._open(_new_event_file)
            self._events.append(opening_events(self._step))
        self._events.append(_event(row))
        self._metrics.append(_json_line(row))

    def sync(self, rows: Iterable[Row]) -> None:
        """Flush the metrics to disk before a checkpoint. If their file was replaced, write `rows`
        again."""
        if not self._metrics.is_at(self._folder.path / METRICS):
            _write_rows(self._folder, rows)
            self._metrics = self._open(lambda path: path / METRICS)
        self._metrics.sync()

    def _open(self, file_in: Callable[[Path], Path]) -> Log:
        return self._folder.write(lambda path: self._stack.enter_context(appending(file_in(path))))


def _write_rows(folder: RunFolder, rows: Iterable[Row]) -> None:
    content = b"".join(map(_json_line, rows))
    folder.write(lambda path: replace_file(path / METRICS, content))


@contextmanager
def open_logs(folder: RunFolder, rows: list[Row]) -> Iterator[Logs]:
    """The logs, with just these rows."""
    _write_rows(folder, rows)
    with ExitStack() as stack:
        yield Logs(folder, rows[-1]["step"] if rows else 0, stack)


Ending = Literal["finished", "stopped", "failed"]


class Returns(BaseModel, frozen=True):
    mean: float
    std: float
    episodes: int = Field(ge=1)
    """The distinct ones."""


class Status(BaseModel, frozen=True):
    env: str | None = None
    """What messages call it. An env that is a Python object has no other name."""
    spaces: str | None = None
    ending: Ending | None = None
    """None while it trains, and so also after a kill."""
    error: str | None = None
    warnings: list[str] = []
    last_episodes: Returns | None = None
    random_play: Returns | None = None
    first_episodes: Returns | None = None
    """The baseline where random play would have cost too much."""


def write_status(folder: Path, status: Status) -> None:
    replace_file(folder / STATUS, json.dumps(status.model_dump()).encode())


def read_status(folder: Path) -> Status:
    """Nothing depends on the file, so a report can do without it."""
    try:
        return Status.model_validate(json.loads((folder / STATUS).read_bytes()))
    except (OSError, ValueError):
        return Status()
