"""The attributes that hold an env's data, by name, so that an experiment can read and set them."""

from __future__ import annotations

import copy
import enum
from typing import Any, Iterator, NamedTuple

import numpy as np

from ..portable.attributes import attributes_of, entries_of
from ..portable.env_conventions import layers_of
from ..portable.spaces import array_of
from .snapshot import ATOMS, SEQUENCES, EnvSnapshot

_MAX_VARIABLES = 200
_MAX_ELEMENTS = 8
"""A sequence of up to this many numbers may hold unrelated things, so each is also a variable."""
_MAX_KEYS = 32
"""A dict of up to this many names is a group of variables. A larger one is a single variable."""
_MAX_DEPTH = 4
_GYMNASIUM_BOOKKEEPING = ("_np_random_seed", "spec", "metadata")

# A value beyond these sizes is not compared at all.
_MAX_NUMBERS = 20_000
_MAX_PARTS = 300

# Rough costs of reading a value, in microseconds. A value that costs more than the limit is large.
_COST_OF_CONTAINER = 1
_COST_OF_ATOM = 0.02
_BYTES_PER_MICROSECOND = 5000
_COST_LIMIT = 30


class Value(NamedTuple):
    """What a variable held at one moment."""

    key: Any
    """Hashable, and equal for equal values."""
    copy: Any
    """A deep copy, to which the variable can be set again."""


class Variable:
    """One piece of an env's data, such as `self.robot.position`.

    It is found by following the attributes or keys in `path` from `root`, which is the env, a class
    or a module's globals. With an `index`, it is one *element* of a short sequence of numbers, such
    as `self.robot.position[1]`.
    """

    def __init__(
        self, name: str, root: Any, path: tuple[str, ...], index: int | None = None
    ) -> None:
        self.name = name
        self.root = root
        self.path = path
        self.index = index
        self.elements: list[Variable] = []
        self.whole = self
        """For an element, the variable of its whole sequence."""

    def get(self) -> Any:
        """Return what the env holds now, which is not a copy."""
        value = _follow(self.root, self.path)
        if self.index is None:
            return value
        return np.ravel(value)[self.index].item()

    def set(self, value: Any) -> None:
        """Give the env a copy of a value. For an element, the whole sequence is replaced."""
        if self.index is not None:
            value = _with_element(_follow(self.root, self.path), self.index, value)
        holder = _follow(self.root, self.path[:-1])
        entries_of(holder)[self.path[-1]] = copy.deepcopy(value)

    def read(self, previous: Value | None = None) -> Value | None:
        """Return the present value. If it equals `previous`, return that very object.

        Returns None while the env has no such attribute, or it holds something other than data.
        """
        try:
            value = self.get()
            key = frozen(value)
        except (LookupError, TypeError, ValueError, AttributeError):
            return None
        if previous is not None and previous.key == key:
            return previous
        if type(value) in ATOMS:
            return Value(key, value)
        return Value(key, copy.deepcopy(value))

    def is_large(self) -> bool:
        """Return whether reading it at every step would slow an experiment down."""
        return _cost_of_reading(frozen(self.get())) > _COST_LIMIT

    def part_of(self, whole: Value | None) -> Value | None:
        """Return this variable's value, given a value of its `whole`."""
        if self.index is None or whole is None:
            return whole
        try:
            number = np.ravel(whole.copy)[self.index].item()
            return Value(frozen(number), number)
        except (LookupError, ValueError, AttributeError):
            return None


