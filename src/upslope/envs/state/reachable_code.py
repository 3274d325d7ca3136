"""The user's own code behind an env: its classes and functions, and the variables they share."""

import dis
import importlib.util
import inspect
import sys
from collections import deque
from collections.abc import Collection, Iterator, MutableMapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from itertools import count, islice
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium

_FRAMEWORKS = {"upslope", "gymnasium", "gym", "ale_py", "numpy", "torch", *sys.stdlib_module_names}
_CACHED = type(cache(print))
_TABLE_ITEMS = 64
"""So many of a container's items are looked at: it may be a table of functions or classes."""


class UserCode:
    """What some objects can run, found by following names from function to function.

    Code is the user's own unless it is installed. An installed package counts if it has the env.
    """

    def __init__(self) -> None:
        self.classes: list[type] = []
        self.functions: list[FunctionType] = []
        self.caches: list[Any] = []
        """Those of the functions that `functools` has given a cache, as it wrapped them."""
        self.modules: set[str] = set()
        self.variables = Variables()
        self.imported: list[str] = []
        """The modules that `follow_late_imports` has found."""
        self._not_imported: list[tuple[str, CodeType]] = []
        self._packages: dict[str, bool] = {}
        self._seen: dict[int, Any] = {}
        self._methods: set[int] = set()
        """These count under their class's module, unless the main script has replaced them."""

    def adopt(self, module: str | None) -> None:
        """Count this module's package as the user's own, even if it is installed."""
        self._packages[str(module).partition(".")[0]] = True

    def owns(self, module: str | None) -> bool:
        package = str(module).partition(".")[0]
        if package in _FRAMEWORKS or package.startswith("namedtuple_"):
            return False
        if package not in self._packages:
            folders = place.parts if (place := location(package)) else ()
            self._packages[package] = {"site-packages", "dist-packages"}.isdisjoint(folders)
        return self._packages[package]

    def add(self, value: Any) -> None:
        waiting = deque([value])
        while waiting:
            if id(value := waiting.popleft()) not in self._seen:
                self._seen[id(value)] = value
                waiting.extend(self._leads_to(value))

    def follow_late_imports(self) -> bool:
        """Add what functions have imported since they were looked at. Returns whether any has."""
        late = [(module, code) for module, code in self._not_imported if module in sys.modules]
        for module, code in late:
            self._not_imported.remove((module, code))
            self.imported.append(module)
            for value in self._of_module(sys.modules[module], code):
                self.add(value)
        return bool(late)

    def import_now(self, modules: Collection[str]) -> None:
        """Only those that the code itself imports, so that a checkpoint cannot name others."""
        for module, _ in self._not_imported:
            if module in modules:
                importlib.import_module(module)

    def _leads_to(self, value: Any) -> Iterator[Any]:
        """It goes by `type`, since a proxy may run any code for `isinstance`."""
        kind = type(value)
        if issubclass(kind, type):
            yield from self._of_class(value)
        elif kind is FunctionType:
            yield from self._of_function(value)
        elif kind in (MethodType, staticmethod, classmethod):
            yield from (value.__func__, getattr(value, "__self__", None))
        elif kind is property:
            yield from (value.fget, value.fset)
        elif kind is partial:
            yield from (value.func, *value.args, *value.keywords.values())
        elif kind in (list, tuple, dict):
            yield from islice(value.values() if kind is dict else value, _TABLE_ITEMS)
        elif kind is ModuleType:
            self.modules.update(filter(self.owns, [value.__name__]))
        elif kind is _CACHED:
            if type(value.__wrapped__) is FunctionType and self.owns(value.__module__):
                self.caches.append(value)
            yield value.__wrapped__
        else:
            yield kind

    def _of_class(self, cls: type) -> Iterator[Any]:
        yield from cls.__bases__
        if self.owns(cls.__module__):
            self.classes.append(cls)
            self.modules.add(cls.__module__)
            if not issubclass(cls, Enum):
                self.variables.add_owner(cls)
            self._methods.update(map(id, vars(cls).values()))
            yield from [each for each in vars(cls).values() if not _is_generated(each, cls)]

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        """A library's function, such as a decorator's, may hold the user's in its closure."""
        code, namespace = function.__code__, function.__globals__
        own = self.owns(namespace.get("__name__"))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                yield cell.cell_contents
                if own:
                    self.variables.add(cell, name)
        if not own:
            return
        self.functions.append(function)
        if id(function) not in self._methods or namespace.get("__name__") == "__main__":
            self.modules.add(str(namespace.get("__name__")))
        self.variables.add_owner(function)
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        defaults = {p.name: p.default for p in parameters if type(p.default) in (list, dict, set)}
        for name in defaults:
            self.variables.add(defaults, name)
        yield from function.__defaults__ or ()
        for name in operands(code, "LOAD_GLOBAL", "STORE_GLOBAL"):
            self.variables.add(namespace, name)
            yield (value := namespace.get(name))
            yield from self._of_module(value, code)
        for module in _imports_in(code, namespace.get("__package__")):
            if module in sys.modules:
                yield from self._of_module(sys.modules[module], code)
            elif self.owns(module):
                self._not_imported.append((module, code))
                self.modules.add(module)
        for text in operands(code, "LOAD_CONST"):
            if spec := gymnasium.registry.get(text):  # As in `lambda: gymnasium.make("Mine-v0")`.
                yield from self.of_entry_point(spec.entry_point)

    def _of_module(self, module: Any, code: CodeType) -> Iterator[Any]:
        """What this code may take from it."""
        if type(module) is ModuleType and self.owns(module.__name__):
            yield module
            for name in operands(code, "IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                if name in vars(module):
                    self.variables.add(vars(module), name)
                    yield vars(module)[name]

    def of_entry_point(self, entry: Any) -> Iterator[Any]:
        """A class or function, or its name as `module:name`, which is not imported."""
        if isinstance(entry, str):
            self.adopt(module := entry.partition(":")[0])
            self.modules.update(filter(self.owns, [module]))
        else:
            yield entry


class Variables(MutableMapping[str, Any]):
    """Globals, closures' variables, mutable defaults, and the attributes of classes and functions.
    The keys are the same in every process: `Class.name` or `name`, with `#N` where those repeat."""

    def __init__(self) -> None:
        self._owners: dict[str, type | FunctionType] = {}
        self._places: dict[str, tuple[dict[str, Any] | CellType, str]] = {}
        self._added: set[tuple[int, str]] = set()

    def add_owner(self, owner: type | FunctionType) -> None:
        self._owners[_unused(owner.__name__, self._owners)] = owner

    def add(self, place: dict[str, Any] | CellType, name: str) -> None:
        if (id(place), name) not in self._added and not name.startswith("__"):
            self._added.add((id(place), name))
            self._places[_unused(name, self._places)] = place, name

    def in_closure(self, key: str) -> bool:
        return key in self._places and isinstance(self._places[key][0], CellType)

    def __iter__(self) -> Iterator[str]:
        keys = [key for key in self._places if key in self]
        for prefix, owner in self._owners.items():
            keys += [
                f"{prefix}.{name}"
                for name, value in vars(owner).items()
                if not name.startswith(("__", "_abc_")) and _is_variable(value)
            ]
        return iter(keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, key: str) -> Any:
        place, name = self._find(key)
        if isinstance(place, CellType):
            with suppress(ValueError):
                return place.cell_contents
            raise KeyError(key)
        return (place if isinstance(place, dict) else vars(place))[name]

    def __setitem__(self, key: str, value: Any) -> None:
        place, name = self._find(key)
        if isinstance(place, dict):
            place[name] = value
        else:
            setattr(place, "cell_contents" if isinstance(place, CellType) else name, value)

    def __delitem__(self, key: str) -> None:
        place, name = self._find(key)
        if isinstance(place, dict):
            del place[name]
        else:
            delattr(place, "cell_contents" if isinstance(place, CellType) else name)

    def _find(self, key: str) -> tuple[Any, str]:
        prefix, dot, name = key.rpartition(".")
        return (self._owners[prefix], name) if dot else self._places[key]


def _is_variable(member: Any) -> bool:
    """A method counts, since the env may replace it. Other descriptors, as a property, do not."""
    kind = type(member)
    return kind in (FunctionType, staticmethod, classmethod) or not hasattr(kind, "__get__")


def _is_generated(member: Any, cls: type) -> bool:
    """A dataclass's `__init__` or `__eq__`, which mentions every field, used or not."""
    if type(member) is not FunctionType or "__dataclass_fields__" not in vars(cls):
        return False
    code = getattr(inspect.unwrap(member), "__code__", member.__code__)
    return member.__name__.startswith("__") and code.co_filename == "<string>"


@cache
def operands(code: CodeType, *operations: str) -> list[str]:
    """The names or the strings that these instructions take, in nested functions too."""
    steps = dis.get_instructions(code)
    found = [x.argval for x in steps if x.opname in operations and isinstance(x.argval, str)]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found += operands(constant, *operations)
    return list(dict.fromkeys(found))


@cache
def _imports_in(code: CodeType, package: str | None) -> list[str]:
    """The modules that a function imports when it runs. A relative import may be of any level."""
    names = operands(code, "IMPORT_NAME")
    parts = package.split(".") if package else []
    bases = [
        ".".join([*parts[:depth], name]).strip(".")
        for name in names
        for depth in range(len(parts) + 1)
    ]
    members = operands(code, "IMPORT_FROM")
    bases = list(filter(None, bases))
    return [*bases, *(f"{base}.{name}" for base in bases for name in members)]


def location(package: str) -> Path | None:
    """A top-level package's folder, or a module's file. Nothing is imported to tell."""
    if package in sys.modules:
        namespace = getattr(sys.modules[package], "__dict__", {})
        folders, file = namespace.get("__path__"), namespace.get("__file__")
    elif package.isidentifier() and (spec := importlib.util.find_spec(package)):
        folders, file = spec.submodule_search_locations, spec.origin
    else:
        return None
    place = next(iter(folders or ()), file)
    return Path(place) if isinstance(place, str) else None


def _unused(name: str, taken: dict[str, Any]) -> str:
    names = (f"{name}#{number}" if number else name for number in count())
    return next(each for each in names if each not in taken)
