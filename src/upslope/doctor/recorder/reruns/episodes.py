"""Logs the length and the return of each episode, in a file for each process.

It listens to the innermost env, whose rewards no wrapper has scaled. If a wrapper or the script
ends an episode at a time limit, the innermost env is not told. So a reset also ends an episode.

An episode's *place* is a number for the chain of calls that led to its first step. So a script's
training and its evaluation have different places.
"""

from __future__ import annotations

import os
import time
import weakref
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ....portable.env_conventions import SUCCESS_KEYS
from ..frames import chain_of_calls
from ..transitions import plain_step, transition

SUFFIX = ".episodes"
RECORD = np.dtype(
    [
        ("end_time", "f8"),
        ("process", "u4"),
        ("place", "u4"),
        ("length", "i8"),
        ("interval", "i8"),  # The steps of all the place's envs since its previous episode ended.
        ("total_reward", "f8"),
        ("ended_by", "u1"),
        ("has_succeeded", "?"),  # Whether the info of some step said so.
        ("gradient_steps", "i8"),  # How many steps torch's optimizers had taken when it began.
    ]
)
"""One episode in a log. The file is made, empty, at the process's first env step."""


class EndedBy(IntEnum):
    """What ended an episode."""

    TASK = 0
    TIME_LIMIT = 1
    SCRIPT = 2
    """The script reset the env, though nothing had told it to."""


@dataclass
class _OpenEpisode:
    place: int
    gradient_steps: int
    length: int = 0
    total_reward: float = 0.0
    has_succeeded: bool = False


class _Tally:
    """The episodes under way in one env, which may be a vector env."""

    def __init__(self, is_vector: bool) -> None:
        self.is_vector = is_vector
        self.episodes: dict[int, _OpenEpisode] = {}
        """By the index within a vector env."""
        self.reset_count = 0
        self.awaits_reset = False
        """Whether the episode has ended, in an env that the script resets by hand."""


class EpisodeLogger:
    """Adds up the rewards of a process's innermost envs, and logs each episode that ends."""

    def __init__(self, folder: str) -> None:
        self.env_count = 0
        """How many distinct innermost envs have been called."""
        self._folder = folder
        self._tallies: dict[int, _Tally] = {}
        """By the env's `id`."""
        self._at_time_limit: dict[_Tally, None] = {}
        """Those whose last step a wrapper has truncated. A script may ignore that, and play on."""
        self._files: dict[int, BinaryIO] = {}
        """By the id of the process, since a forked worker inherits its parent's."""
        self._unlogged_steps: Counter[int] = Counter()
        """The steps since an episode was last logged, by place."""

    def note_reset(self, env: Any) -> None:
        """Start afresh. A single env's episode that was under way ends here."""
        self.log_episodes_at_time_limit()
        tally = self._tally_of(env)
        if len(tally.episodes) == 1 and 0 in tally.episodes:
            self._write(tally.episodes[0], EndedBy.SCRIPT)
        tally.episodes = {}
        tally.reset_count += 1
        tally.awaits_reset = False

    def note_step(self, env: Any, result: Any, gradient_steps: int) -> None:
        """Add a step's rewards to the episodes, and log those that it ends."""
        tally = self._tally_of(env)
        self._at_time_limit.pop(tally, None)
        if tally.awaits_reset:  # The script steps an env that has ended.
            return
        for index, (reward, terminated, truncated) in enumerate(_rewards_and_flags(result)):
            episode = tally.episodes.get(index)
            if episode is None:
                self._file()  # That it exists shows that the script has begun to play.
                episode = tally.episodes[index] = _OpenEpisode(_current_place(), gradient_steps)
            episode.length += 1
            episode.total_reward += reward
            self._unlogged_steps[episode.place] += 1
            if not tally.is_vector and _tells_of_success(result[-1]):
                episode.has_succeeded = True
            if terminated or truncated:
                ended_by = EndedBy.TASK if terminated else EndedBy.TIME_LIMIT
                self._write(tally.episodes.pop(index), ended_by)
                # A single env that the script has reset more than once does not reset itself.
                tally.awaits_reset = not tally.is_vector and tally.reset_count > 1

    def note_time_limit(self, env: Any) -> None:
        """Note that a wrapper has truncated the last step of this innermost env."""
        self._at_time_limit[self._tally_of(env)] = None

    def log_episodes_at_time_limit(self) -> None:
        """Log the episodes that were left at a wrapper's limit. Their env may never be reset."""
        for tally in list(self._at_time_limit):
            self._at_time_limit.pop(tally, None)
            if episode := tally.episodes.pop(0, None):
                self._write(episode, EndedBy.TIME_LIMIT)

    def _tally_of(self, env: Any) -> _Tally:
        tally = self._tallies.get(id(env))
        if tally is None:
            tally = self._tallies[id(env)] = _Tally(is_vector=hasattr(env, "num_envs"))
            self.env_count += 1
            # A later env may take this one's address. One with `__slots__` has no weak reference.
            with suppress(TypeError):
                weakref.finalize(env, self._tallies.pop, id(env), None)
        return tally

    def _file(self) -> BinaryIO:
        """Return the process's log. It has no buffer, since the script will be killed."""
        process = os.getpid()
        if process not in self._files:
            self._files[process] = Path(self._folder, f"{process}{SUFFIX}").open("ab", buffering=0)  # noqa: SIM115
        return self._files[process]

    def _write(self, episode: _OpenEpisode, ended_by: EndedBy) -> None:
        record = (
            time.time(),
            os.getpid(),
            episode.place,
            episode.length,
            self._unlogged_steps.pop(episode.place, 0),
            episode.total_reward,
            ended_by,
            episode.has_succeeded,
            episode.gradient_steps,
        )
        self._file().write(np.array(record, RECORD).tobytes())


def _rewards_and_flags(result: Any) -> list[tuple[float, bool, bool]]:
    """Return each env's reward, `terminated` and `truncated`. It is empty for no env's result."""
    if step := plain_step(result):
        return [(step.reward, step.terminated, step.truncated)]
    outcome = transition(result)
    if outcome is None:
        return []
    terminated, truncated = outcome.ends.tolist()
    return list(zip(outcome.reward.tolist(), terminated, truncated))


def _tells_of_success(info: Any) -> bool:
    if not isinstance(info, dict) or not info:
        return False
    return any(np.any(info[key]) for key in SUCCESS_KEYS if key in info)


def _current_place() -> int:
    """Return a number for the chain of calls that has led here, which is alike in all processes."""
    place = 0
    for code, line in chain_of_calls():
        place = zlib.crc32(f"{code.co_name}:{line}".encode(), place)
    return place
