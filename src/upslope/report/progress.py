"""A run's progress as a line of text, and as a bar in a Jupyter cell.

A *row* is the metrics of one update, by name, which `train` passes to its `on_update`.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from upslope.portable.wording import counted
from upslope.report.pages import learning_curve, render_template
from upslope.report.run_data import Metrics
from upslope.storage.logs import Row

OnRow = Callable[[Row], None]

_NOTEBOOK_GAP_SECONDS = 0.5


@contextmanager
def throttled(steps: int, gap: float, show: Callable[[int, str], object]) -> Iterator[OnRow]:
    """Yield an `on_update` callback that calls `show(step, line)` at most once in `gap` seconds.

    `steps` is the length of the whole run, and `line` is the progress as text. The last row is
    always shown: if the run ends early on a row that was skipped, that row is shown as the block
    ends.
    """
    first_row: Row = {}
    skipped_row: Row = {}
    last_shown_at = -math.inf

    def on_update(row: Row) -> None:
        nonlocal first_row, skipped_row, last_shown_at
        if not first_row:
            first_row = row
        is_due = row["seconds"] - last_shown_at >= gap or row["step"] >= steps
        if not is_due:
            skipped_row = row
            return
        skipped_row = {}
        last_shown_at = row["seconds"]
        show(row["step"], _progress_line(first_row, row, steps))

    yield on_update
    if skipped_row:
        show(skipped_row["step"], _progress_line(first_row, skipped_row, steps))


def _progress_line(first_row: Row, row: Row, steps: int) -> str:
    """Write a line such as `2,048/10,000 steps  return 21.5  4,000/s  0:00:02 left`."""
    parts = [f"{row['step']:,}/{counted(steps, 'step')}"]
    if row["return"] is not None:
        decimals = 1 if abs(row["return"]) >= 10 else 3
        parts.append(f"return {row['return']:,.{decimals}f}")

    # The speed leaves out the first update, whose time includes compiling or loading the kernels.
    timed_steps = row["step"] - first_row["step"]
    timed_seconds = row["seconds"] - first_row["seconds"]
    if timed_steps > 0 and timed_seconds > 0:
        speed = timed_steps / timed_seconds
        steps_left = max(0, steps - row["step"])
        time_left = timedelta(seconds=round(steps_left / speed))
        parts += [f"{speed:,.0f}/s", f"{time_left} left"]
    return "  ".join(parts)


@contextmanager
def notebook_progress(steps: int) -> Iterator[OnRow | None]:
    """Show a progress bar, and yield the `on_update` that moves it. Outside a notebook, None."""
    ipython = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        yield None
        return

    empty_bar = _progress_bar(0, steps, f"0/{counted(steps, 'step')}")
    display = ipython.display.display(empty_bar, raw=True, display_id=True)

    def show(step: int, line: str) -> None:
        display.update(_progress_bar(step, steps, line), raw=True)

    with throttled(steps, _NOTEBOOK_GAP_SECONDS, show) as on_update:
        yield on_update


def _progress_bar(step: int, steps: int, line: str) -> dict[str, str]:
    """Return a bar and its line of text by MIME type, as Jupyter's `display` takes them."""
    html = render_template("progress.html", step=step, steps=steps, text=line)
    return {"text/html": html, "text/plain": line}


def cell_html(rows: list[Row]) -> str:
    """Write what a notebook shows for a finished run: its last return, and its learning curve."""
    metrics = Metrics(rows)
    return render_template("cell.html", metrics=metrics, learning=learning_curve(metrics))
