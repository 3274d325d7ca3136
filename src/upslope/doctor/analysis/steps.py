"""What did the env do? These are the records of the answer, which `step_reader.py` fills in.

A *step* is one action in one env, and is known by its index in `Steps`. A *row* is one input in one
forward pass, and a *state* is the fingerprint of an input or of an observation. A *site* is a file
and a line of the user's.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from upslope.doctor.analysis.trace import Array, Site

UNKNOWN = -1
"""Stands for a state that is not known."""


class Observation(NamedTuple):
    """What one env showed at one time."""

    state: int
    """Its fingerprint."""
    values: Array | None
    """`[number]`, or None if it was too wide to keep."""


@dataclass(slots=True, eq=False)
class ObservedStep:
    """One action in one env, and what came of it."""

    time: int
    """When the env's `step` was called. The copies of a vector env share a time."""
    site: Site | None
    """The line that called it."""
    env_index: int
    """A number for the env, or for one copy of a vector env."""
    action: Array | None
    """`[dimension]`: what the env was given, or None if that is not numbers."""
    reward: float
    terminated: bool
    truncated: bool
    before: Observation | None
    """What the env showed before the action."""
    after: Observation | None
    """What it showed after. At the end of an episode, this is the final observation."""
    episode: int = 0
    """A number for the episode, which no other env's episode shares."""
    age: int = 0
    """How many steps of the episode came before this one."""
    row: int = -1
    """The row that chose the action, or -1 if no forward pass was seen to."""
    following: int = -1
    """The index of the same env's next step, in whichever episode, or -1."""
    reset_after: Site | None = None
    """Where the script reset the env after this step, if it did."""
    discarded: tuple[Observation | None, ...] = ()
    """What earlier resets returned, where the script reset more than once before this step."""
    reset_before: Site | None = None
    """Where the script reset the env before this step, if it did."""
    thread: int = 0
    place: int = 0
    """A number for the chain of calls that led here, which tells evaluation from training."""
    is_taped: bool = True
    """Whether torch's calls were being recorded when the action was chosen."""
    raw_observation: Array | None = None
    """The values of `before` as no wrapper has changed them. Only a first env has them."""
    filler: bool = False
    """Whether a vector env spent this step on a reset, and ignored the action."""
    overrun: bool = False
    """Whether the episode had already ended, and nothing reset it."""
    past_limit: bool = False
    """Whether the script played on after the env's time limit, so the episode did not end there."""

    @property
    def done(self) -> bool:
        """Whether the env said that the episode is over."""
        return self.terminated or self.truncated

    @property
    def is_stopped(self) -> bool:
        """Whether a time limit or the script's own reset came after this step."""
        return self.truncated or self.reset_after is not None

    @property
    def is_idle(self) -> bool:
        """Whether the step is outside of any real episode."""
        return self.filler or self.overrun

    @property
    def state_reached(self) -> int:
        """The state of the observation after the step, or `UNKNOWN`."""
        if self.after is None:
            return UNKNOWN
        return self.after.state

    def has_action_of(self, other: "ObservedStep") -> bool:
        """Tell whether two steps took the same action. Two unknown actions count as the same."""
        if self.action is None or other.action is None:
            return self.action is other.action
        return np.array_equal(self.action, other.action)


class Steps(list[ObservedStep]):
    """The steps of all envs in the order of time, with their fields as `[step]` arrays too."""

    def at(self, indices: Array) -> list[ObservedStep]:
        """Return the steps with these indices."""
        return [self[index] for index in indices.tolist()]

    def column(self, name: str, dtype: type = int) -> Array:
        """Return one field of every step."""
        return np.array([getattr(step, name) for step in self], dtype)

    def states(self, row_states: Array) -> Array:
        """Return the state that each step's action was chosen in, given the state of each row.

        That is what the policy read, or the observation itself where torch did not act.
        """
        states = np.full(len(self), UNKNOWN)
        for index, step in enumerate(self):
            if step.row >= 0:
                states[index] = row_states[step.row]
            elif step.before:
                states[index] = step.before.state
        return states

    def taken_before(self, time: int) -> int:
        """Return how many steps had been taken before a time."""
        return int(np.searchsorted(self.times, time))

    @cached_property
    def times(self) -> Array:
        return self.column("time")

    @cached_property
    def rows(self) -> Array:
        return self.column("row")

    @cached_property
    def env_indices(self) -> Array:
        return self.column("env_index")

    @cached_property
    def episodes(self) -> Array:
        return self.column("episode")

    @cached_property
    def terminated(self) -> Array:
        return self.column("terminated", bool)

    @cached_property
    def truncated(self) -> Array:
        return self.column("truncated", bool)

    @cached_property
    def is_idle(self) -> Array:
        return self.column("is_idle", bool)


def distinct_steps(index_arrays: Iterable[Array]) -> Array:
    """Return the steps in any of these arrays, each once and in order, and without -1."""
    # With a -1 added, there is always something to join, and the first result is always -1.
    return np.unique(np.concatenate([[-1], *index_arrays]))[1:]
