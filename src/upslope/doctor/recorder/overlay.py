"""Models the file system that the script sees: the user's files, with its changes laid on top.

Each path has a *real* file, which is only ever read, and a *shadow* in the scratch folder, which is
made when the script first changes the file. The shadow of the user's folder is the copy that the
script runs in. A removed file is hidden by a mark. All of this state is on disk, so the script's
processes share it.
"""

# Paths are strings here, because pathlib calls the functions that `write_guard` replaces.
# ruff: noqa: PTH109, PTH113, PTH118, PTH120

from __future__ import annotations

import errno
import functools
import hashlib
import os
import shutil
import stat
import threading
from contextlib import suppress
from types import SimpleNamespace
from typing import NamedTuple

REFUSAL = "The doctor leaves your files as they are"
"""Starts the message of every error that the script would not have met without the doctor."""
MAX_COPIED_BYTES = 2 * 2**30
_MAX_LINKS = 40
"""As in Linux, a path that leads through more links is taken for a loop."""
_CHUNK_BYTES = 2**20

native = SimpleNamespace(**vars(os), open_file=open)
"""The functions of `os`, and `open`, as they were before any was replaced."""


class Place(NamedTuple):
    """What a path leads to."""

    path: str
    """The full path, with no links in it."""
    real: str
    shadow: str
    """The same as `real` in the doctor's temporary folders, where the script may write freely."""
    current: str
    """Whichever of the two the script sees."""
    mode: int = stat.S_IFDIR
    """The `st_mode` of `current`, or 0 if there is no such file."""
    has_shadow: bool = True
    is_hidden: bool = False
    """Whether the script has removed the real file, or a folder above it."""
    is_direct: bool = True
    """Whether the path as the script wrote it leads to `current` without help."""

    @property
    def exists(self) -> bool:
        return self.mode != 0

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Overlay:
    """Finds where a path leads for the script, and makes the shadows that its changes need."""

    def __init__(self, folder: str, copy: str, scratch: str, tmp: str) -> None:
        """Take the user's folder, its copy, and the doctor's and the script's temporary folders."""
        self._folder = folder
        self._copy = os.path.normpath(copy)
        self._scratch = scratch
        self._doctors_folders = tmp, os.path.join(scratch, "site"), os.path.join(scratch, "traces")
        self._shadows = os.path.join(scratch, "upslope-shadows")
        self._marks = os.path.join(scratch, "upslope-removed")
        self._list_of_copied = os.path.join(scratch, "upslope-copied")

    def create(self) -> None:
        """Make the overlay's folders, and note what the copy holds before the script starts."""
        native.mkdir(self._shadows)
        native.mkdir(self._marks)
        with native.open_file(self._list_of_copied, "wb") as file:
            for parent, folders, files in os.walk(self._copy):
                for name in folders + files:
                    file.write(os.fsencode(os.path.join(parent, name)) + b"\0")

    @functools.cached_property
    def _copied(self) -> set[str]:
        """The paths that were in the copy before the script started."""
        with native.open_file(self._list_of_copied, "rb") as file:
            return set(os.fsdecode(file.read()).split("\0"))

    def find(self, path: str, follow: bool = True) -> Place | None:
        """Walk a path as the kernel would, and raise its errors.

        Returns None for a device or a file of the kernel's. `follow` says whether to follow a link
        that is the path's last part.
        """
        follow = follow or path.endswith("/")
        if not path.startswith("/"):
            path = os.path.join(os.getcwd(), path)
        waiting = _parts_from_the_end(path)
        # The places from the root to the one reached so far.
        trail = [Place(path="/", real="/", shadow=self._shadows, current="/")]
        is_direct = True
        links_followed = 0
        while waiting:
            name = waiting.pop()
            parent = trail[-1]
            if not stat.S_ISDIR(parent.mode):
                raise error(errno.ENOTDIR if parent.exists else errno.ENOENT)
            if name == "..":
                if len(trail) > 1:
                    trail.pop()
                continue
            place = self._child(parent, name)
            if _is_the_kernels(place.path):
                return None
            is_direct = is_direct and place.current == place.path
            if place.path == self._shadows:
                # The script has got hold of a shadow's own path. The folder of shadows mirrors the
                # root, so the rest of the path is walked from the root.
                trail = trail[:1]
                is_direct = False
            elif stat.S_ISLNK(place.mode) and (waiting or follow):
                links_followed += 1
                if links_followed > _MAX_LINKS:
                    raise error(errno.ELOOP)
                target = native.readlink(place.current)
                waiting += _parts_from_the_end(target)
                if target.startswith("/"):
                    trail = trail[:1]
            else:
                trail.append(place)
        return trail[-1]._replace(is_direct=is_direct)

    def _child(self, parent: Place, name: str) -> Place:
        """Return the place of one name in a folder. A link is not followed."""
        path = _joined(parent.path, name)
        real = _joined(parent.real, name)
        shadow = _joined(parent.shadow, name)
        if path == self._copy or real == self._folder:  # The copy is the shadow of that folder.
            return self._real_or_shadow(path, self._folder, self._copy, is_hidden=False)
        if path == self._scratch:
            # `..` leads here from the copy, so this stands for the folder above the user's.
            return Place(path, real=os.path.dirname(self._folder), shadow=path, current=path)
        if path in self._doctors_folders or real == shadow:
            # In and below those folders, the script writes freely: each file is its own shadow.
            mode = _mode_of(path)
            return Place(
                path, real=path, shadow=path, current=path, mode=mode, has_shadow=bool(mode)
            )
        if parent.has_shadow:
            return self._real_or_shadow(path, real, shadow, parent.is_hidden)
        return Place(path, real, shadow, current=real, mode=_mode_of(real), has_shadow=False)

    def _real_or_shadow(self, path: str, real: str, shadow: str, is_hidden: bool) -> Place:
        """Decide between a real file and its shadow, either of which may be missing."""
        shadow_mode = _mode_of(shadow)
        real_mode = 0 if is_hidden else _mode_of(real)
        if real_mode:
            # Another program, such as `rm`, leaves no mark when it removes a file of the copy.
            # So a file that was copied at the start, and is now missing, also counts as removed.
            left_the_copy = not shadow_mode and shadow in self._copied
            is_hidden = left_the_copy or native.access(self._mark_of(real), os.F_OK)
        has_shadow = bool(shadow_mode)
        # A shadow wins over its real file, except for a folder that is reached by its real path.
        # There the script sees the real folder, which compiled code can read too.
        is_real_folder = path == real and stat.S_ISDIR(real_mode) and stat.S_ISDIR(shadow_mode)
        if real_mode and not is_hidden and (is_real_folder or not has_shadow):
            return Place(path, real, shadow, current=real, mode=real_mode, has_shadow=has_shadow)
        return Place(
            path,
            real,
            shadow,
            current=shadow,
            mode=shadow_mode,
            has_shadow=has_shadow,
            is_hidden=is_hidden,
        )

    def _mark_of(self, real: str) -> str:
        """Return the path of the empty file that, if it exists, hides a real file."""
        return os.path.join(self._marks, hashlib.sha256(os.fsencode(real)).hexdigest())

    def names(self, folder: Place) -> list[str]:
        """List a folder: what the script has put there, and the real files that it has left."""
        if not folder.has_shadow:
            return list(native.listdir(folder.current))
        names: list[str] = native.listdir(folder.shadow)
        if not folder.is_hidden and stat.S_ISDIR(_mode_of(folder.real, follow=True)):
            for name in sorted(set(native.listdir(folder.real)).difference(names)):
                if self._child(folder, name).exists:
                    names.append(name)
        return names

    def writable(self, place: Place, keep_content: bool = True) -> str:
        """Return the path at which the script may change a file, making its shadow if need be."""
        if place.has_shadow:
            return place.shadow
        _make_folders(os.path.dirname(place.shadow))
        if place.is_folder:
            _make_folders(place.shadow)
        elif stat.S_ISLNK(place.mode):
            native.symlink(native.readlink(place.real), place.shadow)
        elif place.exists:
            self._copy_file(place, keep_content and stat.S_ISREG(place.mode))
        return place.shadow

    def has_room_for(self, size: int) -> bool:
        """Tell whether a shadow of this many bytes is allowed, and leaves half the free disk."""
        disk = native.statvfs(self._scratch)
        return bool(size <= min(MAX_COPIED_BYTES, disk.f_bavail * disk.f_frsize // 2))

    def _copy_file(self, place: Place, keep_content: bool) -> None:
        """Give a file its shadow in one step, since another worker may be doing the same."""
        status = native.stat(place.real)
        if keep_content and not self.has_room_for(status.st_size):
            raise PermissionError(f"{REFUSAL}, and {place.real} is too large to copy.")
        name = f".upslope-{os.getpid()}-{threading.get_ident()}"
        draft = os.path.join(os.path.dirname(place.shadow), name)
        with native.open_file(draft, "wb") as target:
            if keep_content:
                with native.open_file(place.real, "rb") as source:
                    shutil.copyfileobj(source, target, _CHUNK_BYTES)
        native.chmod(draft, stat.S_IMODE(status.st_mode))
        native.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
        with suppress(FileExistsError):  # Unlike a rename, a link never replaces another's shadow.
            native.link(draft, place.shadow)
        native.unlink(draft)

    def movable(self, place: Place) -> str:
        """Copy a file, or a folder with all that is in it, to its shadow, and return that path."""
        # The script depends on the doctor's folder and the user's, so none above them may move.
        if self._scratch.startswith(place.real + "/") or self._folder.startswith(place.real + "/"):
            raise PermissionError(f"{REFUSAL}, and cannot pretend to move {place.real}.")
        if place.is_folder and place.real != place.shadow:
            for name in self.names(place):
                self.movable(self._child(place, name))
        return self.writable(place)

    def path_to_remove(self, place: Place) -> str:
        """Return the path of a shadow to remove or replace. Call `hide` once that is done."""
        if place.is_folder and self.names(place):
            raise error(errno.ENOTEMPTY)
        return self.writable(place, keep_content=False)

    def hide(self, place: Place) -> None:
        """Hide the real file from now on, with all that is in it."""
        if place.real != place.shadow and _mode_of(place.real):
            native.open_file(self._mark_of(place.real), "wb").close()

    def has_only_a_shadow(self, path: str) -> bool:
        """Tell whether the script made this file or folder, which only its Python code can see."""
        with suppress(OSError):
            place = self.find(path)
            return place is not None and place.has_shadow and not os.path.lexists(path)
        return False

    def replaced_files(self) -> list[str]:
        """List the real files outside the user's folder that the script has written to."""
        replaced = []
        for parent, _, files in os.walk(self._shadows):
            for name in files:
                real = os.path.join(parent, name)[len(self._shadows) :]
                if os.path.isfile(real):
                    replaced.append(real)
        return sorted(replaced)


def error(number: int) -> OSError:
    """Return the exception that the system would raise for an `errno`."""
    return OSError(number, os.strerror(number))


def _is_the_kernels(path: str) -> bool:
    """Tell whether a path leads to a device or into `/proc` or `/sys`, and so to no stored file."""
    if path.startswith("/dev/"):  # `/dev/shm` is the exception, since it holds ordinary files.
        return not f"{path}/".startswith("/dev/shm/")
    return path in ("/proc", "/sys")


def _parts_from_the_end(path: str) -> list[str]:
    """Split a path into its names, last first, so that `pop` gives the next one to walk."""
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _joined(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def _mode_of(path: str, follow: bool = False) -> int:
    """Return a file's `st_mode`, or 0 if there is no such file."""
    try:
        return int(native.stat(path, follow_symlinks=follow).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _make_folders(path: str) -> None:
    """Make a folder and any missing ones above it. `os.makedirs` would go through the overlay."""
    if not _mode_of(path):
        _make_folders(os.path.dirname(path))
        with suppress(FileExistsError):
            native.mkdir(path)
