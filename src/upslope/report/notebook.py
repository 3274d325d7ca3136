"""What a Jupyter cell shows. It is plain HTML, so it needs no widgets, and stays in the file."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from upslope.report.pages import learning_curve, rendered
from upslope.report.progress import OnRow, following
from upslope.report.record import Metrics
from upslope.runs.metrics import Row
from upslope.wording import counted

_GAP_SECONDS = 0.5


@contextmanager
def notebook_progress(steps: int) -> Iterator[OnRow | None]:
    """Yields a listener, or None outside a notebook."""
    ipython = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        yield None
        return

    def bar(step: int, text: str) -> dict[str, str]:
        html = rendered("progress.html", step=step, steps=steps, text=text)
        return {"text/html": html, "text/plain": text}

    cell = ipython.display.display(bar(0, f"0/{counted(steps, 'step')}"), raw=True, display_id=True)
    with following(steps, _GAP_SECONDS, lambda *now: cell.update(bar(*now), raw=True)) as hear:
        yield hear


def cell_html(rows: list[Row]) -> str:
    metrics = Metrics(rows)
    return rendered("cell.html", metrics=metrics, learning=learning_curve(metrics))
