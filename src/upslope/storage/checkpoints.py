"""Checkpoints: policy files that hold the rest of a run's state too. See docs/files.md."""

import json
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from upslope.arrays import Array
from upslope.errors import InputError
from upslope.files import PARTIAL, rename_file, shown, writing
from upslope.policy.file import (
    DamagedError,
    StoredAgent,
    read_stored,
    reading_policy_file,
    write_stored,
)

FORMAT = 1
KEPT = 3

_TREE = "training"
_ARRAY = "$tensor"


class Checkpoint(NamedTuple):
    path: Path
    agent: StoredAgent
    training: dict[str, Any]
    """JSON, with arrays among its values."""


def write_checkpoint(folder: Path, step: int, agent: StoredAgent, training: dict[str, Any]) -> None:
    """Older ones go only once it is whole."""
    arrays: dict[str, Array] = {}

    def set_aside(array: Array) -> dict[str, str]:
        arrays[name := f"{_TREE}.{len(arrays)}"] = array
        return {_ARRAY: name}

    tree = np.frombuffer(json.dumps(training, default=set_aside).encode(), np.uint8)
    whole = StoredAgent({**agent.description, "checkpoint": FORMAT}, agent.tensors | arrays)
    whole.tensors[_TREE] = tree
    with writing(folder):
        folder.mkdir(exist_ok=True)
    write_stored(whole, folder / f"step-{step:012}.safetensors")
    for path in [*_newest_first(folder)[KEPT:], *folder.glob(f"*{PARTIAL}")]:
        # Windows keeps a file that another process is reading. It goes with a later checkpoint.
        with writing(path), suppress(PermissionError):
            path.unlink()


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest that is whole."""
    for path in _newest_first(folder):
        try:
            return _read(path)
        except DamagedError:
            warnings.warn(
                f"The checkpoint {shown(path)} is damaged. Falling back to what was saved before "
                "it.",
                stacklevel=1,
            )
    return None


def retire_after(folder: Path, kept: Checkpoint | None) -> None:
    """Rename the damaged ones that were passed over, or they would count among the newest."""
    for path in _newest_first(folder):
        if kept is not None and path == kept.path:
            break
        with writing(path):
            rename_file(path, path.with_suffix(".damaged"))


def _newest_first(folder: Path) -> list[Path]:
    paths = folder.glob("step-*")
    return sorted(p for p in paths if re.fullmatch(r"step-\d{12}\.safetensors", p.name))[::-1]


def _read(path: Path) -> Checkpoint:
    agent = read_stored(path)
    with reading_policy_file(path):
        if (number := agent.description["checkpoint"]) > FORMAT:
            raise InputError(
                f"{path} has checkpoint format {number}, and this Upslope reads up to {FORMAT}. "
                "Upgrade Upslope."
            )
        training = json.loads(
            agent.tensors[_TREE].tobytes(),
            object_hook=lambda node: agent.tensors[node[_ARRAY]] if _ARRAY in node else node,
        )
    return Checkpoint(path, agent, training)
