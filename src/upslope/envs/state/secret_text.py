"""Finds the keys and passwords that an env holds, so that no checkpoint does."""

from collections import deque
from itertools import islice
from typing import Any

from upslope.credentials import redacted, scrubbed

_SHORTEST = 6
_MAX_VALUES = 500
"""So many values of one attribute are searched. More are data, and not settings."""


def is_secret(name: Any, text: str) -> bool:
    """Return whether text that stands under an attribute's name, or a dict's key, is a secret."""
    if len(text) < _SHORTEST:
        return False
    name = name if isinstance(name, str) else ""
    if name.strip("_") in ("secret", "token") and text.isalpha():
        return False  # The answer of a word game.
    return bool(redacted({name: text})[name] != text or scrubbed(text) != text)


def secrets_in(name: str, value: Any) -> dict[str, str]:
    """Return the secrets in an attribute and its containers, by their place in it."""
    if not issubclass(type(value), str | dict | list | tuple | deque):
        return {}
    secrets = {}
    waiting: deque[tuple[str, Any, Any]] = deque([("", name, value)])
    room = _MAX_VALUES
    while waiting:
        place, key, item = waiting.popleft()
        kind = type(item)
        if kind is str and is_secret(key, item):
            secrets[place] = item
        elif issubclass(kind, dict):
            for inner_key, inner in islice(item.items(), room):
                shown = inner_key if type(inner_key) is str else room
                waiting.append((f"{place}/{shown}", inner_key, inner))
                room -= 1
        elif issubclass(kind, list | tuple | deque):
            for index, inner in enumerate(islice(item, room)):
                waiting.append((f"{place}/{index}", key, inner))
                room -= 1
    return secrets
