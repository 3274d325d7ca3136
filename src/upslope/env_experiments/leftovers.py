"""Finds what one episode leaves behind in the env that alters the next.

The experiment gives a new env one variable as an episode left it, and then resets it. It compares
what follows with a *control*: the same seed and actions on a new env that was given nothing.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from .episode import PlayedEpisode
from .survey import SHORT_EPISODE, Survey
from .variables import Value, Variable

_TRIALS = 6


class Leftover(NamedTuple):
    """A variable whose value from the last episode alters the next."""

    variable: Variable
    survives: bool
    """False if `reset` sets it, but only after it has made the observation from it."""
    control: PlayedEpisode
    altered: PlayedEpisode
    """The same episode, on a new env that was first given the value."""


@functools.lru_cache(maxsize=1)
def leftovers(survey: Survey) -> list[Leftover]:
    """Try each variable that `step` changes. Those that shorten the episode most come first."""
    results = []
    for variable in survey.stepped:
        leftover = _try_leaving(survey, variable)
        if leftover is not None:
            results.append(leftover)
    return sorted(results, key=_relative_length)


def survivors_of_reset(survey: Survey) -> list[Variable]:
    """List the variables that `reset` does not set, and whose old value alters the next episode."""
    return [leftover.variable for leftover in leftovers(survey) if leftover.survives]


def _relative_length(leftover: Leftover) -> float:
    return len(leftover.altered) / max(len(leftover.control), 1)


def _try_leaving(survey: Survey, variable: Variable) -> Leftover | None:
    """Give a variable values that episodes ended with, until one of them alters an episode."""
    controls = itertools.cycle([episode for episode in survey.recorded if episode.rewards])
    final_values = itertools.cycle(_final_values(survey, variable))
    for control, value in itertools.islice(zip(controls, final_values), _TRIALS):
        start = _play_after_setting(survey, control.seed, variable, value, steps=0)
        if start.error:
            return None
        survives = start.key(variable, 0) != control.key(variable, 0)
        if not survives and start.matches(control):
            return None  # `reset` sets it properly.
        altered = _play_after_setting(survey, control.seed, variable, value, steps=SHORT_EPISODE)
        if altered.error or not altered.matches(control):
            return Leftover(variable, survives, control, altered)
    return None


def _final_values(survey: Survey, variable: Variable) -> list[Value]:
    """List the distinct values that episodes ended with, unless a new env starts with the same."""
    # Each episode is paired with one that shows how a new env starts. A recorded episode shows that
    # itself. The last consecutive one does not, since it started from what earlier ones left.
    pairs = []
    if survey.consecutive:
        pairs.append((survey.consecutive[-1], survey.recorded[0]))
    for episode in survey.recorded:
        pairs.append((episode, episode))
    value_by_key = {}
    for episode, on_new_env in pairs:
        if not episode.values:
            continue
        value = episode.value(variable, time=-1)
        if value is not None and value.key != on_new_env.key(variable, 0):
            value_by_key[value.key] = value
    return list(value_by_key.values())


def _play_after_setting(
    survey: Survey, seed: int, variable: Variable, value: Value, steps: int
) -> PlayedEpisode:
    """Play an episode on a new env whose variable is given this value just before `reset`."""
    leave_value = functools.partial(variable.set, value.copy)
    return survey.subject.play(seed, steps=steps, record=[variable], before=leave_value)
