"""Finds the user's code behind an env: its classes and functions, and the variables they share.

The search follows names, from a class to its methods and from a function to the globals, closures
and imports that it mentions. None of that code is run. The order of the search gives the variables
their keys and enters the fingerprints of stored runs, so it must not change.
"""

from __future__ import annotations

import dis
import importlib
import inspect
import sys
from collections import deque
from enum import Enum
from functools import lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Collection, Iterator, NamedTuple

from .ownership import Ownership
from .shared_variables import SharedVariables

_CACHED_FUNCTION = type(lru_cache(print))
_MAX_TABLE_ITEMS = 64
"""This many items of a container are followed, since it may be a table of functions or classes."""


class _LateImport(NamedTuple):
    """A module that is not loaded yet, and the code of the function that will import it."""

    module: str
    importer: CodeType


class UserCode:
    """The user's code that can be reached from the values given to `add`."""

    def __init__(self) -> None:
        self.ownership = Ownership()
        self.classes: list[type] = []
        self.functions: list[FunctionType] = []
        self.cached_functions: list[Any] = []
        """The wrappers that `functools.cache` or `lru_cache` has put around those functions."""
        self.modules: set[str] = set()
        self.variables = SharedVariables()
        self.imported_late: list[str] = []
        """The modules that `follow_late_imports` has found."""
        self._late_imports: list[_LateImport] = []
        self._seen: dict[int, Any] = {}
        """By their `id`. Holding the values keeps their ids from being used again."""
        self._class_member_ids: set[int] = set()

    def adopt(self, module: str | None) -> None:
        """Count this module's package as the user's own, even if it is installed."""
        self.ownership.adopt(module)

    def owns(self, module: str | None) -> bool:
        """Return whether the module of this name counts as the user's own."""
        return self.ownership.owns_module(module)

    def add(self, value: Any) -> None:
        """Add all the user's code that a class, a function or an object leads to."""
        waiting = deque([value])
        while waiting:
            value = waiting.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting.extend(self._visit(value))

    def add_entry_point(self, entry_point: Any) -> None:
        """Add what makes an env: a class, a function, or `module:name`, which is not imported."""
        for value in self._visit_entry_point(entry_point):
            self.add(value)

    def names_used(self, *operations: str) -> set[str]:
        """Return the names and strings that these kinds of instruction take, in any function."""
        names: set[str] = set()
        for function in self.functions:
            names.update(operands(function.__code__, *operations))
        return names

    def follow_late_imports(self) -> bool:
        """Add the modules that functions have imported since. Return whether there were any."""
        loaded = [late for late in self._late_imports if late.module in sys.modules]
        for late in loaded:
            self._late_imports.remove(late)
            self.imported_late.append(late.module)
            for value in self._visit_module(sys.modules[late.module], late.importer):
                self.add(value)
        return bool(loaded)

    def import_now(self, modules: Collection[str]) -> None:
        """Import those of the modules that the code itself would import when it runs.

        Any others are ignored, so that a checkpoint cannot have a module of its choice imported.
        """
        for late in self._late_imports:
            if late.module in modules:
                importlib.import_module(late.module)

    def _visit(self, value: Any) -> Iterator[Any]:
        """Note a value if it is the user's code, and yield the values that it leads to."""
        kind = type(value)  # `isinstance` would let a proxy run any code.
        if issubclass(kind, type):
            yield from self._visit_class(value)
        elif kind is FunctionType:
            yield from self._visit_function(value)
        elif kind in (MethodType, staticmethod, classmethod):
            yield value.__func__
            yield getattr(value, "__self__", None)
        elif kind is property:
            yield value.fget
            yield value.fset
        elif kind is partial:
            yield value.func
            yield from value.args
            yield from value.keywords.values()
        elif kind in (list, tuple):
            yield from islice(value, _MAX_TABLE_ITEMS)
        elif kind is dict:
            yield from islice(value.values(), _MAX_TABLE_ITEMS)
        elif kind is ModuleType:
            if self.owns(value.__name__):
                self.modules.add(value.__name__)
        elif kind is _CACHED_FUNCTION:
            if type(value.__wrapped__) is FunctionType and self.owns(value.__module__):
                self.cached_functions.append(value)
            yield value.__wrapped__
        else:  # Any other object leads to its class.
            yield kind

    def _visit_class(self, cls: type) -> Iterator[Any]:
        """Yield a class's bases. If it is the user's, note it and yield its members too."""
        yield from cls.__bases__
        if not self.ownership.owns_class(cls):
            return
        self.classes.append(cls)
        self.modules.add(cls.__module__)
        if not issubclass(cls, Enum):  # An enum's members are constants, and not variables.
            self.variables.add_attributes_of(cls)
        for member in list(vars(cls).values()):
            self._class_member_ids.add(id(member))
            if not _is_generated_by_dataclass(member, cls):
                yield member

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        """Yield a function's closure. If it is the user's, note it and yield all that it names."""
        module = str(function.__globals__.get("__name__"))
        is_users = self.owns(module)
        # A library's function, such as a decorator's, may hold the user's in its closure.
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            try:
                contents = cell.cell_contents
            except ValueError:  # The cell is empty.
                continue
            yield contents
            if is_users:
                self.variables.add_closure_variable(cell, name)
        if not is_users:
            return

        self.functions.append(function)
        # For a method, `_visit_class` has noted the module of the class. The method's own module is
        # noted too only if it is the main script, which may have replaced the method.
        if id(function) not in self._class_member_ids or module == "__main__":
            self.modules.add(module)
        self.variables.add_attributes_of(function)
        yield from self._visit_default_arguments(function)
        yield from self._visit_globals(function)
        yield from self._visit_imports(function)
        yield from self._visit_env_ids(function)

    def _visit_default_arguments(self, function: FunctionType) -> Iterator[Any]:
        """Note the mutable defaults, which last from call to call, and yield the defaults."""
        for parameter in inspect.signature(function, follow_wrapped=False).parameters.values():
            if type(parameter.default) in (list, dict, set):
                self.variables.add_default_argument(parameter.name, parameter.default)
        yield from function.__defaults__ or ()

    def _visit_globals(self, function: FunctionType) -> Iterator[Any]:
        """Note and yield the globals that a function reads or writes."""
        for name in operands(function.__code__, "LOAD_GLOBAL", "STORE_GLOBAL"):
            self.variables.add_global(function.__globals__, name)
            value = function.__globals__.get(name)
            yield value
            yield from self._visit_module(value, function.__code__)

    def _visit_imports(self, function: FunctionType) -> Iterator[Any]:
        """Follow the imports inside a function. Those that are not loaded are kept for later."""
        code = function.__code__
        for module in _possible_imports(code, function.__globals__.get("__package__")):
            if module in sys.modules:
                yield from self._visit_module(sys.modules[module], code)
            elif self.owns(module):
                self._late_imports.append(_LateImport(module, code))
                self.modules.add(module)

    def _visit_env_ids(self, function: FunctionType) -> Iterator[Any]:
        """Follow the ids of registered envs, as in `lambda: gymnasium.make("Mine-v0")`."""
        registry = getattr(sys.modules.get("gymnasium"), "registry", {})
        for text in operands(function.__code__, "LOAD_CONST"):
            if text in registry:
                yield from self._visit_entry_point(registry[text].entry_point)

    def _visit_module(self, module: Any, reader: CodeType) -> Iterator[Any]:
        """If a value is a module of the user's, note and yield the globals that code takes from it.

        Those are taken to be all whose names the code `reader` imports or uses as attributes.
        """
        if type(module) is not ModuleType or not self.owns(module.__name__):
            return
        yield module
        namespace = vars(module)
        for name in operands(reader, "IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            if name in namespace:
                self.variables.add_global(namespace, name)
                yield namespace[name]

    def _visit_entry_point(self, entry_point: Any) -> Iterator[Any]:
        """Yield a class or a function. Of the text `module:name`, only note the module."""
        if not isinstance(entry_point, str):
            yield entry_point
            return
        module = entry_point.partition(":")[0]
        self.adopt(module)
        if self.owns(module):
            self.modules.add(module)


def _is_generated_by_dataclass(member: Any, cls: type) -> bool:
    """Return whether this is a method such as a dataclass's `__init__` or `__eq__`.

    Those mention every field, whether or not the env uses it.
    """
    if type(member) is not FunctionType or "__dataclass_fields__" not in vars(cls):
        return False
    code = getattr(inspect.unwrap(member), "__code__", member.__code__)
    return member.__name__.startswith("__") and code.co_filename == "<string>"


@lru_cache(maxsize=None)
def operands(code: CodeType, *operations: str) -> list[str]:
    """Return the names and strings that some kinds of instruction take, in nested functions too.

    For example, `operands(code, "LOAD_GLOBAL")` lists the globals that the code reads, each once.
    """
    names = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in operations and isinstance(instruction.argval, str):
            names.append(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += operands(constant, *operations)
    return list(dict.fromkeys(names))


@lru_cache(maxsize=None)
def _possible_imports(code: CodeType, package: str | None) -> list[str]:
    """List the full names of the modules that a function of `package` may import when it runs.

    An import may be relative, at any level, and `from a import b` may import the module `a.b`. All
    those readings are listed.
    """
    package_parts = package.split(".") if package else []
    modules = []
    for name in operands(code, "IMPORT_NAME"):
        for depth in range(len(package_parts) + 1):
            module = ".".join([*package_parts[:depth], name]).strip(".")
            if module:
                modules.append(module)
    submodules = []
    for module in modules:
        for name in operands(code, "IMPORT_FROM"):
            submodules.append(f"{module}.{name}")
    return modules + submodules
