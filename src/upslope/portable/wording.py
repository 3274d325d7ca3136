"""Counts and lists, as messages write them."""

from __future__ import annotations

from typing import Sequence

_MAX_LISTED = 3


def counted(count: float, noun: str, plural: str | None = None) -> str:
    """Write a count with its noun, as in "1 run", "1,200 runs" and "2.5 runs"."""
    if count != 1:
        noun = plural or f"{noun}s"
    if count == round(count):
        return f"{round(count):,} {noun}"
    return f"{count:g} {noun}"


def listed(names: Sequence[str]) -> str:
    """Write names from the user's code, as in "`x` and `y`" or "`x`, `y`, `z` and 2 more"."""
    words = [f"`{name}`" for name in names[:_MAX_LISTED]]
    if len(names) > _MAX_LISTED:
        words.append(f"{len(names) - _MAX_LISTED} more")
    if len(words) == 1:
        return words[0]
    return f"{', '.join(words[:-1])} and {words[-1]}"
