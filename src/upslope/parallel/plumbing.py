"""What every kind of child process needs: sending it code, starting it, and hearing from it."""

import io
import marshal
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import CodeType, ModuleType
from typing import Any, TypeAlias

import cloudpickle

Channel: TypeAlias = "Connection[Any, Any]"
"""One end of a pipe between two processes."""

NO_MESSAGE = object()
"""Stands for silence, since None may be a message."""


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names of pickled code. cloudpickle drops them, and messages need them."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickle_with_code(value: object) -> bytes:
    """Pickle a value that may hold lambdas, closures, and the main script's classes."""
    buffer = io.BytesIO()
    _CodePickler(buffer).dump(value)
    return buffer.getvalue()


class Parcel:
    """Carries a value that may hold code through a plain pickle. It arrives as the value itself."""

    def __init__(self, value: object) -> None:
        self._pickled = pickle_with_code(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


@contextmanager
def main_script_hidden() -> Iterator[None]:
    """Keep a process that is spawned within the block from running the main script again.

    The script would otherwise need a `__main__` guard. The child can do without it, since
    `pickle_with_code` sends the script's classes and functions by value.
    """
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def receive_from(process: BaseProcess, channel: Channel, seconds: float) -> Any:
    """Return the process's next message, or `NO_MESSAGE` if none comes within `seconds`.

    Raises `EOFError` or `OSError` if the process has ended and left nothing more to read.
    """
    if channel.poll(seconds):
        return channel.recv()
    # A dead process's own children may hold its pipe open, so the process is watched too. It may
    # also have sent a last message just before it ended.
    if process.is_alive() or channel.poll():
        return NO_MESSAGE
    raise EOFError
