"""The two files that get each row of metrics as it comes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from upslope.disk import Log, appending, replace_file
from upslope.runs import events
from upslope.runs.folder import METRICS, RunFolder
from upslope.runs.metrics import Row, line


class Logs:
    def __init__(self, folder: RunFolder, step: int, stack: ExitStack) -> None:
        self._folder, self._step, self._stack = folder, step, stack
        self._metrics = self._open(lambda path: path / METRICS)
        self._events: Log | None = None

    def append(self, row: Row) -> None:
        if self._events is None:
            self._events = self._open(events.new_file)
            self._events.append(events.opening(self._step))
        self._events.append(events.points(row))
        self._metrics.append(line(row))

    def sync(self, rows: Iterable[Row]) -> None:
        """A checkpoint must not outlast the `rows` that lead up to it."""
        if not self._metrics.is_at(self._folder.path / METRICS):
            _write_rows(self._folder, rows)
            self._metrics = self._open(lambda path: path / METRICS)
        self._metrics.sync()

    def _open(self, file_in: Callable[[Path], Path]) -> Log:
        return self._folder.write(lambda path: self._stack.enter_context(appending(file_in(path))))


def _write_rows(folder: RunFolder, rows: Iterable[Row]) -> None:
    content = b"".join(map(line, rows))
    folder.write(lambda path: replace_file(path / METRICS, content))


@contextmanager
def continuing(folder: RunFolder, rows: list[Row]) -> Iterator[Logs]:
    """The logs, with just these rows."""
    _write_rows(folder, rows)
    with ExitStack() as stack:
        yield Logs(folder, rows[-1]["step"] if rows else 0, stack)
