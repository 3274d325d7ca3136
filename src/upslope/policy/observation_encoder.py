"""Encodes observations as a network's features: standardized vectors, one-hot codes, pixels.

A *leaf* is a plain space: the whole observation space, or one within a Dict or a Tuple. The encoder
has one *part* for each leaf. *Moments* are the count, the mean and the variance of observations.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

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

_VARIANCE_FLOOR = 1e-12
"""Keeps a number that never changes from being divided by zero."""

_MEASURED_FRAMES = 128
"""The most images of one batch that go into the statistics."""

_SMALL_BATCH_NUMBERS = 2**14
"""Up to this many numbers, NumPy's broadcasting takes longer than the arithmetic itself."""


class Part:
    """Encodes one leaf of the observation.

    `running` takes in new observations, while `moments`, the statistics in use, stay fixed until
    the next `Encoder.refresh`. Both are None if the leaf is not normalized.
    """

    size = 0
    """Its share of the feature vector. An image has none."""
    moments: Moments | None = None
    running: RunningMeanStd | None = None

    def __init__(self, shape: tuple[int, ...], normalize: bool) -> None:
        self.shape = shape
        """The shape in which a user's network receives the encoded leaf."""
        if normalize:
            self.start_from(Moments.empty(math.prod(shape)))

    def start_from(self, moments: Moments) -> None:
        """Encode with these statistics, and let the running ones grow from them."""
        self.running = RunningMeanStd(moments)
        self.use(moments)

    def use(self, moments: Moments) -> None:
        """Encode with these statistics from here on."""
        self.moments = moments

    def moments_of(self, observations: Array) -> Moments:
        """Return the statistics of each number of the leaf, over a batch."""
        return Moments.of(observations.reshape(-1, math.prod(self.shape)))

    def encode(self, observations: Array) -> Array:
        """Return the features for a batch of this leaf's observations."""
        raise NotImplementedError


def scale_of(moments: Moments) -> Array:
    """Return `1 / deviation`, by which a centred number is multiplied to standardize it."""
    return np.asarray(1 / np.sqrt(moments.variance + _VARIANCE_FLOOR))


class _Standardization(NamedTuple):
    """The operands of `clip((observations − mean) × scale, low, high)`."""

    mean: Array
    scale: Array
    low: Array | float
    high: Array | float


class Vectors(Part):
    """Numbers, flattened and, if asked, standardized."""

    def __init__(self, shape: tuple[int, ...], normalize: bool) -> None:
        self.size = math.prod(shape)
        super().__init__(shape, normalize)

    def use(self, moments: Moments) -> None:
        self.moments = moments
        scale = scale_of(moments)
        self._operands = _Standardization(moments.mean, scale, -FEATURE_LIMIT, FEATURE_LIMIT)
        self._tiled_operands: _Standardization | None = None

    def encode(self, observations: Array) -> Array:
        """Turn `[batch, *shape]` into float32 `[batch, size]`."""
        features = require_finite(observations, "an observation")
        if features.ndim != 2:
            features = features.reshape(-1, self.size)
        if self.moments is not None:
            # In float64, so that a small signal on a large offset survives.
            mean, scale, low, high = self._operands_for(features)
            features = np.minimum(np.maximum((features - mean) * scale, low), high)
        return features.astype(np.float32, order="C")

    def _operands_for(self, features: Array) -> _Standardization:
        """Return the operands that standardize this batch.

        For a small batch, as on every env step, each operand is tiled to the batch's shape, which
        saves the time that NumPy takes to broadcast. The tiled operands are kept, and are used
        again while the batches have that shape.
        """
        if features.size > _SMALL_BATCH_NUMBERS:
            return self._operands
        tiled = self._tiled_operands
        if tiled is None or tiled.mean.shape != features.shape:
            repeated = [np.full(features.shape, operand) for operand in self._operands]
            tiled = _Standardization(*repeated)
            self._tiled_operands = tiled
        return tiled


class OneHot(Part):
    """Discrete numbers, with one feature for each value that each can take, and no statistics."""

    def __init__(self, space: "Discrete[Any] | MultiDiscrete[Any]") -> None:
        self._space = space
        counts = space.n if isinstance(space, Discrete) else space.nvec
        self.counts = np.ravel(counts).astype(int)
        """For each number, how many values it can take."""
        self.starts = np.ravel(space.start)
        """For each number, its lowest value."""
        self.offsets = self.counts.cumsum() - self.counts
        """For each number, the index of its first feature."""
        self.size = int(self.counts.sum())
        super().__init__((self.size,), normalize=False)

    def encode(self, observations: Array) -> Array:
        """Turn `[batch, *space.shape]` into float32 `[batch, size]`."""
        values = require_finite(observations, "an observation").reshape(-1, len(self.counts))
        indices = values.astype(np.int64) - self.starts
        is_outside = (indices < 0) | (indices >= self.counts) | (values % 1 != 0)
        if is_outside.any():
            raise InputError(
                f"The observation {values[is_outside][0]:g} is not in {self._space!s:.200}. "
                "Correct the observation or the space."
            )
        features = np.zeros((len(indices), self.size), np.float32)
        rows = np.arange(len(indices))[:, None]
        features[rows, indices + self.offsets] = 1
        return features


