"""A short name for the code of an env or a network, which changes when that code is edited.

It covers the user's own modules that the code is in or imports, apart from comments and layout. Of
a main script or a notebook, only a part counts: see `script_texts.py`.

A fingerprint is `outline` or `outline.details`, each of them a digest. The outline must never
change for the same code, since stored runs are compared by it. The details cover the values that
the outline reads only in part.
"""

import ast
import hashlib
import sys
import warnings
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from upslope.envs.state.script_texts import script_texts
from upslope.portable.ownership import package_path
from upslope.portable.reachable_code import UserCode


class _Source(NamedTuple):
    """A module's code without its comments, layout and main block, and what it may import."""

    text: str
    imports: list[str]


class _FirstReading(NamedTuple):
    """A loaded module's source. Holding its spec keeps that spec's `id` from being used again."""

    spec: Any
    source: _Source


_first_readings: dict[tuple[int, str], _FirstReading] = {}
"""By the `id` of a module's spec, and its name. A loaded module ignores later edits on disk."""


def fingerprint(creator: Any, name: Any = None) -> str | None:
    """Return the fingerprint of a class, a function or an entry point such as `maze:Maze`.

    `name` is what the user called it, and counts too if it names a module of the user's. Returns
    None if none of the code is the user's own.
    """
    code = UserCode()
    unwrapped = getattr(creator, "func", creator)  # For a `partial`.
    # The creator's own package counts as the user's, even if it is installed.
    code.adopt(getattr(unwrapped, "__module__", None))
    code.add_entry_point(creator)
    modules = set(code.modules)
    if isinstance(name, str) and code.owns(name):
        modules.add(name)

    scripts = set()
    for module in modules:
        if module == "__main__" or file_of(module) is None:  # A notebook has no file.
            scripts.add(module)
    module_texts = _texts_with_imports(modules - scripts, code)
    script = script_texts(code, scripts, creator)
    outline_texts = sorted(module_texts) + script.outline
    if not outline_texts:
        return None
    return _fingerprint_of(outline_texts, script.details)


def combined(fingerprints: list[str | None]) -> str | None:
    """Make one fingerprint for several pieces of code. A single one stays as it is."""
    known = [text for text in fingerprints if text is not None]
    if not known:
        return None
    if len(known) == 1:
        return known[0]
    outlines = []
    with_details = []
    for text in known:
        outline = _outline_of(text)
        outlines.append(outline)
        if text != outline:
            with_details.append(text)
    return _fingerprint_of(outlines, with_details)


def is_same_code(recorded: str, current: str) -> bool:
    """Compare a run's fingerprint with today's, as far as the run recorded it."""
    return recorded in (current, _outline_of(current))


def _outline_of(fingerprint: str) -> str:
    return fingerprint.partition(".")[0]


def _fingerprint_of(outline_texts: list[str], detail_texts: list[str]) -> str:
    if not detail_texts:
        return _digest(outline_texts)
    return f"{_digest(outline_texts)}.{_digest(detail_texts)}"


def _digest(texts: list[str]) -> str:
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:8]


def file_of(module: str) -> Path | None:
    """Find the Python source of the module of this name, without importing anything."""
    loaded_file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if loaded_file:
        path = Path(loaded_file)
    else:
        package, *submodules = module.split(".")
        top = package_path(package)
        if top is None:
            return None
        path = top.joinpath(*submodules)
    for file in (path, path / "__init__.py", path.with_name(f"{path.name}.py")):
        if file.suffix == ".py" and file.is_file():
            return file
    return None


def _texts_with_imports(modules: set[str], code: UserCode) -> set[str]:
    """Return the code of these modules, and of all the user's modules that they lead to."""
    texts = set()
    waiting = list(modules)
    seen = {"__main__", *modules}
    while waiting:
        source = _source_as_loaded(waiting.pop())
        if source is None:
            continue
        texts.add(source.text)
        for imported in source.imports:
            if imported not in seen and code.owns(imported):
                seen.add(imported)
                waiting.append(imported)
    return texts


def _source_as_loaded(name: str) -> _Source | None:
    """Return a module's source, or None if it has no file. A loaded module's is read only once."""
    file = file_of(name)
    if file is None:
        return None
    module = sys.modules.get(name)
    if module is None:
        return _read_source(file, name)
    spec = getattr(module, "__spec__", None) or module  # A reload makes a new spec.
    key = (id(spec), name)
    if key not in _first_readings:
        _first_readings[key] = _FirstReading(spec, _read_source(file, name))
    return _first_readings[key].source


def _read_source(file: Path, module: str) -> _Source:
    """Parse a module's file. One that cannot be read or parsed counts as empty."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
        tree.body = [statement for statement in tree.body if not _is_main_block(statement)]
        text = ast.unparse(tree)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return _Source("", [])
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    return _Source(text, _imports_in(tree, package))


def _imports_in(tree: ast.Module, package: str) -> list[str]:
    """List the full names of what a module of `package` imports. Some may not be modules."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                names.append(alias.name)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # A relative import that leads out of the package.
                leading_dots = node.level * "."
                base = resolve_name(leading_dots + (node.module or ""), package)
                names.append(base)
                for alias in node.names:
                    names.append(f"{base}.{alias.name}")
    return names


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"
