"""`upslope report`."""

import argparse
from pathlib import Path
from typing import Any

from upslope.cli.parsing import output_file
from upslope.cli.terminal import Outcome
from upslope.errors import InputError
from upslope.storage.folder import REPORT, holds_run, require_own_page, runs_in
from upslope.text import counted, figure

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
    from upslope.report.pages import write_report

    paths = [Path(path).expanduser() for path in arguments.paths]
    if len(paths) > 1 or not holds_run(paths[0]):
        page = arguments.out
        if page is None:
            page = COMPARISON if len(paths) > 1 else paths[0] / REPORT
            require_own_page(page)
        return compare(paths, page)
    page = write_report(paths[0], arguments.out)
    return Outcome({"report": str(page)}, f"Report: {page}")


def compare(paths: list[Path], page: Path) -> Outcome:
    from upslope.report.comparison import grouped
    from upslope.report.pages import write_comparison
    from upslope.report.run_data import read_run_data

    # `runs/*` also matches the files that lie beside the runs.
    paths = [path for path in paths if not path.is_file()] or paths
    folders = {folder.resolve(): folder for path in paths for folder in runs_in(path)}
    records, unread = [], []
    for folder in folders.values():
        try:
            records.append(read_run_data(folder))
        except InputError as error:
            unread.append(f"{folder} is left out: {error}")
    if not records:
        raise InputError("\n".join(["No run can be read.", *unread]))
    envs = grouped(records)
    write_comparison(envs, records, unread, page)
    groups = [{"env": env, **group.summary()} for env, some in envs.items() for group in some]
    notes = dict.fromkeys(note for group in groups for note in group["notes"])
    waiting = (f"{run.path} has not begun." for run in records if not run.begun)
    lines = [*map(_line, groups), *notes, *waiting, *unread, f"Report: {page}"]
    return Outcome({"report": str(page), "groups": groups, "unread": unread}, "\n".join(lines))


def _line(group: dict[str, Any]) -> str:
    text = f"{group['label']} on {group['env']}: return {figure(group['iqm'])}"
    text += f" over {counted(len(group['seeds']), 'seed')}{_interval(group)}"
    others = {"evaluation": group["evaluation"], **group["metrics"]}
    lines = (
        f"  {key} {figure(last['iqm'])}{_interval(last)}" for key, last in others.items() if last
    )
    return "\n".join([text, *lines])


def _interval(last: dict[str, Any]) -> str:
    ends = last["interval"]
    return f", 95% interval {figure(ends[0])} to {figure(ends[1])}" if ends else ""
