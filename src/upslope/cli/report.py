"""`upslope report`: writes one run's page, or a page that compares runs."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from upslope.cli.parsing import output_file
from upslope.cli.terminal import Outcome
from upslope.errors import InputError
from upslope.portable.wording import counted
from upslope.storage.folder import REPORT, holds_run, require_own_page, runs_in
from upslope.text import figure

if TYPE_CHECKING:
    from upslope.report.run_data import RunData

SUMMARY = "Write a run's page again, or one that compares runs."

COMPARISON = Path("comparison.html")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="DIR", help="A run folder, or a folder that holds several."
    )
    parser.add_argument(
        "--out",
        metavar="FILE.html",
        type=output_file(".html", ".htm"),
        help=f"The page to write. [DIR/{REPORT}, or for several, {COMPARISON}]",
    )


def run(arguments: argparse.Namespace) -> Outcome:
    """Write a run's own page if the only path is a run, and otherwise a comparison."""
    from upslope.report.pages import write_report

    paths = [Path(path).expanduser() for path in arguments.paths]
    if len(paths) == 1 and holds_run(paths[0]):
        page = write_report(paths[0], arguments.out)
        return Outcome({"report": str(page)}, f"Report: {page}")
    if arguments.out is not None:
        return compare_runs(paths, arguments.out)
    page = paths[0] / REPORT if len(paths) == 1 else COMPARISON
    require_own_page(page)
    return compare_runs(paths, page)


def compare_runs(paths: Sequence[Path], page: Path) -> Outcome:
    """Write a page that compares the runs in these folders, and summarize it. Runs that differ
    only in their seed make one *group*."""
    from upslope.report.comparison import grouped
    from upslope.report.pages import write_comparison

    runs, unread = _read_runs(paths)
    groups_by_env = grouped(runs)
    write_comparison(groups_by_env, runs, unread, page)

    summaries: list[dict[str, Any]] = []
    for env, groups in groups_by_env.items():
        for group in groups:
            summaries.append({"env": env, **group.summary()})

    lines = []
    notes = []
    for summary in summaries:
        lines += _describe_group(summary)
        notes += summary["notes"]
    lines += list(dict.fromkeys(notes))  # Several groups may have the same note.
    for run_data in runs:
        if not run_data.begun:
            lines.append(f"{run_data.path} has not begun.")
    lines += unread
    lines.append(f"Report: {page}")
    return Outcome({"report": str(page), "groups": summaries, "unread": unread}, "\n".join(lines))


def _read_runs(paths: Sequence[Path]) -> tuple[list["RunData"], list[str]]:
    """Read each run in these folders once. Returns those runs, and a sentence for each run that
    cannot be read. Raises `InputError` if none can."""
    from upslope.report.run_data import read_run_data

    # `runs/*` also matches the files that lie beside the runs. They are ignored, unless there is
    # nothing else, in which case `runs_in` refuses them.
    folders = [path for path in paths if not path.is_file()]
    run_folders = {}  # By resolved path, so that a run that is named twice is read once.
    for folder in folders or paths:
        for run_folder in runs_in(folder):
            run_folders[run_folder.resolve()] = run_folder

    runs = []
    unread = []
    for run_folder in run_folders.values():
        try:
            runs.append(read_run_data(run_folder))
        except InputError as error:
            unread.append(f"{run_folder} is left out: {error}")
    if not runs:
        raise InputError("\n".join(["No run can be read.", *unread]))
    return runs, unread


def _describe_group(summary: dict[str, Any]) -> list[str]:
    """Write a line on a group's final return, and an indented line for each of its other metrics.
    Each figure is the interquartile mean, or `iqm`, over the group's seeds."""
    seeds = counted(len(summary["seeds"]), "seed")
    lines = [
        f"{summary['label']} on {summary['env']}: return {figure(summary['iqm'])} "
        f"over {seeds}{_describe_interval(summary['interval'])}"
    ]
    other_metrics = {"evaluation": summary["evaluation"], **summary["metrics"]}
    for key, estimate in other_metrics.items():
        if estimate:
            lines.append(
                f"  {key} {figure(estimate['iqm'])}{_describe_interval(estimate['interval'])}"
            )
    return lines


def _describe_interval(interval: Sequence[float] | None) -> str:
    """Write a clause such as ", 95% interval 1 to 2", or nothing if there is no interval."""
    if not interval:
        return ""
    low, high = interval
    return f", 95% interval {figure(low)} to {figure(high)}"
