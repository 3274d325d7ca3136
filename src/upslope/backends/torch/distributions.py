"""Each distribution's log-probability and entropy, in torch, so that autograd can differentiate.

`policy/distributions.py` describes the distributions, and samples from them. In every class here,
`outputs` is the actor's `[batch, output]`, `actions` is `[batch, group or axis]`, and the result is
`[batch]`: the sum over the action's groups of choices, or over its axes, which are independent.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.special import i0e, i1e

from upslope.policy import distributions
from upslope.policy.distributions import KAPPA_FLOOR, LOG_STD_LIMIT
from upslope.policy.masks import MASKED

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Categorical:
    """One choice in each group, with the probabilities `p = softmax(logits)`."""

    def __init__(self, grid: Tensor, size: int) -> None:
        self._grid = grid
        """`[group, choice]`: true where the group has that choice."""
        self._size = size
        """The number of choices in all groups together."""

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """Return `log p[a]`, for the choice a."""
        log_probs = self._log_softmax(outputs)
        return log_probs.gather(-1, actions.unsqueeze(-1)).sum(dim=(1, 2))

    def entropy(self, outputs: Tensor) -> Tensor:
        """Return `−Σₖ p[k] log p[k]`."""
        log_probs = self._log_softmax(outputs)
        return -(log_probs.exp() * log_probs).sum(dim=(1, 2))

    def _log_softmax(self, outputs: Tensor) -> Tensor:
        """Return log p as `[batch, group, choice]`, padding small groups with masked choices."""
        logits = outputs
        if self._size < self._grid.numel():  # Some groups have fewer choices than others.
            padding = outputs.new_full((len(outputs), *self._grid.shape), MASKED)
            logits = padding.masked_scatter(self._grid, outputs)
        return logits.view(-1, *self._grid.shape).log_softmax(dim=-1)


class Gaussian:
    """A normal distribution on each axis. The outputs are its means μ, and σ is learned."""

    def __init__(self, raw_log_std: Tensor) -> None:
        self._raw_log_std = raw_log_std

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """Return `−z²/2 − log σ − log(2π)/2`, where `z = (a − μ) / σ`."""
        log_std = self._log_std()
        z = (actions - outputs) * (-log_std).exp()
        return -(0.5 * z.square() + log_std + _HALF_LOG_TWO_PI).sum(dim=-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        """Return `log σ + 1/2 + log(2π)/2`, which is the same for the whole batch."""
        entropy = (self._log_std() + 0.5 + _HALF_LOG_TWO_PI).sum()
        return entropy.expand(len(outputs))

    def _log_std(self) -> Tensor:
        """Return log σ, `[axis]`: the learned number, softly limited to ±`LOG_STD_LIMIT`."""
        return bounded_log_std(self._raw_log_std)


class Squashed(Gaussian):
    """The distribution of tanh u, for a normal u. An action is u itself."""

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """Return `log N(u) + 2 log cosh u`.

        The usual form of the second term, `−log(1 − tanh² u)`, is infinite from u = 9.
        """
        log_cosh = actions + softplus(-2 * actions) - math.log(2)
        return super().log_prob(outputs, actions) + 2 * log_cosh.sum(dim=-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        """Return `H(N) − 2 E[log cosh u]`.

        It falls as the mean nears saturation, so the entropy bonus pulls the mean back. The
        expectation is a weighted sum over normals nₖ, each with the mean μ and the variance
        σ² + vₖ. With `wₖ² = 2 (σ² + vₖ)`:

            E[log cosh u] = Σₖ weightₖ E|nₖ| − log 2
            E|nₖ| = μ erf(μ / wₖ) + wₖ exp(−μ²/wₖ²) / √π

        That is exact even at deviations where quadrature would need thousands of points.
        """
        added_variances = outputs.new_tensor(distributions.LOGISTIC_VARIANCES)  # [k]
        weights = outputs.new_tensor(distributions.LOGISTIC_WEIGHTS)  # [k]
        means = outputs[..., None]  # [batch, axis, 1]
        variances = (2 * self._log_std()).exp()[:, None]  # [axis, 1]
        w = (2 * (variances + added_variances)).sqrt()  # [axis, k]
        scores = means / w
        mean_absolutes = means * scores.erf() + w * (-scores.square()).exp() / math.sqrt(math.pi)
        mean_log_cosh = mean_absolutes @ weights - math.log(2)  # [batch, axis]
        return super().entropy(outputs) - 2 * mean_log_cosh.sum(dim=-1)


class Circular:
    """A von Mises distribution on each axis. The outputs are pairs (x, y) = κ (cos μ, sin μ).

    The arithmetic is in float64, since terms of size κ cancel. `i0e` and `i1e` are the Bessel
    functions I₀ and I₁ times exp(−κ), which cannot overflow.
    """

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """Return `x cos θ + y sin θ − log 2π I₀(κ)`, for the angle θ."""
        x, y, kappa = _von_mises_parameters(outputs)
        angles = actions.double()
        # Since log I₀(κ) = κ + log i0e(κ), κ is subtracted here, and log 2π i0e(κ) below.
        below_peak = x * angles.cos() + y * angles.sin() - kappa
        log_probs: Tensor = below_peak - torch.log(2 * math.pi * i0e(kappa))
        return log_probs.sum(dim=-1).float()

    def entropy(self, outputs: Tensor) -> Tensor:
        """Return `log 2π I₀(κ) − κ I₁(κ) / I₀(κ)`."""
        _, _, kappa = _von_mises_parameters(outputs)
        scaled_i0 = i0e(kappa)
        # The 1 in the second term restores the κ of log I₀(κ) = κ + log i0e(κ).
        entropies = torch.log(2 * math.pi * scaled_i0) + kappa * (1 - i1e(kappa) / scaled_i0)
        return torch.sum(entropies, dim=-1).float()


def _von_mises_parameters(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return x, y and their length κ, each as float64 `[batch, axis]`."""
    x = outputs[:, 0::2].double()
    y = outputs[:, 1::2].double()
    kappa = (x.square() + y.square() + KAPPA_FLOOR**2).sqrt()
    return x, y, kappa


