"""Each distribution's samples, log-probability and entropy, with gradients derived by hand.

Any action is one choice from each of some *groups*, followed by a number for each *axis* of one
continuous distribution. Either part may be empty. So the same kernels serve every action space, and
are compiled once. Here an action is a row of float32, and a choice counts from 0 in its group.

The actor's outputs for a sample are every group's logits, and then each axis's parameters: a mean
for a normal distribution, or a pair (x, y) for a von Mises one. `policy/distributions.py` describes
the distributions. π is the policy, and H its entropy. `at(array, i)` is a pointer to the i-th
number of the flattened array.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from upslope.arrays import Array
from upslope.backends.numba import kernel
from upslope.backends.numba.pointers import Pointer, at
from upslope.policy.distributions import (
    KAPPA_FLOOR,
    LOG_STD_LIMIT,
    LOGISTIC_VARIANCES,
    LOGISTIC_WEIGHTS,
    VON_MISES_TRIES,
    Circular,
    Distribution,
    Gaussian,
    Squashed,
    parts_of,
)
from upslope.policy.masks import MASKED

# The kinds of continuous distribution
GAUSSIAN = 0
SQUASHED = 1
CIRCULAR = 2
_KINDS = {Gaussian: GAUSSIAN, Squashed: SQUASHED, Circular: CIRCULAR}

_MASKED = np.float32(MASKED)
_LOG_TWO = math.log(2)
_LOG_TWO_PI = math.log(2 * math.pi)
_ROOT_PI = math.sqrt(math.pi)

_ASYMPTOTIC_KAPPA = 20
"""From this κ on, the Bessel functions are summed by their asymptotic series."""

_SERIES_TOLERANCE = 1e-16
"""A series ends at a term that is this small a share of its sum, which a float64 would lose."""


class Head(NamedTuple):
    """The action distribution on top of the actor, for the few samples that one pass takes."""

    outputs: Array
    """`[sample, output]`: the actor's last layer, with any padding."""
    raw_log_std: Array
    """`[axis]`, or empty for von Mises distributions."""
    edges: Array
    """`[group + 1]`: group g has the outputs from `edges[g]` up to `edges[g + 1]`."""
    kind: int
    axes: int
    results: Array
    """`[sample, 2, 1 + outputs + log-stds]`, which `evaluate` fills. The first row of a sample has
    log π, and then its derivatives with respect to each output and each raw log-std. The second
    row has the same for H."""

    @classmethod
    def of(cls, distribution: Distribution, outputs: Array, raw_log_std: Array) -> Self:
        """Describe this distribution to the kernels. The two arrays are kept, and not copied."""
        discrete, continuous = parts_of(distribution)
        edges = np.zeros(1, np.int64)
        if discrete is not None:
            edges = discrete.choices.edges
        kind = GAUSSIAN
        axes = 0
        if continuous is not None:
            kind = _KINDS[type(continuous)]
            axes = math.prod(continuous.space.shape)
        results = np.zeros((len(outputs), 2, 1 + distribution.size + distribution.log_stds))
        return cls(outputs, raw_log_std, edges, kind, axes, results)


class _Term(NamedTuple):
    """One axis's term of log π or of H, and its derivatives by that axis's two parameters."""

    value: float
    by_first: float
    by_second: float


@kernel(inline=True)
def results_of(head: Head, row: int) -> tuple[Pointer, Pointer]:
    """Return pointers to one sample's log π and H. Each is followed by its derivatives."""
    width = head.results.shape[2]
    log_prob = at(head.results, 2 * row * width)
    return log_prob, at(log_prob, width)


# Sampling


@kernel(inner=True)
def sample(head: Head, masks: Pointer, noise: Pointer, actions: Pointer, samples: int) -> None:
    """Draw an action for each sample, as each distribution's own `sample` would with this noise.

    `masks` is `[sample, choice]`, and `actions` is `[sample, groups + axes]`. A sample's `noise`
    has one number for each group, and then the numbers that each axis needs.
    """
    edges = at(head.edges, 0)
    groups = len(head.edges) - 1
    choices = edges[groups]  # The number of logits. The axes' outputs come after them.
    noise_per_axis = 2 * VON_MISES_TRIES if head.kind == CIRCULAR else 1
    scratch = at(head.results, 0)  # It is free until `evaluate` fills it.
    for row in range(samples):
        outputs = at(head.outputs, row * head.outputs.shape[1])
        legal = at(masks, row * choices)
        action = at(actions, row * (groups + head.axes))
        row_noise = at(noise, row * (groups + noise_per_axis * head.axes))
        for group in range(groups):
            start = edges[group]
            stop = edges[group + 1]
            choice = _sample_choice(outputs, legal, start, stop, row_noise[group], scratch)
            action[group] = choice - start
        for axis in range(head.axes):
            axis_noise = at(row_noise, groups + noise_per_axis * axis)
            if head.kind == CIRCULAR:
                x = np.float64(outputs[choices + 2 * axis])
                y = np.float64(outputs[choices + 2 * axis + 1])
                action[groups + axis] = _sample_von_mises(x, y, axis_noise)
            else:
                log_std = LOG_STD_LIMIT * math.tanh(at(head.raw_log_std, axis)[0] / LOG_STD_LIMIT)
                action[groups + axis] = outputs[choices + axis] + math.exp(log_std) * axis_noise[0]


