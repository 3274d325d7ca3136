"""Has Linux refuse a process's writes outside a few folders, whatever code makes them.

This uses Landlock, the kernel's sandbox for files. It needs no privileges, and binds every
descendant of the process for good. A ruleset names the rights that are withheld, such as the right
to write to a file, and each of its rules gives some of them back under one folder.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

_Started = TypeVar("_Started")

# The numbers of <linux/landlock.h> and <linux/prctl.h>.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_VERSION = 1
_PATH_BENEATH = 1
_SET_NO_NEW_PRIVILEGES = 38

# The rights to change files, as bits.
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = 0b1_1111_1111 << 4
"""Two rights to remove a folder or a file, and seven to make one of each kind."""
_MOVE = 1 << 13
_TRUNCATE = 1 << 14

_SHARED_MEMORY = Path("/dev/shm")
"""Holds the semaphores and the shared tensors of `multiprocessing`."""
_DEVICES = Path("/dev"), Path("/proc")
"""A GPU's driver writes to its device, and names its threads through /proc."""


def version() -> int:
    """Return the version of the kernel's Landlock, or 0 if it has none or has it switched off."""
    if sys.platform != "linux":
        return 0
    try:
        return _call_libc("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError:
        return 0


def unprotected(folder: Path) -> str | None:
    """Return a warning if Landlock cannot fully protect the files in a folder, or else None."""
    if version() == 0:
        return (
            "This system has no Landlock, so compiled libraries and other programs that the script "
            "starts could change or delete any of your files."
        )
    if folder.is_relative_to(_SHARED_MEMORY):
        return (
            f"Your folder is in {_SHARED_MEMORY}, where compiled libraries and other programs that "
            "the script starts could change or delete files."
        )
    if not _write_rights() & _TRUNCATE:
        return (
            "Before Linux 6.2, Landlock does not stop compiled libraries and other programs that "
            "the script starts from cutting a file short with `truncate`."
        )
    return None


def confined(start: Callable[[], _Started], folders: Sequence[Path]) -> _Started:
    """Call `start` so that the processes which it starts can write only in these folders.

    Landlock restricts the thread that asks for it, and the restriction can never be lifted. So
    `start` is called in a thread of its own, and the doctor's other threads stay free to write.
    Without Landlock, nothing is confined. Returns the result of `start`.
    """
    if version() == 0:
        return start()

    def restrict_and_start() -> _Started:
        _restrict_this_thread(folders)
        return start()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(restrict_and_start).result()


def _write_rights() -> int:
    """Return the rights to change files that this version of Landlock can withhold."""
    rights = _WRITE_FILE | _REMOVE_AND_MAKE
    if version() >= 2:
        rights |= _MOVE
    if version() >= 3:
        rights |= _TRUNCATE
    return rights


def _restrict_this_thread(folders: Sequence[Path]) -> None:
    """Forbid this thread, and what it starts, to write outside these folders and the devices."""
    rights = _write_rights()
    attributes = struct.pack("=Q", rights)  # A `struct landlock_ruleset_attr`.
    ruleset = _call_libc("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for folder in *folders, _SHARED_MEMORY:
            _allow(ruleset, folder, rights)
        for folder in _DEVICES:
            _allow(ruleset, folder, rights & (_WRITE_FILE | _TRUNCATE))
        # Without this, only a privileged process may restrict itself.
        _call_libc("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        _call_libc("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, folder: Path, rights: int) -> None:
    """Add a rule that gives these rights under a folder, if there is such a folder."""
    if not folder.is_dir():
        return
    descriptor = os.open(folder, os.O_PATH)
    try:
        rule = struct.pack("=Qi", rights, descriptor)  # A `struct landlock_path_beneath_attr`.
        _call_libc("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    finally:
        os.close(descriptor)


def _call_libc(name: str, *arguments: int | bytes) -> int:
    """Call a function of the C library, and return its result. Raises `OSError` if it fails."""
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    c_arguments: list[ctypes.c_long | bytes] = []
    for argument in arguments:
        if isinstance(argument, int):
            c_arguments.append(ctypes.c_long(argument))  # By default it would be a 32-bit int.
        else:
            c_arguments.append(argument)
    result: int = function(*c_arguments)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"Landlock: {os.strerror(number)}")
    return result
