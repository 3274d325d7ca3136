"""Decides whether the code that a run folder names may be imported and called.

Folders get passed around, so what one says is not enough. A name is accepted if this user has
trained with it, if the run was made right here, or if it is an installed class of the right kind.
"""

import hashlib
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from upslope.config.run import UNNAMED, RunConfig, absolute_name
from upslope.errors import Error, InputError
from upslope.files import absolute, working_directory
from upslope.text import command_line

Role = Literal["env", "wrapper", "network"]

_FIRST_UPDATE_SECONDS = 600
"""The longest time from writing a run's settings to logging its first update that is believed."""

_FACTORIES = ("adapt.<locals>.factory", "compiled.<locals>.factory")


class Code(NamedTuple):
    role: Role
    name: str
    """`file.py:name` or `module:name`."""


def code_named(
    env: str | None = None, wrappers: Iterable[str] = (), network: str | None = None
) -> list[Code]:
    """List those of the names that import something. A plain Gymnasium id does not."""
    names: list[tuple[Role, str | None]] = [("env", env)]
    names += [("wrapper", wrapper) for wrapper in wrappers]
    names.append(("network", network))
    code = []
    for role, name in names:
        if name is not None and name != UNNAMED and ":" in name:
            code.append(Code(role, name.strip()))
    return code


def remember_code(config: RunConfig) -> None:
    """Note that this user trains with the code that these settings name."""
    for code in code_named(config.env, config.wrappers, config.network):
        with suppress(OSError, RuntimeError):  # There may be no home folder to write to.
            mark = _mark_of(code)
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def require_trust(folder: Path, wanted: list[Code], settings: Path | None = None) -> None:
    """Refuse code that only the folder asks for. `settings` is the file that names it, if that is
    a run's `settings.toml`."""
    is_made_here = settings is not None and _is_made_here(settings)
    unknown = []
    for code in wanted:
        if _was_trained_with(code):
            continue
        source = _source_of(code)
        is_inside = source is not None and source.is_relative_to(absolute(folder))
        if is_inside or not (is_made_here or _is_installed_class(code)):
            unknown.append(code)
    if not unknown:
        return
    flags = []
    lacks_a_wrapper = any(code.role == "wrapper" for code in unknown)
    for code in wanted:  # One `--wrapper` replaces the whole list.
        if code in unknown or (code.role == "wrapper" and lacks_a_wrapper):
            flags += [f"--{code.role}", code.name]
    raise InputError(
        f"{folder} names code that you have not trained with on this computer, and importing code "
        f"runs it. If you trust it, name it yourself: {command_line(*flags)}"
    )


def _was_trained_with(code: Code) -> bool:
    try:
        return _mark_of(code).exists()
    except (OSError, RuntimeError):
        return False


def _mark_of(code: Code) -> Path:
    """Return the empty file that stands for this code. A module counts with its place, since
    another folder may hold a module of the same name."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    identity = repr((code.role, absolute_name(code.name), str(_source_of(code))))
    return state / "upslope" / "trusted" / hashlib.sha256(identity.encode()).hexdigest()


def _source_of(code: Code) -> Path | None:
    """Return the file, or the top-level module or package. Nothing is imported to tell."""
    location = code.name.rpartition(":")[0]
    try:
        if location.endswith(".py"):
            return absolute(location)
        spec = find_spec(location.partition(".")[0])
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    place = next(iter(spec.submodule_search_locations or ()), spec.origin)
    return None if place is None else absolute(place)


def _is_made_here(settings: Path) -> bool:
    """Say whether this user's own training wrote these settings, which have not changed since.

    An event file's name says when its training began. The system notes when a file last changed,
    and no archive or copy can set that time. So the two agree only where the run was made.
    """
    try:
        names = [file.name for file in settings.parent.glob("events.out.tfevents.*")]
        began = max(float(name.removeprefix("events.out.tfevents.")) for name in names)
        status = settings.stat()
    except (OSError, ValueError):
        return False
    if sys.platform == "win32" or status.st_uid != os.getuid():
        return False
    return 0 <= began - status.st_ctime <= _FIRST_UPDATE_SECONDS


def _is_installed_class(code: Code) -> bool:
    """Say whether it names an env, a wrapper or a network from a package that the user installed.
    A plain function may do anything, so none is accepted."""
    import gymnasium

    from upslope.envs.imports import import_named

    location, source = code.name.rpartition(":")[0], _source_of(code)
    parts = location.split(".")
    if location.endswith(".py") or source is None or source.parent == working_directory():
        return False
    if parts[0] in sys.stdlib_module_names or "__main__" in parts:
        return False
    try:
        named = import_named(code.name)
    except Error:
        return False
    member = getattr(named.module, named.member, None)
    if code.role == "network":
        return isinstance(member, type) and hasattr(member, "forward")
    if isinstance(member, type):
        return hasattr(member, "step") and hasattr(member, "reset")
    if callable(member):
        return getattr(member, "__qualname__", None) in _FACTORIES
    return code.role == "env" and named.member in gymnasium.registry