@kernel(inline=True)
def _sample_choice(
    logits: Pointer, legal: Pointer, start: int, stop: int, uniform: float, weights: Pointer
) -> int:
    """Return the choice in `range(start, stop)` where the cumulative probability passes `uniform`.

    Rounding can leave the last sum short of it. Then the last possible choice is taken. `weights`
    is scratch space.
    """
    _, total = _softmax_weights(logits, legal, start, stop, weights)
    chosen = start
    cumulative = 0.0
    for choice in range(start, stop):
        if cumulative <= uniform * total and weights[choice] > 0:
            chosen = choice
        cumulative += weights[choice]
    return chosen


@kernel(inner=True)
def _softmax_weights(
    logits: Pointer, legal: Pointer, start: int, stop: int, weights: Pointer
) -> tuple[np.float32, float]:
    """Set `weights[k] = exp(logits[k] − top)` for each legal k in `range(start, stop)`, or else 0.

    Return `top`, which is the largest legal logit, and the sum of the weights.
    """
    top = _MASKED
    for choice in range(start, stop):
        if legal[choice] and logits[choice] > top:
            top = logits[choice]
    total = 0.0
    for choice in range(start, stop):
        if legal[choice]:
            weights[choice] = math.exp(logits[choice] - top)
        else:
            weights[choice] = 0.0
        total += weights[choice]
    return top, total


@kernel(inner=True)
def _sample_von_mises(x: float, y: float, noise: Pointer) -> float:
    """Draw an angle in ±π from the von Mises distribution with (x, y) = κ (cos μ, sin μ).

    Each try proposes an angle φ from the mean, by a wrapped Cauchy distribution (Best and Fisher,
    1979), and accepts it with the probability `c exp(1 − c)`, where

        c = least + 2 κ sin²(φ / 2),    least = 1/2 + √(1/4 + κ²) − κ

    A try uses two uniform numbers of `noise`. If none is accepted, the last one is kept.
    """
    kappa = math.sqrt(x * x + y * y)
    least = 0.5 + 0.25 / (math.sqrt(0.25 + kappa * kappa) + kappa)
    half_angle = 0.0
    for attempt in range(VON_MISES_TRIES):
        tangent = math.tan(math.pi * (noise[2 * attempt] - 0.5))
        half_angle = math.atan(math.sqrt(least / (least + 2 * kappa)) * tangent)
        c = least + 2 * kappa * math.sin(half_angle) * math.sin(half_angle)
        if noise[2 * attempt + 1] < c * math.exp(1 - c):
            break
    angle = math.atan2(y, x) + 2 * half_angle
    return math.atan2(math.sin(angle), math.cos(angle))


# Log-probabilities and entropies


@kernel(inner=True)
def evaluate(head: Head, masks: Pointer, actions: Pointer, samples: int) -> None:
    """Fill `head.results` with each sample's log π and H, and their derivatives.

    `masks` is `[sample, choice]`, and `actions` is `[sample, groups + axes]`. The groups and the
    axes are independent, so their terms add up.
    """
    edges = at(head.edges, 0)
    groups = len(head.edges) - 1
    for row in range(samples):
        logits = at(head.outputs, row * head.outputs.shape[1])
        legal = at(masks, row * edges[groups])
        action = at(actions, row * (groups + head.axes))
        log_prob, entropy = results_of(head, row)
        log_prob[0] = 0
        entropy[0] = 0
        for group in range(groups):
            start = edges[group]
            taken = start + np.int64(action[group])
            _add_group(logits, legal, start, edges[group + 1], taken, log_prob, entropy)

    for axis in range(head.axes):
        if head.kind == CIRCULAR:
            _add_circular_axis(head, axis, actions, samples)
        else:
            _add_normal_axis(head, axis, actions, samples)