class Joint:
    """A discrete part, a continuous part, or both. They are independent, so their terms add up."""

    def __init__(self, joint: distributions.Joint, raw_log_std: Tensor) -> None:
        self._joint = joint
        self._parts = [in_torch(part, raw_log_std) for part in joint.parts]

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """Return the sum of the parts' log-probabilities."""
        outputs_by_part = self._joint.split_outputs(outputs)
        actions_by_part = self._joint.split_actions(actions)
        if self._joint.discrete is not None:
            actions_by_part[0] = actions_by_part[0].long()  # A joint action's choices are floats.
        log_probs = []
        for index, part in enumerate(self._parts):
            log_probs.append(part.log_prob(outputs_by_part[index], actions_by_part[index]))
        return sum(log_probs[1:], start=log_probs[0])

    def entropy(self, outputs: Tensor) -> Tensor:
        """Return the sum of the parts' entropies."""
        entropies = []
        for part, part_outputs in zip(self._parts, self._joint.split_outputs(outputs), strict=True):
            entropies.append(part.entropy(part_outputs))
        return sum(entropies[1:], start=entropies[0])


def bounded_log_std(raw_log_std: Tensor) -> Tensor:
    """Return log σ, which a tanh keeps within ±`LOG_STD_LIMIT`."""
    return LOG_STD_LIMIT * (raw_log_std / LOG_STD_LIMIT).tanh()


def in_torch(
    distribution: distributions.Distribution, raw_log_std: Tensor
) -> Categorical | Gaussian | Circular | Joint:
    """Return the torch counterpart of a policy's distribution, on the device of `raw_log_std`."""
    if isinstance(distribution, distributions.Joint):
        return Joint(distribution, raw_log_std)
    if isinstance(distribution, distributions.Categorical):
        grid = torch.from_numpy(distribution.grid).to(raw_log_std.device)
        return Categorical(grid, distribution.size)
    if isinstance(distribution, distributions.Circular):
        return Circular()
    if isinstance(distribution, distributions.Squashed):
        return Squashed(raw_log_std)
    return Gaussian(raw_log_std)
