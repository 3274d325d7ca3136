"""Implements the `frames` setting, with which each observation is a stack of the last few.

A *leaf* is one array of a Dict or Tuple observation. Any other observation is a single leaf.
`columns` gives a view of each leaf in a batch.
"""

from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from upslope.arrays import Array
from upslope.envs.calls import MethodCall
from upslope.envs.interface import Envs, EnvState, Step
from upslope.policy.observation_layout import Layout, columns


class FrameStack:
    """Wraps `Envs`, so that each leaf is `[env, frame, ...]`, with the oldest frame first.

    An episode starts with copies of its first frame. Gymnasium's `FrameStackObservation` makes the
    same stacks.
    """

    def __init__(self, envs: Envs, frames: int) -> None:
        self.envs = envs
        self.frames = frames
        self.label = envs.label
        self.class_name = envs.class_name
        self.count = envs.count
        self.has_time_limit = envs.has_time_limit
        self.observation_space = batch_space(envs.observation_space, frames)
        self.action_space = envs.action_space

        stack_layout = Layout(self.observation_space)
        self.stacks = np.zeros(self.count, stack_layout.dtype)
        frame_paths = list(Layout(envs.observation_space).leaves)
        self._frame_leaves = [frame_paths.index(path) for path in stack_layout.leaves]
        """For each leaf of a stack, the index of the same leaf in a single frame. The two orders
        can differ, because `batch_space` sorts the keys of a Dict."""

    @property
    def masks(self) -> Array:
        return self.envs.masks

    def reset(self, seed: int) -> Array:
        """Reset the envs, and fill each stack with copies of its first observation."""
        observations = self.envs.reset(seed)
        self.stacks = self._push(self.stacks, observations, is_first=np.ones(self.count, bool))
        return self.stacks

    def step(self, actions: Array) -> Step:
        """Step the envs, and replace each observation and each final observation by its stack."""
        step = self.envs.step(actions)

        final_stacks = []
        if step.final_observations:
            final_frames = np.array(step.final_observations)
            none_is_first = np.zeros(len(final_frames), bool)
            truncated_stacks = self.stacks[step.truncated]
            final_stacks = list(self._push(truncated_stacks, final_frames, none_is_first))

        # A step is not valid if the env spent it on a reset, as some vector envs do.
        starts_episode = step.terminated | step.truncated | ~step.valid
        self.stacks = self._push(self.stacks, step.observations, starts_episode)
        return step._replace(observations=self.stacks, final_observations=final_stacks)

    def call(self, call: MethodCall) -> list[Any]:
        return self.envs.call(call)

    def newest_frames(self, stacks: Array) -> Array:
        """Return the last frame of each stack, as the envs inside gave it."""
        frames = np.empty(len(stacks), Layout(self.envs.observation_space).dtype)
        frame_leaves = columns(frames)
        for stack_leaf, index in zip(columns(stacks), self._frame_leaves, strict=True):
            frame_leaves[index][...] = stack_leaf[:, -1]
        return frames

    def follow(self) -> None:
        """Prepare for `save`, and remember the stacks that `save(at_start=True)` will need."""
        self._first_stacks = self.stacks
        self.envs.follow()

    def save(self, at_start: bool = False) -> EnvState:
        """Return the envs' state with their stacks: now, or else as `follow` found them."""
        state = self.envs.save(at_start)
        stacks = self._first_stacks if at_start else self.stacks
        return EnvState({"envs": state.data, "stacks": columns(stacks)}, state.replayable)

    def restore(self, data: Any) -> list[str]:
        """Load what `save` gave, and return the names of any state that was not restored."""
        self.stacks = np.empty_like(self.stacks)
        for leaf, stored_leaf in zip(columns(self.stacks), data["stacks"], strict=True):
            leaf[...] = stored_leaf
        return self.envs.restore(data["envs"])

    def _push(self, stacks: Array, frames: Array, is_first: Array) -> Array:
        """Return new stacks, in which each drops its oldest frame and gains the one in `frames`.

        Where a frame `is_first` in its episode, it fills the whole stack.
        """
        new_stacks = np.empty_like(stacks)
        frame_leaves = columns(frames)
        leaves = zip(columns(new_stacks), columns(stacks), self._frame_leaves, strict=True)
        for new_leaf, old_leaf, index in leaves:
            newest = frame_leaves[index]
            new_leaf[:, :-1] = old_leaf[:, 1:]
            new_leaf[:, -1] = newest
            new_leaf[is_first] = newest[is_first, None]
        return new_stacks
