"""Worker processes that cannot hang their parent, and cannot outlive it.

This module imports nothing heavy, so that a new worker is deaf to Ctrl-C and watching its parent
before it spends seconds on importing the env's libraries.
"""

import io
import marshal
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
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection, wait
from types import CodeType, ModuleType
from typing import Any, TextIO

import cloudpickle

from upslope.errors import Error, InputError, RunError, describe, ending

CONTEXT = multiprocessing.get_context("spawn")
"""A forked worker would inherit its parent's threads' locks, and its random streams."""

POLL_SECONDS = 0.5
GRACE_SECONDS = 3.0
"""For a worker to finish its step and close its envs, before it is killed."""

JOB_NUMBER = "UPSLOPE_JOB_NUMBER"
"""The environment variable behind `job_number`."""

_LINGER_SECONDS = 0.003

_NO_MEMORY = re.compile(
    "out of memory|_ALLOC_FAILED|(can't|Cannot) allocate memory|not enough memory"
    "|failed to map segment"
)
"""In the words of CUDA and its libraries, of torch on the CPU, and of the dynamic loader."""

Work = Callable[[int, "Parent"], None]
"""`work(rank, parent)`."""

_READY, _DONE = "ready", "done"
_NOTHING = object()


class DiedError(RunError):
    """A worker ended without a word."""


class Parent:
    """A worker's connection to its parent."""

    def __init__(self, connection: "Connection[Any, Any]", shared: Sequence[Any]) -> None:
        self._connection, self.send = connection, connection.send
        self.shared, self.began = shared, False

    def ready(self) -> Any:
        """Waits for `Workers.messages`, or for the first request of `Workers.ask`."""
        request, self.began = self.answer(_READY), True
        return request

    def has_left(self) -> bool:
        """Ask this during a long request. The parent sends nothing then, unless it hangs up."""
        return self._connection.poll()

    def answer(self, answer: Any) -> Any:
        """Returns the next request."""
        self._connection.send_bytes(pickle.dumps(answer, pickle.HIGHEST_PROTOCOL))
        _linger(self._connection)
        return pickle.loads(self._connection.recv_bytes())


class Workers:
    def __init__(self) -> None:
        self.processes: list[Any] = []
        self.connections: list[Connection[Any, Any]] = []

    def messages(self, seconds: float = math.inf) -> Iterator[Any]:
        """Let the workers begin, and yield what they send until all have finished. If that takes
        longer than `seconds`, it raises TimeoutError."""
        self.tell([pickle.dumps(None)] * len(self.connections))
        yield from self.until(_DONE, time.monotonic() + seconds)

    def ask(self, requests: Sequence[Any]) -> list[Any]:
        """One request for each worker, and their answers."""
        self.tell([pickle.dumps(request, pickle.HIGHEST_PROTOCOL) for request in requests])
        answers = []
        for rank in range(len(requests)):
            while (answer := self.receive(rank, POLL_SECONDS)) is _NOTHING:
                pass
            answers.append(answer)
        return answers

    def tell(self, messages: Sequence[bytes]) -> None:
        for connection, message in zip(self.connections, messages, strict=True):
            with suppress(OSError):  # `until` says why a worker is gone.
                connection.send_bytes(message)

    def until(self, last: str, deadline: float = math.inf) -> Iterator[Any]:
        busy = dict(enumerate(self.connections))
        while busy:
            if time.monotonic() > deadline:
                raise TimeoutError
            wait(list(busy.values()), POLL_SECONDS)
            for rank in list(busy):
                message = self.receive(rank)
                if isinstance(message, Error):
                    raise message
                if message == last:
                    del busy[rank]
                elif message is not _NOTHING:
                    yield message

    def receive(self, rank: int, patience: float = 0) -> Any:
        """A dead worker's own children may hold its pipe open, so the process is watched too."""
        process, connection = self.processes[rank], self.connections[rank]
        with suppress(EOFError, OSError):
            if connection.poll(patience):
                return connection.recv()
            if process.is_alive() or connection.poll():
                return _NOTHING
        process.join(GRACE_SECONDS)
        cause = ending(process.exitcode or 0)
        raise DiedError(
            f"Worker {rank} {cause}. Its env may have crashed, or the machine run out of memory: "
            "use fewer workers, or run it in this process with env_workers = 0 (and A2C for A3C)."
        )

    def stop(self) -> None:
        """A worker ends by itself when its next message cannot be sent."""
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


