"""Whether an attribute shows in the observation, and whether one that does not matters.

An attribute is *pinned* by setting it again after every line of `reset`. The episode then starts as
if `reset` had chosen that value, and all that `reset` computes from it follows.
"""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import Any, Iterator, NamedTuple

import numpy as np

from . import thresholds
from .spaces import Array
from .subject import Episode, Subject, same
from .survey import SHORT_EPISODE, Survey, key_of
from .variables import Value, Variable

TRIALS = 10
_MAX_LINES = 20_000
_MAX_SAMPLES = 700
_MAX_FEATURES = 48
"""With more, the nearest neighbour uses them all, and does not search for the few that matter."""


class Hidden(NamedTuple):
    variable: Variable
    unchanged: int
    """The trials in which another value left the first observation as it was."""
    trials: int
    predicted: float
    episode: Episode
    time: int
    """The first step of that episode whose outcome another value changed."""
    changes_reward: bool


def play_pinned(
    subject: Subject, seed: int, variable: Variable, value: Value, **options: Any
) -> Episode:
    lines = 0

    def pin(*_: Any) -> None:
        nonlocal lines
        lines += 1
        if lines > _MAX_LINES:
            raise RuntimeError("`reset` redraws the attribute until it has another value.")
        now = variable.read(value)
        if now is not None and now is not value:
            with suppress(Exception):  # Its container is not yet built.
                variable.set(value.copy)

    return subject.play(seed, watch=(0, pin), **options)


def with_elements(variables: list[Variable]) -> list[Variable]:
    return [each for whole in variables for each in (whole, *whole.elements)]


def shows(one: Episode, other: Episode) -> bool:
    """Whether two episodes start with different observations or masks."""
    masks = [() if e.first_mask is None else e.first_mask for e in (one, other)]
    return not (same(one.observations[0], other.observations[0]) and same(*masks))


@functools.lru_cache(maxsize=1)
def hidden_variables(survey: Survey) -> list[Hidden]:
    """Those that vary between episodes, change an outcome, and are not in the observation."""
    found: list[Hidden] = []
    for variable in with_elements(survey.variables):
        if variable.whole in (each.variable for each in found) or survey.is_clock(variable):
            continue
        unchanged, trials = _pinned_starts(survey, variable)
        if trials < thresholds.MIN_TRIALS or unchanged < thresholds.HIDDEN * trials:
            continue
        effect = None if _is_noise(survey, variable) else _effect(survey, variable)
        if effect is None:
            continue
        episode, pinned, time = effect
        limit = thresholds.PREDICTED
        if len(pinned.values) > 2 and key_of(pinned, variable, 1) == key_of(episode, variable, 1):
            if variable.index is not None or not _varies_at_reset(survey, variable):
                continue  # Such as the last action, or a queue of what is to come.
            limit = thresholds.PREDICTED_IF_RECOMPUTED
        predicted = _predicted_share(survey, variable)
        if predicted < limit:
            pays = episode.rewards[time - 1] != pinned.rewards[time - 1]
            found.append(Hidden(variable, unchanged, trials, predicted, episode, time, pays))
    return found


