"""Saves an env's state in Python, and puts it back.

The state is put back into the same objects, and not into copies. That keeps two names for one list
as they were, which is a common fault. It also works for envs that `copy.deepcopy` refuses.
"""

from __future__ import annotations

import dis
import enum
import inspect
import io
import os
import random
import sys
import types
from collections import deque
from contextlib import suppress
from typing import Any, Iterator, NamedTuple

import numpy as np

MAX_OBJECTS = 100_000
MAX_ITEMS = 10_000
MAX_ARRAY_BYTES = 8 * 2**20
MAX_BYTES = 200 * 2**20
"""Anything larger is taken for constant data. If it does change, replays differ, and that shows."""
_MANY_OBJECTS = 500

GENERATORS = np.random.Generator, np.random.RandomState, random.Random
ATOMS = {int, float, bool, str, bytes, type(None), np.float64, np.float32, np.int64, np.bool_}
SEQUENCES = list, tuple, deque, set, frozenset
_FRAMEWORKS = {"gymnasium", "gym", "upslope"}
_RECORDS = {"types", "argparse", "networkx"}
"""Packages whose objects keep all their state in their attributes."""
_VALUES = {"builtins", "numpy", "pandas", "torch", "datetime", "decimal", "fractions", "pathlib"}
"""Packages whose objects stay usable once the env has dropped them. A physics body does not."""
_RESOURCES = {"socket", "ssl", "subprocess", "multiprocessing", "mmap", "sqlite3", "serial", "zmq"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__)  # noqa: PTH120
_HERE = os.path.dirname(__file__)  # noqa: PTH120


def layers_of(env: Any) -> list[Any]:
    """From the outermost wrapper in. `plain` is the object inside `upslope.adapt`."""
    layers = [env]
    for name in "env", "plain":
        while hasattr(inner := attributes_of(layers[-1]).get(name), "step") and inner not in layers:
            layers.append(inner)
    return layers


class OwnCode:
    """Tells the env's own code from libraries. An installed env's package is its own code."""

    def __init__(self, env: Any) -> None:
        self._modules: tuple[str, ...] = ()
        self._classes: dict[type, bool] = {}
        for kind in type(layers_of(env)[-1]).__mro__[:-1]:
            package, part = [*kind.__module__.split("."), ""][:2]
            if package not in _FRAMEWORKS | {"typing", "abc"}:
                self._modules += (f"{package}.",)
            elif part == ("tasks" if package == "upslope" else "envs"):
                self._modules += (f"{package}.{part}.",)

    def has_code(self, file: str, module: str | None) -> bool:
        return f"{module}.".startswith(self._modules) or not _is_library(file, module or "")

    def has_class(self, kind: type) -> bool:
        if package_of(kind) == "native":
            return False
        if kind not in self._classes:
            module = sys.modules.get(kind.__module__)
            nameless = kind.__module__ in sys.builtin_module_names or "." in kind.__module__
            file = getattr(module, "__file__", None) or (_STANDARD_LIBRARY if nameless else "")
            self._classes[kind] = self.has_code(file, kind.__module__)
        return self._classes[kind]


def _is_library(file: str, module: str) -> bool:
    ours = module.partition(".")[0] in (*_FRAMEWORKS, "upslope_recorder")
    return ours or file.startswith((_STANDARD_LIBRARY, _HERE, "<frozen")) or "-packages" in file


class Scope(NamedTuple):
    """Where state may live: an env's attributes, its class's, or the globals that its code uses."""

    prefix: str
    holder: Any
    names: list[str] | None = None
    """None for all that it has."""

    def items(self) -> list[tuple[str, Any]]:
        known = self.holder if isinstance(self.holder, dict) else attributes_of(self.holder)
        return [(name, known[name]) for name in self.names or list(known) if name in known]


