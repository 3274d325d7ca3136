"""Adds calls to the functions and loops that may be the script's env, as their files are compiled.

No file changes, and every line and column stays where it is. Python compiles its main script by
itself, so a script with such code is started by `start.py`.
"""

from __future__ import annotations

import ast
import builtins
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from .settings import SETTINGS, ActingLoop, Position

_DECORATOR = "__upslope_candidate__"
_LOOP_ENV = "__upslope_loop__"


def install() -> None:
    """Take over the compiling of imported files, and of those that `runpy` runs."""
    if not SETTINGS.instrumented_files:
        return
    from . import env_finder, loop_env

    setattr(builtins, _DECORATOR, env_finder.decorator)
    setattr(builtins, _LOOP_ENV, loop_env)
    get_code = SourceFileLoader.get_code

    def get_code_past_cache(loader: SourceFileLoader, name: str) -> CodeType | None:
        if _file_in_folder(loader.path):
            return _compile(loader.get_data(loader.path), loader.path)
        return get_code(loader, name)

    def source_to_code(loader: SourceFileLoader, source: Any, path: str, **_: Any) -> CodeType:
        return _compile(source, path)

    SourceFileLoader.get_code = get_code_past_cache  # type: ignore[method-assign, assignment]
    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign, assignment]
    runpy.compile = _compile  # type: ignore[attr-defined]  # It hides the built-in from `runpy`.


def _file_in_folder(filename: str) -> str | None:
    """Return a file's path within the user's folder, or None unless it is to be instrumented."""
    path = os.path.abspath(filename)  # noqa: PTH100  A link is not to be followed.
    for file in SETTINGS.instrumented_files:
        for folder in SETTINGS.copy, SETTINGS.folder, SETTINGS.twin_folder:
            if folder and path == os.path.join(folder, file):  # noqa: PTH118
                return file
    return None


def _compile(source: Any, filename: str, mode: str = "exec") -> CodeType:
    """Compile a file, with the calls that report on its candidates and its acting loops."""
    if file := _file_in_folder(filename):
        source = ast.parse(source, filename)
        for index, candidate in enumerate(SETTINGS.candidates):
            if candidate.file == file:
                _decorate(source, candidate.line, index)
        for index, loop in enumerate(SETTINGS.acting_loops):
            if loop.file == file:
                _instrument_loop(source, loop, index)
    code: CodeType = compile(source, filename, mode, dont_inherit=True)
    return code


def _decorate(tree: ast.AST, line: int, index: int) -> None:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.lineno == line:
            call = ast.parse(f"{_DECORATOR}({index})", mode="eval").body
            for part in ast.walk(call):
                ast.copy_location(part, node)
            node.decorator_list.append(call)


def _instrument_loop(tree: ast.AST, loop: ActingLoop, index: int) -> None:
    """Add the calls of `loop_env.py` before a loop, after its choice and before its stores."""
    _insert(tree, loop.position, f"{_LOOP_ENV}.begin({index})")
    if loop.choice is not None:
        action = loop.stores[0].action
        choice = f"{action} = {_LOOP_ENV}.choose({index}, {action})"
        # The choice may stand in a branch that has not been taken yet.
        _insert(tree, loop.choice, f"try: {choice}\nexcept NameError: pass", goes_after=True)
    for store in loop.stores:
        others = f"lambda: ({store.action}, {store.observation}, {store.ending})"
        call = f"{_LOOP_ENV}.store({index}, {store.reward}, {others})"
        _insert(tree, store.position, f"{store.reward} = {call}")


def _insert(tree: ast.AST, position: Position, code: str, goes_after: bool = False) -> None:
    """Put a statement beside the one that starts at a position, and give it that position too."""
    for node in ast.walk(tree):
        for block in getattr(node, "body", None), getattr(node, "orelse", None):
            if not isinstance(block, list):
                continue
            for number, neighbour in enumerate(block):
                if [neighbour.lineno, neighbour.col_offset] == position:
                    new_statement = ast.parse(code).body[0]
                    for part in ast.walk(new_statement):
                        ast.copy_location(part, neighbour)
                    block.insert(number + goes_after, new_statement)
                    return


def run_as_main(script: str, arguments: list[str]) -> None:
    """Run a script as `python script` would."""
    sys.argv = [script, *arguments]
    sys.path[0] = str(Path(script).parent)
    runpy.run_path(script, run_name="__main__")
