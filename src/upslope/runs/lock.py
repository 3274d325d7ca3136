"""One process at a time may use a run folder."""

import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from upslope.errors import InputError
from upslope.paths import FolderGoneError, FollowedFolder

LOCK = ".lock"
HOLDER = ".holder"
"""Names the process that has the lock. On Windows, nobody else could read that from `LOCK`."""


@contextmanager
def locked(name: Path, patience: float = 0) -> Iterator[FollowedFolder]:
    """Waits for `patience` seconds. The system drops a lock however its process ends."""
    from filelock import FileLock, Timeout  # Too slow an import for `--help`.

    with closing(FollowedFolder(name)) as folder:
        lock = FileLock(folder.path / LOCK, timeout=patience)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"{name} is in use by another process{_holder(folder.path)}. Stop that one, or "
                "let it finish."
            ) from None
        try:
            with suppress(OSError):
                (folder.path / HOLDER).write_text(f"pid {os.getpid()} on {socket.gethostname()}")
            yield folder
        finally:
            with suppress(OSError, FolderGoneError):
                (folder.path / HOLDER).unlink()
            lock.release()


def _holder(folder: Path) -> str:
    with suppress(OSError, ValueError):
        if text := (folder / HOLDER).read_text():
            return f" ({text:.300})"
    return ""