def scopes_of(env: Any, own: OwnCode) -> list[Scope]:
    layers = [layer for layer in layers_of(env) if own.has_class(type(layer))]
    scopes = [Scope("self.", layer) for layer in reversed(layers)]
    waiting: list[Any] = [type(layer) for layer in layers]
    seen: set[Any] = set()
    while waiting:
        code = inspect.unwrap(waiting.pop())
        if isinstance(code, enum.EnumMeta):
            continue
        if isinstance(code, type) and code not in seen and own.has_class(code):
            data = [name for name, value in vars(code).items() if _is_data(name, value)]
            scopes += [Scope(f"{code.__name__}.", code, data)] if data else []
            members = [getattr(each, "__func__", each) for each in vars(code).values()]
            waiting += [*code.__bases__, *filter(inspect.isfunction, members)]
        elif inspect.isfunction(code) and code not in seen:
            if not own.has_code(code.__code__.co_filename, code.__module__):
                continue
            used = {n: code.__globals__[n] for n in _names(code.__code__) if n in code.__globals__}
            data = [name for name, value in used.items() if _is_data(name, value)]
            data = [name for name in data if (id(code.__globals__), name) not in seen]
            seen.update((id(code.__globals__), name) for name in data)
            scopes += [Scope("", code.__globals__, data)] if data else []
            waiting += [v for v in used.values() if inspect.isfunction(v) or inspect.isclass(v)]
        seen.add(code)
    return scopes


def _names(code: types.CodeType) -> list[str]:
    """The globals that it reads or writes, also in its comprehensions."""
    names = [each.argval for each in dis.get_instructions(code) if "_GLOBAL" in each.opname]
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return names + [name for each in inner for name in _names(each)]


def _is_data(name: str, value: Any) -> bool:
    is_code = callable(value) or inspect.ismodule(value) or hasattr(type(value), "__get__")
    return not is_code and not name.startswith(("__", "_abc"))


def attributes_of(value: Any) -> Any:
    with suppress(AttributeError):
        return (
            object.__getattribute__(value, "__dict__") if type(value) is not type else vars(value)
        )
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)}


def package_of(kind: type) -> str:
    """The class of a C extension may name no module."""
    return str(getattr(kind, "__module__", "native")).partition(".")[0]


def _package(value: Any) -> str:
    return package_of(type(value)).lstrip("_")


