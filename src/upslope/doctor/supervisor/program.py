"""What to run: which Python, which script or module, and in a copy of which folder."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from upslope.doctor.recorder import OLDEST_PYTHON
from upslope.doctor.syntax import import_depth
from upslope.errors import InputError

_PROBE = "import sys; print('python %d.%d %s' % (sys.version_info[:2] + ('/probe' in sys.path,)))"
_PROBE_SECONDS = 30
_MAX_LEVELS_UP = 2


@dataclass(frozen=True)
class Program:
    folder: Path
    """What is copied."""
    cwd: Path
    script: Path | None
    """None for a module that is not in the folder."""
    module: str | None = None
    import_root: Path | None = None
    """Where to look for the module."""
    needs: tuple[Path, ...] = ()
    """Files outside its own folder that the script was found to need."""

    @property
    def is_notebook(self) -> bool:
        return self.script is not None and self.script.suffix.lower() == ".ipynb"

    def widened(self, file: Path) -> "Program | None":
        """With a folder that holds this file too, if that may still be the user's project."""
        folder = Path(os.path.commonpath([self.folder, file]))
        shared = Path.home().resolve(), Path(tempfile.gettempdir()).resolve()
        near = folder in self.folder.parents[:_MAX_LEVELS_UP]
        project = near and not any(each.is_relative_to(folder) for each in shared)
        return replace(self, folder=folder, needs=(*self.needs, file)) if project else None


def find_program(target: Path | str) -> Program:
    """A path is a script or a notebook, and text is the name of a module."""
    here = Path.cwd().resolve()
    if isinstance(target, str):
        if not all(map(str.isidentifier, target.replace("-", "_").split("."))) or target.endswith(
            ".py"
        ):
            raise InputError(f"-m takes a module's name, such as agents.train, and not {target!r}.")
        path = here.joinpath(*target.split("."))
        files = [each for each in (path / "__main__.py", path.with_suffix(".py")) if each.is_file()]
        return Program(here, here, next(iter(files), None), target)
    if not os.path.isfile(target):  # noqa: PTH113  It never raises.
        what = "is a folder" if os.path.isdir(target) else "does not exist"  # noqa: PTH112
        raise InputError(f"{target} {what}. Name the script or notebook that starts your training.")
    script = target.absolute().parent.resolve() / target.name
    cwd = here if here in script.parents else script.parent
    if script.suffix.lower() == ".ipynb":  # Jupyter runs a notebook in its own folder.
        return Program(cwd, script.parent, script)
    depth = import_depth(script)
    if not 0 < depth < len(script.parents):
        return Program(cwd, cwd, script)
    # Relative imports work only in a module of a package.
    root = script.parents[depth]
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    module = ".".join(script.relative_to(root).with_suffix("").parts)
    return Program(cwd if root.is_relative_to(cwd) else root, cwd, script, module, root)


def find_python(name: str) -> str:
    """Its full path, if the recorder can run in it."""
    found = shutil.which(os.path.expanduser(name))  # noqa: PTH111  A Path would drop the `./`.
    if found is None:
        raise InputError(f"--python {name} is not a program. Name one such as .venv/bin/python.")
    python = str(Path(found).absolute())
    if python == sys.executable:
        return python
    try:
        answer = subprocess.run(
            [python, "-c", _PROBE],
            env=os.environ | {"PYTHONPATH": "/probe"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_SECONDS,
            check=False,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        answer = b""
    said = re.search(rb"python (\d+)\.(\d+) (\w+)", answer)
    oldest = ".".join(map(str, OLDEST_PYTHON))
    if said is None:
        raise InputError(
            f"--python {name} does not answer as Python does. Name a Python {oldest} or later, "
            "such as .venv/bin/python."
        )
    if (version := (int(said[1]), int(said[2]))) < OLDEST_PYTHON:
        raise InputError(
            f"--python {name} is Python {version[0]}.{version[1]}, which is too old to be "
            f"recorded. Install the script's packages in Python {oldest} or later, and name that."
        )
    if said[3] != b"True":
        raise InputError(
            f"--python {name} ignores PYTHONPATH, through which the doctor records a script. "
            "Name the Python itself, and not a wrapper around it."
        )
    return python
