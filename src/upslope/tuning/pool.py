"""Worker processes that run one job after another, so that only the first pays for start-up.

They know nothing of Optuna or of its database: they ask the parent whether to go on.
"""

import os
import pickle
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import cloudpickle

from upslope.errors import describe, ending, log
from upslope.processes import POLL_SECONDS, DiedError, Parent, Workers, cores, running
from upslope.signals import interruptible, raise_pending_signal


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


Objective = Callable[[Job, Callable[[int, float], None]], float]
"""Returns a job's score. On the way it may report `(stage, score)`, which raises to prune it."""


class _PrunedError(Exception):
    pass


@dataclass
class _Slot:
    stack: ExitStack = field(default_factory=ExitStack)
    worker: Workers | None = None
    key: Any = None
    job: Job | None = None
    has_crashed: bool = False


class Pool:
    def __init__(self, objective: Objective, size: int) -> None:
        self._work = partial(_work, cloudpickle.dumps(objective), max(1, cores() // size))
        self._slots = [_Slot() for _ in range(size)]

    @property
    def keys(self) -> list[Any]:
        """Of the jobs that are running."""
        return [slot.key for slot in self._slots if slot.job is not None]

    @property
    def has_room(self) -> bool:
        return len(self.keys) < len(self._slots)

    def start(self, key: Any, job: Job) -> None:
        slot = next(slot for slot in self._slots if slot.job is None)
        slot.key, slot.job, slot.has_crashed = key, job, False
        self._send(slot)

    def poll(self, should_prune: Callable[[Any, int, float], bool]) -> Iterator[tuple[Any, Result]]:
        """Waits briefly, and yields each job that has ended."""
        busy = [(slot, slot.worker) for slot in self._slots if slot.job and slot.worker]
        wait([worker.connections[0] for _, worker in busy], POLL_SECONDS)
        for slot, worker in busy:
            try:
                message = worker.receive(0)
            except DiedError:
                message = self._replace(slot, ending(worker.processes[0].exitcode or 0))
            if isinstance(message, Result):
                slot.job = None
                yield slot.key, message
            elif isinstance(message, tuple):
                worker.tell([pickle.dumps(should_prune(slot.key, *message))])

    def close(self) -> None:
        for slot in self._slots:  # All at once, so that they close their envs side by side.
            for process in slot.worker.processes if slot.worker and slot.job else ():
                process.terminate()
        for slot in self._slots:
            slot.stack.close()

    def _send(self, slot: _Slot) -> None:
        slot.worker = slot.worker or slot.stack.enter_context(running(self._work, 1))
        slot.worker.tell([pickle.dumps(slot.job)])

    def _replace(self, slot: _Slot, cause: str) -> Result | None:
        """A job gets a second try, since something else may have killed its worker."""
        slot.stack.close()
        slot.worker = None
        if slot.has_crashed:
            return Result(None, 0.0, f"Its process {cause}, and had died on a first try too.")
        slot.has_crashed = True
        self._send(slot)
        return None


@contextmanager
def worker_pool(objective: Objective, size: int) -> Iterator[Pool]:
    pool = Pool(objective, size)
    try:
        yield pool
    finally:
        pool.close()


def _work(pickled: bytes, threads: int, _: int, parent: Parent) -> None:
    """It is ready before it imports the trainer, so that the workers start up side by side."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
    warnings.simplefilter("ignore")  # Poor settings earn warnings, and trying them is the point.
    log.disabled = True
    job, objective = parent.ready(), pickle.loads(pickled)
    with interruptible():
        while True:
            job = parent.answer(_run(objective, job, parent))


def _run(objective: Objective, job: Job, parent: Parent) -> Result:
    started, score = time.perf_counter(), None

    def report(stage: int, so_far: float) -> None:
        nonlocal score
        score = so_far
        if parent.answer((stage, so_far)):
            raise _PrunedError

    try:
        return Result(objective(job, report), time.perf_counter() - started)
    except _PrunedError:
        return Result(score, time.perf_counter() - started, pruned=True)
    except Exception as error:
        raise_pending_signal()
        return Result(None, time.perf_counter() - started, f"{describe(error):.1000}")
