"""A Jupyter notebook, as a script.

IPython's own transformer turns each magic into a call on `get_ipython()`. Those that decide what
the notebook computes are then written as plain Python, and the others call a mock.
"""

import ast
import json
import os
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from upslope.errors import InputError
from upslope.extras import require_extra

MAX_BYTES = 64 * 2**20
_CALL = re.compile(r"(.*?)get_ipython\(\)\.(run_line_magic|system|getoutput)(\(.*\))")
_BARE_INSTALL = re.compile(r"^(\s*)((?:pip3?|conda) install )")
_PYTHON_CELLS = ("time", "capture", "prun")
_PRELUDE = (
    "import importlib as _importlib, os as _os, runpy as _runpy, "
    "sys as _sys; from unittest.mock import MagicMock as get_ipython; display = print; "
    "_sys.path.insert(0, '')"
)


@dataclass(frozen=True)
class Notebook:
    code: str
    places: list[tuple[int, int]]
    """The cell, counted from 1 over all cells, and the line in it, for each line of `code`."""
    skipped: list[tuple[int, int]]


def read_notebook(
    path: Path, name: Path | None = None, relocate: Callable[[str], str] = str
) -> Notebook:
    """Messages call it `name`. `relocate` rewrites the path that `%cd` is given."""
    require_extra("notebook", "Reading a notebook")
    name = name or path
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{name} is over {MAX_BYTES >> 20} MB. Clear its outputs and save it.")
    try:
        cells = [
            (number, re.split(r"\r?\n", "".join(cell["source"])))
            for number, cell in enumerate(json.loads(path.read_bytes())["cells"], 1)
            if cell["cell_type"] == "code"
        ]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{name} is not a notebook that Jupyter saved ({type(error).__name__}: {error}). "
            "Open it there and save it again."
        ) from error
    lines, places, skipped = [_PRELUDE], [(1, 1)], []
    for number, source in cells:
        for row, line, is_skipped in _python_lines(source, 1, relocate):
            skipped += [(number, row)] if is_skipped else []
            if line.startswith("from __future__"):  # Python takes these only at the top.
                lines[0], line = f"{line.partition('#')[0]}; {lines[0]}", ""
            lines.append(line)
            places.append((number, row))
    return Notebook("\n".join(lines) + "\n", places, skipped)


def _python_lines(
    source: list[str], start: int, relocate: Callable[[str], str]
) -> Iterator[tuple[int, str, bool]]:
    """Each line of a cell as Python, with its number and whether its magic is skipped."""
    from IPython.core.inputtransformer2 import TransformerManager

    blank = next((index for index, line in enumerate(source) if line.strip()), len(source))
    source, start = source[blank:], start + blank
    if not source:
        return
    if source[0].lstrip().startswith("%%"):
        name, _, argument = source[0].strip()[2:].partition(" ")
        if name in _PYTHON_CELLS:
            yield from _python_lines(source[1:], start + 1, relocate)
        elif name in ("writefile", "file") and argument:
            yield start, _write_file(argument, "\n".join(source[1:])), False
        else:
            yield start, "", True
        return
    cell = "\n".join(_BARE_INSTALL.sub(r"\1%\2", line) for line in source)
    index = 0
    for line in TransformerManager().transform_cell(cell).split("\n")[:-1]:  # type: ignore[no-untyped-call]
        original = source[min(index, len(source) - 1)]
        call = _CALL.fullmatch(line) if "get_ipython" not in original else None
        if call is None:
            yield start + index, line, False
        else:
            name, argument = ast.literal_eval(call[3]) if call[2] == "run_line_magic" else ("", "")
            plain = _line_magic(name, argument, relocate)
            yield start + index, line if plain is None else call[1] + plain, plain is None
            while index < len(source) - 1 and source[index].endswith("\\"):  # IPython joined them.
                index += 1
        index += 1


def _line_magic(name: str, argument: str, relocate: Callable[[str], str]) -> str | None:
    """Plain Python for a magic that changes what later cells compute."""
    words = _words(argument)
    if name == "time" and argument:
        return argument
    if name == "cd" and words:
        folder = relocate(os.path.expanduser(" ".join(w for w in words if w != "-q")))  # noqa: PTH111
        # IPython goes on if there is no such folder, as with Colab's.
        return f"_os.path.isdir({folder!r}) and _os.chdir({folder!r})"
    if name in ("env", "set_env") and (pair := re.fullmatch(r"(\w+)\s*[= ]\s*(.*)", argument)):
        return f"_os.environ.update({{{pair[1]!r}: {pair[2]!r}}})"
    if name == "run" and words and words[0].endswith(".py"):
        run = f"_runpy.run_path(_os.path.abspath({words[0]!r}), run_name='__main__')"
        return f"_sys.argv = {words!r}; globals().update({run})"
    return None


def _write_file(argument: str, text: str) -> str:
    words = _words(argument) or [argument]
    mode = "a" if {"-a", "--append"} & set(words) else "w"
    write = f"print({text!r}, file=_file); _file.close(); _importlib.invalidate_caches()"
    return f"_file = open({words[-1]!r}, {mode!r}, encoding='utf-8'); {write}"


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()
