"""Action distributions: what the actor's outputs mean, and how to draw an action from them.

An action here is on the distribution's own scale. Rollouts store it so, and log-probabilities refer
to it. `to_env` clips and rescales it for the env, and nothing ever maps it back. Each backend adds
the log-probabilities, the entropies and their gradients.

`sample` is a function of each row's `noise`, which has a fixed size. So a rollout's noise can be
drawn beforehand, and its actions are the same wherever they are then taken.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from upslope.arrays import Array
from upslope.errors import InputError
from upslope.policy.action_layout import ActionLayout
from upslope.policy.masks import MASKED, Choices
from upslope.policy.observation_layout import Leaf

UNBOUNDED = 1e30
"""Envs write the largest float32 for "no bound", so a bound past this counts as none."""

UNBOUNDED_INTEGER = 2**31 - 1
"""In a Box of integers, Gymnasium writes an infinite bound as the dtype's largest number."""

KAPPA_FLOOR = 1e-12
"""Keeps a von Mises distribution's κ off zero, where its gradient is undefined."""

LOG_STD_LIMIT = 5.0
"""`log σ = limit × tanh(raw_log_std / limit)`. A clamp would have no gradient to come back by."""

VON_MISES_TRIES = 16
"""Each is accepted with a probability of 0.65 or more, so all fail for under one in ten million."""

# log(2 cosh u) = E|u + L| for a logistic L of scale 1/2, and L is a mixture of centred normals.
# These five are a least-squares fit, within 5e-7 of log(2 cosh u) for every u.
LOGISTIC_VARIANCES = np.array([0.21540988, 0.43174412, 0.85513605, 1.67928937, 3.27905442])
LOGISTIC_WEIGHTS = np.array([0.066384863, 0.3533437166, 0.4117196487, 0.1557446615, 0.0128071102])


class Categorical:
    """An independent choice in each group. The outputs are the groups' logits, end to end. An
    action is `[batch, group]`, counted from zero within each group."""

    name = "categorical"
    log_stds = 0

    def __init__(self, space: "Discrete[Any] | MultiDiscrete[Any] | MultiBinary") -> None:
        self.space = space
        self.choices = choices = Choices(space)
        self.size = choices.size
        self.grid = np.arange(choices.counts.max()) < choices.counts[:, None]
        """`[group, choice]`: true where the group has that choice."""
        self._shape = (-1, *(space.shape or ()))
        start = getattr(space, "start", 0)
        self._start = start if np.any(start) else None

    def noise(self, rng: np.random.Generator, batch: int) -> Array:
        return rng.random((batch, len(self.grid)), np.float32)

    def sample(self, outputs: Array, raw_log_std: Array, noise: Array) -> Array:
        """The first choice at which the cumulative probability passes the uniform noise."""
        cumulative = self._softmax(outputs).cumsum(axis=-1)
        thresholds = noise[..., None] * cumulative[..., -1:]
        return np.asarray((cumulative <= thresholds).sum(axis=-1), np.int64)

    def mode(self, outputs: Array) -> Array:
        return np.asarray(self._grouped(outputs).argmax(axis=-1))

    def probabilities(self, outputs: Array) -> Array:
        """Laid out like the outputs. They sum to 1 within each group."""
        return self._softmax(outputs)[:, self.grid]

    def to_env(self, actions: Array) -> Array:
        shaped = actions.reshape(self._shape)
        return (shaped if self._start is None else shaped + self._start).astype(self.space.dtype)

    def _softmax(self, outputs: Array) -> Array:
        logits = self._grouped(outputs)
        with np.errstate(under="ignore"):  # A masked choice is meant to underflow to 0.
            weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
            return np.asarray(weights / weights.sum(axis=-1, keepdims=True))

    def _grouped(self, outputs: Array) -> Array:
        """`[batch, group, choice]`. Smaller groups are padded with masked choices."""
        if self.size == self.grid.size:
            return outputs.reshape(-1, *self.grid.shape)
        logits = np.full((len(outputs), *self.grid.shape), MASKED, outputs.dtype)
        logits[:, self.grid] = outputs
        return logits


class Gaussian:
    """Independent normals. The outputs are the means, on a scale where the action's bounds are ±1.
    The deviations are learned too, and are the same in every state."""

    name = "gaussian"
    _edge = 1.0

    def __init__(self, space: Box) -> None:
        self.space = space
        self.size = self.log_stds = math.prod(space.shape)
        self.bounds = Bounds(space)

    def noise(self, rng: np.random.Generator, batch: int) -> Array:
        return rng.standard_normal((batch, self.size), np.float32)

    def sample(self, outputs: Array, raw_log_std: Array, noise: Array) -> Array:
        deviations = np.exp(LOG_STD_LIMIT * np.tanh(raw_log_std / LOG_STD_LIMIT))
        return np.asarray(outputs + deviations * noise)

    def mode(self, outputs: Array) -> Array:
        return outputs

    def to_env(self, actions: Array) -> Array:
        return self.bounds.rescale(actions)

    def at_bounds(self, actions: Array) -> Array:
        return self.bounds.reached(actions, self._edge)


