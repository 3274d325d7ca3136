"""Finds out whether a resumed run has the env and the network that it was saved with.

A *fingerprint* is a digest of the user's own code. A run has one for its env with its wrappers,
under `ENV_SOURCE`, and one for its network, under `NETWORK_SOURCE`. Either may be missing.
"""

from collections.abc import Iterable
from pathlib import Path

from upslope.checkpoint.saved_run import SavedRun
from upslope.config.file import ENV_SOURCE, NETWORK_SOURCE, fingerprints_in, read_versions
from upslope.config.run import UNNAMED, RunConfig
from upslope.envs.imports import module_named
from upslope.envs.state.fingerprint import file_of, is_same_code
from upslope.errors import log
from upslope.files import absolute, shown
from upslope.storage.folder import SETTINGS, RunFolder
from upslope.text import command_line

Fingerprints = dict[str, str]

_FINGERPRINT_KEYS = {"env": ENV_SOURCE, "network": NETWORK_SOURCE}
"""The key of each fingerprint, by the name of the setting that says where the code is."""


def code_changes(saved: SavedRun, config: RunConfig, fingerprints: Fingerprints) -> list[str]:
    """Describe how the env, its wrappers and the network differ from the saved run's."""
    changes = []
    saved_env = saved.agent.description["env"]
    can_compare_code = ENV_SOURCE in saved.fingerprints and ENV_SOURCE in fingerprints
    if _is_another_env(saved_env, config.env, can_compare_code):
        changes.append(f"env was {saved_env}, and is now {config.env}")

    saved_wrappers = _listed_members(saved.agent.description.get("wrappers", []))
    wrappers = _listed_members(config.wrappers)
    if saved_wrappers != wrappers and UNNAMED not in saved_wrappers + wrappers:
        changes.append(f"the wrappers were {saved_wrappers}, and are now {wrappers}")

    for role, key in _FINGERPRINT_KEYS.items():
        if _has_changed(key, saved.fingerprints, fingerprints):
            changes.append(f"the {role}'s code has changed")
    return changes


def _is_another_env(saved_name: str | None, name: str | None, can_compare_code: bool) -> bool:
    """Say whether two names stand for different envs, as far as names can tell.

    `old/maze.py:Maze` and `new/maze.py:Maze` count as the same env, whose file has moved, if
    fingerprints will show any change in its code. Without fingerprints, they count as different.
    """
    if not saved_name or not name or saved_name == name:
        return False
    return not can_compare_code or _member(saved_name) != _member(name)


def _has_changed(key: str, saved: Fingerprints, current: Fingerprints) -> bool | None:
    """Say whether some code has changed. Returns None unless both runs have its fingerprint."""
    if key not in saved or key not in current:
        return None
    return not is_same_code(saved[key], current[key])


def _member(name: str) -> str:
    """Return `MyEnv` for `file.py:MyEnv`."""
    return name.rpartition(":")[2]


def _listed_members(names: Iterable[str]) -> str:
    return ", ".join(_member(name) for name in names) or "none"


def log_imports(
    saved: SavedRun, config: RunConfig, fingerprints: Fingerprints, folder: RunFolder
) -> None:
    """Tell the user which files the env and the network come from, and whether they have changed.

    A run records absolute paths, so a copied project would otherwise run the original's code
    unnoticed.
    """
    for role, key in _FINGERPRINT_KEYS.items():
        name = getattr(config, role)
        module = module_named(name)
        file = None if module is None else file_of(module)
        if file is None:
            continue
        verdict = _verdict(_has_changed(key, saved.fingerprints, fingerprints))
        location, _, member = name.rpartition(":")
        is_named_by_path = location.endswith(".py")
        if is_named_by_path and (copy := _nearer_copy(file, folder.path)):
            flag = command_line(f"--{role}", f"{shown(copy)}:{member}")
            verdict += f" To use the copy that is nearer to the run, add {flag}"
        log.warning("The %s is imported from %s. %s", role, file, verdict)


def _verdict(has_changed: bool | None) -> str:
    """Return the sentence that says whether the code has changed, where None is unknown."""
    if has_changed is None:
        return "The run does not record whether its code has changed."
    if has_changed:
        return "Its code has changed since the run was saved."
    return "Its code has not changed since the run was saved."


def _nearer_copy(file: Path, run_path: Path) -> Path | None:
    """Look for a copy of a source file near the run folder, as there is in a copied project.

    For the file `/old/envs/maze.py` and the run `/new/runs/first`, that may be `/new/envs/maze.py`.
    Each folder above the run is searched for each tail of the file's path, up to the first folder
    that also holds the file itself.
    """
    for folder in run_path.parents:
        if file.is_relative_to(folder):
            break
        for first_part in range(1, len(file.parts)):
            copy = folder.joinpath(*file.parts[first_part:])
            if copy.is_file() and absolute(copy) != file:
                return copy
    return None


def fingerprints_so_far(
    saved: SavedRun | None, config: RunConfig, fingerprints: Fingerprints, folder: RunFolder
) -> Fingerprints:
    """Return the fingerprints of all the code that the run has trained on, for its settings file.

    A run that is resumed after its code was edited has trained on both versions, so it records both
    fingerprints, as `old+new`.
    """
    if saved is None or saved.step == 0:
        return fingerprints
    histories = fingerprints_in(read_versions(folder.path / SETTINGS))
    if saved.step >= config.steps:  # It trains no further.
        return histories
    for key, history in histories.items():
        latest = history.rpartition("+")[2]
        current = fingerprints.get(key, "none")
        if not is_same_code(latest, current):
            histories[key] = f"{history}+{current}"
    return histories
