"""Worker processes that cannot hang their parent, and cannot outlive it.

`running_workers` starts a group of workers, which all run one function. The parent talks to them
through `Workers`, and each of them talks back through its `Parent`. A worker's *rank* is its number
in the group. Once every worker has called `Parent.ready`, they go on in one of two ways:

- The parent makes requests with `Workers.ask`, and each worker replies with `Parent.answer`.
- Each worker reports with `Parent.send`, and the parent reads `Workers.messages`.

This module imports nothing heavy, so that a new worker is deaf to Ctrl-C and watching its parent
before it spends seconds on importing the env's libraries.
"""

import math
import multiprocessing
import os
import pickle
import re
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any

from upslope.errors import Error, InputError, RunError, describe, ending
from upslope.parallel.lossy_stderr import print_only_to_stderr
from upslope.parallel.plumbing import (
    NO_MESSAGE,
    Channel,
    main_script_hidden,
    pickle_with_code,
    receive_from,
)

CONTEXT = multiprocessing.get_context("spawn")
"""Workers are spawned: a fork would inherit its parent's threads' locks, and its random streams."""

POLL_SECONDS = 0.5
"""How long to wait for a message before checking that its sender is still alive."""

GRACE_SECONDS = 3.0
"""How long a worker gets to finish its step and close its envs, before it is killed."""

JOB_NUMBER = "UPSLOPE_JOB_NUMBER"
"""The environment variable behind `job_number`."""

_LINGER_SECONDS = 0.003
"""How long a worker stays awake for its next request."""

_NO_MEMORY = re.compile(
    "out of memory|_ALLOC_FAILED|(can't|Cannot) allocate memory|not enough memory"
    "|failed to map segment"
)
"""A lack of memory in the words of CUDA and its libraries, torch on the CPU, and the loader."""

Work = Callable[[int, "Parent"], None]
"""What each worker runs, as `work(rank, parent)`."""

# What a worker sends once it has set itself up, and once its work has returned.
_READY = "ready"
_DONE = "done"


class DiedError(RunError):
    """A worker's process ended without saying why."""


class Parent:
    """A worker's connection to its parent."""

    def __init__(self, connection: Channel, shared: Sequence[Any]) -> None:
        self._connection = connection
        self.shared = shared
        """The arrays in shared memory that were given to `running_workers`."""
        self.began = False
        """Whether the worker is past `ready`."""

    def ready(self) -> Any:
        """Tell the parent that this worker is set up, and wait to begin. Returns the first request
        of `Workers.ask`, or None if the parent has called `Workers.messages`."""
        request = self.answer(_READY)
        self.began = True
        return request

    def send(self, message: Any) -> None:
        """Send a message for `Workers.messages` to yield."""
        self._connection.send(message)

    def answer(self, answer: Any) -> Any:
        """Answer the parent's last request, and wait for the next one, which is returned."""
        self._connection.send_bytes(pickle.dumps(answer, pickle.HIGHEST_PROTOCOL))
        _linger(self._connection)
        return pickle.loads(self._connection.recv_bytes())

    def has_left(self) -> bool:
        """Return whether the parent has closed its end of the pipe.

        Call this only while working on a request. The parent sends nothing during that time, so if
        the pipe is readable, it can only be because it was closed.
        """
        return self._connection.poll()


