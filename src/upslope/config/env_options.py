"""Env options in files, which must give the env back exactly what it was given.

TOML and JSON have no tuple or None, and an env that compares `position == goal` behaves differently
once `(3, 0)` has become `[3, 0]`. Such a value is stored as `{python = "(3, 0)"}`.
"""

import ast
import re
from contextlib import suppress
from typing import Any

from upslope.credentials import redacted, secret_options
from upslope.errors import InputError

_LITERAL = "python"

AMBIGUOUS_WORDS = {
    "yes": "true",
    "on": "true",
    "no": "false",
    "off": "false",
    "none": "None",
    "null": "None",
}
"""Ambiguous option values. Each may be meant as a value or as text, and any text is truthy."""


def literal(text: str) -> Any:
    """The value of a Python literal. It runs no code, and any other text is a ValueError."""
    try:
        return ast.literal_eval(text)
    except (TypeError, SyntaxError, MemoryError, RecursionError) as error:
        raise ValueError(text) from error


def stored(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options as every file holds them: in plain values, and without their secrets."""
    return encoded(redacted(options))


def encoded(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options in values that JSON and TOML can hold. `restored` is its inverse."""
    return {
        name: value if _is_plain(value) and not _is_literal(value) else {_LITERAL: repr(value)}
        for name, value in options.items()
    }


def restored(options: dict[str, Any]) -> dict[str, Any]:
    try:
        return {
            name: literal(value[_LITERAL]) if _is_literal(value) else value
            for name, value in options.items()
        }
    except ValueError as error:
        raise InputError(
            f'An env option is not a Python literal, such as "(3, 0)" or "None": {error!s:.100}'
        ) from error


def can_store(options: dict[str, Any]) -> bool:
    try:
        return restored(encoded(options)) == options
    except InputError:
        return False


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_plain, value))
    return type(value) in (bool, int, str) or isinstance(value, float)


def _is_literal(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == [_LITERAL]


def as_flags(options: dict[str, Any]) -> list[str] | None:
    """Return the `--env-option` flags that give these options, without their secrets. Returns None
    if one is not a Python literal."""
    if not can_store(options):
        return None
    flags = []
    secrets = secret_options(options)
    for name, value in options.items():
        if name not in secrets:
            is_bare = isinstance(value, str) and _reads_as_text(value)
            flags += ["--env-option", f"{name}={value if is_bare else repr(value)}"]
    return flags + secret_flags(options)


def secret_flags(options: dict[str, Any]) -> list[str]:
    """Return the flags that a suggested command needs for the options that are not stored."""
    flags = []
    for name in secret_options(options):
        flags += ["--env-option", f"{name}=..."]
    return flags


def _reads_as_text(text: str) -> bool:
    with suppress(ValueError):
        literal(text)
        return False
    is_word = text.lower() in ("true", "false", *AMBIGUOUS_WORDS)
    return not is_word and bool(re.fullmatch(r"[\w./-]+", text))
