"""Ctrl-C and SIGTERM as exceptions, which wait while something is being saved.

An exception ends even a step that would never return, so a run stops at once. What it leaves half
done does not matter: only the last finished update is saved.

A signal is *pending* from its arrival until the `interruptible` block that heard it has ended.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_Handler = Callable[[int, FrameType | None], object] | signal.Handlers

_DEFAULT_HANDLERS: dict[str, _Handler] = {
    "SIGINT": signal.default_int_handler,
    "SIGTERM": signal.SIG_DFL,
    "SIGHUP": signal.SIG_DFL,
}
"""They go by name, since Windows has no SIGHUP."""

_UNWINDING_SECONDS = 1.0
"""A repeated signal is ignored for this long, so that the run can finish saving."""

_SIGNAL_STATUS = 128
"""A shell shows this plus the signal's number as the status of a process that a signal ended."""


class Terminated(SystemExit):
    """A signal other than Ctrl-C's. Uncaught, it exits with the status that a shell would show."""

    code: int


class _SignalState(threading.local):
    """What a thread has heard. Only the main thread hears signals, so no other has one pending."""

    pending: int | None = None
    """The number of the first signal that came."""
    is_deferring = False
    raised_at = -_UNWINDING_SECONDS
    """When a signal was last raised as an exception, by `time.monotonic()`."""


_state = _SignalState()


@contextmanager
def interruptible() -> Iterator[None]:
    """Within the block, raise `KeyboardInterrupt` on Ctrl-C, and `Terminated` on SIGTERM or SIGHUP.

    Signals that the program ignores, or handles itself, are left alone.
    """
    replaced = _find_default_handlers()
    try:
        for number in replaced:
            signal.signal(number, _on_signal)
        yield
    except Exception:
        # The error may be the signal's doing: compiled code and imports wrap the exceptions that
        # pass through them, and workers die of the same signal.
        raise_pending_signal()
        raise
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)
        if replaced:  # A nested block replaces no handler, and leaves the signal to the outer one.
            _state.pending = None


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold signals back until the block ends, and then raise any that is pending."""
    was_deferring = _state.is_deferring
    _state.is_deferring = True
    try:
        yield
    finally:
        _state.is_deferring = was_deferring
    if not was_deferring:
        raise_pending_signal()


def raise_pending_signal() -> None:
    """Raise the exception for the pending signal, if there is one.

    It is raised even if it was raised before, since an env or Numba's compiler may swallow it.
    """
    if _state.pending is None:
        return
    _state.raised_at = time.monotonic()
    if _state.pending == signal.SIGINT:
        raise KeyboardInterrupt from None
    raise Terminated(_SIGNAL_STATUS + _state.pending) from None


def terminate_after(wait: Callable[[], object]) -> None:
    """Call `wait` in the background, and send this process a SIGTERM once it returns.

    Call this from the main thread. A process that signals itself can save its work even on
    Windows, where `terminate` from another process is a hard kill.
    """
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    main_thread = threading.get_ident()

    def wait_and_signal() -> None:
        wait()
        # `pthread_kill` also interrupts a blocking call in the main thread, but Windows lacks it.
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(main_thread, signal.SIGTERM)
        else:
            signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=wait_and_signal, daemon=True).start()


def _find_default_handlers() -> dict[int, _Handler]:
    """Return the handlers that are still Python's defaults, by the signal's number. Only the main
    thread may replace a handler, so any other thread finds none."""
    handlers: dict[int, _Handler] = {}
    if threading.current_thread() is not threading.main_thread():
        return handlers
    for name, default in _DEFAULT_HANDLERS.items():
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) == default:
            handlers[number] = default
    return handlers


def _on_signal(number: int, _frame: FrameType | None) -> None:
    """Note a signal, and raise it unless signals are deferred or one was raised a moment ago."""
    if _state.pending is None:
        _state.pending = number
    elif time.monotonic() - _state.raised_at < _UNWINDING_SECONDS:
        return
    if not _state.is_deferring:
        raise_pending_signal()
