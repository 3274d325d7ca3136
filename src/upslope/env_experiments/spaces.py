"""Random actions, and observations as flat arrays. A space may be Gymnasium's or old Gym's."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Mapping
from typing import Any, Iterator, Sequence

import numpy as np

from .snapshot import array_of, attributes_of

Array = Any
_UNBOUNDED = 1e30
"""Envs write float32's largest number for "no bound"."""
_KINDS = "Discrete", "MultiDiscrete", "MultiBinary", "Box", "Dict", "Tuple"


def kind_of(space: Any) -> str | None:
    return next((each.__name__ for each in type(space).__mro__ if each.__name__ in _KINDS), None)


def bounds_of(space: Any) -> tuple[Array, Array] | None:
    """The lowest and the highest value of each number, in the space's own shape."""
    kind, start = kind_of(space), getattr(space, "start", 0)
    if kind == "Box":
        return space.low.astype(float), space.high.astype(float)
    if kind == "MultiBinary":
        return np.zeros(space.shape), np.ones(space.shape)
    if kind in ("Discrete", "MultiDiscrete"):
        counts = np.asarray(space.n if kind == "Discrete" else space.nvec, float)
        return start + 0 * counts, start + counts - 1
    return None


class RandomActions:
    """Uniform over the legal actions of a space. With no space, it picks among `examples`."""

    def __init__(self, space: Any, examples: Sequence[Any] = ()) -> None:
        self.space, self.examples = space, examples
        bounds = bounds_of(space)
        self.kind = kind_of(space) if bounds else None
        self.low: Array = bounds[0] if bounds else np.zeros(0)
        self.high: Array = bounds[1] if bounds else np.zeros(0)
        self.is_continuous = self.kind == "Box" and space.dtype.kind == "f"
        self.bounded = (self.low > -_UNBOUNDED) & (self.high < _UNBOUNDED)
        self._all_bounded = self.bounded.all()
        self._first = int(self.low) if self.kind == "Discrete" else 0
        self._parts = {key: RandomActions(child) for key, child in _children(space).items()}
        self._choices: int = sum(part._choices for part in self._parts.values())
        if self.kind not in (None, "Box"):
            self._choices = int((self.high - self.low + 1).sum())

    def draw(self, rng: np.random.Generator, mask: Array = None) -> Any:
        if self._parts and not self.examples:
            return self._draw_parts(rng, mask)
        if self.kind is None:
            return copy.deepcopy(self.examples[int(rng.random() * len(self.examples))])
        if self.kind == "Discrete":
            legal = range(self.space.n) if mask is None else np.flatnonzero(mask)
            return self._first + int(legal[int(rng.random() * len(legal))])
        share = rng.random(self.low.shape)
        if self.kind != "Box" and mask is not None:
            groups = np.split(mask, (self.high - self.low + 1).astype(int).cumsum()[:-1])
            choices = map(np.flatnonzero, groups)
            picks = [each[int(part * len(each))] for each, part in zip(choices, share.flat)]
            action = self.low + np.reshape(picks, self.low.shape)
        elif self.is_continuous:
            action = self.low * (1 - share) + self.high * share
        else:
            action = np.floor(self.low + (self.high - self.low + 1) * share)
        if not self._all_bounded:
            normal = rng.standard_normal(share.shape)
            action = np.where(self.bounded, action, normal.clip(self.low, self.high))
        return np.asarray(action, self.space.dtype)

    def _draw_parts(self, rng: np.random.Generator, mask: Array) -> Any:
        """The mask of a Dict or a Tuple is those of its discrete parts, end to end."""
        drawn, start = {}, 0
        for key, part in self._parts.items():
            stop = start + part._choices
            drawn[key], start = part.draw(rng, None if mask is None else mask[start:stop]), stop
        return drawn if kind_of(self.space) == "Dict" else tuple(drawn.values())


def _children(space: Any) -> dict[Any, Any]:
    if kind_of(space) == "Dict":
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if kind_of(space) == "Tuple" else {}


def leaves(space: Any, value: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each part of a nested observation, with its subscripts and its space."""
    kind = kind_of(space)
    if kind == "Dict" and isinstance(value, Mapping):
        for key, child in space.spaces.items():
            yield from leaves(child, value.get(key), f"{name}[{key!r}]")
    elif kind == "Tuple" and hasattr(value, "__len__") and len(value) == len(space.spaces):
        for index, child in enumerate(space.spaces):
            yield from leaves(child, value[index], f"{name}[{index}]")
    else:
        yield name, space, value


def flattened(space: Any, observation: Any) -> Array:
    """A copy of its numbers, in the order of `leaves`."""
    if type(observation) is np.ndarray and observation.dtype != object:
        return observation.flatten()
    return np.concatenate([_numbers(value) for _, _, value in leaves(space, observation)] or [[]])


def _numbers(value: Any, depth: int = 0) -> Array:
    """A script's env may return anything, such as text or an object. Text becomes a checksum."""
    array = np.asarray(value) if isinstance(value, (int, float, np.generic)) else array_of(value)
    if array is not None and array.dtype.kind in "biuf":
        return array.astype(float).ravel()
    if isinstance(value, str):
        return np.array([zlib.crc32(value.encode(errors="replace"))], float)
    if hasattr(value, "__array__") and array is None:
        return _numbers(np.asarray(value), depth)
    if value is None or depth > 4:
        return np.zeros(0)
    if not hasattr(value, "__iter__"):
        value = attributes_of(value)
    parts = value.values() if isinstance(value, Mapping) else value
    parts = parts.ravel().tolist() if isinstance(parts, np.ndarray) else parts
    return np.concatenate([_numbers(part, depth + 1) for part in parts] or [[]])
