"""An edit, and whether it is safe for the code that a rerun does not reach."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from upslope.doctor.edits.project import Project
from upslope.doctor.edits.source import Change

Doubt = Callable[[Project], str | None]
"""Looks for one way in which an edit could harm other code, and tells of it in a sentence."""


class Safe:
    """`--fix` may apply the edit, unless one of the doubts holds for the user's code."""

    def __init__(self, *unless: Doubt) -> None:
        self._doubts = unless

    def risk_in(self, project: Project) -> str | None:
        for doubt in self._doubts:
            if risk := doubt(project):
                return risk
        return None


@dataclass(frozen=True)
class Unsafe:
    """The edit is shown as a suggestion, and is never applied."""

    risk: str

    def risk_in(self, project: Project) -> str:
        return self.risk


Safety = Safe | Unsafe

_NOT_ARGUED = Unsafe("Other code may rely on what it changes.")


@dataclass(frozen=True)
class Edit:
    changes: list[Change]
    safety: Safety = _NOT_ARGUED
    """A function that offers a `Safe` edit says in its docstring why it is."""


Edits = Iterator[Edit]
