"""Each distribution's samples, log-probability and entropy, with gradients derived by hand.

Any action is some groups of choices, followed by some axes of one continuous distribution. So the
same kernels serve every action space, and are compiled once. Here an action is a row of float32.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from upslope.arrays import Array
from upslope.backends.numba import kernel
from upslope.backends.numba.intrinsics import Pointer, at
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

GAUSSIAN, SQUASHED, CIRCULAR = range(3)
_KINDS = {Gaussian: GAUSSIAN, Squashed: SQUASHED, Circular: CIRCULAR}

_MASKED, _ZERO = np.float32(MASKED), np.float32(0)
_LOG_TWO, _LOG_TWO_PI, _ROOT_PI = math.log(2), math.log(2 * math.pi), math.sqrt(math.pi)


class Head(NamedTuple):
    """The action distribution on top of the actor, for one chunk of samples."""

    outputs: Array
    raw_log_std: Array
    edges: Array
    """Of the groups of choices, among the outputs."""
    kind: int
    axes: int
    results: Array
    """`[sample, 2, 1 + outputs + log-stds]`: the log-probability, and its derivatives with respect
    to each output and each raw log-std. Then the same for the entropy."""

    @classmethod
    def of(cls, distribution: Distribution, outputs: Array, raw_log_std: Array) -> "Head":
        discrete, continuous = parts_of(distribution)
        edges = discrete.choices.edges if discrete else np.zeros(1, np.int64)
        kind = _KINDS[type(continuous)] if continuous else GAUSSIAN
        axes = math.prod(continuous.space.shape) if continuous else 0
        results = np.zeros((len(outputs), 2, 1 + distribution.size + distribution.log_stds))
        return cls(outputs, raw_log_std, edges, kind, axes, results)


@kernel(inner=True)
def sample(head: Head, masks: Pointer, noise: Pointer, actions: Pointer, samples: int) -> None:
    """Fills `actions`, as each distribution's own `sample` would with this noise."""
    edges, axes = at(head.edges, 0), head.axes
    groups = len(head.edges) - 1
    choices, draws = edges[groups], 2 * VON_MISES_TRIES if head.kind == CIRCULAR else 1
    weights = at(head.results, 0)
    for row in range(samples):
        outputs, legal = at(head.outputs, row * head.outputs.shape[1]), at(masks, row * choices)
        action, own = at(actions, row * (groups + axes)), at(noise, row * (groups + draws * axes))
        for group in range(groups):
            start, stop = edges[group], edges[group + 1]
            _, total = _weigh(outputs, legal, start, stop, weights)
            # Rounding can leave the sum short of the noise: then take the last possible choice.
            taken, cumulative = start, 0.0
            for choice in range(start, stop):
                if cumulative <= own[group] * total and weights[choice] > 0:
                    taken = choice
                cumulative += weights[choice]
            action[group] = taken - start
        for axis in range(axes):
            draw = at(own, groups + draws * axis)
            if head.kind == CIRCULAR:
                x, y = outputs[choices + 2 * axis], outputs[choices + 2 * axis + 1]
                action[groups + axis] = _von_mises_sample(np.float64(x), np.float64(y), draw)
            else:
                log_std = LOG_STD_LIMIT * math.tanh(at(head.raw_log_std, axis)[0] / LOG_STD_LIMIT)
                action[groups + axis] = outputs[choices + axis] + math.exp(log_std) * draw[0]


@kernel(inner=True)
def evaluate(head: Head, masks: Pointer, actions: Pointer, samples: int) -> None:
    """Fills `head.results`. The parts of an action are independent, so their terms add up."""
    edges, axes, width = at(head.edges, 0), head.axes, head.results.shape[2]
    groups, stride = len(head.edges) - 1, head.outputs.shape[1]
    choices = edges[groups]
    for row in range(samples):
        outputs, legal = at(head.outputs, row * stride), at(masks, row * choices)
        log_prob, entropy = (
            at(head.results, 2 * row * width),
            at(head.results, (2 * row + 1) * width),
        )
        log_prob[0] = entropy[0] = 0
        slopes, entropy_slopes = at(log_prob, 1), at(entropy, 1)
        for group in range(groups):
            # ∂log π(a)/∂z[k] = [k = a] − p[k],    ∂H/∂z[k] = −p[k] (log p[k] + H)
            start, stop = edges[group], edges[group + 1]
            top, total = _weigh(outputs, legal, start, stop, slopes)
            log_total, share, own = math.log(np.float32(total)), -1 / total, 0.0
            for choice in range(start, stop):
                log = (outputs[choice] - top if legal[choice] else _MASKED) - log_total
                slopes[choice], entropy_slopes[choice] = slopes[choice] * share, log
                own += slopes[choice] * log
            taken = start + np.int64(actions[row * (groups + axes) + group])
            log_prob[0] += entropy_slopes[taken]
            entropy[0] += own
            for choice in range(start, stop):
                entropy_slopes[choice] = slopes[choice] * (entropy_slopes[choice] + own)
            slopes[taken] += 1

    for axis in range(axes):
        squashed = deviation = 0.0
        if head.kind != CIRCULAR:
            squashed = math.tanh(at(head.raw_log_std, axis)[0] / LOG_STD_LIMIT)
            deviation = math.exp(LOG_STD_LIMIT * squashed)
        for row in range(samples):
            outputs = at(head.outputs, row * stride)
            action = np.float64(actions[row * (groups + axes) + groups + axis])
            if head.kind == CIRCULAR:
                first = choices + 2 * axis
                second = first + 1
                terms = _von_mises(np.float64(outputs[first]), np.float64(outputs[second]), action)
                chain = 1.0
            else:
                first, second = choices + axis, choices + axes + axis
                mean, log_std = np.float64(outputs[first]), LOG_STD_LIMIT * squashed
                terms = _normal(mean, deviation, log_std, action, head.kind == SQUASHED)
                chain = 1 - squashed * squashed
            for which in range(2):
                result = at(head.results, (2 * row + which) * width)
                value, of_first, of_second = terms[1] if which else terms[0]
                result[0] += value
                result[1 + first], result[1 + second] = of_first, of_second * chain


