"""Carries an edit of the script that was made from a notebook back into the notebook's cells.

A notebook is a JSON file. It is not parsed and dumped again, since that would change its layout.
Only the `source` values of the edited cells are replaced, and every other byte stays.
"""

import json
import re
from collections import defaultdict

from upslope.doctor.edits.source import UnplacedError
from upslope.doctor.patch import Hunk, Replacement, apply_replacements, find_hunks
from upslope.doctor.supervisor.notebook import CellLine

_SOURCE_KEY = re.compile(r'(?<!\\)"source"\s*:\s*')
_LIST_OF_STRINGS = re.compile(r'(?s)\[(?P<opening>\s*)".*"(?P<closing>\s*)\]')
"""Matches a JSON list, and captures the white space just inside each of its brackets."""


def patch_notebook(
    content: bytes, script: str, places: list[CellLine], replacements: list[Replacement]
) -> bytes:
    """Return a notebook's file with the replacements, which are in its script, made in its cells.

    `places` says where each line of the script came from. Raises `UnplacedError` if an edited line
    is not in its cell, as when it was made from a magic.
    """
    encoding = json.detect_encoding(content)
    json_text = content.decode(encoding)
    sources = [cell["source"] for cell in json.loads(content)["cells"]]
    source_slices = _find_source_slices(json_text, sources)

    replacements_by_cell = defaultdict(list)
    for replacement in replacements:
        line_index = script.count("\n", 0, replacement.start)
        replacements_by_cell[places[line_index].cell].append(replacement)

    json_replacements = []
    for cell, cell_replacements in replacements_by_cell.items():
        hunks = find_hunks(script, apply_replacements(script, cell_replacements))
        cell_index = cell - 1  # Cells are numbered from 1.
        lines = _patch_cell("".join(sources[cell_index]), cell, hunks, places)
        where = source_slices[cell_index]
        new_json = _dump_like(json_text[where], lines)
        json_replacements.append(Replacement(where.start, where.stop, new_json))
    return apply_replacements(json_text, json_replacements).encode(encoding)


def _patch_cell(source: str, cell: int, hunks: list[Hunk], places: list[CellLine]) -> list[str]:
    """Apply hunks of the script to one cell's source, and return its lines with their endings."""
    lines = re.split(r"\r?\n", source)
    for hunk in reversed(hunks):  # From the bottom, so that the lines above keep their numbers.
        if hunk.start < len(places) and places[hunk.start].cell == cell:
            start = places[hunk.start].line - 1  # A cell's lines are numbered from 1.
        else:  # The hunk adds lines after the cell's last line.
            start = places[hunk.start - 1].line
        end = start + len(hunk.old_lines)
        if lines[start:end] != hunk.old_lines:
            raise UnplacedError
        lines[start:end] = hunk.new_lines

    ending = "\r\n" if "\r\n" in source else "\n"
    for index in range(len(lines) - 1):
        lines[index] += ending
    return lines


def _find_source_slices(json_text: str, sources: list[str | list[str]]) -> list[slice]:
    """Find where each cell's `source` value stands in the notebook's text.

    Outputs and metadata may have a key of that name too, so a match must hold the next cell's code.
    """
    slices: list[slice] = []
    for key in _SOURCE_KEY.finditer(json_text):
        value, end = json.JSONDecoder().raw_decode(json_text, key.end())
        next_cell = len(slices)
        if next_cell < len(sources) and value == sources[next_cell]:
            slices.append(slice(key.end(), end))
    return slices


def _dump_like(old_json: str, lines: list[str]) -> str:
    """Write a cell's lines as JSON, in the style of the value that they replace.

    That is either one string or a list of strings, with its own spacing and escapes.
    """
    old_list = _LIST_OF_STRINGS.fullmatch(old_json)
    if old_list is None:
        return json.dumps("".join(lines), ensure_ascii=old_json.isascii())

    escapes_unicode = "\\u" in old_json and old_json.isascii()
    strings = []
    for line in lines:
        if line:  # The last is empty if the cell ends in a newline.
            strings.append(json.dumps(line, ensure_ascii=escapes_unicode))
    separator = "," + old_list["opening"]
    if not old_list["opening"] and '", "' in old_json:
        separator = ", "
    return f"[{old_list['opening']}{separator.join(strings)}{old_list['closing']}]"
