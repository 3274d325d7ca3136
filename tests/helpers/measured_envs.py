"""Envs with measures of their own in `info`, and baselines for them."""

import math

import numpy as np
from tiny_envs import Ladder


class Numbered(Ladder):
    """Counts its own episodes, which have three steps."""

    number = 0

    def step(self, action):
        *result, _ = super().step(action)
        info = {"time": self.time, "text": "a", "array": np.ones(2)}
        if self.time == 3:
            self.number = number = self.number + 1
            info |= {"number": number, "is_even": number % 2 == 0, "never_finite": math.inf}
            info["nan_if_odd"] = math.nan if number % 2 else float(number)
            info |= {"only_if_odd": number} if number % 2 else {}
            info |= {"only_at_first": 5} if number == 1 else {}
        return *result, info


class Tradeoff(Ladder):
    """Action 1 pays 1 and some noise, and is a risk. An episode has three steps."""

    def __init__(self, noise=0.0):
        super().__init__()
        self.noise = noise

    def reset(self, *, seed=None, options=None):
        self.risks = 0
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *ends, _ = super().step(action)
        self.risks += action
        info = {"risk": self.risks / 3, "safe": 1 - self.risks / 3, "note": "text"}
        return observation, action + self.noise * self.np_random.normal(), *ends, info


def careful(observation):
    return int(observation == 0)
