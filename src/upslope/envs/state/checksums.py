"""Telling whether any Python value has changed, and whether it holds state that cannot be seen."""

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

MAX_BYTES = 2**28

LOCKS = (type(threading.Lock()), type(threading.RLock()))
_OUTLETS = (logging.Logger, logging.Handler, type(csv.writer(io.StringIO())))


class Reading(NamedTuple):
    checksum: int | None
    """None if the value is too large or too deep to be read."""
    handles: list[Any]
    """Objects in it whose state is elsewhere, such as a generator's frame or a simulator."""


def is_code(value: Any) -> bool:
    return isroutine(value) or isclass(value) or ismodule(value)


def is_outlet(value: Any) -> bool:
    """A place that an env only writes to, and so has no bearing on what it does."""
    if isinstance(value, io.IOBase):
        return value.closed or not value.readable()
    return isinstance(value, _OUTLETS)


def is_lock_or_outlet(value: Any) -> bool:
    """An env may need one, but it holds nothing of an episode."""
    return is_outlet(value) or isinstance(value, LOCKS)


def is_simulator(value: Any) -> bool:
    """An object of a compiled class that offers arrays as properties, as MuJoCo's data does."""
    kind = type(value)
    if isinstance(kind.__init__, FunctionType):
        return False
    names = (name for name, member in vars(kind).items() if isinstance(member, property))
    return any(isinstance(getattr(value, name), np.ndarray) for name in names)


class Checksummer(pickle.Pickler):
    """Pickling reads any value at compiled speed, and fails at a handle. Only the checksum of its
    output is kept."""

    def __init__(self, replace: Callable[[Any], Any]) -> None:
        """`replace` gives None for an object that is to be read, or else what stands in for it."""
        self._sink = _Sink()
        super().__init__(self._sink, protocol=5)
        self._replace = replace
        self._handles: list[Any] = []
        self._to_a_handle = False

    def read(self, value: Any, max_bytes: int = MAX_BYTES, *, to_a_handle: bool = False) -> Reading:
        """With `to_a_handle`, it gives up at the first."""
        self._to_a_handle = to_a_handle
        self._sink.room, self._sink.crc, self._handles = max_bytes, 0, []
        try:
            self.dump(value)
        except Exception:  # An attribute may be anything, and must never fail a run.
            return Reading(None, self._handles)
        finally:
            self.clear_memo()
        return Reading(self._sink.crc, self._handles)

    def reducer_override(self, value: Any) -> Any:
        if value is id:
            return NotImplemented
        if (stand_in := self._replace(value)) is not None:
            return id, (), stand_in
        if isinstance(value, np.ndarray) and value.nbytes > self._sink.room:
            if value.flags.writeable:
                raise OverflowError  # Before a memory map is read whole.
            return id, (), value.shape
        try:
            if _is_tensor(value):  # Its pickle holds its address.
                return id, (), value.detach().cpu().numpy()
            reduce = copyreg.dispatch_table.get(type(value))
            reduced = reduce(value) if reduce else value.__reduce_ex__(5)
        except Exception:
            self._handles.append(value)
            if self._to_a_handle:
                raise
            return id, ()
        if isinstance(reduced, str):
            return id, (), reduced
        # The output is never loaded, so the constructor is only data.
        return id, (reduced[:2],), *reduced[2:5]


class ContentChecksummer(Checksummer):
    """Gives equal values the same checksum in every process, whichever of their parts are one
    object, and whatever order a set has. It is slower, and cannot read a cycle."""

    def __init__(self, replace: Callable[[Any], Any]) -> None:
        super().__init__(replace)
        self.fast = True

    def persistent_id(self, value: Any) -> Any:
        if not issubclass(type(value), set | frozenset):
            return None
        reader = ContentChecksummer(self._replace)
        return sum(reader.read(item).checksum or 0 for item in value)


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.Tensor) and value.dtype != torch.bfloat16)


class _Sink:
    room = crc = 0

    def write(self, data: Any) -> None:
        self.room -= memoryview(data).nbytes
        if self.room < 0:
            raise OverflowError
        self.crc = zlib.crc32(pickle.PickleBuffer(data).raw(), self.crc)
