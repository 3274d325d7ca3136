"""The random play that all the rules share, and what it shows of the env's variables."""

from __future__ import annotations

import itertools
import time
from functools import cached_property
from typing import Any, Callable, NamedTuple

from .results import Skip
from .subject import Episode, OutOfTimeError, Subject
from .variables import Variable, find_variables

SHORT_EPISODE = 200
"""Where an experiment cuts the episodes that it plays many times."""
UNREPEATABLE = "equal seeds and actions do not repeat an episode"
_MAX_BYTES = 40 * 2**20
"""Of the observations of one kind of episode."""
_OPENING_STEPS = 8
_KEEP_ACTION = 0.9
_CONTROLS = 3
_TRIAL_STEPS = 300


class Training(NamedTuple):
    """What a short training adds."""

    steps: int
    reward_varied: bool
    episodes_ended: int
    episodes: list[Episode]
    """Played by the trained policy."""


class Survey:
    def __init__(self, subject: Subject, seconds: float) -> None:
        self.subject = subject
        self.training: Training | None = None
        self._end = time.monotonic() + seconds
        self._seeds = itertools.count()
        play = subject.play

        self._choose_how_to_rewind()
        self.variables = record = self._find_variables() if subject.can_restore else []
        first = next(self._seeds) + 1

        def next_episode(seed: int) -> Episode:
            return play(seed, record=record, rewind=seed == first, seeded=seed == first)

        self.consecutive = self._collect(0.25, 1_000, 4_000, next_episode)
        """One after another, as in training. Every other episode starts from a new env."""
        subject.snapshot.forget_constants()
        self.recorded = self._collect(0.4, 100, 3_000, lambda seed: play(seed, record=record))
        self.openings = self._collect(
            0.2, 100 * bool(record), 800, lambda s: play(s, record=record, steps=_OPENING_STEPS)
        )
        """Many short starts, which show what varies between episodes."""
        self.random = self.recorded + self._collect(0.5, 300, 7_000, play)
        self.roaming = self._collect(
            1, 100, 3_000, lambda seed: play(seed, subject.random_policy(seed, _KEEP_ACTION))
        )
        """Random actions that are held for a while."""

    @property
    def starts(self) -> list[Episode]:
        """All that started from a new env, and have the variables' values."""
        return [each for each in self.openings + self.recorded if each.values]

    @property
    def episodes(self) -> list[Episode]:
        """All that started from a new env, and were not cut short on purpose."""
        trained = self.training.episodes if self.training else []
        return [each for each in self.random + self.roaming + trained if each.rewards]

    @cached_property
    def unrepeatable(self) -> Skip | None:
        """The control for every experiment: with nothing changed, nothing may differ."""
        for episode in self.recorded[:_CONTROLS]:
            if not self.subject.play(episode.seed, steps=SHORT_EPISODE).matches(episode):
                return Skip(UNREPEATABLE)
        return None

    @property
    def unreadable(self) -> Skip | None:
        """For the experiments that set an attribute."""
        if self.subject.snapshot.resource:
            return Skip(f"the env holds {self.subject.snapshot.resource}, so it is not copied")
        if self.subject.renews:
            return Skip("part of the env's state is in another library, and cannot be copied")
        return self.unrepeatable or (None if self.variables else Skip("no attribute can be read"))

    @cached_property
    def stepped(self) -> list[Variable]:
        """The variables that `step` changes."""
        return [
            each for each in self.variables if self.changes(each, self.recorded + self.consecutive)
        ]

    @staticmethod
    def changes(variable: Variable, episodes: list[Episode], last_step: bool = True) -> bool:
        return any(
            key_of(episode, variable, time) != key_of(episode, variable, 0)
            for episode in episodes
            for time in range(1, len(episode.values) - (not last_step))
            if episode.values[time][variable.whole] is not episode.values[time - 1][variable.whole]
        )

    def is_clock(self, variable: Variable) -> bool:
        """Whether it has the same value at the same step of every episode, as a counter does."""
        by_time: dict[int, Any] = {}
        return all(
            by_time.setdefault(time, key := key_of(episode, variable, time)) == key
            for episode in self.starts
            for time in range(len(episode.values) - episode.ended)
        )

    def _choose_how_to_rewind(self) -> None:
        """A physics engine, or another library's object, may keep state that no snapshot holds."""
        subject = self.subject

        def repeats() -> bool:
            trials = self._collect(
                0.15, 50, _TRIAL_STEPS, lambda _: subject.play(0, steps=_TRIAL_STEPS // 3)
            )
            return all(each.matches(trials[0]) for each in trials)

        if not repeats() and subject.driver.renew and subject.can_restore:
            subject.can_restore, subject.renews = False, True
            try:
                subject.renews = repeats()
            except Exception:  # It allows one instance only.
                subject.renews = False

    def _find_variables(self) -> list[Variable]:
        """Call it after some steps, which may set attributes. Large tables are slow to read at
        every step, so those that do not change over a few episodes are left out."""
        found = find_variables(self.subject.env, self.subject.snapshot)
        tables = {each: each.read() for each in found if each.is_large()}

        def play(seed: int) -> Episode:
            episode = self.subject.play(seed, steps=SHORT_EPISODE)
            for table in [each for each, first in tables.items() if each.read(first) is not first]:
                del tables[table]
            return episode

        self._collect(0.1, 5 * bool(tables), _TRIAL_STEPS, play)
        return [each for each in found if each not in tables]

    def _collect(
        self, share: float, count: int, steps: int, play: Callable[[int], Episode]
    ) -> list[Episode]:
        """Up to `count` episodes, until `steps` or a `share` of the time that is left is spent."""
        episodes: list[Episode] = []
        now, size = time.monotonic(), 0
        self.subject.deadline = now + share * (self._end - now)
        try:
            while len(episodes) < count and steps > 0 and size < _MAX_BYTES:
                episodes.append(play(next(self._seeds)))
                steps -= len(episodes[-1])
                size += sum(each.nbytes for each in episodes[-1].observations)
        except OutOfTimeError as stop:
            episodes += [stop.episode] if stop.episode.rewards and not episodes else []
        return episodes


def key_of(episode: Episode, variable: Variable, time: int) -> Any:
    value = episode.value(variable, time)
    return value and value.key
