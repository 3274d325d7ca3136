"""Encoders: from an env's observations to the network's features."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from upslope.arrays import Array
from upslope.errors import InputError
from upslope.policy.moments import Moments

FEATURE_LIMIT = 10.0
"""Standardized features are clipped to this many deviations."""


class Vectors:
    """Box observations, flattened and, if asked, standardized."""

    def __init__(self, space: Box, normalize: bool) -> None:
        self.space = space
        self.shape = space.shape
        self.size = math.prod(space.shape)
        self.moments = Moments.empty(self.size) if normalize else None

    @property
    def moments(self) -> Moments | None:
        return self._moments

    @moments.setter
    def moments(self, moments: Moments | None) -> None:
        self._moments = moments
        self._operands: tuple[Array, ...] = ()

    def encode(self, observations: Array) -> Array:
        """`[batch, *space.shape]` to float32 `[batch, size]`."""
        features = observations.reshape(len(observations), self.size)
        if self._moments is not None:
            # In float64, so that a small signal on a large offset survives.
            mean, scale, low, high = self._operands_for(self._moments, features.shape)
            features = np.minimum(np.maximum((features - mean) * scale, low), high)
        return features.astype(np.float32, order="C")

    def _operands_for(self, moments: Moments, shape: tuple[int, ...]) -> tuple[Array, ...]:
        """Kept in the batch's shape: on every step, broadcasting would cost more than the rest."""
        operands = self._operands
        if not operands or operands[0].shape != shape:
            scale = 1 / np.sqrt(moments.variance + 1e-12)
            rows = (moments.mean, scale, -FEATURE_LIMIT, FEATURE_LIMIT)
            operands = self._operands = tuple(np.full(shape, row) for row in rows)
        return operands

    def learn(self, observations: Array) -> None:
        if self.moments is not None:
            self.moments = self.moments.including(observations.reshape(-1, self.size))


class OneHot:
    """Discrete observations, one feature for each. They need no statistics."""

    shape: tuple[int, ...] = ()
    moments: Moments | None = None

    def __init__(self, space: Discrete[Any]) -> None:
        self.space = space
        self.size = int(space.n)

    def encode(self, observations: Array) -> Array:
        """`[batch]` to float32 `[batch, size]`."""
        indices = observations.astype(np.int64) - self.space.start
        outside = (indices < 0) | (indices >= self.size) | (observations % 1 != 0)
        if outside.any():
            raise InputError(
                f"The observation {observations[outside][0]:g} is not in {self.space}. "
                "Correct the observation or the space."
            )
        features = np.zeros((len(indices), self.size), np.float32)
        features[np.arange(len(indices)), indices] = 1
        return features

    def learn(self, observations: Array) -> None:
        pass


Encoder = Vectors | OneHot


def encoder_for(space: Space[Any], normalize: bool) -> Encoder:
    if isinstance(space, Discrete):
        return OneHot(space)
    if not isinstance(space, Box) or 0 in space.shape:
        raise InputError(
            f"The observation space {space!s:.200} is not supported: it should be Discrete or a "
            "Box of one number or more. gymnasium.wrappers.FlattenObservation makes such a Box."
        )
    if len(space.shape) >= 3 and space.dtype == np.uint8:
        raise InputError(
            f"The observation space {space!s:.200} holds images, which are not supported. "
            "Give the env a vector observation, or flatten small images with "
            "gymnasium.wrappers.FlattenObservation."
        )
    return Vectors(space, normalize)
