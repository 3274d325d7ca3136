"""Checkpoints: policy files that hold the rest of a run's state too. See docs/files.md.

The training state is JSON with arrays among its values. Each array is stored as a tensor of its
own, `training.N`, and the JSON has `{"$tensor": "training.N"}` in its place. The bytes of that JSON
are the tensor `training`.
"""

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
"""How many checkpoints a run keeps, so that it has others to fall back to."""

_JSON_TENSOR = "training"
_TENSOR_REFERENCE = "$tensor"
_FILE_NAME = re.compile(r"step-\d{12}\.safetensors")


class Checkpoint(NamedTuple):
    """A checkpoint that has been read from its file."""

    path: Path
    agent: StoredAgent
    training: dict[str, Any]
    """The training state: JSON, with arrays among its values."""


def write_checkpoint(folder: Path, step: int, agent: StoredAgent, training: dict[str, Any]) -> None:
    """Save a checkpoint. Only once it is whole, delete all but the newest `KEPT`."""
    description = agent.description | {"checkpoint": FORMAT}
    tensors = agent.tensors | _as_tensors(training)
    with writing(folder):
        folder.mkdir(exist_ok=True)
    write_stored(StoredAgent(description, tensors), folder / f"step-{step:012}.safetensors")

    outdated = _newest_first(folder)[KEPT:]
    unfinished = list(folder.glob(f"*{PARTIAL}"))
    for path in outdated + unfinished:
        # Windows refuses to delete a file that another process is reading. Such a file is deleted
        # when a later checkpoint is written.
        with writing(path), suppress(PermissionError):
            path.unlink()


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    """Read the newest checkpoint that is whole, and warn of each newer one that is damaged."""
    for path in _newest_first(folder):
        try:
            return _read_checkpoint(path)
        except DamagedError:
            warnings.warn(
                f"The checkpoint {shown(path)} is damaged. Falling back to what was saved before "
                "it.",
                stacklevel=1,
            )
    return None


def retire_after(folder: Path, kept: Checkpoint | None) -> None:
    """Rename each checkpoint newer than `kept` to `*.damaged`, or all of them if none was kept.

    `kept` is what `newest_checkpoint` returned, so any newer file is damaged. Under its old name it
    would count among the newest `KEPT`, and a good checkpoint would be deleted in its place.
    """
    for path in _newest_first(folder):
        if kept is not None and path == kept.path:
            break
        with writing(path):
            rename_file(path, path.with_suffix(".damaged"))


def _newest_first(folder: Path) -> list[Path]:
    """List the checkpoint files. Their steps are padded with zeros, so their names sort by step."""
    paths = []
    for path in folder.glob("step-*"):
        if _FILE_NAME.fullmatch(path.name):
            paths.append(path)
    return sorted(paths, reverse=True)


def _read_checkpoint(path: Path) -> Checkpoint:
    """Read one file. Raises `InputError` if a later release of Upslope wrote it."""
    agent = read_stored(path)
    with reading_policy_file(path):
        file_format = agent.description["checkpoint"]
        if file_format > FORMAT:
            raise InputError(
                f"{path} has checkpoint format {file_format}, and this Upslope reads up to "
                f"{FORMAT}. Upgrade Upslope."
            )
        return Checkpoint(path, agent, _from_tensors(agent.tensors))


def _as_tensors(training: dict[str, Any]) -> dict[str, Array]:
    """Encode the training state as one tensor for each of its arrays, and one for the JSON."""
    tensors: dict[str, Array] = {}

    def refer_to(array: Array) -> dict[str, str]:
        name = f"{_JSON_TENSOR}.{len(tensors)}"
        tensors[name] = array
        return {_TENSOR_REFERENCE: name}

    text = json.dumps(training, default=refer_to)
    tensors[_JSON_TENSOR] = np.frombuffer(text.encode(), np.uint8)
    return tensors


def _from_tensors(tensors: dict[str, Array]) -> dict[str, Any]:
    """Decode the training state, with each array back in its place."""

    def follow_reference(node: dict[str, Any]) -> Array | dict[str, Any]:
        if _TENSOR_REFERENCE in node:
            return tensors[node[_TENSOR_REFERENCE]]
        return node

    text = tensors[_JSON_TENSOR].tobytes()
    training: dict[str, Any] = json.loads(text, object_hook=follow_reference)
    return training
