"""What a resume says and records of the user's code, which may have been edited or copied since."""

import logging
from pathlib import Path

from upslope.config.file import ENV_SOURCE, NETWORK_SOURCE, fingerprints_in, read_versions
from upslope.envs.imports import module_named
from upslope.envs.state.fingerprint import file_of
from upslope.files import fixed, shown
from upslope.storage.folder import RunFolder, settings_file
from upslope.text import command_line
from upslope.training.resuming import Past
from upslope.training.setup import Setup


def say_what_is_imported(setup: Setup, past: Past, folder: RunFolder) -> None:
    """A run names a file by its absolute path, so a copied project would run the original's."""
    named = [
        ("env", setup.config.env, ENV_SOURCE),
        ("network", setup.config.network, NETWORK_SOURCE),
    ]
    for role, name, key in named:
        module = module_named(name)
        if name is None or module is None or (file := file_of(module)) is None:
            continue
        verdict = "The run does not record whether its code has changed."
        if key in past.fingerprints and key in setup.fingerprints:
            same = past.fingerprints[key] == setup.fingerprints[key]
            verdict = f"Its code has {'not ' * same}changed since the run was saved."
        location, _, member = name.rpartition(":")
        if location.endswith(".py") and (copy := _nearer_copy(file, folder.path)):
            flag = command_line(f"--{role}", f"{shown(copy)}:{member}")
            verdict += f" To use the copy that is nearer to the run, add {flag}"
        logging.getLogger("upslope").warning("The %s is imported from %s. %s", role, file, verdict)


def fingerprints_so_far(setup: Setup, past: Past | None, folder: RunFolder) -> dict[str, str]:
    """A run that goes on after an edit is of neither version, so it records both, as `old+new`."""
    if past is None or past.step == 0:
        return setup.fingerprints
    recorded = fingerprints_in(read_versions(settings_file(folder.path)))
    if past.step < setup.config.steps:
        for key, old in recorded.items():
            if not old.endswith(new := setup.fingerprints.get(key, "none")):
                recorded[key] = f"{old}+{new}"
    return recorded


def _nearer_copy(file: Path, run: Path) -> Path | None:
    """A file whose path ends like this one's, under a folder that holds the run but not it."""
    for folder in run.parents:
        if file.is_relative_to(folder):
            break
        for first in range(1, len(file.parts)):
            if (copy := folder.joinpath(*file.parts[first:])).is_file() and fixed(copy) != file:
                return copy
    return None
