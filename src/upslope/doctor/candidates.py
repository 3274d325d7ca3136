"""Turns the edits that a rule offers into patches of the user's own files."""

import ast
import textwrap
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from asttokens.util import replace

from upslope.doctor.edits.doubts import unseen_programs
from upslope.doctor.edits.edit import Edit
from upslope.doctor.edits.project import Project
from upslope.doctor.edits.source import Source, UnplacedError
from upslope.doctor.locations import Sources
from upslope.doctor.patch import Patch, Version, changed_lines, patched_notebook
from upslope.doctor.rules import RULES
from upslope.doctor.rules.rule import Fault

MAX_CANDIDATES = 4
"""For one finding. Each costs a rerun."""


class Candidates(NamedTuple):
    patches: list[Patch]
    """The safe ones first, and otherwise the likeliest."""
    errors: list[str]
    """How the doctor's own code failed, for each edit that crashed."""


def candidates(rule: str, fault: Fault, sources: Sources) -> Candidates:
    """Make a patch of each edit that knows the code's form. One that crashes spoils no other."""
    offers = list(fault.edits)
    if offer_edits := RULES[rule].offer_edits:
        offers.append(offer_edits(fault))
    patches: list[Patch] = []
    errors: list[str] = []
    for offer in offers:
        with _attempt(errors):
            for edit in offer:
                with _attempt(errors):
                    patch = _patch_of(edit, sources)
                    if patch.files and all(patch.files != other.files for other in patches):
                        patches.append(patch)
    patches.sort(key=lambda patch: patch.risk is not None)
    return Candidates(patches[:MAX_CANDIDATES], list(dict.fromkeys(errors)))


@contextmanager
def _attempt(errors: list[str]) -> Iterator[None]:
    try:
        yield
    except UnplacedError:
        pass
    except Exception as error:  # The finding still stands, and so do the other edits.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        errors.append(f"{error!r} in {frame.name} ({Path(frame.filename).name}:{frame.lineno})")


def _patch_of(edit: Edit, sources: Sources) -> Patch:
    files: dict[Path, Version] = {}
    preview: list[str] = []
    edited = list(dict.fromkeys(change.source for change in edit.changes))
    for source in edited:
        changes = sorted({change[1:] for change in edit.changes if change.source is source})
        text = replace(source.text, changes)
        if text == source.text:
            continue
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
        copy, before = source.path, source.content
        after: bytes | None = text.encode(source.encoding)
        if sources.notebook and copy == sources.notebook[0]:
            copy = copy.with_suffix("")
            before = copy.read_bytes()
            after = patched_notebook(before, sources.notebook[1].places, source.text, changes)
        if after is None:
            raise UnplacedError
        files[_own_file(copy, sources)] = Version(before, after, sources.shown(str(copy)))
        preview += _preview(source, text)
    if not files:
        return Patch()
    project = Project(sources.copy, [source.path for source in edited], sources.shown)
    risk = edit.safety.risk_in(project) or unseen_programs(project)
    return Patch(files, "\n".join(preview), risk)


def _own_file(copy: Path, sources: Sources) -> Path:
    """Not a library's, not one that the script wrote, and not one in a folder that is linked in."""
    if not copy.is_relative_to(sources.copy):
        raise UnplacedError
    file = sources.folder / copy.relative_to(sources.copy)
    is_inside = file.resolve().is_relative_to(sources.folder) or file == sources.script
    if not (file.is_file() and is_inside):
        raise UnplacedError
    return file


def _preview(source: Source, text: str) -> Iterator[str]:
    for _, old, new in changed_lines(source.text, text):
        lines = textwrap.dedent("\n".join([*old, *new]).expandtabs(4)).split("\n")
        yield from (f"{'-+'[index >= len(old)]} {line}" for index, line in enumerate(lines))
