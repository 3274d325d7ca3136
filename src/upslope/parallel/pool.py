"""Runs jobs side by side, each in a new process, so that no job sees another's globals.

    with closing(Pool(size=2)) as pool:
        pool.start("sum", lambda ask: 1 + 1)
        while pool.keys:
            for key, ending in pool.poll():
                print(key, ending)  # sum Returned(value=2)

However a job ends, that comes back as a value: `Returned`, `Raised` or `Died`.

The pool has a *slot* for each job that may run at once. A slot keeps a *launcher*, a process that
starts the slot's jobs (see `launcher.py`). Each job gets an equal share of the cores, and its
slot's number as `job_number()`, by which it picks a GPU. If the pool is closed, or its process is
killed, every job gets a SIGTERM.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from typing import Any, Generic, TypeVar

from upslope.parallel.child import Child
from upslope.parallel.jobs import Ending, JobFunction, Printed, Question
from upslope.parallel.launcher import LauncherSettings, run_launcher
from upslope.parallel.plumbing import NO_MESSAGE, pickle_with_code
from upslope.parallel.processes import JOB_NUMBER, POLL_SECONDS, cores

Key = TypeVar("Key")
"""Whatever the pool's owner knows a job by, apart from None."""

_LAUNCHER_SECONDS = 1.0
"""How long a launcher gets to end, beyond the time that its job gets."""


@dataclass
class _Slot(Generic[Key]):
    """A place for one job at a time."""

    number: int
    launcher: Child | None = None
    """None until the slot's first job, and again if the launcher has died."""
    key: Key | None = None
    """The key of the slot's job, or None if the slot is free."""


class Pool(Generic[Key]):
    """Runs up to `size` jobs at once. Close it when done."""

    def __init__(
        self,
        size: int,
        *,
        preload: Callable[[], None] | None = None,
        on_output: Callable[[Key, str], None] | None = None,
        grace_seconds: float = math.inf,
    ) -> None:
        """Make a pool. No process starts until a job needs it.

        Args:
            size: The most jobs to run at once.
            preload: Loads what every job will need. Where forking is safe, each launcher calls it
                once and forks its jobs. Otherwise each job starts as a new Python.
            on_output: Takes a job's key and each line that the job prints. Without it, jobs write
                straight to this process's streams.
            grace_seconds: How long a job may take to stop, before it is killed.
        """
        self._slots: list[_Slot[Key]] = [_Slot(number) for number in range(size)]
        self._threads_per_job = max(1, cores() // size)
        self._preload = preload
        self._on_output = on_output
        self._grace_seconds = grace_seconds

    @property
    def size(self) -> int:
        return len(self._slots)

    @property
    def keys(self) -> list[Key]:
        """The keys of the jobs that are running."""
        return [slot.key for slot in self._slots if slot.key is not None]

    @property
    def has_room(self) -> bool:
        return len(self.keys) < self.size

    def start(self, key: Key, job: JobFunction) -> None:
        """Start a job in the first free slot. The pool has to have room."""
        slot = next(slot for slot in self._slots if slot.key is None)
        if slot.launcher is None:
            slot.launcher = Child(partial(run_launcher, self._launcher_settings(slot)))
            slot.launcher.start()
        slot.key = key
        slot.launcher.send(pickle_with_code(job))

    def poll(self, answer: Callable[[Key, Any], Any] | None = None) -> Iterator[tuple[Key, Ending]]:
        """Wait briefly for news, and yield the key and the ending of each job that has ended.

        If the jobs ask questions, `answer` takes a job's key and its question.
        """
        channels = []
        for slot in self._slots:
            if slot.key is not None and slot.launcher is not None:
                channels.append(slot.launcher.channel)
        wait(channels, POLL_SECONDS)

        for slot in list(self._slots):  # The caller may shrink the pool between two endings.
            key = slot.key
            if key is None or slot.launcher is None:
                continue
            message = slot.launcher.receive()
            if isinstance(message, Question):
                assert answer is not None
                slot.launcher.send(answer(key, message.content))
            elif isinstance(message, Printed):
                assert self._on_output is not None
                self._on_output(key, message.line)
            elif message is not NO_MESSAGE:  # Any other message says how the job has ended.
                slot.key = None
                if not slot.launcher.is_alive():  # The slot's next job gets a new one.
                    self._stop([slot])
                yield key, message

    def shrink(self, size: int) -> None:
        """Keep only the first `size` slots. The others have to be free."""
        self._stop(self._slots[size:])
        del self._slots[size:]

    def close(self) -> None:
        """Send every job a SIGTERM, and wait until all have ended."""
        self._stop(self._slots)

    def _launcher_settings(self, slot: _Slot[Key]) -> LauncherSettings:
        pickled_preload = None
        if self._preload is not None:
            pickled_preload = pickle_with_code(self._preload)
        variables = {"OMP_NUM_THREADS": str(self._threads_per_job), JOB_NUMBER: str(slot.number)}
        return LauncherSettings(
            variables=variables,
            pickled_preload=pickled_preload,
            captures_output=self._on_output is not None,
            grace_seconds=self._grace_seconds,
        )

    def _stop(self, slots: Sequence[_Slot[Key]]) -> None:
        """Stop the slots' launchers and jobs all at once, so that they finish side by side."""
        launchers = []
        for slot in slots:
            if slot.launcher is not None:
                launchers.append(slot.launcher)
                slot.launcher.ask_to_stop()
                slot.launcher.channel.close()
                slot.launcher = None
        deadline = time.monotonic() + self._grace_seconds + _LAUNCHER_SECONDS
        try:
            for launcher in launchers:
                launcher.wait(max(0, deadline - time.monotonic()))
        finally:
            for launcher in launchers:
                launcher.kill()
