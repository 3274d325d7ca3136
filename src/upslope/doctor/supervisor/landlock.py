"""Has Linux refuse a process's writes outside a few folders, whatever code makes them.

Landlock needs no privileges, and binds every descendant of the process for good.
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
        return _call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError:
        return 0


def unprotected(folder: Path) -> str | None:
    """Say what compiled code and other programs can do to the user's files, if they can."""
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
    if not _rights() & _TRUNCATE:
        return (
            "Before Linux 6.2, Landlock does not stop compiled libraries and other programs that "
            "the script starts from cutting a file short with `truncate`."
        )
    return None


def confined(start: Callable[[], _Started], folders: Sequence[Path]) -> _Started:
    """Call `start` so that the processes which it starts can write only in these folders.

    Landlock binds the thread that asks for it, so a thread is spent on the call.
    """
    if version() == 0:
        return start()

    def restrict_and_start() -> _Started:
        _restrict_this_thread(folders)
        return start()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(restrict_and_start).result()


def _rights() -> int:
    """Return the rights to change files that this version of Landlock can withhold."""
    rights = _WRITE_FILE | _REMOVE_AND_MAKE
    if version() >= 2:
        rights |= _MOVE
    if version() >= 3:
        rights |= _TRUNCATE
    return rights


def _restrict_this_thread(folders: Sequence[Path]) -> None:
    rights = _rights()
    attributes = struct.pack("=Q", rights)
    ruleset = _call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for folder in *folders, _SHARED_MEMORY:
            _allow(ruleset, folder, rights)
        for folder in _DEVICES:
            _allow(ruleset, folder, rights & (_WRITE_FILE | _TRUNCATE))
        _call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        _call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, folder: Path, rights: int) -> None:
    if not folder.is_dir():
        return
    descriptor = os.open(folder, os.O_PATH)
    try:
        rule = struct.pack("=Qi", rights, descriptor)
        _call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    finally:
        os.close(descriptor)


def _call(name: str, *arguments: int | bytes) -> int:
    """Call a function of the C library, and raise its error."""
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    words = [ctypes.c_long(word) if isinstance(word, int) else word for word in arguments]
    result: int = function(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"Landlock: {os.strerror(number)}")
    return result
