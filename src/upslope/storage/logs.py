"""A run's logs: `metrics.jsonl`, TensorBoard's event files and `status.json`.

A *row* is the metrics of one update, by name, such as `{"step": 1024, "return": 21.5, ...}`. It is
one line of `metrics.jsonl`, and one event for TensorBoard.
"""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from upslope.errors import InputError
from upslope.files import Log, appending, replace_file
from upslope.stats import Difference
from upslope.storage.folder import METRICS, STATUS, RunFolder
from upslope.storage.tensorboard_events import EVENT_FILE_PREFIX, opening_events, scalars_event

Row = dict[str, Any]
Ending = Literal["finished", "stopped", "failed"]

RANDOM_PLAY = "random play"

RECENT = 32
"""How many of the latest episodes are in the means that a row reports."""


def warm_up_episodes(envs: int) -> int:
    """Return how many episodes have to end before the latest `RECENT` are a fair sample.

    When `envs` copies start together, the first episodes to end are the shortest ones. So the count
    includes one extra episode for each copy.
    """
    return RECENT + envs


def read_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of a metrics file, passing over damaged lines. A missing file has none."""
    for line in _read_lines(path):
        row = _parse_row(line)
        if row is not None:
            yield row


def damaged_lines(path: Path) -> int:
    """Count the lines that hold no row. The last is left out, since a kill may cut it short."""
    is_damaged = [_parse_row(line) is None for line in _read_lines(path)]
    return sum(is_damaged[:-1])


def _read_lines(path: Path) -> Iterator[str]:
    """Yield the lines that are not blank. An editor may have added a byte order mark."""
    if not path.exists():
        return
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for line in file:
                if line.strip():
                    yield line
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def _parse_row(line: str) -> Row | None:
    """Return the row in a line, or None unless it is a JSON object with a whole `step`."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(row, dict) and type(row.get("step")) is int:
        return row
    return None


class Logs:
    """A run's metrics file and event file, which stay open for appending until `stack` closes."""

    def __init__(self, folder: RunFolder, step: int, stack: ExitStack) -> None:
        self._folder = folder
        self._first_step = step
        self._stack = stack
        self._metrics = self._open(METRICS)
        self._events: Log | None = None

    def append(self, row: Row) -> None:
        """Add a row to both files. The first row starts a new event file."""
        if self._events is None:
            # TensorBoard reads the files of a resumed run in the order of their names.
            self._events = self._open(f"{EVENT_FILE_PREFIX}{time.time():.6f}")
            self._events.append(opening_events(self._first_step))
        self._events.append(_as_event(row))
        self._metrics.append(_as_json_line(row))

    def sync(self, rows: Iterable[Row]) -> None:
        """Flush the metrics file to disk. Call this before writing a checkpoint.

        `rows` are all the rows so far. If the file has been deleted or replaced while the run was
        training, it is first written anew from them.
        """
        if not self._metrics.is_at(self._folder.path / METRICS):
            _replace_metrics(self._folder, rows)
            self._metrics = self._open(METRICS)
        self._metrics.sync()

    def _open(self, name: str) -> Log:
        return self._folder.write(lambda path: self._stack.enter_context(appending(path / name)))


@contextmanager
def open_logs(folder: RunFolder, rows: list[Row]) -> Iterator[Logs]:
    """Open a run's logs, to go on after these rows. Any other rows in the file are dropped."""
    _replace_metrics(folder, rows)
    step = rows[-1]["step"] if rows else 0
    with ExitStack() as stack:
        yield Logs(folder, step, stack)


def _replace_metrics(folder: RunFolder, rows: Iterable[Row]) -> None:
    content = b"".join(_as_json_line(row) for row in rows)
    folder.write(lambda path: replace_file(path / METRICS, content))


def _as_json_line(row: Row) -> bytes:
    return f"{json.dumps(row)}\n".encode()


def _as_event(row: Row) -> bytes:
    """Encode each defined metric of a row as a point of its curve in TensorBoard."""
    scalars = {}
    for name, value in row.items():
        if value is not None and name != "step":
            scalars[name] = value
    return scalars_event(row["step"], scalars)


class Returns(BaseModel, frozen=True):
    """A summary of some episodes' returns."""

    mean: float
    std: float
    episodes: int = Field(ge=1)
    """How many distinct episodes there were. One that was played twice counts once."""


class HeldOut(BaseModel, frozen=True):
    """How the last policy did on the evaluation env, against the best of some simple baselines."""

    against: str
    """What that baseline is, such as "random play"."""
    difference: Difference


class Status(BaseModel, frozen=True):
    """`status.json`: what a report needs to know of a run, beside its settings and its metrics."""

    env: str | None = None
    """What to call the env. The settings have no name for an env that is a Python object."""
    spaces: str | None = None
    """The observation space and the action space, as one line of text for a report."""
    ending: Ending | None = None
    """None while the run trains, and so also after a kill."""
    error: str | None = None
    warnings: list[str] = []
    last_episodes: Returns | None = None
    random_play: Returns | None = None
    first_episodes: Returns | None = None
    """The run's earliest returns. A report compares with these if `random_play` was too costly."""
    held_out: HeldOut | None = None
    against_rule: Difference | None = None
    """How the last policy did in an evaluation, against the rule that it first imitated."""


def write_status(folder: Path, status: Status) -> None:
    replace_file(folder / STATUS, json.dumps(status.model_dump()).encode())


def read_status(folder: Path) -> Status:
    """Read a run's status. It is empty if the file cannot be read: a report can do without it."""
    try:
        return Status.model_validate(json.loads((folder / STATUS).read_bytes()))
    except (OSError, ValueError):
        return Status()
