"""Keeps what the user's folder held, on a system whose kernel cannot protect it.

Comparing the folder before and after sees every writer: compiled libraries and other programs too.
A changed file is not put back, since the user may have been the one who changed it.
"""

import filecmp
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from upslope.doctor.supervisor.scratch import is_tooling, walk

MAX_FILES = 20_000
MAX_BYTES = 2 * 2**30
_Signature = tuple[int, int, int]


@dataclass(frozen=True)
class ChangedFile:
    file: str
    change: str
    """One of `changed`, `deleted` and `created`."""
    backup: str | None
    """A file with its old content."""

    def __str__(self) -> str:
        if self.change == "created":
            return f"{self.file} was created."
        kept = f"is in {self.backup}" if self.backup else "did not fit in the backup"
        return f"{self.file} was {self.change}. Its old content {kept}"


@contextmanager
def backed_up(folder: Path, avoid: list[Path]) -> Iterator[list[ChangedFile]]:
    """The list is filled on the way out, and only the backups of its files are kept."""
    backup = Path(tempfile.mkdtemp(prefix="upslope-backup-")).resolve()
    avoid, changes = [*avoid, backup], list[ChangedFile]()
    before = _signatures(folder, avoid)
    saved = set[Path]()
    try:
        room = min(MAX_BYTES, shutil.disk_usage(backup).free // 2)
        for name in sorted(before, key=before.__getitem__):
            room -= before[name][0]
            if room >= 0:
                with suppress(OSError):
                    (backup / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(folder / name, backup / name)
                    saved.add(name)
        yield changes
    except BaseException:  # There will be no report.
        for change in _compare(folder, backup, before, saved, avoid):
            logging.getLogger("upslope").warning("%s", change)
        raise
    changes += _compare(folder, backup, before, saved, avoid)


def _compare(
    folder: Path, backup: Path, before: dict[Path, _Signature], saved: set[Path], avoid: list[Path]
) -> list[ChangedFile]:
    changes, kept = [], set[Path]()
    for name, signature in sorted(before.items()):
        now = _signature(folder / name)
        if now == signature or (now and name in saved and _same(folder / name, backup / name)):
            continue
        old = str(backup / name) if name in saved else None
        changes.append(ChangedFile(str(folder / name), "changed" if now else "deleted", old))
        kept |= {name} & saved
    if len(before) < MAX_FILES:
        created = sorted(_signatures(folder, avoid).keys() - before.keys())
        changes += [ChangedFile(str(folder / name), "created", None) for name in created]
    for name in saved - kept:
        (backup / name).unlink(missing_ok=True)
    for parent, _, _ in os.walk(backup, topdown=False):
        with suppress(OSError):
            Path(parent).rmdir()
    return changes


def _same(file: Path, other: Path) -> bool:
    with suppress(OSError):
        return filecmp.cmp(file, other, shallow=False)
    return False


def _signatures(folder: Path, avoid: list[Path]) -> dict[Path, _Signature]:
    home = Path.home().resolve()

    def skips(each: Path) -> bool:
        cache = each.name.startswith(".") and each.parent == home
        return cache or is_tooling(each)

    found = {
        path: _signature(path) for path, _ in islice(walk([folder], avoid, skips), 2 * MAX_FILES)
    }
    files = ((path.relative_to(folder), each) for path, each in found.items() if each)
    return dict(islice(files, MAX_FILES))


def _signature(file: Path) -> _Signature | None:
    with suppress(OSError):
        status = file.stat()
        if file.is_file():
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