@kernel(inline=True)
def _add_group(
    logits: Pointer,
    legal: Pointer,
    start: int,
    stop: int,
    taken: int,
    log_prob: Pointer,
    entropy: Pointer,
) -> None:
    """Add the terms of the choices in `range(start, stop)` to one sample's log π and H.

    With the logits z, p = softmax(z), and the choice a that was taken:

        log π = log p[a]           ∂log π/∂z[k] = [k = a] − p[k]
        H = −Σₖ p[k] log p[k]      ∂H/∂z[k] = −p[k] (log p[k] + H)

    The derivatives go after `log_prob[0]` and `entropy[0]`. Their room is also used on the way:
    `log_prob_slopes` holds the softmax's weights and then −p, and `entropy_slopes` holds log p.
    """
    log_prob_slopes = at(log_prob, 1)
    entropy_slopes = at(entropy, 1)
    top, total = _softmax_weights(logits, legal, start, stop, log_prob_slopes)
    log_total = math.log(np.float32(total))
    to_minus_p = -1 / total

    group_entropy = 0.0
    for choice in range(start, stop):
        log_weight = logits[choice] - top if legal[choice] else _MASKED
        log_p = log_weight - log_total
        minus_p = log_prob_slopes[choice] * to_minus_p
        log_prob_slopes[choice] = minus_p
        entropy_slopes[choice] = log_p
        group_entropy += minus_p * log_p
    log_p_of_taken = entropy_slopes[taken]
    log_prob[0] += log_p_of_taken
    entropy[0] += group_entropy

    for choice in range(start, stop):
        entropy_slopes[choice] = log_prob_slopes[choice] * (entropy_slopes[choice] + group_entropy)
    log_prob_slopes[taken] += 1


@kernel(inline=True)
def _add_normal_axis(head: Head, axis: int, actions: Pointer, samples: int) -> None:
    """Add the terms of one axis of a normal distribution, squashed or not, to `head.results`.

    The learned parameter is the raw log-std r, which the chain rule reaches through

        log σ = limit × tanh(r / limit),    ∂log σ/∂r = 1 − tanh²(r / limit)
    """
    groups = len(head.edges) - 1
    logit_count = at(head.edges, groups)[0]
    mean_index = logit_count + axis
    log_std_index = mean_index + head.axes
    share_of_limit = math.tanh(at(head.raw_log_std, axis)[0] / LOG_STD_LIMIT)
    log_std = LOG_STD_LIMIT * share_of_limit
    log_std_slope = 1 - share_of_limit * share_of_limit
    deviation = math.exp(log_std)
    is_squashed = head.kind == SQUASHED
    for row in range(samples):
        mean = np.float64(at(head.outputs, row * head.outputs.shape[1])[mean_index])
        action = np.float64(actions[row * (groups + head.axes) + groups + axis])
        log_prob_term, entropy_term = _normal_terms(mean, deviation, log_std, action, is_squashed)
        log_prob, entropy = results_of(head, row)
        _add_term(log_prob, log_prob_term, mean_index, log_std_index, log_std_slope)
        _add_term(entropy, entropy_term, mean_index, log_std_index, log_std_slope)


@kernel(inline=True)
def _add_circular_axis(head: Head, axis: int, actions: Pointer, samples: int) -> None:
    """Add the terms of one von Mises axis, whose outputs are (x, y), to `head.results`."""
    groups = len(head.edges) - 1
    logit_count = at(head.edges, groups)[0]
    x_index = logit_count + 2 * axis
    y_index = x_index + 1
    for row in range(samples):
        outputs = at(head.outputs, row * head.outputs.shape[1])
        x = np.float64(outputs[x_index])
        y = np.float64(outputs[y_index])
        angle = np.float64(actions[row * (groups + head.axes) + groups + axis])
        log_prob_term, entropy_term = _von_mises_terms(x, y, angle)
        log_prob, entropy = results_of(head, row)
        _add_term(log_prob, log_prob_term, x_index, y_index, 1.0)
        _add_term(entropy, entropy_term, x_index, y_index, 1.0)


@kernel(inline=True)
def _add_term(result: Pointer, term: _Term, first: int, second: int, second_factor: float) -> None:
    """Add a term to the sum in `result[0]`, and write its two derivatives among those after it.

    `first` and `second` are the indices of the axis's two parameters. The derivative by the
    second is multiplied by `second_factor`, which is ∂log σ/∂r for a raw log-std r, and else 1.
    """
    result[0] += term.value
    result[1 + first] = term.by_first
    result[1 + second] = term.by_second * second_factor


