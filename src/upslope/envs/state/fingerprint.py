"""A short name for the code of an env or a network, which changes when that code is edited.

It covers the user's own modules that the code is in or imports, apart from comments and layout. A
main script or a notebook also holds the training's own settings, such as its seed, so there only
the functions that the env can reach count, with the values that they read.

A fingerprint is `outline` or `outline.details`. The outline must never change for the same code,
since stored runs are compared by it. The details cover the values that it reads only in part.
"""

import ast
import hashlib
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from importlib.util import resolve_name
from itertools import islice
from pathlib import Path, PurePath
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from upslope.envs.state.reachable_code import UserCode, location, operands
from upslope.envs.state.serialization import SCALARS, is_record

_MAX_ITEMS = 10_000
"""The outline reads a container or an array only so far."""
_MAX_DETAILED_ITEMS = 1_000_000
_MAX_DEPTH = 4

_TOLD_BY_REPR = bytes, complex, range, Decimal, Fraction, Enum, PurePath, date, timedelta
_NOT_THE_RUNS_SEED = re.compile(r"(^|[_ ])(n|num|max|per|map|maze|level|graph|world|layout)_seed$")
"""Counts and prices of a farm's seeds, and seeds that choose the task."""


class _Module(NamedTuple):
    text: str
    imports: list[str]


_first_read: dict[tuple[int, str], tuple[Any, Any]] = {}
"""Caches the first reading of each module or container, with that object. A loaded module ignores
later edits on disk, and training may change a container."""


def fingerprint(creator: Any, name: Any = None) -> str | None:
    """`creator` is a class, a function or an entry point, and `name` what the user called it.
    None if none of it is the user's own code."""
    code = UserCode()
    inner = getattr(creator, "func", creator)
    code.adopt(getattr(inner, "__module__", None))
    for root in code.of_entry_point(creator):
        code.add(root)
    modules = code.modules | ({name} if isinstance(name, str) and code.owns(name) else set())
    scripted = {module for module in modules if module == "__main__" or not file_of(module)}
    texts = sorted({*_imported(modules - scripted, code)})
    outlines, details = _scripted(code, scripted, creator)
    texts += outlines
    if not texts:
        return None
    return _with_details(_digest(texts), details)


def combined(fingerprints: list[str | None]) -> str | None:
    """Make one fingerprint for several pieces of code. A single one stays as it is."""
    known = [text for text in fingerprints if text is not None]
    if len(known) <= 1:
        return next(iter(known), None)
    outlines = [text.partition(".")[0] for text in known]
    details = [text for text in known if "." in text]
    return _with_details(_digest(outlines), details)


def is_same_code(recorded: str, current: str) -> bool:
    """Compare a run's fingerprint with today's, as far as the run recorded it."""
    return recorded in (current, current.partition(".")[0])


def _with_details(outline: str, details: list[str]) -> str:
    return f"{outline}.{_digest(details)}" if details else outline


def _digest(texts: list[str]) -> str:
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:8]


def file_of(module: str) -> Path | None:
    """Its Python source. Nothing is imported to tell."""
    package, *inner = module.split(".")
    loaded = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if (place := Path(loaded) if loaded else location(package)) is None:
        return None
    stem = place if loaded else place.joinpath(*inner)
    files = stem, stem / "__init__.py", stem.with_name(f"{stem.name}.py")
    return next((file for file in files if file.suffix == ".py" and file.is_file()), None)


def _imported(modules: set[str], code: UserCode) -> Iterator[str]:
    waiting, seen = list(modules), {"__main__", *modules}
    while waiting:
        name = waiting.pop()
        if (file := file_of(name)) is None:
            continue
        module = sys.modules.get(name)
        identity = getattr(module, "__spec__", None) or module  # A reload makes a new spec.
        if identity is None:
            read = _read(file, name)
        else:
            read = _remembered(identity, name, _read, file, name)
        yield read.text
        new = {other for other in read.imports if other not in seen and code.owns(other)}
        waiting += new
        seen |= new


