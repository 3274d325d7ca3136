"""Reads and writes config files. A run's own `settings.toml` is one.

Settings stand at the top of the file. Tables may follow: `[env_options]`, `[eval_env_options]` and
`[versions]`, which records the libraries that made a run and a *fingerprint*, or hash, of the
user's own code.
"""

import tomllib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import tomli_w

from upslope.config.algorithms import GePPO
from upslope.config.env_options import restored, stored
from upslope.config.run import RunConfig, names_a_rule
from upslope.config.validation import has_thousands_dot
from upslope.errors import InputError

FORMAT = 4
"""The newest format of a run folder, apart from its policy files, which carry their own number.
Settings are written in the oldest format that can hold them."""

NEW_IN_FORMAT_4 = ("std_floor", "exploration")
"""Settings that older formats lack. In such a file, they are 0."""

MAX_BYTES = 1_000_000

# The keys of the fingerprints in `[versions]`.
ENV_SOURCE = "env_source"
NETWORK_SOURCE = "network_source"


def read_config(path: Path) -> dict[str, Any]:
    """Return the file's settings, in the flat form that `RunConfig.from_flat` validates."""
    settings = _read_settings(path)
    settings.pop("versions", None)
    file_format = settings.pop("format", FORMAT)
    _check_format(path, file_format)
    if file_format < 4:
        settings.setdefault("std_floor", 0.0)
    for name, value in settings.items():
        is_table = isinstance(value, dict)
        should_be_table = name in ("env_options", "eval_env_options")
        if is_table != should_be_table:
            raise InputError(
                f"In {path}, {name} has the wrong form. Settings stand at the top of the file, "
                "under no heading; only the env's options follow one, [env_options] or "
                "[eval_env_options]."
            )
    settings["env_options"] = restored(settings.get("env_options", {}))
    if "eval_env_options" in settings:
        settings["eval_env_options"] = restored(settings["eval_env_options"])
    return settings


def read_versions(path: Path) -> dict[str, Any]:
    """Return the file's `[versions]` table, or an empty one if it has none."""
    table = _parse(path, _read_text(path)).get("versions")
    if not isinstance(table, dict):
        return {}
    return table


def fingerprints_in(versions: dict[str, Any]) -> dict[str, str]:
    """Pick the fingerprints of the user's env and network out of a `[versions]` table."""
    fingerprints = {}
    for key in ENV_SOURCE, NETWORK_SOURCE:
        if key in versions:
            fingerprints[key] = str(versions[key])
    return fingerprints


def config_text(
    config: RunConfig,
    given_only: bool = False,
    fingerprints: dict[str, str] | None = None,
    heading: str = "To repeat this run: upslope train --config settings.toml",
) -> str:
    """Write the config as TOML, under a comment that holds the `heading`.

    `given_only` leaves out the settings that the user did not give, since a policy named as `init`
    may yet replace their defaults.
    """
    if config.env is None:
        heading = "The env, or an option of it, was a Python object: name an env to use this file."
    settings = config.flat()
    if given_only:
        given = config.model_fields_set | config.algorithm.model_fields_set
        settings = {name: value for name, value in settings.items() if name in given}

    file_format = _oldest_format_for(config)
    if file_format < 4:
        for name in NEW_IN_FORMAT_4:
            settings.pop(name, None)
    if file_format == 1:
        # Format 1 has neither `metric` nor `recurrent`, and both have their defaults here. But if
        # the user gave `recurrent = false`, that stays, to be checked against the `init` policy.
        settings.pop("metric", None)
        if not given_only:
            del settings["recurrent"]

    document = {"format": file_format, **settings}
    document["env_options"] = stored(config.env_options)
    if config.eval_env_options is not None:
        document["eval_env_options"] = stored(config.eval_env_options)
    document["versions"] = versions() | (fingerprints or {})
    return f"# {heading}\n{tomli_w.dumps(document)}"


@cache
def versions() -> dict[str, str]:
    """Return the versions of those libraries that bear on a run's numbers and are installed."""
    installed = {}
    for name in "upslope", "torch", "gymnasium", "numpy", "numba":
        with suppress(PackageNotFoundError):
            installed[name] = version(name)
    return installed


def _oldest_format_for(config: RunConfig) -> int:
    """Return the oldest format that can hold the config, so that older releases can read it."""
    uses_new_setting = any(getattr(config.algorithm, name, 0) for name in NEW_IN_FORMAT_4)
    if uses_new_setting or isinstance(config.algorithm, GePPO):
        return 4
    if config.has_eval_env or names_a_rule(config.init):
        return 3
    if config.wrappers or config.algorithm.recurrent or config.has_goal:
        return 2
    return 1


def _check_format(path: Path, file_format: object) -> None:
    """Raise `InputError` unless this release can read files of that format."""
    if file_format in range(1, FORMAT + 1):
        return
    advice = "Upgrade Upslope." if isinstance(file_format, int) else "Write it as a bare number."
    raise InputError(
        f"{path} has format {file_format!r}, and this Upslope reads up to {FORMAT}. {advice}"
    )


def _read_settings(path: Path) -> dict[str, Any]:
    """Return all that the file holds, with a key such as `Max-Grad-Norm` as `max_grad_norm`."""
    text = _read_text(path)  # Only once, since the file may be a pipe.
    # A second parse keeps each float as the text that was typed, to tell `1.000` from `1.0`.
    as_typed = _parse(path, text, parse_float=str)
    settings: dict[str, Any] = {}
    for key, value in _parse(path, text).items():
        if isinstance(value, float) and has_thousands_dot(as_typed[key]):
            value = as_typed[key]  # It stays text, so that `steps = 1.000` is refused.
        name = key.casefold().replace("-", "_")
        if name in settings:
            raise InputError(f"{path} sets {name} twice, in two spellings. Remove one.")
        settings[name] = value
    return settings


def _read_text(path: Path) -> str:
    """Return the file's text. Raises `InputError` if it is unreadable, not UTF-8 or too large."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"The config file {path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if len(text) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config file.")
    return text


def _parse(path: Path, text: str, parse_float: Callable[[str], Any] = float) -> dict[str, Any]:
    """Parse the text as TOML. `path` only names the file in an error."""
    try:
        return tomllib.loads(text, parse_float=parse_float)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write a setting on each line, as in lr = 3e-4 or "
            'env = "CartPole-v1".'
        ) from error
