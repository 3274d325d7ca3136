"""Restoring an env that is written in Python, by setting the attributes that have changed.

What has never changed since the first reset is left to the env's constructor. So constant tables
are not stored, and a repair to the env is not undone when its run is resumed. Each attribute is
stored or left out by itself.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from upslope.envs.state.checksums import Reading
from upslope.envs.state.objects import SHARED, Objects, Slot, root_of
from upslope.envs.state.serialization import DELETED, OpaqueError, Reader, Writer

SMALL_BYTES = 2**12
"""Of a value that is quick enough to store at every reset."""


class Scan(NamedTuple):
    changes: list[Any]
    """`[object, attribute, value]` for each slot that can be stored."""
    left_out: dict[Slot, Reading]
    unchanged: list[Slot]


class Attributes:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._changed: set[Slot] = set()
        """Once a slot has been seen to change, it is state, whatever its value."""
        self._large: set[Slot] = set()
        self._shared_at_start = self.small_values(filter(self._is_global, self._shared_slots()))

    def scan(self) -> Scan:
        """Of the objects that the envs still hold."""
        objects, writer, scan = self._objects, self._writer(), Scan([], {}, [])
        waiting, seen = deque(objects.roots), set(objects.roots)
        while waiting:
            name = waiting.popleft()
            objects.reached = writer.mentioned = []
            for key in dict.fromkeys([*objects.keys(name), *objects.first_marks[name]]):
                mark, reading = objects.mark(slot := (name, key))
                if reading.handles or reading.checksum is None:
                    scan.left_out[slot] = reading
                if mark != objects.first_mark(slot) or slot in self._changed:
                    self._changed.add(slot)
                    try:
                        scan.changes.append([name, key, self._write(writer, slot)])
                    except OpaqueError:
                        scan.left_out[slot] = reading
                elif slot not in scan.left_out:
                    scan.unchanged.append(slot)
            fresh = [each for each in dict.fromkeys(objects.reached) if each not in seen]
            waiting += fresh
            seen.update(fresh)
        return scan

    def follow_late_imports(self) -> None:
        """A module that a step has imported was not seen as it began, so all of it is stored."""
        if self._objects.code.follow_late_imports():
            known = {
                (name, key) for name, keys in self._objects.first_marks.items() for key in keys
            }
            self._objects.discover_shared()
            self._changed.update(
                slot
                for slot in self._shared_slots()
                if slot not in known and not _is_callable(self._objects.value(slot))
            )

    def small_values(self, slots: Iterable[Slot]) -> list[Any]:
        """Like `Scan.changes`, for those of these slots that are quick to store."""
        writer, changes = self._writer(), []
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
        objects = self._objects
        created = [
            [name, key, DELETED]
            for name, key in self._shared_slots()
            if key not in objects.first_marks[name] and self._is_global((name, key))
        ]
        return created + [
            [name, key, value]
            for name, key, value in self._shared_at_start
            if objects.mark((name, key))[0] != objects.first_mark((name, key))
        ]

    def apply(self, changes: list[Any], *, keep_equal: bool = False) -> list[str]:
        """Returns the labels of those that could not be set. With `keep_equal`, a value that is
        right already stays the same object, which may be a view of a simulator's memory."""
        objects, failed = self._objects, []
        reader = Reader(objects.by_name | objects.secrets, objects.classes)
        for name, key, written in changes:
            try:
                if not key:
                    reader.fill(objects.by_name[name], written)
                elif written == DELETED:
                    objects.namespace(name).pop(key, None)
                else:
                    value = reader.read(written)
                    if not (keep_equal and objects.are_equal(objects.value((name, key)), value)):
                        objects.namespace(name)[key] = value
                self._changed.add((name, key))
            except Exception:  # The env's code may have changed in any way.
                failed.append(objects.label((name, key)))
        return failed

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Each attribute then refers to what it did before. Contents are not put back."""
        objects = self._objects
        namespaces = map(objects.namespace, filter(objects.has_attributes, objects.by_name))
        before = [(namespace, dict(namespace)) for namespace in namespaces]
        try:
            yield
        except Exception:
            for namespace, values in before:
                for key in set(namespace) - set(values):
                    del namespace[key]
                namespace.update(values)
            raise

    def _shared_slots(self) -> list[Slot]:
        names = [name for name in self._objects.by_name if root_of(name) == SHARED]
        return [(name, key) for name in names for key in self._objects.keys(name)]

    def _is_global(self, slot: Slot) -> bool:
        """Not a closure's: its function made it for this run, and makes it again for a resume."""
        variable = slot[1] if slot[0] == SHARED else slot[0].split(".")[1]
        return not self._objects.code.variables.in_closure(variable)

    def _writer(self) -> Writer:
        secrets = {text: name for name, text in self._objects.secrets.items()}
        return Writer(self._objects.names, self._objects.classes, secrets)

    def _write(self, writer: Writer, slot: Slot, max_bytes: int | None = None) -> Any:
        name, key = slot
        if name in self._objects.sealed:
            raise OpaqueError
        value = self._objects.value(slot)
        return writer.entry(
            value, self._objects.attribute_name(slot), in_place=not key, max_bytes=max_bytes
        )


def _is_callable(value: Any) -> bool:
    return callable(value) or type(value) is classmethod
