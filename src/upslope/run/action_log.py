"""A saved state of the envs and the actions since, from which a resumed run replays them.

Saving the envs after every update would be slow, and by the time that a run is stopped they have
moved on. So they are saved now and then, and the actions since are kept. Playing those again also
shows whether the restored envs behave as the first ones did.
"""

import time
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.envs.interface import Envs
from upslope.envs.random_state import global_states, set_global_states
from upslope.envs.state.saver import REPLAY_SECONDS
from upslope.policy.observation_layout import columns

MAX_ACTION_BYTES = 2**25
_SAVING_SHARE = 0.005
"""The share of the run's time that may go to saving the envs."""
_MIN_GAP_SECONDS = 0.2


class Position(NamedTuple):
    """The log as it stood after one update."""

    start: dict[str, Any]
    actions: list[Array]
    rollouts: int
    """How many entries of `actions` belong to it. Later rollouts are appended to the same list."""
    rewards: int
    observations: Array

    def stored(self) -> dict[str, Any]:
        return {
            **self.start,
            "samples": np.concatenate(self.actions[: self.rollouts] or [np.empty(0)]),
            "checksum": _checksum(self.rewards, self.observations),
        }


class ActionLog:
    def __init__(self, envs: Envs, state: State) -> None:
        """For envs that are fresh from their first reset, and so need no saving yet."""
        envs.follow()
        self._envs, self._state = envs, state
        self._start: dict[str, Any] | None = None
        self._actions: list[Array] = []
        self._rewards = self._bytes = 0
        self._began = 0.0
        self._begin(None)
        self.partial_state: Any = None
        """What could be saved of envs that cannot be replayed."""
        self.left_out: list[str] = []
        """After `restore_attributes` or `replay`: the names of the state that was not restored."""
        self._due = time.monotonic() + _MIN_GAP_SECONDS

    def add(self, actions: Array, rewards: Array) -> None:
        """Append one rollout's actions and rewards, `[time, env, ...]`."""
        self._bytes += actions.nbytes
        if self._actions and (
            self._bytes > MAX_ACTION_BYTES or self._state.seconds - self._began > REPLAY_SECONDS
        ):
            self._start, self._actions = None, []
        if self._start is not None:
            self._actions.append(actions)
            self._rewards = zlib.crc32(rewards.tobytes(), self._rewards)

    def position(self) -> Position | None:
        if self._start is None:
            return None
        shown = self._state.open_episodes.observations
        return Position(self._start, self._actions, len(self._actions), self._rewards, shown)

    def save_envs_if_due(self) -> None:
        """Called between updates. If the envs can be saved, the log starts again from here."""
        rollouts = len(self._actions)
        if self._start is not None and self._fresh and rollouts.bit_count() == 1:
            # The log still starts at the first reset. After rollouts 1, 2, 4 and so on, save the
            # first values of any class attributes and globals that have turned out to change.
            self._start["envs"] = self._envs.save(at_start=True).data
        started = time.monotonic()
        if started < self._due and self._bytes < MAX_ACTION_BYTES / 2:
            return
        data, replayable = self._envs.save()
        self.partial_state = None if replayable else data
        if replayable:
            self._begin(data)
        gap = (time.monotonic() - started) / _SAVING_SHARE
        self._due = started + min(max(gap, _MIN_GAP_SECONDS), REPLAY_SECONDS / 4)

    def replay(self, stored: dict[str, Any]) -> bool:
        """Restore the envs and replay the actions. Returns whether the rewards and the last
        observations match the stored checksum."""
        envs, state, observations = self._envs, self._state, self._state.open_episodes.observations
        rewards = np.empty((len(stored["samples"]), envs.count))
        try:
            if stored["envs"] is not None:
                self.left_out = envs.restore(stored["envs"])
            set_global_states(stored["globals"])
            self._begin(stored["envs"])
            for time_, actions in enumerate(stored["samples"]):
                step = envs.step(state.agent.distribution.to_env(actions.copy()))
                rewards[time_], observations[...] = step.rewards, step.observations
        except Exception:  # An env that has gone another way may refuse the actions.
            return False
        if len(rewards):
            self.add(stored["samples"], rewards)
        self._began = stored["seconds"]
        return bool(_checksum(self._rewards, observations) == stored["checksum"])

    def restore_attributes(self, data: Any) -> None:
        """For envs that cannot be replayed. They then have to be reset."""
        with suppress(Exception):
            self.left_out = self._envs.restore(data)

    def restart(self) -> None:
        """Call this after resetting the envs again. No replay is possible until they are saved."""
        self._start, self._actions, self._due = None, [], 0.0

    def _begin(self, saved: Any) -> None:
        self._began, self._fresh = self._state.seconds, saved is None
        self._start = {"envs": saved, "globals": global_states(), "seconds": self._began}
        self._actions, self._rewards, self._bytes = [], 0, 0


def _checksum(checksum: int, observations: Array) -> int:
    for column in columns(observations):
        checksum = zlib.crc32(column.tobytes(), checksum)
    return checksum
