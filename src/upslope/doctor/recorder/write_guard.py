"""Refuses Python's own writes to the script's real folder.

Compiled libraries and other programs get past this. The supervisor's backup is for those.
"""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from typing import Any

from . import imports
from .recording import SETTINGS

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_PATHS_CHANGED = {
    **dict.fromkeys(["open", "os.mkdir", "os.truncate", "shutil.rmtree", "torch.save"], (0,)),
    **{"os.remove": (0,), "os.rmdir": (0,), "os.rename": (0, 1), "os.symlink": (1,)},
}


def install() -> None:
    sys.addaudithook(_guard_folder)
    imports.after("torch", _audit_saves)


def _guard_folder(event: str, arguments: tuple[Any, ...]) -> None:
    """Relative paths lead into the copy. This is for a path that is spelled out in full."""
    if event not in _PATHS_CHANGED or (event == "open" and not arguments[2] & _WRITING):
        return
    for position in _PATHS_CHANGED[event]:
        if not isinstance(arguments[position], (str, bytes, os.PathLike)):
            continue
        path = Path(os.fsdecode(arguments[position])).resolve()
        if _is_protected(path) and not (event == "os.mkdir" and path.is_dir()):
            raise PermissionError(
                f"The doctor leaves your folder as it is, so the script may not change {path}. "
                "Use a relative path: it leads into the copy that the script runs in."
            )


def _is_protected(path: Path) -> bool:
    """The folder, what is in it, and what it is in. Libraries may keep their caches, though: in the
    Python environment, and in the home folder's hidden ones."""
    folder, home, around = Path(SETTINGS["folder"]), Path.home().resolve(), (path, *path.parents)
    if path == folder or path in folder.parents:
        return True
    free = [Path(each).resolve() for each in (SETTINGS["scratch"], SETTINGS["tmp"], sys.prefix)]
    free += [each for each in path.parents if each.parent == home and each.name[:1] == "."]
    return folder in around and not any(each in around and folder in each.parents for each in free)


def _audit_saves(torch: Any) -> None:
    save = torch.save

    @functools.wraps(save)
    def audited(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        sys.audit("torch.save", f)  # Torch opens the file in C++, unseen by Python.
        return save(obj, f, *args, **kwargs)

    torch.save = audited
