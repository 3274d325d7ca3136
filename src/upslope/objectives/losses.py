"""The loss and its diagnostics. Every argument is `[sample]`, and every result a scalar.

Shapes are asserted because `[sample, 1]` against `[sample]` broadcasts without an error. Targets
are detached here, so that no caller can forget to.
"""

import torch
from torch import Tensor


def clipped_surrogate(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float
) -> Tensor:
    """PPO's policy loss (Schulman et al., 2017).

        ρ = π(a|s) / π_old(a|s)
        L = −mean(min(ρ A, clamp(ρ, 1 − clip, 1 + clip) A))

    On fresh data ρ = 1 and ∇ρ = ∇log π, so the gradient is that of REINFORCE and A2C.
    """
    _assert_vectors(log_probs, old_log_probs, advantages)
    ratios = (log_probs - old_log_probs.detach()).exp()
    advantages = advantages.detach()
    clamped = ratios.clamp(1 - clip, 1 + clip)
    return -torch.minimum(ratios * advantages, clamped * advantages).mean()


def value_loss(values: Tensor, returns: Tensor) -> Tensor:
    """`mean((V − G)²)`."""
    _assert_vectors(values, returns)
    return (values - returns.detach()).square().mean()


def approximate_kl(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """`mean(ρ − 1 − log ρ)`: an unbiased estimate of KL(π_old ‖ π) that is never negative."""
    _assert_vectors(log_probs, old_log_probs)
    log_ratios = (log_probs - old_log_probs).detach()
    return (log_ratios.expm1() - log_ratios).mean()


def clip_fraction(log_probs: Tensor, old_log_probs: Tensor, clip: float) -> Tensor:
    """The share of samples with `|ρ − 1| > clip`."""
    _assert_vectors(log_probs, old_log_probs)
    return ((log_probs - old_log_probs).detach().expm1().abs() > clip).float().mean()


def _assert_vectors(first: Tensor, *others: Tensor) -> None:
    assert first.ndim == 1
    assert all(other.shape == first.shape for other in others)
