"""Env options in files and on command lines, which must give the env back just what it was given.

TOML and JSON have no tuple or None, and an env that compares `position == goal` behaves differently
once `(3, 0)` has become `[3, 0]`. Such a value is stored *tagged*, as `{python = "(3, 0)"}`.
"""

import ast
import re
from typing import Any

from upslope.credentials import redacted, secret_options
from upslope.errors import InputError

_TAG = "python"

AMBIGUOUS_WORDS = {
    "yes": "true",
    "on": "true",
    "no": "false",
    "off": "false",
    "none": "None",
    "null": "None",
}
"""Words that may be meant as text or as a value, each with that value's proper spelling. A guess
would be dangerous, since the text "off" is truthy."""


def literal(text: str) -> Any:
    """Return the value of a Python literal, running no code. Other text raises `ValueError`."""
    try:
        return ast.literal_eval(text)
    except (TypeError, SyntaxError, MemoryError, RecursionError) as error:
        raise ValueError(text) from error


def stored(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options as every file holds them: in plain values, and without their secrets."""
    return _encode(redacted(options))


def restored(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that were read from a file, with each tagged value as it first was."""
    decoded = dict(options)
    for name, value in options.items():
        if not _is_tagged(value):
            continue
        try:
            decoded[name] = literal(value[_TAG])
        except ValueError as error:
            raise InputError(
                f'An env option is not a Python literal, such as "(3, 0)" or "None": {error!s:.100}'
            ) from error
    return decoded


def can_store(options: dict[str, Any]) -> bool:
    """Return whether the options would come back from a file unchanged, secrets aside."""
    try:
        return restored(_encode(options)) == options
    except InputError:
        return False


def _encode(options: dict[str, Any]) -> dict[str, Any]:
    """Tag each value that JSON or TOML cannot hold, or that would be mistaken for a tagged one."""
    encoded = dict(options)
    for name, value in options.items():
        if not _is_plain(value) or _is_tagged(value):
            encoded[name] = {_TAG: repr(value)}
    return encoded


def _is_plain(value: Any) -> bool:
    """Return whether both JSON and TOML can hold the value as it is."""
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    if type(value) is list:
        return all(_is_plain(item) for item in value)
    return type(value) in (bool, int, str) or isinstance(value, float)


def _is_tagged(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == [_TAG]


def as_flags(options: dict[str, Any]) -> list[str] | None:
    """Return the `--env-option` flags that give these options, with `...` for each secret.

    Returns None if an option is not a Python literal, and so cannot be typed.
    """
    if not can_store(options):
        return None
    secrets = secret_options(options)
    flags = []
    for name, value in options.items():
        if name in secrets:
            continue
        if isinstance(value, str) and _needs_no_quotes(value):
            flags += ["--env-option", f"{name}={value}"]
        else:
            flags += ["--env-option", f"{name}={value!r}"]
    return flags + secret_flags(options)


def secret_flags(options: dict[str, Any], flag: str = "--env-option") -> list[str]:
    """Return `--env-option NAME=...` for each secret option, which the user has to fill in."""
    flags = []
    for name in secret_options(options):
        flags += [flag, f"{name}=..."]
    return flags


def _needs_no_quotes(text: str) -> bool:
    """Return whether `--env-option` would read the bare text as text: `maze`, but not `12`."""
    if text.lower() in ("true", "false") or text.lower() in AMBIGUOUS_WORDS:
        return False
    try:
        literal(text)
    except ValueError:
        return bool(re.fullmatch(r"[\w./-]+", text))
    return False  # It is a Python literal, so without quotes it would be read as that value.
