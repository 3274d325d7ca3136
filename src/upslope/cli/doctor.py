"""`upslope doctor`."""

import argparse
import os
import signal
import sys
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from upslope.cli.parsing import positive
from upslope.cli.terminal import Outcome, say
from upslope.config.validation import has_thousands_dot
from upslope.errors import InputError
from upslope.files import shown
from upslope.text import counted

if TYPE_CHECKING:
    from upslope.doctor.examination import Examination
    from upslope.doctor.report import Report

SUMMARY = "Run your own PyTorch script for a few updates, and name what keeps it from learning."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The script's own arguments go after `--`."
    parser.add_argument(
        "script", nargs="?", metavar="SCRIPT", help="A .py file or a Jupyter notebook."
    )
    parser.add_argument(
        "arguments", nargs="*", metavar="-- ARGUMENT", default=[], help="The script's own."
    )
    parser.add_argument(
        "-m", dest="module", metavar="MODULE", help="Run a module, as `python -m` does."
    )
    parser.add_argument(
        "--ignore",
        nargs="+",
        action="extend",
        default=[],
        metavar="RULE",
        help="Leave these rules out.",
    )
    parser.add_argument(
        "--fail-on",
        type=str.lower,
        choices=("error", "warning"),
        default="warning",
        help="The mildest finding that makes the exit status 1. [warning]",
    )
    writing = parser.add_mutually_exclusive_group()
    writing.add_argument(
        "--diff",
        action="store_true",
        help="Print a patch of the safe edits that a rerun has proven, and suggest others. Write "
        "nothing.",
    )
    writing.add_argument(
        "--fix", action="store_true", help="Apply that patch, and keep each original as NAME.orig."
    )
    parser.add_argument(
        "--compare",
        type=positive,
        metavar="SECONDS",
        help="Also run the original and the patched script for this long on each of five seeds, "
        "and say whether the patched one learns better.",
    )
    parser.add_argument(
        "--python",
        default=sys.executable,
        metavar="PATH",
        help="The Python that has the script's packages. It does not need Upslope. [this one]",
    )
    parser.add_argument(
        "--seconds", type=positive, default=60, metavar="N", help="The most time to run for. [60]"
    )
    parser.add_argument(
        "--updates",
        type=_count,
        metavar="N",
        help="Stop after this many updates. [as many as fit in 7 seconds]",
    )
    parser.add_argument(
        "--copy-mb",
        type=positive,
        default=200,
        metavar="N",
        help="The most megabytes of the script's folder to copy. [200]",
    )


def run(arguments: argparse.Namespace) -> Outcome:
    from upslope.doctor.examination import Examination
    from upslope.doctor.supervisor.budget import Budget

    ignored, words = _split(arguments)
    if arguments.module is None and not words:
        raise InputError("Name a script or a notebook, or a module with -m.")
    target = arguments.module or Path(words.pop(0)).expanduser()
    # As with Ctrl-C, the script's processes and its copy are then cleared away.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.stderr.isatty():
        say(f"Running {target} for up to {counted(arguments.seconds, 'second')}...")
    budget = Budget(arguments.seconds, arguments.updates)
    examination = Examination(target, words, arguments.python, budget, arguments.copy_mb, ignored)
    if arguments.diff or arguments.fix or arguments.compare:
        return _repaired(examination, arguments)
    return outcome_of(examination.report(), arguments.fail_on)


def _repaired(examination: "Examination", arguments: argparse.Namespace) -> Outcome:
    """As in Ruff, `--diff` has stdout to itself, and `--fix` exits as the repaired script would."""
    from upslope.doctor.comparison import compare
    from upslope.doctor.edits.writing import write_patch
    from upslope.doctor.repair import repair

    report = examination.report()
    found = repair(report, examination.report_with)
    patch, result, endings = found.patch, found.as_json(), [str(found)]
    does_harm = False
    if arguments.compare and patch.files:
        comparison = compare(examination.episodes, patch.contents, arguments.compare)
        does_harm = comparison.does_harm
        result["comparison"] = comparison.as_json()
        endings.append(str(comparison))
    elif arguments.compare:
        result["comparison"] = None
        endings.append("There is no patch to compare the script with.")

    judged = report
    if arguments.fix:
        result["backups"] = []
    if arguments.fix and does_harm:
        endings.append("Nothing was written, since the script did worse with the patch.")
    elif arguments.fix:
        for file, backup in zip(patch.files.values(), write_patch(patch), strict=True):
            result["backups"].append(str(shown(backup)))
            endings.append(f"Fixed {file.name}. The original is {shown(backup)}.")
            if file.name.endswith(".ipynb"):
                endings.append("If it is open, reload it, or Jupyter may save the old one over it.")
        if not found.unsettled:
            judged = found.after
    elif patch.files:
        endings.append("Nothing was written. --fix applies the patch.")
    status = outcome_of(judged, arguments.fail_on).status

    # The patch and the suggestions supersede the findings' unproven edits.
    findings = [replace(finding, patches=[], edit_risk=None) for finding in report.findings]
    report = replace(report, findings=findings, changed_files=examination.changed_files)
    if arguments.diff and not arguments.json and not os.isatty(1):
        say("\n\n".join([str(report), *endings]))
        return Outcome({}, patch.diff(), status)
    text = "\n\n".join(filter(None, [str(report), str(patch), *endings]))
    return Outcome(report.as_json() | result, text, status)


def outcome_of(report: "Report", fail_on: str = "warning") -> Outcome:
    fails = any(each.severity in ("error", fail_on) for each in report.findings)
    return Outcome(report.as_json(), str(report), 1 if fails else 3 if report.reason else 0)


def _split(arguments: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The rules to ignore, and the script with its arguments. `--ignore` may have taken both."""
    rules = list(takewhile(lambda word: not _is_script(word), arguments.ignore))
    words = [*arguments.ignore[len(rules) :], *filter(None, [arguments.script])]
    return " ".join(rules).replace(",", " ").split(), [*words, *arguments.arguments]


def _is_script(word: str) -> bool:
    return "." in word or "/" in word or os.path.isfile(word)  # noqa: PTH113  It never raises.


def _count(text: str) -> int:
    if has_thousands_dot(text) or not positive(text).is_integer():
        raise argparse.ArgumentTypeError(f"{text!r} should be a whole number, with no dot")
    return int(float(text))
