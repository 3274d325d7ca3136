"""Seeing the batches that a run learns from."""

import numpy as np

from upslope.config.run import RunConfig
from upslope.running import execute, prepare

RAW = {"normalize_rewards": False, "normalize_advantages": False, "normalize_observations": False}


def watch(env, algorithm, steps, values=None):
    """Train, and return the run and each batch that the learner saw. `values` is a fixed critic."""
    batches = []
    with prepare(RunConfig(algorithm=algorithm, steps=steps), env) as setup:
        differentiate = setup.learner.differentiate
        setup.learner.differentiate = lambda batch: batches.append(batch) or differentiate(batch)
        if values is not None:
            setup.learner.values = values
        return execute(setup, None, None), batches


def joined(batches, field):
    return np.concatenate([getattr(batch, field) for batch in batches])
