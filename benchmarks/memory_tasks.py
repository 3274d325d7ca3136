"""Tasks that a policy without memory cannot solve."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformObservation

FORWARD, WAIT, LEFT, RIGHT = range(4)


def without_speeds(env: gymnasium.Env) -> gymnasium.Env:
    """A wrapper for CartPole, which leaves the cart's position and the pole's angle."""
    space = env.observation_space
    return TransformObservation(env, lambda state: state[::2], Box(space.low[::2], space.high[::2]))


class Corridor(gymnasium.Env):
    """The first observation says which way to turn, `length` steps later. The right turn pays 1,
    and the wrong one -1. Turning is masked until then, and every observation has some noise."""

    observation_space = Box(-1, 1, (3,))
    action_space = Discrete(4)

    def __init__(self, length: int = 15) -> None:
        self.length = length

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.turn, self.time = self.np_random.choice([LEFT, RIGHT]), 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        assert self.action_masks()[action]
        ended = self.time == self.length
        self.time += 1
        return self.observe(), ended * (1.0 if action == self.turn else -1.0), ended, False, {}

    def action_masks(self) -> list[bool]:
        at_junction = self.time == self.length
        return [not at_junction, not at_junction, at_junction, at_junction]

    def observe(self) -> np.ndarray:
        cue = 0 if self.time else 1 if self.turn == RIGHT else -1
        return np.float32([cue, self.time == self.length, self.np_random.uniform(-1, 1)])
