"""When a script has shown enough, or has had enough time."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path

from upslope.doctor.recorder.episodes import SUFFIX
from upslope.doctor.recorder.trace_file import ThreadProgress, read_progress
from upslope.text import counted

ENOUGH_EVENTS = 60_000
ENOUGH_SECONDS = 7
"""Without `--updates`, the tape stops at the first of these, once the script has made two updates.
The seconds count from the first one, so that slow imports take nothing from them."""
MAX_EVENTS = 500_000
MAX_BYTES = 300 * 2**20
START_SECONDS = 60
"""Under `--compare`, the longest wait for a script's first env step, from which its time counts."""
_FUTILE_ATTEMPTS = 50
_PATIENCE = 1 / 15, 1 / 2, 4 / 5
"""The share of the time limit to wait for a first backward pass, by how many of two signs say that
one will come: an optimizer, and a call of `backward` in the code."""


@dataclass(frozen=True)
class Budget:
    seconds: float = 60
    updates: int | None = None


class Progress:
    def __init__(self, traces: Path, budget: Budget, differentiates: bool) -> None:
        self._traces, self._budget, self._differentiates = traces, budget, differentiates
        self._total = self._most = ThreadProgress()
        self.threads = self._size = self._updates = 0
        self._turns = self._moves_at_turn = self._actor_steps = 0
        self._started = self._computing = self._learning = self._active = time.monotonic()

    def refresh(self) -> None:
        threads, now = [ThreadProgress()], time.monotonic()
        for file in self._traces.glob("*.progress"):
            latest = read_progress(file)
            if latest is not None:
                threads.append(latest)
        self.threads = len(threads) - 1
        total = ThreadProgress(*map(sum, zip(*threads, strict=True)))
        self._active = now if total.events > self._total.events else self._active
        self._total, self._most = total, ThreadProgress(*map(max, zip(*threads, strict=True)))
        self._size = sum(file.stat().st_size for file in self._traces.glob("*.trace"))
        # Where other threads act, an update ends when they go on after the weights have moved.
        actor_steps = sum(each.env_steps for each in threads if not each.attempts)
        if actor_steps > self._actor_steps and total.moves > self._moves_at_turn:
            self._turns, self._moves_at_turn = self._turns + 1, total.moves
        self._actor_steps = actor_steps
        acting = self._turns if actor_steps > total.env_steps / 2 else 0
        self._updates = max(self._most.updates, acting) if total.env_steps else self._most.moves
        self._computing = self._computing if total.events else now
        self._learning = self._learning if self._updates else now

    def idle_seconds(self) -> float:
        return time.monotonic() - self._active if self._total.events else 0

    def suffices(self) -> bool:
        events, attempts = self._total.events, self._most.attempts
        if self._total.finished or events >= MAX_EVENTS or self._size >= MAX_BYTES:
            return True
        if self._total.stops_itself:
            return self.idle_seconds() > 2 * ENOUGH_SECONDS
        if self._budget.updates:
            return not self._most.updates and self._updates >= self._budget.updates
        # Weights that never move are a finding too, and with no env there is little to wait for.
        if not self._total.moves or not self._total.env_steps:
            if attempts >= _FUTILE_ATTEMPTS and events >= ENOUGH_EVENTS / 4:
                return True
            if attempts >= 5 and events >= ENOUGH_EVENTS:
                return True
        seconds = time.monotonic() - self._learning
        return self._updates >= 2 and (events >= 2 * ENOUGH_EVENTS or seconds >= ENOUGH_SECONDS)

    def reason_to_give_up(self) -> str | None:
        now, limit = time.monotonic(), self._budget.seconds
        if now - self._started >= limit:
            return f"The script was stopped after {counted(limit, 'second')}."
        patience = limit * _PATIENCE[bool(self._total.optimizers) + self._differentiates]
        waited = now - self._computing
        busy = self._total.events >= ENOUGH_EVENTS / 10 and self.idle_seconds() < 1
        if self._total.attempts or self._budget.updates or not busy or waited < patience:
            return None
        return (
            f"The script was stopped after it had computed for {counted(round(waited), 'second')} "
            "with no backward pass. If its training starts later, pass --updates 2."
        )


class Stopwatch:
    """Stands in for `Progress`, and ends a run when its time is up."""

    def __init__(self, traces: Path, seconds: float, stop: threading.Event) -> None:
        self._traces, self._seconds, self._stop = traces, seconds, stop
        self._deadline, self._has_begun = time.monotonic() + START_SECONDS, False

    def refresh(self) -> None:
        if not self._has_begun and any(self._traces.glob(f"*{SUFFIX}")):
            self._deadline, self._has_begun = time.monotonic() + self._seconds, True

    def idle_seconds(self) -> float:
        return 0

    def suffices(self) -> bool:
        return time.monotonic() > self._deadline or self._stop.is_set()

    def reason_to_give_up(self) -> None:
        return None
