"""Turns the edits that a rule offers into patches of the user's own files."""

import ast
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from asttokens.util import replace

from upslope.doctor.edits.env_loop import reset_attributes
from upslope.doctor.edits.source import Edit, Source
from upslope.doctor.locations import Sources
from upslope.doctor.patch import Patch, Version, changed_lines, patched_notebook
from upslope.doctor.rules.rule import Fault

MAX_CANDIDATES = 4
"""For one finding. Each costs a rerun."""


def candidates(rule: str, fault: Fault, sources: Sources) -> list[Patch]:
    """An offer that fails on code in an unforeseen form is dropped, and the others still count."""
    offers = list(fault.edits)
    if rule == "incomplete-reset":  # Its experiment runs in the user's Python, and cannot edit.
        offers.append(reset_attributes(fault.sites, fault.evidence.get("attributes", ())))
    patches: list[Patch] = []
    for offer in offers:
        with suppress(Exception):
            for edit in offer:
                with suppress(LookupError, SyntaxError, UnicodeError):
                    if (patch := _patch_of(edit, sources)).files and patch not in patches:
                        patches.append(patch)
    return patches[:MAX_CANDIDATES]


def _patch_of(edit: Edit, sources: Sources) -> Patch:
    files, preview = {}, list[str]()
    for source in dict.fromkeys(change.source for change in edit):
        changes = sorted({change[1:] for change in edit if change.source is source})
        text = replace(source.text, changes)
        if text == source.text:
            continue
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
        copy, before, after = source.path, source.content, text.encode(source.encoding)
        if sources.notebook and copy == sources.notebook[0]:
            before = (copy := copy.with_suffix("")).read_bytes()
            after = patched_notebook(before, sources.notebook[1].places, source.text, changes)
        files[_own_file(copy, sources)] = Version(before, after, sources.shown(str(copy)))
        preview += _preview(source, text)
    return Patch(files, "\n".join(preview))


def _own_file(copy: Path, sources: Sources) -> Path:
    """Not a library's, not one that the script wrote, and not one in a folder that is linked in."""
    if not copy.is_relative_to(sources.copy):
        raise LookupError
    file = sources.folder / copy.relative_to(sources.copy)
    is_inside = file.resolve().is_relative_to(sources.folder) or file == sources.script
    if not (file.is_file() and is_inside):
        raise LookupError
    return file


def _preview(source: Source, text: str) -> Iterator[str]:
    for _, old, new in changed_lines(source.text, text):
        lines = textwrap.dedent("\n".join([*old, *new]).expandtabs(4)).split("\n")
        yield from (f"{'-+'[index >= len(old)]} {line}" for index, line in enumerate(lines))
