"""Hands jobs to worker processes, and gives a second try to one that a mishap has ended.

The workers know nothing of Optuna or of its database: they ask the pool whether to go on.
"""

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import cloudpickle

from upslope.errors import Error, log
from upslope.parallel.processes import JOB_NUMBER, POLL_SECONDS, DiedError, Workers, cores, running
from upslope.text import counted
from upslope.tuning.worker import LIBRARIES, Job, Mishap, Objective, Progress, Result, death, serve


@dataclass
class _Task:
    key: Any
    job: Job
    has_crashed: bool = False
    crowd: int = 0
    """The most tasks that have run at once during its latest try, itself included."""
    failed_crowd: int | None = None
    """The crowd in which its memory ran out. Its next try is then alone."""


@dataclass
class _Slot:
    number: int
    stack: ExitStack = field(default_factory=ExitStack)
    worker: Workers | None = None
    task: _Task | None = None


class Pool:
    def __init__(self, objective: Objective, size: int) -> None:
        self._objective = cloudpickle.dumps(objective)
        self._threads = max(1, cores() // size)
        self._slots = [_Slot(number) for number in range(size)]
        self._waiting: list[_Task] = []

    @property
    def keys(self) -> list[Any]:
        """Of the jobs that have not ended."""
        return [task.key for task in self._running() + self._waiting]

    @property
    def has_room(self) -> bool:
        return not self._waiting and self._has_free_slot()

    def start(self, key: Any, job: Job) -> None:
        self._waiting.append(_Task(key, job))
        self._start_waiting()

    def poll(self, should_prune: Callable[[Any, int, float], bool]) -> Iterator[tuple[Any, Result]]:
        """Wait briefly, and yield each job that has ended."""
        self._start_waiting()
        busy = [(slot, slot.task, slot.worker) for slot in self._slots if slot.task and slot.worker]
        wait([worker.connections[0] for _, _, worker in busy], POLL_SECONDS)
        for slot, task, worker in busy:
            try:
                message = worker.receive(0)
            except DiedError:
                message = death(worker.processes[0].exitcode)
                slot.stack.close()
                slot.worker = None
            if isinstance(message, Error):  # The worker could not load what it needs.
                raise message
            if isinstance(message, Progress):
                worker.tell([pickle.dumps(should_prune(task.key, message.stage, message.score))])
            elif isinstance(message, Result):
                slot.task = None
                if task.failed_crowd is not None:
                    self._shrink(task.failed_crowd - 1)
                yield task.key, message
            elif isinstance(message, Mishap):
                slot.task = None
                failure = self._retry_or_fail(task, message)
                if failure is not None:
                    yield task.key, failure

    def close(self) -> None:
        for slot in self._slots:  # All at once, so that they close their envs side by side.
            if slot.worker and slot.task:
                slot.worker.processes[0].terminate()
        for slot in self._slots:
            slot.stack.close()

    def _running(self) -> list[_Task]:
        return [slot.task for slot in self._slots if slot.task is not None]

    def _has_free_slot(self) -> bool:
        tasks = self._running()
        return len(tasks) < len(self._slots) and all(task.failed_crowd is None for task in tasks)

    def _start_waiting(self) -> None:
        while self._waiting and self._has_free_slot():
            if self._waiting[0].failed_crowd is not None and self._running():
                return
            slot = next(slot for slot in self._slots if slot.task is None)
            slot.task = self._waiting.pop(0)
            slot.task.crowd = 0
            tasks = self._running()
            for task in tasks:
                task.crowd = max(task.crowd, len(tasks))
            if slot.worker is None:
                slot.worker = self._new_worker(slot)
            slot.worker.tell([pickle.dumps(slot.task.job)])

    def _new_worker(self, slot: _Slot) -> Workers:
        # This process has set a run up once, and so has imported what the jobs will.
        libraries = [name for name in LIBRARIES if name in sys.modules]
        variables = {"OMP_NUM_THREADS": str(self._threads), JOB_NUMBER: str(slot.number)}
        work = partial(serve, self._objective, libraries, variables)
        return slot.stack.enter_context(running(work, 1))

    def _retry_or_fail(self, task: _Task, mishap: Mishap) -> Result | None:
        """Queue another try and return None, unless the job itself must be the cause."""
        if mishap.lacked_memory and task.crowd > 1:
            task.failed_crowd = task.crowd
        elif mishap.lacked_memory and not mishap.died:
            return Result(None, 0.0, mishap.error)
        elif task.has_crashed:
            return Result(None, 0.0, f"{mishap.error}, and had died on a first try too.")
        task.has_crashed = task.has_crashed or mishap.died
        self._waiting.append(task)
        return None

    def _shrink(self, size: int) -> None:
        """Keep only so many slots. All are idle, since the last job ran alone."""
        if size < len(self._slots):
            log.warning("The memory is short, so from now on: %s at a time.", counted(size, "job"))
        while size < len(self._slots):
            self._slots.pop().stack.close()


@contextmanager
def worker_pool(objective: Objective, size: int) -> Iterator[Pool]:
    pool = Pool(objective, size)
    try:
        yield pool
    finally:
        pool.close()
