"""The state that `Policy.step` carries through an episode, as one vector that starts at zero.

It holds a recurrent policy's memory. Where frames are stacked, that is followed by a 1 once the
episode has begun, and by each leaf's earlier frames, oldest first.
"""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space

from upslope.policy.model import Agent
from upslope.policy.observation_layout import Layout, children_of, with_children


class StateLayout:
    """Its methods take batches, as arrays or as tensors. `library` is NumPy or torch."""

    def __init__(self, agent: Agent) -> None:
        encoder, origin = agent.encoder, agent.origin
        self.stacks = origin.frames > 1 and not origin.preprocessing
        """False on Atari too, where the env's own observation is the stack."""
        self.observations = Layout(_one_frame(encoder.space)) if self.stacks else encoder.layout
        self.dtype = np.float64 if self.stacks else np.float32
        self.memory_size = agent.network.architecture.memory_size
        shapes = [leaf.shape or () for leaf in encoder.layout.leaves.values() if self.stacks]
        self._earlier = [(shape[0] - 1, *shape[1:]) for shape in shapes]
        self.size = self.memory_size + self.stacks + sum(map(math.prod, self._earlier))

    def stacked(self, states: Any, frames: list[Any], library: Any) -> list[Any]:
        """Each leaf's stack, which ends in its new frame. An episode starts with copies of that."""
        stacks, start = [], self.memory_size + 1
        for frame, shape in zip(frames, self._earlier, strict=True):
            newest, stop = frame[:, None], start + math.prod(shape)
            has_begun = states[:, self.memory_size].reshape(-1, *[1] * len(shape)) > 0
            earlier = library.where(has_begun, states[:, start:stop].reshape(-1, *shape), newest)
            stacks.append(library.concatenate([earlier, newest], axis=1))
            start = stop
        return stacks

    def following(self, states: Any, memory: Any, stacks: list[Any], library: Any) -> Any:
        """The states after a step that left this memory, and saw these stacks."""
        if not self.stacks:
            return memory
        pairs = zip(stacks, self._earlier, strict=True)
        kept = [stack[:, 1:].reshape(-1, math.prod(shape)) for stack, shape in pairs]
        return library.concatenate([memory, library.ones_like(states[:, :1]), *kept], axis=1)


def _one_frame(stack: Space[Any]) -> Space[Any]:
    """It gives only the shapes. The values are checked once they are stacked."""
    if children := children_of(stack):
        return with_children(stack, {key: _one_frame(child) for key, child in children.items()})
    return Box(-np.inf, np.inf, (stack.shape or ())[1:], np.float64)
