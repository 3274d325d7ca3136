"""Encodes observations as a network's features: standardized vectors, one-hot codes, pixels."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space

from upslope.arrays import Array, require_finite
from upslope.errors import InputError
from upslope.policy.normalization import Moments, RunningMeanStd
from upslope.policy.observation_layout import Layout, Leaf, columns, is_image, record_dtype, top_of

FEATURE_LIMIT = 10.0
"""Standardized numbers are clipped to this many deviations."""

PIXEL_FLOOR = 1 / 16
"""The least that a pixel is divided by, as a share of its range. Most pixels hardly ever change."""

_MEASURED_FRAMES = 128
_CACHED_NUMBERS = 2**14


class Part:
    """Encodes one leaf of the observation. `running` takes in new observations, while `moments`,
    the statistics in use, stay fixed until the next `Encoder.refresh`."""

    size = 0
    """Its share of the feature vector."""
    moments: Moments | None = None
    running: RunningMeanStd | None = None

    def __init__(self, shape: tuple[int, ...], normalize: bool) -> None:
        self.shape = shape
        """As a user's network receives it."""
        if normalize:
            self.start_from(Moments.empty(math.prod(shape)))

    def start_from(self, moments: Moments) -> None:
        self.running = RunningMeanStd(moments)
        self.use(moments)

    def use(self, moments: Moments) -> None:
        self.moments = moments

    def moments_of(self, observations: Array) -> Moments:
        return Moments.of(observations.reshape(-1, math.prod(self.shape)))

    def encode(self, observations: Array) -> Array:
        raise NotImplementedError


def scale_of(moments: Moments) -> Array:
    return np.asarray(1 / np.sqrt(moments.variance + 1e-12))


class Vectors(Part):
    """Numbers, flattened and, if asked, standardized."""

    def __init__(self, shape: tuple[int, ...], normalize: bool) -> None:
        self.size = math.prod(shape)
        super().__init__(shape, normalize)

    def use(self, moments: Moments) -> None:
        self.moments = moments
        self._rows = (moments.mean, scale_of(moments), -FEATURE_LIMIT, FEATURE_LIMIT)
        self._tiled: tuple[Array, ...] = ()

    def encode(self, observations: Array) -> Array:
        """`[batch, *shape]` to float32 `[batch, size]`."""
        features = require_finite(observations, "an observation")
        if features.ndim != 2:
            features = features.reshape(-1, self.size)
        if self.moments is not None:
            # In float64, so that a small signal on a large offset survives.
            mean, scale, low, high = self._operands(features)
            features = np.minimum(np.maximum((features - mean) * scale, low), high)
        return features.astype(np.float32, order="C")

    def _operands(self, features: Array) -> tuple[Any, ...]:
        """Tiled to a small batch's shape, where broadcasting would cost more than the rest."""
        if features.size > _CACHED_NUMBERS:
            return self._rows
        tiled = self._tiled
        if not tiled or tiled[0].shape != features.shape:
            tiled = self._tiled = tuple(np.full(features.shape, row) for row in self._rows)
        return tiled


class OneHot(Part):
    """Discrete values, one feature for each. They need no statistics."""

    def __init__(self, space: "Discrete[Any] | MultiDiscrete[Any]") -> None:
        self._space = space
        self.counts = np.ravel(space.n if isinstance(space, Discrete) else space.nvec).astype(int)
        self.starts, self.offsets = np.ravel(space.start), self.counts.cumsum() - self.counts
        self.size = int(self.counts.sum())
        super().__init__((self.size,), normalize=False)

    def encode(self, observations: Array) -> Array:
        """`[batch, *space.shape]` to float32 `[batch, size]`."""
        values = require_finite(observations, "an observation").reshape(-1, len(self.counts))
        indices = values.astype(np.int64) - self.starts
        outside = (indices < 0) | (indices >= self.counts) | (values % 1 != 0)
        if outside.any():
            raise InputError(
                f"The observation {values[outside][0]:g} is not in {self._space!s:.200}. "
                "Correct the observation or the space."
            )
        features = np.zeros((len(indices), self.size), np.float32)
        features[np.arange(len(indices))[:, None], indices + self.offsets] = 1
        return features


