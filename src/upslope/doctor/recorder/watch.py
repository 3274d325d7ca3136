"""Decides when the tape runs. Env steps are recorded throughout.

A long warm-up is not taped. The first updates are, in full. After them, a script that has more to
show runs on at nearly its own speed, and only glimpses of it are taped: now and then, and wherever
it starts to step an env from another place in its code, as an evaluation does.
"""

from __future__ import annotations

import multiprocessing
import sys
import threading
import time
import traceback
from collections import Counter
from typing import Any, Callable

from .events import Milestone, PlayAhead, Rest
from .peek import outermost_loop
from .recording import Recording, stack
from .settings import SETTINGS

_WARM_UP_STEPS = 2500
"""A script that draws no actions from its network, and has not learned by now, is warming up."""
_MAX_STEPS = 150_000
_GLIMPSE_EVENTS = 6000
_GLIMPSE_STEPS = 200
_MAX_GLIMPSES = 20
_FIRST_REST = 0.5
_REST_GROWTH = 1.35
_CHECK_SECONDS = 0.25
_LEAST_SECONDS = 5
"""For a schedule of exploration to show, or an evaluation that comes round now and then."""
_SHORT_RUN_SECONDS = 15
"""A run that will end within this is seen to its end."""
_BLIND_SECONDS = 15
"""For an evaluation after a loop whose length cannot be read."""
_OPTIMISM = 1.3
"""The time that a loop still needs is only estimated."""
_BURST = 100
"""Gradient steps on replayed rows that show enough, though no env step came between them."""

on_switch: Callable[[bool], None] | None = None
"""Told when the main thread's tape starts or stops resting, after the first updates."""


def of(recording: Recording) -> Watch:
    if recording.watch is None:
        recording.watch = Watch(recording)
    watch: Watch = recording.watch
    return watch


