"""The values that an env's attributes hold, as JSON and arrays, and back.

Unlike a pickle, this form cannot name code. It builds containers, numbers, dates and generators,
and instances of classes that a fresh env holds or names, without calling their constructors.

A value that JSON lacks is `[kind, contents]`. A mutable one has a name as well, and where it occurs
again it is `["same", name]`, so that what was one object stays one.
"""

import random
import struct
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cache
from pathlib import Path
from types import MemberDescriptorType
from typing import Any, get_args

import numpy as np

from upslope.envs.random_state import Generator
from upslope.envs.state.generators import set_whole_state, whole_state_of
from upslope.envs.state.secret_text import is_secret

MAX_BYTES = 2**26
_MAX_BASE_BYTES = 2**22
"""A slice of a larger array, such as a data set that was just loaded, is stored as a copy."""
_VALUE_BYTES = 32
_PLAIN_SIZE, _POINTER_SIZE = type("Plain", (), {}).__basicsize__, struct.calcsize("P")

SCALARS = (type(None), bool, int, float, str)
MUTABLE = (list, deque, set, dict, np.ndarray, *get_args(Generator))

ABSENT = object()
"""The value of an attribute that does not exist."""
DELETED = ["deleted"]
"""How that is written."""

_EMPTY: dict[str, Callable[[], Any]] = {
    **{kind.__name__: kind for kind in (list, set, dict, OrderedDict, Counter)},
    "Generator": np.random.default_rng,
    "RandomState": np.random.RandomState,
    "Random": random.Random,
}
_FROM_TEXT: dict[type, Callable[[str], Any]] = {
    **{kind: kind for kind in (Decimal, Fraction, complex, type(Path()))},
    date: date.fromisoformat,
    datetime: datetime.fromisoformat,
}


class OpaqueError(Exception):
    """A value cannot be written: it is too large, a secret, or of a kind that this form lacks."""


def is_record(value: Any) -> bool:
    """Whether its attributes are all there is to it. A compiled class has its own `__new__`, or
    makes its instances larger."""
    kind: Any = type(value)
    if kind.__new__ is not object.__new__ or not hasattr(value, "__dict__"):
        return False
    return bool(kind.__basicsize__ <= _PLAIN_SIZE + _POINTER_SIZE * len(_slots_of(kind)))


def attributes_of(record: Any) -> MutableMapping[str, Any]:
    kind: type = type(record)
    slots = _slots_of(kind)
    return _WithSlots(record, slots) if slots else vars(record)


@cache
def _slots_of(kind: Any) -> dict[str, Any]:
    declaring = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (item for base in declaring for item in vars(base).items())
    return {name: each for name, each in members if isinstance(each, MemberDescriptorType)}


