"""File handling that survives a crash, an `os.chdir` in the env, and a renamed folder."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from upslope.errors import RunError

PARTIAL = ".partial"
"""Ends the name of a file that is still being written."""

RELEASE_SECONDS = 30.0
"""How long to wait, on Windows, for another process to close a file."""
_RETRY_SECONDS = 0.02
_IN_USE_CODES = (5, 32)
"""Windows's codes for a file that is open elsewhere: access denied, and a sharing violation."""
_MACOS_MAX_PATH_BYTES = 1024

_starting_directory: ContextVar[Path | None] = ContextVar("starting_directory", default=None)
"""The working directory in which the current command or public function began."""


@contextmanager
def restoring_directory() -> Iterator[None]:
    """Shield a whole command or public function from an env that calls `os.chdir`.

    Within the block, `absolute` reads relative paths from the working directory in which the
    outermost such block began. Afterwards, the process is back where this block found it.
    """
    directory = working_directory()
    token = _starting_directory.set(_starting_directory.get() or directory)
    try:
        yield
    finally:
        _starting_directory.reset(token)
        if directory is not None and working_directory() != directory:
            with suppress(OSError):
                os.chdir(directory)


def working_directory() -> Path | None:
    """Return the working directory, or None if it was deleted, as an env's temporary one may be."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        return None


def absolute(path: str | PathLike[str]) -> Path:
    """Return what a user's path meant when the command began, with `~` and links resolved."""
    start = _starting_directory.get() or Path()
    return Path(os.path.realpath(start / Path(path).expanduser()))


def shown(path: Path) -> Path:
    """Shorten a path for a message: make it relative, if it is under where the command began."""
    start = _starting_directory.get()
    if start is not None and path.is_relative_to(start):
        return path.relative_to(start)
    return path


class FolderGoneError(RunError):
    """A folder in use was deleted, or moved to another disk, which copies and then deletes it."""


class FollowedFolder:
    """A folder that is found again after it, or one above it, has been renamed.

    It holds the folder open, and asks the system where the open folder is. Windows cannot open a
    folder, but neither does it let one be renamed while a file in it is open.
    """

    def __init__(self, name: Path) -> None:
        self._given_name = name
        self._first_path = absolute(name)
        self._last_known_path = self._first_path
        self._descriptor: int | None = None
        if sys.platform != "win32":
            self._descriptor = os.open(self._first_path, os.O_RDONLY)

    @property
    def path(self) -> Path:
        """The folder's absolute path at this moment. Raises `FolderGoneError` if it has none."""
        if self._descriptor is None or _is_same_file(self._descriptor, self._last_known_path):
            return self._last_known_path
        new_path = _path_of(self._descriptor)
        if new_path is None or not _is_same_file(self._descriptor, new_path):
            raise self.gone()
        self._last_known_path = new_path
        return new_path

    @property
    def name(self) -> Path:
        """The folder's path for messages and results: as the user gave it, unless it has moved."""
        with suppress(FolderGoneError):
            if self.path == self._first_path:
                return self._given_name
        return shown(self._last_known_path)

    def gone(self) -> FolderGoneError:
        """Return the error that says that the folder has disappeared."""
        return FolderGoneError(
            f"{shown(self._last_known_path)} was deleted, or moved to another disk, while it was "
            "in use."
        )

    def close(self) -> None:
        """Stop following the folder. From then on, `path` is where it was last seen."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _is_same_file(descriptor: int, path: Path) -> bool:
    """Say whether a path leads to the file or folder that the descriptor has open."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def _path_of(descriptor: int) -> Path | None:
    """Ask macOS or Linux for the path of an open file or folder. Returns None if it cannot say."""
    try:
        if sys.platform == "darwin":
            import fcntl

            padded_path = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_MACOS_MAX_PATH_BYTES))
            return Path(os.fsdecode(padded_path.partition(b"\0")[0]))
        return Path(f"/proc/self/fd/{descriptor}").readlink()
    except OSError:
        return None


