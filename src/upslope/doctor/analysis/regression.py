"""How well does one model of the returns explain the advantages that were measured?

A model predicts each row's return in two parts, R from the rewards and C from the critic, and a
baseline V. Scripts scale their rewards, and centre and scale their advantages. So within each group
of rows, such as a batch,

    A ≈ u R(γ, λ) + w (C(γ, λ) − V) + offset

The slopes u and w and the offset come from least squares. That leaves γ and λ, which Gauss-Newton
finds. A *row* is one measured advantage, and a *column* is one of the terms above, over all rows.
A group's *spare* rows are its degrees of freedom, and

    residual = sqrt(Σ errors² / Σ spare rows)

with each group's advantages scaled to a spread of 1. It is 0 for a perfect model, and about 1 for
one that explains nothing.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.least_squares import GroupedRegression, Solution, gauss_newton
from upslope.doctor.analysis.predictions import Prediction
from upslope.doctor.analysis.return_models import ReturnModel
from upslope.doctor.analysis.rollouts import Rollouts
from upslope.doctor.analysis.trace import Array

# Where Gauss-Newton starts: at the settings that scripts use most.
_GAMMA_STARTS = np.array([[0.99], [0.9], [0.5], [1.0]])
_GAMMA_LAMBDA_STARTS = np.array(
    [[0.99, 0.95], [0.99, 0.0], [0.9, 0.95], [0.9, 0.0], [0.95, 0.5], [0.5, 0.9]]
)
# γ or λ is recovered if moving it by this much multiplies the residual by that much.
_PROBE = 0.05
_SENSITIVE = 5
_LEAST_RESIDUAL = 1e-6
"""A residual is taken as at least this, where another is compared with it."""
_MIXED_SIGNS_RESIDUAL = 0.1
"""The least that is granted to a fit whose slopes change their sign. No script's do."""
_FEW_UNCENTRED = 0.1
"""A script that centres each group may still seem not to in this share of them."""


@dataclass(frozen=True)
class Fit:
    """How well one model explains the measured advantages, and with which numbers."""

    model: ReturnModel
    residual: float
    """The typical error, relative to the advantages' own spread."""
    tied: float
    """The residual if all groups must weigh rewards against values alike, as any script does."""
    rows: int
    """How many rows tested the model."""
    gamma: float | None
    """None if it makes no difference, or the fit is too rough to tell."""
    lam: float | None
    """The same, and None if the model has no λ."""
    negative: bool
    """Whether the advantages fall as the returns rise."""
    uses_critic: bool
    """Whether the fit needs the critic's values."""
    loose: bool
    """Whether each episode has an offset of its own, though its advantages are not centred. With
    constant rewards, that much freedom fits nearly anything."""
    scale: float = 1.0
    """What the script multiplies the rewards by, as far as a critic's values show it."""

    @property
    def myopic(self) -> bool:
        """Whether γ is so small that an action is credited with nothing that follows it."""
        return self.gamma is not None and self.gamma < thresholds.MYOPIC


def fit(rollouts: Rollouts, model: ReturnModel, prediction: Prediction) -> Fit | None:
    """Fit a model to the rows that it can predict. Returns None if they are too few to test it."""
    if prediction.known.sum() < thresholds.MIN_SPARE_ROWS:
        return None
    fitter = _Fitter(rollouts, model, prediction)
    if not fitter.has_enough_rows():
        return None
    return fitter.fit()


class _Groups(NamedTuple):
    """For each row, a number for the rows that share its slopes, and one for its offset."""

    slopes: Array
    offsets: Array


def _groups(rollouts: Rollouts, pooling: str, known: Array) -> _Groups:
    """Group the known rows as a script with this `pooling` would, to normalize its advantages."""
    batches = rollouts.batches[known]

    def within_batch(step_labels: Array) -> Array:
        label_count = len(rollouts.steps) + rollouts.ages.max() + 1
        return np.asarray(batches * label_count + step_labels[rollouts.positions[known]])

    match pooling:
        case "age":  # The baseline is the mean over episodes, at each step since their start.
            return _Groups(slopes=batches, offsets=within_batch(rollouts.ages))
        case "clock":  # It is the mean over envs, at each step since the rollout's start.
            clock = np.arange(len(rollouts.steps)) - rollouts.env_indices
            return _Groups(slopes=batches, offsets=within_batch(clock))
        case "age scaled":
            groups = within_batch(rollouts.ages)
        case "episode":
            groups = within_batch(rollouts.runs)
        case "env":
            groups = within_batch(rollouts.env_indices)
        case "update":  # The gradients of several batches are added up before a step.
            groups = rollouts.versions[known]
        case "mean" | "sum":  # Nothing is normalized, and the loss is a mean or a sum.
            groups = np.zeros_like(batches)
        case _:
            groups = batches
    return _Groups(slopes=groups, offsets=groups)


