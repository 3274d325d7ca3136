"""One thread's trace: a file of events, each known by its position."""

from __future__ import annotations

import atexit
import functools
import os
import signal
import sys
import threading
import time
import traceback
import zlib
from collections import Counter, deque
from pathlib import Path
from typing import Any, NoReturn

from .events import Asides, Event, Packed, Span, Trouble
from .settings import SETTINGS
from .trace_file import ThreadProgress, append_events, append_progress

STOP_SIGNAL = signal.SIGURG if os.name == "posix" else signal.SIGINT
"""Ends all recording. A process without the recorder ignores SIGURG."""
_BATCH = 2000
_FLUSH_SECONDS = 0.2


class Recording:
    def __init__(self) -> None:
        self.paused = 0
        """Above zero inside a call that is recorded as a whole, and for good once it is full."""
        self.count = self.size = self.steps = self.moves = self.optimizers = 0
        self.attempts = self.updates = 0
        """An attempt is all the learning between two env steps. An update is one that moved."""
        self.learned = self.weights_moved = False
        self.backwards = 0
        self.optimizer_steps: Counter[int] = Counter()
        """These two also count what happens while the tape rests."""
        self.is_resting = self.stops_itself = False
        self.samples = False
        """Whether a network's output has gone into a softmax or a draw."""
        self.watch: Any = None
        self.tensors: Any = None
        self.parameters: Any = None
        self.lines: Any = None
        self.envs: Any = None
        self.cleared_at: tuple[str, int] | None = None
        """The latest call of `zero_grad`."""
        self.finished = False
        self._pending: deque[tuple[int, Event]] = deque()
        self._flushed = time.monotonic()
        self._writing = threading.Lock()
        self._name = f"{time.monotonic_ns()}-{os.getpid()}"

    def add(self, event: Event) -> int:
        if not self.finished:
            self._pending.append((time.monotonic_ns(), event))
            if len(self._pending) >= _BATCH:
                self.flush()
        self.count += 1
        return self.count - 1

    def stepped(self) -> None:
        self.steps += 1
        self.attempts += self.learned
        self.learned = False
        self.updates += self.weights_moved
        self.weights_moved = False

    def finish(self) -> None:
        self.watch.milestone()
        self.finished = True
        self.flush()

    def flush_if_due(self) -> None:
        if self.finished or time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        # Another thread or a signal may flush too, as the process ends.
        if self._pending and self._writing.acquire(blocking=False):
            try:
                self._write([self._pending.popleft() for _ in range(len(self._pending))])
            finally:
                self._writing.release()

    def _write(self, events: list[tuple[int, Event]]) -> None:
        path = Path(SETTINGS.traces, self._name)
        self.size = append_events(path.with_suffix(".trace"), events)
        if self.count >= SETTINGS.max_events or self.size >= SETTINGS.max_bytes:
            self.finished = True
        self.paused += self.finished
        progress = ThreadProgress(
            events=self.count,
            env_steps=self.steps,
            attempts=self.attempts,
            updates=self.updates,
            moves=self.moves,
            optimizers=self.optimizers,
            finished=int(self.finished),
            stops_itself=int(self.stops_itself),
        )
        append_progress(path.with_suffix(".progress"), progress)
        self._flushed = time.monotonic()

    def trouble(self) -> None:
        """Keep a failure of the recorder from the script, and tell the analysis."""
        self.add(Trouble(traceback=traceback.format_exc(limit=-2)))


_recordings: dict[int, Recording] = {}


def current() -> Recording:
    try:
        return _recordings[threading.get_ident()]
    except KeyError:
        return _recordings.setdefault(threading.get_ident(), Recording())


def end_thread() -> None:
    _recordings.pop(threading.get_ident(), Recording()).flush()


def _flush_all() -> None:
    for recording in list(_recordings.values()):
        recording.flush()


def _stop_all(*_: Any) -> None:
    for recording in list(_recordings.values()):
        recording.finished = True
    _flush_all()


def _mark_crash(event: str, _: Any) -> None:
    """A traceback alone may be one that the script has handled."""
    if event == "sys.excepthook":
        os.write(2, f"\n{SETTINGS.crash_mark}\n".encode())
        current().add(Asides(has_crashed=True))


def _mark_end() -> None:
    recording = current()
    if recording.watch and not recording.finished:
        recording.add(Asides(has_ended=True))
        recording.watch.milestone()
    _flush_all()


def install() -> None:
    leave = os._exit

    def flush_and_leave(status: int) -> NoReturn:  # How a forked worker ends.
        try:
            _mark_end()
        finally:
            leave(status)

    os._exit = flush_and_leave
    atexit.register(_mark_end)
    os.register_at_fork(after_in_child=_recordings.clear)
    signal.signal(STOP_SIGNAL, _stop_all)
    sys.addaudithook(_mark_crash)


@functools.lru_cache(maxsize=None)
def is_users(filename: str) -> bool:
    """Whether it is in the copy, or in the real folder, as after `pip install --editable`."""
    libraries = SETTINGS.scratch, os.path.dirname(os.__file__)  # noqa: PTH120
    installed = filename.startswith(libraries) or "-packages/" in filename
    at_home = filename.startswith(SETTINGS.folder + os.sep) and not installed
    return at_home or filename.startswith(SETTINGS.copy)


def users_frame() -> Any:
    """The innermost one of the user's own code, or None."""
    frame: Any = sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def site() -> tuple[str, int] | None:
    """The innermost line of the user's own code that is running."""
    frame = users_frame()
    return frame and (frame.f_code.co_filename, frame.f_lineno)


def span(frame: Any) -> Span | None:
    """The lines and columns of the expression that a frame is in, from Python 3.11 on."""
    if frame is None or not hasattr(frame.f_code, "co_positions"):
        return None
    key = id(frame.f_code), frame.f_lasti
    if key not in _spans:  # The code is held, so that other code cannot take its address.
        first, last, start, end = list(frame.f_code.co_positions())[frame.f_lasti // 2]
        _spans[key] = None if end is None else (first, start, last, end), frame.f_code
    return _spans[key][0]


_spans: dict[tuple[int, int], tuple[Span | None, Any]] = {}


def stack() -> tuple[tuple[str, int], ...]:
    """All the lines of the user's own code that are running, innermost first."""
    frames = traceback.walk_stack(sys._getframe(1))
    lines = ((frame.f_code.co_filename, line) for frame, line in frames)
    return tuple(line for line in lines if is_users(line[0]))


def packed(array: Any) -> Packed:
    return Packed(dtype=array.dtype.str, shape=array.shape, data=array.tobytes())


def fingerprints(rows: Any) -> list[int]:
    """A number for each row, the same wherever the same values appear, in whatever type."""
    # Adding zero turns -0.0 into 0.0.
    return [zlib.crc32(row.astype("float32") + 0) for row in rows]


def as_array(value: Any) -> Any:
    """A tensor's or an array's numbers, as NumPy has them. Torch does not see this happen."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return sys.modules["numpy"].asarray(value)
    with torch._C.DisableTorchFunction():
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
