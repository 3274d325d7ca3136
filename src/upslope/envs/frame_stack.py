"""The `frames` setting: each observation is a stack of the last few."""

from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from upslope.arrays import Array
from upslope.envs.interface import Envs, EnvState, Step
from upslope.policy.observation_layout import Layout, columns


class FrameStack:
    """Each leaf gains a first axis, oldest frame first. An episode starts with copies of its first
    frame. Gymnasium's `FrameStackObservation` makes the same stacks."""

    def __init__(self, envs: Envs, frames: int) -> None:
        self.label, self.count, self.has_time_limit = envs.label, envs.count, envs.has_time_limit
        self.observation_space = batch_space(envs.observation_space, frames)
        self.action_space = envs.action_space
        self.envs, self.frames = envs, frames
        stacked = Layout(self.observation_space)
        single = list(Layout(envs.observation_space).leaves)
        self._order = [single.index(path) for path in stacked.leaves]
        """Each stack's leaf in a frame. `batch_space` sorts a Dict's keys."""
        self.stacks = np.zeros(self.count, stacked.dtype)

    @property
    def masks(self) -> Array:
        return self.envs.masks

    def reset(self, seed: int) -> Array:
        self.stacks = self._pushed(self.stacks, self.envs.reset(seed), np.ones(self.count, bool))
        return self.stacks

    def step(self, actions: Array) -> Step:
        step, finals = self.envs.step(actions), []
        if step.final_observations:
            last = np.array(step.final_observations)
            finals = list(
                self._pushed(self.stacks[step.truncated], last, np.zeros(len(last), bool))
            )
        fresh = step.terminated | step.truncated | ~step.valid
        self.stacks = self._pushed(self.stacks, step.observations, fresh)
        return step._replace(observations=self.stacks, final_observations=finals)

    def follow(self) -> None:
        self._first_stacks = self.stacks
        self.envs.follow()

    def save(self, at_start: bool = False) -> EnvState:
        data, replayable = self.envs.save(at_start)
        stacks = self._first_stacks if at_start else self.stacks
        return EnvState({"envs": data, "stacks": columns(stacks)}, replayable)

    def restore(self, data: Any) -> list[str]:
        self.stacks = np.empty_like(self.stacks)
        for column, stored in zip(columns(self.stacks), data["stacks"], strict=True):
            column[...] = stored
        return self.envs.restore(data["envs"])

    def _pushed(self, stacks: Array, observations: Array, fresh: Array) -> Array:
        pushed, leaves = np.empty_like(stacks), columns(observations)
        for new, old, index in zip(columns(pushed), columns(stacks), self._order, strict=True):
            new[:, :-1], new[:, -1] = old[:, 1:], leaves[index]
            new[fresh] = leaves[index][fresh, None]
        return pushed