class _WithSlots(MutableMapping[str, Any]):
    """The attributes of a class with `__slots__` and a `__dict__`, as an env from `attrs` is."""

    def __init__(self, record: Any, slots: dict[str, Any]) -> None:
        self._record, self._slots = record, slots

    def __iter__(self) -> Iterator[str]:
        return iter([*vars(self._record), *(name for name in self._slots if name in self)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        with suppress(KeyError, AttributeError):
            return self._slots[name].__get__(self._record)
        return vars(self._record)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._record, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._record, name)


def class_name(value: Any) -> str:
    return type(value).__qualname__


class Writer:
    """`names` are those of objects that a fresh env has too, by their `id`. `secrets` are the
    names of its secrets, by their text. Only the name of one is written."""

    def __init__(
        self, names: Mapping[int, str], classes: Mapping[str, type], secrets: Mapping[str, str]
    ) -> None:
        self._names, self._classes, self._bytes = names, classes, 0
        self._secrets = secrets
        self._limit = MAX_BYTES
        self._new: dict[int, str] = {}
        self.mentioned: list[str] = []
        """Those of `names` that the written values refer to."""

    def entry(self, value: Any, key: str, *, in_place: bool, max_bytes: int | None = None) -> Any:
        """One attribute, or `in_place`, one container's contents. If it cannot be written, the
        other entries are not affected."""
        if value is ABSENT:
            return DELETED
        before, count = self._bytes, len(self._new)
        self._limit = min(MAX_BYTES, before + (max_bytes or MAX_BYTES))
        try:
            return self.contents(value, key) if in_place else self.write(value, key)
        except Exception as error:
            self._bytes = before
            while len(self._new) > count:
                self._new.popitem()
            raise OpaqueError from error

    def write(self, value: Any, key: Any = "") -> Any:
        """Write a value that stands under `key`, which is an attribute's name or a dict's key."""
        self._count(_VALUE_BYTES)
        if type(value) is str and value in self._secrets:
            return ["same", self._secrets[value]]
        if type(value) is str and is_secret(key, value):
            raise OpaqueError
        if type(value) in SCALARS:
            return value
        if name := self._names.get(id(value)):
            self.mentioned.append(name)
        if name := name or self._new.get(id(value)):
            return ["same", name]
        if isinstance(value, np.generic) and _is_numeric(value):
            return ["number", [value.dtype.str, value.item()]]
        if type(value) is np.str_:
            return ["number", ["str", str(value)]]
        kind = class_name(value)
        if type(value) in _FROM_TEXT and getattr(value, "tzinfo", None) in (None, UTC):
            return ["text", [kind, str(value)]]
        if type(value) is timedelta:
            return [kind, [value.days, value.seconds, value.microseconds]]
        if type(value) in (tuple, frozenset):
            return [kind, [self.write(item, key) for item in value]]
        known = self._classes.get(kind) is type(value)
        if known and isinstance(value, Enum):
            return ["member", [kind, value.name]]
        if known and isinstance(value, tuple):
            fields = getattr(value, "_fields", [key] * len(value))
            return ["fields", [kind, list(map(self.write, value, fields))]]

        self._new[id(value)] = name = f"#{len(self._new)}"
        if known and is_record(value):
            return ["record", [kind, self.contents(dict(attributes_of(value)))], name]
        if type(value) is np.ndarray and self._is_view_of_state(value):
            base: Any = value.base
            offset = value.ctypes.data - base.ctypes.data
            layout = [[*value.shape], value.dtype.str, offset, [*value.strides]]
            return ["view", [self.write(base), *layout], name]
        if type(value) is deque:
            return [kind, [value.maxlen, self.contents(value, key)], name]
        if isinstance(value, MUTABLE) and kind in (*_EMPTY, "ndarray"):
            return [kind, self.contents(value, key), name]
        raise OpaqueError

    def contents(self, value: Any, key: Any = "") -> Any:
        """What `Reader.fill` puts into a mutable value."""
        if isinstance(value, Generator):
            return whole_state_of(value)
        if isinstance(value, dict):
            return [[self.write(inner), self.write(item, inner)] for inner, item in value.items()]
        if not isinstance(value, np.ndarray):
            return [self.write(item, key) for item in value]
        if not _is_numeric(value):
            raise OpaqueError
        self._count(value.nbytes)
        return np.array(value)

    def _is_view_of_state(self, array: Any) -> bool:
        """Such as `self.position = self.state[:2]`, which must go on changing with the whole."""
        base = array.base
        if type(base) is not np.ndarray or not (base.flags.c_contiguous and _is_numeric(base)):
            return False
        stored = id(base) in self._names or id(base) in self._new
        room = min(_MAX_BASE_BYTES, (self._limit - self._bytes) // 2)
        return bool(array.size and _is_numeric(array) and (stored or base.nbytes <= room))

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._limit:
            raise OpaqueError


class Reader:
    def __init__(self, objects: Mapping[str, Any], classes: Mapping[str, type]) -> None:
        self._objects, self._classes = dict(objects), classes

    def read(self, written: Any) -> Any:
        match written:
            case ["same", name]:
                return self._objects[name]
            case ["number", [dtype, number]]:
                return np.dtype(dtype).type(number)
            case ["text", [kind, text]]:
                return {each.__name__: read for each, read in _FROM_TEXT.items()}[kind](text)
            case ["timedelta", parts]:
                return timedelta(*parts)
            case ["tuple", items]:
                return tuple(map(self.read, items))
            case ["frozenset", items]:
                return frozenset(map(self.read, items))
            case ["member", [kind, name]]:
                return getattr(self._classes[kind], name)
            case ["fields", [kind, items]]:
                return tuple.__new__(self._classes[kind], map(self.read, items))
            case ["view", [base, shape, dtype, offset, strides], name]:
                self._objects[name] = np.ndarray(shape, dtype, self.read(base), offset, strides)
                return self._objects[name]
            case ["record", [kind, contents], name]:
                self._objects[name] = object.__new__(self._classes[kind])
            case ["deque", [longest, contents], name]:
                self._objects[name] = deque(maxlen=longest)
            case ["ndarray", contents, name]:
                self._objects[name] = np.empty_like(contents)
            case [kind, contents, name]:
                self._objects[name] = _EMPTY[kind]()
            case _:
                return written
        value = self._objects[name]
        self.fill(attributes_of(value) if is_record(value) else value, contents)
        return value

    def fill(self, value: Any, contents: Any) -> None:
        if isinstance(value, Generator):
            set_whole_state(value, contents)
        elif isinstance(value, np.ndarray):
            value[...] = contents
        elif isinstance(value, dict | _WithSlots):
            value.clear()
            for key, item in contents:
                key = self.read(key)  # In the order of writing, which defines each name first.
                value[key] = self.read(item)
        else:
            value.clear()
            (value.update if isinstance(value, set) else value.extend)(map(self.read, contents))


def _is_numeric(value: Any) -> bool:
    return bool(value.dtype.kind in "biuf" and value.dtype.itemsize <= 8)
