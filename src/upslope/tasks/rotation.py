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

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = Box(-1, 1, (3,), np.float32)
        self.action_space = Box(-math.pi, math.pi, (1,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self.time = 0
        self.last_aim: tuple[float, float] | None = None
        return self._next_target(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        angle = np.asarray(action, float).item()
        miss = abs(math.remainder(angle - self.target, math.tau))
        self.last_aim = self.target, angle
        self.time += 1
        reward = BEST_REWARD * (1 - miss / math.pi)
        return self._next_target(), reward, self.time == STEPS, False, {}

    def render(self) -> Any:
        """The last action's angle, and the target that it was aimed at."""
        from upslope.tasks.rendering import dial

        return dial(*self.last_aim or (self.target, None)) if self.render_mode else None

    def _next_target(self) -> Array:
        self.target = self.np_random.uniform(-math.pi, math.pi)
        shown = [math.cos(self.target), math.sin(self.target), self.time / STEPS]
        return np.array(shown, np.float32)
