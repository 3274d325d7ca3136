"""A stderr that never fails. A log on a full disk, or a closed pipe, is no reason to stop a run,
even if it is the env that prints."""

import io
import sys
from contextlib import suppress
from typing import Any, TextIO


def make_stderr_lossy() -> None:
    """Replace `sys.stderr` with a stream that drops whatever the real one cannot take."""
    sys.stderr = io.TextIOWrapper(
        _LossyBuffer(sys.stderr),
        encoding=sys.stderr.encoding,
        errors="backslashreplace",
        line_buffering=True,
    )


def print_only_to_stderr() -> None:
    """Send whatever this process prints to a lossy stderr. A command's stdout is for its result."""
    make_stderr_lossy()
    sys.stdout = sys.stderr


class _LossyBuffer(io.BufferedIOBase):
    """Passes bytes on to a stream, and claims success even if the stream fails."""

    name = "<stderr>"

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, content: Any) -> int:
        with suppress(OSError):
            self._stream.buffer.write(content)
            self._stream.buffer.flush()
        return len(content)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._stream.fileno()

    def isatty(self) -> bool:
        return self._stream.isatty()
