"""The attributes that hold an env's data, by name, so that an experiment can read and set them."""

from __future__ import annotations

import copy
import enum
from contextlib import suppress
from typing import Any, Iterator, NamedTuple

import numpy as np

from .snapshot import ATOMS, SEQUENCES, Snapshot, array_of, attributes_of, layers_of, put

MAX_VARIABLES = 200
MAX_ELEMENTS = 8
"""A sequence of up to this many numbers may hold unrelated things, so each is also a variable."""
_MAX_DEPTH = 4
_MAX_KEYS = 32
_MAX_NUMBERS = 20_000
_MAX_PARTS = 300
_LARGE = 30


class Value(NamedTuple):
    key: Any
    """Hashable, and equal for equal values."""
    copy: Any


class Variable:
    """Such as `self.robot.position`, or with an `index`, `self.robot.position[1]`."""

    def __init__(self, name: str, root: Any, path: tuple[str, ...], index: int | None = None):
        self.name, self.root, self.path, self.index = name, root, path, index
        self.elements: list[Variable] = []
        self.whole = self

    def get(self) -> Any:
        value = _follow(self.root, self.path)
        return value if self.index is None else np.ravel(value)[self.index].item()

    def set(self, value: Any) -> None:
        if self.index is not None:
            whole = _follow(self.root, self.path)
            items = whole.copy() if isinstance(whole, np.ndarray) else list(whole)
            (items.flat if isinstance(items, np.ndarray) else items)[self.index] = value
            value = getattr(whole, "_make", tuple)(items) if isinstance(whole, tuple) else items
        put(_follow(self.root, self.path[:-1]), self.path[-1], copy.deepcopy(value))

    def read(self, previous: Value | None = None) -> Value | None:
        """None while the env has no such attribute, or it holds something other than data."""
        try:
            value = self.get()
            key = frozen(value)
        except (LookupError, TypeError, ValueError, AttributeError):
            return None
        if previous is not None and previous.key == key:
            return previous
        return Value(key, value if type(value) in ATOMS else copy.deepcopy(value))

    def is_large(self) -> bool:
        def cost(key: Any) -> float:
            """In units of about a microsecond."""
            if isinstance(key, (tuple, frozenset)):
                return 1 + sum(map(cost, key))
            return len(key) / 5000 if isinstance(key, bytes) else 0.02

        return cost(frozen(self.get())) > _LARGE

    def part_of(self, whole: Value | None) -> Value | None:
        """Its value, given that of the whole attribute."""
        if self.index is None or whole is None:
            return whole
        with suppress(LookupError, ValueError, AttributeError):
            number = np.ravel(whole.copy)[self.index].item()
            return Value(frozen(number), number)
        return None


def _follow(holder: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        holder = holder[name] if isinstance(holder, dict) else attributes_of(holder)[name]
    return holder


def frozen(value: Any, depth: int = 0) -> Any:
    """Raises TypeError for what is not data, or is too large to compare at every step."""
    if type(value) in ATOMS or isinstance(value, (np.generic, enum.Enum)):
        return value if value == value else "nan"
    array = array_of(value)
    if array is not None and array.size <= _MAX_NUMBERS and array.dtype != object:
        return array.shape, array.tobytes()
    if isinstance(value, SEQUENCES):
        kind = frozenset if isinstance(value, (set, frozenset)) else tuple
        if len(value) <= _MAX_NUMBERS and set(map(type, value)) <= ATOMS:
            return kind(value)
        if len(value) <= _MAX_PARTS and depth < _MAX_DEPTH:
            return kind(frozen(part, depth + 1) for part in value)
    elif array is None and not callable(value) and depth < _MAX_DEPTH:
        entries = value if isinstance(value, dict) else attributes_of(value)
        if len(entries) <= _MAX_PARTS and (entries or isinstance(value, dict)):
            return frozenset((key, frozen(part, depth + 1)) for key, part in entries.items())
    raise TypeError("not data")


def find_variables(env: Any, snapshot: Snapshot) -> list[Variable]:
    """Those that the env has now. Its helper objects and small dicts are looked into."""
    seen = set(map(id, layers_of(env)))

    def within(name: str, root: Any, path: tuple[str, ...], value: Any) -> Iterator[Variable]:
        is_helper = snapshot.own.has_class(type(value)) and snapshot.is_record(value)
        is_table = isinstance(value, dict) and set(map(type, value)) == {str}
        if (is_helper and not isinstance(value, SEQUENCES)) or (
            is_table and len(value) <= _MAX_KEYS
        ):
            if id(value) not in seen and len(path) < _MAX_DEPTH:
                seen.add(id(value))
                for key, part in (value if is_table else attributes_of(value)).items():
                    inner = f"{name}[{key!r}]" if is_table else f"{name}.{key}"
                    yield from within(inner, root, (*path, key), part)
            return
        variable = Variable(name, root, path)
        is_foreign = not isinstance(value, (dict, enum.Enum, *SEQUENCES)) and attributes_of(value)
        if is_foreign or variable.read() is None:
            return
        for index, label in enumerate(_element_labels(value)):
            variable.elements.append(Variable(f"{name}[{label}]", root, path, index))
            variable.elements[-1].whole = variable
        yield variable

    found = [
        variable
        for scope in snapshot.scopes
        for name, value in scope.items()
        if name not in ("_np_random_seed", "spec", "metadata")  # Gymnasium's own bookkeeping.
        for variable in within(scope.prefix + name, scope.holder, (name,), value)
    ]
    return found[:MAX_VARIABLES]


def _element_labels(value: Any) -> list[str]:
    is_flat = isinstance(value, (list, tuple)) and all(map(np.isscalar, value))
    if not (is_flat or isinstance(value, np.ndarray)):
        return []
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or not 2 <= array.size <= MAX_ELEMENTS:
        return []
    return [", ".join(map(str, index)) for index in np.ndindex(array.shape)]
