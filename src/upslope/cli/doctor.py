"""`upslope doctor`."""

import argparse
import math
import signal
import sys
from pathlib import Path

from upslope.cli.diagnostics import render
from upslope.cli.outcome import Outcome
from upslope.cli.terminal import say
from upslope.settings.validated import has_thousands_dot
from upslope.wording import counted

SUMMARY = "Run your own PyTorch script for a few updates, and name what keeps it from learning."
_STATUS = {"healthy": 0, "faulty": 1, "inconclusive": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The script's own arguments go after `--`."
    parser.add_argument("script", metavar="SCRIPT", help="A .py file or a Jupyter notebook.")
    parser.add_argument(
        "arguments", nargs="*", metavar="-- ARGUMENT", default=[], help="The script's own."
    )
    parser.add_argument(
        "--python",
        default=sys.executable,
        metavar="PATH",
        help="The Python that has the script's packages. It does not need Upslope. [this one]",
    )
    parser.add_argument(
        "--seconds", type=_positive, default=60, metavar="N", help="The most time to run for. [60]"
    )
    parser.add_argument(
        "--updates",
        type=_count,
        metavar="N",
        help="Stop after this many updates. [as many as fit in 7 seconds]",
    )
    parser.add_argument(
        "--copy-mb",
        type=_positive,
        default=200,
        metavar="N",
        help="The most megabytes of the script's folder to copy. [200]",
    )


def run(arguments: argparse.Namespace) -> Outcome:
    from upslope.doctor.examination import examine
    from upslope.doctor.supervisor.process import Budget

    # As with Ctrl-C, the script's processes and its copy are then cleared away.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.stderr.isatty():
        say(f"Running {arguments.script} for up to {counted(arguments.seconds, 'second')}...")
    report = examine(
        Path(arguments.script).expanduser(),
        arguments.arguments,
        python=arguments.python,
        budget=Budget(arguments.seconds, arguments.updates),
        megabytes=arguments.copy_mb,
    )
    return Outcome(report.as_json(), render(report), _STATUS[report.verdict])


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} should be a number above 0")


def _count(text: str) -> int:
    if has_thousands_dot(text) or not _positive(text).is_integer():
        raise argparse.ArgumentTypeError(f"{text!r} should be a whole number, with no dot")
    return int(float(text))
