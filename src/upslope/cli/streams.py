"""Keeps a command working when its stdout or its stderr is closed, full or not UTF-8."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from upslope.cli.guards import MachineError
from upslope.parallel.lossy_stderr import make_stderr_lossy


def prepare_streams() -> None:
    """Set up this process's standard streams, for the rest of its life."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            # The shell closed it. The next file to be opened would take its descriptor, and get
            # whatever a native library prints. So the null device takes it first.
            null_device = Path(os.devnull).open(mode)  # noqa: SIM115
            os.set_inheritable(null_device.fileno(), True)
            setattr(sys, name, null_device)
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    make_stderr_lossy()


@contextmanager
def writing_to_stdout() -> Iterator[None]:
    """Flush what the block prints. Raises `MachineError` if it cannot be written, unless the reader
    has left, as `head` does once it has enough."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        with suppress(OSError):  # Otherwise Python would flush it again as it exits, and complain.
            sys.stdout.close()
        if not isinstance(error, BrokenPipeError):
            raise MachineError(
                f"The command has finished, but stdout cannot take its result: {error.strerror}."
            ) from error
