"""Turns the edits that a rule offers into patches of the user's own files.

An edit changes the copy of the folder that the script ran in. Its patch makes the same change to
the user's files, and is only a candidate until a rerun has proven it. `UnplacedError` is how any
step says that the edit does not fit this code, which is common and is no failure.
"""

import ast
import textwrap
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from upslope.doctor.edits.doubts import find_unseen_programs
from upslope.doctor.edits.edit import Edit
from upslope.doctor.edits.project import Project
from upslope.doctor.edits.source import Source, UnplacedError
from upslope.doctor.locations import Sources
from upslope.doctor.notebook_patch import patch_notebook
from upslope.doctor.patch import FileChange, Patch, Replacement, apply_replacements, find_hunks
from upslope.doctor.rules import RULES
from upslope.doctor.rules.rule import Fault

_MAX_CANDIDATES = 4
"""The most patches that are kept for one finding, since each costs a rerun."""


class Candidates(NamedTuple):
    """The patches that might repair one finding."""

    patches: list[Patch]
    """The safe ones come first, and within each kind the likeliest."""
    errors: list[str]
    """How the doctor's own code failed, for each edit that crashed."""


def make_candidates(rule: str, fault: Fault, sources: Sources) -> Candidates:
    """Make a patch of each edit that fits the user's code. An edit that crashes spoils no other."""
    offers = list(fault.edits)
    if offer_edits := RULES[rule].offer_edits:
        offers.append(offer_edits(fault))

    patches: list[Patch] = []
    errors: list[str] = []
    for offer in offers:
        with _collecting_errors(errors):  # An offer is a generator, so its code runs in this loop.
            for edit in offer:
                with _collecting_errors(errors):
                    patch = _make_patch(edit, sources)
                    is_duplicate = any(patch.files == earlier.files for earlier in patches)
                    if patch.files and not is_duplicate:
                        patches.append(patch)
    patches.sort(key=lambda patch: patch.risk is not None)
    return Candidates(patches[:_MAX_CANDIDATES], errors)


@contextmanager
def _collecting_errors(errors: list[str]) -> Iterator[None]:
    """Swallow any exception, and describe it in `errors` unless the edit merely did not fit."""
    try:
        yield
    except UnplacedError:
        pass
    except Exception as error:  # The finding still stands, and so do the other edits.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        description = f"{error!r} in {frame.name} ({Path(frame.filename).name}:{frame.lineno})"
        if description not in errors:
            errors.append(description)


def _make_patch(edit: Edit, sources: Sources) -> Patch:
    """Apply an edit in memory, and judge its risk. The patch is empty if no text changes."""
    files: dict[Path, FileChange] = {}
    preview: list[str] = []
    edited_paths = []
    for source, replacements in _group_replacements(edit).items():
        edited_paths.append(source.path)
        new_text = apply_replacements(source.text, replacements)
        if new_text == source.text:
            continue
        with warnings.catch_warnings(action="ignore"):
            ast.parse(new_text)  # It raises if the edit broke the syntax.

        copied_file = source.path
        if notebook_script := sources.notebook_script_at(source.path):
            copied_file = source.path.with_suffix("")  # From train.ipynb.py to train.ipynb.
            before = copied_file.read_bytes()
            # The cell and line of each line of the script.
            places = notebook_script.notebook.places
            after = patch_notebook(before, source.text, places, replacements)
        else:
            before = source.content
            after = new_text.encode(source.encoding)
        users_file = _find_users_file(copied_file, sources)
        files[users_file] = FileChange(before, after, sources.name_for_user(str(copied_file)))
        preview += _preview_lines(source.text, new_text)
    if not files:
        return Patch()

    project = Project(sources.copy, edited_paths, sources.name_for_user)
    # The risk is a sentence on what the edit may do to code that a rerun does not reach, or None.
    risk = edit.safety.risk_in(project) or find_unseen_programs(project)
    return Patch(files, "\n".join(preview), risk)


def _group_replacements(edit: Edit) -> dict[Source, list[Replacement]]:
    """Sort an edit's changes by file, and by position in each. A repeated change counts once."""
    by_source: dict[Source, list[Replacement]] = {}
    for change in edit.changes:
        replacements = by_source.setdefault(change.source, [])
        replacement = Replacement(change.start, change.end, change.text)
        if replacement not in replacements:
            replacements.append(replacement)
    for replacements in by_source.values():
        replacements.sort()
    return by_source


def _find_users_file(copied_file: Path, sources: Sources) -> Path:
    """Return the user's original of a file in the copy.

    Raises `UnplacedError` for a file that the doctor must leave alone: a library's, one that the
    script wrote, or one in a folder that is linked in.
    """
    if not copied_file.is_relative_to(sources.copy):
        raise UnplacedError
    file = sources.folder / copied_file.relative_to(sources.copy)
    # A link may lead out of the folder. It is followed only for the script that the user named.
    may_edit = file.resolve().is_relative_to(sources.folder) or file == sources.script
    if not (file.is_file() and may_edit):
        raise UnplacedError
    return file


def _preview_lines(old_text: str, new_text: str) -> list[str]:
    """List the removed lines after "-" and the added ones after "+", less their shared indent."""
    preview = []
    for hunk in find_hunks(old_text, new_text):
        code = "\n".join(hunk.old_lines + hunk.new_lines)
        lines = textwrap.dedent(code.expandtabs(4)).split("\n")
        for index, line in enumerate(lines):
            sign = "-" if index < len(hunk.old_lines) else "+"
            preview.append(f"{sign} {line}")
    return preview
