"""Finds an env's action masks: in a method, an attribute, its info or its observation.

A *mask* has one truth value for each choice of a discrete action, true where it is legal. An env's
*layers* are its wrappers, from the outermost in, and then the env itself.
"""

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
from upslope.policy.masks import Choices, mask_in, mask_leaves
from upslope.policy.observation_layout import Layout, children_of
from upslope.portable.env_conventions import (
    MASK_NAME,
    MASKS_NAME,
    find_mask_method,
    mask_key,
    optional_attribute,
)

GetMask = Callable[[], Any]

MasksByEnv = dict[int, Any]
"""Masks as the user wrote them, by the index of the env. An env that gave none has no entry."""

_ABSENT = object()


class MaskReader:
    """Works out the legal actions of a batch of envs. With no mask, every action is legal.

    An env's mask is the first of these that it has:

    1. The result of its `action_masks()` method.
    2. The one that `reset` or `step` returned, which the caller passes to `read`.
    3. A *fallback*: an attribute or a property named `action_masks` or `action_mask`, or an
       `action_mask()` method.

    A Dict observation space may include a mask as well. Then no fallback is used, and an action is
    legal only if both that mask and any mask of the first two kinds allow it.
    """

    def __init__(self, layout: Layout, action_space: Space[Any], count: int) -> None:
        self.choices = Choices(action_space)
        self.has_choices = self.choices.size > 0
        """False for continuous actions, to which no mask applies."""
        self.all_legal = np.ones((count, self.choices.size), bool)

        self._mask_leaves = mask_leaves(layout, self.choices)
        """The indexes of the arrays in a Dict observation that hold its mask."""
        self.in_observations = bool(self._mask_leaves)
        self._observation_keys = children_of(layout.space).keys()

        self._methods: dict[int, GetMask] = {}
        self._fallbacks: dict[int, GetMask] = {}
        self._has_seen_a_mask = False
        self._has_warned = False

    @property
    def asks_envs(self) -> bool:
        """Whether `attach` has found an env with a method or an attribute for its mask."""
        return bool(self._methods or self._fallbacks)

    def attach(self, layers_by_env: Sequence[Sequence[Any]]) -> None:
        """Find the masks that the envs offer as methods, properties or attributes.

        Call this after a reset, which may be what sets an attribute.
        """
        if not self.has_choices:
            return
        for index, layers in enumerate(layers_by_env):
            method = find_mask_method(layers)
            if method:
                self._methods[index] = method
            elif not self.in_observations:
                for layer in reversed(layers):  # The outermost one comes last, and so wins.
                    fallback = self._find_fallback(layer)
                    if fallback:
                        self._fallbacks[index] = fallback

    def collect(self, masks: MasksByEnv, index: int, observation: Any, info: Any) -> None:
        """Set `masks[index]` to the mask that an env's `reset` or `step` returned, if there is one.

        The mask is looked for in the info, and then in a dict observation. There it is taken only
        if the observation space does not list its key, since `read` deals with one that is listed.
        """
        key = mask_key(info)
        if key:
            masks[index] = info[key]
        elif isinstance(observation, dict):
            key = mask_key(observation)
            if key and key not in self._observation_keys:
                masks[index] = observation[key]

    def read(self, observations: Array, masks: MasksByEnv, idle: Array | None = None) -> Array:
        """Return which actions are legal, `[env, choice]`.

        Args:
            observations: Those of all the envs, packed into one array.
            masks: The masks that `reset` or `step` returned. Those of the envs' methods and
                attributes are added to it.
            idle: True for an env whose next action will be ignored. All its actions count as
                legal, since it may stand in a final state that has none.
        """
        for index, method in self._methods.items():
            masks[index] = method()
        for index, fallback in self._fallbacks.items():
            if index not in masks:
                masks[index] = fallback()

        if not self.in_observations:
            # Once any env has given a mask, every env is expected to give one at every step.
            if self.has_choices and (masks or self._has_seen_a_mask):
                self._has_seen_a_mask = True
                self._warn_of_missing_masks(masks, idle)
            if not masks or not self.has_choices:
                return self.all_legal

        # These are floats until `legal` has checked that each is 0 or 1.
        numbers = self.all_legal.astype(np.float64)
        for index, mask in masks.items():
            if mask is not None:
                numbers[index] = self.choices.read(mask)
        if self.in_observations:
            observed_masks = mask_in(observations, self._mask_leaves)
            self.choices.read(observed_masks[0])  # This raises if their size is wrong.
            numbers *= observed_masks
        if idle is not None:
            numbers[idle] = 1
        return self.choices.legal(numbers)

    def _warn_of_missing_masks(self, masks: MasksByEnv, idle: Array | None) -> None:
        """Warn, at most once, if an env that is about to act has given no mask."""
        count = len(self.all_legal)
        if len(masks) == count or self._has_warned:
            return
        for index in range(count):
            is_idle = idle is not None and idle[index]
            if index not in masks and not is_idle:
                self._has_warned = True
                warnings.warn(
                    "The env's info has an action mask at some times and not at others, and every "
                    "action then counts as legal. Return one from reset, and from each step.",
                    TrainingWarning,
                    stacklevel=1,
                )
                return

    def _find_fallback(self, layer: Any) -> GetMask | None:
        """Return a function that gets a layer's `action_masks` or `action_mask`, if it has one.

        A layer whose action space differs from the policy's is passed over, since its mask is for
        other actions. So is a method that needs arguments.
        """
        layer_space = getattr(layer, "action_space", None)
        layer_space = modern_space(getattr(layer, "single_action_space", layer_space))
        if isinstance(layer_space, Space) and layer_space != self.choices.space:
            return None
        for name in MASKS_NAME, MASK_NAME:
            value = optional_attribute(layer, name, _ABSENT)
            if value is _ABSENT:
                continue
            if not callable(value):
                return partial(getattr, layer, name)
            method: GetMask = value
            if _needs_no_arguments(method):
                return method
        return None


def _needs_no_arguments(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind()
    except (TypeError, ValueError):
        return False
    return True
