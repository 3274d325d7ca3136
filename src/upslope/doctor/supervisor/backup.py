"""Keeps what the user's folder held, on a system whose kernel cannot protect it.

Comparing the folder before and after sees every writer: compiled libraries and other programs too.
A changed file is not put back, since the user may have been the one who changed it.
"""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from upslope.doctor.supervisor.scratch import is_tooling, walk
from upslope.errors import log

_MAX_FILES = 20_000
"""The most files that are watched for changes."""
_MAX_WALKED = 2 * _MAX_FILES
"""The most paths that are looked at to find them, since folders are among those."""
_MAX_BYTES = 2 * 2**30
"""The most content that is backed up."""


@dataclass(frozen=True)
class ChangedFile:
    """A file of the user's that changed while the script ran."""

    file: str
    change: Literal["changed", "deleted", "created"]
    backup: str | None
    """A file with its old content."""

    def __str__(self) -> str:
        if self.change == "created":
            return f"{self.file} was created."
        if self.backup:
            return f"{self.file} was {self.change}. Its old content is in {self.backup}"
        return f"{self.file} was {self.change}. Its old content did not fit in the backup"


class _Stamp(NamedTuple):
    """A file's size and times, of which any write changes at least one."""

    size: int
    modified_ns: int
    status_changed_ns: int


@contextmanager
def backed_up(folder: Path, avoid: list[Path]) -> Iterator[list[ChangedFile]]:
    """Back up a folder for the length of a `with` block, apart from the subfolders to `avoid`.

    The list that this yields is filled with the changed files when the block ends. Only their
    backups are kept.
    """
    backup = _Backup(folder, avoid)
    changes: list[ChangedFile] = []
    try:
        backup.save_files()
        yield changes
    except BaseException:
        for change in backup.finish():  # There will be no report to list them.
            log.warning("%s", change)
        raise
    changes += backup.finish()


class _Backup:
    """The state of a folder's files at one moment. Each is named by its path in the folder."""

    def __init__(self, folder: Path, avoid: list[Path]) -> None:
        self._folder = folder
        self._store = Path(tempfile.mkdtemp(prefix="upslope-backup-")).resolve()
        self._avoid = [*avoid, self._store]
        self._stamps = _stamp_folder(folder, self._avoid)
        self._saved: set[Path] = set()

    def save_files(self) -> None:
        """Copy the files, the smallest first, into at most half of the disk's free space."""
        room = min(_MAX_BYTES, shutil.disk_usage(self._store).free // 2)
        # Stamps sort by their first field, which is the size.
        for name in sorted(self._stamps, key=lambda name: self._stamps[name]):
            room -= self._stamps[name].size
            if room < 0:
                return
            with suppress(OSError):
                (self._store / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._folder / name, self._store / name)
                self._saved.add(name)

    def finish(self) -> list[ChangedFile]:
        """List the files that were changed, deleted or created, and delete the unneeded backups."""
        changes = []
        unneeded = set(self._saved)
        for name in sorted(self._stamps):
            if change := self._find_change(name):
                changes.append(change)
                unneeded.discard(name)
        # If the limit was reached, some old files have no stamp, and would be taken for new ones.
        if len(self._stamps) < _MAX_FILES:
            created = _stamp_folder(self._folder, self._avoid).keys() - self._stamps.keys()
            for name in sorted(created):
                changes.append(ChangedFile(str(self._folder / name), "created", None))

        for name in unneeded:
            (self._store / name).unlink(missing_ok=True)
        _remove_empty_folders(self._store)
        return changes

    def _find_change(self, name: Path) -> ChangedFile | None:
        """Say how a file has changed. One that was written with its old content has not."""
        file = self._folder / name
        stamp = _stamp_file(file)
        if stamp == self._stamps[name]:
            return None
        backup = None
        if name in self._saved:
            backup = str(self._store / name)
        if stamp is None:
            return ChangedFile(str(file), "deleted", backup)
        if backup and _have_same_content(file, Path(backup)):
            return None
        return ChangedFile(str(file), "changed", backup)


def _stamp_folder(folder: Path, avoid: list[Path]) -> dict[Path, _Stamp]:
    """Return the size and the times of each file under a folder, by its path within the folder.

    It takes at most `_MAX_FILES` files, the least deeply nested first.
    """
    home = Path.home().resolve()

    def is_cache_or_tooling(subfolder: Path) -> bool:
        is_cache = subfolder.name.startswith(".") and subfolder.parent == home
        return is_cache or is_tooling(subfolder)

    stamps = {}
    for path, _ in islice(walk([folder], avoid, is_cache_or_tooling), _MAX_WALKED):
        if stamp := _stamp_file(path):
            stamps[path.relative_to(folder)] = stamp
        if len(stamps) == _MAX_FILES:
            break
    return stamps


def _stamp_file(file: Path) -> _Stamp | None:
    """Return a file's size and times, or None if it is gone or is not a regular file."""
    with suppress(OSError):
        status = file.stat()
        if file.is_file():
            return _Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return None


def _have_same_content(file: Path, backup: Path) -> bool:
    """Compare two files byte by byte. One that cannot be read counts as different."""
    try:
        return filecmp.cmp(file, backup, shallow=False)
    except OSError:
        return False


def _remove_empty_folders(root: Path) -> None:
    """Remove every folder under `root` that holds no file, and `root` too if it holds none."""
    for folder, _, _ in os.walk(root, topdown=False):
        with suppress(OSError):
            Path(folder).rmdir()
