"""Writes a patch into the user's files, so that they stay the same files and no text is lost."""

import os
import stat
from pathlib import Path

from upslope.doctor.patch import FileChange, Patch
from upslope.errors import InputError, RunError
from upslope.files import delete_file, overwrite_in_place, write_backup


def write_patch(patch: Patch) -> list[Path]:
    """Patch every file or none, and return the paths of the originals' backups.

    A file is written in place, which keeps its links, its owner and its permissions, but is not
    atomic. So all the backups are on the disk first, and one stays if its file cannot be put back.
    Raises `InputError` if a file has changed or is read-only, and `RunError` if a write fails.
    """
    for path, version in patch.files.items():
        _require_unchanged_and_writable(path, version)

    backups: dict[Path, Path] = {}
    touched_paths: list[Path] = []
    try:
        for path, version in patch.files.items():
            backups[path] = write_backup(path, version.before)
        for path, version in patch.files.items():
            # The path may be a link to a file that this loop has just written.
            _require_unchanged_and_writable(path, version)
            touched_paths.append(path)
            overwrite_in_place(path, version.after)
    except BaseException as error:
        damage = _roll_back(patch, touched_paths, backups)
        if not damage and not isinstance(error, OSError):
            raise
        outcome = damage or "Nothing was changed."
        raise RunError(
            f"The patch cannot be written: {error}. {outcome} To only print it, use --diff."
        ) from error
    return list(backups.values())


def _require_unchanged_and_writable(path: Path, version: FileChange) -> None:
    """Raise `InputError` unless the file is as the doctor read it, and may be written."""
    if not path.exists() or path.read_bytes() != version.before:
        raise InputError(
            f"{version.name} has changed since the doctor read it, so nothing was written. "
            "Run the command again."
        )
    # The mode is checked too, since `os.access` lets root write to any file.
    is_marked_writable = path.stat().st_mode & stat.S_IWUSR
    if not is_marked_writable or not os.access(path, os.W_OK):
        raise InputError(f"{version.name} is read-only. Make it writable, or use --diff.")


def _roll_back(patch: Patch, touched_paths: list[Path], backups: dict[Path, Path]) -> str:
    """Put the touched files back as they were, and delete the backups that are then not needed.

    Returns a sentence about each file that could not be put back, or "" if all could.
    """
    sentences = []
    for path, backup in backups.items():
        version = patch.files[path]
        try:
            if path in touched_paths:
                overwrite_in_place(path, version.before)
        except OSError:
            sentences.append(f"{version.name} may be damaged, and its original is {backup}.")
        else:
            delete_file(backup)
    return " ".join(sentences)
