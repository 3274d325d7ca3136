"""Where envs say which actions are legal."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from upslope.arrays import Array
from upslope.policy.layout import Layout
from upslope.policy.masks import KEY, Choices, mask_in


class MaskReader:
    """An action is legal unless a mask says otherwise: one in a Dict observation, or one that the
    caller found in an info or got from `action_masks()`."""

    def __init__(self, layout: Layout, actions: Space[Any], count: int) -> None:
        self._layout, self._choices = layout, Choices(actions)
        self.applies = self._choices.size > 0
        self.in_observations = self.applies and (KEY,) in layout.leaves
        self.all_legal = np.ones((count, self._choices.size), bool)

    def read(self, observations: Array, found: Mapping[int, Any], idle: Array | None) -> Array:
        """`found` has a mask for some envs. An `idle` env's next action is ignored, so it may stand
        in a final state with no legal one."""
        if not self.in_observations and not (found and self.applies):
            return self.all_legal
        numbers = self.all_legal.astype(np.float64)
        for index, mask in found.items():
            if mask is not None:
                numbers[index] = self._choices.read(mask)
        if (carried := mask_in(self._layout, observations)) is not None:
            self._choices.read(carried[0])
            numbers *= carried
        if idle is not None:
            numbers[idle] = 1
        return self._choices.legal(numbers)