class Squashed(Gaussian):
    """tanh of a normal. An action is the normal's draw, u, so a saturated tanh is never inverted.
    The density and the entropy are those of tanh u, whose slope is 1 / cosh² u."""

    name = "squashed"
    _edge = math.atanh(0.99)

    def __init__(self, space: Box) -> None:
        super().__init__(space)
        self.bounds.require(self.name)

    def to_env(self, actions: Array) -> Array:
        # The C library's tanh, as in a compiled rollout. NumPy's own may differ in the last bit.
        units = np.fromiter(map(math.tanh, actions.ravel().tolist()), np.float64, actions.size)
        return self.bounds.rescale(units.reshape(actions.shape))


class Circular:
    """Independent von Mises distributions, `p(θ) = exp(x cos θ + y sin θ) / (2π I₀(κ))`.

    The outputs are the pairs (x, y) = κ (cos μ, sin μ). Every point of that plane is a valid
    distribution, so there is no seam and nothing to saturate. An action is θ in radians, and ±π
    stand for the space's bounds.
    """

    name = "circular"
    log_stds = 0

    def __init__(self, space: Box) -> None:
        self.space = space
        self.size = 2 * math.prod(space.shape)
        self.bounds = Bounds(space)
        self.bounds.require(self.name)

    def noise(self, rng: np.random.Generator, batch: int) -> Array:
        return rng.random((batch, self.size * VON_MISES_TRIES), np.float32)

    def sample(self, outputs: Array, raw_log_std: Array, noise: Array) -> Array:
        """By rejection from a wrapped Cauchy distribution (Best and Fisher, 1979). At an angle φ
        from the mean, its density goes as 1 / c, and the von Mises one as exp(−c), where

        c = least + 2 κ sin²(φ / 2),    least = 1/2 + √(1/4 + κ²) − κ
        """
        points = outputs.astype(np.float64)
        kappa = np.hypot(points[:, 0::2], points[:, 1::2])[..., None]
        pairs = noise.astype(np.float64).reshape(len(noise), self.size // 2, VON_MISES_TRIES, 2)
        least = 0.5 + 0.25 / (np.hypot(0.5, kappa) + kappa)
        tangents = np.tan(math.pi * (pairs[..., 0] - 0.5))
        halves = np.arctan(np.sqrt(least / (least + 2 * kappa)) * tangents)
        c = least + 2 * kappa * np.sin(halves) ** 2
        with np.errstate(under="ignore"):
            accepted = pairs[..., 1] < c * np.exp(1 - c)
        accepted[..., -1] = True
        half = np.take_along_axis(halves, accepted.argmax(axis=-1, keepdims=True), axis=-1)
        angles = self.mode(points) + 2 * half[..., 0]
        return np.asarray(np.arctan2(np.sin(angles), np.cos(angles)), np.float32)

    def mode(self, outputs: Array) -> Array:
        return np.asarray(np.arctan2(outputs[:, 1::2], outputs[:, 0::2]))

    def to_env(self, actions: Array) -> Array:
        return self.bounds.rescale(actions.astype(np.float64) / math.pi)


Continuous = Gaussian | Squashed | Circular


class Joint:
    """For a Dict, a Tuple or a Box of integers: independent parts, whose log-probabilities and
    entropies add up. One Categorical has every discrete leaf, and one continuous distribution has
    every Box. Outputs and actions are theirs side by side, so an action's choices are floats.

    An integer is a rounded continuous action, which keeps the order of its values and suits any
    range. Each integer has an equal share of the scale, the two at the ends too.
    """

    def __init__(self, space: Space[Any], kind: type[Continuous]) -> None:
        self.space, self.layout, self.choices = space, ActionLayout(space), Choices(space)
        counts = self.choices.counts
        self.discrete = Categorical(MultiDiscrete(counts)) if len(counts) else None
        boxes = [leaf for leaf in self.layout.leaves.values() if isinstance(leaf, Box)]
        self.continuous: Continuous | None = None
        if boxes:
            low, high = np.concatenate([_range_before_rounding(box) for box in boxes], axis=1)
            self.continuous = kind(Box(low, high, dtype=np.float64))
        self.parts = [part for part in (self.discrete, self.continuous) if part is not None]
        self.name: str = self.parts[-1].name
        self.size: int = sum(part.size for part in self.parts)
        self.log_stds: int = self.parts[-1].log_stds

    def split_outputs(self, outputs: Any) -> list[Any]:
        """For each of `parts`. This and the next three take arrays or tensors."""
        return self._split(outputs, self.choices.size)

    def split_actions(self, actions: Any) -> list[Any]:
        return self._split(actions, len(self.choices.counts))

    def _split(self, rows: Any, edge: int) -> list[Any]:
        return [rows[:, :edge], rows[:, edge:]] if len(self.parts) == 2 else [rows]

    def by_leaf(self, parts: Sequence[Any]) -> Iterator[tuple[Leaf, Any]]:
        """Each leaf of the space, with its columns of the `parts`' actions."""
        choices, numbers = parts[0], parts[-1]
        for leaf in self.layout.leaves.values():
            size = math.prod(leaf.shape or ())
            if isinstance(leaf, Box):
                own, numbers = numbers[:, :size], numbers[:, size:]
            else:
                own, choices = choices[:, :size], choices[:, size:]
            yield leaf, own

    def noise(self, rng: np.random.Generator, batch: int) -> Array:
        return np.hstack([part.noise(rng, batch) for part in self.parts])

    def sample(self, outputs: Array, raw_log_std: Array, noise: Array) -> Array:
        each = zip(self.parts, self.split_outputs(outputs), self.split_actions(noise), strict=True)
        return np.hstack([part.sample(own, raw_log_std, z) for part, own, z in each], dtype="f4")

    def mode(self, outputs: Array) -> Array:
        pairs = zip(self.parts, self.split_outputs(outputs), strict=True)
        return np.hstack([part.mode(own) for part, own in pairs], dtype="f4")

    def to_env(self, actions: Array) -> Array:
        """A batch in the `layout`."""
        pairs = zip(self.parts, self.split_actions(actions), strict=True)
        return self.assemble([part.to_env(own) for part, own in pairs])

    def assemble(self, parts: Sequence[Array]) -> Array:
        """The same, from what each of `parts` would give an env."""
        leaves = []
        for leaf, values in self.by_leaf(parts):
            if not isinstance(leaf, Box):
                values = values + np.ravel(getattr(leaf, "start", 0))
            elif holds_integers(leaf):
                values = values.round().clip(*integer_bounds(leaf))
            leaves.append(values)
        return self.layout.join(leaves)


def holds_integers(box: Box) -> bool:
    return box.low.dtype.kind != "f"


def integer_bounds(box: Box) -> Array:
    """`[2, size]`, within the range where a float64 is exact."""
    return np.array([box.low.ravel(), box.high.ravel()], np.float64).clip(-(2.0**53), 2.0**53)


def _range_before_rounding(box: Box) -> Array:
    """`[2, size]`: the lowest and the highest value."""
    if not holds_integers(box):
        return np.array([box.low.ravel(), box.high.ravel()], np.float64)
    bounds = integer_bounds(box)
    margins = np.where(np.abs(bounds) >= UNBOUNDED_INTEGER, np.inf, 0.5)
    return np.asarray(bounds + margins * [[-1], [1]])


Distribution = Categorical | Continuous | Joint


def parts_of(distribution: Distribution) -> tuple[Categorical | None, Continuous | None]:
    if isinstance(distribution, Joint):
        return distribution.discrete, distribution.continuous
    return (distribution, None) if isinstance(distribution, Categorical) else (None, distribution)


def distribution_for(space: Space[Any], name: str) -> Distribution:
    """The distribution that the `distribution` setting asks for on this space. Where that has
    discrete leaves beside a Box, the setting is for the Box."""
    layout = ActionLayout(space)
    has_box = any(isinstance(leaf, Box) for leaf in layout.leaves.values())
    kinds: list[type[Any]] = [Gaussian, Squashed, Circular] if has_box else [Categorical]
    is_joint = layout.nested or (isinstance(space, Box) and holds_integers(space))
    for kind in kinds:
        if name in ("auto", kind.name):
            return Joint(space, kind) if is_joint else kind(space)
    raise InputError(
        f"The {name} distribution does not fit the action space {space!s:.200}. "
        f"Use {', '.join(repr(kind.name) for kind in kinds)} or 'auto'."
    )


class Bounds:
    """Maps ±1 onto the bounds of a Box."""

    def __init__(self, space: Box) -> None:
        self._space = space
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        self.bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
        low, high = np.where(self.bounded, low, -1.0), np.where(self.bounded, high, 1.0)
        self.centre, self.radius = (high + low) / 2, (high - low) / 2

    def require(self, distribution: str) -> None:
        if not self.bounded.all():
            raise InputError(
                f"The {distribution} distribution needs finite bounds on every axis, and the "
                f"action space is {self._space!s:.200}. Bound it, or use 'gaussian'."
            )

    def reached(self, units: Array, limit: float) -> Array:
        """For `[batch, size]`, whether each lies beyond ±`limit`, on an axis that has bounds."""
        return np.asarray((np.abs(units) >= limit) & self.bounded.ravel())

    def rescale(self, units: Array) -> Array:
        """`[batch, size]` to actions inside the space. An axis that lacks a bound is not scaled."""
        space = self._space
        actions = self.centre + self.radius * units.reshape(len(units), *space.shape)
        clipped: Array = np.minimum(np.maximum(actions, space.low), space.high)
        return clipped.astype(space.dtype)
