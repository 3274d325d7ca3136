"""Decides when the tape runs, and when the script has shown enough.

The *tape* records torch's calls, except while it *rests*. Env steps are recorded throughout. A run
has three phases.

1. The warm-up lasts until the weights first move. If it is long, the tape rests. If it is a
   *prelude*, outside every loop that trains, as an opening evaluation is, nothing is recorded.
2. The first updates are taped in full.
3. After them, a script that has more to show runs on at nearly its own speed, and only *glimpses*
   of it are taped: now and then, and wherever it starts to step an env from a new *place*, as an
   evaluation does. A place is the chain of calls that leads to an env step.

A script that never samples from its network's output is taken to be value-based, as DQN is.
"""

from __future__ import annotations

import multiprocessing
import sys
import threading
import time
import traceback
from collections import Counter
from typing import Callable, NamedTuple

from .events import Asides, Loop, Milestone, Packed, PlayAhead, Rest, Site
from .frames import chain_of_calls, users_stack
from .loops import outermost_loop
from .recording import Recording
from .settings import SETTINGS

_STEPS_BETWEEN_MILESTONES = 500
_MAX_STEPS = 150_000
"""A recording ends at this env step if it is in its glimpses, or has seen no backward pass."""
_STEPS_WITHOUT_TORCH = 250
"""A script that uses no torch has nothing more to show to the recorder after this many env steps,
by when the experiments on its env have begun. Its reruns tell whether it learns."""
_WARM_UP_STEPS = 2500
"""A script that draws no actions from its network, and has not learned by now, is warming up."""

_PRELUDE_STEPS = 1000
_SHARE_FOR_PREPARING = 0.2

_FEWEST_UPDATES = 2
_ENOUGH_REPLAY_UPDATES = 10
_ENOUGH_REPLAY_MOVES = 100
"""Gradient steps on replayed rows that show enough, though no env step came between them."""

_GLIMPSE_EVENTS = 6000
_GLIMPSE_STEPS = 200
"""A glimpse ends at the first of these."""
_MAX_GLIMPSES = 20
_GLIMPSES_OF_A_NEW_PLACE = 2
_FIRST_REST_SECONDS = 0.5
_REST_GROWTH = 1.35
"""Each glimpse makes the rest before the next one longer by this factor."""

_SECONDS_BETWEEN_CHECKS = 0.25
_LEAST_SECONDS = 5
"""The wait for a schedule of exploration to show, or for an evaluation that comes now and then."""
_NEW_PLACE_SECONDS = _LEAST_SECONDS / 2
"""The recording goes on for at least this long after the script has come to a new place."""
_SHORT_RUN_SECONDS = 15
"""A run that will end within this is seen to its end."""
_BLIND_SECONDS = 15
"""The wait for an evaluation after a loop whose length cannot be read."""
_OPTIMISM = 1.3
"""A loop is waited for if it needs up to this multiple of the time left. That need is a guess."""

on_switch: Callable[[bool], None] | None = None
"""Is told whether the main thread's tape rests, whenever that changes after the first updates."""


class _Moment(NamedTuple):
    """A point in the run, by the clock and by the recording's counts."""

    seconds: float = 0.0
    events: int = 0
    env_steps: int = 0


def watch_of(recording: Recording) -> Watch:
    """Return the recording's `Watch`, which is made at the first call."""
    if recording.watch is None:
        recording.watch = Watch(recording)
    return recording.watch


def _may_be_training() -> bool:
    """Tell whether a loop that leads to a backward pass is running, or no such loop is known."""
    for running_file, line in users_stack():
        for file, first_line, last_line in SETTINGS.training_loops:
            if file == running_file and first_line <= line <= last_line:
                return True
    return not SETTINGS.training_loops


