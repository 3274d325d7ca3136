"""A tuning worker. It runs each job in a new process, so that no job sees another's globals.

On Linux that process is a fork of the worker, which has loaded the libraries and none of the user's
code. Elsewhere a fork is unsafe or impossible, and each job imports them for itself.
"""

import atexit
import gc
import io
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from upslope.errors import describe, ending, log
from upslope.parallel.processes import DiedError, Parent, ran_out_of_memory, running
from upslope.signals import interruptible, raise_pending_signal

CAN_FORK = sys.platform == "linux"

TRAINER = "upslope.run.trainer"
LIBRARIES = (TRAINER, "torch")
"""Slow to import, and safe to fork once they are."""


class Job(NamedTuple):
    settings: dict[str, Any]
    seed: int
    episode_set: int
    """Jobs with the same number are scored on the same episodes."""
    may_prune: bool = False


class Result(NamedTuple):
    score: float | None
    """Higher is better. For a pruned job it is the last one, and for one that failed, None."""
    seconds: float
    error: str | None = None
    pruned: bool = False


class Progress(NamedTuple):
    """A job's score so far. The pool answers whether to prune it."""

    stage: int
    score: float


class Mishap(NamedTuple):
    """A failure that the job's settings may not have caused."""

    error: str
    died: bool
    lacked_memory: bool


Objective = Callable[[Job, Callable[[int, float], None]], float]
"""Returns a job's score. On the way it may report `(stage, score)`, which raises to prune it."""


class _PrunedError(Exception):
    pass


def serve(
    objective: bytes, libraries: list[str], variables: dict[str, str], _: int, pool: Parent
) -> None:
    """Run the pool's jobs, one after another. `objective` is pickled, and `variables` are for the
    environment. The worker is ready before it loads anything, so that all start up side by side."""
    os.environ.update(variables)
    _silence()
    job = pool.ready()
    with interruptible():
        if CAN_FORK:
            _load(libraries)
        while True:
            job = pool.answer(_run_apart(objective, job, pool))


def death(status: int | None) -> Mishap:
    """Describe the end of a process. When memory is short, Linux ends one with SIGKILL."""
    return Mishap(f"Its process {ending(status or 0)}", died=True, lacked_memory=status == -9)


def _silence() -> None:
    warnings.simplefilter("ignore")  # Poor settings earn warnings, and trying them is the point.
    log.disabled = True


def _load(libraries: list[str]) -> None:
    """Load what every job would, so that each fork starts with it."""
    for name in libraries:
        import_module(name)
    if TRAINER in libraries:
        from upslope.api import train

        train("CartPole-v1", steps=1, device="cpu")  # Numba loads a kernel at its first call.
    gc.freeze()  # Or each fork would copy these pages, as its collector went through them.


def _run_apart(objective: bytes, job: Job, pool: Parent) -> Result | Mishap:
    """Run a job in a process of its own, and pass its questions on to the pool."""
    with running(partial(_run_once, objective), 1, fork=CAN_FORK) as child:
        [process] = child.processes
        try:
            message: Progress | Result | Mishap = child.ask([job])[0]
            while isinstance(message, Progress):
                [message] = child.ask([pool.answer(message)])
        except DiedError:
            return death(process.exitcode)
        except BaseException:
            process.terminate()
            raise
    return message


def _run_once(objective: bytes, _: int, worker: Parent) -> None:
    _silence()
    job = worker.ready()
    try:
        with interruptible():
            worker.send(_run(pickle.loads(objective), job, worker))
    finally:
        if CAN_FORK:
            _clean_up()


def _run(objective: Objective, job: Job, worker: Parent) -> Result | Mishap:
    started = time.perf_counter()
    score = None

    def report(stage: int, so_far: float) -> None:
        nonlocal score
        score = so_far
        if worker.answer(Progress(stage, so_far)):
            raise _PrunedError

    try:
        return Result(objective(job, report), time.perf_counter() - started)
    except _PrunedError:
        return Result(score, time.perf_counter() - started, pruned=True)
    except Exception as error:
        raise_pending_signal()
        cause = f"{describe(error):.1000}"
        if ran_out_of_memory(error):
            return Mishap(cause, died=False, lacked_memory=True)
        return Result(None, time.perf_counter() - started, cause)


def _clean_up() -> None:
    """Run the job's exit handlers and flush its files. Python does neither when a fork ends."""
    atexit._run_exitfuncs()
    for value in gc.get_objects():
        if issubclass(type(value), io.IOBase):
            with suppress(OSError, ValueError):
                value.flush()
