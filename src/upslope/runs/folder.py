"""The run folder. See docs/files.md."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from upslope.errors import InputError, RunError
from upslope.runs.config import config_text
from upslope.settings.job import Job

SETTINGS = "settings.toml"
METRICS = "metrics.jsonl"
POLICY = "policy.safetensors"


def check_vacant(folder: Path) -> None:
    with _claiming(folder):
        if any((folder / name).exists() for name in (SETTINGS, METRICS, POLICY)):
            raise InputError(f"{folder} already holds a run. Name another folder, or remove it.")


def fresh_folder(parent: Path, title: str) -> Path:
    """Make `parent/title-N` for the lowest free N. Commands started together get one each."""
    stem = re.sub(r"[^\w.]+", "-", title)[:100]
    with _claiming(parent):
        parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            folder = parent / f"{stem}-{number}"
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            break
    return folder


def start_folder(folder: Path, job: Job) -> None:
    check_vacant(folder)
    text = config_text(job)
    with _claiming(folder):
        folder.mkdir(parents=True, exist_ok=True)
        # Exclusive, so that of two runs that both found the folder vacant, one is refused.
        with (folder / SETTINGS).open("x", encoding="utf-8") as file:
            file.write(text)


@contextmanager
def metrics_writer(folder: Path) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A listener that appends each row to the folder's metrics, unbuffered."""
    with _claiming(folder):
        file = (folder / METRICS).open("ab", buffering=0)

    def write(row: dict[str, Any]) -> None:
        try:
            file.write(f"{json.dumps(row)}\n".encode())
        except OSError as error:
            raise RunError(f"{folder / METRICS} cannot be written: {error.strerror}.") from error

    with file:
        yield write


def policy_file(path: Path) -> Path:
    """The policy file that a run folder holds, or the file itself."""
    file = path / POLICY if path.is_dir() else path
    if not file.exists():
        raise InputError(f"There is no policy at {file}. Give a run folder or a policy file.")
    return file


@contextmanager
def _claiming(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"A run cannot be written to {folder}: {error.strerror}. Name another folder."
        ) from error
