"""A child process that gets time to save its work when it has to stop.

The child gets a SIGTERM when its parent asks it to stop, and also when its parent dies, even of
`kill -9`. It ignores Ctrl-C, which its parent hears too.
"""

import math
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from upslope.parallel.lossy_stderr import print_only_to_stderr
from upslope.parallel.plumbing import Channel, main_script_hidden, receive_from
from upslope.parallel.processes import GRACE_SECONDS
from upslope.signals import terminate_after

_SAFE_PATH = "PYTHONSAFEPATH"
_SET_BY_UPSLOPE = "upslope"
"""The value that Upslope gives PYTHONSAFEPATH. Any nonempty value turns it on, and this one shows
later that the variable is Upslope's to remove, and was not set by the user."""


@dataclass(frozen=True)
class Died:
    """A process has ended, and has nothing more to say."""

    status: int
    """Its exit status, or minus the number of the signal that killed it."""


class Child:
    """A parent's handle on a process that runs `target(channel_to_parent)`."""

    def __init__(self, target: Callable[[Channel], None], fork: bool = False) -> None:
        """Prepare a process, which `start` then starts. Unless it is a `fork` of this one, it is a
        new Python, and `target` is pickled for it."""
        context: Any = multiprocessing.get_context("fork" if fork else "spawn")
        self.channel, self._child_end = context.Pipe()
        self._stop_reader, self._stop_writer = context.Pipe(duplex=False)
        # The command line redirects its stdout to stderr, and the child then has to do the same.
        prints_to_stderr = sys.stdout is sys.stderr
        self._process = context.Process(
            target=_run_child, args=(target, self._child_end, self._stop_reader, prints_to_stderr)
        )

    def start(self) -> None:
        """Start the process, and close this process's copies of the child's ends of the pipes."""
        with self._child_end, self._stop_reader, main_script_hidden(), _safe_path():
            self._process.start()

    def is_alive(self) -> bool:
        return bool(self._process.is_alive())

    def send(self, message: object) -> None:
        with suppress(OSError):  # The next `receive` says why the child is gone.
            self.channel.send(message)

    def receive(self, seconds: float = 0) -> Any:
        """Return the child's next message, `NO_MESSAGE` if none comes within `seconds`, or `Died`
        if the child has ended."""
        with suppress(EOFError, OSError):
            return receive_from(self._process, self.channel, seconds)
        self.wait(GRACE_SECONDS)
        return Died(self._process.exitcode or 0)

    def ask_to_stop(self) -> None:
        """Have the child send itself a SIGTERM. This does not wait for it to end."""
        with self._stop_writer, suppress(OSError):
            self._stop_writer.send(None)

    def wait(self, seconds: float) -> None:
        """Wait for the child to end, for at most `seconds`, which may be infinite."""
        if self.is_alive():
            self._process.join(None if math.isinf(seconds) else seconds)

    def kill(self) -> None:
        """End the child at once if it still runs, and close the pipes to it."""
        if self.is_alive():
            self._process.kill()
            self._process.join()
        self.channel.close()
        self._stop_writer.close()


def _run_child(
    target: Callable[[Channel], None],
    parent: Channel,
    stop_requests: Channel,
    prints_to_stderr: bool,
) -> None:
    """Be the child: watch for a request to stop or the parent's death, and run the target."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent_process = multiprocessing.parent_process()
    assert parent_process is not None
    # In the background, wait for a request to stop or for the parent's end, and then send this
    # process a SIGTERM. A process's `sentinel` becomes ready when the process ends.
    terminate_after(lambda: wait([stop_requests, parent_process.sentinel]))
    _unset_safe_path()
    if prints_to_stderr:
        print_only_to_stderr()
    # Once the parent has closed the pipe, there is nobody left to tell.
    with suppress(EOFError, ConnectionError):
        target(parent)


@contextmanager
def _safe_path() -> Iterator[None]:
    """Keep a Python that starts within the block from taking a file in the working directory, such
    as the user's `signal.py`, for a module of the standard library."""
    os.environ.setdefault(_SAFE_PATH, _SET_BY_UPSLOPE)
    try:
        yield
    finally:
        _unset_safe_path()


def _unset_safe_path() -> None:
    """Remove the variable that `_safe_path` set, since an env's own subprocesses would obey it."""
    if os.environ.get(_SAFE_PATH) == _SET_BY_UPSLOPE:
        del os.environ[_SAFE_PATH]
