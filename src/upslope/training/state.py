"""All that a run changes as it goes, outside the envs."""

from dataclasses import dataclass

import numpy as np

from upslope.arrays import Array
from upslope.learners.protocol import Adam
from upslope.policy.agent import Agent
from upslope.training.episodes import Episodes
from upslope.training.rollout import Rollout


@dataclass(kw_only=True)
class State:
    agent: Agent
    """The weights and the observation statistics."""
    adam: Adam
    rng: np.random.Generator
    """Draws the actions and shuffles the batches."""
    observations: Array
    """What each env shows now, `[env, ...]`."""
    episodes: Episodes
    pending: Rollout | None = None
    """REINFORCE's steps that wait for their episode to end."""
    step: int = 0
    seconds: float = 0.0
