"""Seeing the batches that a run learns from."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from upslope.config.run import RunConfig
from upslope.envs.recipe import Recipe
from upslope.run import trainer
from upslope.run.setup import set_up

RAW = {"normalize_rewards": False, "normalize_advantages": False, "normalize_observations": False}


def train_with(setup, learner):
    with patch.object(trainer, "learner_for", lambda _: learner):
        return trainer.run_training(setup)


def watch(env, algorithm, steps, values=None):
    """Train, and return the run and each batch that the learner saw. `values` is a fixed critic."""
    batches = []
    with set_up(RunConfig(algorithm=algorithm, steps=steps), Recipe(env)) as setup:
        learner = trainer.learner_for(setup)
        compute_gradients = learner.compute_gradients
        learner.compute_gradients = lambda batch: batches.append(batch) or compute_gradients(batch)
        if values is not None:
            learner.values = values
        return SimpleNamespace(metrics=train_with(setup, learner)), batches


def joined(batches, field):
    return np.concatenate([getattr(batch, field) for batch in batches])
