"""Writing files so that, whatever happens meanwhile, what was there before is not harmed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from upslope.errors import RunError
from upslope.paths import shown

PARTIAL = ".partial"


def replace_file(path: Path, content: bytes) -> None:
    """The content reaches the disk before it takes the name, so a power cut cannot empty it."""
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()


def make_parent(path: Path) -> Path:
    """For a file that a user names. A run's files never make their folder: it may have moved."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    return path


class Log:
    """A file that only grows."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file

    def append(self, content: bytes) -> None:
        with writing(self._path):
            self._file.write(content)
            self._file.flush()

    def is_at(self, path: Path) -> bool:
        """Not once it has been deleted, or replaced, as an editor or a sync tool does it."""
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._file.fileno()), path.stat())
        return False

    def sync(self) -> None:
        with writing(self._path):
            os.fsync(self._file.fileno())


@contextmanager
def appending(path: Path) -> Iterator[Log]:
    with writing(path):
        file = path.open("ab")
    try:
        yield Log(path, file)
    finally:
        with suppress(OSError):  # All that is left to flush is content whose failure is known.
            file.close()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"{shown(path)} cannot be saved: {error.strerror}. Check the disk's free space, and "
            "the folder's permissions."
        ) from error
