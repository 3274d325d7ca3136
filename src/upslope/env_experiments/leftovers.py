"""What one episode leaves behind in the env, and whether that alters the next."""

from __future__ import annotations

import functools
from typing import NamedTuple

from .subject import Episode
from .survey import SHORT_EPISODE, Survey, key_of
from .variables import Value, Variable

_TRIALS = 6


class Leftover(NamedTuple):
    variable: Variable
    survives: bool
    """False if `reset` sets it, but only after it has made the observation from it."""
    control: Episode
    altered: Episode
    """The same episode, on a new env that was first given the value."""


@functools.lru_cache(maxsize=1)
def leftovers(survey: Survey) -> list[Leftover]:
    """Those that shorten the next episode most come first."""
    found = filter(None, (_leftover(survey, variable) for variable in survey.stepped))
    return sorted(found, key=lambda each: len(each.altered) / max(len(each.control), 1))


def _leftover(survey: Survey, variable: Variable) -> Leftover | None:
    values = {}
    for episode in [*survey.consecutive[-1:], *survey.recorded]:
        value = episode.value(variable, -1) if episode.values else None
        first = survey.recorded[0] if episode in survey.consecutive[-1:] else episode
        if value is not None and value.key != key_of(first, variable, 0):
            values[value.key] = value
    controls = [each for each in survey.recorded if each.rewards] * _TRIALS
    for control, value in zip(controls[:_TRIALS], list(values.values()) * _TRIALS):
        start = _play_after(survey, control, variable, value, steps=0)
        if start.error:
            return None
        survives = key_of(start, variable, 0) != key_of(control, variable, 0)
        if not survives and start.matches(control):
            return None
        altered = _play_after(survey, control, variable, value, steps=SHORT_EPISODE)
        if altered.error or not altered.matches(control):
            return Leftover(variable, survives, control, altered)
    return None


def _play_after(
    survey: Survey, control: Episode, variable: Variable, value: Value, steps: int
) -> Episode:
    def leave() -> None:
        variable.set(value.copy)

    return survey.subject.play(control.seed, steps=steps, record=[variable], before=leave)
