"""The `upslope` command: picks a subcommand, and turns its ending into an exit status."""

import argparse
import io
import json
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path

from upslope.cli import check, doctor, evaluate, explain, export, report, resume, train, tune
from upslope.cli.parsing import Parser
from upslope.cli.streams import SYSTEM_FAILURE, prepare_streams, writing_to_stdout
from upslope.cli.terminal import Outcome, printing_the_log, say
from upslope.errors import Error, RunError, describe
from upslope.files import restoring_directory
from upslope.parallel.processes import ran_out_of_memory
from upslope.signals import Terminated
from upslope.text import printable

_COMMANDS = {
    "train": train,
    "resume": resume,
    "tune": tune,
    "eval": evaluate,
    "report": report,
    "export": export,
    "doctor": doctor,
    "check": check,
    "explain": explain,
}


def build_parser() -> Parser:
    parser = Parser(
        prog="upslope",
        description="Train policy-gradient agents, or find out why yours does not learn.",
    )
    parser.add_argument("--version", action="version", version=f"upslope {version('upslope')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="Print one JSON object.")
        subparser.set_defaults(command=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Without `argv`, the process is the command."""
    if argv is None:
        prepare_streams()
        argv = sys.argv[1:] or ["--help"]
    try:
        arguments = _parse(argv)
        outcome = _run(arguments)
        if outcome is None:
            return 0
        with writing_to_stdout():
            _print_result(outcome, arguments.json)
        return outcome.status
    except Error as error:
        say(f"error: {error}")
        return error.status
    except Exception as error:
        if not ran_out_of_memory(error):
            raise
        say(
            f"error: The memory ran out: {describe(error):.300}. Free some, or raise the limit if "
            "`ulimit` has set one."
        )
        return SYSTEM_FAILURE
    except Terminated as stop:
        say("Terminated.")
        return stop.code
    except KeyboardInterrupt:
        say("Interrupted.")
        return 130


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            return build_parser().parse_args(argv)
    except SystemExit:  # After `--help` or `--version`.
        with writing_to_stdout():
            sys.stdout.write(printed.getvalue())
        raise


def _run(arguments: argparse.Namespace) -> Outcome | None:
    # `module:name` should find a module in this folder, as it does under `python -m upslope`.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    # stdout is for the result alone, whatever the env prints.
    with (
        restoring_directory(),
        redirect_stdout(sys.stderr),
        warnings.catch_warnings(),
        printing_the_log(),
    ):
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        try:
            outcome: Outcome | None = arguments.command(arguments)
        except Terminated:
            raise
        except SystemExit as error:
            raise RunError(f"Your code ended the process early: {describe(error)}") from error
    return outcome


def _print_result(outcome: Outcome, as_json: bool) -> None:
    if isinstance(outcome.text, bytes):
        sys.stdout.buffer.write(outcome.text)
    elif as_json:
        print(json.dumps(outcome.result))
    else:
        print(printable(outcome.text))
