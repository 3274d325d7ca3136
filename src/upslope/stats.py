"""The difference between paired scores, with its confidence interval."""

import math
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import numpy as np
from pydantic import BaseModel

from upslope.text import figure

CONFIDENCE = 0.95
_NEWTON_STEPS = 12
"""Enough for one degree of freedom, whose quantile of 12.7 is the farthest from 0."""


def student_quantile(freedom: float) -> float:
    """Return the t for which Student's distribution has 95% of its mass between −t and t.

    With n degrees of freedom, which is at least 1 and need not be whole, its density is

        f(x) = Γ((n + 1) / 2) / (Γ(n / 2) sqrt(n π)) × (1 + x² / n) ^ (−(n + 1) / 2)

    Newton's method solves ∫₀ᵗ f = 0.475. That integral is concave in t, so the steps rise to the
    answer from 0. SciPy has this function, and would add 140 MB to every install.
    """
    log_scale = math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)
    log_scale -= math.log(freedom * math.pi) / 2

    def density(x: Any) -> Any:
        return np.exp(log_scale - (freedom + 1) / 2 * np.log1p(x**2 / freedom))

    nodes, weights = _quadrature()
    quantile = 0.0
    for _ in range(_NEWTON_STEPS):
        mass = quantile / 2 * (weights @ density(quantile * (nodes + 1) / 2))
        quantile += (CONFIDENCE / 2 - mass) / density(quantile)
    return float(quantile)


@cache
def _quadrature() -> tuple[Any, Any]:
    """Return the nodes and weights that integrate a smooth function from −1 to 1."""
    return np.polynomial.legendre.leggauss(48)


class Difference(BaseModel, frozen=True, allow_inf_nan=False):
    """Over the `pairs` of scores in which both are defined."""

    policy: float
    baseline: float
    mean: float
    """The policy's minus the baseline's."""
    interval: tuple[float, float] | None
    """Student's, at 95%. None for a single pair."""
    pairs: int
    """The distinct ones."""

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)

    def __str__(self) -> str:
        text = f"{'+' * (self.mean > 0)}{figure(self.mean)}"
        if self.interval is None:
            return f"{text}, with no interval from one pair"
        return f"{text}, 95% interval {figure(self.interval[0])} to {figure(self.interval[1])}"


def paired_difference(
    policy: Sequence[float], baseline: Sequence[float], labels: Sequence[Hashable] | None = None
) -> Difference | None:
    """Compare paired scores. Returns None if no pair has two numbers of a usable size.

    Pairs with the same label repeat each other. They all count in the mean, and as one sample in
    its error. With d for the N differences, and g for the n labels, that error is

        sqrt(n / (n − 1) × Σ_g (Σ_{i in g} (d_i − mean))²) / N

    which is the usual s / sqrt(n) if no pair is repeated (Liang and Zeger, 1986).
    """
    scores = np.array([policy, baseline], float)
    defined = np.flatnonzero((abs(scores) < 1e150).all(axis=0))
    if len(defined) == 0:
        return None
    ours, theirs = scores[:, defined]
    mean = float(np.mean(ours - theirs))
    residuals: dict[Hashable, float] = {}
    for index, residual in zip(defined.tolist(), (ours - theirs - mean).tolist(), strict=True):
        label = index if labels is None else labels[index]
        residuals[label] = residuals.get(label, 0.0) + residual
    pairs = len(residuals)
    interval = None
    if pairs > 1:
        error = math.sqrt(pairs / (pairs - 1)) * math.hypot(*residuals.values()) / len(defined)
        margin = student_quantile(pairs - 1) * error
        interval = mean - margin, mean + margin
    return Difference(
        policy=ours.mean(), baseline=theirs.mean(), mean=mean, interval=interval, pairs=pairs
    )


def can_recur_by_chance(score: float) -> bool:
    """Say whether a score is a round number, such as a count or a few fixed rewards add up to.
    One with many digits comes twice only if the same episode was played twice."""
    is_whole = math.isfinite(score) and abs(score - round(score)) < 1e-9 * abs(score)
    return is_whole or math.isclose(score, float(f"{score:.4g}"), rel_tol=1e-6)


def score_labels(*sides: Sequence[float]) -> list[Hashable]:
    """Label single or paired scores, so that repeats which are no chance share a label."""
    labels: list[Hashable] = []
    for index, scores in enumerate(zip(*sides, strict=True)):
        labels.append(index if all(map(can_recur_by_chance, scores)) else scores)
    return labels
