"""File handling that survives a crash, an `os.chdir` in the env, and a renamed folder."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from upslope.errors import RunError

_start: ContextVar[Path | None] = ContextVar("start", default=None)


@contextmanager
def restoring_directory() -> Iterator[None]:
    """For a whole command or public function. Within it, `fixed` reads relative paths from the
    working directory that it began in. Afterwards, the process is back there."""
    here = working_directory()
    token = _start.set(_start.get() or here)
    try:
        yield
    finally:
        _start.reset(token)
        if here is not None and working_directory() != here:
            with suppress(OSError):
                os.chdir(here)


def working_directory() -> Path | None:
    """None if it has been deleted, as an env's temporary folder may be."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        return None


def fixed(path: str | PathLike[str]) -> Path:
    """The absolute path that a user's path meant when the command began."""
    return Path(os.path.realpath((_start.get() or Path()) / Path(path).expanduser()))


def shown(path: Path) -> Path:
    """For messages: the inverse of `fixed`, where that is shorter."""
    start = _start.get()
    return path.relative_to(start) if start and path.is_relative_to(start) else path


class FolderGoneError(RunError):
    """It was deleted, or moved to another disk, which is a copy and then a deletion."""


class FollowedFolder:
    """A folder that is found again after it, or one above it, has been renamed.

    Windows cannot open a folder, and does not let one be renamed while a file in it is open.
    """

    def __init__(self, name: Path) -> None:
        self._given = name
        self._path = self._first_path = fixed(name)
        self._descriptor = None if sys.platform == "win32" else os.open(self._path, os.O_RDONLY)

    @property
    def path(self) -> Path:
        """Where it is now."""
        if self._descriptor is not None and not _is_at(self._descriptor, self._path):
            found = _path_of(self._descriptor)
            if found is None or not _is_at(self._descriptor, found):
                raise self.gone()
            self._path = found
        return self._path

    @property
    def name(self) -> Path:
        """For messages and results: as the user gave it, unless it has moved."""
        with suppress(FolderGoneError):
            if self.path == self._first_path:
                return self._given
        return shown(self._path)

    def gone(self) -> FolderGoneError:
        return FolderGoneError(
            f"{shown(self._path)} was deleted, or moved to another disk, while it was in use."
        )

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def _path_of(descriptor: int) -> Path | None:
    with suppress(OSError):
        if sys.platform == "darwin":
            import fcntl

            found = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))
            return Path(os.fsdecode(found.partition(b"\0")[0]))
        return Path(f"/proc/self/fd/{descriptor}").readlink()
    return None


PARTIAL = ".partial"

RELEASE_SECONDS = 30.0
_IN_USE = (5, 32)
"""Windows's codes for a file that is open elsewhere: access denied, and a sharing violation."""


def replace_file(path: Path, content: bytes) -> None:
    """The content reaches the disk before it takes the name, so a power cut cannot empty it."""
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            rename_file(partial, path)
        finally:
            with suppress(OSError):
                partial.unlink()


def rename_file(path: Path, target: Path) -> None:
    """Rename a file, replacing any that has the new name."""
    _once_released(lambda: path.replace(target))


def delete_file(path: Path) -> None:
    """Delete a file, if it exists."""
    _once_released(lambda: path.unlink(missing_ok=True))


def _once_released(change: Callable[[], object]) -> None:
    """Make a change, waiting for any process that has the file open. Windows neither renames nor
    deletes a file that a virus scanner or `upslope eval` is reading."""
    deadline = time.monotonic() + RELEASE_SECONDS
    while True:
        try:
            change()
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE or time.monotonic() > deadline:
                raise
        time.sleep(0.02)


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
        return _is_at(self._file.fileno(), path)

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
