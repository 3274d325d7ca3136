"""Each distribution's log-probability and entropy, with gradients that are derived by hand.

The common two, categorical and Gaussian, are kernels. The others need SciPy's special functions,
which Numba cannot compile, and use NumPy.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, Generic, TypeVar

import numpy as np
import scipy

from upslope.arrays import Array
from upslope.backends.numba import kernel
from upslope.policy.distributions import (
    KAPPA_FLOOR,
    LOGISTIC_VARIANCES,
    LOGISTIC_WEIGHTS,
    Categorical,
    Circular,
    Distribution,
    Gaussian,
    Joint,
    Squashed,
)

# Repeated from `policy`, since Numba's cache would miss a change there. Tests compare the learners.
_MASKED = np.float32(-1e30)
_LOG_STD_LIMIT = 5.0

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

Kind = TypeVar("Kind", bound=Distribution)


@dataclass
class Head(Generic[Kind]):
    """The action distribution on top of the actor's outputs, with hand-written gradients."""

    distribution: Kind
    raw_log_std: Array
    raw_log_std_gradient: Array
    entropy_weight: float

    def sample(self, outputs: Array, masks: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Actions, and their log-probabilities."""
        actions = self.distribution.sample(outputs, self.raw_log_std, rng)
        return actions, self.forward(outputs, masks, actions).astype(np.float32)

    def forward(self, outputs: Array, masks: Array, actions: Array) -> Array:
        """The actions' log-probabilities. It keeps what `backward` needs."""
        raise NotImplementedError

    def backward(self, log_prob_grads: Array, scale: float) -> tuple[Array, float]:
        """The gradient of `scale × Σ (log_prob_grads × log π − entropy_weight × H)` at the
        outputs, and Σ H. It adds to `raw_log_std_gradient` too."""
        raise NotImplementedError


class CategoricalHead(Head[Categorical]):
    def sample(self, outputs: Array, masks: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        noise = self.distribution.noise(rng, len(outputs))
        return _categorical_sample(outputs, masks, self.distribution.choices.edges, noise)

    def forward(self, outputs: Array, masks: Array, actions: Array) -> Array:
        edges = self.distribution.choices.edges
        log_probs, probabilities, logs = _categorical_log_probs(outputs, masks, edges, actions)
        self._kept = probabilities, logs, edges, actions
        return log_probs

    def backward(self, log_prob_grads: Array, scale: float) -> tuple[Array, float]:
        return _categorical_gradient(*self._kept, log_prob_grads, self.entropy_weight, scale)


class GaussianHead(Head[Gaussian]):
    def sample(self, outputs: Array, masks: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        noise = self.distribution.noise(rng, len(outputs))
        return _gaussian_sample(outputs, self.raw_log_std, noise)

    def forward(self, outputs: Array, masks: Array, actions: Array) -> Array:
        self._kept = outputs, self.raw_log_std, actions
        return _gaussian_log_probs(*self._kept)

    def backward(self, log_prob_grads: Array, scale: float) -> tuple[Array, float]:
        weight = self.entropy_weight
        return _gaussian_gradient(
            *self._kept, log_prob_grads, weight, scale, self.raw_log_std_gradient
        )


class SquashedHead(GaussianHead):
    """The tanh's term in the density depends on no parameter, so only the entropy adds a gradient.

    With w² = 2 (σ² + a mixture variance): ∂E|·|/∂μ = erf(μ / w), ∂E|·|/∂σ² = exp(−μ²/w²) / (w √π).
    """

    def sample(self, outputs: Array, masks: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        actions, log_probs = super().sample(outputs, masks, rng)
        return actions, log_probs + _tanh_correction(actions)

    def forward(self, outputs: Array, masks: Array, actions: Array) -> Array:
        return np.asarray(super().forward(outputs, masks, actions) + _tanh_correction(actions))

    def backward(self, log_prob_grads: Array, scale: float) -> tuple[Array, float]:
        gradient, entropy = super().backward(log_prob_grads, scale)
        means = self._kept[0][..., None]
        deviations, log_std_slopes, _ = _deviations(self.raw_log_std)
        widths = np.sqrt(2 * (deviations[:, None] ** 2 + LOGISTIC_VARIANCES))
        scores = means / widths
        signs, bells = scipy.special.erf(scores), np.exp(-(scores**2)) / math.sqrt(math.pi)
        folded = (means * signs + widths * bells) @ LOGISTIC_WEIGHTS
        weight = 2 * scale * self.entropy_weight
        gradient += weight * (signs @ LOGISTIC_WEIGHTS)
        of_log_std = 2 * deviations**2 * ((bells / widths) @ LOGISTIC_WEIGHTS).sum(axis=0)
        self.raw_log_std_gradient += weight * of_log_std * log_std_slopes
        return gradient, entropy - 2 * (folded - math.log(2)).sum()


def _tanh_correction(actions: Array) -> Array:
    """`2 Σ log cosh u`."""
    return np.asarray(2 * (np.logaddexp(actions, -actions) - math.log(2)).sum(axis=1))


class CircularHead(Head[Circular]):
    """With z = x + iy and A = I₁(κ) / I₀(κ), as complex numbers:

    ∇log π(θ) = exp(iθ) − A z / κ,    ∇H = −A'(κ) z,    A' = 1 − A / κ − A²
    """

    def forward(self, outputs: Array, masks: Array, actions: Array) -> Array:
        points = outputs.astype(np.float64).view(np.complex128)
        directions = np.exp(1j * actions.astype(np.float64))
        kappa = np.hypot(abs(points), KAPPA_FLOOR)
        scaled = scipy.special.i0e(kappa)
        self._kept = points, directions, kappa, scaled
        peaked = (points * directions.conj()).real - kappa
        return np.asarray((peaked - np.log(2 * math.pi * scaled)).sum(axis=1))

    def backward(self, log_prob_grads: Array, scale: float) -> tuple[Array, float]:
        points, directions, kappa, scaled = self._kept
        length = scipy.special.i1e(kappa) / scaled
        entropy = (np.log(2 * math.pi * scaled) + kappa * (1 - length)).sum()
        of_log_prob = directions - length / kappa * points
        of_entropy = -(1 - length / kappa - length**2) * points
        gradient = log_prob_grads[:, None] * of_log_prob - self.entropy_weight * of_entropy
        return np.asarray(scale * gradient, np.complex64).view(np.float32), entropy


@dataclass
class JointHead(Head[Joint]):
    """The parts are independent, so each gets the same gradient at its log-probability."""

    def __post_init__(self) -> None:
        shared = self.raw_log_std, self.raw_log_std_gradient, self.entropy_weight
        self._heads = [head_for(part, *shared) for part in self.distribution.parts]

    def sample(self, outputs: Array, masks: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        each = (head.sample(own, masks, rng) for head, own in self._outputs(outputs))
        actions, log_probs = zip(*each, strict=True)
        return np.hstack(actions, dtype=np.float32), reduce(np.add, log_probs)

    def forward(self, outputs: Array, masks: Array, actions: Array) -> Array:
        log_probs = []
        split = self.distribution.split_actions(actions)
        for (head, own), taken in zip(self._outputs(outputs), split, strict=True):
            dtype = np.int64 if isinstance(head, CategoricalHead) else np.float32
            log_probs.append(head.forward(own, masks, np.ascontiguousarray(taken, dtype)))
        return np.asarray(reduce(np.add, log_probs))

    def backward(self, log_prob_grads: Array, scale: float) -> tuple[Array, float]:
        each = (head.backward(log_prob_grads, scale) for head in self._heads)
        gradients, entropies = zip(*each, strict=True)
        return np.hstack(gradients), sum(entropies)

    def _outputs(self, outputs: Array) -> Iterator[tuple[Head[Any], Array]]:
        split = map(np.ascontiguousarray, self.distribution.split_outputs(outputs))
        return zip(self._heads, split, strict=True)


_HEADS: dict[type[Distribution], type[Head[Any]]] = {
    Categorical: CategoricalHead,
    Gaussian: GaussianHead,
    Squashed: SquashedHead,
    Circular: CircularHead,
    Joint: JointHead,
}


def head_for(
    distribution: Distribution, raw_log_std: Array, gradient: Array, entropy_weight: float
) -> Head[Any]:
    return _HEADS[type(distribution)](distribution, raw_log_std, gradient, entropy_weight)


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
def _categorical_sample(
    logits: Array, masks: Array, edges: Array, noise: Array
) -> tuple[Array, Array]:
    rows, groups = noise.shape
    actions, log_probs = np.empty((rows, groups), np.int64), np.zeros(rows, np.float32)
    probabilities, logs = _softmax(logits, masks, edges)
    for row in range(rows):
        for group in range(groups):
            # Rounding can leave the sum short of the noise: then take the last possible choice.
            action, cumulative = edges[group], 0.0
            for choice in range(edges[group], edges[group + 1]):
                if cumulative <= noise[row, group] and probabilities[row, choice] > 0:
                    action = choice
                cumulative += probabilities[row, choice]
            actions[row, group] = action - edges[group]
            log_probs[row] += logs[row, action]
    return actions, log_probs


@kernel
def _categorical_log_probs(
    logits: Array, masks: Array, edges: Array, actions: Array
) -> tuple[Array, Array, Array]:
    probabilities, logs = _softmax(logits, masks, edges)
    log_probs = np.zeros(len(actions), np.float32)
    for row in range(len(actions)):
        for group in range(actions.shape[1]):
            log_probs[row] += logs[row, edges[group] + actions[row, group]]
    return log_probs, probabilities, logs


@kernel
def _categorical_gradient(
    probabilities: Array,
    logs: Array,
    edges: Array,
    actions: Array,
    log_prob_grads: Array,
    entropy_weight: float,
    scale: float,
) -> tuple[Array, float]:
    """Within a group, ∂log π(a)/∂z[k] = [k = a] − p[k], and ∂H/∂z[k] = −p[k] (log p[k] + H)."""
    rows, groups = actions.shape
    gradient, entropies = np.empty_like(logs), 0.0
    for group in range(groups):
        start, stop = np.uint64(edges[group]), np.uint64(edges[group + 1])
        for row in range(rows):
            entropy = np.float32(0)
            for choice in range(start, stop):
                entropy -= probabilities[row, choice] * logs[row, choice]
            entropies += float(entropy)
            slope, weight = (
                np.float32(scale * log_prob_grads[row]),
                np.float32(scale * entropy_weight),
            )
            for choice in range(start, stop):
                of_both = weight * (logs[row, choice] + entropy) - slope
                gradient[row, choice] = probabilities[row, choice] * of_both
            gradient[row, edges[group] + actions[row, group]] += slope
    return gradient, entropies


@kernel
def _deviations(raw_log_std: Array) -> tuple[Array, Array, float]:
    """σ, the derivative of log σ with respect to `raw_log_std`, and Σ log(σ √2π)."""
    deviations, slopes, log_total = np.empty(len(raw_log_std)), np.empty(len(raw_log_std)), 0.0
    for axis in range(len(raw_log_std)):
        squashed = math.tanh(raw_log_std[axis] / _LOG_STD_LIMIT)
        deviations[axis], slopes[axis] = math.exp(_LOG_STD_LIMIT * squashed), 1 - squashed**2
        log_total += _LOG_STD_LIMIT * squashed + _HALF_LOG_TWO_PI
    return deviations, slopes, log_total


@kernel
def _gaussian_log_probs(means: Array, raw_log_std: Array, actions: Array) -> Array:
    deviations, _, log_total = _deviations(raw_log_std)
    log_probs = np.empty(len(means), np.float32)
    for row in range(len(means)):
        squares = 0.0
        for axis in range(len(deviations)):
            squares += ((actions[row, axis] - means[row, axis]) / deviations[axis]) ** 2
        log_probs[row] = -squares / 2 - log_total
    return log_probs


@kernel
def _gaussian_sample(means: Array, raw_log_std: Array, noise: Array) -> tuple[Array, Array]:
    deviations, _, _ = _deviations(raw_log_std)
    actions = np.empty_like(means)
    for row in range(len(means)):
        for axis in range(len(raw_log_std)):
            actions[row, axis] = means[row, axis] + deviations[axis] * noise[row, axis]
    # From the rounded actions and not from the noise, since they are what the update will see.
    return actions, _gaussian_log_probs(means, raw_log_std, actions)


@kernel
def _gaussian_gradient(
    means: Array,
    raw_log_std: Array,
    actions: Array,
    log_prob_grads: Array,
    entropy_weight: float,
    scale: float,
    raw_log_std_gradient: Array,
) -> tuple[Array, float]:
    """With z = (a − μ) / σ: ∂log π/∂μ = z / σ, ∂log π/∂log σ = z² − 1, and ∂H/∂log σ = 1."""
    deviations, log_std_slopes, log_total = _deviations(raw_log_std)
    gradient = np.empty_like(means)
    for row in range(len(means)):
        for axis in range(len(raw_log_std)):
            z = (actions[row, axis] - means[row, axis]) / deviations[axis]
            gradient[row, axis] = scale * log_prob_grads[row] * z / deviations[axis]
            of_log_std = log_prob_grads[row] * (z * z - 1) - entropy_weight
            raw_log_std_gradient[axis] += scale * of_log_std * log_std_slopes[axis]
    return gradient, len(means) * (log_total + len(raw_log_std) / 2)