def _read(file: Path, name: str) -> _Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
        tree.body = [node for node in tree.body if not _is_main_block(node)]
        text = ast.unparse(tree)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return _Module("", [])
    package = name if file.name == "__init__.py" else name.rpartition(".")[0]
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = resolve_name("." * node.level + (node.module or ""), package)
                imports += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return _Module(text, imports)


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _scripted(code: UserCode, modules: set[str], creator: Any) -> tuple[list[str], list[str]]:
    """Return the texts to hash for code in a script or a notebook: the outline's, and the details.
    Variables that the code assigns are state, and a seed belongs to the run, so neither counts."""
    functions = [f for f in code.functions if str(f.__globals__.get("__name__")) in modules]
    if not functions and not any(cls.__module__ in modules for cls in code.classes):
        return [], []

    def named(*operations: str) -> set[str]:
        return {name for each in code.functions for name in operands(each.__code__, *operations)}

    assigned = named("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
    # After `self.size = size`, the global is still a constant.
    constant_globals = named("LOAD_GLOBAL", "LOAD_DEREF") - named("STORE_GLOBAL", "STORE_DEREF")
    read = named("LOAD_ATTR", "LOAD_CONST")
    outliner = _Describer({name for name in read if not _ends_in_seed(name)}, is_detailed=False)
    detailer = _Describer(read, is_detailed=True)

    outlines = []
    details = []
    for function in functions:
        parts = function.__code__, function.__defaults__, function.__kwdefaults__
        outlines.append(outliner.describe(parts))
        if (detailed := detailer.describe(parts)) != outlines[-1]:
            details.append(detailed)
    for key, value in _values_of(code, creator).items():
        owner, _, name = re.sub(r"#\d+", "", key).rpartition(".")
        if owner and (name not in read or hasattr(type(value), "__get__")):
            continue
        outline = None
        if name not in assigned and not _ends_in_seed(name):
            outline = outliner.assignment(key, value)
            outlines.append(outline)
        is_constant = name not in assigned or (not owner and name in constant_globals)
        if is_constant and not _is_runs_seed(name, value):
            detailed = detailer.assignment(key, value)
            if detailed != outline:
                details.append(detailed)
    return outlines, details


def _values_of(code: UserCode, creator: Any) -> dict[str, Any]:
    values = dict(code.variables)
    if isinstance(creator, partial):
        for place, argument in [*enumerate(creator.args), *creator.keywords.items()]:
            values[f"argument {place}"] = argument
    return values


def _ends_in_seed(name: object) -> bool:
    return isinstance(name, str) and bool(re.search(r"(^|[_ ])seeds?$", name.lower()))


def _is_runs_seed(name: object, value: Any) -> bool:
    """Return whether this is a seed, which differs between runs of one experiment."""
    lowered = str(name).lower()
    if not _ends_in_seed(name) or lowered.endswith("s") or _NOT_THE_RUNS_SEED.search(lowered):
        return False
    return type(value) not in (bool, float)


class _Describer(NamedTuple):
    """Writes a value as text that is the same in every process. Of an object, and of a dict that
    holds a seed and so is a run's settings, it takes only the names that the code can `read`."""

    read: set[str]
    is_detailed: bool

    def assignment(self, key: str, value: Any) -> str:
        if type(value) in SCALARS:
            return f"{key} = {value!r}"
        return f"{key} = {_remembered(value, f'{key} {self.is_detailed}', self.describe, value)}"

    def describe(self, value: Any, depth: int = 0) -> str:
        kind = type(value)
        if kind in SCALARS or issubclass(kind, np.generic):
            return repr(value)
        if kind is CodeType:
            constants = [self.describe(constant) for constant in value.co_consts]
            return repr((value.co_code, value.co_names, constants))
        if kind is np.ndarray and value.dtype.kind != "O":
            return self._of_array(value)
        if self.is_detailed:
            # A time with microseconds was read from the clock.
            if issubclass(kind, _TOLD_BY_REPR) and not getattr(value, "microsecond", 0):
                return repr(value)
            if kind.__module__.startswith("pandas") and hasattr(kind, "to_numpy"):
                return self.describe(np.asarray(value.to_numpy()), depth)
            if issubclass(kind, np.ndarray) and value.dtype.kind == "O":
                return self.describe(value.flat[:_MAX_DETAILED_ITEMS].tolist(), depth)
        if is_record(value):
            value = self._entries_read(vars(value))
        elif kind is dict and self._holds_a_seed(value):
            value = self._entries_read(value)
        if depth >= _MAX_DEPTH or not isinstance(value, tuple | list | set | frozenset | dict):
            return kind.__name__
        return self._of_container(value, depth)

    def _of_array(self, array: Any) -> str:
        if not self.is_detailed:
            return hashlib.sha256(array.flat[:_MAX_ITEMS].tobytes()).hexdigest()
        digest = hashlib.sha256()
        for start in range(0, array.size, _MAX_DETAILED_ITEMS):
            digest.update(array.flat[start : start + _MAX_DETAILED_ITEMS].tobytes())
        return digest.hexdigest()

    def _of_container(self, container: Any, depth: int) -> str:
        max_items = _MAX_DETAILED_ITEMS if self.is_detailed else _MAX_ITEMS
        if isinstance(container, dict):  # Its pairs are a level themselves.
            texts = [self.describe(pair, depth) for pair in islice(container.items(), max_items)]
        else:
            texts = [self.describe(item, depth + 1) for item in islice(container, max_items)]
        if isinstance(container, set | frozenset):
            texts.sort()
        return f"[{', '.join(texts)}]"

    def _holds_a_seed(self, entries: dict[Any, Any]) -> bool:
        if self.is_detailed:
            return any(_is_runs_seed(key, item) for key, item in entries.items())
        return any(map(_ends_in_seed, entries))

    def _entries_read(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        kept = {}
        for key, item in entries.items():
            if key in self.read and not _is_runs_seed(key, item):
                kept[key] = item
        return kept


def _remembered(owner: Any, key: str, read: Any, *arguments: Any) -> Any:
    if (id(owner), key) not in _first_read:
        _first_read[id(owner), key] = owner, read(*arguments)
    return _first_read[id(owner), key][1]
