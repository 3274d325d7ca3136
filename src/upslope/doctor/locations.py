"""Turns the lines that a rule names into a short excerpt of the user's own source.

A script runs in a copy of the user's folder, so rules name lines of the copy. A site is such a
line, as `(file, line)`. A span is a stretch of lines, with both of its ends included.
"""

import ast
import linecache
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from upslope.doctor.analysis.trace import Site
from upslope.doctor.findings import Location
from upslope.doctor.supervisor.notebook import Notebook
from upslope.doctor.syntax import holds_line, parse_file

_MAX_EXCERPT_LINES = 8
_MARGINS = (1, 1), (2, 2), (3, 2), (4, 3)
"""The lines to show above and below the marked one, in the order in which they are tried. The
last pair fills an excerpt."""


class NotebookScript(NamedTuple):
    """The script that was made from the user's notebook, and that ran in its place."""

    path: Path
    """Where the script is in the copy: the notebook's path there, with `.py` added."""
    notebook: Notebook
    name: str
    """How the user would name the notebook."""


class _Span(NamedTuple):
    first: int
    last: int


@dataclass(frozen=True)
class Sources:
    """Relates the files in the copy that ran to the user's own files."""

    copy: Path
    folder: Path
    """The user's folder, which was copied."""
    shown_as: Path
    """How the user would name that folder."""
    notebook_script: NotebookScript | None = None
    script: Path | None = None
    """The user's own file that was named."""

    def locate(self, sites: Sequence[Site | None], around: bool) -> Location:
        """Mark the first site, in an excerpt that also holds as many of the others as fit.

        With `around`, any room that is left is filled with the neighbouring lines.
        """
        known_sites = [site for site in sites if site]
        if not known_sites:
            return Location()
        file, focus = known_sites[0]
        tree = parse_file(Path(file))

        wanted = []
        for site_file, line in known_sites:
            if site_file == file:
                wanted.append(_statement_span(tree, line))
        if around:
            wanted += _spans_around(focus)

        # An excerpt stays within one function, and one cell.
        limits = _function_span(tree, focus)
        if notebook_script := self.notebook_script_at(Path(file)):
            limits = _clip(limits, _cell_span(notebook_script.notebook, focus))
        return self._read_location(file, focus, _grow_span(focus, wanted, limits))

    def name_for_user(self, file: str) -> str:
        """Name a file as the user would. A file elsewhere, such as a library's, keeps its path."""
        path = Path(file)
        for root in self.copy, self.folder:
            if path.is_relative_to(root):
                return os.path.normpath(self.shown_as / path.relative_to(root))
        return file

    def notebook_script_at(self, path: Path) -> NotebookScript | None:
        """Return the script that was made from a notebook, if `path` is that script."""
        if self.notebook_script and self.notebook_script.path == path:
            return self.notebook_script
        return None

    def _read_location(self, file: str, focus: int, span: _Span) -> Location:
        """Read a span of a file in the copy, and name and number it as the user knows it."""
        linecache.checkcache(file)
        span = _trim_blank_lines(file, span) or _Span(focus, focus)
        excerpt = [_read_line(file, line) for line in range(span.first, span.last + 1)]

        name = self.name_for_user(file)
        cell = None
        shift = 0  # What turns a line's number in the file into its number in a notebook's cell.
        if notebook_script := self.notebook_script_at(Path(file)):
            place = notebook_script.notebook.places[focus - 1]
            name = notebook_script.name
            cell = place.cell
            shift = place.line - focus
        return Location(
            file=name,
            line=span.first + shift,
            end_line=span.last + shift,
            focus=focus + shift,
            cell=cell,
            excerpt=excerpt,
        )


def _grow_span(focus: int, wanted: list[_Span], limits: _Span) -> _Span:
    """Grow a span from one line to take in each wanted span in turn, unless it gets too long."""
    span = _Span(focus, focus)
    for addition in wanted:
        joined = _Span(min(span.first, addition.first), max(span.last, addition.last))
        joined = _clip(joined, limits)
        fits = joined.last - joined.first < _MAX_EXCERPT_LINES
        adds_lines = joined.first < span.first or joined.last > span.last
        if fits and adds_lines:
            span = joined
    return span


def _clip(span: _Span, limits: _Span) -> _Span:
    """Return the part of a span that lies within the limits."""
    return _Span(max(span.first, limits.first), min(span.last, limits.last))


def _spans_around(focus: int) -> list[_Span]:
    """List ever wider spans about a line, and then single lines to fill what room they leave."""
    spans = []
    for above, below in _MARGINS:
        spans.append(_Span(focus - above, focus + below))
    for distance in range(1, _MAX_EXCERPT_LINES):
        spans.append(_Span(focus - distance, focus - distance))
        spans.append(_Span(focus + distance, focus + distance))
    return spans


def _statement_span(tree: ast.Module, line: int) -> _Span:
    """Find the whole statement at a line. The head of a block, such as `if x:`, is one line."""
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt) and not hasattr(node, "body") and holds_line(node, line):
            return _Span(node.lineno, node.end_lineno or line)
    return _Span(line, line)


def _function_span(tree: ast.Module, line: int) -> _Span:
    """Find the innermost function that holds a line, or else return the whole file."""
    last_line = line
    for statement in tree.body:
        last_line = max(last_line, statement.end_lineno or 0)
    span = _Span(1, last_line)
    for node in ast.walk(tree):  # It reaches outer functions before inner ones.
        if isinstance(node, ast.FunctionDef) and holds_line(node, line):
            span = _Span(node.lineno, node.end_lineno or line)
    return span


def _cell_span(notebook: Notebook, line: int) -> _Span:
    """Find the lines of a notebook's script that come from the same cell as this one."""
    cell = notebook.places[line - 1].cell
    lines = []
    for number, place in enumerate(notebook.places, 1):
        if place.cell == cell and number > 1:  # The first line is the doctor's own prelude.
            lines.append(number)
    return _Span(lines[0], lines[-1])


def _trim_blank_lines(file: str, span: _Span) -> _Span | None:
    """Drop the blank lines at both ends of a span. Return None if all of it is blank."""
    first = span.first
    last = span.last
    while first <= last and not _read_line(file, first):
        first += 1
    if first > last:
        return None
    while not _read_line(file, last):
        last -= 1
    return _Span(first, last)


def _read_line(file: str, line: int) -> str:
    return linecache.getline(file, line).rstrip()
