"""What surrounds the work of every command, and of each run that `--seeds` trains."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from upslope.cli.terminal import printing_the_log, say
from upslope.errors import Error, RunError, describe
from upslope.files import restoring_directory
from upslope.parallel.processes import ran_out_of_memory
from upslope.signals import Terminated


class MachineError(Error):
    """Neither the input nor the work is at fault: the memory ran out, or stdout is full."""

    status = 4  # 1 and 3 are verdicts, and 2 is a refusal.


@contextmanager
def hosting_user_code() -> Iterator[None]:
    """Let the block run the user's code, which may print, warn, change folder or call `sys.exit`.

    All printing goes to stderr, since stdout is for the command's result. Warnings and the log
    appear there as plain lines. An exit becomes a `RunError`.
    """
    # `module:name` should find a module in this folder, as it does under `python -m upslope`.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    with (
        restoring_directory(),
        redirect_stdout(sys.stderr),
        warnings.catch_warnings(),
        printing_the_log(),
    ):
        warnings.showwarning = _say_warning
        try:
            yield
        # `Terminated` is the `SystemExit` that a signal causes, so the user's code is not at fault.
        except Terminated:
            raise
        except SystemExit as error:
            raise RunError(f"Your code ended the process early: {describe(error)}") from error


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    """Turn any library's exception for a lack of memory into a `MachineError`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) or not ran_out_of_memory(error):
            raise
        raise MachineError(
            f"The memory ran out: {describe(error):.300}. Free some, or raise the limit if "
            "`ulimit` has set one."
        ) from error


def _say_warning(message: Warning | str, *_location: object, **_options: object) -> None:
    say(f"warning: {message}")
