"""Decides whether the code that a run folder names may be imported and called.

Folders get passed around, so what one says is not enough. A name is accepted if this user has
trained with it, if the run was made right here, or if it is an installed class of the right kind.
Training with a name leaves a *marker*: an empty file under `~/.local/state/upslope/trusted`.
"""

import hashlib
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from upslope.config.run import UNNAMED, RunConfig, absolute_name, names_a_rule
from upslope.errors import Error, InputError
from upslope.files import absolute, working_directory
from upslope.storage.tensorboard_events import EVENT_FILE_PREFIX
from upslope.text import command_line

Role = Literal["env", "wrapper", "network", "init"]

_FIRST_UPDATE_SECONDS = 600
"""A run counts as made here only if it logged its first update this soon after its settings."""

_ENV_FACTORIES = ("adapt.<locals>.factory", "compiled.<locals>.factory")
"""The qualified names of the functions that `upslope.adapt` and `upslope.compiled` return."""

_NO_HOME_ERRORS = (OSError, RuntimeError)
"""What is raised where the user has no home folder, or none that can be used."""


class NamedCode(NamedTuple):
    """An env, a wrapper, a network or a rule that a run's settings name for import."""

    role: Role
    name: str
    """`file.py:member` or `module:member`."""
    flag: str
    """The flag by which the user could name it."""

    @property
    def location(self) -> str:
        """The file or the module."""
        return self.name.rpartition(":")[0]


def code_named(
    env: str | None = None,
    wrappers: Iterable[str] = (),
    network: str | None = None,
    eval_env: str | None = None,
    init: str | None = None,
) -> list[NamedCode]:
    """List those of the names that import something. A plain Gymnasium id does not."""
    parts: list[tuple[Role, str, Iterable[str | None]]] = [
        ("env", "--env", [env]),
        ("env", "--eval-env", [eval_env]),
        ("wrapper", "--wrapper", wrappers),
        ("network", "--network", [network]),
    ]
    if names_a_rule(init):
        parts.append(("init", "--init", [init]))
    named_code = []
    for role, flag, names in parts:
        for name in names:
            if name is not None and name != UNNAMED and ":" in name:
                named_code.append(NamedCode(role, name.strip(), flag))
    return named_code


def code_named_in(config: RunConfig) -> list[NamedCode]:
    """List all the code that a run's settings name."""
    return code_named(config.env, config.wrappers, config.network, config.eval_env, config.init)


def remember_code(config: RunConfig) -> None:
    """Note that this user trains with the code that these settings name."""
    for code in code_named_in(config):
        with suppress(*_NO_HOME_ERRORS):
            marker = _marker_of(code)
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def require_trust(folder: Path, wanted: list[NamedCode], settings: Path | None = None) -> None:
    """Raise `InputError` if any of the code that a run's `folder` names is not trusted.

    `settings` is the run's `settings.toml`, if that file names all of the wanted code.
    """
    is_made_here = settings is not None and _is_made_here(settings)
    untrusted_flags = set()
    for code in wanted:
        if not _is_trusted(code, folder, is_made_here):
            untrusted_flags.add(code.flag)
    if not untrusted_flags:
        return

    # One `--wrapper` replaces the whole list, so the user has to name the trusted ones too.
    flags = []
    for code in wanted:
        if code.flag in untrusted_flags:
            flags += [code.flag, code.name]
    raise InputError(
        f"{folder} names code that you have not trained with on this computer, and importing code "
        f"runs it. If you trust it, name it yourself: {command_line(*flags)}"
    )


def _is_trusted(code: NamedCode, folder: Path, is_made_here: bool) -> bool:
    """Say whether code may be imported.

    Code that lies inside the run's folder may have arrived with the folder, so it is trusted only
    if this user has trained with it.
    """
    if _has_marker(code):
        return True
    source = _source_of(code)
    if source is not None and source.is_relative_to(absolute(folder)):
        return False
    return is_made_here or _is_installed_class(code)


def _has_marker(code: NamedCode) -> bool:
    try:
        return _marker_of(code).exists()
    except _NO_HOME_ERRORS:
        return False


def _marker_of(code: NamedCode) -> Path:
    """Return the path of the empty file that says that this user has trained with this code.

    A module's path is part of its identity, since another folder may hold one of the same name.
    """
    state_folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    identity = repr((code.role, absolute_name(code.name), str(_source_of(code))))
    return state_folder / "upslope" / "trusted" / hashlib.sha256(identity.encode()).hexdigest()


def _source_of(code: NamedCode) -> Path | None:
    """Find the code's file, or its top-level module or package, without importing anything."""
    try:
        if code.location.endswith(".py"):
            return absolute(code.location)
        spec = find_spec(code.location.partition(".")[0])
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    package_folders = list(spec.submodule_search_locations or ())
    if package_folders:
        return absolute(package_folders[0])
    if spec.origin is None:
        return None
    return absolute(spec.origin)


def _is_made_here(settings: Path) -> bool:
    """Say whether this user's own training wrote these settings, which have not changed since.

    The name of a TensorBoard event file has the time at which its training logged its first update.
    Where the run was made, the settings file was written shortly before that. In a folder that was
    copied or unpacked, the settings file's `st_ctime` is the later time of the copying, since no
    tool can set that time. On Windows, `st_ctime` means something else, so the answer is False.
    """
    try:
        event_files = settings.parent.glob(f"{EVENT_FILE_PREFIX}*")
        last_start = max(float(file.name.removeprefix(EVENT_FILE_PREFIX)) for file in event_files)
        status = settings.stat()
    except (OSError, ValueError):
        return False
    if sys.platform == "win32" or status.st_uid != os.getuid():
        return False
    return 0 <= last_start - status.st_ctime <= _FIRST_UPDATE_SECONDS


def _is_installed_class(code: NamedCode) -> bool:
    """Say whether the name is that of an env, a wrapper or a network in an installed package.

    This imports the package. A plain function may do anything, so none is accepted.
    """
    import gymnasium

    from upslope.envs.imports import import_named

    if code.role == "init" or not _is_in_installed_package(code):
        return False
    try:
        imported = import_named(code.name)
    except Error:
        return False

    # The name may be that of a class, of a factory that Upslope made, or of a registered id.
    member = getattr(imported.module, imported.member, None)
    if code.role == "network":
        return isinstance(member, type) and hasattr(member, "forward")
    if isinstance(member, type):
        return hasattr(member, "step") and hasattr(member, "reset")
    if callable(member):
        return is_upslopes_factory(member)
    return code.role == "env" and imported.member in gymnasium.registry


def is_upslopes_factory(function: object) -> bool:
    """Say whether a function is one that `upslope.adapt` or `upslope.compiled` has returned."""
    return getattr(function, "__qualname__", None) in _ENV_FACTORIES


def _is_in_installed_package(code: NamedCode) -> bool:
    """Say whether the code's module is one that the user installed, and that is safe to import.

    That rules out a file, a module in the working directory, the standard library, and any
    `__main__`, which runs a program when it is imported.
    """
    source = _source_of(code)
    if code.location.endswith(".py") or source is None or source.parent == working_directory():
        return False
    module_parts = code.location.split(".")
    return module_parts[0] not in sys.stdlib_module_names and "__main__" not in module_parts
