"""Restoring an env that is written in Python, by setting the attributes that have changed.

What has never changed since the first reset is left to the env's constructor. So constant tables
are not stored, and a repair to the env is not undone when its run is resumed. Each attribute is
stored or left out by itself, and one that is left out is known by its name.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import VectorEnv

from upslope.envs.checksums import (
    LOCKS,
    Checksummer,
    Reading,
    is_code,
    is_lock_or_outlet,
    is_outlet,
)
from upslope.envs.code import OwnCode
from upslope.envs.values import (
    ABSENT,
    DELETED,
    MUTABLE,
    SCALARS,
    OpaqueError,
    Reader,
    Writer,
    class_name,
    is_record,
)

MAX_OBJECTS_AN_ENV = 2_000
"""Further ones are not followed one by one, and are stored with whatever holds them."""

SMALL_BYTES = 2**12
"""Of a value that is quick enough to store at every reset."""

SHARED = "shared"
"""The object whose attributes are the class attributes, globals and closures of the env's code."""

Slot = tuple[str, str]
"""An object's name and one of its attributes. The empty attribute is a container's contents."""


class Scan(NamedTuple):
    changes: list[Any]
    """`[object, attribute, value]` for each slot that can be stored."""
    left_out: dict[Slot, Reading]


class Attributes:
    """Names each object that `roots` reach by its path, such as `0.env.state`, which finds the same
    object in fresh copies of the envs."""

    def __init__(self, roots: list[Any], envs: int) -> None:
        self._changed: set[Slot] = set()
        """Once a slot has been seen to change, it is state, whatever its value."""
        self._large: set[Slot] = set()
        self._objects: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._labels: dict[str, str] = {}
        self._sealed: set[str] = set()
        """Objects that are compared whole and never set: handles, and what `_wraps_a_handle`."""
        self._classes: dict[str, type] = {}
        self._before: dict[str, dict[str, Any]] = {}
        self._code, self._room = OwnCode(), MAX_OBJECTS_AN_ENV * envs
        self._checksummer = Checksummer(self._stand_in)

        # What `_stand_in` needs to know of the value that is being read.
        self._subject: Any = None
        self._reached: list[str] = []
        self._discovering: Slot | None = None
        self._found = 0
        self._outlets: list[Any] = []
        self._portable = False

        self._roots = [*map(str, range(len(roots))), SHARED]
        for name, root in zip(self._roots, roots, strict=False):  # The last name has no root.
            self._code.adopt(type(root).__module__)
            self._name(root, name, class_name(root))
        self._discover()
        self._shared_at_start = self.small_values(
            (name, key) for name in self._before if _is_shared(name) for key in self._before[name]
        )

    def scan(self) -> Scan:
        """Of the objects that the envs still hold."""
        writer, scan = Writer(self._names, self._classes), Scan([], {})
        waiting, seen = deque(self._roots), set(self._roots)
        while waiting:
            name = waiting.popleft()
            self._reached = writer.mentioned = []
            for key in dict.fromkeys([*self._keys(name), *self._before[name]]):
                slot, (mark, reading) = (name, key), self._mark((name, key))
                changed = mark != self._before[name].get(key, ABSENT)
                if reading.handles or reading.checksum is None:
                    scan.left_out[slot] = reading
                if changed or slot in self._changed:
                    self._changed.add(slot)
                    try:
                        scan.changes.append([name, key, self._write(writer, slot)])
                    except OpaqueError:
                        scan.left_out[slot] = reading
            fresh = [each for each in dict.fromkeys(self._reached) if each not in seen]
            waiting += fresh
            seen.update(fresh)
        return scan

    def small_values(self, slots: Iterable[Slot]) -> list[Any]:
        """Like `Scan.changes`, for those of these slots that are quick to store."""
        writer, changes = Writer(self._names, self._classes), []
        for slot in slots:
            try:
                if slot not in self._large:
                    changes.append([*slot, self._write(writer, slot, SMALL_BYTES)])
            except OpaqueError:
                self._large.add(slot)
        return changes

    def shared_at_start(self) -> list[Any]:
        """The first values of the shared variables that have changed since. Unlike an env's own
        attributes, they are not made afresh with it."""
        names = [name for name in self._before if _is_shared(name)]
        first = {(name, key): value for name, key, value in self._shared_at_start}
        first |= {
            (n, key): DELETED for n in names for key in self._keys(n) if key not in self._before[n]
        }
        return [
            [name, key, value]
            for (name, key), value in first.items()
            if self._mark((name, key))[0] != self._before[name].get(key, ABSENT)
        ]

    def first_handle(self, slot: Slot) -> Reading:
        """The slot is read only that far, and only while that is quick."""
        self._subject = self._value(slot)
        return self._checksummer.read(self._subject, SMALL_BYTES, to_a_handle=True)

    def checksum(self, slot: Slot) -> int | None:
        """One that another process gets too. None if the slot is unknown, or holds a handle."""
        if slot[0] not in self._objects:
            return None
        self._portable = True
        reading, self._portable = self._read(slot), False
        return None if reading.handles else reading.checksum

    def holds(self, slot: Slot, test: Callable[[Any], bool]) -> bool:
        with suppress(Exception):
            return test(self._value(slot))
        return False

    def label(self, slot: Slot) -> str:
        """As the user's code has it, such as `Maze.walls`."""
        name, key = slot
        owner = self._labels.get(name, name) if name != SHARED else ""
        return re.sub(r"#\d+", "", ".".join(filter(None, (owner, key))))

    def apply(self, changes: list[Any], *, keep_equal: bool = False) -> list[str]:
        """Returns the labels of those that could not be set. With `keep_equal`, a value that is
        right already stays the same object, which may be a view of a simulator's memory."""
        reader, failed = Reader(self._objects, self._classes), []
        for name, key, written in changes:
            try:
                if not key:
                    reader.fill(self._objects[name], written)
                elif written == DELETED:
                    self._namespace(name).pop(key, None)
                else:
                    namespace, value = self._namespace(name), reader.read(written)
                    if not (keep_equal and self._equal(namespace.get(key, ABSENT), value)):
                        namespace[key] = value
                self._changed.add((name, key))
            except Exception:  # The env's code may have changed in any way.
                failed.append(self.label((name, key)))
        return failed

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Each attribute then refers to what it did before. Contents are not put back."""
        before = {
            name: dict(self._namespace(name)) for name in self._objects if self._has_keys(name)
        }
        try:
            yield
        except Exception:
            for name, values in before.items():
                namespace = self._namespace(name)
                for key in set(namespace) - set(values):
                    del namespace[key]
                namespace.update(values)
            raise

    def _discover(self) -> None:
        """The envs' own objects come first: stored runs know them by those names."""
        self._visit_new_objects()
        self._objects[SHARED], self._before[SHARED] = self._code.variables, {}
        while keys := [key for key in self._keys(SHARED) if key not in self._before[SHARED]]:
            self._visit(SHARED, keys)
            self._visit_new_objects()
        for cls in self._code.classes:
            self._classes.setdefault(cls.__qualname__, cls)

    def _visit_new_objects(self) -> None:
        while names := [name for name in self._objects if name not in self._before]:
            for name in names:
                self._before[name] = {}
                self._visit(name, self._keys(name))

    def _visit(self, name: str, keys: list[str]) -> None:
        for key in keys:
            slot, value = (name, key), self._value((name, key))
            with suppress(Exception):  # A dead proxy raises at any question.
                followed = isinstance(value, MUTABLE) or (
                    is_record(value) and not _is_fixture(value)
                )
                if key and followed:
                    self._name(value, f"{name}.{key}", self.label(slot))
            self._discovering, self._found = None if name in self._sealed else slot, 0
            mark, reading = self._mark(slot)
            self._discovering = None
            # With names, these no longer keep the container that holds them from being stored.
            if name not in self._sealed and (unnamed := [*reading.handles, *self._outlets]):
                for number, each in enumerate(unnamed):
                    self._name(each, f"{name}.{key}.handle{number}", self.label(slot))
                mark, self._outlets = self._mark(slot)[0], []
            self._before[name][key] = mark

    def _name(self, value: Any, name: str, label: str) -> None:
        if id(value) in self._names or len(self._objects) > self._room:
            return
        self._objects[name], self._names[id(value)], self._labels[name] = value, name, label
        if isinstance(value, gymnasium.Env | VectorEnv):
            self._code.adopt(type(value).__module__)
        if is_record(value) and not _is_fixture(value) and not self._wraps_a_handle(value):
            self._labels[name] = type(value).__name__
            self._code.add(value)
        elif not isinstance(value, MUTABLE):
            self._sealed.add(name)
            return
        self._classes.setdefault(class_name(value), type(value))

    def _wraps_a_handle(self, record: Any) -> bool:
        """As a library's queue, process or writer does. Setting its insides would break it."""

        def is_foreign(value: Any) -> bool:
            module = type(value).__module__
            return not (self._code.owns(module) or module.startswith(("gym", "upslope.", "ale_py")))

        def opened(value: Any) -> Any:
            if is_code(value) or is_outlet(value):
                return ()
            if not is_record(value):
                return None
            return list(vars(value).values()) if is_foreign(value) else ()

        return is_foreign(record) and bool(
            Checksummer(opened).read(record, to_a_handle=True).handles
        )

    def _stand_in(self, value: Any) -> Any:
        """For code, and for an object that is followed by itself, only which one it is counts."""
        if self._discovering is not None and not (
            value is self._subject and id(value) in self._names
        ):
            self._meet(value, self._discovering)
        if value is self._subject and not _is_fixture(value):
            return None
        if (name := self._names.get(id(value))) is not None:
            self._reached.append(name)
            return name
        inside_sealed = self._names.get(id(self._subject)) in self._sealed
        if not _is_fixture(value) or (inside_sealed and isinstance(value, LOCKS)):
            return None
        title = getattr(value, "__qualname__", "")
        # A bound method is a new object each time that it is looked up.
        return title if self._portable else (title, id(getattr(value, "__self__", value)))

    def _meet(self, value: Any, slot: Slot) -> None:
        if is_code(value):
            self._code.add(value)
        elif _is_fixture(value):
            self._outlets.append(value)
        elif is_record(value):
            self._found += 1
            self._name(value, f"{'.'.join(filter(None, slot))}.{self._found}", self.label(slot))
        else:
            self._classes.setdefault(class_name(value), type(value))

    def _mark(self, slot: Slot) -> tuple[Any, Reading]:
        """What is equal as long as the slot is unchanged."""
        value = self._value(slot)
        if value is ABSENT or type(value) in SCALARS:
            return value if value is ABSENT else (type(value), value), Reading(0, [])
        if slot[1] and (name := self._names.get(id(value))):
            self._reached.append(name)
            return name, Reading(0, [])
        reading = self._read(slot)
        return (reading.checksum, *map(id, reading.handles)), reading

    def _read(self, slot: Slot) -> Reading:
        self._subject = self._value(slot)
        return self._checksummer.read(self._subject)

    def _equal(self, first: Any, second: Any) -> bool:
        self._subject = None
        return self._checksummer.read(first) == self._checksummer.read(second)

    def _write(self, writer: Writer, slot: Slot, max_bytes: int | None = None) -> Any:
        name, key = slot
        if name in self._sealed:
            raise OpaqueError
        return writer.entry(self._value(slot), in_place=not key, max_bytes=max_bytes)

    def _has_keys(self, name: str) -> bool:
        return name not in self._sealed and not isinstance(self._objects[name], MUTABLE)

    def _keys(self, name: str) -> list[str]:
        return list(self._namespace(name)) if self._has_keys(name) else [""]

    def _namespace(self, name: str) -> MutableMapping[str, Any]:
        return self._code.variables if name == SHARED else vars(self._objects[name])

    def _value(self, slot: Slot) -> Any:
        name, key = slot
        return self._namespace(name).get(key, ABSENT) if key else self._objects[name]


def _is_fixture(value: Any) -> bool:
    """It holds nothing of an episode."""
    return is_code(value) or is_lock_or_outlet(value)


def _is_shared(name: str) -> bool:
    return name.partition(".")[0] == SHARED
