"""Envs with mixed actions, and envs that need a memory."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

EVERYTHING = Dict(
    [
        ("where", Tuple([Box(-2, 6, (2, 1)), Discrete(3, start=-1)])),
        ("dials", MultiDiscrete([2, 3], np.int32, start=[4, 0])),
        ("more", Dict(count=Box(1, 7, (2,), np.uint8), switches=MultiBinary(2))),
        ("level", Box(0, 1, (), np.float64)),
    ]
)
"""Every kind of leaf, with keys that are not in order. It has 12 choices."""


class Shop(gymnasium.Env):
    """Each step shows a wish from 0 to 2, and pays up to 1 for each part of the action that suits
    it: that item, a price of 10 × the wish, and 1 + the wish as the count. One of the other items
    is illegal. Episodes last 3 to 7 steps, and the longest end at a time limit."""

    action_space = Dict(
        [
            ("order", Tuple([Box(0, 20, (1,)), Box(1, 3, (), int)])),
            ("item", Discrete(3, start=1)),
            ("wrap", Discrete(2)),
        ]
    )

    def __init__(self, masks="method"):
        self.masks, spaces = masks, {"wish": Box(0, 2, (1,))}
        if masks == "observation":
            spaces["action_mask"] = Dict(wrap=MultiBinary(2), item=MultiBinary(3))
        self.observation_space = Dict(spaces)
        if masks == "method":
            self.action_masks = self.flat_mask

    def flat_mask(self):
        return [*self.legal, 1, 0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length = 0, int(self.np_random.integers(3, 8))
        return self.observe()

    def observe(self):
        self.wish = int(self.np_random.integers(3))
        self.legal = np.int8(np.arange(3) != (self.wish + self.np_random.integers(1, 3)) % 3)
        mask = {"item": self.legal, "wrap": np.int8([1, 0])}
        shown = {"wish": np.float32([self.wish])}
        if self.masks == "observation":
            shown["action_mask"] = mask
        return shown, {"action_mask": mask | {"order": None}} if self.masks == "info" else {}

    def step(self, action):
        (price, count), item = action["order"], action["item"]
        assert self.action_space.contains(action | {"order": (price, np.asarray(count))})
        assert (self.legal[item - 1], action["wrap"]) == (1, 0)
        reward = int(item - 1 == self.wish) + int(count == 1 + self.wish)
        reward += 1 - abs(price[0] / 10 - self.wish) / 2
        self.time += 1
        over = self.time == self.length
        observation, info = self.observe()
        return observation, reward / self.length, over and self.time < 7, self.time == 7, info


class OpaqueShop(Shop):
    """Its state is behind a handle, so it is restored by replaying its actions. It edits them."""

    def reset(self, *, seed=None, options=None):
        self.clock = (time for time in range(99))
        return super().reset(seed=seed)

    def step(self, action):
        action["order"][0][...] *= 0.5
        observation, reward, *rest = super().step(action)
        return observation, reward + next(self.clock), *rest


class Recall(gymnasium.Env):
    """Shows a cue of ±1, and then nothing. After `delay` steps, the cue's action pays 1."""

    observation_space = Box(-1, 1, (1,))
    action_space = Discrete(3)

    def __init__(self, delay=3):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1]), {}

    def action_masks(self):
        asks = self.time == self.delay
        return [asks, asks, not asks]

    def step(self, action):
        assert self.action_masks()[action]
        self.time += 1
        return np.float32([0]), float(action == self.cue), self.time > self.delay, False, {}