class Watch:
    """Moves one thread's recording through its phases, after each env step and optimizer step."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._may_glimpse = (
            SETTINGS.enough_seconds is not None
            and threading.current_thread() is threading.main_thread()
            and multiprocessing.current_process().name == "MainProcess"
        )
        """Whether there may be a third phase. If not, the recording ends with the second."""

        self._is_in_prelude = False
        self._learning_began: _Moment | None = None
        self._updates_seen = 0
        self._glimpses_began: _Moment | None = None
        self._loop_when_glimpses_began: Loop | None = None
        self._last_switch = _Moment()
        """When the tape last started or stopped."""
        self._checked_at = 0.0
        """When it was last asked whether the script has more to show."""

        self._place_numbers: dict[tuple[tuple[int, int], ...], int] = {}
        self._last_place = -1
        self._new_place_at = 0.0
        """When the script last came to a new place: an evaluation, or another training."""
        self._glimpses_by_place: Counter[int] = Counter()
        self._lines_that_played: set[Site] = set()
        """The user's lines that have *played*, or led to an env step, since learning began."""
        self._functions_that_played = {"step"}
        """The names of the functions that have. An env's `step` has returned when this is noted."""

    def current_place(self) -> int:
        """Return a number for the chain of calls that has led here."""
        chain = tuple([(id(code), line) for code, line in chain_of_calls()])
        return self._place_numbers.setdefault(chain, len(self._place_numbers))

    def skips_call(self) -> bool:
        """Tell whether an env's call belongs to a prelude. The first that does not ends that."""
        if self._is_in_prelude and (self._recording.backward_passes or _may_be_training()):
            self._is_in_prelude = False
            self._switch(to_rest=False)
        return self._is_in_prelude

    def after_env_step(self, place: int) -> None:
        """Start the tape, rest it or end the recording, as the phase calls for."""
        recording = self._recording
        has_moved_on = place != self._last_place
        self._last_place = place
        steps = recording.env_steps
        is_power_of_two = steps & (steps - 1) == 0
        if is_power_of_two or steps % _STEPS_BETWEEN_MILESTONES == 0:
            self.add_milestone()

        if steps >= _MAX_STEPS and (self._glimpses_began or not recording.backward_passes):
            recording.add(Asides(stopped_before_learning=not recording.backward_passes))
            recording.finish()
            return
        if steps >= _STEPS_WITHOUT_TORCH and not (SETTINGS.imports_torch or "torch" in sys.modules):
            recording.finish()
            return
        if self._learning_began is None:
            self._follow_warm_up()
            return
        # Reading the stack again is needless while the env steps come from the same chain of calls.
        if has_moved_on or not self._lines_that_played:
            self._lines_that_played.update(users_stack())
            for frame, _ in traceback.walk_stack(sys._getframe()):
                self._functions_that_played.add(frame.f_code.co_name)
        if self._glimpses_began is None:
            self._follow_first_updates(self._learning_began)
        elif not recording.is_resting:
            self._end_glimpse_if_long()
        elif not self._begin_glimpse_if_due(has_moved_on):
            self._finish_if_all_is_shown(self._glimpses_began)

    def after_optimizer_step(self) -> None:
        """Do as `after_env_step` does, except that no glimpse begins here."""
        if self._learning_began is None:
            self._follow_warm_up()
        elif self._glimpses_began is None:
            self._follow_first_updates(self._learning_began)
        elif not self._recording.is_resting:
            self._end_glimpse_if_long()
        else:
            self._finish_if_all_is_shown(self._glimpses_began)

    def rest_if_only_preparing(self) -> None:
        """Rest the tape if a network has run for long with no env step and no backward pass.

        A first pass over a data set would otherwise fill the trace before any training is in it.
        """
        recording = self._recording
        has_begun = recording.env_steps or recording.backward_passes
        is_long = recording.event_count >= SETTINGS.max_events * _SHARE_FOR_PREPARING
        if is_long and not has_begun and not recording.is_resting:
            self._switch(to_rest=True)

    def add_milestone(self) -> Milestone:
        """Note in the trace how far the run has come, and return the note."""
        recording = self._recording
        loop = outermost_loop()
        idle_copies: list[int] = []
        weights: dict[int, Packed] = {}
        if recording.parameters is not None:
            idle_copies = recording.parameters.idle_copies()
            weights = recording.parameters.sample_trained_weights()
        milestone = Milestone(
            backward_passes=recording.backward_passes,
            gradient_steps=recording.gradient_steps,
            loop=loop,
            weights=weights,
            idle_copies=idle_copies,
        )
        recording.add(milestone)
        return milestone

    def _now(self) -> _Moment:
        return _Moment(time.monotonic(), self._recording.event_count, self._recording.env_steps)

    def _switch(self, to_rest: bool) -> None:
        """Rest the tape, or start it again."""
        recording = self._recording
        # A rest counts as one of the tape's pauses: 1 is added as it begins, and taken as it ends.
        recording.pauses += int(to_rest) - int(recording.is_resting)
        recording.is_resting = to_rest
        self._last_switch = self._now()
        if on_switch is not None and self._glimpses_began is not None:
            on_switch(to_rest)
        if to_rest:
            recording.add(Rest())
        elif recording.parameters is not None:
            recording.parameters.catch_up()

    # The warm-up.

    def _follow_warm_up(self) -> None:
        """Note when the weights first move, which ends the warm-up.

        If the warm-up is long, rest the tape until the first backward pass.
        """
        recording = self._recording
        shows_learning = recording.backward_passes or recording.has_sampled
        if recording.moves:
            self._learning_began = self._now()
            recording.stops_itself = self._may_glimpse and recording.env_steps > 0
        elif recording.is_resting and recording.backward_passes:
            self._switch(to_rest=False)
        elif recording.env_steps == _PRELUDE_STEPS and self._is_before_training():
            self._is_in_prelude = True
            self._switch(to_rest=True)
        elif recording.env_steps == _WARM_UP_STEPS and not shows_learning:
            self._switch(to_rest=True)

    def _is_before_training(self) -> bool:
        """Tell whether the script has yet to come to its training, and plays for another reason.

        A script that fills its memory there is followed, since the training will replay those
        steps. It is known by a network that exists already, and that does not choose by sampling.
        """
        recording = self._recording
        may_fill_memory = recording.optimizers_built and not recording.has_sampled
        if not self._may_glimpse or recording.backward_passes or may_fill_memory:
            return False
        return not _may_be_training()

    # The first updates.

    def _follow_first_updates(self, began: _Moment) -> None:
        """Go on to the glimpses, or else end the recording, once enough updates are taped."""
        recording = self._recording
        has_just_updated = recording.updates > self._updates_seen
        self._updates_seen = recording.updates
        is_good_end = has_just_updated and recording.event_count >= SETTINGS.enough_events
        if not recording.stops_itself:  # This thread takes no glimpses.
            if is_good_end and recording.updates >= SETTINGS.updates:
                recording.finish()
        elif self._has_taped_enough(began, is_good_end):
            now = self._now()
            self._loop_when_glimpses_began = self.add_milestone().loop
            self._glimpses_began = now
            self._switch(to_rest=True)

    def _has_taped_enough(self, began: _Moment, is_good_end: bool) -> bool:
        """Tell whether the first updates have shown enough.

        `is_good_end` says that an update has just ended, and that there are enough events.
        """
        recording = self._recording
        assert SETTINGS.enough_seconds is not None
        is_late = time.monotonic() - began.seconds >= SETTINGS.enough_seconds
        has_target_network = recording.parameters is not None and recording.parameters.has_copy
        is_value_based = not recording.has_sampled
        if has_target_network and is_value_based:  # Such as DQN, whose updates are many and small.
            has_events = recording.event_count - began.events >= SETTINGS.enough_events / 2
            has_learned = (
                recording.moves >= _ENOUGH_REPLAY_MOVES
                or recording.updates >= _ENOUGH_REPLAY_UPDATES
            )
            return has_learned and (has_events or is_late)
        has_ample_events = recording.event_count >= 2 * SETTINGS.enough_events
        return recording.updates >= _FEWEST_UPDATES and (is_good_end or is_late or has_ample_events)

    # The glimpses.

    def _end_glimpse_if_long(self) -> None:
        events = self._recording.event_count - self._last_switch.events
        steps = self._recording.env_steps - self._last_switch.env_steps
        if events >= _GLIMPSE_EVENTS or steps >= _GLIMPSE_STEPS:
            self._switch(to_rest=True)

    def _begin_glimpse_if_due(self, has_moved_on: bool) -> bool:
        """Start the tape at a new place or, for a value-based script, after a long enough rest.

        `has_moved_on` says that the last two env steps came from different places. Returns whether
        a glimpse began.
        """
        glimpses = sum(self._glimpses_by_place.values())
        if glimpses >= _MAX_GLIMPSES:
            return False
        now = time.monotonic()
        place = self._last_place
        is_new_place = has_moved_on and self._glimpses_by_place[place] < _GLIMPSES_OF_A_NEW_PLACE
        has_rested = now - self._last_switch.seconds >= _FIRST_REST_SECONDS * _REST_GROWTH**glimpses
        is_value_based = not self._recording.has_sampled
        is_due = has_rested and is_value_based
        if not (is_new_place or is_due):
            return False
        self._glimpses_by_place[place] += 1
        self.add_milestone()
        self._switch(to_rest=False)
        if is_new_place:
            self._new_place_at = now
        return True

    def _finish_if_all_is_shown(self, began: _Moment) -> None:
        """A few times a second, add a milestone, and end the recording if no more is to come."""
        if time.monotonic() - self._checked_at < _SECONDS_BETWEEN_CHECKS:
            return
        self._checked_at = time.monotonic()
        loop = self.add_milestone().loop
        if not self._has_more_to_show(time.monotonic() - began.seconds, loop):
            self._recording.finish()

    def _has_more_to_show(self, waited: float, loop: Loop | None) -> bool:
        """Tell whether the script is worth waiting for, `waited` seconds into the glimpses."""
        recording = self._recording
        time_left = SETTINGS.deadline - time.time()
        if time_left < 1:
            return False
        if time.monotonic() - self._new_place_at < _NEW_PLACE_SECONDS:
            return True
        time_needed = self._seconds_to_end_of_training(waited, loop)
        ends_soon = time_needed is not None and waited + time_needed < _SHORT_RUN_SECONDS
        # A value-based script is watched for a while, to see how its exploration changes.
        is_value_based = not recording.has_sampled
        if is_value_based and (waited < _LEAST_SECONDS or ends_soon):
            return True
        if self._awaits_first_reward() or self._awaits_target_update():
            return True

        # All that is left to wait for is an evaluation, from a line that has not yet played.
        play_ahead = self._find_play_ahead()
        recording.add(PlayAhead(site=play_ahead))
        if play_ahead is None:
            return False
        if waited < _LEAST_SECONDS:
            return True
        if time_needed is None:
            return waited < _BLIND_SECONDS
        return time_needed < _OPTIMISM * time_left

    def _seconds_to_end_of_training(self, waited: float, loop: Loop | None) -> float | None:
        """Estimate the time that the training loop still needs, from its pace in the glimpses."""
        earlier = self._loop_when_glimpses_began
        if earlier is None or loop is None:
            return None
        if loop.site != earlier.site:  # The training is over.
            return 0
        rounds_since = loop.rounds_done - earlier.rounds_done
        if rounds_since > 0:
            return waited * (loop.rounds - loop.rounds_done) / rounds_since
        return None

    def _awaits_first_reward(self) -> bool:
        """Tell whether every step so far has had the same outcome, and it is too early to judge."""
        recording = self._recording
        is_monotonous = len(recording.distinct_outcomes) == 1
        return is_monotonous and recording.transitions < SETTINGS.long_search

    def _awaits_target_update(self) -> bool:
        """Tell whether a target network has never changed, and it is too early to judge."""
        parameters = self._recording.parameters
        if parameters is None or not parameters.idle_copies():
            return False
        return self._recording.gradient_steps <= SETTINGS.longest_lag

    def _find_play_ahead(self) -> Site | None:
        """Return a line that would step an env, has not done so yet, and may still run.

        `SETTINGS.plays` lists the calls in the user's source that lead to an env step. One may
        still run if its function is running, and has not gone too far to reach it.
        """
        running_lines = {}
        for frame, line in traceback.walk_stack(sys._getframe()):
            running_lines[frame.f_code.co_filename, frame.f_code.co_name] = line
        for file, first_line, last_line, function, reachable_until, callee in SETTINGS.plays:
            running_line = running_lines.get((file, function))
            if running_line is None or running_line > reachable_until:
                continue
            sites = {(file, line) for line in range(first_line, last_line + 1)}
            # In `evaluate(train())`, the line has played before `evaluate` has begun.
            has_run = callee in self._functions_that_played
            if self._lines_that_played.isdisjoint(sites) or not has_run:
                return file, first_line
        return None
