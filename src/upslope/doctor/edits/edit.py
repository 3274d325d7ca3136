"""An edit to a user's script, and whether it is safe for the code that a rerun does not reach."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from upslope.doctor.edits.changes import Change
from upslope.doctor.edits.project import Project

Doubt = Callable[[Project], str | None]
"""Searches the user's code for one way in which an edit could harm it.

It returns a sentence for the user about what it has found, or None if it has found nothing.
"""


class Safe:
    """Marks an edit that `--fix` may apply, unless one of the given doubts finds a risk."""

    def __init__(self, *doubts: Doubt) -> None:
        self._doubts = doubts

    def risk_in(self, project: Project) -> str | None:
        """Return the first risk that a doubt finds in the user's code, or None if none does."""
        for doubt in self._doubts:
            if risk := doubt(project):
                return risk
        return None


@dataclass(frozen=True)
class Unsafe:
    """Marks an edit that is shown as a suggestion, with its risk, and is never applied."""

    risk: str

    def risk_in(self, project: Project) -> str:
        """Return the risk, which is the same whatever the user's code is."""
        return self.risk


Safety = Safe | Unsafe

_UNSAFE_BY_DEFAULT = Unsafe("Other code may rely on what it changes.")


@dataclass(frozen=True)
class Edit:
    """One guess at a repair: changes to the text that are made together or not at all."""

    changes: list[Change]
    safety: Safety = _UNSAFE_BY_DEFAULT
    """A function that offers a `Safe` edit says in its docstring when the edit is safe."""


Edits = Iterator[Edit]
"""What a rule offers for a fault: alternative edits, the likeliest first."""
