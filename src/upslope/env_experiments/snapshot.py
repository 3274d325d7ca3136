"""Saves an env's state in Python, and puts it back.

The state is put back into the same objects, and not into copies. That keeps two names for one list
as they were, which is a common fault. It also works for envs that `copy.deepcopy` refuses.

Only containers and *open* objects are looked into. An object is open unless it belongs to another
library, such as a physics engine. What such an object holds is left to the env's `reset`.
"""

from __future__ import annotations

import enum
import inspect
import io
import sys
from collections import deque
from typing import Any, Iterator, NamedTuple

import numpy as np

from ..portable.attributes import attributes_of, entries_of, package_of
from ..portable.env_conventions import layers_of
from ..portable.generators import GENERATORS, set_state, state_of
from ..portable.reachable_code import UserCode
from ..portable.shared_variables import Scope, as_written
from ..portable.spaces import array_of

# Anything beyond these limits is taken for constant data. If it does change, replays differ, and
# that shows.
_MAX_OBJECTS = 100_000
_MAX_ITEMS = 10_000
_MAX_ARRAY_BYTES = 8 * 2**20
_MAX_TOTAL_BYTES = 200 * 2**20

_MANY_OBJECTS = 500
"""With more objects than this, it pays to forget the lists and dicts that do not change."""

ATOMS = {int, float, bool, str, bytes, type(None), np.float64, np.float32, np.int64, np.bool_}
"""The usual types that hold no other object, and cannot change."""
SEQUENCES = (list, tuple, deque, set, frozenset)

_OPEN_PACKAGES = {"types", "argparse", "networkx"}
"""Libraries whose objects keep all their state in their attributes."""
_VALUE_PACKAGES = {
    "builtins",
    "numpy",
    "pandas",
    "torch",
    "datetime",
    "decimal",
    "fractions",
    "pathlib",
}
"""Libraries whose objects stay usable once the env has dropped them. A physics body does not."""
_RESOURCE_PACKAGES = {
    "socket",
    "ssl",
    "subprocess",
    "multiprocessing",
    "mmap",
    "sqlite3",
    "serial",
    "zmq",
}
"""Libraries whose objects reach outside the process."""


class Root(NamedTuple):
    """A place where an env's state starts: an attribute of the env or of a class, or a global."""

    label: str
    """As the user's code writes it: `self.goal`, `Maze.walls` or `COINS`."""
    holder: Any
    """The env, the class, or the dict of a module's globals."""
    name: str
    value: Any


class _Saved(NamedTuple):
    """A mutable object, and a shallow copy of what it held."""

    target: Any
    contents: Any


