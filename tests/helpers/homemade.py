"""Envs that keep their state in the ways that people's own do."""

import enum
import logging
import os
import random
import threading
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete


class Walk(gymnasium.Env):
    """Drifts along a line, in episodes of varying length. `noise` is its only chance."""

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)
    action_space = Discrete(2)

    def noise(self):
        return self.np_random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.noise() - 0.5, 0
        return np.array([self.x]), {}

    def step(self, action):
        self.x += 0.3 * (action - self.noise())
        self.time += 1
        return np.array([self.x]), -abs(self.x), abs(self.x) > 1, self.time == 25, {}


class Globals(Walk):
    def noise(self):
        return (random.gauss(0.5, 0.2) + np.random.normal(0.5, 0.2) + torch.rand(1).item()) / 3


class OwnGenerators(Walk):
    def __init__(self):
        self.sources = np.random.default_rng(1), np.random.RandomState(2)
        self.third = random.Random(3)

    def noise(self):
        return sum(source.random() for source in (*self.sources, self.third)) / 3


class Endless(Walk):
    def step(self, action):
        return *super().step(action)[:2], False, False, {}


class Side(enum.Enum):
    LEFT, RIGHT = -1, 1


class Point(NamedTuple):
    x: float
    side: Side


@dataclass
class Rider:
    trail: deque
    seen: set


class Rich(Walk):
    """Objects of its own, shared references, a view, and a count that outlives episodes."""

    def __init__(self):
        self.episodes, self.grid = 0, np.zeros((2, 3), np.float32)
        self.log = logging.getLogger("rich")
        self.row, self.push = self.grid[1], lambda point: point.side.value / 50

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.rider = Rider(deque([Point(0.0, Side.LEFT)], maxlen=3), set())
        self.trail, self.tally = self.rider.trail, {(0, "a"): np.float32(0.1)}
        return super().reset(seed=seed)

    def step(self, action):
        self.trail.append(Point(self.x, Side(2 * action - 1)))
        self.rider.seen.add(round(self.x * 5))
        self.grid[1, action] += 0.001
        self.tally[0, "a"] *= np.float32(0.9)
        self.x += (
            self.push(self.rider.trail[0]) + len(self.rider.seen) / 99 + 1 / (9 + self.episodes)
        )
        self.x -= float(self.row[0] + self.tally[0, "a"])
        return super().step(action)


class Compiled(Walk):
    """Like a simulator's, its state is behind a handle: here, a running generator's frame."""

    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        gust = random.random() / 9
        self.wind = (gust * time for time in range(99))
        return super().reset(seed=seed)

    def step(self, action):
        action *= 0.5  # In place.
        self.x += next(self.wind) / 9
        return super().step(float(action[0]))


class Locked(Walk):
    """Becomes opaque only once it has been stepped."""

    def step(self, action):
        self.lock = threading.Lock()
        return super().step(action)


class Pictured(Walk):
    """A Dict of an image, a label and a mask."""

    observation_space = Dict(
        image=Box(0, 255, (1, 8, 8), np.uint8), time=Discrete(26), action_mask=Box(0, 1, (3,), int)
    )
    action_space = Discrete(3)

    def shown(self):
        image = np.full((1, 8, 8), int(abs(self.x) * 99), np.uint8)
        return {"image": image, "time": self.time, "action_mask": np.arange(3) != self.time % 3}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.shown(), {}

    def step(self, action):
        _, *rest = super().step(action / 2)
        return self.shown(), *rest


class Weather(Walk):
    """Nothing can play this again."""

    def noise(self):
        return os.urandom(1)[0] / 255


class Brittle(Walk):
    def __init__(self, fails_after=None):
        self.fails_after, self.steps = fails_after, 0

    def step(self, action):
        self.steps += 1
        if self.fails_after is not None and self.steps > self.fails_after:
            raise OSError("the licence server is down")
        return super().step(action)
