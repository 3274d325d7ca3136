"""Edits as changes to the user's own files: as a diff, and written to the disk."""

import difflib
import itertools
import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asttokens.util import replace

from upslope.errors import InputError, RunError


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

    @property
    def contents(self) -> dict[Path, bytes]:
        return {path: version.after for path, version in self.files.items()}

    def then(self, later: "Patch") -> "Patch":
        files = self.files | {
            path: Version(self.files.get(path, new).before, new.after, new.name)
            for path, new in later.files.items()
        }
        return Patch(files)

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

    def apply(self) -> list[Path]:
        """Returns where the originals are kept. Nothing is replaced until every file is ready."""
        backups, done = list[Path](), ""
        with ExitStack() as stack:
            try:
                staged = {path: _staged(path, v.after, stack) for path, v in self.files.items()}
                self._require_replaceable()
                backups += (_backed_up(path, v.before) for path, v in self.files.items())
                for path, file in staged.items():
                    file.replace(path.resolve())
                    done += f" {self.files[path].name} is already patched."
            except OSError as error:
                raise RunError(
                    f"The patch cannot be written: {error}.{done} To only print it, use --diff."
                ) from error
        return backups

    def _require_replaceable(self) -> None:
        for path, version in self.files.items():
            if not path.exists() or path.read_bytes() != version.before:
                raise InputError(
                    f"{version.name} has changed since the doctor read it, so nothing was written. "
                    "Run the command again."
                )
            if not path.stat().st_mode & stat.S_IWUSR:
                raise InputError(f"{version.name} is read-only. Make it writable, or use --diff.")


_NO_NEWLINE = b"\n\\ No newline at end of file\n"


def _staged(path: Path, content: bytes, stack: ExitStack) -> Path:
    """Beside the file, or beside what it links to."""
    real = path.resolve()
    descriptor, name = tempfile.mkstemp(prefix=f".{real.name}.", dir=real.parent)
    stack.callback(Path(name).unlink, missing_ok=True)
    _write(descriptor, content)
    with suppress(FileNotFoundError):
        shutil.copymode(real, name)
    return Path(name)


def _backed_up(path: Path, content: bytes) -> Path:
    for number in itertools.count():
        backup = path.with_name(f"{path.name}.orig{f'.{number}' * bool(number)}")
        with suppress(FileExistsError):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            _write(os.open(backup, flags, path.stat().st_mode & 0o777), content)
            break
    return backup


def _write(descriptor: int, content: bytes) -> None:
    with os.fdopen(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(descriptor)


def changed_lines(before: str, after: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each stretch's first line, counted from 0, and its old and new lines."""
    old, new = (re.split(r"\r?\n", side) for side in (before, after))
    for kind, i, j, k, m in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind != "equal":
            yield i, old[i:j], new[k:m]


def patched_notebook(
    content: bytes, places: list[tuple[int, int]], script: str, changes: list[tuple[int, int, str]]
) -> bytes:
    """Carries changes of the script that was made from a notebook into its cells. The rest of the
    file stays as it is, byte for byte. It raises LookupError for a line that a magic made."""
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
                raise LookupError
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
