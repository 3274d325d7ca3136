"""Finds the variables of an env that decide its rewards or endings, and are not in its observation.

A variable is *pinned* by setting it again after every line of `reset`. The episode then starts as
if `reset` had chosen that value, and all that `reset` computes from it follows.
"""

from __future__ import annotations

import functools
from contextlib import suppress
from types import FrameType
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from . import thresholds
from .episode import PlayedEpisode, same
from .prediction import predicted_share
from .subject import Subject, TraceRequest
from .survey import SHORT_EPISODE, Survey
from .variables import Value, Variable

TRIALS = 10
_MAX_TRIALS_SHOWN = round((1 - thresholds.HIDDEN) * TRIALS)
"""Once the observation has shown a variable in more trials than this, it cannot be hidden."""
_MAX_STEPS_WITHOUT_EFFECT = TRIALS * SHORT_EPISODE / 3
_EPISODES_TO_TAKE_VALUES_FROM = 4 * TRIALS
_MAX_LINES_OF_RESET = 20_000


class Hidden(NamedTuple):
    """A variable that matters, and that the observation does not show."""

    variable: Variable
    unchanged: int
    """The trials in which another value left the first observation as it was."""
    trials: int
    predicted: float
    """The share of its variance that the observation predicts."""
    episode: PlayedEpisode
    time: int
    """The first step of that episode whose outcome another value changed."""
    changes_reward: bool
    """If False, it changed the ending."""


class _Effect(NamedTuple):
    """An episode, its replay with a variable pinned, and the step at which their outcomes part."""

    episode: PlayedEpisode
    pinned: PlayedEpisode
    time: int


def play_pinned(
    subject: Subject,
    seed: int,
    variable: Variable,
    value: Value,
    *,
    steps: int,
    record: Sequence[Variable] = (),
) -> PlayedEpisode:
    """Play an episode whose `reset` is made to give a variable this value."""
    lines_run = 0

    def pin(_frame: FrameType, _event: str) -> None:
        nonlocal lines_run
        lines_run += 1
        if lines_run > _MAX_LINES_OF_RESET:
            raise RuntimeError("`reset` redraws the attribute until it has another value.")
        # `read` returns `value` itself if the variable equals it, and None if it does not exist.
        current = variable.read(previous=value)
        if current is not None and current is not value:
            with suppress(Exception):  # Its container is not yet built.
                variable.set(value.copy)

    trace_reset = TraceRequest(time=0, on_event=pin)
    return subject.play(seed, steps=steps, record=record, watch=trace_reset)


def with_elements(variables: list[Variable]) -> list[Variable]:
    """List the variables, each followed by its elements if it is a short sequence of numbers."""
    expanded = []
    for variable in variables:
        expanded.append(variable)
        expanded += variable.elements
    return expanded


@functools.lru_cache(maxsize=1)
def hidden_variables(survey: Survey) -> list[Hidden]:
    """Find the variables that vary between episodes, change an outcome, and are not observed."""
    hidden: dict[Variable, Hidden] = {}
    for variable in with_elements(survey.variables):
        if variable.whole in hidden or survey.is_clock(variable):
            continue
        evidence = _evidence_that_hidden(survey, variable)
        if evidence is not None:
            hidden[variable] = evidence
    return list(hidden.values())


def _evidence_that_hidden(survey: Survey, variable: Variable) -> Hidden | None:
    """Test that a variable is unseen at the start, that it matters, and that no fit finds it."""
    starts_unchanged = _compare_pinned_starts(survey, variable)
    trials = len(starts_unchanged)
    unchanged = sum(starts_unchanged)
    if trials < thresholds.MIN_TRIALS or unchanged < thresholds.HIDDEN * trials:
        return None
    if _is_noise_drawn_ahead(survey, variable):
        return None
    effect = _find_effect(survey, variable)
    if effect is None:
        return None

    episode, pinned, time = effect
    limit = thresholds.PREDICTED
    # If the first step wipes out the pinned value, then each step computes the variable anew.
    went_past_first_step = len(pinned.values) > 2  # The values after `reset` and two steps.
    is_recomputed = went_past_first_step and pinned.key(variable, 1) == episode.key(variable, 1)
    if is_recomputed:
        is_element = variable.index is not None
        if is_element or not _varies_at_reset(survey, variable):
            return None  # It is bookkeeping, such as an item of a queue, or the last action.
        limit = thresholds.PREDICTED_IF_RECOMPUTED
    predicted = predicted_share(survey.starts, variable)
    if predicted >= limit:
        return None
    reward_index = time - 1  # The first step has time 1.
    changes_reward = episode.rewards[reward_index] != pinned.rewards[reward_index]
    return Hidden(variable, unchanged, trials, predicted, episode, time, changes_reward)


def _compare_pinned_starts(survey: Survey, variable: Variable) -> list[bool]:
    """Pin a variable at other values. For each trial, say whether the start looked the same."""
    starts_unchanged = []
    for episode, value in _with_other_values(survey, variable, survey.starts[:TRIALS]):
        pinned = play_pinned(survey.subject, episode.seed, variable, value, steps=0)
        if not pinned.error:
            starts_unchanged.append(_start_alike(pinned, episode))
        if starts_unchanged.count(False) > _MAX_TRIALS_SHOWN:
            break
    return starts_unchanged


