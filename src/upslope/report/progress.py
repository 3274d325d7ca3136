"""A run's progress, as a line of text every so often."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from upslope.runs.metrics import Row
from upslope.wording import counted

OnRow = Callable[[Row], None]


@contextmanager
def following(steps: int, gap: float, show: Callable[[int, str], object]) -> Iterator[OnRow]:
    """Yields a listener, which shows the step and a line every `gap` seconds, and at the end."""
    first: Row = {}
    unshown: Row = {}
    shown_at = -math.inf

    def hear(row: Row) -> None:
        nonlocal first, unshown, shown_at
        first, unshown = first or row, row
        if row["seconds"] - shown_at >= gap:
            shown_at, unshown = row["seconds"], {}
            show(row["step"], _line(first, row, steps))

    try:
        yield hear
    finally:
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
