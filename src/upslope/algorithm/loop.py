"""The training loop: collect a rollout, estimate its advantages, take gradient steps.

This is PPO (Schulman et al., 2017). By default a rollout is 64 steps of 16 envs, and it gets 6
epochs of 4 minibatches. A2C, A3C and REINFORCE run the same loop with other settings: see `as_ppo`.
GePPO makes one pass over each of its last 8 rollouts, which `reuse.py` weighs for their age.

The loss and the optimizer's step are the learner's. `backends/numba/learner.py` is the default,
with hand-written gradients. `backends/torch/learner.py` does the same in plain PyTorch.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from upslope.algorithm.advantages import explained_variance, generalized_advantages, standardized
from upslope.algorithm.collector import Collector
from upslope.algorithm.learner import Diagnostics, Learner
from upslope.algorithm.reuse import MIN_WEIGHT, reweighted
from upslope.algorithm.rollout import Batch, Rollout, Statistics, joined, minibatches
from upslope.algorithm.soap import Soap
from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.config.algorithms import Algorithm, GePPO

_AIMED_KL_SHARE = 0.3
"""SOAP paces the actor so that an update ends near this share of `target_kl`."""


class Update(NamedTuple):
    """What one turn of the loop did."""

    statistics: Statistics
    metrics: dict[str, Any] | None
    """None if there was nothing to learn from yet, as when REINFORCE waits for episodes to end."""
    peak_kl: float = 0.0
    """The largest KL divergence that the update caused. The trainer fills it in."""


def train(
    settings: GePPO, steps: int, state: State, collector: Collector, learner: Learner
) -> Iterator[Update]:
    """Train until `steps` env steps are taken, and yield after each update."""
    while state.step < steps:
        lr = settings.lr + (settings.lr_final - settings.lr) * state.step / steps
        rollout, statistics = collector.collect(state)
        state.merge(statistics)  # Counts the steps, and updates the running means and variances.

        metrics = None
        if statistics.ready_steps > 0:  # REINFORCE may have none, while its episodes go on.
            rollouts = state.open_episodes.latest_rollouts(rollout, settings.reuse)
            parts = min(settings.minibatches * len(rollouts), statistics.ready_steps)
            metrics = _learn(rollouts, parts, lr, state, learner, settings)
            del rollouts

        del rollout  # With images, it is most of the run's memory.
        # Only now switch to the new observation statistics: the update must see what the actor saw.
        state.agent.encoder.refresh()
        yield Update(statistics, metrics)


def _learn(
    rollouts: tuple[Rollout, ...],
    parts: int,
    lr: float,
    state: State,
    learner: Learner,
    settings: GePPO,
) -> dict[str, Any]:
    """Update the agent on these rollouts, in `parts` minibatches an epoch. Returns the metrics."""
    rollout = learner.to_device(joined(*rollouts))  # For a GPU. The default learner does nothing.
    weights = None
    if len(rollouts) > 1:
        rollout, weights = reweighted(rollout, learner)
    # Rewards are divided by the running root mean square of the discounted return.
    scale = state.reward_scale() if settings.normalize_rewards else 1.0
    advantages, returns, explained = estimate_advantages(rollout, scale, learner, settings, weights)
    if weights is not None:
        rollout = replace(rollout, valid=rollout.valid & (weights > MIN_WEIGHT))
    batches = minibatches(
        rollout, advantages, returns, settings.epochs, parts, state.rng, settings.recurrent
    )
    metrics, final_kl = _optimize(batches, learner, lr, settings.target_kl)
    if isinstance(state.adam, Soap):
        state.adam.pace(final_kl, aim=_AIMED_KL_SHARE * settings.target_kl)
    metrics["explained_variance"] = explained
    return metrics


def estimate_advantages(
    rollout: Rollout,
    reward_scale: float,
    learner: Learner,
    settings: GePPO,
    weights: Array | None = None,
) -> tuple[Array, Array, float | None]:
    """Return the advantages and the returns, `[time, env]`, and the critic's explained variance.

    `weights` are the steps' importance weights, if some were taken by an earlier policy.
    """
    # The critic runs once on the whole rollout, which is faster than once at each step.
    # `valid` leaves out the steps that a vector env spends on its resets.
    valid = rollout.valid
    values = np.zeros(valid.shape)
    values[valid] = learner.values(rollout.flatten(rollout.features))
    next_values = np.vstack([values[1:], learner.values(rollout.next_features)])
    # A time limit bootstraps from where the episode stopped, and not from the next one's start.
    next_values[rollout.truncated] = learner.values(rollout.final_features)

    traces = None if weights is None else np.minimum(weights, 1)
    advantages = generalized_advantages(
        rewards=rollout.rewards / reward_scale,
        values=values,
        next_values=next_values,
        terminated=rollout.terminated,
        truncated=rollout.truncated,
        gamma=settings.gamma,
        gae_lambda=float(settings.gae_lambda),  # The set-up has replaced "auto" with a number.
        traces=traces,
    )
    returns = values + (advantages if traces is None else traces * advantages)

    # Under torchrun, `all_gather` joins every rank's numbers. Otherwise it returns its argument.
    all_values = learner.all_gather(values[valid])
    all_advantages = learner.all_gather(advantages[valid])
    if settings.normalize_advantages:
        advantages = standardized(advantages, whole_batch=all_advantages)
    if weights is not None:
        advantages = weights * advantages
    all_returns = all_advantages + all_values
    return advantages, returns, explained_variance(all_values, all_returns)


def _optimize(
    batches: Iterator[Batch], learner: Learner, lr: float, target_kl: float
) -> tuple[dict[str, Any], float]:
    """Take a step on each minibatch, until the policy has moved too far.

    Returns the mean metrics, and the KL divergence that was measured last.
    """
    history: list[tuple[float, ...]] = []
    for batch in batches:
        diagnostics = learner.compute_gradients(batch)
        if history and diagnostics.approx_kl > target_kl:  # The first step is always taken.
            break
        grad_norm = learner.apply_gradients(lr)
        history.append((*diagnostics, grad_norm))
    learner.finish_update()  # Copies the weights back from a GPU, or from A3C's shared memory.

    metrics: dict[str, Any] = {"lr": lr}
    for column, name in enumerate([*Diagnostics._fields, "grad_norm"]):
        metrics[name] = sum(row[column] for row in history) / len(history)
    metrics["gradient_steps"] = len(history)
    return metrics, diagnostics.approx_kl


def as_ppo(algorithm: Algorithm) -> GePPO:
    """Return the settings with which the loop computes this algorithm's update.

    They are GePPO's, which are the most general. With one rollout and Adam, GePPO is PPO. With one
    epoch and no clipping, PPO's gradient is the plain policy gradient, as in A2C. With λ = 1 as
    well, the advantage is the return minus the value, as in A3C and REINFORCE.
    """
    plain_ppo = {"reuse": 1, "optimizer": "adam", "exploration": 0.0}
    plain_gradient = {"gae_lambda": 1.0, "epochs": 1, "clip": math.inf, "target_kl": math.inf}
    own_settings = {name: value for name, value in algorithm if name in GePPO.model_fields}
    return GePPO.model_validate(plain_ppo | plain_gradient | own_settings)
