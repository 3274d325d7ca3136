"""A saved state of the envs and the actions since, from which a resumed run replays them.

Saving the envs after every update would be slow, and by the time that a run is stopped they have
moved on. So they are saved now and then, and the actions since are kept. Playing those again also
shows whether the restored envs behave as the first ones did. Any calls that `on_update` has made of
the envs are kept too, and are made again at the same steps.
"""

import time
import zlib
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from upslope.algorithm.state import State, StoredCall
from upslope.arrays import Array
from upslope.checkpoint.stored_calls import read_call, with_policies
from upslope.envs.interface import Envs
from upslope.envs.random_state import global_states, set_global_states
from upslope.envs.state.replay import REPLAY_SECONDS
from upslope.policy.observation_layout import columns

MAX_ACTION_BYTES = 2**25
"""The log is given up beyond this size, and the envs are saved once it has half of it."""

_SAVING_SHARE = 0.005
"""The share of the run's time that may go to saving the envs."""

_MIN_GAP_SECONDS = 0.2
"""The shortest time from one saving of the envs to the next."""


@dataclass
class _ReplayStart:
    """The moment from which the logged actions are played again."""

    envs: Any
    """The envs' saved state, or None if they were fresh from their first reset."""
    global_states: list[Any]
    seconds: float
    """How long the run had trained."""


class _LoggedCall(NamedTuple):
    """A call of the envs, after this many steps of the log."""

    steps: int
    written: Any


class Position(NamedTuple):
    """The log as it stood after one update."""

    start: _ReplayStart
    actions: list[Array]
    rollouts: int
    """How many entries of `actions` belong to it. Later rollouts are appended to the same list."""
    calls: tuple[_LoggedCall, ...]
    rewards_checksum: int
    observations: Array

    def stored(self) -> dict[str, Any]:
        """Return what a checkpoint holds of the log, which is what `ActionLog.replay` takes."""
        actions = np.empty(0)
        if self.rollouts:
            actions = np.concatenate(self.actions[: self.rollouts])
        stored = {
            "envs": self.start.envs,
            "globals": self.start.global_states,
            "seconds": self.start.seconds,
            "samples": actions,
            "checksum": _checksum(self.rewards_checksum, self.observations),
        }
        if self.calls:
            stored["calls"] = self.calls
        return stored