def _start_alike(episode: PlayedEpisode, other: PlayedEpisode) -> bool:
    """Return whether two episodes start with the same observation and the same mask."""
    if not same(episode.observations[0], other.observations[0]):
        return False
    if episode.first_mask is None or other.first_mask is None:
        return episode.first_mask is other.first_mask
    return same(episode.first_mask, other.first_mask)


def _with_other_values(
    survey: Survey, variable: Variable, episodes: list[PlayedEpisode]
) -> Iterator[tuple[PlayedEpisode, Value]]:
    """Yield each episode with a random value of the variable, other than the one it starts with."""
    values = _values_taken(survey, variable)
    rng = np.random.default_rng(0)
    for episode in episodes:
        if not episode.values:
            continue
        starting_key = episode.key(variable, 0)
        other_values = [value for value in values if value.key != starting_key]
        if starting_key is not None and other_values:
            yield episode, other_values[rng.integers(len(other_values))]


def _values_taken(survey: Survey, variable: Variable) -> list[Value]:
    """List a variable's distinct values at the start, the middle and near the end of episodes."""
    count = _EPISODES_TO_TAKE_VALUES_FROM
    value_by_key: dict[Any, Value] = {}
    for episode in survey.recorded[:count] + survey.openings[:count]:
        if not episode.num_live_values:
            continue
        last_time = episode.num_live_values - 1
        for time in {0, last_time // 2, last_time}:
            value = episode.value(variable, time)
            if value is not None:
                value_by_key.setdefault(value.key, value)
    return list(value_by_key.values())


def _find_effect(survey: Survey, variable: Variable) -> _Effect | None:
    """Replay episodes with a variable pinned, to see whether that changes a reward or the ending.

    It must do so in two episodes. The first of those is returned.
    """
    rewards = []
    for episode in survey.recorded:
        rewards += episode.rewards
    noticeable_change = thresholds.MATERIAL_REWARD * float(np.std(rewards))
    lengths = {len(episode) for episode in survey.random if episode.ended}
    ends_only_at_time_limit = len(lengths) == 1
    # A reward may be `worth - last_worth`, where `reset` always gives both the same start. Pinning
    # only one of the two then upsets the first reward, although nothing is hidden.
    first_reward_counts = _varies_at_reset(survey, variable)

    most_varied_first = sorted(survey.recorded, key=_count_distinct_rewards, reverse=True)
    episodes = (most_varied_first * TRIALS)[:TRIALS]  # They are repeated if there are too few.
    effects = []
    steps_played = 0
    for episode, value in _with_other_values(survey, variable, episodes):
        record = [variable.whole]
        pinned = play_pinned(
            survey.subject, episode.seed, variable, value, steps=SHORT_EPISODE, record=record
        )
        steps_played += len(pinned)
        if pinned.error or not _start_alike(pinned, episode):
            continue
        time = _first_reward_change(episode, pinned, noticeable_change, first_reward_counts)
        if time is None and not ends_only_at_time_limit:
            time = _first_ending_change(episode, pinned)
        if time is not None:
            effects.append(_Effect(episode, pinned, time))
        if len(effects) == 2:
            return effects[0]
        if not effects and steps_played > _MAX_STEPS_WITHOUT_EFFECT:
            break
    return None


def _count_distinct_rewards(episode: PlayedEpisode) -> int:
    return len(set(episode.rewards[:SHORT_EPISODE]))


def _first_reward_change(
    episode: PlayedEpisode, other: PlayedEpisode, noticeable: float, first_reward_counts: bool
) -> int | None:
    """Return the first step, from 1, at which two episodes' rewards differ noticeably."""
    steps = min(len(episode), len(other))
    gaps = np.abs(np.subtract(other.rewards[:steps], episode.rewards[:steps]))
    if steps > 1 and not first_reward_counts:
        gaps[0] = 0
    if gaps.max(initial=0) > noticeable:
        return int(np.argmax(gaps > noticeable)) + 1
    return None


def _first_ending_change(episode: PlayedEpisode, other: PlayedEpisode) -> int | None:
    """Return the step at which just one of two episodes terminates, if there is such a step."""
    steps = min(len(episode), len(other))
    episode_terminates = episode.terminated and len(episode) == steps
    other_terminates = other.terminated and len(other) == steps
    if episode_terminates == other_terminates:
        return None
    return steps


def _varies_at_reset(survey: Survey, variable: Variable) -> bool:
    return len({episode.key(variable, 0) for episode in survey.starts}) > 1


def _is_noise_drawn_ahead(survey: Survey, variable: Variable) -> bool:
    """Return whether a variable is a sequence as long as an episode, such as a shuffled deck."""
    value = survey.recorded[0].value(variable, 0)
    if value is None or not isinstance(value.copy, (list, tuple, np.ndarray)):
        return False
    if getattr(value.copy, "ndim", 1) == 0:
        return False
    usual_length = np.median([len(episode) for episode in survey.recorded])
    return bool(len(value.copy) > thresholds.NOISE_LENGTH and len(value.copy) >= usual_length)
