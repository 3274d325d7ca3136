"""Translates between a batch of envs and a user's baseline, which handles one observation.

A *leaf* is one of the simple spaces, such as a `Box` or a `Discrete`, inside a `Dict` or a `Tuple`.
Any other space is its own only leaf.
"""

import warnings
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from upslope.arrays import Array
from upslope.errors import RunError
from upslope.policy.action_layout import ActionLayout
from upslope.policy.masks import Choices
from upslope.policy.observation_layout import Layout, columns, nest, path_text, value_at


def unpack_observation(layout: Layout, observations: Array, env_index: int) -> Any:
    """Return a copy of one env's observation, in the dicts and tuples that the env gave it in.

    Each leaf has the type of its space, unless that would change the numbers that the env gave.
    """
    parts = []
    for leaf, column in zip(layout.leaves.values(), columns(observations), strict=True):
        given = column[env_index, ...]
        with np.errstate(all="ignore"):
            part = given.astype(leaf.dtype)
        if not (part == given).all():  # The cast has changed some number.
            part = given.copy()
        parts.append(part.item() if isinstance(leaf, Discrete) else part)
    return nest(layout.space, iter(parts))


class ActionReader:
    """Checks the actions that a baseline returns, and packs each one as a batch of one.

    Every leaf is checked, since a wrong action could pass unnoticed: NumPy would truncate a
    discrete action of 1.7 to 1, and an env that indexes a list with −1 would take the last item.
    """

    def __init__(self, label: str) -> None:
        """`label` is the baseline's name in messages."""
        self._label = label
        self._has_warned = False

    def fit(self, action_space: Space[Any]) -> None:
        """Expect actions of this space from now on."""
        self._layout = ActionLayout(action_space)
        self._choices = Choices(action_space)

    def read(self, action: Any, mask: Array) -> Array:
        """Pack the action. Raises `RunError` if its space or the action mask does not allow it."""
        leaves = []
        choices: list[int] = []
        for path, leaf in self._layout.leaves.items():
            numbers = _numbers_at(action, path, leaf)
            if numbers is None or not _can_take(leaf, numbers):
                raise RunError(
                    f"{self._label} returned {action!r:.200}, but the action{path_text(path)} "
                    f"should be in {leaf!s:.200}."
                )
            if isinstance(leaf, Box):
                self._warn_if_past_bounds(action, leaf, numbers)
            else:
                choices += np.ravel(_from_zero(leaf, numbers)).astype(int).tolist()
            leaves.append(numbers[None])

        # The mask has one entry for each option of each discrete choice, one choice after another.
        # `edges[:-1]` is where each choice's options start, and `choices` is the offset from there.
        if choices and not mask[self._choices.edges[:-1] + choices].all():
            raise RunError(
                f"{self._label} returned {action!r:.200}, which the action mask forbids. To be "
                "given the mask, take an argument named mask."
            )
        return self._layout.join(leaves)

    def _warn_if_past_bounds(self, action: Any, leaf: Box, numbers: Array) -> None:
        """Warn about the first action that lies outside its `Box`."""
        if self._has_warned:
            return
        if leaf.dtype is not None and leaf.dtype.kind == "f":
            numbers = numbers.astype(leaf.dtype)  # Rounded as the bounds are.
        if ((numbers < leaf.low) | (numbers > leaf.high)).any():
            self._has_warned = True
            warnings.warn(
                f"{self._label} returned {action!r:.200}, which is outside {leaf!s:.200}. The "
                "env gets it as it is, while a policy's actions stay within those bounds.",
                stacklevel=1,
            )


def _numbers_at(action: Any, path: tuple[str | int, ...], leaf: Any) -> Array | None:
    """Return the action's part at `path` in the leaf's shape, or None if it has no such part."""
    try:
        return np.asarray(value_at(action, path), float).reshape(leaf.shape)
    except (TypeError, ValueError, RuntimeError):
        return None


def _can_take(leaf: Any, numbers: Array) -> bool:
    """Say whether an env can be given these numbers for a leaf.

    Numbers outside the bounds of a `Box` are allowed here. They only get a warning.
    """
    if not np.isfinite(numbers).all():
        return False
    if leaf.dtype.kind != "f" and (numbers != numbers.round()).any():
        return False
    if isinstance(leaf, Box):
        return True
    indices = _from_zero(leaf, numbers)
    return bool(((indices >= 0) & (indices < _option_counts(leaf))).all())


def _from_zero(leaf: Any, numbers: Array) -> Array:
    """Return the indices of the chosen options, in a discrete leaf that may not start at 0."""
    return np.asarray(numbers - getattr(leaf, "start", 0))


def _option_counts(leaf: Any) -> Array | int:
    """Return how many options each choice of a discrete leaf has."""
    if isinstance(leaf, MultiBinary):
        return 2
    if isinstance(leaf, MultiDiscrete):
        return leaf.nvec
    return int(leaf.n)
