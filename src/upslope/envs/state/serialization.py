"""Writes the values that an env's attributes hold as JSON and arrays, and reads them back.

Unlike a pickle, this form cannot name code. It builds containers, numbers, dates, generators and
policies, and instances of classes that a fresh env holds or names, without calling their
constructors.

A value that JSON lacks is written as `[kind, contents]`. A mutable one has a name as well, and
where it occurs again it is `["same", name]`, so that what was one object stays one. With `a = [1]`,
the tuple `(a, a)` becomes `["tuple", [["list", [1], "#0"], ["same", "#0"]]]`.
"""

import random
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from upslope.arrays import Array
from upslope.envs.state.generators import set_whole_state, whole_state_of
from upslope.envs.state.secret_text import is_secret
from upslope.policy.file import StoredAgent, store
from upslope.policy.model import Agent
from upslope.policy.policy import Policy, agent_of, generator_of
from upslope.portable.attributes import attributes_of, is_plain_object
from upslope.portable.generators import GENERATORS

_MAX_BYTES = 2**26
"""The most that one writer writes in all."""
_MAX_BASE_BYTES = 2**22
"""A slice of a larger array, such as a data set that was just loaded, is stored as a copy."""
_BYTES_PER_VALUE = 32
"""What each value is taken to cost, apart from an array's numbers."""

SCALARS = (type(None), bool, int, float, str)
"""The types that JSON holds as they are."""
CONTAINERS = (list, deque, set, dict, np.ndarray, *GENERATORS)
"""The types whose contents can be replaced in place."""

ABSENT = object()
"""The value of an attribute that does not exist."""
STORED_AGENT = "$agent"
"""The one key of a dict that holds a policy's description and tensors. Building the policy may take
the run's network, so `with_agents` puts it in that dict's place before the value is read."""
DELETED = ["deleted"]
"""The written form of `ABSENT`."""

_MAKE_EMPTY: dict[str, Callable[[], Any]] = {
    "list": list,
    "set": set,
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    "Generator": np.random.default_rng,
    "RandomState": np.random.RandomState,
    "Random": random.Random,
}
_PARSERS: dict[type, Callable[[str], Any]] = {
    Decimal: Decimal,
    Fraction: Fraction,
    complex: complex,
    type(Path()): Path,
    date: date.fromisoformat,
    datetime: datetime.fromisoformat,
}
"""The types that are written as their `str`, each with the function that reads it back."""
_PARSERS_BY_NAME = {kind.__name__: parse for kind, parse in _PARSERS.items()}


class UnwritableError(Exception):
    """A value cannot be written: it is too large, a secret, or of a kind that this form lacks."""


def with_agents(written: Any, build: Callable[[StoredAgent], Agent]) -> Any:
    """Return a copy of some written values, with each stored agent in them built."""
    if isinstance(written, list):
        return [with_agents(item, build) for item in written]
    if not isinstance(written, dict):
        return written
    if STORED_AGENT in written:
        with suppress(Exception):  # Whatever holds it is then reported as not restored.
            return build(StoredAgent(*written[STORED_AGENT]))
    return {key: with_agents(item, build) for key, item in written.items()}


def class_name(value: Any) -> str:
    return type(value).__qualname__


