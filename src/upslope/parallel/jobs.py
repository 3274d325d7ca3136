"""What a job of the pool is, the ways in which it can end, and the process that runs it."""

import atexit
import gc
import io
import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from upslope.errors import Error, InputError, describe
from upslope.parallel.child import Died
from upslope.parallel.plumbing import Channel
from upslope.signals import interruptible

Ask = Callable[[Any], Any]
"""Sends a question from a job to the owner of the pool, and returns the answer."""

JobFunction = Callable[[Ask], Any]
"""A job is a function, which gets a way to ask questions. It may be a lambda or a closure."""


@dataclass(frozen=True)
class Question:
    """A job has asked something, and waits for the answer."""

    content: Any


@dataclass(frozen=True)
class Printed:
    """A job has written a line to its stderr."""

    line: str


@dataclass(frozen=True)
class Returned:
    """A job has returned a value."""

    value: Any


@dataclass(frozen=True)
class Raised:
    """A job has raised an exception. Only its message is kept, since it may not be picklable."""

    message: str
    is_refusal: bool = False
    """Whether the job refused its input, as against failing in its work."""


Ending = Returned | Raised | Died


def run_job(pickled_job: bytes, is_forked: bool, parent: Channel) -> None:
    """Be a job's process: run the job, and send the parent what it returned or raised."""

    def ask(question: Any) -> Any:
        parent.send(Question(question))
        return parent.recv()

    try:
        parent.send(_call(pickled_job, ask))
    finally:
        if is_forked:
            _finish_as_a_program_does()


def _call(pickled_job: bytes, ask: Ask) -> Returned | Raised:
    """Load the job and call it. A signal is not caught, and so ends the process."""
    try:
        with interruptible():
            job = pickle.loads(pickled_job)
            return Returned(job(ask))
    except Error as error:
        return Raised(describe(error), is_refusal=error.status == InputError.status)
    except Exception as error:
        traceback.print_exc()  # Nobody foresaw this one, so its message may not be enough.
        return Raised(describe(error))


def _finish_as_a_program_does() -> None:
    """Run the exit handlers, and flush all open files. Python does neither when a fork ends."""
    atexit._run_exitfuncs()
    for value in gc.get_objects():
        if issubclass(type(value), io.IOBase):
            with suppress(OSError, ValueError):
                value.flush()
