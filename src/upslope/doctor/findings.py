"""One finding, and its text in the style of a compiler's."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from upslope.doctor.patch import Patch
from upslope.text import printable

_WIDTH = 96
_MAX_SOURCE_LINE = 200


@dataclass(frozen=True, kw_only=True)
class Location:
    """All of it is None where no line of the user's own is to blame."""

    file: str | None = None
    line: int | None = None
    end_line: int | None = None
    focus: int | None = None
    """The line that is marked."""
    cell: int | None = None
    """In a notebook, lines count from the top of this cell."""
    excerpt: list[str] = field(default_factory=list, repr=False)


@dataclass(frozen=True, kw_only=True)
class Finding(Location):
    rule: str
    severity: str
    message: str
    measured: str
    evidence: dict[str, Any]
    why: str
    fix: str
    caused_by: str | None = None
    patches: list[Patch] = field(default_factory=list, repr=False)
    """Candidates for its repair, the safe ones first. None is proven yet."""
    edit_risk: str | None = None
    """Why `edit` is only a suggestion, if it is."""
    edit_errors: list[str] = field(default_factory=list)
    """How the doctor's own code failed, for each edit that crashed."""

    @property
    def edit(self) -> str | None:
        """The likeliest one's changed lines. A consequence is mended at its cause."""
        return self.patches[0].preview if self.patches and not self.caused_by else None

    def __str__(self) -> str:
        return printable("\n".join(self._lines()))

    def _lines(self) -> Iterator[str]:
        yield f"{self.severity}[{self.rule}]: {self.message}"
        if self.line is not None:
            cell = f", cell {self.cell}, line " if self.cell else ":"
            yield f"    --> {self.file}{cell}{self.focus}"
            source = textwrap.dedent("\n".join(self.excerpt).expandtabs(4))
            for number, line in enumerate(source.split("\n"), self.line):
                margin = ">" if number == self.focus else "|"
                yield f"{number:4} {margin} {line[:_MAX_SOURCE_LINE]}".rstrip()
        if self.caused_by:
            yield f"     = likely a consequence of {self.caused_by}"
        for label, text in ("evidence", self.measured), ("why", self.why), ("fix", self.fix):
            yield labelled(label, text, "     = ")
        if self.edit:
            if self.edit_risk:
                yield "     = suggested edit, which --diff tries by a rerun and --fix never makes:"
            else:
                yield "     = likely edit, which --diff proves by a rerun and --fix applies:"
            yield from (f"       {line[:_MAX_SOURCE_LINE]}" for line in self.edit.split("\n"))
            if self.edit_risk:
                yield labelled("check first", self.edit_risk, "     = ")
        for error in self.edit_errors:
            yield labelled("an edit crashed, which is a bug in Upslope", error, "     = ")


def labelled(label: str, text: str, indent: str = "") -> str:
    """A paragraph with a hanging indent."""
    return textwrap.fill(
        f"{label}: {text}",
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=" " * (len(indent) or 2),
        break_on_hyphens=False,
        break_long_words=False,
    )