@kernel(inner=True)
def _normal_terms(
    mean: float, deviation: float, log_std: float, action: float, is_squashed: bool
) -> tuple[_Term, _Term]:
    """Return log π and H of a normal distribution, with their derivatives by μ and by log σ.

    With z = (a − μ) / σ:

        log π = −(z² + log 2π) / 2 − log σ     ∂/∂μ = z / σ     ∂/∂log σ = z² − 1
        H = (1 + log 2π) / 2 + log σ           ∂/∂μ = 0         ∂/∂log σ = 1

    Squashing by tanh adds 2 log cosh a to log π, and subtracts 2 E[log cosh a] from H. Up to log 2,
    that expectation is a weighted sum of terms E|n|, each for a normal n with the mean μ and the
    variance σ² + v, where v is one of `LOGISTIC_VARIANCES`. With w² = 2 (σ² + v):

        E|n| = μ erf(μ / w) + w exp(−μ²/w²) / √π
        ∂E|n|/∂μ = erf(μ / w),    ∂E|n|/∂log σ = 2 σ² exp(−μ²/w²) / (w √π)
    """
    z = (action - mean) / deviation
    log_prob = -(z * z + _LOG_TWO_PI) / 2 - log_std
    entropy = (1 + _LOG_TWO_PI) / 2 + log_std
    entropy_by_mean = 0.0
    entropy_by_log_std = 1.0
    if is_squashed:
        log_cosh = abs(action) + math.log1p(math.exp(-2 * abs(action))) - _LOG_TWO
        log_prob += 2 * log_cosh
        entropy += 2 * _LOG_TWO
        for component in range(len(LOGISTIC_WEIGHTS)):
            weight = 2 * at(LOGISTIC_WEIGHTS, component)[0]
            w = math.sqrt(2 * (deviation * deviation + at(LOGISTIC_VARIANCES, component)[0]))
            score = mean / w
            erf = math.erf(score)
            bell = math.exp(-score * score) / _ROOT_PI
            entropy -= weight * (mean * erf + w * bell)
            entropy_by_mean -= weight * erf
            entropy_by_log_std -= weight * 2 * deviation * deviation * bell / w
    return (
        _Term(log_prob, z / deviation, z * z - 1),
        _Term(entropy, entropy_by_mean, entropy_by_log_std),
    )


@kernel(inner=True)
def _von_mises_terms(x: float, y: float, angle: float) -> tuple[_Term, _Term]:
    """Return log π and H of a von Mises distribution, with their derivatives by x and by y.

    With κ = |(x, y)|, the mean length A = I₁(κ) / I₀(κ), and its slope A' = 1 − A / κ − A²:

        log π(θ) = x cos θ + y sin θ − log 2π I₀(κ)     ∇log π = (cos θ, sin θ) − A (x, y) / κ
        H = log 2π I₀(κ) − κ A                          ∇H = −A' (x, y)
    """
    kappa = math.sqrt(x * x + y * y + KAPPA_FLOOR * KAPPA_FLOOR)
    scaled_i0, scaled_i1 = _scaled_bessel_functions(kappa)
    length = scaled_i1 / scaled_i0
    length_over_kappa = length / kappa
    length_slope = 1 - length_over_kappa - length * length
    log_scale = _LOG_TWO_PI + math.log(scaled_i0)  # This is log 2π I₀(κ) − κ.
    cosine = math.cos(angle)
    sine = math.sin(angle)
    log_prob = x * cosine + y * sine - kappa - log_scale
    entropy = log_scale + kappa * (1 - length)
    return (
        _Term(log_prob, cosine - length_over_kappa * x, sine - length_over_kappa * y),
        _Term(entropy, -length_slope * x, -length_slope * y),
    )


@kernel(inline=True)
def _scaled_bessel_functions(kappa: float) -> tuple[float, float]:
    """Return I₀(κ) exp(−κ) and I₁(κ) exp(−κ), which unlike I₀ and I₁ cannot overflow.

    Each is the sum of a series. For the order n, term k is the one before it times

        κ² / (4 k (k + n))                 in the power series, for a small κ
        ((2k − 1)² − 4 n²) / (8 k κ)       in the asymptotic series, for a large κ
    """
    is_small = kappa < _ASYMPTOTIC_KAPPA
    if is_small:
        i0_term = math.exp(-kappa)
        i1_term = i0_term * kappa / 2
    else:
        i0_term = 1 / math.sqrt(2 * math.pi * kappa)
        i1_term = i0_term
    i0 = 0.0
    i1 = 0.0
    k = 0.0
    while i0_term > _SERIES_TOLERANCE * i0:
        i0 += i0_term
        i1 += i1_term
        k += 1
        if is_small:
            i0_term = i0_term * kappa * kappa / (4 * k * k)
            i1_term = i1_term * kappa * kappa / (4 * k * (k + 1))
        else:
            odd_square = (2 * k - 1) * (2 * k - 1)
            i0_term = i0_term * odd_square / (8 * k * kappa)
            i1_term = i1_term * (odd_square - 4) / (8 * k * kappa)
    return i0, i1