def _other_values(
    survey: Survey, variable: Variable, episodes: list[Episode]
) -> Iterator[tuple[Episode, Value]]:
    """Each episode, with a value that the variable took in another, while that was going on."""
    values: dict[Any, Value] = {}
    for episode in survey.recorded[: 4 * TRIALS] + survey.openings[: 4 * TRIALS]:
        last = len(episode.values) - 1 - episode.ended
        for time in {0, last // 2, last} if last >= 0 else ():
            if (value := episode.value(variable, time)) is not None:
                values.setdefault(value.key, value)
    rng = np.random.default_rng(0)
    for episode in episodes:
        start = key_of(episode, variable, 0) if episode.values else None
        others = [value for key, value in values.items() if key != start]
        if start is not None and others:
            yield episode, others[rng.integers(len(others))]


def _pinned_starts(survey: Survey, variable: Variable) -> tuple[int, int]:
    """In how many trials another value left the first observation as it was, and the trials."""
    unchanged = trials = 0
    for episode, value in _other_values(survey, variable, survey.starts[:TRIALS]):
        pinned = play_pinned(survey.subject, episode.seed, variable, value, steps=0)
        if not pinned.error:
            trials += 1
            unchanged += not shows(pinned, episode)
        if trials - unchanged > (1 - thresholds.HIDDEN) * TRIALS + 0.5:
            break
    return unchanged, trials


def _effect(survey: Survey, variable: Variable) -> tuple[Episode, Episode, int] | None:
    """An episode, its pinned twin, and the step at which their outcomes part, if that is usual."""
    spread = float(np.std([r for episode in survey.recorded for r in episode.rewards]))
    lengths_vary = len({len(each) for each in survey.random if each.ended}) != 1
    eventful = sorted(survey.recorded, key=lambda e: -len(set(e.rewards[:SHORT_EPISODE])))
    varies_at_reset = _varies_at_reset(survey, variable)
    effects, steps = [], 0
    for episode, value in _other_values(survey, variable, (eventful * TRIALS)[:TRIALS]):
        options = {"steps": SHORT_EPISODE, "record": [variable.whole]}
        pinned = play_pinned(survey.subject, episode.seed, variable, value, **options)
        steps += len(pinned)
        if pinned.error or shows(pinned, episode):
            continue
        shared = min(len(pinned), len(episode))
        gaps = np.abs(np.subtract(pinned.rewards[:shared], episode.rewards[:shared]))
        if shared > 1 and not varies_at_reset:
            gaps[0] = 0  # Of a pair such as the worth and the last worth, only one was pinned.
        ends = [each.terminated and len(each) == shared for each in (episode, pinned)]
        if gaps.max(initial=0) > thresholds.MATERIAL_REWARD * spread:
            time = int(np.argmax(gaps > thresholds.MATERIAL_REWARD * spread)) + 1
            effects.append((episode, pinned, time))
        elif ends[0] != ends[1] and lengths_vary:  # Otherwise the ending is a time limit.
            effects.append((episode, pinned, shared))
        if len(effects) == 2:
            return effects[0]
        if not effects and steps > TRIALS * SHORT_EPISODE / 3:
            break
    return None


def _varies_at_reset(survey: Survey, variable: Variable) -> bool:
    return len({key_of(each, variable, 0) for each in survey.starts}) > 1


def _is_noise(survey: Survey, variable: Variable) -> bool:
    """A sequence that is drawn ahead, and used up as the episode goes on, such as a deck."""
    value = survey.recorded[0].value(variable, 0)
    if value is None or not isinstance(value.copy, (list, tuple, np.ndarray)):
        return False
    usual = np.median([len(each) for each in survey.recorded])
    length = len(value.copy) if getattr(value.copy, "ndim", 1) else 0
    return bool(length >= max(thresholds.NOISE_LENGTH + 1, usual))


def _predicted_share(survey: Survey, variable: Variable) -> float:
    """How much of its variance the observation predicts, in episodes that the fit has not seen."""
    episodes = survey.starts
    rng = np.random.default_rng(0)
    width = episodes[0].observations[0].size
    samples = [
        (episode.observations[time], value, number % 2 == 0)
        for number, episode in enumerate(episodes)
        for time in rng.permutation(max(len(episode.values) - episode.ended, 0))
        if (value := episode.value(variable, time)) and episode.observations[time].size == width
    ]
    chosen = [samples[index] for index in rng.permutation(len(samples))[:_MAX_SAMPLES]]
    observations, values, training = zip(*chosen)
    inputs, targets = _standardized(np.array(observations, float)), _standardized(_table(values))
    train, test = np.flatnonzero(training), np.flatnonzero(np.logical_not(training))
    if not (inputs.size and targets.size and len(train) and len(test)):
        return 0.0

    def score(guesses: Array) -> float:
        return float(1 - np.mean((targets[test] - guesses) ** 2) / np.mean(targets[test] ** 2))

    def by_neighbours(columns: list[int]) -> float:
        seen, unseen = inputs[train][:, columns], inputs[test][:, columns]
        distances = (seen**2).sum(axis=1) - 2 * unseen @ seen.T
        return score(targets[train][distances.argmin(axis=1)])

    kernel = inputs @ inputs[train].T + 1
    ridge = kernel[train] + 1e-3 * inputs.shape[1] * np.eye(len(train))
    everything = list(range(inputs.shape[1]))
    scores = [
        score(kernel[test] @ np.linalg.solve(ridge, targets[train])),
        by_neighbours(everything),
    ]
    columns: list[int] = []
    for _ in range(min(4, len(everything)) if len(everything) <= _MAX_FEATURES else 0):
        best, column = max(
            (by_neighbours([*columns, c]), c) for c in everything if c not in columns
        )
        columns.append(column)
        scores.append(best)
    return max(0.0, *scores)


def _table(values: tuple[Value, ...]) -> Array:
    """`[sample, number]`. Values that are not numbers of one shape are one-hot."""
    with suppress(TypeError, ValueError):
        return np.array([value.copy for value in values], float).reshape(len(values), -1)
    keys = list(dict.fromkeys(value.key for value in values))[:_MAX_FEATURES]
    return np.array([[value.key == key for key in keys] for value in values], float)


def _standardized(table: Array) -> Array:
    table = np.nan_to_num(table, posinf=0, neginf=0)
    table = table[:, table.max(axis=0) > table.min(axis=0)]
    return (table - table.mean(axis=0)) / table.std(axis=0)