Terms = tuple[tuple[float, float, float], tuple[float, float, float]]
"""The log-probability and its derivatives with respect to two parameters; then the entropy's."""


@kernel(inner=True)
def _weigh(
    logits: Pointer, legal: Pointer, start: int, stop: int, weights: Pointer
) -> tuple[Any, float]:
    """Sets a group's `weights = exp(logits − top)`, and returns the top logit and their sum."""
    top, total = _MASKED, 0.0
    for choice in range(start, stop):
        top = logits[choice] if legal[choice] and logits[choice] > top else top
    for choice in range(start, stop):
        weights[choice] = math.exp(logits[choice] - top) if legal[choice] else _ZERO
        total += weights[choice]
    return top, total


@kernel(inner=True)
def _normal(mean: float, deviation: float, log_std: float, action: float, squash: bool) -> Terms:
    """With respect to μ and log σ. With z = (a − μ) / σ:

        ∂log π/∂μ = z / σ,    ∂log π/∂log σ = z² − 1,    ∂H/∂log σ = 1

    Squashing adds 2 log cosh a to the log-probability, and takes its mean from the entropy. That
    is a mixture of folded normals' means. With w² = 2 (σ² + a mixture variance):

        ∂E|·|/∂μ = erf(μ / w),    ∂E|·|/∂σ² = exp(−μ²/w²) / (w √π)
    """
    z = (action - mean) / deviation
    log_prob, entropy = -(z * z + _LOG_TWO_PI) / 2 - log_std, (1 + _LOG_TWO_PI) / 2 + log_std
    of_mean, of_log_std = 0.0, 1.0
    if squash:
        log_prob += 2 * (abs(action) + math.log1p(math.exp(-2 * abs(action))) - _LOG_TWO)
        entropy += 2 * _LOG_TWO
        for part in range(len(LOGISTIC_WEIGHTS)):
            weight = 2 * at(LOGISTIC_WEIGHTS, part)[0]
            width = math.sqrt(2 * (deviation * deviation + at(LOGISTIC_VARIANCES, part)[0]))
            score = mean / width
            sign, bell = math.erf(score), math.exp(-score * score) / _ROOT_PI
            entropy -= weight * (mean * sign + width * bell)
            of_mean -= weight * sign
            of_log_std -= weight * 2 * deviation * deviation * bell / width
    return (log_prob, z / deviation, z * z - 1), (entropy, of_mean, of_log_std)


@kernel(inner=True)
def _von_mises(x: float, y: float, angle: float) -> Terms:
    """With respect to x and y. With A = I₁(κ) / I₀(κ):

    ∇log π(θ) = (cos θ, sin θ) − A (x, y) / κ,    ∇H = −A'(κ) (x, y),    A' = 1 − A / κ − A²
    """
    kappa = math.sqrt(x * x + y * y + KAPPA_FLOOR * KAPPA_FLOOR)
    # I₀ and I₁ times exp(−κ), by their power series, or for a large κ their asymptotic ones.
    is_small = kappa < 20
    even = math.exp(-kappa) if is_small else 1 / math.sqrt(2 * math.pi * kappa)
    odd = even * kappa / 2 if is_small else even
    i0 = i1 = k = 0.0
    while even > 1e-16 * i0:
        i0, i1, k = i0 + even, i1 + odd, k + 1
        if is_small:
            even, odd = even * kappa * kappa / (4 * k * k), odd * kappa * kappa / (4 * k * (k + 1))
        else:
            square = (2 * k - 1) * (2 * k - 1)
            even, odd = even * square / (8 * k * kappa), odd * (square - 4) / (8 * k * kappa)
    length, log_scale = i1 / i0, _LOG_TWO_PI + math.log(i0)
    cosine, sine, pull = math.cos(angle), math.sin(angle), length / kappa
    slope = 1 - pull - length * length
    return (
        (x * cosine + y * sine - kappa - log_scale, cosine - pull * x, sine - pull * y),
        (log_scale + kappa * (1 - length), -slope * x, -slope * y),
    )


@kernel(inner=True)
def _von_mises_sample(x: float, y: float, noise: Pointer) -> float:
    """See `Circular.sample`."""
    kappa = math.sqrt(x * x + y * y)
    least = 0.5 + 0.25 / (math.sqrt(0.25 + kappa * kappa) + kappa)
    half = 0.0
    for attempt in range(VON_MISES_TRIES):
        tangent = math.tan(math.pi * (noise[2 * attempt] - 0.5))
        half = math.atan(math.sqrt(least / (least + 2 * kappa)) * tangent)
        c = least + 2 * kappa * math.sin(half) * math.sin(half)
        if noise[2 * attempt + 1] < c * math.exp(1 - c):
            break
    angle = math.atan2(y, x) + 2 * half
    return math.atan2(math.sin(angle), math.cos(angle))
