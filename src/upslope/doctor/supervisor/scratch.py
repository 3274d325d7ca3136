"""A bounded copy of the user's folder, for the script to run in."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

MAX_FILES = 5000
_NEVER = {".git", "__pycache__", "node_modules", "site-packages"}


def copy_folder(
    folder: Path, script: Path | None, copy: Path, megabytes: float, needs: Sequence[Path] = ()
) -> list[Path]:
    """Copy code first, then the smallest files. Returns those left out, relative to `folder`."""
    first = [*filter(None, [script]), *needs]
    starts = [*(each if each.is_dir() else each.parent for each in first), folder]
    files = walk(starts, [copy.parent], lambda each: each.name[0] == "." or is_tooling(each))
    found = dict(islice(files, 4 * MAX_FILES)) | dict.fromkeys(first, 0)
    copy.mkdir(parents=True, exist_ok=True)
    room, left_out = megabytes * 2**20, []
    order = sorted(found, key=lambda file: (0, 0) if file.suffix == ".py" else (1, found[file]))
    for count, file in enumerate(dict.fromkeys([*first, *order])):
        target = copy / file.relative_to(folder)
        try:
            if count >= MAX_FILES or found[file] > room:
                raise OSError("no room")
            target.parent.mkdir(parents=True, exist_ok=True)
            if file.is_dir():
                target.mkdir(exist_ok=True)
            else:
                _copy_file(file, target)
            room -= found[file]
        except OSError:
            left_out.append(file.relative_to(folder))
    for file in found:
        if file not in first and file.is_symlink() and file.parent == file.parent.resolve():
            _link_again(file, folder, copy)
    return left_out


def _link_again(link: Path, folder: Path, copy: Path) -> None:
    """Make the copy of a link within the folder a link too, since a script may move `latest`."""
    if not link.resolve().is_relative_to(folder):
        return
    target = copy / link.resolve().relative_to(folder)
    copied = copy / link.relative_to(folder)
    if not (target.exists() and copied.exists()):
        return
    if copied.is_dir():
        shutil.rmtree(copied)
    else:
        copied.unlink()
    copied.symlink_to(os.path.relpath(target, copied.parent), target.is_dir())


def _copy_file(file: Path, target: Path) -> None:
    """Keep the time, by which a script may find its newest checkpoint, and the right to run."""
    shutil.copyfile(file, target)
    status = file.stat()
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    target.chmod(0o600 | status.st_mode & 0o777)


def walk(
    folders: list[Path], avoid: list[Path], skips: Callable[[Path], bool]
) -> Iterator[tuple[Path, int]]:
    """Files and folders with their sizes, nearest first. Links are followed, unless in a circle."""
    waiting, seen = deque(folders), set[Path]()
    while waiting:
        folder = waiting.popleft()
        with suppress(OSError):
            if folder in seen or folder.resolve() in (*avoid, *map(Path.resolve, folder.parents)):
                continue
            seen.add(folder)
            with os.scandir(folder) as entries:
                for entry in entries:
                    path = Path(entry.path)
                    with suppress(OSError):
                        if entry.is_file():
                            yield path, entry.stat().st_size
                        elif entry.is_dir() and not skips(path):
                            waiting.append(path)
                            yield path, 0


def is_tooling(folder: Path) -> bool:
    environment = any(os.path.lexists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return environment or folder.name in _NEVER
