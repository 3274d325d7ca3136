"""The synchronous training loop: collect, estimate, update, tell the listeners."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from upslope.envs.vector import Envs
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


def run_loop(
    job: Job, state: State, envs: Envs, learner: Learner, listeners: Sequence[Listener]
) -> None:
    settings, recipe = job.algorithm, recipe_for(job.algorithm)
    started = time.perf_counter() - state.seconds
    while state.step < job.steps:
        lr = settings.lr + (settings.lr_final - settings.lr) * state.step / job.steps

        rollout = collect(state, envs, learner, settings.horizon)
        state.episodes.record(rollout, settings.gamma)
        if state.pending is not None:
            rollout, state.pending = state.pending.followed_by(rollout), None
        if recipe.max_pending and state.step < job.steps:
            rollout, state.pending = split_finished(rollout, recipe.max_pending)
        if not rollout.valid.any():
            continue

        batch, explained_variance = estimate(
            rollout,
            learner,
            gamma=settings.gamma,
            gae_lambda=recipe.gae_lambda,
            reward_scale=state.episodes.reward_scale() if settings.normalize_rewards else 1.0,
            standardize=settings.normalize_advantages,
        )
        diagnostics = update(
            batch,
            learner,
            state.rng,
            lr=lr,
            epochs=recipe.epochs,
            minibatches=settings.minibatches,
            target_kl=recipe.target_kl,
        )

        state.seconds = time.perf_counter() - started
        row = {
            "step": state.step,
            "seconds": state.seconds,
            **state.episodes.metrics(),
            "lr": lr,
            **diagnostics,
            "explained_variance": explained_variance if recipe.critic else None,
        }
        if not recipe.critic:
            row["value_loss"] = None
        answers = [listener(dict(row)) for listener in listeners]
        if any(answer is False or answer is np.False_ for answer in answers):
            return
