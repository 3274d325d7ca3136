"""Finding a user's code by name: `module:name` and `file.py:name`."""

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

_directories: dict[ModuleType, Path] = {}
"""The directory that each module changed to on import. Every public function restores the working
directory when it returns, and a module is imported only once, so later calls change to it again."""


class Named(NamedTuple):
    module: ModuleType
    member: str

    @property
    def callables(self) -> list[str]:
        return [key for key, value in vars(self.module).items() if callable(value)]


def import_named(name: str) -> Named:
    location, _, member = name.rpartition(":")
    before = working_directory()
    with refusing(f"Importing {location} failed"), sparing_our_warnings():
        if not location.endswith(".py"):
            module = importlib.import_module(location)
        elif (path := absolute(location)).is_file():
            module = _import_file(path, path.read_bytes())
        else:
            raise InputError(f"There is no file {path}. Check the path before the colon.")
        if (after := working_directory()) and after != before:
            _directories[module] = after
        elif module in _directories and before == absolute("."):
            os.chdir(_directories[module])
    return Named(module, member)


def module_named(name: object) -> str | None:
    """The module that `import_named` imports for it, if it is such a name."""
    location = name.strip().rpartition(":")[0] if isinstance(name, str) else ""
    return _module_name(absolute(location)) if location.endswith(".py") else location or None


def find_network(network: Any) -> Any:
    """The class or function that builds a user's network, or None."""
    if network is None or callable(network):
        return network
    if not isinstance(network, str) or ":" not in network:
        raise InputError(
            f"The network is {network!r:.100}. Give a class or a function that takes the "
            "observation space, or name one, as in file.py:MyNetwork."
        )
    require_extra("torch", "A network of your own")
    return import_callable(network)


def import_callable(name: str) -> Callable[..., Any]:
    named = import_named(name.strip())
    found: Callable[..., Any] | None = getattr(named.module, named.member, None)
    if not callable(found):
        raise InputError(
            f"{name.rpartition(':')[0]} has no class or function {named.member!r}."
            + did_you_mean(named.member, named.callables)
        )
    return found


def _module_name(file: Path) -> str:
    return f"_upslope_env_{file.stem}"


@cache
def _import_file(path: Path, source: bytes) -> ModuleType:
    """Run the file as a module, again only after an edit. It sees its neighbours, as scripts do."""
    if sys.path[:1] != [str(path.parent)]:
        sys.path.insert(0, str(path.parent))
    module = ModuleType(_module_name(path))
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(source, path, "exec"), vars(module))
    return module
