"""What the commands print: results, messages and the progress bar.

stdout is for a command's result alone. Everything else goes to stderr.
"""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from upslope.credentials import SECRET, redacted
from upslope.errors import log
from upslope.text import printable

# How often training's progress is shown: as a bar on a terminal, and otherwise as a line.
BAR_SECONDS = 0.1
LOG_SECONDS = 5.0

_URL = re.compile(rf"(://|[?&]password=)({re.escape(SECRET)}|\S)+")
"""A URL from its `://` on, or from `?password=` if it has no `://`. It runs to the next space.
The space in `(a secret)`, which marks what is hidden already, does not count."""

ShowProgress = Callable[[int, int, str], None]
"""Takes how much is done, how much there is in all, and a line of text."""


class Outcome(NamedTuple):
    """What a command returns, for `main` to print."""

    result: dict[str, Any]
    """What `--json` prints."""
    text: str | bytes
    """What is printed otherwise. Bytes are for another program, and are written as they are."""
    status: int = 0


def say(text: str) -> None:
    """Print a message to stderr, without control characters, and without the secrets of any URL
    in it. A message may repeat a URL that was typed in the wrong place."""
    print(printable(_URL.sub(_redact_url, text)), file=sys.stderr)


def _redact_url(match: re.Match[str]) -> str:
    # `redacted` works on a dict of env options, so the URL is passed as the only option.
    options = redacted({"url": match[0]})
    return str(options["url"])


@contextmanager
def printing_the_log() -> Iterator[None]:
    """Within the block, print Upslope's log with `say`, and pass it to no other handler."""
    handler = _SayingHandler()
    old_propagate = log.propagate
    old_level = log.level
    log.addHandler(handler)
    log.propagate = False
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = old_propagate
        log.setLevel(old_level)


class _SayingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def progress_bar() -> Iterator[ShowProgress]:
    """Yield a function that draws a bar. Without a terminal, it prints its text as a line."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True)
    if not console.is_interactive:
        yield lambda _done, _total, text: say(text)
        return

    bar = Progress(
        BarColumn(bar_width=18),
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
    )
    task = bar.add_task("")

    def show(done: int, total: int, text: str) -> None:
        bar.update(task, completed=done, total=total, description=text)
        bar.start()  # It starts this late so that a run that is refused shows no bar.
        bar.refresh()
        if done >= total:
            bar.stop()

    try:
        yield show
    finally:
        bar.stop()


@contextmanager
def training_progress(steps: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield an `on_update` callback that shows the progress of a run of this many steps."""
    from rich.console import Console

    from upslope.report.progress import throttled

    gap_seconds = BAR_SECONDS if Console(stderr=True).is_interactive else LOG_SECONDS
    with (
        progress_bar() as show,
        throttled(steps, gap_seconds, lambda step, text: show(step, steps, text)) as on_update,
    ):
        yield on_update
