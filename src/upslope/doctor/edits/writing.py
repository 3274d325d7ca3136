"""Writes a patch into the user's files, so that they stay the same files and no text is lost."""

import itertools
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from upslope.doctor.patch import Patch, Version
from upslope.errors import InputError, RunError


def write_patch(patch: Patch) -> list[Path]:
    """Patch every file or none, and return where the originals are kept.

    A file is written in place, which keeps its links, its owner and its permissions. So all the
    backups are on the disk first, and stay there if a file cannot be put back.
    """
    for path, version in patch.files.items():
        _require_writable(path, version)
    backups: dict[Path, Path] = {}
    opened: list[Path] = []
    try:
        for path, version in patch.files.items():
            backups[path] = _new_backup(path)
            _overwrite(backups[path], version.before)
            _copy_permissions(path, backups[path])
        for path, version in patch.files.items():
            _require_writable(path, version)  # It may be another name of a file before it.
            opened.append(path)
            _overwrite(path, version.after)
    except BaseException as error:
        damage = _undo(patch, opened, backups)
        if not (damage or isinstance(error, OSError)):
            raise
        outcome = damage or "Nothing was changed."
        raise RunError(
            f"The patch cannot be written: {error}. {outcome} To only print it, use --diff."
        ) from error
    return list(backups.values())


def _require_writable(path: Path, version: Version) -> None:
    if not path.exists() or path.read_bytes() != version.before:
        raise InputError(
            f"{version.name} has changed since the doctor read it, so nothing was written. "
            "Run the command again."
        )
    if not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise InputError(f"{version.name} is read-only. Make it writable, or use --diff.")


def _new_backup(path: Path) -> Path:
    """Make an empty, private file under the first free name."""
    backup = path.with_name(f"{path.name}.orig")
    for number in itertools.count(1):
        with suppress(FileExistsError):
            backup.touch(0o600, exist_ok=False)
            break
        backup = path.with_name(f"{path.name}.orig.{number}")
    return backup


def _overwrite(path: Path, content: bytes) -> None:
    """Truncate only afterwards, so that on a full disk the old text still has its room."""
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()
        file.flush()
        os.fsync(file.fileno())


def _copy_permissions(original: Path, backup: Path) -> None:
    """Give the backup the original's owner, group and mode, as far as this user may."""
    status = original.stat()
    with suppress(OSError):
        os.chown(backup, -1, status.st_gid)
        os.chown(backup, status.st_uid, -1)
    if backup.stat().st_gid == status.st_gid:  # Otherwise the mode would let another group read it.
        with suppress(OSError):
            shutil.copystat(original, backup)


def _undo(patch: Patch, opened: list[Path], backups: dict[Path, Path]) -> str:
    """Put the files back and remove their backups. Returns a sentence on each that is damaged."""
    damage = []
    for path, backup in backups.items():
        version = patch.files[path]
        try:
            if path in opened:
                _overwrite(path, version.before)
        except OSError:
            damage.append(f"{version.name} may be damaged, and its original is {backup}.")
        else:
            backup.unlink(missing_ok=True)
    return " ".join(damage)
