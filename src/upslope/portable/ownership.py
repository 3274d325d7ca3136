"""Tells the user's own code from that of libraries.

Code is the user's unless it is Python's, Upslope's, or installed. An editable install leaves the
source where it is, so that stays the user's. An installed package can also be *adopted*, which
makes it count as the user's. That is done for the package that defines the env.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import FrameType

_STANDARD_LIBRARY = Path(os.__file__).parent
_UPSLOPE = Path(__file__).parent.parent
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}

_FRAMEWORKS = {"upslope", "upslope_recorder", "gymnasium", "gym", "ale_py", "numpy", "torch"}
"""These are not the user's wherever they lie. `upslope_recorder` is the doctor's copy of us."""
_STANDARD_MODULES = {*sys.builtin_module_names, *getattr(sys, "stdlib_module_names", ())}
_BUNDLED_ENVS = ("gymnasium.envs.", "gym.envs.", "upslope.tasks.", "ale_py.")
"""The parts of the frameworks that define envs."""
_ENV_TOOLKITS = ("gym", "upslope.", "ale_py")
"""How the names start of the modules that envs are built from, with their wrappers and spaces."""


@lru_cache(maxsize=None)
def is_users_file(filename: str) -> bool:
    """Return whether a source file is the user's own.

    Code that has no file, such as `<string>` or a notebook's cell, is the user's.
    """
    if filename.startswith("<"):
        return not filename.startswith("<frozen")
    file = Path(filename)
    for folder in file.parents:
        if folder in (_STANDARD_LIBRARY, _UPSLOPE) or folder.name in _INSTALL_FOLDERS:
            return False
    for folder in file.parents:
        if file.relative_to(folder).as_posix() in _files_installed_in(folder):
            return False
    return True


@lru_cache(maxsize=None)
def _files_installed_in(folder: Path) -> set[str]:
    """Return the relative paths of the files that an installer has put into a folder.

    `pip install --target` takes a folder of any name. Beside each package it leaves a
    `*.dist-info/RECORD`, whose lines are `path,hash,size`.
    """
    files = set()
    with suppress(OSError, ValueError):  # The folder cannot be read, or its name is no real path.
        for record in folder.glob("*.dist-info/RECORD"):
            for line in record.read_text(encoding="utf-8").splitlines():
                path = line.rsplit(",", 2)[0]
                files.add(path.strip('"'))  # A path with a comma in it is quoted.
    return files


class Ownership:
    """Says which modules, classes and frames are the user's, given the packages adopted so far."""

    def __init__(self) -> None:
        self._adopted: tuple[str, ...] = ()
        """How the names of the adopted modules start, as in `highway_env.`."""
        self._is_users_package: dict[str, bool] = {}

    def adopt(self, module: str | None) -> None:
        """Count a module's package as the user's even if it is installed, unless it is a framework
        or a part of Python."""
        package = _top_level(module)
        if not _is_framework_or_python(package):
            self._adopt_prefix(f"{package}.")

    def adopt_env_class(self, env_class: type) -> None:
        """Adopt the code of an env class and its bases, even of an env that a framework bundles."""
        for base in env_class.__mro__:
            self.adopt(base.__module__)
            for prefix in _BUNDLED_ENVS:
                if f"{base.__module__}.".startswith(prefix):
                    self._adopt_prefix(prefix)

    def owns_module(self, module: str | None) -> bool:
        """Return whether the module of this name is the user's. Nothing is imported to tell."""
        if f"{module}.".startswith(self._adopted):
            return True
        package = _top_level(module)
        if package not in self._is_users_package:
            self._is_users_package[package] = _is_users_package(package)
        return self._is_users_package[package]

    def owns_class(self, cls: type) -> bool:
        """Return whether a class is the user's. One from a C extension may name no module."""
        return hasattr(cls, "__module__") and self.owns_module(cls.__module__)

    def owns_frame(self, frame: FrameType) -> bool:
        """Return whether a frame runs the user's code."""
        module = frame.f_globals.get("__name__")
        if f"{module}.".startswith(self._adopted):
            return True
        return _top_level(module) not in _FRAMEWORKS and is_users_file(frame.f_code.co_filename)

    def is_foreign(self, cls: type) -> bool:
        """Return whether a class belongs to a library whose objects are unsafe to set from outside,
        such as a physics engine. The user's classes, and Gymnasium's and Upslope's, are safe."""
        is_of_a_toolkit = str(getattr(cls, "__module__", "")).startswith(_ENV_TOOLKITS)
        return not (is_of_a_toolkit or self.owns_class(cls))

    def _adopt_prefix(self, prefix: str) -> None:
        if prefix not in self._adopted:
            self._adopted += (prefix,)


def _top_level(module: str | None) -> str:
    return str(module).partition(".")[0]


def _is_framework_or_python(package: str) -> bool:
    # `collections.namedtuple` runs the code that it generates as a module `namedtuple_<class>`.
    is_generated = package.startswith("namedtuple_")
    return is_generated or package in _FRAMEWORKS or package in _STANDARD_MODULES


def _is_users_package(package: str) -> bool:
    if _is_framework_or_python(package):
        return False
    path = package_path(package)
    if path is None:  # It has no file, as a notebook has none.
        return True
    if path.is_dir():
        path /= "__init__.py"
    return is_users_file(str(path))


def package_path(package: str) -> Path | None:
    """Find the folder of a top-level package, or a module's file, without importing it."""
    if package in sys.modules:
        namespace = getattr(sys.modules[package], "__dict__", {})
        folders = namespace.get("__path__")
        file = namespace.get("__file__")
    elif package.isidentifier() and (spec := importlib.util.find_spec(package)):
        folders = spec.submodule_search_locations
        file = spec.origin
    else:
        return None
    path = next(iter(folders or ()), file)  # A package's first folder, or else a module's file.
    if not isinstance(path, str):
        return None
    return Path(path)
