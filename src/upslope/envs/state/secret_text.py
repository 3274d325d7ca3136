"""Finds the keys and passwords that an env holds, so that no checkpoint holds them."""

from collections import deque
from itertools import islice
from typing import Any, NamedTuple

from upslope.credentials import redacted, scrubbed

_MIN_SECRET_LENGTH = 6
_MAX_VALUES = 500
"""This many values of one attribute are searched. A larger one holds data, not settings."""


class _Candidate(NamedTuple):
    """A value somewhere inside an attribute."""

    place: str
    """The way to it from the attribute, as in `/headers/0`."""
    key: Any
    """The nearest name that it stands under: a dict's key, or else the attribute's name."""
    value: Any


def is_secret(key: Any, text: str) -> bool:
    """Return whether text that stands under an attribute's name, or a dict's key, is a secret."""
    if len(text) < _MIN_SECRET_LENGTH:
        return False
    name = key if isinstance(key, str) else ""
    if name.strip("_") in ("secret", "token") and text.isalpha():
        return False  # The answer of a word game.
    # `redacted` hides an option that is a secret, and `scrubbed` any secret that is already known.
    is_secret_by_name = redacted({name: text})[name] != text
    return bool(is_secret_by_name or scrubbed(text) != text)


def secrets_in(name: str, value: Any) -> dict[str, str]:
    """Return the secrets in the attribute `name` and its containers, by their place in it."""
    if not issubclass(type(value), str | dict | list | tuple | deque):
        return {}
    secrets = {}
    waiting = deque([_Candidate("", name, value)])
    values_left = _MAX_VALUES
    while waiting:
        place, key, item = waiting.popleft()
        kind = type(item)
        if kind is str and is_secret(key, item):
            secrets[place] = item
        elif issubclass(kind, dict):
            for inner_key, inner in islice(item.items(), values_left):
                # A key that is no string may print differently in the next process. The number of
                # values left is the same there, and so names the place instead.
                key_name = inner_key if type(inner_key) is str else values_left
                waiting.append(_Candidate(f"{place}/{key_name}", inner_key, inner))
                values_left -= 1
        elif issubclass(kind, list | tuple | deque):
            for index, inner in enumerate(islice(item, values_left)):
                waiting.append(_Candidate(f"{place}/{index}", key, inner))
                values_left -= 1
    return secrets
