"""The env that most of these scripts train on: a walk along a line, which pays its position."""

import gymnasium as gym
import numpy as np


class Walk(gym.Env):
    action_space = gym.spaces.Discrete(3)

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def look(self):
        return np.float32([self.x, self.rng.normal()])

    def reset(self, seed=None, options=None):
        self.x, self.age = self.rng.uniform(-0.5, 0.5), 0
        return self.look(), {}

    def step(self, action):
        self.x += 0.4 * (float(np.squeeze(action)) - 1)
        self.age += 1
        return self.look(), self.x + self.rng.normal(0, 0.1), abs(self.x) > 1.2, self.age >= 9, {}


class ContinuousWalk(Walk):
    action_space = gym.spaces.Box(-9, 9, ())