class EnvSnapshot:
    """The contents of every list, dict, array, open object and generator that an env can reach."""

    def __init__(self, env: Any) -> None:
        layers = layers_of(env)
        code = UserCode()
        self.ownership = code.ownership
        self.ownership.adopt_env_class(type(layers[-1]))
        self._users_layers = []
        for layer in layers:
            if self.ownership.owns_class(type(layer)):
                self._users_layers.append(layer)
                code.add(type(layer))
        self._shared_roots = _shared_data(code)

        self.generators: list[Any] = []
        self.resource: str | None = None
        """The kind of file, socket or process that the env holds, if any."""
        self._saved: list[_Saved] = []
        self._bytes_left = _MAX_TOTAL_BYTES
        shared_values = [root.value for root in self._shared_roots]
        for value in self._reachable_from(layers + shared_values):
            if isinstance(value, GENERATORS):
                self.generators.append(value)
            self.resource = self.resource or _resource_kind(value)
            contents = self._copy_contents(value)
            if contents is not None:
                self._saved.append(_Saved(value, contents))

    def roots(self) -> list[Root]:
        """List the roots with the values that they have now, the innermost env's first."""
        roots = []
        for layer in reversed(self._users_layers):
            for name, value in attributes_of(layer).items():
                roots.append(Root(f"self.{name}", layer, name, value))
        for root in self._shared_roots:
            entries = entries_of(root.holder)
            if root.name in entries:
                roots.append(root._replace(value=entries[root.name]))
        return roots

    def restore(self) -> None:
        """Put the env back as it was when the snapshot was taken."""
        for root in self._shared_roots:
            entries = entries_of(root.holder)
            if entries.get(root.name) is not root.value:
                entries[root.name] = root.value
        for target, contents in self._saved:
            if isinstance(target, GENERATORS):
                set_state(target, contents)
            elif isinstance(contents, np.ndarray):
                memory: Any = array_of(target)
                memory[...] = contents
            elif isinstance(contents, dict):
                self._restore_entries(target, contents)
            else:
                self._restore_items(target, contents)

    def has_changed(self) -> bool:
        """Return whether anything but a generator differs from when the snapshot was taken."""
        for root in self._shared_roots:
            if entries_of(root.holder).get(root.name) is not root.value:
                return True
        for target, contents in self._saved:
            if isinstance(target, GENERATORS):
                continue
            if isinstance(contents, np.ndarray):
                memory: Any = array_of(target)
                is_same = memory.tobytes() == contents.tobytes()
            elif isinstance(contents, dict):
                is_same = _holds_the_same_objects(dict(entries_of(target)), contents)
            else:
                is_same = _holds_the_same_objects(target, contents)
            if not is_same:
                return True
        return False

    def forget_constants(self) -> None:
        """Stop restoring what has not changed and slows each restore. Call it after some play.

        That means large arrays, and also lists and dicts if the env has many objects.
        """
        has_many_objects = len(self._saved) > _MANY_OBJECTS
        kept = []
        for saved in self._saved:
            if isinstance(saved.contents, np.ndarray):
                is_constant = _is_large_unchanged_array(saved)
            elif has_many_objects and isinstance(saved.target, (dict, list)):
                is_constant = _holds_the_same_objects(saved.target, saved.contents)
            else:
                is_constant = False
            if not is_constant:
                kept.append(saved)
        self._saved = kept

    def is_open(self, value: Any) -> bool:
        """Return whether this is an object whose attributes are saved and followed."""
        if self.ownership.is_foreign(type(value)) and package_of(value) not in _OPEN_PACKAGES:
            return False
        if isinstance(value, (enum.Enum, type)):
            return False
        is_network = "_backward_hooks" in attributes_of(value)  # Such as an opponent's, in torch.
        return not is_network

    def _reachable_from(self, starts: list[Any]) -> Iterator[Any]:
        """Yield each object, other than an atom, that containers and open objects lead to."""
        waiting = deque(starts)
        seen: set[int] = set()
        while waiting and len(seen) < _MAX_OBJECTS:
            value = waiting.popleft()
            if type(value) in ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            yield value
            if isinstance(value, dict):
                if len(value) <= _MAX_ITEMS:
                    waiting.extend(value.values())
            elif isinstance(value, SEQUENCES):
                if len(value) <= _MAX_ITEMS:
                    waiting.extend(value)
            elif self.is_open(value):
                waiting.extend(attributes_of(value).values())

    def _copy_contents(self, value: Any) -> Any:
        """Return a shallow copy of what a value holds. Return None if it is not to be restored."""
        if isinstance(value, GENERATORS):
            return state_of(value)
        array = array_of(value)
        if array is not None:
            if not array.flags.writeable or array.nbytes > min(_MAX_ARRAY_BYTES, self._bytes_left):
                return None
            self._bytes_left -= array.nbytes
            return array.copy()
        if isinstance(value, (dict, list, deque, set)):
            if len(value) > _MAX_ITEMS:
                return None
            return dict(value) if isinstance(value, dict) else list(value)
        if self.is_open(value) and not isinstance(value, tuple):
            return dict(attributes_of(value))
        return None

    def _restore_entries(self, target: Any, saved: dict[Any, Any]) -> None:
        """Put back a dict's entries or an object's attributes.

        An entry that holds or held a foreign object, such as a physics body, is left as it is. The
        env's `reset` may have destroyed the old one.
        """
        entries = entries_of(target)
        for key in list(entries):
            if key not in saved and not self._holds_foreign_object([entries[key]]):
                del entries[key]
        for key, value in saved.items():
            if key not in entries:
                entries[key] = value
                continue
            current = entries[key]
            if current is not value and not self._holds_foreign_object([current, value]):
                entries[key] = value

    def _restore_items(self, target: Any, saved: list[Any]) -> None:
        """Put back the items of a list, a deque or a set, unless any is a foreign object."""
        if _holds_the_same_objects(target, saved) or self._holds_foreign_object([*target, *saved]):
            return
        target.clear()
        if isinstance(target, set):
            target.update(saved)
        else:
            target.extend(saved)

    def _holds_foreign_object(self, values: list[Any]) -> bool:
        """Return whether the values lead to a library's object, other than mere data."""
        for value in self._reachable_from(values):
            if isinstance(value, (dict, *SEQUENCES, *GENERATORS, enum.Enum)):
                continue
            if not self.is_open(value) and package_of(value) not in _VALUE_PACKAGES:
                return True
        return False


def _shared_data(code: UserCode) -> list[Root]:
    """List the class attributes, and then the globals, in which an env's code keeps data."""
    roots = []
    for scope in (Scope.CLASS, Scope.GLOBAL):
        for key, value in code.variables.items():
            place = code.variables.place_of(key)
            if place.scope is scope and _is_data(value):
                roots.append(Root(as_written(key), place.holder, place.name, value))
    return roots


def _is_data(value: Any) -> bool:
    is_descriptor = hasattr(type(value), "__get__")
    return not (callable(value) or inspect.ismodule(value) or is_descriptor)


def _is_large_unchanged_array(saved: _Saved) -> bool:
    memory: Any = array_of(saved.target)
    return bool(saved.contents.size > _MAX_ITEMS and saved.contents.tobytes() == bytes(memory))


def _holds_the_same_objects(container: Any, saved: Any) -> bool:
    """Return whether a container holds the very objects that its saved copy does, in order."""
    if len(container) != len(saved):
        return False
    if isinstance(container, dict):
        container = container.values()
        saved = saved.values()
    return all(item is saved_item for item, saved_item in zip(container, saved))


def _owner_of_memory(value: Any) -> Any:
    """Return the object whose memory an array or a memoryview views, or else the value itself.

    An array that was unpickled views a memoryview of a buffer that is private to the process.
    """
    if isinstance(value, np.ndarray) and value.base is not None:
        return _owner_of_memory(value.base)
    if isinstance(value, memoryview) and value.obj is not None:
        return _owner_of_memory(value.obj)
    return value


def _resource_kind(value: Any) -> str | None:
    """Name the kind of file, socket or process that a value is, if it is one.

    Shared memory counts too, since a forked copy of the env would write to the original's.
    """
    value = _owner_of_memory(value)
    if isinstance(value, io.IOBase):
        is_in_memory = isinstance(value, (io.StringIO, io.BytesIO))
        if is_in_memory or value in (sys.stdout, sys.stderr) or value.closed:
            return None
        return "an open file"
    package = package_of(value)
    is_shared_tensor = package == "torch" and hasattr(value, "is_shared") and value.is_shared()
    is_from_ctypes = type(value).__name__.startswith("c_")
    if is_shared_tensor or is_from_ctypes or isinstance(value, memoryview):
        return "shared memory"
    if package in _RESOURCE_PACKAGES:
        return f"a {package} object"
    return None
