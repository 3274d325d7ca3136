"""The page of one run, and the page that compares runs. Each is one file, with no script."""

import base64
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from upslope.config.goal import EVAL
from upslope.files import make_parent, replace_file
from upslope.report.baselines import Baseline, read_baselines
from upslope.report.charts import POINTS, Chart, Line, chart
from upslope.report.comparison import Group, info_keys
from upslope.report.learning import NO_VERDICT, check_command, final_sampling_gap, learning_of
from upslope.report.run_data import Metrics, RunData, read_run_data
from upslope.storage.folder import REPORT
from upslope.text import counted, duration, figure, spelled

MAX_GIF_BYTES = 25_000_000
_FIRST_DASHED = 10
"""The first series that is dashed, and has neither training's colour nor evaluation's."""


def write_report(folder: Path, page: Path | None = None) -> Path:
    record = read_run_data(folder)
    metrics, baselines = record.metrics, read_baselines(folder)

    def diagnostic(name: str, floor: float | None = None) -> Chart | None:
        x, y = metrics.curve(name)
        return chart([Line(x, y if floor is None else y.clip(floor))])

    return write_page(
        make_parent(page) if page else folder / REPORT,
        "run.html",
        run=record,
        name=folder.resolve().name,
        verdict=learning_of(record),
        no_verdict=NO_VERDICT,
        check=check_command(record.config),
        gap=final_sampling_gap(record),
        baselines=baselines,
        curve=lambda key: learning_curve(metrics, key, baselines),
        diagnostic=diagnostic,
        thinned=len(metrics) > POINTS,
        **_gif_in(folder),
    )


def write_comparison(
    envs: dict[str, list[Group]], records: Sequence[RunData], unread: list[str], page: Path
) -> Path:
    def curves(groups: list[Group], key: str, against: str = "step") -> Chart | None:
        return chart([group.line(against, series, key) for series, group in enumerate(groups)])

    def measured(groups: list[Group]) -> list[str]:
        return [key for key in info_keys(groups) if any(group.last(key) for group in groups)]

    values = {"envs": envs, "runs": records, "unread": unread}
    page = make_parent(page)
    return write_page(page, "comparison.html", **values, curves=curves, measured=measured)


def learning_curve(
    metrics: Metrics, key: str = "return", baselines: dict[str, Baseline] | None = None
) -> Chart | None:
    """A row's key in training and in evaluations, with a level line for each baseline."""
    lines = [
        Line(*metrics.curve(key), label="training"),
        Line(*metrics.curve(EVAL + key), label="evaluation", series=1),
    ]
    across = np.array([0, metrics.last("step") or 0])
    for series, (name, baseline) in enumerate((baselines or {}).items(), _FIRST_DASHED):
        if key in baseline.differences:
            level = np.full(2, baseline.differences[key].baseline)
            lines.append(Line(across, level, label=name, series=series))
    return chart(lines)


def rendered(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def write_page(page: Path, template: str, **values: Any) -> Path:
    replace_file(page, rendered(template, **values).encode(errors="replace"))
    return page


def _gif_in(folder: Path) -> dict[str, Any]:
    """The newest, and its content unless that is too large."""
    files = filter(Path.is_file, folder.glob("*.[gG][iI][fF]"))
    gif = max(files, key=lambda file: file.stat().st_mtime, default=None)
    fits = gif is not None and gif.stat().st_size <= MAX_GIF_BYTES
    return {"gif": gif, "film": base64.b64encode(gif.read_bytes()).decode() if gif and fits else ""}


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("upslope.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(figure=figure, duration=duration, spelled=spelled, counted=counted)
    return templates
