"""Finds an env's action masks: in a method, an attribute, its info or its observation."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from upslope.arrays import Array
from upslope.envs.old_gym import modern_space
from upslope.errors import TrainingWarning
from upslope.policy.masks import KEY, PLURAL_KEY, Choices, mask_in, mask_leaves
from upslope.policy.observation_layout import Layout, children_of
from upslope.portable.env_conventions import find_mask_method, mask_key, optional_attribute

GetMask = Callable[[], Any]

_ABSENT = object()


class MaskReader:
    """An action is legal unless a mask says otherwise: one in a Dict observation, or one that the
    caller found in an info or got from the env."""

    def __init__(self, layout: Layout, actions: Space[Any], count: int) -> None:
        self._actions, self.choices = actions, Choices(actions)
        self._layout, self._leaves = layout, mask_leaves(layout, self.choices)
        self._declared = children_of(layout.space).keys()
        self.applies = self.choices.size > 0
        self.in_observations = bool(self._leaves)
        self.all_legal = np.ones((count, self.choices.size), bool)
        self._expects_masks = self._has_warned = False
        self._methods: dict[int, GetMask] = {}
        self._attributes: dict[int, GetMask] = {}

    @property
    def asks_envs(self) -> bool:
        return bool(self._methods or self._attributes)

    def attach(self, envs: Sequence[Sequence[Any]]) -> None:
        """Find the masks that envs offer as methods, properties or attributes. Each env is its
        layers, from the outermost wrapper in. Call it after a reset, which may set them."""
        for index, layers in enumerate(envs if self.applies else ()):
            if method := find_mask_method(layers):
                self._methods[index] = method
            elif not self.in_observations:
                for layer in reversed(layers):  # The outermost one wins.
                    if getter := self._other_getter(layer):
                        self._attributes[index] = getter

    def given(self, observation: Any, info: Any) -> list[Any]:
        """The mask in an info, or else under a key of a dict observation that its space leaves out.
        Empty if there is none."""
        if key := mask_key(info):
            return [info[key]]
        key = mask_key(observation) if isinstance(observation, dict) else None
        return [observation[key]] if key and key not in self._declared else []

    def read(self, observations: Array, found: dict[int, Any], idle: Array | None) -> Array:
        """`found` has a mask for some envs. An `idle` env's next action is ignored, so it may stand
        in a final state with no legal one."""
        for index, method in self._methods.items():
            found[index] = method()
        for index, getter in self._attributes.items():
            if index not in found:
                found[index] = getter()
        if (found or self._expects_masks) and self.applies and not self.in_observations:
            self._warn_of_gaps(found, idle)
        if not self.in_observations and not (found and self.applies):
            return self.all_legal
        numbers = self.all_legal.astype(np.float64)
        for index, mask in found.items():
            if mask is not None:
                numbers[index] = self.choices.read(mask)
        if self._leaves:
            carried = mask_in(observations, self._leaves)
            self.choices.read(carried[0])
            numbers *= carried
        if idle is not None:
            numbers[idle] = 1
        return self.choices.legal(numbers)

    def _warn_of_gaps(self, found: dict[int, Any], idle: Array | None) -> None:
        self._expects_masks = True
        count = len(self.all_legal)
        if len(found) == count or self._has_warned:
            return
        if any(index not in found and (idle is None or not idle[index]) for index in range(count)):
            self._has_warned = True
            warnings.warn(
                "The env's info has an action mask at some times and not at others, and every "
                "action then counts as legal. Return one from reset, and from each step.",
                TrainingWarning,
                stacklevel=1,
            )

    def _other_getter(self, layer: Any) -> GetMask | None:
        """A fallback source of masks. It skips a layer whose action space differs, and a method
        that needs arguments."""
        own = getattr(layer, "single_action_space", getattr(layer, "action_space", None))
        if isinstance(own := modern_space(own), Space) and own != self._actions:
            return None
        for name in PLURAL_KEY, KEY:
            if not callable(value := optional_attribute(layer, name, _ABSENT)):
                if value is not _ABSENT:
                    return partial(getattr, layer, name)
            elif _takes_nothing(value):
                getter: GetMask = value
                return getter
        return None


def _takes_nothing(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind()
    except (TypeError, ValueError):
        return False
    return True
