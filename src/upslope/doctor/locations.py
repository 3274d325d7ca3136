"""From the lines that a rule names to a short span of the user's own source."""

import ast
import linecache
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from upslope.doctor.analysis.trace import Site
from upslope.doctor.findings import Location
from upslope.doctor.supervisor.notebook import Notebook
from upslope.doctor.syntax import parsed

MAX_SPAN = 8


@dataclass(frozen=True)
class Sources:
    copy: Path
    folder: Path
    shown_as: Path
    """How the user would name the folder that was copied."""
    notebook: tuple[Path, Notebook, str] | None = None
    """The script that was made from a notebook, the notebook, and its name."""
    script: Path | None = None
    """The user's own file that was named."""

    def locate(self, sites: Sequence[Site | None], around: bool) -> Location:
        known = [site for site in sites if site]
        if not known:
            return Location()
        file, focus = known[0]
        tree = parsed(Path(file))
        low, high = self._limits(file, tree, focus)
        first = last = focus
        spans = [_statement(tree, line) for name, line in known if name == file]
        if around:
            spans += [(focus - n, focus + m) for n, m in [(1, 1), (2, 2), (3, 2), (4, 3)]]
            spans += [(line, line) for n in range(1, MAX_SPAN) for line in (focus - n, focus + n)]
        for start, stop in spans:
            start, stop = max(low, min(first, start)), min(high, max(last, stop))
            if stop - start < MAX_SPAN and (start < first or stop > last):
                first, last = start, stop
        linecache.checkcache(file)
        lines = {n: linecache.getline(file, n).rstrip() for n in range(first, last + 1)}
        written = [n for n, text in lines.items() if text] or [focus]
        first, last = written[0], written[-1]
        excerpt = [lines[n] for n in range(first, last + 1)]
        name, cell, shift = self.shown(file), None, 0
        if self.notebook and Path(file) == self.notebook[0]:
            cell, row = self.notebook[1].places[focus - 1]
            name, shift = self.notebook[2], row - focus
        first, last, focus = first + shift, last + shift, focus + shift
        return Location(
            file=name, line=first, end_line=last, focus=focus, cell=cell, excerpt=excerpt
        )

    def shown(self, file: str) -> str:
        """How the user would name it. A file elsewhere, such as a library's, keeps its path."""
        root = self.copy if Path(file).is_relative_to(self.copy) else self.folder
        if not Path(file).is_relative_to(root):
            return file
        return os.path.normpath(self.shown_as / Path(file).relative_to(root))

    def _limits(self, file: str, tree: ast.Module, line: int) -> tuple[int, int]:
        """A span stays within one function, and one cell."""
        low, high = 1, max([line, *(node.end_lineno or 0 for node in tree.body)])
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.lineno <= line <= (node.end_lineno or 0):
                low, high = node.lineno, node.end_lineno or line
        if self.notebook and Path(file) == self.notebook[0]:
            places = self.notebook[1].places
            same = [
                n for n, (cell, _) in enumerate(places, 1) if cell == places[line - 1][0] and n > 1
            ]
            low, high = max(low, same[0]), min(high, same[-1])
        return low, high


def _statement(tree: ast.Module, line: int) -> tuple[int, int]:
    for node in ast.walk(tree):
        simple = isinstance(node, ast.stmt) and not hasattr(node, "body")
        if simple and isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            return node.lineno, node.end_lineno or line
    return line, line
