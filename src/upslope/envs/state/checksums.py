"""Tells whether any Python value has changed, and whether it holds state that cannot be seen.

A value is read by pickling it, which goes through any object at compiled speed. Only the checksum
of the pickle is kept, and nothing is ever loaded from one.

A *handle* is an object that cannot be pickled because its state is elsewhere, such as a socket, a
running generator or a simulator. A *fixture* holds nothing of an episode: it is code, a lock, or an
*outlet*, which is something that the env only writes to.
"""

import copyreg
import csv
import io
import logging
import pickle
import sys
import threading
import zlib
from collections.abc import Callable
from inspect import isclass, ismodule, isroutine
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

_MAX_BYTES = 2**28
_PICKLE_PROTOCOL = 5
"""Stored runs hold checksums that were made with it."""

LOCKS = (type(threading.Lock()), type(threading.RLock()))
_OUTLETS = (logging.Logger, logging.Handler, type(csv.writer(io.StringIO())))

StandIn = Callable[[Any], Any]
"""Gets each object inside a value, other than plain numbers, strings and built-in containers. It
returns what to read in that object's place, or None to have the object itself read."""


class Reading(NamedTuple):
    """The result of reading one value."""

    checksum: int | None
    """None if the value is too large or too deep, or the reading stopped at a handle."""
    handles: list[Any]
    """The handles that were met in the value."""

    def handle_ids(self) -> list[int]:
        """Return the `id` of each handle. Handles can only be compared by their identity."""
        return [id(handle) for handle in self.handles]


def is_code(value: Any) -> bool:
    return isroutine(value) or isclass(value) or ismodule(value)


def is_outlet(value: Any) -> bool:
    """Return whether this is a log or an output file, which has no bearing on what an env does."""
    if isinstance(value, io.IOBase):
        return value.closed or not value.readable()
    return isinstance(value, _OUTLETS)


def is_lock_or_outlet(value: Any) -> bool:
    return is_outlet(value) or isinstance(value, LOCKS)


def is_fixture(value: Any) -> bool:
    return is_code(value) or is_lock_or_outlet(value)


def is_simulator(value: Any) -> bool:
    """Return whether a value is of a compiled class with arrays as properties, as MuJoCo's is."""
    kind = type(value)
    if isinstance(kind.__init__, FunctionType):
        return False
    for name, member in vars(kind).items():
        if isinstance(member, property) and isinstance(getattr(value, name), np.ndarray):
            return True
    return False


def read(value: Any, stand_in: StandIn) -> Reading:
    """Checksum a value, and list all its handles."""
    return _Checksummer(stand_in).read(value)


def read_to_first_handle(value: Any, stand_in: StandIn, max_bytes: int = _MAX_BYTES) -> Reading:
    """Checksum a value, but give up at its first handle or after `max_bytes`."""
    return _Checksummer(stand_in, max_bytes, stop_at_handle=True).read(value)


def read_contents(value: Any, stand_in: StandIn) -> Reading:
    """Checksum a value so that an equal one gets the same checksum in every process.

    That holds whichever of its parts are one object, and whatever order its sets have. This is
    slower than `read`, and cannot read a cycle.
    """
    if type(value) in (type(None), bool, int, float, str):
        return Reading(zlib.crc32(pickle.dumps(value, _PICKLE_PROTOCOL)), [])
    return _ContentChecksummer(stand_in).read(value)


class _ChecksumFile:
    """A file that keeps only the checksum of what is written to it, up to a number of bytes."""

    def __init__(self, max_bytes: int) -> None:
        self.bytes_left = max_bytes
        self.checksum = 0

    def write(self, data: Any) -> None:
        self.bytes_left -= memoryview(data).nbytes
        if self.bytes_left < 0:
            raise OverflowError
        self.checksum = zlib.crc32(pickle.PickleBuffer(data).raw(), self.checksum)


class _Checksummer(pickle.Pickler):
    """Pickles one value into a `_ChecksumFile`, and notes the objects that cannot be pickled."""

    def __init__(
        self, stand_in: StandIn, max_bytes: int = _MAX_BYTES, stop_at_handle: bool = False
    ) -> None:
        self._file = _ChecksumFile(max_bytes)
        super().__init__(self._file, protocol=_PICKLE_PROTOCOL)
        self._stand_in = stand_in
        self._stop_at_handle = stop_at_handle
        self._handles: list[Any] = []

    def read(self, value: Any) -> Reading:
        try:
            self.dump(value)
        except Exception:  # An attribute may be anything, and must never fail a run.
            return Reading(None, self._handles)
        return Reading(self._file.checksum, self._handles)

    def reducer_override(self, value: Any) -> Any:
        """Tell the pickler what to write for an object, in the form of `__reduce__`'s result.

        That form starts with a constructor, which the pickler insists on being able to import. As
        nothing is loaded, the built-in `id` fills that place, and the real one is written as data.
        """
        if value is id:  # The pickler asks about that constructor too. It is written as usual.
            return NotImplemented
        substitute = self._stand_in(value)
        if substitute is not None:
            return _as_data(substitute)
        if isinstance(value, np.ndarray) and value.nbytes > self._file.bytes_left:
            if value.flags.writeable:
                raise OverflowError  # Give up now, so that a memory map is not first read whole.
            return _as_data(value.shape)  # A read-only array is taken to be constant.
        try:
            if _is_tensor(value):  # Its own pickle would hold its address.
                return _as_data(value.detach().cpu().numpy())
            reduced = _reduce(value)
        except Exception:
            self._handles.append(value)
            if self._stop_at_handle:
                raise
            return id, ()  # Nothing of a handle enters the checksum.
        if isinstance(reduced, str):  # The name of a global.
            return _as_data(reduced)
        constructor_and_arguments = reduced[:2]
        state_and_items = reduced[2:5]
        return id, (constructor_and_arguments,), *state_and_items


class _ContentChecksummer(_Checksummer):
    """A checksummer that ignores which parts of a value are one object, and the order of sets."""

    def __init__(self, stand_in: StandIn) -> None:
        super().__init__(stand_in)
        self.fast = True  # An object is then written in full each time that it occurs.

    def persistent_id(self, value: Any) -> int | None:
        """Have a set written as the sum of its items' checksums, and anything else as usual."""
        if not issubclass(type(value), set | frozenset):
            return None
        total = 0
        for item in value:
            total += _ContentChecksummer(self._stand_in).read(item).checksum or 0
        return total


def _as_data(data: Any) -> tuple[Any, ...]:
    """Return a `__reduce__` result that has the pickler write this data and nothing else."""
    return id, (), data


def _reduce(value: Any) -> Any:
    """Take an object apart as `pickle` would. This raises for a handle."""
    if registered_reducer := copyreg.dispatch_table.get(type(value)):
        return registered_reducer(value)
    return value.__reduce_ex__(_PICKLE_PROTOCOL)


def _is_tensor(value: Any) -> bool:
    """Return whether this is a torch tensor of a type that NumPy has too."""
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.Tensor) and value.dtype != torch.bfloat16)
