"""What the commands print: results, messages and the progress bar."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from upslope.errors import log
from upslope.text import printable


class Outcome(NamedTuple):
    result: dict[str, Any]
    """For `--json`."""
    text: str | bytes
    """Bytes are for another program, and are written as they are."""
    status: int = 0


_PASSWORD = re.compile(r"(://[^\s:/]*:)\S+(?=@)|((?<=[?&])password=)[^\s&]+")
"""In a URL. A message may repeat one that was typed in the wrong place."""


def say(text: str) -> None:
    print(printable(_PASSWORD.sub(r"\1\2***", text)), file=sys.stderr)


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
def progress_bar() -> Iterator[Callable[[int, int, str], None]]:
    """Yields `show(done, total, text)`. Without a terminal, that prints the text as a line."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True)
    if not console.is_interactive:
        yield lambda _, __, text: say(text)
        return

    columns = BarColumn(bar_width=18), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, auto_refresh=False)
    task = bar.add_task("")

    def show(done: int, total: int, text: str) -> None:
        bar.update(task, completed=done, total=total, description=text)
        bar.start()  # Only now, so that a run that is refused shows no bar.
        bar.refresh()
        if done >= total:
            bar.stop()

    try:
        yield show
    finally:
        bar.stop()


@contextmanager
def showing_progress(steps: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    from rich.console import Console

    from upslope.report.progress import throttled

    gap = BAR_SECONDS if Console(stderr=True).is_interactive else LOG_SECONDS
    with (
        progress_bar() as show,
        throttled(steps, gap, lambda step, text: show(step, steps, text)) as on_update,
    ):
        yield on_update
