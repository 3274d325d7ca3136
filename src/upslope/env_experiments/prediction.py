"""Measures how well an env's observation predicts one of its variables.

Two kinds of model are fitted on half of the episodes: ridge regression, and the nearest neighbour.
Each is scored on the other half, by the share of the variance that it predicts:

    score = 1 − mean((target − guess)²) / mean(target²)

Both the observations and the targets are standardized first, so the targets' mean is zero.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..portable.spaces import Array
from .episode import PlayedEpisode
from .variables import Value, Variable

_MAX_SAMPLES = 700
_MAX_CATEGORIES = 48
_MAX_SEARCHED_COLUMNS = 48
"""With more, the nearest neighbour uses them all, and does not search for the few that matter."""
_MAX_CHOSEN_COLUMNS = 4
_RIDGE_PER_COLUMN = 1e-3


class _Samples(NamedTuple):
    """Moments of play. The three lists go side by side."""

    observations: list[Array]
    values: list[Value]
    """Of the variable, at the time of each observation."""
    is_for_fitting: list[bool]


def predicted_share(episodes: list[PlayedEpisode], variable: Variable) -> float:
    """Return the best score of any model, from 0 to 1. The episodes have recorded the variable."""
    samples = _draw_samples(episodes, variable)
    inputs = _standardized(np.array(samples.observations, float))
    targets = _standardized(_as_table(samples.values))
    is_for_fitting = np.array(samples.is_for_fitting)
    if not inputs.size or not targets.size:  # The observation or the variable is constant.
        return 0.0
    if is_for_fitting.all() or not is_for_fitting.any():
        return 0.0

    models = _Models(inputs, targets, is_for_fitting)
    all_columns = list(range(inputs.shape[1]))
    scores = [models.score_ridge(), models.score_neighbour(all_columns)]
    if len(all_columns) <= _MAX_SEARCHED_COLUMNS:
        scores += _scores_with_few_columns(models, all_columns)
    return max(0.0, *scores)


def _draw_samples(episodes: list[PlayedEpisode], variable: Variable) -> _Samples:
    """Pick moments at random, other than endings. Every second episode is for fitting."""
    rng = np.random.default_rng(0)
    observation_size = episodes[0].observations[0].size
    moments = []
    for number, episode in enumerate(episodes):
        for time in rng.permutation(episode.num_live_values):
            value = episode.value(variable, time)
            observation = episode.observations[time]
            if value is not None and observation.size == observation_size:
                moments.append((observation, value, number))

    samples = _Samples([], [], [])
    for index in rng.permutation(len(moments))[:_MAX_SAMPLES]:
        observation, value, episode_number = moments[index]
        samples.observations.append(observation)
        samples.values.append(value)
        samples.is_for_fitting.append(episode_number % 2 == 0)
    return samples


class _Models:
    """Scores fits from `inputs`, `[sample, column]`, to `targets`, `[sample, number]`."""

    def __init__(self, inputs: Array, targets: Array, is_for_fitting: Array) -> None:
        self._inputs = inputs
        self._targets = targets
        self._fit_rows = np.flatnonzero(is_for_fitting)
        self._test_rows = np.flatnonzero(~is_for_fitting)

    def score_ridge(self) -> float:
        """Score a linear fit, in its kernel form, which stays small even for images.

        With K = X Xᵀ + 1, the guesses are K[test, fit] (K[fit, fit] + λI)⁻¹ Y[fit].
        """
        fit_rows = self._fit_rows
        kernel = self._inputs @ self._inputs[fit_rows].T + 1  # `[sample, fitted sample]`
        num_columns = self._inputs.shape[1]
        penalty = _RIDGE_PER_COLUMN * num_columns * np.eye(len(fit_rows))
        weights = np.linalg.solve(kernel[fit_rows] + penalty, self._targets[fit_rows])
        return self._score(kernel[self._test_rows] @ weights)

    def score_neighbour(self, columns: list[int]) -> float:
        """Score guessing the target of the fitted sample that is nearest in these columns."""
        fitted = self._inputs[self._fit_rows][:, columns]
        tested = self._inputs[self._test_rows][:, columns]
        # |a − b|² = |a|² − 2 a·b + |b|², and the tested sample's own term changes no ranking.
        distances = (fitted**2).sum(axis=1) - 2 * tested @ fitted.T
        nearest = distances.argmin(axis=1)  # For each tested sample, a fitted one.
        return self._score(self._targets[self._fit_rows][nearest])

    def _score(self, guesses: Array) -> float:
        targets = self._targets[self._test_rows]
        return float(1 - np.mean((targets - guesses) ** 2) / np.mean(targets**2))


def _scores_with_few_columns(models: _Models, all_columns: list[int]) -> list[float]:
    """Score the nearest neighbour on one column, then two, and so on, adding the best each time.

    With all the columns, those that have nothing to do with the target may decide who is nearest.
    """
    chosen: list[int] = []
    scores = []
    for _ in range(min(_MAX_CHOSEN_COLUMNS, len(all_columns))):
        candidates = []
        for column in all_columns:
            if column not in chosen:
                candidates.append((models.score_neighbour([*chosen, column]), column))
        best_score, best_column = max(candidates)
        chosen.append(best_column)
        scores.append(best_score)
    return scores


def _as_table(values: list[Value]) -> Array:
    """Return `[sample, number]`. Values that are not numbers of one shape are coded one-hot."""
    with suppress(TypeError, ValueError):
        return np.array([value.copy for value in values], float).reshape(len(values), -1)
    one_hot = np.zeros((len(values), _MAX_CATEGORIES))
    column_by_key: dict[Any, int] = {}
    for row, value in enumerate(values):
        column = column_by_key.setdefault(value.key, len(column_by_key))
        if column < _MAX_CATEGORIES:
            one_hot[row, column] = 1
    return one_hot[:, : len(column_by_key)]


def _standardized(table: Array) -> Array:
    """Drop a table's constant columns, and give the others a mean of 0 and a deviation of 1."""
    table = np.nan_to_num(table, posinf=0, neginf=0)
    table = table[:, table.max(axis=0) > table.min(axis=0)]
    return (table - table.mean(axis=0)) / table.std(axis=0)
