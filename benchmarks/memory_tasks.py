"""Tasks that a policy without memory cannot solve."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformObservation

FORWARD, WAIT, LEFT, RIGHT = range(4)
CUES = {LEFT: -1, RIGHT: 1}


def without_speeds(env):
    """Wrap CartPole so that it shows only the cart's position and the pole's angle."""
    full_space = env.observation_space
    space = Box(full_space.low[::2], full_space.high[::2])
    return TransformObservation(env, lambda state: state[::2], space)


class Corridor(gymnasium.Env):
    """A corridor whose first observation says which way to turn, `length` steps later.

    The correct turn pays 1, and the wrong one -1. Turning is masked until then. An observation
    holds the cue, whether this is the junction, and a number that is only noise.
    """

    observation_space = Box(-1, 1, (3,))
    action_space = Discrete(4)

    def __init__(self, length=15):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.correct_turn = self.np_random.choice([LEFT, RIGHT])
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_masks()[action]
        has_turned = self.at_junction()
        reward = 0.0
        if has_turned:
            reward = 1.0 if action == self.correct_turn else -1.0
        self.time += 1
        return self.observe(), reward, has_turned, False, {}

    def at_junction(self):
        return self.time == self.length

    def action_masks(self):
        must_turn = self.at_junction()
        return [not must_turn, not must_turn, must_turn, must_turn]

    def observe(self):
        cue = 0
        if self.time == 0:
            cue = CUES[self.correct_turn]
        noise = self.np_random.uniform(-1, 1)
        return np.float32([cue, self.at_junction(), noise])
