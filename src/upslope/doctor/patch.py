"""Edits as changes to the user's own files: as a diff, and in a notebook's cells."""

import difflib
import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asttokens.util import replace


@dataclass(frozen=True)
class Version:
    before: bytes
    after: bytes
    name: str
    """How the user would name the file."""


@dataclass(frozen=True)
class Patch:
    files: dict[Path, Version] = field(default_factory=dict)
    preview: str = ""
    """The changed lines, for a report."""
    risk: str | None = None
    """What it may do to code that a rerun does not reach. With one, it is only a suggestion."""

    @property
    def contents(self) -> dict[Path, bytes]:
        return {path: version.after for path, version in self.files.items()}

    def then(self, later: "Patch") -> "Patch":
        files = self.files | {
            path: Version(self.files.get(path, new).before, new.after, new.name)
            for path, new in later.files.items()
        }
        return Patch(files, risk=self.risk or later.risk)

    def since(self, earlier: "Patch") -> "Patch":
        """Keep only what this adds to an earlier patch that it was built on."""
        files = {}
        for path, version in self.files.items():
            before = earlier.contents.get(path, version.before)
            if before != version.after:
                files[path] = Version(before, version.after, version.name)
        return Patch(files, risk=self.risk)

    def diff(self) -> bytes:
        """Unified, in each file's own encoding and line endings, for `patch -p0`."""
        lines = []
        for version in self.files.values():
            name, sides = os.fsencode(version.name), (version.before, version.after)
            name += b"\t" * (b" " in name)  # So that `patch` reads it whole.
            before, after = (re.findall(rb"[^\n]*\n|[^\n]+", side) for side in sides)
            for line in difflib.diff_bytes(difflib.unified_diff, before, after, name, name):
                lines.append(line if line.endswith(b"\n") else line + _NO_NEWLINE)
        return b"".join(lines)

    def __str__(self) -> str:
        """The diff, for reading."""
        diff = self.diff().decode(errors="replace")
        return diff.replace("\r\n", "\n").expandtabs(4).rstrip("\n")


_NO_NEWLINE = b"\n\\ No newline at end of file\n"


def changed_lines(before: str, after: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each stretch's first line, counted from 0, and its old and new lines."""
    old, new = (re.split(r"\r?\n", side) for side in (before, after))
    for kind, i, j, k, m in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind != "equal":
            yield i, old[i:j], new[k:m]


def patched_notebook(
    content: bytes, places: list[tuple[int, int]], script: str, changes: list[tuple[int, int, str]]
) -> bytes | None:
    """Carries changes of the script that was made from a notebook into its cells. The rest of the
    file stays as it is, byte for byte. Returns None for a line that a magic made."""
    encoding = json.detect_encoding(content)
    text, cells = content.decode(encoding), json.loads(content)["cells"]
    lines: dict[int, list[str]] = {}
    for cell, some in itertools.groupby(changes, lambda c: places[script.count("\n", 0, c[0])][0]):
        source = "".join(cells[cell - 1]["source"])
        ending, own = "\r\n" if "\r\n" in source else "\n", re.split(r"\r?\n", source)
        for first, old, new in reversed(list(changed_lines(script, replace(script, list(some))))):
            is_inside = first < len(places) and places[first][0] == cell
            row = places[first][1] - 1 if is_inside else places[first - 1][1]
            if own[row : row + len(old)] != old:
                return None
            own[row : row + len(old)] = new
        lines[cell] = [*(line + ending for line in own[:-1]), own[-1]]
    spans = _source_spans(text, cells)
    dumps = [(*spans[n - 1], _dumped(own, text[slice(*spans[n - 1])])) for n, own in lines.items()]
    return str(replace(text, dumps)).encode(encoding)


def _source_spans(text: str, cells: list[Any]) -> list[tuple[int, int]]:
    """Where each cell's `source` stands in the JSON."""
    spans: list[tuple[int, int]] = []
    for key in re.finditer(r'(?<!\\)"source"\s*:\s*', text):
        value, end = json.JSONDecoder().raw_decode(text, key.end())
        if len(spans) < len(cells) and value == cells[len(spans)]["source"]:
            spans.append((key.end(), end))
    return spans


def _dumped(lines: list[str], old: str) -> str:
    """Laid out as the `old` JSON was."""
    strings = [
        json.dumps(line, ensure_ascii="\\u" in old and old.isascii()) for line in lines if line
    ]
    layout = re.fullmatch(r'(?s)\[(\s*)".*"(\s*)\]', old)
    if layout is None:
        return json.dumps("".join(lines), ensure_ascii=old.isascii())
    comma = "," + (layout[1] or " " * ('", "' in old))
    return f"[{layout[1]}{comma.join(strings)}{layout[2]}]"