def _linger(connection: "Connection[Any, Any]") -> None:
    """Stay awake for a message that is about to come, giving way to any other work. Workers that
    sleep are slow to wake, and are often woken onto the same core."""
    if sys.platform != "win32":
        poller, deadline = select.poll(), time.perf_counter() + _LINGER_SECONDS
        poller.register(connection, select.POLLIN)
        while not poller.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()


def make_stderr_lossy() -> None:
    """Drop whatever stderr cannot take. A log on a full disk, or a closed pipe, is no reason to
    stop a run, even if it is the env that prints."""
    sys.stderr = io.TextIOWrapper(
        _LossyBuffer(sys.stderr), sys.stderr.encoding, "backslashreplace", line_buffering=True
    )


class _LossyBuffer(io.BufferedIOBase):
    name = "<stderr>"

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, content: Any) -> int:
        with suppress(OSError):
            self._stream.buffer.write(content)
            self._stream.buffer.flush()
        return len(content)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._stream.fileno()

    def isatty(self) -> bool:
        return self._stream.isatty()


def job_number() -> int | None:
    """Return this process's place among the runs that `tune` or `--seeds` trains side by side."""
    number = os.environ.get(JOB_NUMBER, "")
    return int(number) if number.isdecimal() else None


def cores() -> int:
    """This process's share of the machine. `torchrun` and `--seeds` give it as OMP_NUM_THREADS."""
    affinity = getattr(os, "sched_getaffinity", None)
    count = len(affinity(0)) if affinity else os.cpu_count() or 1
    share = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(count, int(share))) if share.isdecimal() else count


def ran_out_of_memory(error: BaseException | None) -> bool:
    """Return whether the error, or one that led to it, is a lack of memory on any device."""
    while error is not None:
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            return True
        if isinstance(error, RuntimeError | OSError | ImportError) and _NO_MEMORY.search(
            str(error)
        ):
            return True
        error = error.__context__
    return False


@contextmanager
def running(
    work: Work, count: int, shared: Sequence[Any] = (), may_fork: bool = False, fork: bool = False
) -> Iterator[Workers]:
    """Start `count` workers, and enter once all are ready. `work` may hold lambdas and closures.
    `shared` holds arrays from `CONTEXT.RawArray`. With `may_fork`, work that cannot be pickled is
    inherited by forked workers. With `fork`, all work is."""
    context: Any = CONTEXT
    inherited = None
    try:
        pickled = pickle.dumps(None) if fork else _dumps(work)
    except Exception as error:
        if not may_fork or sys.platform == "win32":
            raise InputError(
                f"The env or the network cannot be sent to a worker process: {describe(error)}. "
                "Open files, locks and connections inside the env, and not around it."
            ) from error
        pickled = pickle.dumps(None)
        fork = True
    if fork:
        context = multiprocessing.get_context("fork")
        inherited = work
    workers = Workers()
    try:
        for rank in range(count):
            ours, theirs = CONTEXT.Pipe()
            workers.connections.append(ours)
            arguments = (rank, shared, theirs, sys.stdout is sys.stderr, inherited)
            process = context.Process(target=_serve, args=arguments, name=f"worker-{rank}")
            with theirs, nullcontext() if inherited else _main_hidden():
                process.start()
            workers.processes.append(process)
        workers.tell([pickled] * count)
        list(workers.until(_READY))
        yield workers
    finally:
        workers.stop()


def _dumps(work: Work) -> bytes:
    """cloudpickle drops the file names of the code that it sends, and messages need them."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, CodeType):
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    Pickler(buffer := io.BytesIO()).dump(work)
    return buffer.getvalue()


@contextmanager
def _main_hidden() -> Iterator[None]:
    """Keeps a spawned process from running the main script again, which would need a `__main__`
    guard. cloudpickle sends the script's classes and functions by value."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _serve(
    rank: int,
    shared: Any,
    connection: "Connection[Any, Any]",
    to_stderr: bool,
    inherited: Work | None,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears it too, and stops us.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if to_stderr:
        make_stderr_lossy()
        sys.stdout = sys.stderr
    parent = Parent(connection, shared)
    # Once the parent has closed the pipe, there is nobody left to tell.
    with suppress(EOFError, ConnectionError):
        try:
            work: Any = pickle.loads(connection.recv_bytes()) or inherited
            work(rank, parent)
        except Exception as error:
            kind = RunError if parent.began else InputError
            parent.send(kind(f"In worker {rank}: {describe(error)}"))
        else:
            parent.send(_DONE)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
