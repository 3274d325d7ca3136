"""The state that `Policy.step` carries through an episode, as one vector that starts at zero.

    [memory] [1 once the episode has begun] [first leaf's earlier frames] [second leaf's] ...

The memory is a recurrent policy's LSTM state. The rest is there only if the policy reads a *stack*
of the last few observations, or *frames*, oldest first. A *leaf* is a plain space: the whole
observation space, or one within a Dict or a Tuple.
"""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space

from upslope.policy.model import Agent
from upslope.policy.observation_layout import Layout, children_of, with_children


class StateLayout:
    """Reads and writes the states of one agent.

    Its methods take batches, as arrays or as tensors. `library` is NumPy or torch, to match.
    """

    def __init__(self, agent: Agent) -> None:
        self.memory_size = agent.network.architecture.memory_size
        self.has_frames = agent.origin.frames > 1 and not agent.origin.preprocessing
        """Whether the state holds frames. On Atari it does not: the env itself gives the stack."""
        self.size = self.memory_size
        self.dtype = np.float64 if self.has_frames else np.float32
        self.observations = agent.encoder.layout
        """The layout of what the env gives at each step."""
        self._earlier_shapes: list[tuple[int, ...]] = []
        """For each leaf, the shape of its stack without the newest frame."""
        if not self.has_frames:
            return

        self.observations = Layout(_one_frame(agent.encoder.space))
        self.size += 1  # For the flag that says whether the episode has begun.
        for leaf in agent.encoder.layout.leaves.values():
            frames, *frame_shape = leaf.shape or ()
            earlier_shape = (frames - 1, *frame_shape)
            self._earlier_shapes.append(earlier_shape)
            self.size += math.prod(earlier_shape)

    def stacked(self, states: Any, frames: list[Any], library: Any) -> list[Any]:
        """Return each leaf's stack, `[batch, frame, ...]`: its earlier frames, then the new one.

        `states` holds the earlier frames, and `frames` has a batch of new frames for each leaf. At
        an episode's first step there are no earlier frames, so copies of the new one fill in.
        """
        stacks = []
        has_begun_column = self.memory_size
        start = has_begun_column + 1
        for frame, shape in zip(frames, self._earlier_shapes, strict=True):
            stop = start + math.prod(shape)
            earlier = states[:, start:stop].reshape(-1, *shape)
            newest = frame[:, None]
            broadcast_axes = (1,) * len(shape)
            has_begun = states[:, has_begun_column].reshape(-1, *broadcast_axes) > 0
            earlier = library.where(has_begun, earlier, newest)
            stacks.append(library.concatenate([earlier, newest], axis=1))
            start = stop
        return stacks

    def next_states(self, states: Any, memory: Any, stacks: list[Any], library: Any) -> Any:
        """Return the states for the next step.

        `memory` is the LSTM's state after this step, and `stacks` is what `stacked` returned for
        this step. `states` serves only to give the flag its batch size and its type.
        """
        if not self.has_frames:
            return memory
        has_begun = library.ones_like(states[:, :1])
        pieces = [memory, has_begun]
        for stack, shape in zip(stacks, self._earlier_shapes, strict=True):
            without_oldest = stack[:, 1:]
            pieces.append(without_oldest.reshape(-1, math.prod(shape)))
        return library.concatenate(pieces, axis=1)


def _one_frame(stack: Space[Any]) -> Space[Any]:
    """Return a space with the shapes of one frame of this stack.

    It has no bounds, since the values are checked once they are stacked.
    """
    children = children_of(stack)
    if not children:
        stack_shape = stack.shape or ()
        return Box(-np.inf, np.inf, stack_shape[1:], np.float64)
    frames = {}
    for key, child in children.items():
        frames[key] = _one_frame(child)
    return with_children(stack, frames)
