"""The variables that live in code and not in an instance, so that all copies of an env share them.

They are globals, the variables of closures, mutable default arguments, and the attributes of
classes and functions.
"""

from __future__ import annotations

import re
from enum import Enum, auto
from types import CellType, FunctionType
from typing import Any, Container, Iterator, MutableMapping, NamedTuple

from .attributes import CELL_CONTENTS, entries_of


class Scope(Enum):
    """The kinds of place in which a shared variable lives."""

    GLOBAL = auto()
    CLOSURE = auto()
    DEFAULT_ARGUMENT = auto()
    CLASS = auto()
    FUNCTION = auto()


class VariablePlace(NamedTuple):
    """Where a variable lives: under `name`, in a dict or among the attributes of `holder`."""

    holder: Any
    name: str
    scope: Scope


class SharedVariables(MutableMapping[str, Any]):
    """A live mapping of shared variables. Writing to it changes the variable itself.

    A key is `name`, or `Owner.name` for an attribute of a class or a function. A name that is taken
    gets a number, as in `size#1`. The keys are the same in every process that adds the same
    variables in the same order, and stored runs rely on that.
    """

    def __init__(self) -> None:
        self._places: dict[str, VariablePlace] = {}
        """By key, all the variables but the attributes of classes and functions."""
        self._owners: dict[str, type | FunctionType] = {}
        """The classes and functions whose attributes count, by the `Owner` in their keys."""
        self._added: set[tuple[int, str]] = set()
        """The `id` of the holder, and the name, of each variable in `_places`."""

    def add_global(self, namespace: dict[str, Any], name: str) -> None:
        self._add(name, VariablePlace(namespace, name, Scope.GLOBAL))

    def add_closure_variable(self, cell: CellType, name: str) -> None:
        self._add(name, VariablePlace(cell, CELL_CONTENTS, Scope.CLOSURE))

    def add_default_argument(self, name: str, value: Any) -> None:
        """Add a mutable default. Its holder is a new dict, so only changes in place reach it."""
        self._add(name, VariablePlace({name: value}, name, Scope.DEFAULT_ARGUMENT))

    def add_attributes_of(self, owner: type | FunctionType) -> None:
        """Add the attributes of a class or a function, including those that it gets later."""
        self._owners[_unused_key(owner.__name__, self._owners)] = owner

    def place_of(self, key: str) -> VariablePlace:
        """Return where a variable lives. Raises `KeyError` if it was never added."""
        owner_key, dot, name = key.rpartition(".")
        if not dot:
            return self._places[key]
        owner = self._owners[owner_key]
        return VariablePlace(
            owner, name, Scope.CLASS if isinstance(owner, type) else Scope.FUNCTION
        )

    def is_in_closure(self, key: str) -> bool:
        return key in self._places and self._places[key].scope is Scope.CLOSURE

    def __iter__(self) -> Iterator[str]:
        """Go through the keys of the variables that have a value at present."""
        keys = []
        for key in self._places:
            if key in self:  # A global may not be assigned yet, or may have been deleted.
                keys.append(key)
        for owner_key, owner in self._owners.items():
            for name, member in vars(owner).items():
                if _is_variable(name, member):
                    keys.append(f"{owner_key}.{name}")
        return iter(keys)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, key: str) -> Any:
        place = self.place_of(key)
        return entries_of(place.holder)[place.name]

    def __setitem__(self, key: str, value: Any) -> None:
        place = self.place_of(key)
        entries_of(place.holder)[place.name] = value

    def __delitem__(self, key: str) -> None:
        place = self.place_of(key)
        del entries_of(place.holder)[place.name]

    def _add(self, name: str, place: VariablePlace) -> None:
        identity = (id(place.holder), name)
        if identity in self._added or name.startswith("__"):
            return
        self._added.add(identity)
        self._places[_unused_key(name, self._places)] = place


def as_written(key: str) -> str:
    """Return a key as the user's code spells it: `Maze#1.walls` gives `Maze.walls`."""
    return re.sub(r"#\d+", "", key)


def _unused_key(name: str, taken: Container[str]) -> str:
    """Return the first of `name`, `name#1`, `name#2` and so on that is not taken."""
    key = name
    number = 0
    while key in taken:
        number += 1
        key = f"{name}#{number}"
    return key


def _is_variable(name: str, member: Any) -> bool:
    """Return whether a member of a class or a function counts as a variable.

    A method does, since the env may replace it. Other descriptors, such as properties, do not.
    """
    if name.startswith(("__", "_abc_")):
        return False
    kind = type(member)
    return kind in (FunctionType, staticmethod, classmethod) or not hasattr(kind, "__get__")
