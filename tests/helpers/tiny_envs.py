"""Tiny envs whose answers are known."""

from copy import copy, deepcopy

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation

MODES = [None, *AutoresetMode]
TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi-"))
"""Its version depends on Gymnasium's."""


def vectorized(make, mode, count):
    """`make` itself, or a factory of a Gymnasium vector env in that autoreset mode."""
    if mode is None:
        return make
    if mode is AutoresetMode.SAME_STEP:
        # Gymnasium resets the env before it hands over `final_obs`, so a reused array is lost.
        return lambda: SyncVectorEnv(
            [lambda: TransformObservation(make(), copy, None)] * count, autoreset_mode=mode
        )
    return lambda: SyncVectorEnv([make] * count, autoreset_mode=mode, copy=False)


class Ladder(gymnasium.Env):
    """Climbs rungs 0, 1, 2 whatever the action, and stays on 2. A step pays the number of the rung
    that it leaves. The episode ends after `length` steps, in the way that `ending` says.

    With γ = 1/2 and three steps, the rungs are worth 1, 2 and 2 if the end is a terminal state, and
    1.5, 3 and 4 if it is a time limit.
    """

    observation_space = Discrete(3)
    action_space = Discrete(2)

    def __init__(self, ending="terminated", length=3):
        self.ending, self.length = ending, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    def step(self, action):
        reward = min(self.time, 2)
        self.time += 1
        over = self.time == self.length
        terminated = over and self.ending in ("terminated", "both")
        truncated = over and self.ending in ("truncated", "both")
        return min(self.time, 2), float(reward), terminated, truncated, {}


class Clock(gymnasium.Env):
    """Shows `[seed, time]` in one reused array, pays the time, and is cut after 2 to 4 steps."""

    observation_space = Box(0, np.inf, (2,), np.float64)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.face = np.array([seed % 3 + 2.0, 0])
        self.face[1] = 0
        return self.face, {}

    def step(self, action):
        self.face[1] += 1
        return self.face, self.face[1], False, self.face[1] == self.face[0], {}


class Match(gymnasium.Env):
    """One step: pays 1 for the action that matches the state. Neither space starts at zero."""

    observation_space = Discrete(3, start=5)
    action_space = Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(5, 8))
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.state, float(action == self.state - 6), True, False, {}


class Aim(gymnasium.Env):
    """One step: shown `offset + x`, the best action is `[20 + 5x, −x]`."""

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)
    action_space = Box(np.float32([10, -np.inf]), np.float32([30, np.inf]))

    def __init__(self, offset=0.0, pay=1.0):
        self.offset, self.pay = offset, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1)
        return self.offset + self.x, {}

    def step(self, action):
        assert self.action_space.contains(action)
        miss = ((action[0] - 20 - 5 * self.x) / 10) ** 2 + (action[1] + self.x) ** 2
        return self.offset + self.x, -self.pay * miss[0], True, False, {}


class Spaces(gymnasium.Env):
    """Any two spaces, and episodes of one step."""

    def __init__(self, observations=None, actions=None):
        self.observation_space = Box(-1, 1, (2,)) if observations is None else observations
        self.action_space = Discrete(2) if actions is None else actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), 1.0, True, False, {}


class Faulty(Spaces):
    """Goes wrong on its 11th step."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.steps = fault, 0

    def step(self, action):
        assert self.steps < 11, "it was stepped again after the fault"
        self.steps += 1
        observation, reward = self.observation_space.sample(), float(action)
        if self.steps == 11:
            if self.fault == "raise":
                raise OSError("the simulator is gone")
            if self.fault == "two":
                return observation, reward
            if self.fault == "final":
                return [np.inf, 0], reward, False, True, {}
            observation = {"nan": [0, np.nan], "shape": [0.5]}.get(self.fault, observation)
            reward = np.inf if self.fault == "reward" else reward
        return observation, reward, False, False, {}


class Cue(gymnasium.Env):
    """One step: shown a cue from 0 to 2, by `show(sample, cue)`, it pays for the cue's answer."""

    def __init__(self, observations=None, show=None, actions=None, answers=(0, 1, 2)):
        self.observation_space = Discrete(3) if observations is None else deepcopy(observations)
        self.action_space = Discrete(3) if actions is None else actions
        self.show, self.answers = show or (lambda _, cue: cue), answers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
            self.actions = [self.observation_space.sample() for _ in range(7)]
        self.cue, which = divmod(int(self.np_random.integers(21)), 7)
        self.shown = self.show(self.actions[which], self.cue)
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.shown, self.pay(action), True, False, {}

    def pay(self, action):
        return np.mean(np.equal(action, self.answers[self.cue]))
