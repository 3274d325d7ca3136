"""The `frames` setting: an observation made of the last few."""

import numpy as np
from gymnasium.vector.utils import batch_space

from upslope.arrays import Array
from upslope.envs.protocol import Envs, Step
from upslope.policy.layout import Layout, columns


class StackedEnvs:
    """Each leaf gains a first axis, oldest frame first. An episode starts with copies of its first
    frame. Gymnasium's `FrameStackObservation` makes the same stacks."""

    def __init__(self, envs: Envs, frames: int) -> None:
        self.label, self.count, self.has_time_limit = envs.label, envs.count, envs.has_time_limit
        self.observation_space = batch_space(envs.observation_space, frames)
        self.action_space = envs.action_space
        self._envs = envs
        self._stacks = np.zeros(self.count, Layout(self.observation_space).dtype)

    @property
    def masks(self) -> Array:
        return self._envs.masks

    def reset(self, seed: int) -> Array:
        self._stacks = _pushed(self._stacks, self._envs.reset(seed), np.ones(self.count, bool))
        return self._stacks

    def step(self, actions: Array) -> Step:
        step, finals = self._envs.step(actions), []
        if step.final_observations:
            last = np.array(step.final_observations)
            finals = list(_pushed(self._stacks[step.truncated], last, np.zeros(len(last), bool)))
        fresh = step.terminated | step.truncated | ~step.valid
        self._stacks = _pushed(self._stacks, step.observations, fresh)
        return step._replace(observations=self._stacks, final_observations=finals)


def _pushed(stacks: Array, observations: Array, fresh: Array) -> Array:
    pushed = np.empty_like(stacks)
    for new, old, frame in zip(*map(columns, (pushed, stacks, observations)), strict=True):
        new[:, :-1], new[:, -1] = old[:, 1:], frame
        new[fresh] = frame[fresh, None]
    return pushed
