"""Envs that ignore their seed, and pay pure luck."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Market(gymnasium.Env):
    """A cursor goes round `days` days of noise. With one day, it is a backtest."""

    observation_space, action_space = Box(-9, 9, (1,), np.float64), Discrete(2)

    def __init__(self, days=1, path=0, whole_numbers=False, jitter=0):
        self.moves = np.random.default_rng(path).normal(size=(days, 6))
        self.pay = self.moves.round() if whole_numbers else self.moves
        self.day, self.jitter = -1, jitter

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.time = (self.day + 1) % len(self.moves), 0
        return self.moves[self.day, :1] + self.jitter * self.np_random.random(), {}

    def step(self, action):
        self.time += 1
        reward = (2 * action - 1) * self.pay[self.day, self.time]
        return self.moves[self.day, self.time, None], reward, self.time == 5, False, {}


class Coin(gymnasium.Env):
    """Its generator is made in the constructor. With `seeded_start`, the first observation does
    follow the seed."""

    observation_space, action_space = Box(-1, 1, (1,), np.float64), Discrete(2)

    def __init__(self, luck=0, seeded_start=False):
        self.rng, self.seeded_start = np.random.default_rng(luck), seeded_start

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return (self.np_random if self.seeded_start else self.rng).uniform(-1, 1, 1), {}

    def step(self, action):
        self.time += 1
        shared, *own = self.rng.normal(size=3)
        return np.zeros(1), shared + 0.2 * own[action], self.time == 4, False, {}


class Stream(gymnasium.Env):
    """Only `step` moves its cursor, and an episode ends where a batch of the data does."""

    observation_space, action_space = Box(0, 1, (1,), np.float64), Discrete(2)

    def __init__(self, jitter=0):
        self.labels, self.cursor = np.random.default_rng(0).integers(2, size=700), 0
        self.jitter = jitter

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.jitter * self.np_random.random(1), {}

    def step(self, action):
        self.cursor += 1
        reward = float(action == self.labels[self.cursor % 700]) + 1e-4 * self.cursor * self.jitter
        return np.zeros(1), reward, self.cursor % 10 == 0, False, {}


def buy(observation):
    return 1


def sell(observation):
    return 0
