"""Keeps a command working when its stdout or its stderr is closed, full or not UTF-8."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from upslope.errors import Error
from upslope.parallel.processes import make_stderr_lossy

SYSTEM_FAILURE = 4
"""The exit status when neither the input nor the work is at fault. 1 and 3 are verdicts."""


class OutputError(Error):
    """The work is done, but stdout could not take its result."""

    status = SYSTEM_FAILURE


def prepare_streams() -> None:
    """Set up this process's standard streams, for the rest of its life."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            # The shell closed it. The next file to be opened would take its descriptor, and get
            # whatever a native library prints.
            nothing = Path(os.devnull).open(mode)  # noqa: SIM115
            os.set_inheritable(nothing.fileno(), True)
            setattr(sys, name, nothing)
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    make_stderr_lossy()


@contextmanager
def writing_to_stdout() -> Iterator[None]:
    """Flush what the block prints. Raises `OutputError` if it cannot be written, unless the reader
    has left, as `head` does once it has enough."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        with suppress(OSError):  # Python would flush it again as it exits, and complain.
            sys.stdout.close()
        if not isinstance(error, BrokenPipeError):
            raise OutputError(
                f"The command has finished, but stdout cannot take its result: {error.strerror}."
            ) from error
