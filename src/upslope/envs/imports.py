"""Imports a user's code by a name of the form `module:member` or `file.py:member`.

The part before the colon is the name's *location*.
"""

import importlib
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from upslope.errors import InputError, did_you_mean, refusing, sparing_our_warnings
from upslope.extras import require_extra
from upslope.files import absolute, working_directory

_directory_of_module: dict[ModuleType, Path] = {}
"""The directory that a module changed to when it was imported, if it did so."""


class Named(NamedTuple):
    """An imported module, and the name of something to look for in it, which it may not have."""

    module: ModuleType
    member: str

    @property
    def callables(self) -> list[str]:
        """The names of the module's classes and functions."""
        return [name for name, value in vars(self.module).items() if callable(value)]


def import_named(name: str) -> Named:
    """Import the module or the file before the colon. Raises `InputError` if that fails."""
    location, _, member = name.rpartition(":")
    directory_before = working_directory()
    with refusing(f"Importing {location} failed"), sparing_our_warnings():
        module = _import_location(location)
        _repeat_change_of_directory(module, directory_before)
    return Named(module, member)


def import_callable(name: str) -> Callable[..., Any]:
    """Import the class or function of this name. Raises `InputError` if there is none."""
    named = import_named(name.strip())
    member: Callable[..., Any] | None = getattr(named.module, named.member, None)
    if not callable(member):
        location = name.rpartition(":")[0]
        advice = did_you_mean(named.member, named.callables)
        raise InputError(f"{location} has no class or function {named.member!r}.{advice}")
    return member


def find_network(network: Any) -> Any:
    """Return the class or function that builds a user's network, importing it if it is a name.

    None, which asks for Upslope's own network, stays None.
    """
    if network is None or callable(network):
        return network
    if not isinstance(network, str) or ":" not in network:
        raise InputError(
            f"The network is {network!r:.100}. Give a class or a function that takes the "
            "observation space, or name one, as in file.py:MyNetwork."
        )
    require_extra("torch", "A network of your own")
    return import_callable(network)


def module_named(name: object) -> str | None:
    """Return the name of the module that `import_named` would import, without importing it.

    It is None for anything that has no location, such as a Gymnasium id or a class.
    """
    if not isinstance(name, str):
        return None
    location = name.strip().rpartition(":")[0]
    if location.endswith(".py"):
        return _module_name(absolute(location))
    return location or None


def _import_location(location: str) -> ModuleType:
    """Import a module by its name, or a `.py` file by its path."""
    if not location.endswith(".py"):
        return importlib.import_module(location)
    path = absolute(location)
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path before the colon.")
    return _import_file(path, path.read_bytes())


@cache
def _import_file(path: Path, source: bytes) -> ModuleType:
    """Run a file as a module. The cache is keyed by `source`, so it runs again only after an edit.

    The file can import its neighbours, as a script can.
    """
    folder = str(path.parent)
    if not sys.path or sys.path[0] != folder:
        sys.path.insert(0, folder)
    module = ModuleType(_module_name(path))
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), vars(module))
    return module


def _module_name(file: Path) -> str:
    return f"_upslope_env_{file.stem}"


def _repeat_change_of_directory(module: ModuleType, directory_before: Path | None) -> None:
    """Make every import of a module that calls `os.chdir` end in the directory that it chose.

    An env's file may start with `os.chdir(os.path.dirname(__file__))`, so that its relative paths
    work. But that line runs only at the first import, and each of Upslope's public functions
    restores the working directory when it returns. So the directory is remembered at the first
    import, and is entered again at later ones.
    """
    directory_now = working_directory()
    if directory_now and directory_now != directory_before:
        _directory_of_module[module] = directory_now
    # `absolute(".")` is the directory in which the command began. If other code has left that
    # directory since, its choice is respected.
    elif module in _directory_of_module and directory_before == absolute("."):
        os.chdir(_directory_of_module[module])
