"""What the commands print: results, messages and the progress bar."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from upslope.errors import log
from upslope.text import counted, printable


class Outcome(NamedTuple):
    result: dict[str, Any]
    """For `--json`."""
    text: str
    status: int = 0


def say(text: str) -> None:
    with suppress(OSError):  # A log on a full disk, or a closed pipe, is no reason to stop a run.
        print(printable(text), file=sys.stderr)


@contextmanager
def printing_the_log() -> Iterator[None]:
    log.addHandler(handler := _Printer())
    propagate, level, log.propagate = log.propagate, log.level, False
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = propagate
        log.setLevel(level)


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


BAR_SECONDS = 0.1
LOG_SECONDS = 5.0


@contextmanager
def showing_progress(steps: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    from upslope.report.progress import throttled

    console = Console(stderr=True)
    if not console.is_interactive:
        with throttled(steps, LOG_SECONDS, lambda _, text: say(text)) as on_update:
            yield on_update
        return

    columns = BarColumn(bar_width=18), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, auto_refresh=False)
    task = bar.add_task(f"0/{counted(steps, 'step')}", total=steps)

    def show(step: int, text: str) -> None:
        bar.start()  # Only now, so that a run that is refused shows no bar.
        bar.update(task, completed=step, description=text, refresh=True)
        if step >= steps:
            bar.stop()

    try:
        with throttled(steps, BAR_SECONDS, show) as on_update:
            yield on_update
    finally:
        bar.stop()
