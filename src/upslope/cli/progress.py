"""Progress on stderr: a live bar in a terminal, and a line every few seconds in a log."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from upslope.cli.terminal import say
from upslope.report.progress import OnRow, following
from upslope.wording import counted

BAR_SECONDS = 0.1
LOG_SECONDS = 5.0


@contextmanager
def showing_progress(steps: int) -> Iterator[OnRow]:
    console = Console(stderr=True)
    if not console.is_interactive:
        with following(steps, LOG_SECONDS, lambda _, text: say(text)) as hear:
            yield hear
        return

    columns = BarColumn(bar_width=18), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, auto_refresh=False)
    task = bar.add_task(f"0/{counted(steps, 'step')}", total=steps)

    def show(step: int, text: str) -> None:
        bar.update(task, completed=step, description=text, refresh=True)

    with bar, following(steps, BAR_SECONDS, show) as hear:
        yield hear
