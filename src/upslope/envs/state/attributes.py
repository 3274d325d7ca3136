"""Saves and restores an env that is written in Python, by the attributes that have changed.

What has never changed since the first reset is left to the env's constructor. So constant tables
are not stored, and a repair to the env is not undone when its run is resumed.

A *slot* is an attribute of a named object, or the contents of a named container (`objects.py`).
Each slot is stored or left out by itself.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from upslope.envs.state.checksums import Reading
from upslope.envs.state.discovery import discover_shared
from upslope.envs.state.marks import are_equal, mark_of
from upslope.envs.state.objects import SHARED, EnvObjects, Slot
from upslope.envs.state.serialization import DELETED, Reader, UnwritableError, Writer

SMALL_BYTES = 2**12
"""A value of up to this size is quick enough to store at every reset."""

Written = dict[Slot, Any]
"""The values of some slots, in the form that `serialization.Writer` gives them."""


def as_entries(written: Written) -> list[Any]:
    """List written values as a checkpoint holds them: `[owner, attribute, value]` for each."""
    return [[slot.owner, slot.attribute, value] for slot, value in written.items()]


@dataclass
class Scan:
    """The slots of some envs at one moment, sorted by what a checkpoint can do with them."""

    changed: Written = field(default_factory=dict)
    left_out: dict[Slot, Reading] = field(default_factory=dict)
    """Those that cannot be read whole, or have changed and cannot be written."""
    unchanged: list[Slot] = field(default_factory=list)


class AttributeStore:
    """Writes the slots that differ from those of fresh envs, and sets them in fresh envs."""

    def __init__(self, objects: EnvObjects) -> None:
        self._objects = objects
        self._ever_changed: set[Slot] = set()
        """Once a slot has been seen to change, it is state, whatever its value."""
        self._not_small: set[Slot] = set()
        self._first_global_values = self.write_small(self._global_slots())

    def scan(self) -> Scan:
        """Go through the objects that the envs still hold, and write the slots that changed."""
        objects = self._objects
        scan = Scan()
        writer = self._new_writer()
        waiting = deque(objects.roots)
        seen = set(objects.roots)
        while waiting:
            owner = waiting.popleft()
            present_or_deleted = dict.fromkeys(objects.slots(owner) + objects.first_slots(owner))
            for slot in present_or_deleted:
                for name in self._scan_slot(slot, scan, writer):
                    if name not in seen:
                        seen.add(name)
                        waiting.append(name)
        return scan

    def _scan_slot(self, slot: Slot, scan: Scan, writer: Writer) -> list[str]:
        """Enter one slot in the scan. Return the names of the objects that it refers to."""
        mark = mark_of(self._objects, slot)
        # A handle is an object whose state cannot be read, such as a socket.
        if mark.reading.handles or mark.reading.checksum is None:
            scan.left_out[slot] = mark.reading
        is_as_when_fresh = mark.token == self._objects.first_mark(slot)
        if is_as_when_fresh and slot not in self._ever_changed:
            if slot not in scan.left_out:
                scan.unchanged.append(slot)
            return mark.reached

        self._ever_changed.add(slot)
        try:
            scan.changed[slot] = self._write(writer, slot)
        except UnwritableError:
            scan.left_out[slot] = mark.reading
        return mark.reached + writer.take_mentioned_names()

    def follow_late_imports(self) -> None:
        """Take in the variables of the user's modules that a step has imported.

        Their first values were never seen, so all their data counts as changed.
        """
        objects = self._objects
        if not objects.code.follow_late_imports():
            return
        known_before: set[Slot] = set()
        for owner in objects.first_marks:
            known_before.update(objects.first_slots(owner))
        discover_shared(objects)
        for slot in self._shared_slots():
            if slot not in known_before and not _is_callable(objects.value(slot)):
                self._ever_changed.add(slot)

    def write_small(self, slots: Iterable[Slot]) -> Written:
        """Write those of the slots that are quick to store. One that fails is not tried again."""
        writer = self._new_writer()
        written = {}
        for slot in slots:
            if slot in self._not_small:
                continue
            try:
                written[slot] = self._write(writer, slot, SMALL_BYTES)
            except UnwritableError:
                self._not_small.add(slot)
        return written

    def first_values_of_changed_globals(self) -> Written:
        """Return what puts the globals and class attributes back as they were at the start.

        Unlike an env's own attributes, they are not made afresh with the env.
        """
        objects = self._objects
        written: Written = {}
        for slot in self._global_slots():
            if not objects.was_discovered(slot):  # It did not exist at the start.
                written[slot] = DELETED
        for slot, first_value in self._first_global_values.items():
            if mark_of(objects, slot).token != objects.first_mark(slot):
                written[slot] = first_value
        return written

    def apply(self, entries: list[Any], *, keep_equal: bool = False) -> list[str]:
        """Set slots from a checkpoint's entries. Return the labels of those that could not be set.

        With `keep_equal`, a value that is right already stays the same object, since it may be a
        view of a simulator's memory.
        """
        objects = self._objects
        reader = Reader(objects.by_name | objects.secrets, objects.classes)
        failed = []
        for owner, attribute, written in entries:
            slot = Slot(owner, attribute)
            try:
                self._set(slot, written, reader, keep_equal)
                self._ever_changed.add(slot)
            except Exception:  # The env's code may have changed in any way.
                failed.append(objects.label(slot))
        return failed

    def _set(self, slot: Slot, written: Any, reader: Reader, keep_equal: bool) -> None:
        """Refill a container in place, or delete or replace an attribute."""
        objects = self._objects
        if slot.is_contents:
            reader.fill(objects.value(slot), written)
        elif written == DELETED:
            objects.attributes(slot.owner).pop(slot.attribute, None)
        else:
            value = reader.read(written)
            if not (keep_equal and are_equal(objects, objects.value(slot), value)):
                objects.attributes(slot.owner)[slot.attribute] = value

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Make each attribute refer to the object that it did before, if the block raises.

        The contents of containers are not put back.
        """
        before = []
        for name in self._objects.by_name:
            if self._objects.has_attributes(name):
                attributes = self._objects.attributes(name)
                before.append((attributes, dict(attributes)))
        try:
            yield
        except Exception:
            for attributes, old_values in before:
                for added in set(attributes) - set(old_values):
                    del attributes[added]
                attributes.update(old_values)
            raise

    def _shared_slots(self) -> list[Slot]:
        """List the shared variables, and the slots of the objects that are named after them."""
        slots = []
        for name in self._objects.by_name:
            if name.partition(".")[0] == SHARED:
                slots += self._objects.slots(name)
        return slots

    def _global_slots(self) -> list[Slot]:
        """List the shared slots, without those of closures.

        A closure's function made it for this run, and makes it again for a resume.
        """
        slots = []
        for slot in self._shared_slots():
            if slot.owner == SHARED:
                variable = slot.attribute
            else:  # The owner is named `shared.<variable>`, perhaps with more after that.
                variable = slot.owner.split(".")[1]
            if not self._objects.code.variables.is_in_closure(variable):
                slots.append(slot)
        return slots

    def _new_writer(self) -> Writer:
        return Writer(self._objects.name_by_id, self._objects.classes, self._objects.secrets)

    def _write(self, writer: Writer, slot: Slot, max_bytes: int | None = None) -> Any:
        """Return a slot's value in its written form. Raises `UnwritableError` if it has none."""
        if slot.owner in self._objects.sealed:  # Such as a socket, or a queue with its locks.
            raise UnwritableError
        value = self._objects.value(slot)
        return writer.write(
            value, slot.variable_name, contents_only=slot.is_contents, max_bytes=max_bytes
        )


def _is_callable(value: Any) -> bool:
    return callable(value) or type(value) is classmethod