class Watch:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._may_watch = (
            SETTINGS.enough_seconds is not None
            and threading.current_thread() is threading.main_thread()
            and multiprocessing.current_process().name == "MainProcess"
        )
        self._places: dict[Any, int] = {}
        self._place = -1
        self._glimpses: Counter[int] = Counter()
        self._lines_seen: set[tuple[str, int]] = set()
        """Those that have led to an env step since learning began."""
        self._learning: tuple[float, int] | None = None
        """The time and the count of events at the first change of the weights."""
        self._watching: tuple[float, Any] | None = None
        """The time and the loop's progress at the end of the first updates."""
        self._switched = 0.0, 0, 0
        """The time, and the counts of events and steps, when the tape last started or stopped."""
        self._checked = 0.0
        self._arrived = 0.0
        """When it last came to a new place. That may be an evaluation, or another training."""
        self._updates = 0

    def place(self) -> int:
        """A number for the calls that have led to this env step."""
        frames = traceback.walk_stack(sys._getframe())
        key = tuple([(id(frame.f_code), line) for frame, line in frames])
        return self._places.setdefault(key, len(self._places))

    def after_env_step(self, place: int) -> None:
        recording = self._recording
        moved_on, self._place = place != self._place, place
        if recording.steps & (recording.steps - 1) == 0 or recording.steps % 500 == 0:
            self.milestone()
        if recording.steps >= _MAX_STEPS and (self._watching or not recording.backwards):
            recording.finish()
        elif self._learning is None:
            self._warm_up()
        else:
            if moved_on or not self._lines_seen:
                self._lines_seen.update(stack())
            if self._watching is None:
                self._consider_enough()
            elif not recording.is_resting:
                self._consider_resting()
            else:
                self._consider_waking(moved_on and self._glimpses[place] < 2)

    def after_optimizer_step(self) -> None:
        if self._learning is None:
            self._warm_up()
        elif self._watching is None:
            self._consider_enough()
        elif not self._recording.is_resting:
            self._consider_resting()
        else:
            self._consider_finishing()

    def milestone(self) -> Any:
        """Notes how far the run has come."""
        recording = self._recording
        loop = outermost_loop()
        weights = recording.parameters
        idle, trained = (weights.idle_copies(), weights.trained()) if weights else ([], {})
        steps = max(recording.optimizer_steps.values(), default=0)
        recording.add(
            Milestone(
                backward_passes=recording.backwards,
                gradient_steps=steps,
                loop=loop,
                weights=trained,
                idle_copies=idle,
            )
        )
        return loop

    def _warm_up(self) -> None:
        recording = self._recording
        if recording.moves:
            self._learning = time.monotonic(), recording.count
            recording.stops_itself = self._may_watch and recording.steps > 0
        elif recording.is_resting and recording.backwards:
            self._switch(resting=False)
        elif recording.steps == _WARM_UP_STEPS and not (recording.backwards or recording.samples):
            self._switch(resting=True)

    def _consider_enough(self) -> None:
        recording, enough = self._recording, SETTINGS.enough_events
        updated, self._updates = recording.updates > self._updates, recording.updates
        is_enough = updated and recording.count >= enough
        if not recording.stops_itself or self._learning is None:
            if is_enough and recording.updates >= SETTINGS.updates:
                recording.finish()
            return
        began, events = self._learning
        is_late = time.monotonic() - began >= (SETTINGS.enough_seconds or 0)
        if not recording.samples and recording.parameters.has_copy:  # It has a target network.
            is_enough = is_late or recording.count - events >= enough / 2
            is_enough &= recording.moves >= _BURST or recording.updates >= _BURST / 10
        else:
            is_enough = recording.updates >= 2 and (
                is_enough or is_late or recording.count >= 2 * enough
            )
        if is_enough:
            self._watching = time.monotonic(), self.milestone()
            self._switch(resting=True)

    def _consider_resting(self) -> None:
        recording, (_, events, steps) = self._recording, self._switched
        if recording.count - events >= _GLIMPSE_EVENTS or recording.steps - steps >= _GLIMPSE_STEPS:
            self._switch(resting=True)

    def _consider_waking(self, is_new_place: bool) -> None:
        now, glimpses = time.monotonic(), sum(self._glimpses.values())
        is_due = now - self._switched[0] >= _FIRST_REST * _REST_GROWTH**glimpses
        if glimpses < _MAX_GLIMPSES and (is_new_place or (is_due and not self._recording.samples)):
            self._glimpses[self._place] += 1
            self.milestone()
            self._switch(resting=False)
            self._arrived = now if is_new_place else self._arrived
        else:
            self._consider_finishing()

    def _consider_finishing(self) -> None:
        if time.monotonic() - self._checked >= _CHECK_SECONDS:
            self._checked = time.monotonic()
            if not self._has_more_to_show(self.milestone()):
                self._recording.finish()

    def _has_more_to_show(self, loop: Any) -> bool:
        recording, (began, first) = self._recording, self._watching or (0.0, None)
        waited, left = time.monotonic() - began, SETTINGS.deadline - time.time()
        if left < 1:
            return False
        if time.monotonic() - self._arrived < _LEAST_SECONDS / 2:
            return True
        remaining = None
        if first and loop and loop.site != first.site:
            remaining = 0  # The training is over.
        elif first and loop and loop.rounds_done > first.rounds_done:
            remaining = (
                waited * (loop.rounds - loop.rounds_done) / (loop.rounds_done - first.rounds_done)
            )
        ends_soon = remaining is not None and waited + remaining < _SHORT_RUN_SECONDS
        if not recording.samples and (waited < _LEAST_SECONDS or ends_soon):
            return True
        if len(recording.envs.outcomes) == 1 and recording.envs.transitions < SETTINGS.long_search:
            return True  # No reward has been found yet.
        gradient_steps = max(recording.optimizer_steps.values(), default=0)
        if recording.parameters.idle_copies() and gradient_steps <= SETTINGS.longest_lag:
            return True
        ahead = self._play_ahead()
        recording.add(PlayAhead(site=ahead))
        if ahead is None or waited < _LEAST_SECONDS:
            return ahead is not None
        return waited < _BLIND_SECONDS if remaining is None else bool(remaining < _OPTIMISM * left)

    def _play_ahead(self) -> tuple[str, int] | None:
        """A line that would step an env, has not done so yet, and may still run."""
        frames = traceback.walk_stack(sys._getframe())
        running = {(each.f_code.co_filename, each.f_code.co_name): line for each, line in frames}
        for file, first, last, function, reachable_until in SETTINGS.plays:
            seen = any((file, line) in self._lines_seen for line in range(first, last + 1))
            if not seen and running.get((file, function), sys.maxsize) <= reachable_until:
                return file, first
        return None

    def _switch(self, resting: bool) -> None:
        recording = self._recording
        recording.paused += resting - recording.is_resting
        recording.is_resting = resting
        self._switched = time.monotonic(), recording.count, recording.steps
        if on_switch and self._watching:
            on_switch(resting)
        if resting:
            recording.add(Rest())
        elif recording.parameters:
            recording.parameters.catch_up()
