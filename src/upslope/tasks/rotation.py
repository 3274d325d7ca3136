"""`upslope/Rotation-v0`: point at a target that may lie anywhere on the circle."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from upslope.arrays import Array

EPISODE_STEPS = 5
BEST_REWARD = 40.0


class Rotation(gymnasium.Env[Array, Array]):
    """Shows five targets, one after another, and pays for pointing at each.

    The observation is the target's cosine and sine, and the share of the episode that has passed.
    The action is an angle from −π to π. With the miss measured the short way round,

        reward = 40 × (1 − miss / π)
    """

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
        """The last step's target and angle."""
        return self._show_new_target(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Pay for how near the angle is to the target, and show the next target."""
        angle = np.asarray(action, float).item()
        miss = abs(math.remainder(angle - self.target, math.tau))
        reward = BEST_REWARD * (1 - miss / math.pi)
        self.last_aim = self.target, angle
        self.time += 1
        terminated = self.time == EPISODE_STEPS
        return self._show_new_target(), reward, terminated, False, {}

    def render(self) -> Any:
        """Draw the last action's angle, and the target that it was aimed at."""
        from upslope.tasks.rendering import draw_dial

        if not self.render_mode:
            return None
        if self.last_aim is None:
            return draw_dial(self.target, angle=None)
        target, angle = self.last_aim
        return draw_dial(target, angle)

    def _show_new_target(self) -> Array:
        """Pick the next target at random, and return the observation that shows it."""
        self.target = self.np_random.uniform(-math.pi, math.pi)
        observation = [math.cos(self.target), math.sin(self.target), self.time / EPISODE_STEPS]
        return np.array(observation, np.float32)