class Pixels(Part):
    """An image. It stays as it is in a rollout, and is scaled on its way into the network.

    Each pixel is standardized. That removes the background, and lets a small thing that passes by,
    such as a ball, stand out beside large ones that keep changing in one place, such as a score.
    """

    def __init__(self, image: Box, normalize: bool) -> None:
        pixel_type = np.uint8 if image.dtype == np.uint8 else np.float32
        self.dtype = np.dtype((pixel_type, image.shape))
        self.top = top_of(image)
        """The brightest that a pixel may be."""
        self._plain_scaling = np.array([0, 1 / self.top], np.float32)
        self.scaling = self._plain_scaling
        """What the network subtracts from each pixel, and what it then multiplies it by. This is
        `[2, *shape]`, or `[2]` while there are no statistics. It is replaced, and never changed."""
        super().__init__(image.shape, normalize)

    def use(self, moments: Moments) -> None:
        self.moments = moments
        if moments.count == 0:
            self.scaling = self._plain_scaling
            return
        deviations = np.maximum(np.sqrt(moments.variance), PIXEL_FLOOR * self.top)
        self.scaling = np.array([moments.mean, 1 / deviations], np.float32).reshape(2, *self.shape)

    def moments_of(self, observations: Array) -> Moments:
        """Return each pixel's statistics over a few evenly spaced images of a batch.

        Consecutive frames are much alike, so those few tell as much as all would.
        """
        count = min(len(observations), _MEASURED_FRAMES)
        frames = np.linspace(0, len(observations) - 1, count).astype(int)
        return super().moments_of(observations[frames].astype(np.float32))

    def encode(self, observations: Array) -> Array:
        """Return the images unchanged, after checking that they are finite."""
        if observations.dtype != np.uint8:
            require_finite(observations, "an observation")
        return observations


class Encoder:
    """Turns batches of observations into features, and keeps the statistics for that.

    An observation's features are a float32 vector of `size`. Where there are images, they are a
    record: the vector and then each image.

    Args:
        space: The observation space.
        normalize: Whether to standardize each Box by running statistics.
        images: The indices of the leaves that are images. By default, `is_image` decides.
        for_own_network: Whether a user's own network reads the features. Such a network may read
            flags or indices from a Box, which standardizing would ruin. So a Box that could hold
            flags or indices is then not standardized.
    """

    def __init__(
        self,
        space: Space[Any],
        normalize: bool,
        images: Collection[int] | None = None,
        for_own_network: bool = False,
    ) -> None:
        self.space = space
        self.layout = Layout(space)
        self.parts: list[Part] = []
        self.images: dict[int, Pixels] = {}
        """The parts that are images, by their index in `parts`."""
        self.can_normalize = False
        """Whether `normalize` makes a difference to any part."""
        for index, leaf in enumerate(self.layout.leaves.values()):
            as_image = is_image(leaf) if images is None else index in images
            stays_raw = for_own_network and not as_image and _may_hold_flags(leaf)
            can_normalize = isinstance(leaf, Box) and not stays_raw
            self.can_normalize |= can_normalize
            part = _part_for(leaf, normalize=normalize and can_normalize, as_image=as_image)
            self.parts.append(part)
            if isinstance(part, Pixels):
                self.images[index] = part

        self.size = sum(part.size for part in self.parts)
        self.dtype = np.dtype((np.float32, (self.size,)))
        """`np.empty(count, dtype)` holds the features of that many observations."""
        if self.images:
            image_fields = [image.dtype for image in self.images.values()]
            self.dtype = record_dtype([self.dtype, *image_fields])
        self._is_one_vector = not self.layout.nested and not self.images

    @property
    def pixel_count(self) -> int:
        """The numbers in all images of one observation."""
        return sum(math.prod(image.shape) for image in self.images.values())

    def encode(self, observations: Array) -> Array:
        """Turn a batch from `Layout.pack` into features, `[batch]` of `dtype`."""
        if self._is_one_vector:
            return self.parts[0].encode(observations)
        features = np.empty(len(observations), self.dtype)
        vector, *images = columns(features)
        start = 0
        for part, column in zip(self.parts, columns(observations), strict=True):
            if isinstance(part, Pixels):
                image = images.pop(0)
                image[...] = part.encode(column)
            else:
                vector[:, start : start + part.size] = part.encode(column)
                start += part.size
        return features

    @property
    def running(self) -> list[RunningMeanStd]:
        """The running statistics of each part that is normalized."""
        return [part.running for part in self.parts if part.running is not None]

    def moments_of(self, observations: Array) -> list[Moments]:
        """Return this batch's statistics for each normalized part, in the order of `running`."""
        moments = []
        for part, column in zip(self.parts, columns(observations), strict=True):
            if part.running is not None:
                moments.append(part.moments_of(column))
        return moments

    def refresh(self) -> None:
        """Encode from here on with the running statistics as they stand."""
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
    if leaf.dtype.kind != "f":
        return True
    return bool((leaf.low >= -1).all() and (leaf.high <= 1).all())


def _part_for(leaf: Leaf, *, normalize: bool, as_image: bool) -> Part:
    """Return the part that encodes this leaf. Only a Box can be an image."""
    if isinstance(leaf, Discrete | MultiDiscrete):
        return OneHot(leaf)
    if as_image and isinstance(leaf, Box):
        return Pixels(leaf, normalize)
    return Vectors(leaf.shape, normalize)