def replace_file(path: Path, content: bytes) -> None:
    """Write a file atomically: after a crash, it has either its old content or all of the new.

    The content goes into a new file, and reaches the disk before that file takes the name, so even
    a power cut cannot leave it empty. Raises `RunError` if it cannot be saved.
    """
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content)
                _flush_to_disk(file)
            rename_file(partial, path)
        finally:
            with suppress(OSError):
                partial.unlink()


def overwrite_in_place(path: Path, content: bytes) -> None:
    """Change the content of a user's file, which keeps its owner, its mode and its hard links.

    `replace_file` would lose those. In exchange, this is not atomic: after an `OSError` the file
    may hold a mix of both contents, so the caller needs a backup.
    """
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()  # Only afterwards, so that on a full disk the old content keeps its room.
        _flush_to_disk(file)


def write_backup(original: Path, content: bytes) -> Path:
    """Save the content of a user's file beside it, with its permissions, and return the path.

    The backup is `NAME.orig`, or `NAME.orig.1` and so on if that is taken. If it cannot be written
    whole, none of it is left.
    """
    backup = _create_empty_backup(original)
    try:
        overwrite_in_place(backup, content)
        _copy_permissions(original, backup)
    except BaseException:
        delete_file(backup)
        raise
    return backup


def _create_empty_backup(original: Path) -> Path:
    """Make an empty file under the first free name for a backup. Only its owner may read it."""
    backup = original.with_name(f"{original.name}.orig")
    number = 0
    while True:
        with suppress(FileExistsError):
            backup.touch(0o600, exist_ok=False)
            return backup
        number += 1
        backup = original.with_name(f"{original.name}.orig.{number}")


def _copy_permissions(original: Path, backup: Path) -> None:
    """Give the backup the original's owner, group and mode, as far as this user may."""
    status = original.stat()
    unchanged = -1
    with suppress(OSError):  # The group comes first, since only root may change the owner.
        os.chown(backup, unchanged, status.st_gid)
        os.chown(backup, status.st_uid, unchanged)
    # If the group could not be set, the original's mode could let the wrong group read the backup.
    if backup.stat().st_gid == status.st_gid:
        with suppress(OSError):
            shutil.copystat(original, backup)


def _flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def rename_file(path: Path, target: Path) -> None:
    """Rename a file, replacing any that has the new name."""
    _retry_while_in_use(lambda: path.replace(target))


def delete_file(path: Path) -> None:
    """Delete a file, if it exists."""
    _retry_while_in_use(lambda: path.unlink(missing_ok=True))


def _retry_while_in_use(change: Callable[[], object]) -> None:
    """Make a change to a file, waiting for any other process that has it open.

    Windows neither renames nor deletes a file that a virus scanner or `upslope eval` is reading.
    """
    deadline = time.monotonic() + RELEASE_SECONDS
    while True:
        try:
            change()
            return
        except PermissionError as error:
            is_in_use = getattr(error, "winerror", None) in _IN_USE_CODES
            if not is_in_use or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_SECONDS)


def make_parent(path: Path) -> Path:
    """Make the folders above a file that the user has named, and return the file's path.

    Do not use this for a run's own files. If the run's folder is missing, the user may have moved
    it, and it should not be made again in its old place.
    """
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    return path


class Log:
    """An open file that only grows."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file

    def append(self, content: bytes) -> None:
        """Add to the end of the file, where other processes can read it at once."""
        with writing(self._path):
            self._file.write(content)
            self._file.flush()

    def is_at(self, path: Path) -> bool:
        """Say whether the path still leads to this file. An editor or sync tool may replace it."""
        return _is_same_file(self._file.fileno(), path)

    def sync(self) -> None:
        """Wait until all that was appended is on the disk."""
        with writing(self._path):
            os.fsync(self._file.fileno())


@contextmanager
def appending(path: Path) -> Iterator[Log]:
    """Open a file as a `Log`, making it if need be."""
    with writing(path):
        file = path.open("ab")
    try:
        yield Log(path, file)
    finally:
        # Each append flushes. So closing can fail only if an append has already failed and raised.
        with suppress(OSError):
            file.close()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `RunError` that says the path cannot be saved."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"{shown(path)} cannot be saved: {error.strerror}. Check the disk's free space, and "
            "the folder's permissions."
        ) from error