class Writer:
    """Writes values one after another. A later one may refer to objects inside an earlier one.

    Args:
        name_by_id: The names of the objects that a fresh env has too. Only the name is written.
        classes: The classes whose instances may be written, by their qualified names.
        secrets: The keys and passwords that a fresh env has too, by name. Only the name is written.
    """

    def __init__(
        self, name_by_id: Mapping[int, str], classes: Mapping[str, type], secrets: Mapping[str, str]
    ) -> None:
        self._name_by_id = name_by_id
        self._classes = classes
        self._name_by_secret = {text: name for name, text in secrets.items()}
        self._new_name_by_id: dict[int, str] = {}
        """The names, such as `#0`, that this writer has given to other mutable objects."""
        self._mentioned_names: list[str] = []
        self._bytes_written = 0
        self._byte_limit = _MAX_BYTES

    def write(
        self, value: Any, key: str, *, contents_only: bool, max_bytes: int | None = None
    ) -> Any:
        """Return the written form of a value that stands under the name `key`.

        With `contents_only`, it is a container, which `Reader.fill` will refill in place. Raises
        `UnwritableError`, after which other values can still be written.
        """
        if value is ABSENT:
            return DELETED
        bytes_before = self._bytes_written
        num_names_before = len(self._new_name_by_id)
        self._byte_limit = min(_MAX_BYTES, bytes_before + (max_bytes or _MAX_BYTES))
        try:
            if contents_only:
                return self._write_contents(value, key)
            return self._write_value(value, key)
        except Exception as error:
            # Take back the bytes and the names of the failed value, so no later one refers to it.
            self._bytes_written = bytes_before
            while len(self._new_name_by_id) > num_names_before:
                self._new_name_by_id.popitem()
            raise UnwritableError from error

    @property
    def bytes_written(self) -> int:
        return self._bytes_written

    def take_mentioned_names(self) -> list[str]:
        """Return the names from `name_by_id` that have been written since the last call."""
        names = self._mentioned_names
        self._mentioned_names = []
        return names

    def _write_value(self, value: Any, key: Any = "") -> Any:
        """Write any value. `key` is its attribute's name or dict's key, which may mark a secret."""
        self._spend(_BYTES_PER_VALUE)
        if type(value) is str:
            if value in self._name_by_secret:
                return ["same", self._name_by_secret[value]]
            if is_secret(key, value):
                raise UnwritableError
        if type(value) in SCALARS:
            return value
        if name := self._name_by_id.get(id(value)):
            self._mentioned_names.append(name)
            return ["same", name]
        if name := self._new_name_by_id.get(id(value)):
            return ["same", name]
        return self._write_immutable(value, key) or self._write_mutable(value, key)

    def _write_immutable(self, value: Any, key: Any) -> list[Any] | None:
        """Write a value as `[kind, contents]`. Return None if it is of no such kind."""
        kind = class_name(value)
        if isinstance(value, np.generic) and _is_numeric(value):
            return ["number", [value.dtype.str, value.item()]]
        if type(value) is np.str_:
            return ["number", ["str", str(value)]]
        if type(value) in _PARSERS and getattr(value, "tzinfo", None) in (None, UTC):
            return ["text", [kind, str(value)]]
        if type(value) is timedelta:
            return [kind, [value.days, value.seconds, value.microseconds]]
        if type(value) in (tuple, frozenset):
            return [kind, self._write_items(value, key)]
        if not self._is_of_a_known_class(value):
            return None
        if isinstance(value, Enum):
            return ["member", [kind, value.name]]
        if isinstance(value, tuple):
            # A field's name, like a dict's key, may mark its value as a secret.
            field_names = getattr(value, "_fields", [key] * len(value))
            fields = []
            for field_name, item in zip(field_names, value, strict=False):
                fields.append(self._write_value(item, field_name))
            return ["fields", [kind, fields]]
        return None

    def _write_mutable(self, value: Any, key: Any) -> list[Any]:
        """Write a value as `[kind, contents, name]`.

        It is named before its contents are written, so that those can refer back to it.
        """
        name = f"#{len(self._new_name_by_id)}"
        self._new_name_by_id[id(value)] = name
        kind = class_name(value)
        if type(value) is Policy:
            return ["policy", self._write_items([agent_of(value), generator_of(value)], key), name]
        if type(value) is Agent:
            stored = store(value)
            self._spend(sum(tensor.nbytes for tensor in stored.tensors.values()))
            return ["agent", {STORED_AGENT: list(stored)}, name]
        if self._is_of_a_known_class(value) and is_plain_object(value):
            return ["record", [kind, self._write_contents(dict(attributes_of(value)))], name]
        if type(value) is np.ndarray and self._should_stay_a_view(value):
            base: Any = value.base
            offset = value.ctypes.data - base.ctypes.data  # The difference of their addresses.
            layout = [list(value.shape), value.dtype.str, offset, list(value.strides)]
            return ["view", [self._write_value(base), *layout], name]
        if type(value) is deque:
            return [kind, [value.maxlen, self._write_contents(value, key)], name]
        if isinstance(value, CONTAINERS) and (kind in _MAKE_EMPTY or kind == "ndarray"):
            return [kind, self._write_contents(value, key), name]
        raise UnwritableError

    def _write_contents(self, container: Any, key: Any = "") -> Any:
        """Write what `Reader.fill` puts into a container."""
        if isinstance(container, GENERATORS):
            return whole_state_of(container)
        if isinstance(container, dict):
            pairs = []
            for inner_key, item in container.items():
                pairs.append([self._write_value(inner_key), self._write_value(item, inner_key)])
            return pairs
        if not isinstance(container, np.ndarray):
            return self._write_items(container, key)
        if not _is_numeric(container):
            raise UnwritableError
        self._spend(container.nbytes)
        return np.array(container)

    def _write_items(self, items: Iterable[Any], key: Any) -> list[Any]:
        return [self._write_value(item, key) for item in items]

    def _is_of_a_known_class(self, value: Any) -> bool:
        return self._classes.get(class_name(value)) is type(value)

    def _should_stay_a_view(self, array: Array) -> bool:
        """Return whether an array is a view of another that is stored, or small enough to be.

        After `self.position = self.state[:2]`, the position must go on changing with the state.
        """
        base = array.base
        if type(base) is not np.ndarray or not (base.flags.c_contiguous and _is_numeric(base)):
            return False
        if not array.size or not _is_numeric(array):
            return False
        if id(base) in self._name_by_id or id(base) in self._new_name_by_id:
            return True
        bytes_left = self._byte_limit - self._bytes_written
        return base.nbytes <= min(_MAX_BASE_BYTES, bytes_left // 2)

    def _spend(self, num_bytes: int) -> None:
        self._bytes_written += num_bytes
        if self._bytes_written > self._byte_limit:
            raise UnwritableError


class Reader:
    """Reads the values of one `Writer`, in the order in which they were written.

    `objects` are those that the writer knew by name, with the secrets. `classes` are as for it.
    """

    def __init__(self, objects: Mapping[str, Any], classes: Mapping[str, type]) -> None:
        self._objects = dict(objects)
        self._classes = classes

    def read(self, written: Any) -> Any:
        """Return the value that a written form stands for."""
        match written:
            case ["same", name]:
                return self._objects[name]
            case ["number", [dtype, number]]:
                return np.dtype(dtype).type(number)
            case ["text", [kind, text]]:
                return _PARSERS_BY_NAME[kind](text)
            case ["timedelta", parts]:
                return timedelta(*parts)
            case ["tuple", items]:
                return tuple(self._read_items(items))
            case ["frozenset", items]:
                return frozenset(self._read_items(items))
            case ["member", [kind, name]]:
                return getattr(self._classes[kind], name)
            case ["fields", [kind, items]]:
                return tuple.__new__(self._classes[kind], self._read_items(items))
            case ["view", [base, shape, dtype, offset, strides], name]:
                self._objects[name] = np.ndarray(shape, dtype, self.read(base), offset, strides)
                return self._objects[name]
            case ["record", [kind, contents], name]:
                return self._build(object.__new__(self._classes[kind]), name, contents)
            case ["policy", parts, name]:
                self._objects[name] = Policy(*self._read_items(parts))
                return self._objects[name]
            case ["agent", Agent() as agent, name]:
                self._objects[name] = agent
                return agent
            case ["deque", [max_length, contents], name]:
                return self._build(deque(maxlen=max_length), name, contents)
            case ["ndarray", contents, name]:
                return self._build(np.empty_like(contents), name, contents)
            case [kind, contents, name]:
                return self._build(_MAKE_EMPTY[kind](), name, contents)
        return written

    def fill(self, container: Any, contents: Any) -> None:
        """Replace what a container holds by written contents, in place."""
        if isinstance(container, GENERATORS):
            set_whole_state(container, contents)
            return
        if isinstance(container, np.ndarray):
            container[...] = contents
            return
        container.clear()
        if isinstance(container, MutableMapping):
            for written_key, written_item in contents:
                key = self.read(written_key)  # It was written first, and may define a name.
                container[key] = self.read(written_item)
        elif isinstance(container, set):
            container.update(self._read_items(contents))
        else:
            container.extend(self._read_items(contents))

    def _build(self, empty: Any, name: str, contents: Any) -> Any:
        """Name an empty object and then fill it, so that its contents may refer to it."""
        self._objects[name] = empty
        if is_plain_object(empty):
            self.fill(attributes_of(empty), contents)
        else:
            self.fill(empty, contents)
        return empty

    def _read_items(self, items: Iterable[Any]) -> list[Any]:
        return [self.read(item) for item in items]


def _is_numeric(value: Any) -> bool:
    """Return whether a NumPy value holds bools, integers or floats, of at most 64 bits."""
    return bool(value.dtype.kind in "biuf" and value.dtype.itemsize <= 8)
