"""A study's folder. `study.json` there says which experiment it belongs to."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from optuna import get_all_study_names
from sqlalchemy import URL

from upslope.config.env_options import literal
from upslope.config.file import fingerprints_in
from upslope.config.run import RunConfig
from upslope.credentials import redacted, scrubbed
from upslope.envs.state.fingerprint import is_same_code
from upslope.errors import InputError
from upslope.files import absolute, make_parent, replace_file
from upslope.storage.folder import REPORT, holds_run, locked, policy_file
from upslope.tuning.database import local_url, opened
from upslope.tuning.results import BEST_CONFIG
from upslope.tuning.search import Dimension, Settings
from upslope.tuning.study import Study, study_name

STUDY = "study.json"
FORMAT = 1

_NO_BEARING = ("stop_at", "eval_every", "device", "backend", "env_workers", "ranks")
"""Settings that may differ between the commands of one study."""


def experiment_of(
    config: RunConfig, fingerprints: dict[str, str], search: Sequence[Dimension]
) -> dict[str, str]:
    """What comparable trials share. Files count by name, since folders differ by machine."""
    flat = {name: value for name, value in config.flat().items() if name not in _NO_BEARING}
    if config.init is not None:
        flat["init"] = hashlib.sha256(policy_file(Path(config.init)).read_bytes()).hexdigest()[:12]
    for name in {"env", "network"} & flat.keys():
        flat[name] = Path(flat[name]).name if Path(flat[name]).is_absolute() else flat[name]
    flat["wrappers"] = [Path(name).name for name in config.wrappers]
    flat["env_options"] = dict(sorted(config.env_options.items()))
    flat["search"] = " ".join(map(str, search))
    return {name: str(value) for name, value in (flat | fingerprints).items()}


@contextmanager
def open_study(
    name: Path,
    url: URL | None,
    experiment: dict[str, str],
    search: Sequence[Dimension],
    defaults: Settings,
    seed: int,
) -> Iterator[Study]:
    """Without a `url`, the study is in the folder, and one command has it at a time."""
    folder = absolute(name)
    public = _without_secrets(experiment)
    record = {"format": FORMAT, "shared": url is not None, **public}
    _require_same(name, record)
    with ExitStack() as stack:
        storage = None if url is None else stack.enter_context(opened(url))
        make_parent(folder / STUDY)
        with ExitStack() as holding:
            (holding if url else stack).enter_context(locked(name, patience=3))
            replace_file(folder / STUDY, json.dumps(record, indent=2).encode())
        storage = storage or stack.enter_context(opened(local_url(folder)))
        title = _first_format_name(experiment)
        if title not in get_all_study_names(storage):
            title = study_name(public)
        study = Study(storage, title, search, defaults, seed)
        if url is None:  # With the lock held, those are left from a command that was killed.
            study.give_up_running(own_only=False)
        yield study


def _first_format_name(experiment: dict[str, str]) -> str:
    """Return the name that the first release gave this study. It covered the options' secrets, and
    only the outline of each fingerprint."""
    named = dict(experiment)
    for key in fingerprints_in(experiment):
        named[key] = experiment[key].partition(".")[0]
    return study_name(named)


def _without_secrets(record: dict[str, Any]) -> dict[str, Any]:
    """Return an experiment with the secrets taken out of the text of its options."""
    text = str(record.get("env_options"))
    try:
        text = str(redacted(dict(literal(text))))
    except (ValueError, TypeError):  # An infinity prints as a name.
        text = scrubbed(text)
    return record | {"env_options": text}


def _require_same(name: Path, record: dict[str, Any]) -> None:
    folder = absolute(name)
    try:
        stored = dict(json.loads((folder / STUDY).read_bytes()))
    except FileNotFoundError:
        if holds_run(folder) or any((folder / file).exists() for file in (BEST_CONFIG, REPORT)):
            raise InputError(f"{name} holds a run or other results. Name another folder.") from None
        return
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{name} cannot hold a study: {error}. Name another folder.") from None
    if stored.get("format") != FORMAT:
        raise InputError(f"{name} holds a study in a format that is new. Upgrade Upslope.")
    if stored.get("shared") != record["shared"]:
        advice = "Give the same --storage" if stored.get("shared") else "Leave --storage out"
        raise InputError(f"The study in {name} is stored elsewhere. {advice}, or another folder.")
    stored = _without_secrets(stored)
    for key, recorded in fingerprints_in(stored).items():
        if is_same_code(recorded, record.get(key, "none")):
            stored[key] = record[key]
    changes = [
        f"the {key.removesuffix('_source')}'s code has changed"
        if key.endswith("_source")
        else f"{key} was {stored.get(key, 'unset')}, and is now {record.get(key, 'unset')}"
        for key in stored | record
        if stored.get(key) != record.get(key)
    ]
    if changes:
        raise InputError(
            f"{name} holds another study: {'; '.join(changes)}. Their trials cannot be compared, "
            "so undo that, or name another folder."
        )
