"""Each distribution, between the fused forward and backward passes.

`sample` gives samples and their log-probabilities. `gradient` gives the loss's gradient at the
actor's outputs, times `share`, and adds the diagnostics to `totals`. The common two are kernels in
`losses.py`; the others need SciPy's special functions, which do not compile, and use NumPy.
"""

import math
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from scipy.special import erf, i0e, i1e

from upslope.arrays import Array
from upslope.learners.fused import losses
from upslope.learners.protocol import Batch, Objective
from upslope.policy.distributions import Categorical, Circular, Distribution, Gaussian
from upslope.policy.distributions.circular import KAPPA_FLOOR
from upslope.policy.distributions.gaussian import LOGISTIC_VARIANCES, LOGISTIC_WEIGHTS

Kind = TypeVar("Kind", bound=Distribution)
Sampled = tuple[Array, Array]


@dataclass(frozen=True)
class Head(Generic[Kind]):
    distribution: Kind
    objective: Objective
    spread: Array
    spread_gradient: Array

    def sample(self, outputs: Array, masks: Array, rng: np.random.Generator) -> Sampled:
        raise NotImplementedError

    def gradient(self, outputs: Array, batch: Batch, share: float, totals: Array) -> Array:
        raise NotImplementedError


class CategoricalHead(Head[Categorical]):
    def sample(self, outputs: Array, masks: Array, rng: np.random.Generator) -> Sampled:
        noise = self.distribution.noise(rng, len(outputs))
        return losses.categorical_sample(outputs, masks, self.distribution.choices.edges, noise)

    def gradient(self, outputs: Array, batch: Batch, share: float, totals: Array) -> Array:
        return losses.categorical_gradient(
            outputs,
            batch.masks,
            self.distribution.choices.edges,
            batch.samples,
            batch.log_probs,
            batch.advantages,
            self.objective.clip,
            self.objective.entropy_weight,
            share,
            totals,
        )


class GaussianHead(Head[Gaussian]):
    def sample(self, outputs: Array, masks: Array, rng: np.random.Generator) -> Sampled:
        noise = self.distribution.noise(rng, len(outputs))
        return losses.gaussian_sample(outputs, self.spread, noise)

    def gradient(self, outputs: Array, batch: Batch, share: float, totals: Array) -> Array:
        return losses.gaussian_gradient(
            outputs,
            self.spread,
            batch.samples,
            batch.log_probs,
            batch.advantages,
            self.objective.clip,
            self.objective.entropy_weight,
            share,
            self.spread_gradient,
            totals,
        )


class SquashedHead(GaussianHead):
    """The tanh's term in the density depends on no parameter, so only the entropy adds a gradient.

    With w² = 2 (σ² + a mixture variance): ∂E|·|/∂μ = erf(μ / w), ∂E|·|/∂σ² = exp(−μ²/w²) / (w √π).
    """

    def sample(self, outputs: Array, masks: Array, rng: np.random.Generator) -> Sampled:
        samples, log_probs = super().sample(outputs, masks, rng)
        return samples, log_probs + _stretch(samples)

    def gradient(self, outputs: Array, batch: Batch, share: float, totals: Array) -> Array:
        unsquashed = batch._replace(log_probs=batch.log_probs - _stretch(batch.samples))
        gradient = super().gradient(outputs, unsquashed, share, totals)

        deviations, spread_slopes, _ = losses.deviations_of(self.spread)
        widths = np.sqrt(2 * (deviations[:, None] ** 2 + LOGISTIC_VARIANCES))
        scores = outputs[..., None] / widths
        signs, bells = erf(scores), np.exp(-(scores**2)) / math.sqrt(math.pi)
        folded = (outputs[..., None] * signs + widths * bells) @ LOGISTIC_WEIGHTS
        totals[losses.ENTROPY] -= 2 * (folded - math.log(2)).sum()
        weight = 2 * share * self.objective.entropy_weight
        gradient += weight * (signs @ LOGISTIC_WEIGHTS)
        of_log_std = 2 * deviations**2 * ((bells / widths) @ LOGISTIC_WEIGHTS).sum(axis=0)
        self.spread_gradient[:] += weight * of_log_std * spread_slopes
        return gradient


def _stretch(samples: Array) -> Array:
    """`2 Σ log cosh u`."""
    return np.asarray(2 * (np.logaddexp(samples, -samples) - math.log(2)).sum(axis=1))


class CircularHead(Head[Circular]):
    """With z = x + iy and A = I₁(κ) / I₀(κ), as complex numbers:

    ∇log π(θ) = exp(iθ) − A z / κ,    ∇H = −A'(κ) z,    A' = 1 − A / κ − A²
    """

    def sample(self, outputs: Array, masks: Array, rng: np.random.Generator) -> Sampled:
        samples = self.distribution.draw(outputs, rng)
        *_, log_probs = _von_mises(outputs, samples)
        return samples, log_probs.astype(np.float32)

    def gradient(self, outputs: Array, batch: Batch, share: float, totals: Array) -> Array:
        points, kappa, scaled, directions, log_probs = _von_mises(outputs, batch.samples)
        log_ratios = log_probs - batch.log_probs
        slopes = losses.surrogate(log_ratios, batch.advantages, self.objective.clip, totals)
        length = i1e(kappa) / scaled
        totals[losses.ENTROPY] += (np.log(2 * math.pi * scaled) + kappa * (1 - length)).sum()
        of_log_prob = directions - length / kappa * points
        of_entropy = -(1 - length / kappa - length**2) * points
        gradient = slopes[:, None] * of_log_prob - self.objective.entropy_weight * of_entropy
        return np.asarray(share * gradient, np.complex64).view(np.float32)


def _von_mises(outputs: Array, samples: Array) -> tuple[Array, ...]:
    """z, κ, the scaled I₀(κ), exp(iθ) and the log-probabilities."""
    points = outputs.astype(np.float64).view(np.complex128)
    kappa, directions = np.hypot(abs(points), KAPPA_FLOOR), np.exp(1j * samples.astype(np.float64))
    scaled = i0e(kappa)
    peaked = (points * directions.conj()).real - kappa
    return points, kappa, scaled, directions, (peaked - np.log(2 * math.pi * scaled)).sum(axis=1)


_HEADS: dict[str, type[Head[Any]]] = {
    "categorical": CategoricalHead,
    "gaussian": GaussianHead,
    "squashed": SquashedHead,
    "circular": CircularHead,
}


def head_for(
    distribution: Distribution, objective: Objective, spread: Array, spread_gradient: Array
) -> Head[Any]:
    return _HEADS[distribution.name](distribution, objective, spread, spread_gradient)
