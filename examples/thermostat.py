"""An env of your own: keep a room at 21 °C while the weather drifts.

upslope train ppo examples/thermostat.py:Thermostat --env-option leak=0.1
"""

from typing import Any

import gymnasium
import numpy as np


class Thermostat(gymnasium.Env):
    """Sees the temperatures inside and outside, and sets the heater's power in kW."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Box(0, 5, (1,))

    def __init__(self, leak: float = 0.05) -> None:
        self.leak = leak

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.inside, self.outside = self.np_random.uniform([15, -5], [25, 15])
        self.steps = 0
        return np.array([self.inside, self.outside]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.inside += float(action[0]) - self.leak * (self.inside - self.outside)
        self.outside += self.np_random.normal(0, 0.2)
        self.steps += 1
        # The room goes on after the last step, so the episode is truncated and not terminated.
        truncated = self.steps == 100
        return np.array([self.inside, self.outside]), -abs(self.inside - 21), False, truncated, {}