class _Fitter:
    """Fits one model. A *point* is `[γ]`, or `[γ, λ]` for a model with traces."""

    def __init__(self, rollouts: Rollouts, model: ReturnModel, prediction: Prediction) -> None:
        """Set up the regression of the known rows, and count how many of them are spare."""
        self._rollouts = rollouts
        self._model = model
        self._prediction = prediction
        self._has_critic = bool(rollouts.values[model.values].left.any())
        self._is_shuffled = model.order == "shuffled"
        self._starts = _GAMMA_LAMBDA_STARTS if model.traces == "λ" else _GAMMA_STARTS
        self._log_probs = rollouts.log_probs[prediction.known]

        advantages = rollouts.advantages[prediction.known]
        if model.pooling == "mean":
            advantages = advantages * rollouts.sizes[prediction.known]
        if model.factor == "probability":
            advantages = advantages / np.exp(self._log_probs)
        groups = _groups(rollouts, model.pooling, prediction.known)
        self._regression = GroupedRegression(
            advantages, groups.slopes, groups.offsets, is_shuffled=self._is_shuffled
        )

        num_columns = len(self._columns(self._starts[0]))
        # A shuffled model merges two columns. It fits a correct order too, so it must not be
        # testable on rows too few for the correct model, which could then not rule it out.
        if self._is_shuffled and self._has_critic:
            num_columns += 1
        self._spare_rows = self._regression.spare_rows(num_columns)  # [group]
        self._is_tested = self._spare_rows > 0
        self._tested_rows = int(self._regression.sizes[self._is_tested].sum())

    def has_enough_rows(self) -> bool:
        """Tell whether enough rows are spare for a good fit to prove something."""
        needed = max(
            thresholds.MIN_SPARE_ROWS + self._starts.shape[1],
            thresholds.MIN_SPARE_SHARE * self._tested_rows,
        )
        return bool(self._spare_rows.sum() >= needed)

    def fit(self) -> Fit:
        """Find the best γ and λ, and judge the fit that they give."""
        point = gauss_newton(self._errors, self._starts)
        columns = self._columns(point)
        solution = self._regression.solve(columns)
        residual = self._residual(solution.residuals)
        if residual < thresholds.EXACT and self._fits_vacuously(point, columns, residual):
            residual = 1.0

        uses_critic = False
        if self._has_critic and not self._is_shuffled:
            uses_critic = self._needs_column(1, columns, residual)
        tied = residual
        reward_scale = 1.0
        if uses_critic and self._model.columns != "whole":
            reward_scale = self._reward_scale(solution)
            tied_solution = self._solve_tied(columns, reward_scale)
            tied = max(residual, self._residual(tied_solution.residuals))
            if tied < thresholds.EXACT:
                solution = tied_solution

        falls = solution.slopes[0, self._is_tested] < 0
        falling_share = np.average(falls, weights=self._spare_rows[self._is_tested])
        if 1 - thresholds.ONE_SIGN < falling_share <= thresholds.ONE_SIGN and not uses_critic:
            residual = tied = max(tied, _MIXED_SIGNS_RESIDUAL)
        is_uncentred = self._regression.uncentred_share > _FEW_UNCENTRED
        return Fit(
            model=self._model,
            residual=residual,
            tied=tied,
            rows=self._tested_rows,
            gamma=self._recovered(point, 0, residual),
            lam=self._recovered(point, 1, residual),
            negative=bool(falling_share > thresholds.ONE_SIGN),
            uses_critic=uses_critic,
            loose=is_uncentred and self._model.pooling in ("episode", "env"),
            scale=reward_scale,
        )

    def _columns(self, point: Array) -> list[Array]:
        """Return the columns at a point. The rewards are in the first, and V in any second."""
        gamma = point[0]
        lam = point[1] if len(point) > 1 else 1
        from_rewards, from_critic = self._prediction.parts(gamma, lam)
        baseline = self._prediction.baseline
        if self._model.columns == "whole":  # The return is normalized before V is subtracted.
            columns = [from_rewards + from_critic, -baseline]
        else:
            columns = [from_rewards, from_critic - baseline]
        if self._is_shuffled:  # Two columns could not each be sorted, and still be added up.
            columns = [columns[0] + columns[1]]
        if not self._has_critic:
            columns = columns[:1]
        scale = self._prediction.scale(gamma)
        columns = [column * scale for column in columns]
        if self._model.columns == "sampled entropy":
            # An entropy that is estimated from the action taken changes the weight on log π: by a
            # multiple of log π, or if the term is π log π, by one of π (1 + log π).
            columns += [self._log_probs, np.exp(self._log_probs) * (1 + self._log_probs)]
        return columns

    def _errors(self, point: Array) -> Array:
        """Return what the best slopes and offsets at a point leave of each row's advantage."""
        return self._regression.solve(self._columns(point)).residuals

    def _residual(self, errors: Array) -> float:
        """Return sqrt(Σ errors² / Σ spare rows), or 1 if that is not a number."""
        return float(np.nan_to_num(np.sqrt(errors @ errors / self._spare_rows.sum()), nan=1))

    def _needs_column(self, index: int, columns: list[Array], residual: float) -> bool:
        """Tell whether the fit is far worse without one of its columns."""
        without = self._regression.solve(columns[:index] + columns[index + 1 :])
        least_if_needed = thresholds.NEEDED * max(residual, _LEAST_RESIDUAL)
        return self._residual(without.residuals) > least_if_needed

    def _varies(self, column: Array) -> bool:
        """Tell whether the offsets leave anything of a column."""
        largest_left = np.abs(self._regression.centred(column)).max()
        return bool(largest_left > thresholds.EXACT * np.abs(column).max())

    def _fits_vacuously(self, point: Array, columns: list[Array], residual: float) -> bool:
        """Tell whether an exact fit has not really tested the model's returns."""
        model = self._model
        if model.sums == "whole episode":
            parts = self._prediction.parts(point[0], 1)
            if not self._varies(parts.from_rewards) and not self._varies(parts.from_critic):
                return True  # The offsets absorb them whole.
        if model.rewards == "none":  # That says something only if there was a reward to miss.
            rewards = self._rollouts.rewards[self._rollouts.positions[self._prediction.known]]
            return not (self._has_critic and self._varies(rewards))
        if model.rewards == "env" and not self._varies(columns[0]):
            return False  # A constant reward is rightly absorbed.
        # With a constant reward, nearly any sum of rewards fits if its slope may be zero.
        return not self._needs_column(0, columns, residual)

    def _reward_scale(self, solution: Solution) -> float:
        """Return the median of u / w over the groups, without its sign, or 1 if none has one."""
        slopes = solution.slopes[:, self._is_tested]
        ratios = slopes[0] / slopes[1]
        ratios = ratios[np.isfinite(ratios) & (ratios != 0)]
        if not len(ratios):
            return 1.0
        return abs(float(np.median(ratios)))

    def _solve_tied(self, columns: list[Array], reward_scale: float) -> Solution:
        """Fit again with u / w fixed in all groups: at this scale or at 1, whichever is better."""
        solutions = []
        for scale in (reward_scale, 1):
            advantages = scale * columns[0] + columns[1]
            solutions.append(self._regression.solve([advantages, *columns[2:]]))
        return min(solutions, key=lambda solution: self._residual(solution.residuals))

    def _recovered(self, point: Array, index: int, residual: float) -> float | None:
        """Return γ (index 0) or λ (index 1), or None unless the data pin it down."""
        if index >= len(point) or residual > thresholds.ROUGH:
            return None
        moved = point.copy()
        moved[index] += _PROBE if point[index] < 0.5 else -_PROBE
        if self._residual(self._errors(moved)) > _SENSITIVE * max(residual, _LEAST_RESIDUAL):
            return float(point[index])
        return None
