"""What a rule is: what it needs, its check, and its explanation."""

from collections.abc import Callable, Sequence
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
    only_if_unexplained: bool = False
    """Report it only if none of those fires: it would be the same fault under another name."""
    last_resort: bool = False
    """Report it only if no error was found."""


@dataclass(frozen=True)
class Pass:
    measured: str
    """What was seen to hold, as a sentence."""
    evidence: dict[str, Any]


@dataclass(frozen=True)
class Skip:
    why: str
    applies: bool = True
    """False where the script has no such part, as REINFORCE has no clip."""


Result = Pass | Fault | Skip
Need = Callable[[Facts], Skip | None]


@dataclass(frozen=True, kw_only=True)
class Rule:
    name: str
    family: str
    tier: Literal["general", "sampling", "returns", "env", "progress"]
    """Those of the general tier run on any PyTorch training."""
    needs: tuple[Need, ...]
    """From `needs.py`. The check runs only if all of them are met."""
    summary: str
    verified: str
    """What holds if the check passes."""
    measures: str
    why: str
    fix: str
    bad: str
    good: str
    check: Callable[[Facts], Result]

    def run(self, facts: Facts) -> Result:
        unmet = (skip for need in self.needs if (skip := need(facts)))
        return next(unmet, None) or self.check(facts)
