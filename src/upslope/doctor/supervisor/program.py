"""Works out what to run: which script or module, from where, and in a copy of which folder."""

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from upslope.doctor.syntax import import_depth
from upslope.errors import InputError

_MAX_LEVELS_UP = 2
"""How far above the copied folder another folder may be, and still count as the same project."""


@dataclass(frozen=True)
class UserProgram:
    """The user's script, notebook or module, and how to start it. No path here is in the copy."""

    folder: Path
    """The folder that is copied."""
    cwd: Path
    """The working directory to start in."""
    script: Path | None
    """The file that runs. It is None for a module that is not in the folder."""
    module: str | None = None
    """The name to give to `python -m`, if it runs as a module."""
    import_root: Path | None = None
    """Where to look for the module."""
    needs: tuple[Path, ...] = ()
    """Files outside its own folder that the script was found to need."""

    @property
    def is_notebook(self) -> bool:
        return self.script is not None and _is_notebook(self.script)

    def widened_to(self, file: Path) -> "UserProgram | None":
        """Return this program with a folder that also holds `file`, which is outside its own.

        Returns None if that folder cannot be the user's project, because it is too far up, or
        because it holds the home folder or the temporary one.
        """
        wider = Path(os.path.commonpath([self.folder, file]))
        if wider not in self.folder.parents[:_MAX_LEVELS_UP]:
            return None
        for shared_folder in Path.home(), Path(tempfile.gettempdir()):
            if shared_folder.resolve().is_relative_to(wider):
                return None
        return replace(self, folder=wider, needs=(*self.needs, file))


def find_program(target: Path | str) -> UserProgram:
    """Work out how to run a target: the path of a script or a notebook, or a module's name."""
    here = Path.cwd().resolve()
    if isinstance(target, str):  # A module's name is a `str`, while a file is a `Path`.
        return _find_module(target, here)

    # Unlike the methods of `Path`, these never raise.
    if not os.path.isfile(target):  # noqa: PTH113
        what = "is a folder" if os.path.isdir(target) else "does not exist"  # noqa: PTH112
        raise InputError(f"{target} {what}. Name the script or notebook that starts your training.")
    script = target.absolute().parent.resolve() / target.name  # The script may itself be a link.
    folder = here if here in script.parents else script.parent
    if _is_notebook(script):  # Jupyter runs a notebook in its own folder.
        return UserProgram(folder, cwd=script.parent, script=script)
    # The most dots in any relative import: 2 for `from ..envs import Maze`, and 0 if there is none.
    depth = import_depth(script)
    if 0 < depth < len(script.parents):
        return _as_module_of_package(script, script.parents[depth], cwd=folder)
    return UserProgram(folder, cwd=folder, script=script)


def _find_module(name: str, here: Path) -> UserProgram:
    """Plan to run a module as `python -m` would from `here`, and find its file if that is there."""
    is_dotted_name = all(part.isidentifier() for part in name.replace("-", "_").split("."))
    if not is_dotted_name or name.endswith(".py"):
        raise InputError(f"-m takes a module's name, such as agents.train, and not {name!r}.")
    path = here.joinpath(*name.split("."))
    for file in path / "__main__.py", path.with_suffix(".py"):
        if file.is_file():
            return UserProgram(here, cwd=here, script=file, module=name)
    return UserProgram(here, cwd=here, script=None, module=name)


def _as_module_of_package(script: Path, lowest_root: Path, cwd: Path) -> UserProgram:
    """Plan to run a script as a module, since relative imports work only in a package.

    `lowest_root` is the folder just above the outermost package that those imports reach. The
    module is imported from there or, if that folder is a package too, from the first one above that
    is not.
    """
    root = lowest_root
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    module = ".".join(script.relative_to(root).with_suffix("").parts)
    folder = cwd if root.is_relative_to(cwd) else root
    return UserProgram(folder, cwd=cwd, script=script, module=module, import_root=root)


def _is_notebook(file: Path) -> bool:
    return file.suffix.lower() == ".ipynb"
