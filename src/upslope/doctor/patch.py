"""A patch: new contents for some of the user's files, and the diff that shows them."""

import difflib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from asttokens.util import replace

_NO_NEWLINE = b"\n\\ No newline at end of file\n"


@dataclass(frozen=True)
class FileChange:
    """One file's whole content, before and after a patch."""

    before: bytes
    after: bytes
    name: str
    """How the user would name the file."""

    def diff(self) -> bytes:
        """Return the unified diff, in the file's own encoding and line endings."""
        name = os.fsencode(self.name)
        if b" " in name:
            name += b"\t"  # So that the `patch` program reads the name whole.
        old_lines = _split_after_newlines(self.before)
        new_lines = _split_after_newlines(self.after)
        lines = []
        for line in difflib.diff_bytes(difflib.unified_diff, old_lines, new_lines, name, name):
            lines.append(line)
            if not line.endswith(b"\n"):
                lines.append(_NO_NEWLINE)
        return b"".join(lines)


@dataclass(frozen=True)
class Patch:
    """Changes to the user's files, by path. With no arguments, it changes nothing."""

    files: dict[Path, FileChange] = field(default_factory=dict)
    preview: str = ""
    """The changed lines, for a report."""
    risk: str | None = None
    """What it may do to code that a rerun does not reach. With one, it is only a suggestion."""

    @property
    def contents(self) -> dict[Path, bytes]:
        """Return what each patched file holds afterwards."""
        return {path: version.after for path, version in self.files.items()}

    def then(self, later: "Patch") -> "Patch":
        """Combine this patch with a later one, which was made for the files as patched."""
        files = dict(self.files)
        for path, version in later.files.items():
            first_version = self.files.get(path, version)
            files[path] = FileChange(first_version.before, version.after, version.name)
        return Patch(files, risk=self.risk or later.risk)

    def since(self, earlier: "Patch") -> "Patch":
        """Keep only what this adds to an earlier patch that it was built on."""
        files = {}
        for path, version in self.files.items():
            before = earlier.contents.get(path, version.before)
            if before != version.after:
                files[path] = FileChange(before, version.after, version.name)
        return Patch(files, risk=self.risk)

    def diff(self) -> bytes:
        """Return the unified diff of all the files, byte for byte as `patch -p0` needs it."""
        diff = b""
        for version in self.files.values():
            diff += version.diff()
        return diff

    def __str__(self) -> str:
        """Return the diff for people to read, with plain line endings and no tabs."""
        diff = self.diff().decode(errors="replace")
        return diff.replace("\r\n", "\n").expandtabs(4).rstrip("\n")


def _split_after_newlines(content: bytes) -> list[bytes]:
    """Split into lines that keep their endings. A lone carriage return does not end a line."""
    return re.findall(rb"[^\n]*\n|[^\n]+", content)


class Replacement(NamedTuple):
    """Says to put `text` in place of the characters from `start` up to `end`."""

    start: int
    end: int
    text: str


def apply_replacements(text: str, replacements: list[Replacement]) -> str:
    """Make all the replacements at once, so that each one's positions are those of the old text."""
    return str(replace(text, list(replacements)))


class Hunk(NamedTuple):
    """A stretch of lines that differs between two texts."""

    start: int
    """Where it begins in the old text, counting lines from 0."""
    old_lines: list[str]
    new_lines: list[str]


def find_hunks(before: str, after: str) -> list[Hunk]:
    """List the stretches of lines in which two texts differ, from top to bottom."""
    old_lines = re.split(r"\r?\n", before)
    new_lines = re.split(r"\r?\n", after)
    matcher = difflib.SequenceMatcher(None, old_lines, new_lines, autojunk=False)
    hunks = []
    for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if kind != "equal":
            hunk = Hunk(old_start, old_lines[old_start:old_end], new_lines[new_start:new_end])
            hunks.append(hunk)
    return hunks
