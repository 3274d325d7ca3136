"""Sampling, and each loss's gradient with respect to the network's outputs, derived by hand.

For one sample, with ρ = π(a|s) / π_old(a|s), the policy's loss and its gradient are

    L = −min(ρ A, clamp(ρ) A) − β H
    ∇L = −ρ A ∇log π(a|s) − β ∇H,    without the first term where the clamped side is the smaller

so a distribution supplies only ∇log π and ∇H. Every `*_gradient` kernel scales its gradients by
`share`, one over the batch's size, and adds its diagnostics to `totals`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from upslope.arrays import Array
from upslope.learners.fused.compiling import kernel

# Places in `totals`, in the order of `Diagnostics`.
_POLICY_LOSS, _VALUE_LOSS, _ENTROPY, _APPROX_KL, _CLIP_FRACTION = range(5)

_LOG_STD_LIMIT = 5.0
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


@kernel
def _surrogate(log_ratio: float, advantage: float, clip: float, totals: Array) -> float:
    """The derivative of one sample's clipped surrogate with respect to its log-probability."""
    ratio = math.exp(log_ratio)
    plain, clamped = ratio * advantage, min(max(ratio, 1 - clip), 1 + clip) * advantage
    totals[_POLICY_LOSS] -= min(plain, clamped)
    totals[_APPROX_KL] += ratio - 1 - log_ratio
    totals[_CLIP_FRACTION] += abs(ratio - 1) > clip
    return 0.0 if clamped < plain else -plain


@kernel
def _softmax(logits: Array, row: int, probabilities: Array) -> float:
    """Fill in one row's probabilities, and return the logarithm of the sum that divides them."""
    top = logits[row, 0]
    for choice in range(len(probabilities)):
        top = max(top, logits[row, choice])
    total = 0.0
    for choice in range(len(probabilities)):
        probabilities[choice] = math.exp(logits[row, choice] - top)
        total += probabilities[choice]
    for choice in range(len(probabilities)):
        probabilities[choice] /= total
    return float(top + math.log(total))


@kernel
def _categorical_sample(logits: Array, spread: Array, noise: Array) -> tuple[Array, Array]:
    rows, choices = logits.shape
    samples, log_probs = np.empty(rows, np.int64), np.empty(rows, np.float32)
    probabilities = np.empty(choices)
    for row in range(rows):
        log_total = _softmax(logits, row, probabilities)
        choice, cumulative = 0, probabilities[0]
        while cumulative <= noise[row] and choice < choices - 1:
            choice += 1
            cumulative += probabilities[choice]
        samples[row], log_probs[row] = choice, logits[row, choice] - log_total
    return samples, log_probs


@kernel
def _categorical_gradient(
    logits: Array,
    spread: Array,
    samples: Array,
    old_log_probs: Array,
    advantages: Array,
    clip: float,
    entropy_weight: float,
    share: float,
    spread_gradient: Array,
    totals: Array,
) -> Array:
    """∂log π(a)/∂z[k] = [k = a] − p[k], and ∂H/∂z[k] = −p[k] (log p[k] + H)."""
    rows, choices = logits.shape
    gradient, probabilities = np.empty_like(logits), np.empty(choices)
    for row in range(rows):
        log_total = _softmax(logits, row, probabilities)
        entropy = 0.0
        for choice in range(choices):
            entropy -= probabilities[choice] * (logits[row, choice] - log_total)
        totals[_ENTROPY] += entropy
        log_ratio = logits[row, samples[row]] - log_total - old_log_probs[row]
        slope = _surrogate(log_ratio, advantages[row], clip, totals)
        for choice in range(choices):
            of_log_prob = (choice == samples[row]) - probabilities[choice]
            of_entropy = -probabilities[choice] * (logits[row, choice] - log_total + entropy)
            gradient[row, choice] = share * (slope * of_log_prob - entropy_weight * of_entropy)
    return gradient


@kernel
def _deviations(spread: Array) -> tuple[Array, Array, float]:
    """σ, the derivative of log σ with respect to the spread, and Σ log(σ √2π)."""
    deviations, slopes, log_total = np.empty(len(spread)), np.empty(len(spread)), 0.0
    for axis in range(len(spread)):
        squashed = math.tanh(spread[axis] / _LOG_STD_LIMIT)
        deviations[axis], slopes[axis] = math.exp(_LOG_STD_LIMIT * squashed), 1 - squashed**2
        log_total += _LOG_STD_LIMIT * squashed + _HALF_LOG_TWO_PI
    return deviations, slopes, log_total


@kernel
def _half_squared_distance(means: Array, samples: Array, row: int, deviations: Array) -> float:
    total = 0.0
    for axis in range(len(deviations)):
        total += ((samples[row, axis] - means[row, axis]) / deviations[axis]) ** 2
    return total / 2


@kernel
def _gaussian_sample(means: Array, spread: Array, noise: Array) -> tuple[Array, Array]:
    deviations, _, log_total = _deviations(spread)
    samples, log_probs = np.empty_like(means), np.empty(len(means), np.float32)
    for row in range(len(means)):
        for axis in range(len(spread)):
            samples[row, axis] = means[row, axis] + deviations[axis] * noise[row, axis]
        # From the rounded sample and not from the noise, since that is what the update will see.
        log_probs[row] = -_half_squared_distance(means, samples, row, deviations) - log_total
    return samples, log_probs


@kernel
def _gaussian_gradient(
    means: Array,
    spread: Array,
    samples: Array,
    old_log_probs: Array,
    advantages: Array,
    clip: float,
    entropy_weight: float,
    share: float,
    spread_gradient: Array,
    totals: Array,
) -> Array:
    """With z = (a − μ) / σ: ∂log π/∂μ = z / σ, ∂log π/∂log σ = z² − 1, and ∂H/∂log σ = 1."""
    deviations, spread_slopes, log_total = _deviations(spread)
    totals[_ENTROPY] += len(means) * (log_total + len(spread) / 2)
    gradient = np.empty_like(means)
    for row in range(len(means)):
        log_prob = -_half_squared_distance(means, samples, row, deviations) - log_total
        slope = _surrogate(log_prob - old_log_probs[row], advantages[row], clip, totals)
        for axis in range(len(spread)):
            z = (samples[row, axis] - means[row, axis]) / deviations[axis]
            gradient[row, axis] = share * slope * z / deviations[axis]
            of_log_std = slope * (z * z - 1) - entropy_weight
            spread_gradient[axis] += share * of_log_std * spread_slopes[axis]
    return gradient


@kernel
def value_gradient(
    values: Array, returns: Array, value_weight: float, share: float, totals: Array
) -> Array:
    """∂(V − G)²/∂V = 2 (V − G)."""
    gradient = np.empty_like(values)
    for row in range(len(values)):
        error = values[row, 0] - returns[row]
        totals[_VALUE_LOSS] += error * error
        gradient[row, 0] = share * value_weight * 2 * error
    return gradient


class Head(NamedTuple):
    """A distribution's two functions. Python calls them, so plain NumPy would serve as well."""

    sample: Callable[[Array, Array, Array], tuple[Array, Array]]
    gradient: Callable[..., Array]


HEADS = {
    "categorical": Head(_categorical_sample, _categorical_gradient),
    "gaussian": Head(_gaussian_sample, _gaussian_gradient),
}
