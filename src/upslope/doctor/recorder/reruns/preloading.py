"""Imports the libraries that a script would import, without running any of the user's code.

The user's modules are only read, for the imports at their top. Each rerun imports those modules for
itself, from its own copy of the folder and under its own seed.
"""

from __future__ import annotations

import ast
import importlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Iterator

from ....portable.ownership import is_users_file, package_path

_FRAMEWORKS = ("torch", "jax", "gymnasium")


def preload_libraries(script: Path) -> None:
    """Import, in order, the libraries of a script and of the user's modules that it imports.

    Scripts configure some libraries through the environment before they import them, as with
    `os.environ["KERAS_BACKEND"] = "jax"`. Such a statement is therefore run too. If it needs more
    than `os`, it fails, and the later libraries are left for the script itself to import.
    """
    with suppress(Exception):
        _preload_for(script, seen=set())
    if "torch" in sys.modules:
        # The first optimizer imports this, which takes longer than torch itself.
        _import_if_possible("torch._dynamo")


def _preload_for(file: Path, seen: set[Path]) -> None:
    """Go through the top-level statements of one of the user's files, unless it was `seen`."""
    if file in seen:
        return
    seen.add(file)
    for statement in ast.parse(file.read_bytes()).body:
        is_definition = isinstance(statement, (ast.FunctionDef, ast.ClassDef))
        if isinstance(statement, ast.ImportFrom) and statement.level:
            package = file.parents[statement.level - 1]
            for module in _modules_imported_by(statement):
                _preload_users_module(package.joinpath(*module.split(".")), seen)
        elif isinstance(statement, (ast.Import, ast.ImportFrom)):
            for module in _modules_imported_by(statement):
                _preload_module(module, seen)
        elif not _uses_environment(statement):
            _preload_frameworks_in(statement, seen)
        elif not is_definition:
            _apply_to_environment(statement)


def _preload_frameworks_in(block: ast.stmt, seen: set[Path]) -> None:
    """Import the frameworks that a block imports. Its other imports may be of rare use."""
    for node in ast.walk(block):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for module in _modules_imported_by(node):
                if module in _FRAMEWORKS:
                    _preload_module(module, seen)


def _uses_environment(statement: ast.stmt) -> bool:
    for node in ast.walk(statement):
        if isinstance(node, ast.Attribute) and node.attr in ("environ", "putenv"):
            return True
    return False


def _apply_to_environment(statement: ast.stmt) -> None:
    """Run a simple statement with no name but `os`. Raises if it needs any other, or is a block."""
    if not isinstance(statement, (ast.Assign, ast.Expr)):
        raise TypeError("The statement may do more than set a variable.")
    code = compile(ast.Module([statement], type_ignores=[]), "<preloading>", "exec")
    exec(code, {"os": os, "__builtins__": {}})


def _modules_imported_by(statement: ast.Import | ast.ImportFrom) -> Iterator[str]:
    """Yield the modules that an import names. In `from a import b`, `a.b` may be one."""
    prefix = ""
    if isinstance(statement, ast.ImportFrom) and statement.module:
        yield statement.module
        prefix = f"{statement.module}."
    for alias in statement.names:
        yield prefix + alias.name


def _preload_module(module: str, seen: set[Path]) -> None:
    """Import a library's module. For one of the user's, preload what it imports in turn."""
    package, *submodules = module.split(".")
    location = package_path(package)
    if location is None or not is_users_file(str(location)):
        _import_if_possible(module)
    else:
        _preload_users_module(location.joinpath(*submodules), seen)


def _preload_users_module(path: Path, seen: set[Path]) -> None:
    for file in path / "__init__.py", path.with_suffix(".py"):
        if file.is_file():
            _preload_for(file, seen)


def _import_if_possible(module: str) -> None:
    parent, _, member = module.rpartition(".")
    with suppress(Exception):  # If the script needs it, its own import fails in the same way.
        # As in `from a import b`, an attribute `b` comes before a module `a.b`.
        if not parent or not hasattr(importlib.import_module(parent), member):
            importlib.import_module(module)
