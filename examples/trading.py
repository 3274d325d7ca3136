"""A train and test split: trade on the first part of a price series, and be judged on the rest.

    upslope train ppo examples/trading.py:Market --env-option signal=0.5 \\
        --eval-env-option signal=0.5 --eval-env-option part=test

With `signal=0` the prices are pure noise. Training still improves, by learning them by heart.
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

DAYS = {"train": range(1000), "test": range(1000, 3000)}
WINDOW = 8
EPISODE_DAYS = 100
FEE = 0.02


def price_changes(signal, series):
    """Return each day's change in percent. It carries on a share, `signal`, of the day before's."""
    changes = np.random.default_rng(series).standard_normal(DAYS["test"].stop)
    for day in range(1, len(changes)):
        changes[day] += signal * changes[day - 1]
    return changes.astype(np.float32)


class Market(gymnasium.Env):
    """Shows the last days' changes and the position held. An action goes short, flat or long."""

    observation_space = Box(-np.inf, np.inf, (WINDOW + 1,))
    action_space = Discrete(3)

    def __init__(self, part="train", signal=0.0, series=0):
        self.changes = price_changes(signal, series)[DAYS[part]]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = self.np_random.integers(WINDOW, len(self.changes) - EPISODE_DAYS)
        self.last_day = self.day + EPISODE_DAYS
        self.position = 0
        return self.observe(), {}

    def step(self, action):
        position = action - 1
        reward = position * self.changes[self.day] - FEE * abs(position - self.position)
        self.position = position
        self.day += 1
        return self.observe(), float(reward), False, bool(self.day == self.last_day), {}

    def observe(self):
        return np.float32([*self.changes[self.day - WINDOW : self.day], self.position])