class Pixels(Part):
    """Images stay as they are in a rollout, and are scaled on their way into the network.

    Each pixel is standardized. That removes the background, and lets a small thing that passes by,
    such as a ball, stand out beside large ones that keep changing in one place, such as a score.
    """

    def __init__(self, shape: tuple[int, ...], top: float, raw: bool, normalize: bool) -> None:
        self.dtype = np.dtype((np.uint8 if raw else np.float32, shape))
        self.top = top
        self.scaling = self._unmeasured = np.array([0, 1 / top], np.float32)
        """What the trunk subtracts from each pixel, and what it then multiplies it by."""
        super().__init__(shape, normalize)

    def use(self, moments: Moments) -> None:
        self.moments, self.scaling = moments, self._unmeasured
        if moments.count:
            scale = 1 / np.maximum(np.sqrt(moments.variance), PIXEL_FLOOR * self.top)
            self.scaling = np.array([moments.mean, scale], np.float32).reshape(2, *self.shape)

    def moments_of(self, observations: Array) -> Moments:
        """Consecutive frames are much alike, so a few evenly spaced ones tell as much as all."""
        rows = np.linspace(0, len(observations) - 1, min(len(observations), _MEASURED_FRAMES))
        return super().moments_of(observations[rows.astype(int)].astype(np.float32))

    def encode(self, observations: Array) -> Array:
        if observations.dtype != np.uint8:
            require_finite(observations, "an observation")
        return observations


class Encoder:
    """Features are a float32 vector of `size`. Where there are images, they are records: the vector
    and then each image. `images` names the leaves that are images; by default, `is_image` does.
    A user's own network may read flags and indices, so for one, those are not standardized.
    """

    def __init__(
        self,
        space: Space[Any],
        normalize: bool,
        images: Collection[int] | None = None,
        for_own_network: bool = False,
    ) -> None:
        self.space, self.layout = space, Layout(space)
        self.parts: list[Part] = []
        self.can_normalize = False
        for index, leaf in enumerate(self.layout.leaves.values()):
            image = is_image(leaf) if images is None else index in images
            stays_raw = for_own_network and not image and _may_hold_flags(leaf)
            can_normalize = isinstance(leaf, Box) and not stays_raw
            self.parts.append(_part(leaf, normalize and can_normalize, image))
            self.can_normalize |= can_normalize
        self.images = {i: part for i, part in enumerate(self.parts) if isinstance(part, Pixels)}
        self.size = sum(part.size for part in self.parts)
        vector = np.dtype((np.float32, (self.size,)))
        fields = [vector, *(part.dtype for part in self.images.values())]
        self.dtype = record_dtype(fields) if self.images else vector
        self._only = None if self.layout.nested or self.images else self.parts[0]

    def encode(self, observations: Array) -> Array:
        """A batch from `Layout.pack`, to `[batch]` of `dtype`."""
        if self._only is not None:
            return self._only.encode(observations)
        features = np.empty(len(observations), self.dtype)
        (vector, *images), start = columns(features), 0
        for part, column in zip(self.parts, columns(observations), strict=True):
            place = vector[:, start : start + part.size] if part.size else images.pop(0)
            place[...] = part.encode(column)
            start += part.size
        return features

    @property
    def running(self) -> list[RunningMeanStd]:
        """The running statistics of each part that is normalized."""
        return [part.running for part in self.parts if part.running is not None]

    def moments_of(self, observations: Array) -> list[Moments]:
        """What these observations would add to each of `running`."""
        pairs = zip(self.parts, columns(observations), strict=True)
        return [part.moments_of(column) for part, column in pairs if part.running is not None]

    def refresh(self) -> None:
        """From now on, encode with the running statistics as they stand."""
        for part in self.parts:
            if part.running is not None:
                part.use(part.running.read())

    def freeze(self) -> None:
        """Keep the statistics in use for good, and take in no more observations."""
        for part in self.parts:
            part.running = None


def _may_hold_flags(leaf: Leaf) -> bool:
    """Say whether it is a Box of truth values or integers, or one that is bounded within ±1."""
    if not isinstance(leaf, Box):
        return False
    return leaf.dtype.kind != "f" or bool((leaf.low >= -1).all() and (leaf.high <= 1).all())


def _part(leaf: Leaf, normalize: bool, image: bool) -> Part:
    if isinstance(leaf, Discrete | MultiDiscrete):
        return OneHot(leaf)
    if image and isinstance(leaf, Box):
        return Pixels(leaf.shape, top_of(leaf), leaf.dtype == np.uint8, normalize)
    return Vectors(leaf.shape, normalize)
