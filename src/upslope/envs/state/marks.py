"""Checksums the values that envs hold, each apart from the named objects that it refers to.

A *slot* is an attribute of a named object, or the contents of a named container (`objects.py`).
Inside a slot's value, another named object counts only by its name, since it has slots of its own.
A *fixture* (code, a lock or a log) counts only by its identity. A *handle* is an object whose state
cannot be read, such as a socket or a simulator.
"""

from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

from upslope.envs.state.checksums import LOCKS, Reading, is_fixture, read, read_to_first_handle
from upslope.envs.state.objects import EnvObjects, Slot
from upslope.envs.state.serialization import ABSENT, SCALARS

_NOTHING_TO_READ = Reading(checksum=0, handles=[])


class Mark(NamedTuple):
    """What one look at a slot shows."""

    token: Any
    """Stays equal, within this process, for as long as the slot's value is unchanged."""
    reading: Reading
    reached: list[str]
    """The names of the objects that the value refers to."""


def mark_of(objects: EnvObjects, slot: Slot, on_meet: Callable[[Any], None] | None = None) -> Mark:
    """Look at a slot. `on_meet` is called with each object inside its value, and may name it."""
    value = objects.value(slot)
    if value is ABSENT:
        return Mark(ABSENT, _NOTHING_TO_READ, [])
    if type(value) in SCALARS:
        return Mark((type(value), value), _NOTHING_TO_READ, [])
    name = objects.name_by_id.get(id(value))
    if name and not slot.is_contents:
        return Mark(name, _NOTHING_TO_READ, [name])

    stand_ins = _StandIns(objects, value, on_meet=on_meet)
    reading = read(value, stand_ins)
    return Mark((reading.checksum, reading.handle_ids()), reading, stand_ins.reached)


def portable_checksum(objects: EnvObjects, slot: Slot) -> int | None:
    """Return a checksum of a slot that another process gets too.

    Returns None if the slot's owner is unknown, if it holds a handle, or if it holds a secret,
    which might be guessed from its checksum.
    """
    if slot.owner not in objects.by_name or objects.holds_a_secret(slot):
        return None
    value = objects.value(slot)
    reading = read(value, _StandIns(objects, value, is_portable=True))
    if reading.handles:
        return None
    return reading.checksum


def find_first_handle(objects: EnvObjects, slot: Slot, max_bytes: int) -> Reading:
    """Checksum a slot, stopping at `max_bytes` or at its first handle."""
    value = objects.value(slot)
    return read_to_first_handle(value, _StandIns(objects, value), max_bytes)


def checksum_of(objects: EnvObjects, value: Any) -> int | None:
    """Checksum a value that need not be in any slot. Return None if it holds a handle."""
    return read_to_first_handle(value, _StandIns(objects)).checksum


def are_equal(objects: EnvObjects, first: Any, second: Any) -> bool:
    """Return whether two values have the same checksum and the same handles."""
    stand_ins = _StandIns(objects)
    return read(first, stand_ins) == read(second, stand_ins)


class _StandIns:
    """Tells the checksummer what to read in place of named objects and fixtures.

    `subject` is the value being read, which is opened even if it has a name. With `is_portable`,
    a fixture is described without its address, which differs from process to process.
    """

    def __init__(
        self,
        objects: EnvObjects,
        subject: Any = None,
        *,
        is_portable: bool = False,
        on_meet: Callable[[Any], None] | None = None,
    ) -> None:
        self._objects = objects
        self._subject = subject
        self._is_portable = is_portable
        self._on_meet = on_meet
        self.reached: list[str] = []
        """The names of the objects that were met."""

    def __call__(self, value: Any) -> Any:
        """Return what stands in for an object, or None if the object itself is to be read."""
        name_by_id = self._objects.name_by_id
        is_subject = value is self._subject
        if self._on_meet and not (is_subject and id(value) in name_by_id):
            self._on_meet(value)
        if is_subject and not is_fixture(value):
            return None
        name = name_by_id.get(id(value))
        if name is not None:
            self.reached.append(name)
            return name
        if not is_fixture(value) or self._is_lock_of_sealed_subject(value):
            return None

        title = getattr(value, "__qualname__", "")
        if self._is_portable:
            return _describe_fixture(value, title)
        # A bound method is a new object each time that it is looked up, so its instance counts.
        return title, id(getattr(value, "__self__", value))

    def _is_lock_of_sealed_subject(self, value: Any) -> bool:
        """Return whether this is a lock inside a library's object that is only compared whole.

        Such a lock, as in a queue, gets no stand-in, and so it is reported as a handle.
        """
        subject_name = self._objects.name_by_id.get(id(self._subject))
        return subject_name in self._objects.sealed and isinstance(value, LOCKS)


def _describe_fixture(fixture: Any, title: str) -> Any:
    """Describe a function by its code and the values that it holds, and others by their title.

    That tells apart functions of one name, such as the lambdas that a curriculum makes in turn.
    """
    function = getattr(fixture, "__func__", fixture)
    if type(function) is not FunctionType:
        return title
    closure = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            closure.append(cell.cell_contents)
    code = function.__code__
    constants = [constant for constant in code.co_consts if type(constant) in SCALARS]
    defaults = (function.__defaults__, function.__kwdefaults__)
    bound_to = getattr(fixture, "__self__", None)
    return title, code.co_code, code.co_names, constants, defaults, closure, bound_to