class Snapshot:
    """The contents of every list, dict, array, object and generator that the env can reach."""

    def __init__(self, env: Any) -> None:
        self.own, self._room = OwnCode(env), MAX_BYTES
        self.scopes = scopes_of(env, self.own)
        self._shared = [(scope, scope.items()) for scope in self.scopes if scope.names]
        roots = [*layers_of(env), *(value for _, items in self._shared for _, value in items)]
        objects = list(self._reach(roots))
        self.generators = [each for each in objects if isinstance(each, GENERATORS)]
        self.resource = next(filter(None, map(_resource, objects)), None)
        """The kind of file, socket or process that the env holds, if any."""
        saved = ((each, self._contents(each)) for each in objects)
        self._saved = [(each, contents) for each, contents in saved if contents is not None]

    def restore(self) -> None:
        for scope, items in self._shared:
            now = dict(scope.items())
            for name, value in items:
                if now.get(name) is not value:
                    put(scope.holder, name, value)
        for target, contents in self._saved:
            if isinstance(target, GENERATORS):
                set_generator_state(target, contents)
            elif isinstance(contents, np.ndarray):
                array_of(target)[...] = contents
            elif isinstance(contents, dict):
                self._restore_entries(target, contents)
            elif not _unchanged(target, contents) and not self._is_native([*target, *contents]):
                target.clear()
                (target.update if isinstance(target, set) else target.extend)(contents)

    def forget_constants(self) -> None:
        """Call it after some play. Large tables that have not changed would slow each restore."""
        many = len(self._saved) > _MANY_OBJECTS

        def is_constant(target: Any, contents: Any) -> bool:
            if isinstance(contents, np.ndarray):
                return contents.size > MAX_ITEMS and contents.tobytes() == bytes(array_of(target))
            return many and isinstance(target, (dict, list)) and _unchanged(target, contents)

        self._saved = [pair for pair in self._saved if not is_constant(*pair)]

    def _restore_entries(self, target: Any, saved: dict[Any, Any]) -> None:
        now = target if isinstance(target, dict) else attributes_of(target)
        for key in [key for key in now if key not in saved and not self._is_native([now[key]])]:
            if isinstance(target, dict):
                del target[key]
            else:
                object.__delattr__(target, key)
        for key, value in saved.items():
            current = now.get(key)
            if key not in now or (current is not value and not self._is_native([current, value])):
                put(target, key, value)

    def _is_native(self, values: list[Any]) -> bool:
        """Whether they hold another library's object. Such an attribute is left to `reset`."""
        return any(
            not isinstance(each, (dict, *SEQUENCES, *GENERATORS, enum.Enum))
            and not self.is_record(each)
            and _package(each) not in _VALUES
            for each in self._reach(values)
        )

    def is_record(self, value: Any) -> bool:
        """Whether it is an object whose attributes are followed."""
        is_known = _package(value) in _FRAMEWORKS | _RECORDS or self.own.has_class(type(value))
        if not is_known or isinstance(value, (enum.Enum, type)):
            return False
        return "_backward_hooks" not in attributes_of(value)  # A network, such as an opponent.

    def _reach(self, roots: list[Any]) -> Iterator[Any]:
        waiting = deque(roots)
        seen: set[int] = set()
        while waiting and len(seen) < MAX_OBJECTS:
            value = waiting.popleft()
            if type(value) in ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            yield value
            if isinstance(value, (dict, *SEQUENCES)):
                if len(value) <= MAX_ITEMS:
                    waiting.extend(value.values() if isinstance(value, dict) else value)
            elif self.is_record(value):
                waiting.extend(attributes_of(value).values())

    def _contents(self, value: Any) -> Any:
        if isinstance(value, GENERATORS):
            return generator_state(value)
        array = array_of(value)
        if array is not None:
            if not array.flags.writeable or array.nbytes > min(MAX_ARRAY_BYTES, self._room):
                return None
            self._room -= array.nbytes
            return array.copy()
        if isinstance(value, (dict, list, deque, set)):
            kind: Any = dict if isinstance(value, dict) else list
            return kind(value) if len(value) <= MAX_ITEMS else None
        is_record = self.is_record(value) and not isinstance(value, tuple)
        return dict(attributes_of(value)) if is_record else None


def _unchanged(target: Any, contents: Any) -> bool:
    pairs = zip(target.values(), contents.values()) if isinstance(target, dict) else None
    return len(target) == len(contents) and all(a is b for a, b in pairs or zip(target, contents))


def array_of(value: Any) -> Any:
    """An array itself, or a tensor's memory as an array."""
    if _package(value) == "torch":
        with suppress(Exception):  # It is on a GPU, or is no tensor.
            return value.detach().numpy()
    return value if isinstance(value, np.ndarray) else None


def _resource(value: Any) -> str | None:
    """Shared memory counts too: a forked copy would write to the original's."""
    while isinstance(value, np.ndarray) and value.base is not None:
        value = value.base
    if isinstance(value, io.IOBase):
        harmless = isinstance(value, (io.StringIO, io.BytesIO)) or value in (sys.stdout, sys.stderr)
        return None if harmless or value.closed else "an open file"
    is_shared = _package(value) == "torch" and hasattr(value, "is_shared") and value.is_shared()
    if is_shared or isinstance(value, memoryview) or type(value).__name__[:2] == "c_":
        return "shared memory"
    return f"a {_package(value)} object" if _package(value) in _RESOURCES else None


def put(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, dict):
        holder[key] = value
    else:
        (setattr if isinstance(holder, type) else object.__setattr__)(holder, key, value)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "getstate") else generator.set_state)(state)
