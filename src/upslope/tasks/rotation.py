"""`upslope/Rotation-v0`: point at a target that may lie anywhere on the circle."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from upslope.arrays import Array

STEPS = 5
BEST_REWARD = 40.0


class Rotation(gymnasium.Env[Array, Array]):
    """Five targets, one after another. The observation is the target's cosine and sine, and the
    share of the episode that has passed. The action is an angle from −π to π. The reward falls in a
    straight line from 40 on the target to 0 opposite it, the short way round."""

    def __init__(self, render_mode: None = None) -> None:
        self.observation_space = Box(-1, 1, (3,), np.float32)
        self.action_space = Box(-math.pi, math.pi, (1,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self.time = 0
        return self._next_target(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        miss = abs(math.remainder(np.asarray(action, float).item() - self.target, math.tau))
        self.time += 1
        reward = BEST_REWARD * (1 - miss / math.pi)
        return self._next_target(), reward, self.time == STEPS, False, {}

    def _next_target(self) -> Array:
        self.target = self.np_random.uniform(-math.pi, math.pi)
        shown = [math.cos(self.target), math.sin(self.target), self.time / STEPS]
        return np.array(shown, np.float32)
