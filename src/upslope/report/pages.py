"""The page of one run, and the page that compares runs. Each is one file, with no script.

Each page is a Jinja template in `templates/`, which calls back for the charts that it shows.
"""

import base64
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from upslope.config.algorithms import title_of
from upslope.config.goal import EVAL
from upslope.files import make_parent, replace_file
from upslope.portable.wording import counted
from upslope.report.baselines import Baseline, read_baselines
from upslope.report.charts import MAX_POINTS, Chart, Curve, chart
from upslope.report.comparison import Group, info_keys
from upslope.report.learning import check_command, final_sampling_gap, learning_of, no_verdict
from upslope.report.run_data import Metrics, RunData, read_run_data
from upslope.storage.folder import REPORT
from upslope.text import duration, figure, spelled

MAX_GIF_BYTES = 25_000_000
"""A larger GIF is not embedded in a page."""
_FIRST_BASELINE_SERIES = 10
"""A curve's `series` number picks its style. Baselines are numbered from here, since this is the
first style that is dashed and has the colour of neither the training nor the evaluation curve."""
_EVALUATION_LABELS = {
    True: "evaluation env",
    False: "evaluation on the training env",
    None: "evaluation",
}


def write_report(folder: Path, page: Path | None = None) -> Path:
    """Write the page of the run in a folder, by default into that folder. Returns its path."""
    run = read_run_data(folder)
    baselines = read_baselines(folder)
    page = make_parent(page) if page else folder / REPORT
    gif = _newest_gif(folder)
    return write_page(
        page,
        "run.html",
        run=run,
        name=folder.resolve().name,
        verdict=learning_of(run),
        no_verdict=no_verdict(run),
        check_command=check_command(run.config),
        sampling_gap=final_sampling_gap(run),
        baselines=baselines,
        learning_curve=partial(
            learning_curve, run.metrics, baselines=baselines, is_held_out=run.config.has_eval_env
        ),
        diagnostic_curve=partial(_diagnostic_curve, run.metrics),
        is_thinned=len(run.metrics) > MAX_POINTS,
        gif=gif,
        gif_base64=_embedded(gif),
    )


def write_comparison(
    envs: dict[str, list[Group]], records: Sequence[RunData], unread: list[str], page: Path
) -> Path:
    """Write the page that compares runs, and return its path.

    `envs` has each env's groups of runs, `records` has every run, and `unread` has a warning for
    each folder that could not be read.
    """
    return write_page(
        make_parent(page),
        "comparison.html",
        envs=envs,
        runs=records,
        unread=unread,
        group_curves=_group_curves,
        measured_info_keys=_measured_info_keys,
    )


def write_page(page: Path, template: str, **values: object) -> Path:
    """Fill in a template and save it as `page`, which is returned."""
    replace_file(page, render_template(template, **values).encode(errors="replace"))
    return page


def render_template(template: str, **values: object) -> str:
    """Fill in one of the files in `templates/`."""
    return _templates().get_template(template).render(values)


def learning_curve(
    metrics: Metrics,
    key: str = "return",
    baselines: dict[str, Baseline] | None = None,
    is_held_out: bool | None = None,
) -> Chart | None:
    """Chart a metric in training and in evaluations, with a horizontal line for each baseline.

    `is_held_out` says whether the evaluations had an env of their own, if that is known.
    """
    lines = [
        Curve(*metrics.curve(key), label="training"),
        Curve(*metrics.curve(EVAL + key), label=_EVALUATION_LABELS[is_held_out], series=1),
    ]
    whole_run = np.array([0, metrics.last("step") or 0])
    baselines = baselines or {}
    for series, (name, baseline) in enumerate(baselines.items(), start=_FIRST_BASELINE_SERIES):
        if key in baseline.differences:
            baseline_score = baseline.differences[key].baseline
            level = np.full(2, baseline_score)
            lines.append(Curve(whole_run, level, label=name, series=series))
    return chart(lines)


def _diagnostic_curve(metrics: Metrics, key: str, floor: float | None = None) -> Chart | None:
    """Chart one metric against the steps. Values under `floor` are drawn at it."""
    steps, values = metrics.curve(key)
    if floor is not None:
        values = values.clip(floor)
    return chart([Curve(steps, values)])


def _group_curves(groups: list[Group], key: str, against: str = "step") -> Chart | None:
    """Chart one metric, with a line for each group of runs."""
    lines = []
    for series, group in enumerate(groups):
        lines.append(group.line(against, series, key))
    return chart(lines)


def _measured_info_keys(groups: list[Group]) -> list[str]:
    """List those of the env's own metrics that all the runs of at least one group have."""
    keys = []
    for key in info_keys(groups):
        if any(group.last(key) for group in groups):
            keys.append(key)
    return keys


def _newest_gif(folder: Path) -> Path | None:
    gifs = [path for path in folder.glob("*.[gG][iI][fF]") if path.is_file()]
    return max(gifs, key=lambda gif: gif.stat().st_mtime, default=None)


def _embedded(gif: Path | None) -> str:
    """Return a GIF's content in Base64, or no text if there is none or it is too large."""
    if gif is None or gif.stat().st_size > MAX_GIF_BYTES:
        return ""
    return base64.b64encode(gif.read_bytes()).decode()


@cache
def _templates() -> Environment:
    """Set up Jinja to escape every value, and to fail on a name that a template was not given."""
    templates = Environment(
        loader=PackageLoader("upslope.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(figure=figure, duration=duration, spelled=spelled, counted=counted)
    templates.filters.update(algorithm_title=title_of)
    return templates
