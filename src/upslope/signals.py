"""Ctrl-C and SIGTERM as exceptions, which wait while something is being saved.

An exception ends even a step that would never return, so a run stops at once. What it leaves half
done does not matter: only the last finished update is saved.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_DEFAULTS: dict[str, Any] = {
    "SIGINT": signal.default_int_handler,
    "SIGTERM": signal.SIG_DFL,
    "SIGHUP": signal.SIG_DFL,
}

_UNWINDING_SECONDS = 1.0
"""A repeated signal is ignored for this long, so that the run can finish saving."""


class Terminated(SystemExit):
    """A signal other than Ctrl-C's. Uncaught, it exits with the status that a shell would show."""

    code: int


class _Request(threading.local):
    """Only the main thread hears signals."""

    number: int | None = None
    waiting = False
    raised_at = -_UNWINDING_SECONDS


_request = _Request()


@contextmanager
def interruptible() -> Iterator[None]:
    """Signals that the program ignores, or handles itself, are left alone."""
    ours = {
        number: default
        for name, default in _DEFAULTS.items()
        if (number := getattr(signal, name, None)) and signal.getsignal(number) == default
        if threading.current_thread() is threading.main_thread()
    }
    try:
        for number in ours:
            signal.signal(number, _hear)
        yield
    except Exception:
        # Compiled code and imports wrap what passes through them, and workers die of the signal.
        raise_pending_signal()
        raise
    finally:
        for number, default in ours.items():
            signal.signal(number, default)
        if ours:
            _request.number = None


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Holds signals back until the block ends, and then raises any that is pending."""
    waiting, _request.waiting = _request.waiting, True
    try:
        yield
    finally:
        _request.waiting = waiting
    if not waiting:
        raise_pending_signal()


def stop_when_input_closes() -> None:
    """For a child process: it gets a SIGTERM when its parent closes its standard input, or dies.

    So a `kill -9` of the parent stops it too, and so can a parent on Windows, whose `terminate`
    would leave no time to save.
    """
    lifeline = os.dup(0)
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)  # An env that reads its input must not wait on the pipe.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    main = threading.get_ident()

    def watch() -> None:
        os.read(lifeline, 1)
        if hasattr(signal, "pthread_kill"):  # It also ends a call that the main thread waits in.
            signal.pthread_kill(main, signal.SIGTERM)
        else:
            signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _hear(number: int, _: object) -> None:
    repeated = _request.number and time.monotonic() - _request.raised_at < _UNWINDING_SECONDS
    _request.number = _request.number or number
    if not _request.waiting and not repeated:
        raise_pending_signal()


def raise_pending_signal() -> None:
    """Also one that was raised before, in case an env or Numba's compiler swallowed it."""
    if _request.number is not None:
        _request.raised_at = time.monotonic()
        stop = KeyboardInterrupt() if _request.number == signal.SIGINT else None
        raise stop or Terminated(128 + _request.number) from None