class ActionLog:
    """Logs a run's actions since its envs were last saved, and replays such a log."""

    def __init__(self, envs: Envs, state: State) -> None:
        """Start the log on envs that are fresh from their first reset, and need no saving yet."""
        envs.follow()
        self._envs = envs
        self._state = state
        self._start: _ReplayStart | None = None
        """None while no replay is possible."""
        self._start_seconds = 0.0
        self._starts_at_first_reset = True
        self._actions: list[Array] = []
        self._calls: tuple[_LoggedCall, ...] = ()
        self._action_bytes = 0
        self._rewards_checksum = 0
        self._begin(saved_envs=None)
        self._next_save_at = time.monotonic() + _MIN_GAP_SECONDS
        self.partial_state: Any = None
        """The part of the envs' state that could be saved, if that is too little for a replay."""
        self.left_out: list[str] = []
        """After `restore_attributes` or `replay`: the names of the state that was not restored."""

    def add(self, actions: Array, rewards: Array) -> None:
        """Append one rollout's actions and rewards, `[time, env, ...]`.

        If the log has grown too large or too slow to replay, it is dropped instead. Its first
        rollout is always kept.
        """
        self._action_bytes += actions.nbytes
        is_too_large = self._action_bytes > MAX_ACTION_BYTES
        is_too_slow_to_replay = self._state.seconds - self._start_seconds > REPLAY_SECONDS
        if self._actions and (is_too_large or is_too_slow_to_replay):
            self._give_up()
        if self._start is not None:
            self._actions.append(actions)
            self._rewards_checksum = zlib.crc32(rewards.tobytes(), self._rewards_checksum)

    def add_calls(self, calls: list[StoredCall]) -> None:
        """Append the calls that followed the last rollout. One that is not stored ends the log."""
        if any(call.written is None for call in calls):
            self.restart()
        if self._start is None:
            self.partial_state = self._envs.save().data  # The last one lacks what they changed.
            return
        steps = sum(len(actions) for actions in self._actions)
        for call in calls:
            self._calls += (_LoggedCall(steps, call.written),)
            self._action_bytes += call.size

    def position(self) -> Position | None:
        """Return the log as it stands, or None if the envs cannot be replayed to this point."""
        if self._start is None:
            return None
        return Position(
            start=self._start,
            actions=self._actions,
            rollouts=len(self._actions),
            calls=self._calls,
            rewards_checksum=self._rewards_checksum,
            observations=self._state.open_episodes.observations,
        )

    def save_envs_if_due(self) -> None:
        """Try to save the envs if it is time to, and start the log again from there.

        Call this between updates.
        """
        self._save_first_values()
        started = time.monotonic()
        if started < self._next_save_at and self._action_bytes < MAX_ACTION_BYTES / 2:
            return
        saved = self._envs.save()
        if saved.replayable:
            self.partial_state = None
            self._begin(saved.data)
        else:
            self.partial_state = saved.data
        # Wait long enough that saving takes only a small share of the time, but save again well
        # before the log is too slow to replay.
        saving_seconds = time.monotonic() - started
        affordable_gap = saving_seconds / _SAVING_SHARE
        gap = min(max(affordable_gap, _MIN_GAP_SECONDS), REPLAY_SECONDS / 4)
        self._next_save_at = started + gap

    def replay(self, stored: dict[str, Any]) -> bool:
        """Restore the envs from a stored `Position`, and play its actions again.

        Returns whether the rewards and the last observations match the stored checksum.
        """
        logged_actions = stored["samples"]
        calls = tuple(_LoggedCall(*call) for call in stored.get("calls", ()))
        try:
            if stored["envs"] is not None:
                self.left_out = self._envs.restore(with_policies(stored["envs"], self._state.agent))
            set_global_states(stored["globals"])
            self._begin(stored["envs"])
            rewards = self._step_through(logged_actions, calls)
        except Exception:  # An env that has gone another way may refuse the actions.
            return False
        # `_begin` has emptied the log, so put the replayed actions back for the next checkpoint.
        if len(rewards):
            self.add(logged_actions, rewards)
        self._calls = calls
        self._start_seconds = stored["seconds"]
        checksum = _checksum(self._rewards_checksum, self._state.open_episodes.observations)
        return bool(checksum == stored["checksum"])

    def restore_attributes(self, data: Any) -> None:
        """Restore what was saved of envs that cannot be replayed. They then have to be reset."""
        with suppress(Exception):
            self.left_out = self._envs.restore(with_policies(data, self._state.agent))

    def restart(self) -> None:
        """Forget the log, which no longer leads to the envs' state, and save them soon."""
        self._give_up()
        self._next_save_at = 0.0

    def _begin(self, saved_envs: Any) -> None:
        """Start an empty log from this state of the envs, where None stands for fresh ones."""
        self._start_seconds = self._state.seconds
        self._starts_at_first_reset = saved_envs is None
        self._start = _ReplayStart(saved_envs, global_states(), self._start_seconds)
        self._actions = []
        self._calls = ()
        self._action_bytes = 0
        self._rewards_checksum = 0

    def _give_up(self) -> None:
        """Drop the log. No replay is possible until the envs are saved again."""
        self._start = None
        self._actions = []

    def _save_first_values(self) -> None:
        """Save the first values of any class attributes and globals that have turned out to change.

        A log that starts at the first reset needs no saved envs, since a resumed run makes new
        ones. But new envs do not undo a change to a class attribute or a global, so the values that
        those had at the start are saved. To keep the cost low, that is done only after rollouts 1,
        2, 4, 8 and so on.
        """
        is_power_of_two = len(self._actions).bit_count() == 1
        if self._start is not None and self._starts_at_first_reset and is_power_of_two:
            self._start.envs = self._envs.save(at_start=True).data

    def _step_through(self, logged_actions: Array, calls: tuple[_LoggedCall, ...]) -> Array:
        """Give the envs these actions and calls, and return the rewards, `[time, env]`.

        Each step's observations are also written into the training state.
        """
        distribution = self._state.agent.distribution
        rewards = np.empty((len(logged_actions), self._envs.count))
        waiting_calls = deque(calls)
        for index, actions in enumerate(logged_actions):
            step = self._envs.step(distribution.to_env(actions.copy()))
            rewards[index] = step.rewards
            self._state.open_episodes.observations[...] = step.observations
            while waiting_calls and waiting_calls[0].steps == index + 1:
                self._envs.call(read_call(waiting_calls.popleft().written, self._state.agent))
        return rewards


def _checksum(rewards_checksum: int, observations: Array) -> int:
    """Extend the checksum of the rewards by the observations that they led to."""
    checksum = rewards_checksum
    for column in columns(observations):
        checksum = zlib.crc32(column.tobytes(), checksum)
    return checksum