class Workers:
    """A parent's workers, in the order of their ranks."""

    def __init__(self) -> None:
        self.processes: list[Any] = []
        self.connections: list[Channel] = []

    def messages(self, seconds: float = math.inf) -> Iterator[Any]:
        """Let the workers begin, and yield what they send until all have finished.

        Raises `TimeoutError` if that takes longer than `seconds`.
        """
        # Each worker is waiting in `Parent.ready`, and this None lets it go on.
        self._send([pickle.dumps(None)] * len(self.connections))
        yield from self._messages_until(_DONE, time.monotonic() + seconds)

    def ask(self, requests: Sequence[Any]) -> list[Any]:
        """Send each worker its request, and return their answers in the same order."""
        self._send([pickle.dumps(request, pickle.HIGHEST_PROTOCOL) for request in requests])
        answers = []
        for rank in range(len(requests)):
            answer = NO_MESSAGE
            while answer is NO_MESSAGE:
                answer = self.receive(rank, POLL_SECONDS)
            answers.append(answer)
        return answers

    def receive(self, rank: int, seconds: float = 0) -> Any:
        """Return a worker's next message, or `NO_MESSAGE` if none comes within `seconds`.

        Raises `DiedError` if the worker has ended.
        """
        process = self.processes[rank]
        with suppress(EOFError, OSError):
            return receive_from(process, self.connections[rank], seconds)
        process.join(GRACE_SECONDS)
        cause = ending(process.exitcode or 0)
        raise DiedError(
            f"Worker {rank} {cause}. Its env may have crashed, or the machine run out of memory: "
            "use fewer workers, or run it in this process with env_workers = 0 (and A2C for A3C)."
        )

    def start(self, work: Work, count: int, shared: Sequence[Any], may_fork: bool) -> None:
        """Start the workers, and wait until all are ready. See `running_workers`."""
        try:
            pickled_work = pickle_with_code(work)
        except Exception as error:
            if not may_fork or sys.platform == "win32":
                raise InputError(
                    "The env or the network cannot be sent to a worker process: "
                    f"{describe(error)}. "
                    "Open files, locks and connections inside the env, and not around it."
                ) from error
            pickled_work = None  # The workers are forked instead, and so inherit the work.

        for rank in range(count):
            if pickled_work is None:
                self._add_worker(
                    multiprocessing.get_context("fork"), rank, shared, inherited_work=work
                )
            else:
                with main_script_hidden():
                    self._add_worker(CONTEXT, rank, shared, inherited_work=None)
        if pickled_work is not None:
            self._send([pickled_work] * count)
        # The generator is run only to wait for every worker, and to raise any worker's error.
        for _ in self._messages_until(_READY):
            pass

    def stop(self) -> None:
        """Hang up, which ends each worker at its next message. Kill those that take too long."""
        for connection in self.connections:
            connection.close()
        deadline = time.monotonic() + GRACE_SECONDS
        try:
            for process in self.processes:
                process.join(max(0, deadline - time.monotonic()))
        finally:
            for process in self.processes:
                process.kill()
                process.join()

    def _add_worker(
        self, context: Any, rank: int, shared: Sequence[Any], inherited_work: Work | None
    ) -> None:
        """Start one worker's process in that multiprocessing context."""
        parent_end, worker_end = CONTEXT.Pipe()
        self.connections.append(parent_end)
        # The command line redirects its stdout to stderr, and a worker then has to do the same.
        prints_to_stderr = sys.stdout is sys.stderr
        process = context.Process(
            target=_run_worker,
            args=(rank, shared, worker_end, prints_to_stderr, inherited_work),
            name=f"worker-{rank}",
        )
        with worker_end:
            process.start()
        self.processes.append(process)

    def _send(self, messages: Sequence[bytes]) -> None:
        """Send each worker its pickled message."""
        for connection, message in zip(self.connections, messages, strict=True):
            with suppress(OSError):  # The next `receive` says why a worker is gone.
                connection.send_bytes(message)

    def _messages_until(self, last_message: str, deadline: float = math.inf) -> Iterator[Any]:
        """Yield the workers' messages until each has sent `last_message`. Raise any error that
        one sends, or `TimeoutError` once the monotonic clock has passed the deadline."""
        busy = dict(enumerate(self.connections))
        while busy:
            if time.monotonic() > deadline:
                raise TimeoutError
            wait(list(busy.values()), POLL_SECONDS)
            for rank in list(busy):
                message = self.receive(rank)
                if isinstance(message, Error):
                    raise message
                if message == last_message:
                    del busy[rank]
                elif message is not NO_MESSAGE:
                    yield message


@contextmanager
def running_workers(
    work: Work, count: int, shared: Sequence[Any] = (), may_fork: bool = False
) -> Iterator[Workers]:
    """Start `count` workers, enter the block once all are ready, and stop them when it ends.

    Args:
        work: What each worker runs. It is pickled, and may hold lambdas and closures.
        count: The number of workers.
        shared: Arrays from `CONTEXT.RawArray`, which each worker finds in `Parent.shared`.
        may_fork: What to do if `work` cannot be pickled: fork the workers, so that they inherit
            it, or else raise `InputError`.
    """
    workers = Workers()
    try:
        workers.start(work, count, shared, may_fork)
        yield workers
    finally:
        workers.stop()


def _run_worker(
    rank: int,
    shared: Sequence[Any],
    connection: Channel,
    prints_to_stderr: bool,
    inherited_work: Work | None,
) -> None:
    """Be a worker: get the work, run it, and tell the parent how it ended."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears it too, and stops its workers.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if prints_to_stderr:
        print_only_to_stderr()
    parent = Parent(connection, shared)
    # Once the parent has closed the pipe, there is nobody left to tell.
    with suppress(EOFError, ConnectionError):
        try:
            work = inherited_work or pickle.loads(connection.recv_bytes())
            work(rank, parent)
        except Exception as error:
            # What fails before the work has begun is a refusal of the input.
            error_class = RunError if parent.began else InputError
            parent.send(error_class(f"In worker {rank}: {describe(error)}"))
        else:
            parent.send(_DONE)


def _exit_with_parent() -> None:
    """Wait for the parent's process to end, and then end this one at once."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _linger(connection: Channel) -> None:
    """Busy-wait briefly for the next message, while yielding the core to any other process.

    A blocking read would put the worker to sleep. Sleeping workers are slow to wake, and the system
    often wakes several of them onto the same core.
    """
    if sys.platform == "win32":
        return
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    deadline = time.perf_counter() + _LINGER_SECONDS
    while not poller.poll(0) and time.perf_counter() < deadline:
        os.sched_yield()


def job_number() -> int | None:
    """Return this process's place among the runs that `tune` or `--seeds` trains side by side."""
    number = os.environ.get(JOB_NUMBER, "")
    if not number.isdecimal():
        return None
    return int(number)


def cores() -> int:
    """Count the cores that this process may use. `torchrun`, `tune` and `--seeds` limit each of
    their processes to a share of the machine, through OMP_NUM_THREADS."""
    available = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        available = len(os.sched_getaffinity(0))
    share = os.environ.get("OMP_NUM_THREADS", "")
    if not share.isdecimal():
        return available
    return max(1, min(available, int(share)))


def ran_out_of_memory(error: BaseException | None) -> bool:
    """Return whether the error, or one that led to it, is a lack of memory on any device."""
    while error is not None:
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            return True
        may_come_from_a_library = isinstance(error, RuntimeError | OSError | ImportError)
        if may_come_from_a_library and _NO_MEMORY.search(str(error)):
            return True
        error = error.__context__
    return False
