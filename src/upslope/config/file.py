"""Config files. A run's own `settings.toml` is one."""

import tomllib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import tomli_w

from upslope.config.env_options import restored, stored
from upslope.config.run import RunConfig
from upslope.config.validation import has_thousands_dot
from upslope.errors import InputError

FORMAT = 2
"""The newest of a run folder, apart from its policy files, which carry their own. Settings that
format 1 can hold are still written in it."""

MAX_BYTES = 1_000_000

ENV_SOURCE, NETWORK_SOURCE = "env_source", "network_source"
"""Under `[versions]`: the fingerprints of the user's own code."""


def read_versions(path: Path) -> dict[str, Any]:
    """Of the packages and of the user's code that made a run."""
    table = _parse(path, _read_text(path)).get("versions")
    return table if isinstance(table, dict) else {}


def fingerprints_in(versions: dict[str, Any]) -> dict[str, str]:
    return {name: str(versions[name]) for name in (ENV_SOURCE, NETWORK_SOURCE) if name in versions}


def read_config(path: Path) -> dict[str, Any]:
    """The file's settings, in the flat form that `RunConfig.from_flat` validates."""
    settings: dict[str, Any] = {}
    text = _read_text(path)  # Only once, since it may be a pipe.
    typed = _parse(path, text, parse_float=str)
    for key, value in _parse(path, text).items():
        if isinstance(value, float) and has_thousands_dot(typed[key]):
            value = typed[key]  # As text, so that a count such as `steps = 1.000` is refused.
        name = key.casefold().replace("-", "_")
        if name in settings:
            raise InputError(f"{path} sets {name} twice, in two spellings. Remove one.")
        settings[name] = value
    settings.pop("versions", None)
    if (number := settings.pop("format", FORMAT)) not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format {number!r}, and this Upslope reads up to {FORMAT}. "
            + ("Upgrade Upslope." if isinstance(number, int) else "Write it as a bare number.")
        )
    for name, value in settings.items():
        if isinstance(value, dict) != (name == "env_options"):
            raise InputError(
                f"In {path}, {name} has the wrong form. Settings stand at the top of the file, "
                "under no heading; only the env's options follow one, [env_options]."
            )
    return settings | {"env_options": restored(settings.get("env_options", {}))}


def config_text(
    config: RunConfig,
    given_only: bool = False,
    fingerprints: dict[str, str] | None = None,
    heading: str = "To repeat this run: upslope train --config settings.toml",
) -> str:
    """`given_only` leaves out defaults, which an `init` may yet replace."""
    if config.env is None:
        heading = "The env, or an option of it, was a Python object: name an env to use this file."
    given = config.model_fields_set | config.algorithm.model_fields_set
    flat = {name: value for name, value in config.flat().items() if name in given or not given_only}
    tables = {
        "env_options": stored(config.env_options),
        "versions": versions() | (fingerprints or {}),
    }
    number = 2 if config.wrappers or config.algorithm.recurrent or config.has_goal else 1
    if number == 1:
        flat.pop("metric", None)
    if number == 1 and not given_only:  # A given `false` still has to agree with an `init`.
        del flat["recurrent"]
    return f"# {heading}\n" + tomli_w.dumps({"format": number, **flat, **tables})


@cache
def versions() -> dict[str, str]:
    """Return the versions of those libraries that bear on a run's numbers and are installed."""
    installed = {}
    for name in "upslope", "torch", "gymnasium", "numpy", "numba":
        with suppress(PackageNotFoundError):
            installed[name] = version(name)
    return installed


def _read_text(path: Path) -> str:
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
    try:
        return tomllib.loads(text, parse_float=parse_float)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write a setting on each line, as in lr = 3e-4 or "
            'env = "CartPole-v1".'
        ) from error