def _follow(holder: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        holder = entries_of(holder)[name]
    return holder


def _with_element(sequence: Any, index: int, element: Any) -> Any:
    """Return a copy of an array, a list or a tuple, with the number at one flat index replaced."""
    if isinstance(sequence, np.ndarray):
        array = sequence.copy()
        array.flat[index] = element
        return array
    items = list(sequence)
    items[index] = element
    if not isinstance(sequence, tuple):
        return items
    make_tuple = getattr(sequence, "_make", tuple)  # A named tuple stays one.
    return make_tuple(items)


def _cost_of_reading(key: Any) -> float:
    """Estimate how many microseconds it took `frozen` to make this key."""
    if isinstance(key, (tuple, frozenset)):
        return _COST_OF_CONTAINER + sum(_cost_of_reading(part) for part in key)
    if isinstance(key, bytes):
        return len(key) / _BYTES_PER_MICROSECOND
    return _COST_OF_ATOM


def frozen(value: Any, depth: int = 0) -> Any:
    """Return a hashable form of a value, which is equal for equal values.

    Raises `TypeError` for what is not data, or is too large to compare at every step.
    """
    if type(value) in ATOMS or isinstance(value, (np.generic, enum.Enum)):
        return value if value == value else "nan"  # A NaN would not equal itself.
    array = array_of(value)
    if array is not None:
        if array.size > _MAX_NUMBERS or array.dtype == object:
            raise TypeError("not data")
        return array.shape, array.tobytes()
    if isinstance(value, SEQUENCES):
        return _frozen_sequence(value, depth)
    if callable(value) or depth >= _MAX_DEPTH:
        raise TypeError("not data")

    entries = entries_of(value)
    is_opaque = not entries and not isinstance(value, dict)
    if is_opaque or len(entries) > _MAX_PARTS:
        raise TypeError("not data")
    pairs = []
    for key, part in entries.items():
        pairs.append((key, frozen(part, depth + 1)))
    return frozenset(pairs)


def _frozen_sequence(sequence: Any, depth: int) -> Any:
    """Return a set as a frozenset, and any other sequence as a tuple, with its items frozen."""
    if len(sequence) <= _MAX_NUMBERS and ATOMS.issuperset(map(type, sequence)):
        items = sequence
    elif len(sequence) <= _MAX_PARTS and depth < _MAX_DEPTH:
        items = [frozen(item, depth + 1) for item in sequence]
    else:
        raise TypeError("not data")
    if isinstance(sequence, (set, frozenset)):
        return frozenset(items)
    return tuple(items)


def find_variables(env: Any, snapshot: EnvSnapshot) -> list[Variable]:
    """List the variables that an env has now, also in its helper objects and its small dicts."""
    # The env and its wrappers count as opened, since `snapshot.roots` lists their attributes.
    opened_ids = {id(layer) for layer in layers_of(env)}

    def variables_in(name: str, root: Any, path: tuple[str, ...], value: Any) -> Iterator[Variable]:
        """Yield the variable at this path, or those inside it if it is a group of variables."""
        is_small_dict = _is_dict_of_names(value) and len(value) <= _MAX_KEYS
        is_group = is_small_dict or _is_helper_object(value, snapshot)
        if not is_group:
            variable = Variable(name, root, path)
            if not _is_librarys_object(value) and variable.read() is not None:
                _add_elements(variable, value)
                yield variable
            return
        if id(value) in opened_ids or len(path) >= _MAX_DEPTH:
            return
        opened_ids.add(id(value))
        if _is_dict_of_names(value):
            for key, part in value.items():
                yield from variables_in(f"{name}[{key!r}]", root, (*path, key), part)
        else:
            for key, part in attributes_of(value).items():
                yield from variables_in(f"{name}.{key}", root, (*path, key), part)

    variables: list[Variable] = []
    for root in snapshot.roots():
        if root.name not in _GYMNASIUM_BOOKKEEPING:
            variables += variables_in(root.label, root.holder, (root.name,), root.value)
    return variables[:_MAX_VARIABLES]


def _is_dict_of_names(value: Any) -> bool:
    return isinstance(value, dict) and set(map(type, value)) == {str}


def _is_helper_object(value: Any, snapshot: EnvSnapshot) -> bool:
    """Return whether this is an instance of one of the user's classes, such as a `Robot`."""
    is_users = snapshot.ownership.owns_class(type(value))
    return is_users and snapshot.is_open(value) and not isinstance(value, SEQUENCES)


def _is_librarys_object(value: Any) -> bool:
    """Return whether a value that is no helper object has attributes, as a space does."""
    return not isinstance(value, (dict, enum.Enum, *SEQUENCES)) and bool(attributes_of(value))


def _add_elements(variable: Variable, value: Any) -> None:
    """Give a variable an element for each of its numbers, if it holds a short sequence of them."""
    is_flat_sequence = isinstance(value, (list, tuple)) and all(map(np.isscalar, value))
    if not is_flat_sequence and not isinstance(value, np.ndarray):
        return
    array = np.asarray(value)
    holds_numbers = array.dtype.kind in "biuf"
    if not holds_numbers or not 2 <= array.size <= _MAX_ELEMENTS:
        return
    for index, position in enumerate(np.ndindex(array.shape)):
        subscript = ", ".join(str(coordinate) for coordinate in position)
        element = Variable(f"{variable.name}[{subscript}]", variable.root, variable.path, index)
        element.whole = variable
        variable.elements.append(element)
