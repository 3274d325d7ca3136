"""A short name for the code of an env or a network, which changes when that code is edited.

It covers the user's own modules that the code is in or imports, apart from comments and layout. A
main script or a notebook also holds the training's own settings, such as its seed, so there only
the functions that the env can reach count, with the values that they read.
"""

import ast
import hashlib
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import resolve_name
from itertools import islice
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from upslope.envs.state.reachable_code import UserCode, location, operands
from upslope.envs.state.serialization import SCALARS, is_record

_MAX_ITEMS = 10_000
_MAX_DEPTH = 4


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
    texts += _scripted(code, scripted, creator)
    return _digest(texts) if texts else None


def combined(fingerprints: list[str | None]) -> str | None:
    """One for several pieces of code. A single one stays as it is."""
    known = [each for each in fingerprints if each is not None]
    return _digest(known) if len(known) > 1 else next(iter(known), None)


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


def _scripted(code: UserCode, modules: set[str], creator: Any) -> Iterator[str]:
    """The text to hash for code in a script or a notebook. Variables that the code assigns are
    state, and seeds belong to the run, so both are left out."""
    functions = [f for f in code.functions if str(f.__globals__.get("__name__")) in modules]
    if not functions and not any(cls.__module__ in modules for cls in code.classes):
        return

    def named(*operations: str) -> set[str]:
        return {name for each in code.functions for name in operands(each.__code__, *operations)}

    assigned = named("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
    read = {name for name in named("LOAD_ATTR", "LOAD_CONST") if not _is_seed(name)}
    for function in functions:
        yield _described((function.__code__, function.__defaults__, function.__kwdefaults__), read)
    values = dict(code.variables)
    if isinstance(creator, partial):
        values |= {
            f"argument {i}": x for i, x in [*enumerate(creator.args), *creator.keywords.items()]
        }
    for key, value in values.items():
        owner, _, name = re.sub(r"#\d+", "", key).rpartition(".")
        if name not in assigned and not _is_seed(name) and (name in read or not owner):
            if type(value) in SCALARS:
                yield f"{key} = {value!r}"
            else:
                yield f"{key} = {_remembered(value, key, _described, value, read)}"


def _is_seed(name: object) -> bool:
    return isinstance(name, str) and bool(re.search(r"(^|[_ ])seeds?$", name.lower()))


def _described(value: Any, read: set[str], depth: int = 0) -> str:
    """The same in every process. Of an object, and of a dict that holds a seed and so is a run's
    settings, it takes only the names that the code can `read`."""
    kind = type(value)
    if kind in SCALARS or issubclass(kind, np.generic):
        return repr(value)
    if kind is CodeType:
        constants = [_described(constant, read) for constant in value.co_consts]
        return repr((value.co_code, value.co_names, constants))
    if kind is np.ndarray and value.dtype.kind != "O":
        return hashlib.sha256(value.flat[:_MAX_ITEMS].tobytes()).hexdigest()
    if is_record(value) or (kind is dict and any(map(_is_seed, value))):
        pairs = (value if kind is dict else vars(value)).items()
        value = {key: item for key, item in pairs if key in read}
    if depth >= _MAX_DEPTH or not isinstance(value, tuple | list | set | frozenset | dict):
        return kind.__name__
    items = islice(value.items() if isinstance(value, dict) else value, _MAX_ITEMS)
    inner = depth + (not isinstance(value, dict))  # A dict's pairs are a level themselves.
    texts = [_described(item, read, inner) for item in items]
    return ", ".join(sorted(texts) if isinstance(value, set | frozenset) else texts).join("[]")


def _remembered(owner: Any, key: str, read: Any, *arguments: Any) -> Any:
    if (id(owner), key) not in _first_read:
        _first_read[id(owner), key] = owner, read(*arguments)
    return _first_read[id(owner), key][1]
