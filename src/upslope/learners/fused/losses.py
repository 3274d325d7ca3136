"""Sampling, and each loss's gradient with respect to the network's outputs, derived by hand.

For one sample, with ρ = π(a|s) / π_old(a|s), the policy's loss and its gradient are

    L = −min(ρ A, clamp(ρ) A) − β H
    ∇L = −ρ A ∇log π(a|s) − β ∇H,    without the first term where the clamped side is the smaller

so a distribution supplies only ∇log π and ∇H. Every `*_gradient` kernel scales its gradients by
`share`, one over the batch's size, and adds its diagnostics to `totals`.
"""

import math

import numpy as np

from upslope.arrays import Array
from upslope.learners.fused.compiling import kernel

# Places in `totals`, in the order of `Diagnostics`.
_POLICY_LOSS, _VALUE_LOSS, ENTROPY, _APPROX_KL, _CLIP_FRACTION = range(5)

_MASKED = np.float32(-1e30)
_LOG_STD_LIMIT = 5.0
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


@kernel
def surrogate(log_ratios: Array, advantages: Array, clip: float, totals: Array) -> Array:
    """The derivative of each sample's clipped surrogate with respect to its log-probability."""
    slopes, loss, kl, clipped = np.empty_like(advantages), 0.0, 0.0, 0
    for row in range(len(slopes)):
        ratio = math.exp(log_ratios[row])
        plain = ratio * advantages[row]
        clamped = min(max(ratio, 1 - clip), 1 + clip) * advantages[row]
        slopes[row] = 0.0 if clamped < plain else -plain
        loss -= min(plain, clamped)
        kl += ratio - 1 - log_ratios[row]
        clipped += abs(ratio - 1) > clip
    totals[_POLICY_LOSS] += loss
    totals[_APPROX_KL] += kl
    totals[_CLIP_FRACTION] += clipped
    return slopes


@kernel
def _softmax(logits: Array, masks: Array, edges: Array) -> tuple[Array, Array]:
    """Each row's probabilities within each group of choices, and their logarithms."""
    probabilities, logs = np.empty_like(logits), np.empty_like(logits)
    for group in range(len(edges) - 1):
        start, stop = np.uint64(edges[group]), np.uint64(edges[group + 1])
        for row in range(len(logits)):
            top, total = _MASKED, np.float32(0)
            for choice in range(start, stop):
                logs[row, choice] = logits[row, choice] if masks[row, choice] else _MASKED
                top = max(top, logs[row, choice])
            for choice in range(start, stop):
                logs[row, choice] -= top
                probabilities[row, choice] = np.exp(logs[row, choice])
                total += probabilities[row, choice]
            log_total = np.log(total)
            for choice in range(start, stop):
                probabilities[row, choice] /= total
                logs[row, choice] -= log_total
    return probabilities, logs


@kernel
def categorical_sample(
    logits: Array, masks: Array, edges: Array, noise: Array
) -> tuple[Array, Array]:
    rows, groups = noise.shape
    samples, log_probs = np.empty((rows, groups), np.int64), np.zeros(rows, np.float32)
    probabilities, logs = _softmax(logits, masks, edges)
    for row in range(rows):
        for group in range(groups):
            # Rounding can leave the sum short of the noise: then take the last possible choice.
            sample, cumulative = edges[group], 0.0
            for choice in range(edges[group], edges[group + 1]):
                if cumulative <= noise[row, group] and probabilities[row, choice] > 0:
                    sample = choice
                cumulative += probabilities[row, choice]
            samples[row, group] = sample - edges[group]
            log_probs[row] += logs[row, sample]
    return samples, log_probs


@kernel
def categorical_gradient(
    logits: Array,
    masks: Array,
    edges: Array,
    samples: Array,
    old_log_probs: Array,
    advantages: Array,
    clip: float,
    entropy_weight: float,
    share: float,
    totals: Array,
) -> Array:
    """Within a group, ∂log π(a)/∂z[k] = [k = a] − p[k], and ∂H/∂z[k] = −p[k] (log p[k] + H)."""
    rows, groups = samples.shape
    probabilities, logs = _softmax(logits, masks, edges)
    log_ratios = np.empty(rows)
    for row in range(rows):
        log_prob = np.float32(0)
        for group in range(groups):
            log_prob += logs[row, edges[group] + samples[row, group]]
        log_ratios[row] = log_prob - old_log_probs[row]
    slopes = surrogate(log_ratios, advantages, clip, totals)

    gradient, entropies = np.empty_like(logits), 0.0
    for group in range(groups):
        start, stop = np.uint64(edges[group]), np.uint64(edges[group + 1])
        for row in range(rows):
            entropy = np.float32(0)
            for choice in range(start, stop):
                entropy -= probabilities[row, choice] * logs[row, choice]
            entropies += float(entropy)
            slope, weight = np.float32(share * slopes[row]), np.float32(share * entropy_weight)
            for choice in range(start, stop):
                of_both = weight * (logs[row, choice] + entropy) - slope
                gradient[row, choice] = probabilities[row, choice] * of_both
            gradient[row, edges[group] + samples[row, group]] += slope
    totals[ENTROPY] += entropies
    return gradient


@kernel
def deviations_of(spread: Array) -> tuple[Array, Array, float]:
    """σ, the derivative of log σ with respect to the spread, and Σ log(σ √2π)."""
    deviations, slopes, log_total = np.empty(len(spread)), np.empty(len(spread)), 0.0
    for axis in range(len(spread)):
        squashed = math.tanh(spread[axis] / _LOG_STD_LIMIT)
        deviations[axis], slopes[axis] = math.exp(_LOG_STD_LIMIT * squashed), 1 - squashed**2
        log_total += _LOG_STD_LIMIT * squashed + _HALF_LOG_TWO_PI
    return deviations, slopes, log_total


@kernel
def _gaussian_log_probs(means: Array, samples: Array, deviations: Array, log_total: float) -> Array:
    log_probs = np.empty(len(means), np.float32)
    for row in range(len(means)):
        squares = 0.0
        for axis in range(len(deviations)):
            squares += ((samples[row, axis] - means[row, axis]) / deviations[axis]) ** 2
        log_probs[row] = -squares / 2 - log_total
    return log_probs


@kernel
def gaussian_sample(means: Array, spread: Array, noise: Array) -> tuple[Array, Array]:
    deviations, _, log_total = deviations_of(spread)
    samples = np.empty_like(means)
    for row in range(len(means)):
        for axis in range(len(spread)):
            samples[row, axis] = means[row, axis] + deviations[axis] * noise[row, axis]
    # From the rounded samples and not from the noise, since they are what the update will see.
    return samples, _gaussian_log_probs(means, samples, deviations, log_total)


@kernel
def gaussian_gradient(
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
    deviations, spread_slopes, log_total = deviations_of(spread)
    totals[ENTROPY] += len(means) * (log_total + len(spread) / 2)
    log_probs = _gaussian_log_probs(means, samples, deviations, log_total)
    log_ratios = np.empty(len(means))
    for row in range(len(means)):
        log_ratios[row] = log_probs[row] - old_log_probs[row]
    slopes = surrogate(log_ratios, advantages, clip, totals)

    gradient = np.empty_like(means)
    for row in range(len(means)):
        for axis in range(len(spread)):
            z = (samples[row, axis] - means[row, axis]) / deviations[axis]
            gradient[row, axis] = share * slopes[row] * z / deviations[axis]
            of_log_std = slopes[row] * (z * z - 1) - entropy_weight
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
