"""The training loop: collect a rollout, estimate its advantages, take gradient steps.

This is PPO (Schulman et al., 2017). A2C, A3C and REINFORCE run the same loop with one epoch and no
clipping: see `as_ppo`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from upslope.algorithm.advantages import explained_variance, generalized_advantages, standardized
from upslope.algorithm.collector import Collector
from upslope.algorithm.learner import Diagnostics, Learner
from upslope.algorithm.rollout import Batch, Rollout, Statistics, minibatches
from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.config.algorithms import PPO


class Update(NamedTuple):
    statistics: Statistics
    metrics: dict[str, Any] | None
    """None if there was nothing to learn from yet, as when REINFORCE waits for episodes to end."""
    peak_kl: float = 0.0


def train(
    settings: PPO, steps: int, state: State, collector: Collector, learner: Learner
) -> Iterator[Update]:
    """Yields after each update, until `steps` env steps are taken."""
    while state.step < steps:
        lr = settings.lr + (settings.lr_final - settings.lr) * state.step / steps
        rollout, statistics = collector.collect(state)
        state.merge(statistics)

        metrics = None
        if statistics.batch_size > 0:
            rollout = learner.to_device(rollout)
            scale = state.reward_scale() if settings.normalize_rewards else 1.0
            advantages, returns, explained = _estimate_advantages(rollout, scale, learner, settings)
            count = min(settings.minibatches, statistics.batch_size)
            batches = minibatches(rollout, advantages, returns, settings.epochs, count, state.rng)
            metrics = _optimize(batches, learner, lr, settings.target_kl)
            metrics["explained_variance"] = explained
            del batches

        del rollout  # With images, it is most of the run's memory.
        # Only now may the normalization change: the update had to see what the actor saw.
        state.agent.encoder.refresh()
        yield Update(statistics, metrics)


def _estimate_advantages(
    rollout: Rollout, reward_scale: float, learner: Learner, settings: PPO
) -> tuple[Array, Array, float | None]:
    """The advantages and the returns, `[time, env]`, and the variance that the critic explains."""
    valid, values = rollout.valid, np.zeros(rollout.valid.shape)
    values[valid] = learner.values(rollout.flatten(rollout.features))
    next_values = np.vstack([values[1:], learner.values(rollout.next_features)])
    next_values[rollout.truncated] = learner.values(rollout.final_features)

    advantages = generalized_advantages(
        rewards=rollout.rewards / reward_scale,
        values=values,
        next_values=next_values,
        terminated=rollout.terminated,
        truncated=rollout.truncated,
        gamma=settings.gamma,
        gae_lambda=float(settings.gae_lambda),
    )
    returns = advantages + values

    all_values, all_advantages = learner.gather(values[valid]), learner.gather(advantages[valid])
    if settings.normalize_advantages:
        advantages = standardized(advantages, among=all_advantages)
    return advantages, returns, explained_variance(all_values, all_values + all_advantages)


def _optimize(
    batches: Iterator[Batch], learner: Learner, lr: float, target_kl: float
) -> dict[str, Any]:
    """One gradient step on each minibatch, until the policy has moved too far."""
    history: list[tuple[float, ...]] = []
    for batch in batches:
        diagnostics = learner.compute_gradients(batch)
        if history and diagnostics.approx_kl > target_kl:
            break
        grad_norm = learner.apply_gradients(lr)
        history.append((*diagnostics, grad_norm))
    learner.finish_update()

    means = [sum(column) / len(column) for column in zip(*history, strict=True)]
    names = (*Diagnostics._fields, "grad_norm")
    return {"lr": lr, **dict(zip(names, means, strict=True)), "gradient_steps": len(history)}
