"""The random play that all the rules share, and what it shows of the env's variables.

A *variable* is an attribute of the env that holds data. To *rewind* the env is to make it as it was
when it was new, so an episode that starts from a rewound env does not depend on earlier ones.
"""

from __future__ import annotations

import itertools
import time
from functools import cached_property, partial
from typing import Any, Callable, NamedTuple

from .episode import PlayedEpisode
from .results import Skip
from .subject import OutOfTimeError, Subject
from .variables import Variable, find_variables

SHORT_EPISODE = 200
"""Where an experiment cuts the episodes that it plays many times."""
UNREPEATABLE = "equal seeds and actions do not repeat an episode"

_MAX_OBSERVATION_BYTES = 40 * 2**20
"""For each kind of episode."""
_OPENING_LENGTH = 8
_REWIND_TRIAL_LENGTH = 100
_CHANCE_TO_HOLD_ACTION = 0.9
_NUM_CONTROLS = 3


class _Budget(NamedTuple):
    """How much to play of one kind of episode. The first limit to be reached ends it."""

    share_of_time_left: float
    episodes: int
    steps: int


# In the order in which they are spent.
_REWIND_TRIALS = _Budget(0.15, episodes=50, steps=300)
_LARGE_VARIABLE_TRIALS = _Budget(0.1, episodes=5, steps=300)
_CONSECUTIVE = _Budget(0.25, episodes=1_000, steps=4_000)
_RECORDED = _Budget(0.4, episodes=100, steps=3_000)
_OPENINGS = _Budget(0.2, episodes=100, steps=800)
_UNRECORDED = _Budget(0.5, episodes=300, steps=7_000)
_ROAMING = _Budget(1, episodes=100, steps=3_000)


class Training(NamedTuple):
    """What a short training adds to the survey."""

    steps: int
    reward_varied: bool
    episodes_ended: int
    episodes: list[PlayedEpisode]
    """Played by the trained policy."""


