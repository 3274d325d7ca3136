"""Returns and advantages, over rollouts shaped `[time, env]`."""

import numpy as np

from upslope.arrays import Array

_STD_EPSILON = 1e-8
"""Keeps equal advantages from being divided by zero."""

_LEAST_VARIANCE = 1e-12
"""Returns that vary less than this differ only by rounding."""


def discounted_sums(terms: Array, discounts: Array) -> Array:
    """Solve `sums[t] = terms[t] + discounts[t] * sums[t + 1]`, with zero after the last step.

    With rewards for terms, and discounts of γ that are 0 wherever an episode ends, these are the
    Monte Carlo returns.

    The usual `for t in reversed(...)` gives the same numbers. This is a parallel scan: each round
    doubles the terms in every sum, so Python runs log2(time) rounds and not one for each step.
    """
    assert terms.shape == discounts.shape
    sums = terms.astype(np.float64)
    discounts = discounts.astype(np.float64)
    span = 1
    while span < len(sums):
        sums[:-span] += discounts[:-span] * sums[span:]
        discounts[:-span] *= discounts[span:]
        span *= 2
    return sums


def generalized_advantages(
    *,
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: float,
    gae_lambda: float,
    traces: Array | None = None,
) -> Array:
    """Estimate the advantages by GAE (Schulman et al., 2016). Every array is `[time, env]`.

        δ[t] = r[t] + γ V(s'[t]) (1 − terminated[t]) − V(s[t])
        A[t] = δ[t] + γ λ (1 − ended[t]) A[t + 1]

    `next_values` is V of the state that each step really led to: at a time limit, the episode's
    final state and not the next episode's first. A time limit thus bootstraps, a terminal state
    does not, and both stop the sum.

    With λ = 1 the values in between cancel, and `A + V` is the discounted return up to the end of
    the episode (Monte Carlo) or of the rollout (n-step).

    Steps that an earlier policy μ took have `traces`, `c = min(1, π(a|s) / μ(a|s))`. Each sum then
    goes on only as far as the current policy π would have acted alike, and `V + c A` is the target
    of V-trace (Espeholt et al., 2018):

        A[t] = δ[t] + γ λ (1 − ended[t]) c[t + 1] A[t + 1]
    """
    assert rewards.ndim == 2
    assert rewards.shape == values.shape == next_values.shape == terminated.shape == truncated.shape
    deltas = rewards + gamma * np.where(terminated, 0.0, next_values) - values
    ended = terminated | truncated
    discounts = gamma * gae_lambda * ~ended
    if traces is not None:
        discounts[:-1] *= traces[1:]
    return discounted_sums(deltas, discounts)


def standardized(advantages: Array, whole_batch: Array) -> Array:
    """Return `(A − mean) / std`, with the mean and the standard deviation of `whole_batch`.

    A batch of one is left as it is, since centring would erase it.
    """
    assert whole_batch.ndim == 1
    if len(whole_batch) < 2:
        return advantages
    return np.asarray((advantages - whole_batch.mean()) / (whole_batch.std() + _STD_EPSILON))


def explained_variance(values: Array, returns: Array) -> float | None:
    """Return `1 − Var(returns − values) / Var(returns)`, or None where the returns do not vary."""
    assert values.ndim == 1
    assert values.shape == returns.shape
    variance = returns.var()
    if variance > _LEAST_VARIANCE:
        return float(1 - (returns - values).var() / variance)
    return None
