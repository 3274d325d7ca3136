"""The objects that copies of an env hold, under names that find them again in fresh copies.

A name is a path from a *root*, such as `0.env.state`. The roots are the envs, named by their
numbers, and `SHARED`. A *slot* is one place that holds a value: an attribute of a named object, or
the contents of a named container. A *handle* is an object whose state cannot be read, such as a
socket or a simulator.
"""

from collections.abc import MutableMapping
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import VectorEnv

from upslope.envs.state.checksums import is_code, is_fixture, is_outlet, read_to_first_handle
from upslope.envs.state.secret_text import secrets_in
from upslope.envs.state.serialization import ABSENT, CONTAINERS, class_name
from upslope.portable.attributes import attributes_of, is_plain_object
from upslope.portable.reachable_code import UserCode
from upslope.portable.shared_variables import as_written

_MAX_OBJECTS_PER_ENV = 2_000
"""Further ones get no name, and are stored with whatever holds them."""

SHARED = "shared"
"""The root whose attributes are the class attributes, globals and closures of the env's code."""

CONTENTS = ""
"""The `attribute` of a slot that is a whole object, such as the contents of a list."""


class Slot(NamedTuple):
    """An attribute of the object named `owner`, or with `CONTENTS`, that object as a whole."""

    owner: str
    attribute: str

    @property
    def root(self) -> str:
        """The number of the env that holds it, as text, or else `SHARED`."""
        return self.owner.partition(".")[0]

    @property
    def is_contents(self) -> bool:
        return not self.attribute

    @property
    def variable_name(self) -> str:
        """The name that the value stands under. For contents, that is the container's own."""
        return (self.attribute or self.owner).rpartition(".")[2]


class EnvObjects:
    """The named objects of some envs, and what each slot held when the envs were fresh.

    It starts empty. `discovery.py` fills it.
    """

    def __init__(self, num_envs: int) -> None:
        self.roots: list[str] = []
        self.by_name: dict[str, Any] = {}
        self.name_by_id: dict[int, str] = {}
        self.classes: dict[str, type] = {}
        """Those that a checkpoint may name, since a fresh env has them too. By qualified name."""
        self.sealed: set[str] = set()
        """The names of the handles, and of libraries' objects that wrap one. These are compared
        whole, and never set."""
        self.secrets: dict[str, str] = {}
        """The keys and passwords that the fresh envs hold, each under a name."""
        self.first_marks: dict[str, dict[str, Any]] = {}
        """By owner and attribute, the token that `marks.mark_of` gave for the fresh envs."""
        self.code = UserCode()
        self._labels: dict[str, str] = {}
        self._max_objects = _MAX_OBJECTS_PER_ENV * num_envs

    def add(self, value: Any, name: str, label: str) -> None:
        """Give an object a name, unless it has one already or there are too many.

        Messages call it by its class if it has attributes of its own, and otherwise by `label`.
        """
        if id(value) in self.name_by_id or len(self.by_name) > self._max_objects:
            return
        self.by_name[name] = value
        self.name_by_id[id(value)] = name
        self._labels[name] = label
        if isinstance(value, gymnasium.Env | VectorEnv):
            self.code.adopt(type(value).__module__)
        if keeps_state_in_attributes(value) and not self._wraps_a_handle(value):
            self._labels[name] = type(value).__name__
            self.code.add(value)
        elif not isinstance(value, CONTAINERS):  # It is a handle, a lock or a log, or wraps one.
            self.sealed.add(name)
            return
        self.classes.setdefault(class_name(value), type(value))

    def has_attributes(self, name: str) -> bool:
        """Return whether an object's slots are its attributes. If not, it has only `CONTENTS`."""
        return name not in self.sealed and not isinstance(self.by_name[name], CONTAINERS)

    def attributes(self, name: str) -> MutableMapping[str, Any]:
        """Return the live mapping of an object's attributes."""
        if name == SHARED:
            return self.code.variables
        return attributes_of(self.by_name[name])

    def slots(self, name: str) -> list[Slot]:
        """List the slots that an object has now."""
        if not self.has_attributes(name):
            return [Slot(name, CONTENTS)]
        return [Slot(name, attribute) for attribute in self.attributes(name)]

    def first_slots(self, name: str) -> list[Slot]:
        """List the slots that an object had when it was discovered."""
        return [Slot(name, attribute) for attribute in self.first_marks[name]]

    def first_mark(self, slot: Slot) -> Any:
        """Return a slot's token from when it was discovered, or `ABSENT` if it is newer."""
        return self.first_marks[slot.owner].get(slot.attribute, ABSENT)

    def was_discovered(self, slot: Slot) -> bool:
        return slot.attribute in self.first_marks.get(slot.owner, ())

    def value(self, slot: Slot) -> Any:
        """Return what a slot holds now, or `ABSENT`."""
        if slot.is_contents:
            return self.by_name[slot.owner]
        return self.attributes(slot.owner).get(slot.attribute, ABSENT)

    def label(self, slot: Slot) -> str:
        """Return a slot's name for messages, as the user's code has it: `Maze.walls`."""
        if slot.owner == SHARED:
            return as_written(slot.attribute)
        label = self._labels.get(slot.owner, slot.owner)
        if not slot.is_contents:
            label = f"{label}.{slot.attribute}"
        return as_written(label)

    def holds_a_secret(self, slot: Slot) -> bool:
        return bool(secrets_in(slot.variable_name, self.value(slot)))

    def _wraps_a_handle(self, candidate: Any) -> bool:
        """Return whether this is a library's object with a handle inside.

        A queue, a process and a writer are such objects. Setting their insides would break them.
        """
        is_foreign = self.code.ownership.is_foreign

        def only_foreign_insides(value: Any) -> Any:
            """Say what the search for a handle reads in a value's place.

            For a library's object, that is its attributes. The empty tuple skips the user's
            objects, code and logs. None has the value itself read.
            """
            if is_code(value) or is_outlet(value):
                return ()
            if not is_plain_object(value):
                return None
            if is_foreign(type(value)):
                return list(vars(value).values())
            return ()

        if not is_foreign(type(candidate)):
            return False
        return bool(read_to_first_handle(candidate, only_foreign_insides).handles)


def keeps_state_in_attributes(value: Any) -> bool:
    """Return whether this is an object of a plain Python class, other than code or a logger."""
    return is_plain_object(value) and not is_fixture(value)
