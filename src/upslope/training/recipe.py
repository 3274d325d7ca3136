"""All the ways in which the algorithms' updates differ. One loop and one loss serve them."""

import math
from dataclasses import dataclass

from upslope.config.algorithms import A2C, A3C, PPO, REINFORCE, Algorithm


@dataclass(frozen=True, kw_only=True)
class Recipe:
    critic: bool = True
    gae_lambda: float = 1.0
    max_pending: int = 0
    """Steps that may wait for their episode to end. With none, each rollout is used at once."""
    epochs: int = 1
    clip: float = math.inf
    target_kl: float = math.inf


def recipe_for(algorithm: Algorithm) -> Recipe:
    """For settings with no `auto` left."""
    if isinstance(algorithm, REINFORCE):
        return Recipe(critic=algorithm.baseline, max_pending=algorithm.max_pending)
    if isinstance(algorithm, A2C):
        return Recipe(gae_lambda=float(algorithm.gae_lambda))
    if isinstance(algorithm, A3C):
        return Recipe()
    assert isinstance(algorithm, PPO)
    return Recipe(
        gae_lambda=float(algorithm.gae_lambda),
        epochs=algorithm.epochs,
        clip=algorithm.clip,
        target_kl=algorithm.target_kl,
    )
