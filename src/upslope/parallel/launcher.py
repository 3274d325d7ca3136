"""A launcher: a process that starts a pool's jobs one after another, each in a new process.

It stands between the pool and the job. It passes on the job's questions and output, and reports
how the job ended, even if that was a crash. It runs none of the user's code, so on Linux it can
load slow libraries once, and then fork each job from itself.
"""

import os
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from upslope.errors import describe
from upslope.parallel.child import Child
from upslope.parallel.jobs import Ending, Printed, Question, Raised, run_job
from upslope.parallel.plumbing import NO_MESSAGE, Channel
from upslope.parallel.processes import GRACE_SECONDS, POLL_SECONDS, job_number
from upslope.signals import interruptible, raise_pending_signal, signals_deferred

_CAN_FORK = sys.platform == "linux"
"""Elsewhere a fork is unsafe or impossible, and each job imports its libraries for itself."""

_STDOUT = 1
_STDERR = 2


@dataclass(frozen=True)
class LauncherSettings:
    """How a launcher runs its jobs."""

    variables: dict[str, str]
    """Environment variables, which are set before any library is loaded."""
    pickled_preload: bytes | None
    """A function that loads what every job will need."""
    captures_output: bool
    """Whether a job's stderr goes to the pool, line by line. Its stdout is then dropped."""
    grace_seconds: float
    """How long a job's process may take to end, before it is killed."""


def run_launcher(settings: LauncherSettings, pool: Channel) -> None:
    """Be a launcher, until a signal comes or the pool hangs up."""
    os.environ.update(settings.variables)
    with interruptible():
        _Launcher(settings, pool).serve()


class _Launcher:
    """The state of a launcher's process."""

    def __init__(self, settings: LauncherSettings, pool: Channel) -> None:
        self._settings = settings
        self._pool = pool
        self._forks_jobs = _CAN_FORK and settings.pickled_preload is not None
        self._sending = threading.Lock()  # A second thread sends the job's output.

    def serve(self) -> None:
        """Preload, and then run each job that the pool sends, and reply with how it ended."""
        try:
            self._preload()
        except Exception as error:
            raise_pending_signal()
            self._send(Raised(f"In worker {job_number()}: {describe(error)}"))
            return
        while True:
            raise_pending_signal()  # A library may have swallowed the exception of a SIGTERM.
            pickled_job = self._pool.recv()
            self._send(self._run(pickled_job))

    def _preload(self) -> None:
        """Load what the jobs will need, if they are forks and so will inherit it."""
        if self._forks_jobs and self._settings.pickled_preload is not None:
            preload = pickle.loads(self._settings.pickled_preload)
            preload()

    def _run(self, pickled_job: bytes) -> Ending:
        """Run one job in a process of its own, which is gone by the time this returns or raises."""
        job = Child(partial(run_job, pickled_job, self._forks_jobs), fork=self._forks_jobs)
        output_thread = None
        try:
            if self._settings.captures_output:
                output_thread = self._start_with_output_captured(job)
            else:
                job.start()
            ending = self._relay_questions(job)
            job.wait(self._settings.grace_seconds)  # Its exit handlers may still be running.
            return ending
        finally:
            with signals_deferred():
                job.ask_to_stop()
                job.wait(self._settings.grace_seconds)
                job.kill()
            if output_thread is not None:
                # The job's own children may hold the pipe open, so this wait has a limit.
                output_thread.join(GRACE_SECONDS)

    def _relay_questions(self, job: Child) -> Ending:
        """Pass the job's questions to the pool, and the answers back, until the job has ended."""
        while True:
            message = job.receive(POLL_SECONDS)
            if isinstance(message, Question):
                self._send(message)
                job.send(self._pool.recv())
            elif message is not NO_MESSAGE:
                assert isinstance(message, Ending)
                return message

    def _start_with_output_captured(self, job: Child) -> threading.Thread:
        """Start the job with a pipe for its stderr, and return the thread that reads the pipe.

        This works on descriptors, so it also catches what a native library prints as it crashes.
        """
        read_end, write_end = os.pipe()
        with ExitStack() as stack:
            stack.callback(os.close, write_end)
            nowhere = stack.enter_context(Path(os.devnull).open("wb"))
            stack.enter_context(_redirected(_STDOUT, to=nowhere.fileno()))
            stack.enter_context(_redirected(_STDERR, to=write_end))
            job.start()
        thread = threading.Thread(target=self._relay_output, args=[read_end], daemon=True)
        thread.start()
        return thread

    def _relay_output(self, descriptor: int) -> None:
        """Send the pool each line from the descriptor. If the pool has hung up, go on reading, so
        that a full pipe does not keep the job from saving its work."""
        with os.fdopen(descriptor, errors="replace") as lines:
            for line in lines:
                with suppress(OSError):
                    self._send(Printed(line.rstrip()))

    def _send(self, message: Question | Printed | Ending) -> None:
        with self._sending:
            self._pool.send(message)


@contextmanager
def _redirected(descriptor: int, to: int) -> Iterator[None]:
    """Within the block, send what is written to `descriptor` to the file that is open as `to`.

    A process that is started within the block inherits the redirection, and keeps it afterwards.
    """
    original = os.dup(descriptor)
    try:
        os.dup2(to, descriptor)
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)
