"""Progress on stderr: a live bar in a terminal, and a line every few seconds in a log."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from upslope.cli.terminal import say

BAR_SECONDS = 0.1
LOG_SECONDS = 5.0


@contextmanager
def showing_progress(steps: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a listener for the metrics rows."""
    console = Console(stderr=True)
    live = console.is_interactive
    bar = Progress(
        BarColumn(bar_width=18),
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
    )
    task = bar.add_task(f"0/{steps:,} steps", total=steps)
    first: dict[str, Any] = {}
    shown_at = -math.inf

    def show(row: dict[str, Any]) -> None:
        nonlocal first, shown_at
        first = first or row
        due = row["seconds"] - shown_at >= (BAR_SECONDS if live else LOG_SECONDS)
        if due or row["step"] >= steps:
            shown_at, text = row["seconds"], _status(first, row, steps)
            if live:
                bar.update(task, completed=row["step"], description=text, refresh=True)
            else:
                say(text)

    with bar if live else nullcontext():
        yield show


def _status(first: dict[str, Any], row: dict[str, Any], steps: int) -> str:
    parts = [f"{row['step']:,}/{steps:,} steps"]
    if row["return"] is not None:
        parts.append(f"return {row['return']:,.{1 if abs(row['return']) >= 10 else 3}f}")
    if row["seconds"] > first["seconds"]:
        # Since the first update, whose time includes compiling or loading the kernels.
        speed = (row["step"] - first["step"]) / (row["seconds"] - first["seconds"])
        left = timedelta(seconds=round(max(0, steps - row["step"]) / speed))
        parts += [f"{speed:,.0f}/s", f"{left} left"]
    return "  ".join(parts)