class Survey:
    """Several kinds of random play on one env. Making it plays them, for at most `seconds`."""

    def __init__(self, subject: Subject, seconds: float) -> None:
        self.subject = subject
        self.training: Training | None = None
        self._end = time.monotonic() + seconds
        self._seeds = itertools.count()

        self._choose_how_to_rewind()
        self.variables: list[Variable] = []
        if subject.can_restore:
            self.variables = self._find_variables()
        play_and_record = partial(subject.play, record=self.variables)

        self.consecutive = self._play_consecutive()
        """Episodes that followed one another, as in training. All others start after a rewind."""
        subject.snapshot.forget_constants()
        self.recorded = self._collect(_RECORDED, play_and_record)
        """Random episodes, with the values of the variables."""
        self.openings: list[PlayedEpisode] = []
        """Many short starts with those values, which show what varies between episodes."""
        if self.variables:
            play_opening = partial(play_and_record, steps=_OPENING_LENGTH)
            self.openings = self._collect(_OPENINGS, play_opening)
        self.random = self.recorded + self._collect(_UNRECORDED, subject.play)
        """All the random episodes, with or without values."""
        self.roaming = self._collect(_ROAMING, self._play_roaming)
        """Episodes of random actions that are held for a while."""

    @property
    def starts(self) -> list[PlayedEpisode]:
        """The episodes that started after a rewind, and have the variables' values."""
        return [episode for episode in self.openings + self.recorded if episode.values]

    @property
    def episodes(self) -> list[PlayedEpisode]:
        """The episodes that started after a rewind, and were not cut short on purpose."""
        episodes = self.random + self.roaming
        if self.training:
            episodes += self.training.episodes
        return [episode for episode in episodes if episode.rewards]

    @cached_property
    def unrepeatable(self) -> Skip | None:
        """A `Skip` if a replay differs with nothing changed. No experiment is then sound."""
        for episode in self.recorded[:_NUM_CONTROLS]:
            replay = self.subject.play(episode.seed, steps=SHORT_EPISODE)
            if not replay.matches(episode):
                return Skip(UNREPEATABLE)
        return None

    @property
    def unreadable(self) -> Skip | None:
        """A `Skip` if the experiments that read and set a variable cannot be made on this env."""
        if resource := self.subject.snapshot.resource:
            return Skip(f"the env holds {resource}, so it is not copied")
        if self.subject.renews:
            return Skip("part of the env's state is in another library, and cannot be copied")
        if self.unrepeatable:
            return self.unrepeatable
        if not self.variables:
            return Skip("no attribute can be read")
        return None

    @cached_property
    def stepped(self) -> list[Variable]:
        """The variables that `step` changes."""
        episodes = self.recorded + self.consecutive
        return [variable for variable in self.variables if self.changes(variable, episodes)]

    @staticmethod
    def changes(variable: Variable, episodes: list[PlayedEpisode], last_step: bool = True) -> bool:
        """Return whether a variable leaves its starting value in any of these episodes.

        Without `last_step`, what the last step of an episode does is not counted.
        """
        whole = variable.whole
        for episode in episodes:
            values = episode.values if last_step else episode.values[:-1]
            for step in range(1, len(values)):
                # An unchanged value is recorded as the same object, which is quick to test.
                if values[step][whole] is values[step - 1][whole]:
                    continue
                if episode.key(variable, step) != episode.key(variable, 0):
                    return True
        return False

    def is_clock(self, variable: Variable) -> bool:
        """Return whether a variable, like a counter, is equal at the same step of every episode."""
        key_by_step: dict[int, Any] = {}
        for episode in self.starts:
            for step in range(episode.num_live_values):
                key = episode.key(variable, step)
                if key_by_step.setdefault(step, key) != key:
                    return False
        return True

    def _choose_how_to_rewind(self) -> None:
        """Try a new instance for each episode, if restoring the snapshot does not repeat one.

        A physics engine, or another library's object, may keep state that no snapshot holds.
        """
        subject = self.subject
        if self._episodes_repeat():
            return
        if not subject.driver.renew or not subject.can_restore:
            return  # No new instance can be made, or the env holds a resource such as a socket.
        subject.can_restore = False
        subject.renews = True  # For the trial below. It stays on only if episodes then repeat.
        try:
            subject.renews = self._episodes_repeat()
        except Exception:  # The env allows one instance only.
            subject.renews = False

    def _episodes_repeat(self) -> bool:
        """Play one seed several times, and return whether the episodes were all the same."""

        def play_seed_zero(_seed: int) -> PlayedEpisode:
            return self.subject.play(0, steps=_REWIND_TRIAL_LENGTH)

        trials = self._collect(_REWIND_TRIALS, play_seed_zero)
        return all(trial.matches(trials[0]) for trial in trials)

    def _find_variables(self) -> list[Variable]:
        """Find the variables to record. Call it after some steps, which may set attributes.

        A large variable, such as a map, is slow to read at every step. So it is left out unless it
        changes within a few episodes.
        """
        variables = find_variables(self.subject.env, self.subject.snapshot)
        large_and_unchanged = {}  # Each such variable, with its first value.
        for variable in variables:
            if variable.is_large():
                large_and_unchanged[variable] = variable.read()

        def play_and_compare(seed: int) -> PlayedEpisode:
            episode = self.subject.play(seed, steps=SHORT_EPISODE)
            for variable, first_value in list(large_and_unchanged.items()):
                # `read` returns the previous object itself if the value is still equal to it.
                if variable.read(previous=first_value) is not first_value:
                    del large_and_unchanged[variable]
            return episode

        if large_and_unchanged:
            self._collect(_LARGE_VARIABLE_TRIALS, play_and_compare)
        return [variable for variable in variables if variable not in large_and_unchanged]

    def _play_consecutive(self) -> list[PlayedEpisode]:
        """Play episodes one after another. As in training, only the first is rewound and seeded."""
        first_seed = next(self._seeds) + 1  # This is the next seed, which `_collect` will take.

        def play_next(seed: int) -> PlayedEpisode:
            is_first = seed == first_seed
            return self.subject.play(seed, record=self.variables, rewind=is_first, seeded=is_first)

        return self._collect(_CONSECUTIVE, play_next)

    def _play_roaming(self, seed: int) -> PlayedEpisode:
        return self.subject.play(seed, self.subject.random_policy(seed, _CHANCE_TO_HOLD_ACTION))

    def _collect(
        self, budget: _Budget, play: Callable[[int], PlayedEpisode]
    ) -> list[PlayedEpisode]:
        """Call `play` with new seeds until the budget is spent, and return the episodes.

        An episode that the clock cuts short is kept only if there is no other.
        """
        now = time.monotonic()
        self.subject.deadline = now + budget.share_of_time_left * (self._end - now)
        episodes: list[PlayedEpisode] = []
        steps = 0
        num_bytes = 0
        try:
            while len(episodes) < budget.episodes and steps < budget.steps:
                episode = play(next(self._seeds))
                episodes.append(episode)
                steps += len(episode)
                for observation in episode.observations:
                    num_bytes += observation.nbytes
                if num_bytes >= _MAX_OBSERVATION_BYTES:
                    break
        except OutOfTimeError as stop:
            if stop.episode.rewards and not episodes:
                episodes.append(stop.episode)
        return episodes
