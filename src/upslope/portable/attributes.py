"""Reads and sets the attributes of any object, without running its `__getattr__` or its setters."""

from __future__ import annotations

import struct
from contextlib import suppress
from functools import lru_cache
from types import CellType, MemberDescriptorType
from typing import Any, Iterator, MutableMapping

CELL_CONTENTS = "cell_contents"
"""The one attribute of a closure's cell."""

_PLAIN_OBJECT_BYTES = type("Plain", (), {}).__basicsize__
_SLOT_BYTES = struct.calcsize("P")


def attributes_of(value: Any) -> MutableMapping[str, Any]:
    """Return a live mapping of the attributes that an object, a class or a cell itself holds.

    Writing to the mapping changes the object. It is empty for a value such as a number.
    """
    kind: type = type(value)
    slots = _slots_of(kind)
    if slots or issubclass(kind, type):
        return _AttributeView(value, slots)
    return _dict_of(value)


def entries_of(holder: Any) -> MutableMapping[Any, Any]:
    """Return a dict itself, and the attributes of anything else."""
    if isinstance(holder, dict):
        return holder
    return attributes_of(holder)


def is_plain_object(value: Any) -> bool:
    """Return whether an object's attributes are all there is to it.

    That is not so for a compiled class, which has its own `__new__` or makes its instances larger.
    """
    kind: Any = type(value)
    if kind.__new__ is not object.__new__ or not hasattr(value, "__dict__"):
        return False
    bytes_if_plain = _PLAIN_OBJECT_BYTES + _SLOT_BYTES * len(_slots_of(kind))
    return bool(kind.__basicsize__ <= bytes_if_plain)


def package_of(value: Any) -> str:
    """Return the top-level package of a value's class, with `_socket` given as `socket`.

    It is empty for a C extension's class that names no module.
    """
    module = str(getattr(type(value), "__module__", ""))
    return module.partition(".")[0].lstrip("_")


def _dict_of(value: Any) -> MutableMapping[str, Any]:
    try:
        namespace: MutableMapping[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return namespace


@lru_cache(maxsize=None)
def _slots_of(cls: Any) -> dict[str, Any]:
    """Return the descriptors of the attributes that a class keeps outside a `__dict__`, by name."""
    if cls is CellType:
        return {CELL_CONTENTS: vars(CellType)[CELL_CONTENTS]}
    slots = {}
    for base in cls.__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, member in vars(base).items():
            if isinstance(member, MemberDescriptorType):
                slots[name] = member
    return slots


class _AttributeView(MutableMapping[str, Any]):
    """The attributes of a class, whose `__dict__` is read-only, or of an object with `__slots__`.

    An object may have both slots and a `__dict__`, as an env written with `attrs` does.
    """

    def __init__(self, holder: Any, slots: dict[str, Any]) -> None:
        self._holder = holder
        self._slots = slots
        self._is_class = issubclass(type(holder), type)

    def __iter__(self) -> Iterator[str]:
        names = list(_dict_of(self._holder))
        for name in self._slots:
            if name in self:  # A slot may be empty.
                names.append(name)
        return iter(names)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, name: str) -> Any:
        if name in self._slots:
            with suppress(AttributeError, ValueError):  # The slot, or the cell, is empty.
                return self._slots[name].__get__(self._holder)
        return _dict_of(self._holder)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if self._is_class:
            setattr(self._holder, name, value)
        else:
            object.__setattr__(self._holder, name, value)

    def __delitem__(self, name: str) -> None:
        if self._is_class:
            delattr(self._holder, name)
        else:
            object.__delattr__(self._holder, name)
