"""A study's folder, whose `study.json` says which experiment it belongs to.

An *experiment* is all that trials must share for their scores to be comparable: the fixed settings,
the search, and *fingerprints*, or hashes, of the user's code. It is a dict of texts.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from optuna import get_all_study_names
from optuna.storages import RDBStorage
from sqlalchemy import URL

from upslope.config.env_options import literal
from upslope.config.file import NEW_IN_FORMAT_4, fingerprints_in
from upslope.config.run import RunConfig, names_a_rule
from upslope.credentials import redacted, scrubbed
from upslope.envs.state.fingerprint import is_same_code
from upslope.errors import InputError
from upslope.files import absolute, make_parent, replace_file
from upslope.storage.folder import REPORT, holds_run, locked, policy_file
from upslope.tuning.database import local_url, open_database
from upslope.tuning.results import BEST_CONFIG
from upslope.tuning.search import Dimension, Settings
from upslope.tuning.study import Study

STUDY = "study.json"
FORMAT = 1

_MAY_DIFFER = ("stop_at", "eval_every", "device", "backend", "env_workers", "ranks")
"""Settings that may differ between the commands of one study."""

_LOCK_SECONDS = 3
"""How long to wait for another command to let go of the folder."""

_HASH_DIGITS = 12


def experiment_of(
    config: RunConfig, fingerprints: dict[str, str], search: Sequence[Dimension]
) -> dict[str, str]:
    """Describe the experiment in a way that is the same on every machine. A file of code counts by
    its name and not its folder, and a policy to start from counts by its content."""
    experiment = config.flat()
    for name in _MAY_DIFFER:
        experiment.pop(name, None)
    # At their defaults these are left out, so that a study which predates them can go on.
    for name, field in type(config.algorithm).model_fields.items():
        if name in NEW_IN_FORMAT_4 and experiment[name] == field.default:
            del experiment[name]
    if config.init is not None and not names_a_rule(config.init):
        experiment["init"] = _short_hash(policy_file(Path(config.init)).read_bytes())
    for name in "env", "eval_env", "network", "init":
        if name in experiment and Path(experiment[name]).is_absolute():
            experiment[name] = Path(experiment[name]).name
    experiment["wrappers"] = [Path(wrapper).name for wrapper in config.wrappers]
    experiment["env_options"] = dict(sorted(config.env_options.items()))
    if config.eval_env_options is not None:
        experiment["eval_env_options"] = redacted(dict(sorted(config.eval_env_options.items())))
    experiment["search"] = " ".join(map(str, search))
    experiment.update(fingerprints)
    return {name: str(value) for name, value in experiment.items()}


@contextmanager
def open_study(
    folder: Path,
    url: URL | None,
    experiment: dict[str, str],
    search: Sequence[Dimension],
    defaults: Settings,
    seed: int,
) -> Iterator[Study]:
    """Open the experiment's study, or start it. Refuses a folder that holds anything else.

    With a `url`, the study is in that database, and commands may share it. Without one, it is in a
    file in the folder, which one command holds at a time.
    """
    record = {"format": FORMAT, "shared": url is not None, **_without_secrets(experiment)}
    _check_folder(folder, record)
    with ExitStack() as stack:
        if url is None:
            make_parent(absolute(folder) / STUDY)
            stack.enter_context(locked(folder, patience=_LOCK_SECONDS))
            _write_record(folder, record)
            storage = stack.enter_context(open_database(local_url(absolute(folder))))
        else:
            # The database goes first, so that nothing is written if it cannot be opened.
            storage = stack.enter_context(open_database(url))
            make_parent(absolute(folder) / STUDY)
            with locked(folder, patience=_LOCK_SECONDS):
                _write_record(folder, record)

        study = Study(storage, _find_study_name(storage, experiment), search, defaults, seed)
        if url is None:
            # This command holds the folder's lock, so no other is running. Any trial that is marked
            # as running was left behind by a command that was killed.
            study.give_up_all_running()
        yield study


def _write_record(folder: Path, record: dict[str, Any]) -> None:
    replace_file(absolute(folder) / STUDY, json.dumps(record, indent=2).encode())


def _find_study_name(storage: RDBStorage, experiment: dict[str, str]) -> str:
    """Return the name of the experiment's study in the database, which is a hash of the experiment.

    Upslope's first release hashed a slightly different form: it kept the secrets in the env
    options, and its fingerprints were only the part before the dot of today's. If the database has
    a study under that older name, it is used, so that the study can go on.
    """
    as_in_first_release = dict(experiment)
    for key, fingerprint in fingerprints_in(experiment).items():
        as_in_first_release[key] = fingerprint.partition(".")[0]
    first_release_name = _study_name(as_in_first_release)
    if first_release_name in get_all_study_names(storage):
        return first_release_name
    return _study_name(_without_secrets(experiment))


def _study_name(experiment: dict[str, str]) -> str:
    """Name a study by a hash, so that equal experiments share one, and others never do."""
    return "upslope-" + _short_hash(json.dumps(experiment, sort_keys=True).encode())


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_HASH_DIGITS]


def _without_secrets(experiment: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the experiment with the secrets removed from its `env_options`.

    That entry is the text of a dict. It is parsed, redacted, and turned back into text. If it
    cannot be parsed, the secrets are searched for in the text itself.
    """
    text = str(experiment.get("env_options"))
    try:
        text = str(redacted(dict(literal(text))))
    except (ValueError, TypeError):  # An infinity prints as a name, which is no literal.
        text = scrubbed(text)
    return experiment | {"env_options": text}


def _check_folder(folder: Path, record: dict[str, Any]) -> None:
    """Raise `InputError` unless the folder is free, or its `study.json` agrees with the record."""
    stored = _read_record(folder)
    if stored is None:
        path = absolute(folder)
        if holds_run(path) or (path / BEST_CONFIG).exists() or (path / REPORT).exists():
            raise InputError(f"{folder} holds a run or other results. Name another folder.")
        return
    if stored.get("format") != FORMAT:
        raise InputError(f"{folder} holds a study in a format that is new. Upgrade Upslope.")
    if stored.get("shared") != record["shared"]:
        advice = "Give the same --storage" if stored.get("shared") else "Leave --storage out"
        raise InputError(f"The study in {folder} is stored elsewhere. {advice}, or another folder.")
    changes = _describe_changes(_without_secrets(stored), record)
    if changes:
        raise InputError(
            f"{folder} holds another study: {'; '.join(changes)}. Their trials cannot be compared, "
            "so undo that, or name another folder."
        )


def _read_record(folder: Path) -> dict[str, Any] | None:
    """Return the content of the folder's `study.json`, or None if it has none."""
    try:
        return dict(json.loads((absolute(folder) / STUDY).read_bytes()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{folder} cannot hold a study: {error}. Name another folder.") from None


def _describe_changes(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """List the differences between two records, such as "steps was 600, and is now 700"."""
    stored_fingerprints = fingerprints_in(stored)
    changes = []
    for key in stored | current:
        if stored.get(key) == current.get(key):
            continue
        # An older release recorded a shorter fingerprint, which may still be of the same code.
        fingerprint = stored_fingerprints.get(key)
        if fingerprint is not None and is_same_code(fingerprint, current.get(key, "none")):
            continue
        if key.endswith("_source"):  # The fingerprints are `env_source` and `network_source`.
            changes.append(f"the {key.removesuffix('_source')}'s code has changed")
        else:
            before = stored.get(key, "unset")
            after = current.get(key, "unset")
            changes.append(f"{key} was {before}, and is now {after}")
    return changes
