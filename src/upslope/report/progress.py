"""A run's progress as a line of text, and as a bar in a Jupyter cell."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from upslope.report.pages import learning_curve, rendered
from upslope.report.run_data import Metrics
from upslope.storage.logs import Row
from upslope.text import counted

OnRow = Callable[[Row], None]


@contextmanager
def throttled(steps: int, gap: float, show: Callable[[int, str], object]) -> Iterator[OnRow]:
    """Yields an `on_update` that shows the step and a line every `gap` seconds, and at the end."""
    first: Row = {}
    unshown: Row = {}
    shown_at = -math.inf

    def on_update(row: Row) -> None:
        nonlocal first, unshown, shown_at
        first, unshown = first or row, row
        if row["seconds"] - shown_at >= gap or row["step"] >= steps:
            shown_at, unshown = row["seconds"], {}
            show(row["step"], _line(first, row, steps))

    yield on_update
    if unshown:
        show(unshown["step"], _line(first, unshown, steps))


def _line(first: Row, row: Row, steps: int) -> str:
    parts = [f"{row['step']:,}/{counted(steps, 'step')}"]
    if row["return"] is not None:
        parts.append(f"return {row['return']:,.{1 if abs(row['return']) >= 10 else 3}f}")
    if row["seconds"] > first["seconds"] and row["step"] > first["step"]:
        # Since the first update, whose time includes compiling or loading the kernels.
        speed = (row["step"] - first["step"]) / (row["seconds"] - first["seconds"])
        left = timedelta(seconds=round(max(0, steps - row["step"]) / speed))
        parts += [f"{speed:,.0f}/s", f"{left} left"]
    return "  ".join(parts)


_GAP_SECONDS = 0.5


@contextmanager
def notebook_progress(steps: int) -> Iterator[OnRow | None]:
    """Yields an `on_update`, or None outside a notebook."""
    ipython = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        yield None
        return

    def bar(step: int, text: str) -> dict[str, str]:
        html = rendered("progress.html", step=step, steps=steps, text=text)
        return {"text/html": html, "text/plain": text}

    cell = ipython.display.display(bar(0, f"0/{counted(steps, 'step')}"), raw=True, display_id=True)
    with throttled(steps, _GAP_SECONDS, lambda *now: cell.update(bar(*now), raw=True)) as on_update:
        yield on_update


def cell_html(rows: list[Row]) -> str:
    metrics = Metrics(rows)
    return rendered("cell.html", metrics=metrics, learning=learning_curve(metrics))
