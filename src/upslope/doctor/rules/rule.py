"""What a rule is: a check from facts to findings, and the explanation that goes with it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.trace import Site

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
    last_resort: bool = False
    """Report it only if no error was found."""


@dataclass(frozen=True)
class Skip:
    why: str


Results = Iterator[Fault | Skip]


@dataclass(frozen=True, kw_only=True)
class Rule:
    name: str
    family: str
    summary: str
    verified: str
    """What holds if the check finds nothing."""
    measures: str
    why: str
    fix: str
    bad: str
    good: str
    check: Callable[[Facts], Results]
    """Only its first result counts."""
