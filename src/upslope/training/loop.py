"""The training loop: collect, estimate, update, tell the listeners."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from upslope.envs.protocol import Envs
from upslope.learners.protocol import Learner
from upslope.settings.job import Job
from upslope.training.collect import collect
from upslope.training.estimate import estimate
from upslope.training.recipe import recipe_for
from upslope.training.rollout import split_finished
from upslope.training.state import State
from upslope.training.update import update

Row = dict[str, Any]
Listener = Callable[[Row], object]
"""Hears each update's metrics. It returns False to stop the run."""


def updates(job: Job, state: State, envs: Envs, learner: Learner) -> Iterator[Row]:
    """Train until `job.steps`, and yield each update's diagnostics. Every A3C worker runs this."""
    settings, recipe = job.algorithm, recipe_for(job.algorithm)
    while state.step < job.steps:
        lr = settings.lr + (settings.lr_final - settings.lr) * state.step / job.steps

        rollout = collect(state, envs, learner, settings.horizon)
        state.episodes.record(rollout, settings.gamma)
        if settings.end_at_reward:
            rollout = rollout.ending_at_rewards()
        if state.pending is not None:
            rollout, state.pending = state.pending.followed_by(rollout), None
        if recipe.max_pending and state.step < job.steps:
            rollout, state.pending = split_finished(rollout, recipe.max_pending)
        if not rollout.valid.any():
            state.agent.encoder.refresh()
            continue

        batch, explained_variance = estimate(
            rollout,
            learner,
            gamma=settings.gamma,
            gae_lambda=recipe.gae_lambda,
            reward_scale=state.episodes.reward_scale() if settings.normalize_rewards else 1.0,
            standardize=settings.normalize_advantages,
        )
        del rollout  # With images, it and the batch are most of the run's memory.
        diagnostics = update(
            batch,
            learner,
            state.rng,
            lr=lr,
            epochs=recipe.epochs,
            minibatches=settings.minibatches,
            target_kl=recipe.target_kl,
        )
        del batch
        state.agent.encoder.refresh()  # Only now: the update must see what the actor saw.

        row = {"lr": lr, **diagnostics, "explained_variance": explained_variance}
        yield row if recipe.critic else row | {"value_loss": None, "explained_variance": None}


def announce(state: State, diagnostics: Iterator[Row], listeners: Sequence[Listener]) -> None:
    """Give each update's row of metrics to the listeners, until one of them says stop."""
    started = time.perf_counter() - state.seconds
    for details in diagnostics:
        state.seconds = time.perf_counter() - started
        row = {"step": state.step, "seconds": state.seconds, **state.episodes.metrics(), **details}
        answers = [listener(dict(row)) for listener in listeners]
        if any(answer is False or answer is np.False_ for answer in answers):
            return
