"""The objects that copies of an env hold, under names that find them again in fresh copies."""

import pickle
import re
import zlib
from collections.abc import MutableMapping
from contextlib import suppress
from types import FunctionType
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from upslope.envs.state.checksums import (
    LOCKS,
    Checksummer,
    ContentChecksummer,
    Reading,
    is_code,
    is_lock_or_outlet,
    is_outlet,
)
from upslope.envs.state.reachable_code import UserCode
from upslope.envs.state.secret_text import secrets_in
from upslope.envs.state.serialization import (
    ABSENT,
    MUTABLE,
    SCALARS,
    attributes_of,
    class_name,
    is_record,
)

MAX_OBJECTS_AN_ENV = 2_000
"""Further ones get no name, and are stored with whatever holds them."""

SHARED = "shared"
"""The object whose attributes are the class attributes, globals and closures of the env's code."""

Slot = tuple[str, str]
"""An object's name and one of its attributes. The empty attribute is a container's contents."""


def root_of(name: str) -> str:
    """The number of the env that holds the object, or `SHARED`."""
    return name.partition(".")[0]


class Objects:
    """Each object that the roots reach is named by its path, such as `0.env.state`. Each slot has a
    *mark*, which stays equal as long as its value is unchanged."""

    def __init__(self, roots: list[Any], envs: int) -> None:
        self.roots = [*map(str, range(len(roots))), SHARED]
        self.by_name: dict[str, Any] = {}
        self.names: dict[int, str] = {}
        """By each object's `id`."""
        self.classes: dict[str, type] = {}
        self.first_marks: dict[str, dict[str, Any]] = {}
        self.sealed: set[str] = set()
        """Compared whole, and never set: handles, and libraries' objects that wrap one."""
        self.secrets: dict[str, str] = {}
        """The keys and passwords that the fresh envs hold, each under a name."""
        self.reached: list[str] = []
        """`mark` adds the name of each object that it meets."""
        self.code = UserCode()
        self._labels: dict[str, str] = {}
        self._room = MAX_OBJECTS_AN_ENV * envs
        self._checksummer = Checksummer(self._stand_in)

        # What `_stand_in` needs to know of the value that is being read.
        self._subject: Any = None
        self._portable = False
        self._discovering: Slot | None = None
        self._records_met = 0
        self._outlets_met: list[Any] = []

        for name, root in zip(self.roots[:-1], roots, strict=True):
            self.code.adopt(type(root).__module__)
            self._name(root, name, class_name(root))
        self._visit_new_objects()  # Before the shared ones: stored runs know them by these names.
        self.by_name[SHARED], self.first_marks[SHARED] = self.code.variables, {}
        self.discover_shared()

    def discover_shared(self) -> None:
        while keys := [key for key in self.keys(SHARED) if key not in self.first_marks[SHARED]]:
            self._visit(SHARED, keys)
            self._visit_new_objects()
        for cls in self.code.classes:
            self.classes.setdefault(cls.__qualname__, cls)

    def has_attributes(self, name: str) -> bool:
        return name not in self.sealed and not isinstance(self.by_name[name], MUTABLE)

    def keys(self, name: str) -> list[str]:
        return list(self.namespace(name)) if self.has_attributes(name) else [""]

    def namespace(self, name: str) -> MutableMapping[str, Any]:
        return self.code.variables if name == SHARED else attributes_of(self.by_name[name])

    def value(self, slot: Slot) -> Any:
        name, key = slot
        return self.namespace(name).get(key, ABSENT) if key else self.by_name[name]

    def label(self, slot: Slot) -> str:
        """As the user's code has it, such as `Maze.walls`."""
        name, key = slot
        owner = self._labels.get(name, name) if name != SHARED else ""
        return re.sub(r"#\d+", "", ".".join(filter(None, (owner, key))))

    def attribute_name(self, slot: Slot) -> str:
        """Return the name that the value stands under. For a container, that is its holder's."""
        return (slot[1] or slot[0]).rpartition(".")[2]

    def holds_a_secret(self, slot: Slot) -> bool:
        return bool(secrets_in(self.attribute_name(slot), self.value(slot)))

    def mark(self, slot: Slot) -> tuple[Any, Reading]:
        value = self.value(slot)
        if value is ABSENT or type(value) in SCALARS:
            return value if value is ABSENT else (type(value), value), Reading(0, [])
        if slot[1] and (name := self.names.get(id(value))):
            self.reached.append(name)
            return name, Reading(0, [])
        reading = self._read(value)
        return (reading.checksum, *map(id, reading.handles)), reading

    def first_mark(self, slot: Slot) -> Any:
        return self.first_marks[slot[0]].get(slot[1], ABSENT)

    def first_handle(self, slot: Slot, max_bytes: int) -> Reading:
        """The slot is read only that far."""
        self._subject = self.value(slot)
        return self._checksummer.read(self._subject, max_bytes, to_a_handle=True)

    def portable_checksum(self, slot: Slot) -> int | None:
        """One that another process gets too. None if the slot is unknown, or holds a handle or a
        secret, which might be guessed from its checksum."""
        if slot[0] not in self.by_name or self.holds_a_secret(slot):
            return None
        self._portable = True
        reading, self._portable = self._read(self.value(slot)), False
        return None if reading.handles else reading.checksum

    def constant_checksum(self, slot: Slot) -> int | None:
        """Like `portable_checksum`, for a value that a constructor makes anew in each process. Code
        counts only by its name. None also for a named object, which has slots of its own."""
        value = self.value(slot)
        if (slot[1] and id(value) in self.names) or self.holds_a_secret(slot):
            return None
        if type(value) in SCALARS:
            return zlib.crc32(pickle.dumps(value, 5))

        def stand_in(part: Any) -> Any:
            if _is_fixture(part):
                return str(getattr(part, "__qualname__", ""))
            return None if part is value else self.names.get(id(part))

        reading = ContentChecksummer(stand_in).read(value)
        return None if reading.handles else reading.checksum

    def checksum(self, value: Any) -> int | None:
        """Read any value. None if it holds a handle."""
        self._subject = None
        return self._checksummer.read(value, to_a_handle=True).checksum

    def are_equal(self, first: Any, second: Any) -> bool:
        self._subject = None
        return self._checksummer.read(first) == self._checksummer.read(second)

    def _read(self, value: Any) -> Reading:
        self._subject = value
        return self._checksummer.read(value)

    def _visit_new_objects(self) -> None:
        while names := [name for name in self.by_name if name not in self.first_marks]:
            for name in names:
                self.first_marks[name] = {}
                self._visit(name, self.keys(name))

    def _visit(self, name: str, keys: list[str]) -> None:
        for key in keys:
            slot, value = (name, key), self.value((name, key))
            with suppress(Exception):  # A dead proxy raises at any question.
                if key and (isinstance(value, MUTABLE) or _has_own_state(value)):
                    self._name(value, f"{name}.{key}", self.label(slot))
                for place, secret in secrets_in(self.attribute_name(slot), value).items():
                    self.secrets[f"{name}.{key}.secret{place}"] = secret
            self._discovering = None if name in self.sealed else slot
            self._records_met, self._outlets_met = 0, []
            mark, reading = self.mark(slot)
            self._discovering = None
            # Name the handles and log sinks in it, so that the container can still be stored.
            if name not in self.sealed and (unnamed := [*reading.handles, *self._outlets_met]):
                for number, each in enumerate(unnamed):
                    self._name(each, f"{name}.{key}.handle{number}", self.label(slot))
                mark = self.mark(slot)[0]
            self.first_marks[name][key] = mark

    def _name(self, value: Any, name: str, label: str) -> None:
        if id(value) in self.names or len(self.by_name) > self._room:
            return
        self.by_name[name], self.names[id(value)], self._labels[name] = value, name, label
        if isinstance(value, gymnasium.Env | VectorEnv):
            self.code.adopt(type(value).__module__)
        if _has_own_state(value) and not self._wraps_a_handle(value):
            self._labels[name] = type(value).__name__
            self.code.add(value)
        elif not isinstance(value, MUTABLE):
            self.sealed.add(name)
            return
        self.classes.setdefault(class_name(value), type(value))

    def _wraps_a_handle(self, record: Any) -> bool:
        """As a library's queue, process or writer does. Setting its insides would break it."""

        def is_foreign(value: Any) -> bool:
            module = type(value).__module__
            return not (self.code.owns(module) or module.startswith(("gym", "upslope.", "ale_py")))

        def opened(value: Any) -> Any:
            if is_code(value) or is_outlet(value):
                return ()
            if not is_record(value):
                return None
            return list(vars(value).values()) if is_foreign(value) else ()

        if not is_foreign(record):
            return False
        return bool(Checksummer(opened).read(record, to_a_handle=True).handles)

    def _stand_in(self, value: Any) -> Any:
        """Code and named objects enter a checksum by their identity, and not by their contents."""
        is_subject = value is self._subject
        if self._discovering is not None and not (is_subject and id(value) in self.names):
            self._meet(value, self._discovering)
        if is_subject and not _is_fixture(value):
            return None
        if (name := self.names.get(id(value))) is not None:
            self.reached.append(name)
            return name
        inside_sealed = self.names.get(id(self._subject)) in self.sealed
        if not _is_fixture(value) or (inside_sealed and isinstance(value, LOCKS)):
            return None
        title = getattr(value, "__qualname__", "")
        if self._portable:
            return _described(value, title)
        # A bound method is a new object each time that it is looked up.
        return title, id(getattr(value, "__self__", value))

    def _meet(self, value: Any, slot: Slot) -> None:
        if is_code(value):
            self.code.add(value)
        elif is_lock_or_outlet(value):
            self._outlets_met.append(value)
        elif is_record(value):
            self._records_met += 1
            place = ".".join(filter(None, slot))
            self._name(value, f"{place}.{self._records_met}", self.label(slot))
        else:
            self.classes.setdefault(class_name(value), type(value))


def _described(fixture: Any, title: str) -> Any:
    """Tell apart functions of one name, such as the lambdas that a curriculum makes in turn."""
    function = getattr(fixture, "__func__", fixture)
    if type(function) is not FunctionType:
        return title
    closed = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            closed.append(cell.cell_contents)
    code = function.__code__
    constants = [constant for constant in code.co_consts if type(constant) in SCALARS]
    defaults = function.__defaults__, function.__kwdefaults__
    owner = getattr(fixture, "__self__", None)
    return title, code.co_code, code.co_names, constants, defaults, closed, owner


def _is_fixture(value: Any) -> bool:
    """It holds nothing of an episode."""
    return is_code(value) or is_lock_or_outlet(value)


def _has_own_state(value: Any) -> bool:
    return is_record(value) and not _is_fixture(value)
