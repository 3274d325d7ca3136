"""Hands a study's jobs to a pool of processes, and gives a second try to one that had a mishap.

A job whose process died is tried once more. A job whose memory ran out beside others is tried again
alone. If it then fits, fewer jobs run at a time from there on.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from upslope.errors import RunError, ending, log
from upslope.parallel.child import Died
from upslope.parallel.jobs import Ending, Raised
from upslope.parallel.pool import Pool
from upslope.parallel.processes import GRACE_SECONDS
from upslope.portable.wording import counted
from upslope.tuning.job import (
    LIBRARIES,
    Job,
    Mishap,
    Objective,
    Result,
    TrialProgress,
    preload,
    run_objective,
)

ShouldPrune = Callable[[Any, int, float], bool]
"""Takes a job's key, the stage that it has reached, and its score so far."""

_KILLED = -9
"""The status after a SIGKILL, which is how Linux ends a process when memory is short."""


@dataclass
class _Task:
    """A job, with the key that the caller knows it by and the history of its tries."""

    key: Any
    job: Job
    has_died: bool = False
    """Whether its process has died in an earlier try."""
    peak_running: int = 0
    """The most tasks that have run at once during its latest try, itself included."""
    running_at_memory_failure: int | None = None
    """The `peak_running` of the try in which its memory ran out beside other tasks, if any."""

    @property
    def must_run_alone(self) -> bool:
        return self.running_at_memory_failure is not None


class Scheduler:
    """Runs the objective on up to `size` jobs at once. Close it when done."""

    def __init__(self, objective: Objective, size: int) -> None:
        # The caller has already set up one run in this process, to check the settings. So the
        # libraries that are imported by now are the ones that the jobs will need.
        libraries = [name for name in LIBRARIES if name in sys.modules]
        self._objective = objective
        self._pool: Pool[_Task] = Pool(
            size, preload=partial(preload, libraries), grace_seconds=GRACE_SECONDS
        )
        self._waiting: list[_Task] = []

    @property
    def keys(self) -> list[Any]:
        """The keys of the jobs that are running, or waiting for another try."""
        return [task.key for task in self._pool.keys + self._waiting]

    @property
    def has_room(self) -> bool:
        """Whether a new job would start at once."""
        return not self._waiting and self._can_run_another()

    def start(self, key: Any, job: Job) -> None:
        """Start a job, or queue it if there is no room."""
        self._waiting.append(_Task(key, job))
        self._start_waiting()

    def poll(self, should_prune: ShouldPrune | None = None) -> Iterator[tuple[Any, Result]]:
        """Wait briefly, and yield the key and the result of each job that has ended for good.

        Without `should_prune`, no job is pruned.
        """

        def answer(task: _Task, progress: TrialProgress) -> bool:
            if should_prune is None:
                return False
            return should_prune(task.key, progress.stage, progress.score)

        self._start_waiting()
        for task, job_ending in self._pool.poll(answer):
            outcome = _outcome_of(job_ending)
            if isinstance(outcome, Result):
                if task.running_at_memory_failure is not None:
                    # The job ran out of memory beside others but fits alone, so too many were
                    # running at once.
                    self._shrink(task.running_at_memory_failure - 1)
                yield task.key, outcome
            elif failure := self._retry_or_fail(task, outcome):
                yield task.key, failure

    def close(self) -> None:
        """Stop the jobs that are running, and every process."""
        self._pool.close()

    def _can_run_another(self) -> bool:
        """Return whether the pool has a free slot, and no running task needs the machine alone."""
        is_reserved = any(task.must_run_alone for task in self._pool.keys)
        return self._pool.has_room and not is_reserved

    def _start_waiting(self) -> None:
        """Start tasks from the front of the queue, until one has to wait."""
        while self._waiting and self._can_run_another():
            if self._waiting[0].must_run_alone and self._pool.keys:
                return
            task = self._waiting.pop(0)
            task.peak_running = 0
            self._pool.start(task, partial(run_objective, self._objective, task.job))
            running = self._pool.keys
            for running_task in running:
                running_task.peak_running = max(running_task.peak_running, len(running))

    def _retry_or_fail(self, task: _Task, mishap: Mishap) -> Result | None:
        """Queue the task for another try and return None, or else return its result as a failure.

        It fails only once its own settings must be the cause of the mishap.
        """
        if mishap.lacked_memory and task.peak_running > 1:
            # The other jobs may have used up the memory, so the next try runs alone.
            task.running_at_memory_failure = task.peak_running
        elif mishap.lacked_memory and not mishap.died:
            # It raised a memory error while running alone. A process that was killed gets another
            # try instead, since a lack of memory is only the likely reason for a kill.
            return Result(score=None, seconds=0.0, error=mishap.error)
        elif task.has_died:
            return Result(
                score=None, seconds=0.0, error=f"{mishap.error}, and had died on a first try too."
            )
        if mishap.died:
            task.has_died = True
        self._waiting.append(task)
        return None

    def _shrink(self, size: int) -> None:
        """Run at most `size` jobs at a time from here on. Call this only while no job runs."""
        if size < self._pool.size:
            log.warning("The memory is short, so from now on: %s at a time.", counted(size, "job"))
            self._pool.shrink(size)


def _outcome_of(job_ending: Ending) -> Result | Mishap:
    """Return what the job returned, or a mishap if its process died."""
    if isinstance(job_ending, Raised):
        # `run_objective` returns the objective's errors as results. So an exception means that the
        # job's process could not load the job or its libraries, and no other job would either.
        raise RunError(job_ending.message)
    if isinstance(job_ending, Died):
        status = job_ending.status
        return Mishap(f"Its process {ending(status)}", died=True, lacked_memory=status == _KILLED)
    outcome: Result | Mishap = job_ending.value
    return outcome
