"""Envs with methods for `training.call`, and functions that call them."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Levels(gymnasium.Env):
    """Pays its level for matching a coin, and a half more for outguessing any opponent."""

    observation_space = Box(-1, 1, (2,))
    action_space = Discrete(2)

    def __init__(self):
        self.level = 1
        self.opponents = []

    def raise_level(self, by=1):
        self.level += by
        return self.level

    def add_opponent(self, policy):
        self.opponents.append(policy)

    def fail(self):
        raise ValueError("no such level")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.toss(), {}

    def step(self, action):
        reward = self.level * float(action == (self.seen[0] > 0))
        for opponent in self.opponents:
            reward += 0.5 * (opponent.act(self.seen, deterministic=False) != action)
        self.time += 1
        return self.toss(), reward, self.time == 5, False, {"level": self.level}

    def toss(self):
        self.seen = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.seen


def steering(stop_at=None):
    """Return an `on_update` that uses all of `training`, and depends on nothing but the row."""

    def on_update(row, training):
        training.call("raise_level")
        if row["step"] % 96 == 0:
            training.call("add_opponent", training.policy)
            training.set(entropy=row["step"] / 1000, lr=5e-4)
        return stop_at is None or row["step"] < stop_at

    return on_update
