"""Each distribution's log-probability and entropy. `policy/distributions.py` describes them."""

import math
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.special import i0e, i1e

from upslope.policy import distributions
from upslope.policy.distributions import KAPPA_FLOOR, LOG_STD_LIMIT
from upslope.policy.masks import MASKED

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Categorical:
    def __init__(self, grid: Tensor, size: int) -> None:
        self._grid, self._size = grid, size

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return self._log_softmax(outputs).gather(-1, actions.unsqueeze(-1)).sum(dim=(1, 2))

    def entropy(self, outputs: Tensor) -> Tensor:
        log_probs = self._log_softmax(outputs)
        return -(log_probs.exp() * log_probs).sum(dim=(1, 2))

    def _log_softmax(self, outputs: Tensor) -> Tensor:
        """`[batch, group, choice]`. Smaller groups are padded with masked choices."""
        if self._size < self._grid.numel():
            padded = outputs.new_full((len(outputs), *self._grid.shape), MASKED)
            outputs = padded.masked_scatter(self._grid, outputs)
        return outputs.view(-1, *self._grid.shape).log_softmax(dim=-1)


class Gaussian:
    def __init__(self, raw_log_std: Tensor) -> None:
        self._raw_log_std = raw_log_std

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        log_std = self._log_std()
        scores = (actions - outputs) * (-log_std).exp()
        return -(0.5 * scores.square() + log_std + _HALF_LOG_TWO_PI).sum(dim=-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        return (self._log_std() + 0.5 + _HALF_LOG_TWO_PI).sum().expand(len(outputs))

    def _log_std(self) -> Tensor:
        return LOG_STD_LIMIT * (self._raw_log_std / LOG_STD_LIMIT).tanh()


class Squashed(Gaussian):
    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """`log N(u) + 2 log cosh u`. The usual `−log(1 − tanh² u)` is infinite from u = 9."""
        log_cosh = actions + softplus(-2 * actions) - math.log(2)
        return super().log_prob(outputs, actions) + 2 * log_cosh.sum(dim=-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        """`H(N) − 2 E[log cosh u]`, which falls as the mean nears saturation, so the entropy bonus
        pulls it back. Through `LOGISTIC_WEIGHTS`, the expectation is a sum of E|normal|, exact at
        deviations where quadrature would need thousands of points."""
        added = outputs.new_tensor(distributions.LOGISTIC_VARIANCES)
        weights = outputs.new_tensor(distributions.LOGISTIC_WEIGHTS)
        means = outputs[..., None]
        widths = (2 * ((2 * self._log_std()).exp()[:, None] + added)).sqrt()
        scores = means / widths
        folded = means * scores.erf() + widths * (-scores.square()).exp() / math.sqrt(math.pi)
        log_cosh = folded @ weights - math.log(2)
        return super().entropy(outputs) - 2 * log_cosh.sum(dim=-1)


class Circular:
    """The arithmetic is in float64, since terms of size κ cancel."""

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        (x, y, kappa), angles = _parameters(outputs), actions.double()
        peaked = x * angles.cos() + y * angles.sin() - kappa
        return (peaked - torch.log(2 * math.pi * i0e(kappa))).sum(dim=-1).float()

    def entropy(self, outputs: Tensor) -> Tensor:
        """`log(2π I₀) − κ I₁ / I₀`, with the Bessel functions scaled by `exp(−κ)`."""
        *_, kappa = _parameters(outputs)
        scaled = i0e(kappa)
        entropies = torch.log(2 * math.pi * scaled) + kappa * (1 - i1e(kappa) / scaled)
        return torch.sum(entropies, dim=-1).float()


def _parameters(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, y = outputs[:, 0::2].double(), outputs[:, 1::2].double()
    return x, y, (x.square() + y.square() + KAPPA_FLOOR**2).sqrt()


class Joint:
    """The parts are independent, so their log-probabilities and their entropies add up."""

    def __init__(self, joint: distributions.Joint, raw_log_std: Tensor) -> None:
        self._joint = joint
        self._parts = [in_torch(part, raw_log_std) for part in joint.parts]

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        outputs_of, actions_of = (
            self._joint.split_outputs(outputs),
            self._joint.split_actions(actions),
        )
        if self._joint.discrete is not None:
            actions_of[0] = actions_of[0].long()
        each = zip(self._parts, outputs_of, actions_of, strict=True)
        return reduce(torch.add, (part.log_prob(*own) for part, *own in each))

    def entropy(self, outputs: Tensor) -> Tensor:
        each = zip(self._parts, self._joint.split_outputs(outputs), strict=True)
        return reduce(torch.add, (part.entropy(own) for part, own in each))


def in_torch(
    distribution: distributions.Distribution, raw_log_std: Tensor
) -> Categorical | Gaussian | Circular | Joint:
    if isinstance(distribution, distributions.Joint):
        return Joint(distribution, raw_log_std)
    if isinstance(distribution, distributions.Categorical):
        grid = torch.from_numpy(distribution.grid).to(raw_log_std.device)
        return Categorical(grid, distribution.size)
    if isinstance(distribution, distributions.Circular):
        return Circular()
    squashed = isinstance(distribution, distributions.Squashed)
    return Squashed(raw_log_std) if squashed else Gaussian(raw_log_std)
