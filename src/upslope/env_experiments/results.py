"""How a rule ends: with a fault, a pass or a skip. The rules for scripts use these too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterator, Literal, Sequence, Tuple, Union

Site = Tuple[str, int]
Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Fault:
    message: str
    measured: str
    """The evidence as a sentence."""
    evidence: dict[str, Any]
    sites: Sequence[Site | None]
    """Likeliest first. Those close to the first are shown with it."""
    severity: Severity = "error"
    fix: str | None = None
    """In place of the rule's own."""
    around: bool = False
    """Show the neighbouring lines too, for a fault in how a sum is started or finished."""
    caused_by: tuple[str, ...] = ()
    """Rules that would explain this fault, if they fire."""
    only_if_unexplained: bool = False
    """Report it only if none of those fires: it would be the same fault under another name."""
    last_resort: bool = False
    """Report it only if no error was found."""
    edits: Sequence[Iterator[Any]] = ()
    """Offers of a repair, from the functions in `doctor/edits`. The likeliest comes first."""


@dataclass(frozen=True)
class Pass:
    measured: str
    """What was seen to hold, as a sentence."""
    evidence: dict[str, Any]


@dataclass(frozen=True)
class Skip:
    why: str
    applies: bool = True
    """False where there is no such part, as REINFORCE has no clip."""


Result = Union[Pass, Fault, Skip]


@dataclass(frozen=True)
class Page:
    """What `upslope explain` says of a rule."""

    summary: str
    verified: str
    """What holds if the check passes."""
    measures: str
    why: str
    fix: str
    bad: str
    good: str


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str]) -> str:
    """As in "`self.x`, `self.y` and 2 more"."""
    words = [f"`{name}`" for name in names[:3]] + [f"{len(names) - 3} more"] * (len(names) > 3)
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
