"""Action distributions: what the actor's outputs mean, and how to draw an action from them.

Every distribution has `size`, the number of outputs that it reads, and these methods:

    noise(rng, batch)                    draws the random numbers for a batch, `[batch, number]`
    sample(outputs, raw_log_std, noise)  turns them into actions, `[batch, group or axis]`
    mode(outputs)                        gives the likeliest actions
    to_env(actions)                      converts either into what the env takes
    from_env(env_actions)                converts the other way, for actions that are imitated

An action here is on the distribution's own scale. Rollouts store it so, and log-probabilities refer
to it. `to_env` clips and rescales it, so a policy's own action is never mapped back. Each backend
adds the log-probabilities, the entropies and their gradients.

`sample` is a function of each sample's `noise`, which has a fixed size. So a rollout's noise can be
drawn beforehand, and its actions are the same wherever they are then taken.

A discrete action is one choice from each of its *groups*: `MultiDiscrete([2, 3])` has two groups. A
*leaf* is a plain space within a Dict or a Tuple.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from upslope.arrays import Array
from upslope.errors import InputError
from upslope.policy.action_bounds import (
    Bounds,
    first_choices,
    holds_integers,
    integer_bounds,
    range_before_rounding,
)
from upslope.policy.action_layout import ActionLayout
from upslope.policy.masks import MASKED, Choices
from upslope.policy.observation_layout import Leaf

KAPPA_FLOOR = 1e-12
"""Keeps a von Mises distribution's κ off zero, where its gradient is undefined."""

LOG_STD_LIMIT = 5.0
"""`log σ = limit × tanh(raw_log_std / limit)`. A clamp would have no gradient to come back by."""

VON_MISES_TRIES = 16
"""The number of tries in the rejection sampling of one angle. Each is accepted with a probability
of 0.65 or more, so all of them fail in fewer than one sample in ten million."""

# log(2 cosh u) = E|u + L| for a logistic L of scale 1/2, and L is a mixture of centred normals.
# These are the variances and the weights of five such normals, from a least-squares fit that is
# within 5e-7 of log(2 cosh u) for every u. The backends compute `Squashed`'s entropy from them.
LOGISTIC_VARIANCES = np.array([0.21540988, 0.43174412, 0.85513605, 1.67928937, 3.27905442])
LOGISTIC_WEIGHTS = np.array([0.066384863, 0.3533437166, 0.4117196487, 0.1557446615, 0.0128071102])


class Categorical:
    """An independent choice in each group, with the probabilities `softmax(logits)`.

    The outputs are the groups' logits, end to end. An action is `[batch, group]`, counted from zero
    within each group.
    """

    name = "categorical"
    log_stds = 0

    def __init__(self, space: "Discrete[Any] | MultiDiscrete[Any] | MultiBinary") -> None:
        self.space = space
        self.choices = Choices(space)
        self.size = self.choices.size
        counts = self.choices.counts
        self.grid = np.arange(counts.max()) < counts[:, None]
        """`[group, choice]`: true where the group has that choice."""
        self._batch_shape = (-1, *(space.shape or ()))
        self._start = getattr(space, "start", 0)
        self._starts_at_zero = not np.any(self._start)

    def noise(self, rng: np.random.Generator, batch: int) -> Array:
        """Draw one uniform number for each group."""
        return rng.random((batch, len(self.grid)), np.float32)

    def sample(self, outputs: Array, raw_log_std: Array, noise: Array) -> Array:
        """Draw a choice in each group, and return the choices as `[batch, group]`.

        `noise` has a uniform number for each group. The choice is the first one whose cumulative
        probability exceeds that number, so its index is the count of the choices that do not.
        """
        cumulative = self._softmax(outputs).cumsum(axis=-1)
        totals = cumulative[..., -1:]  # Rounding may leave them short of 1.
        is_passed_over = cumulative <= noise[..., None] * totals
        return np.asarray(is_passed_over.sum(axis=-1), np.int64)

    def mode(self, outputs: Array) -> Array:
        """Return each group's likeliest choice."""
        return np.asarray(self._logits_by_group(outputs).argmax(axis=-1))

    def probabilities(self, outputs: Array) -> Array:
        """Return each choice's probability, laid out like the outputs. They sum to 1 by group."""
        return self._softmax(outputs)[:, self.grid]

    def to_env(self, actions: Array) -> Array:
        """Give the choices the space's shape and type, and count them from the space's `start`."""
        env_actions = actions.reshape(self._batch_shape)
        if not self._starts_at_zero:
            env_actions = env_actions + self._start
        return env_actions.astype(self.space.dtype)

    def from_env(self, env_actions: Array) -> Array:
        """Return the choices as `[batch, group]`, counted from zero."""
        return np.asarray(env_actions.astype(np.int64) - self._start).reshape(len(env_actions), -1)

    def _softmax(self, outputs: Array) -> Array:
        """Return the probabilities as `[batch, group, choice]`."""
        logits = self._logits_by_group(outputs)
        with np.errstate(under="ignore"):  # A masked choice is meant to underflow to 0.
            weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
            return np.asarray(weights / weights.sum(axis=-1, keepdims=True))

    def _logits_by_group(self, outputs: Array) -> Array:
        """Return the logits as `[batch, group, choice]`, padding small groups with masked ones."""
        if self.size == self.grid.size:  # All groups are equally large, so none needs padding.
            return outputs.reshape(-1, *self.grid.shape)
        logits = np.full((len(outputs), *self.grid.shape), MASKED, outputs.dtype)
        logits[:, self.grid] = outputs
        return logits


class Gaussian:
    """An independent normal distribution on each axis.

    The outputs are the means, on a scale where the action's bounds are ±1. The deviations are
    learned too, and are the same in every state.
    """

    name = "gaussian"
    _edge = 1.0
    """From this size on, an action counts as being at a bound."""

    def __init__(self, space: Box) -> None:
        self.space = space
        self.size = math.prod(space.shape)
        self.log_stds = self.size
        self.bounds = Bounds(space)

    def noise(self, rng: np.random.Generator, batch: int) -> Array:
        """Draw one standard normal number for each axis."""
        return rng.standard_normal((batch, self.size), np.float32)

    def sample(self, outputs: Array, raw_log_std: Array, noise: Array) -> Array:
        """Return `μ + σ × noise`, where the outputs are μ."""
        log_std = LOG_STD_LIMIT * np.tanh(raw_log_std / LOG_STD_LIMIT)
        return np.asarray(outputs + np.exp(log_std) * noise)

    def mode(self, outputs: Array) -> Array:
        """Return the means."""
        return outputs

    def to_env(self, actions: Array) -> Array:
        """Scale the actions to the space's bounds, and clip them there."""
        return self.bounds.rescale(actions)

    def from_env(self, env_actions: Array) -> Array:
        """Scale the actions so that the space's bounds are ±1."""
        return self.bounds.unscale(env_actions).astype(np.float32)

    def at_bounds(self, actions: Array) -> Array:
        """Say for each of `[batch, axis]` whether the env gets one of the space's bounds for it."""
        return self.bounds.reached(actions, self._edge)


class Squashed(Gaussian):
    """The tanh of a normal distribution.

    An action is the normal's draw, u, so a saturated tanh is never inverted. The density and the
    entropy are those of tanh u, whose slope is 1 / cosh² u.
    """

    name = "squashed"
    _edge = math.atanh(0.99)

    def __init__(self, space: Box) -> None:
        super().__init__(space)
        self.bounds.require(self.name)

    def to_env(self, actions: Array) -> Array:
        """Squash the actions into ±1, and scale that to the space's bounds."""
        # The C library's tanh, as in a compiled rollout. NumPy's own may differ in the last bit.
        numbers = actions.ravel().tolist()
        squashed = np.fromiter(map(math.tanh, numbers), np.float64, len(numbers))
        return self.bounds.rescale(squashed.reshape(actions.shape))

    def from_env(self, env_actions: Array) -> Array:
        """Return the draws that are squashed into these actions, or nearly so at the bounds."""
        limit = math.tanh(self._edge)
        return np.asarray(np.arctanh(super().from_env(env_actions).clip(-limit, limit)))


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
        self._axes = math.prod(space.shape)
        self.size = 2 * self._axes
        self.bounds = Bounds(space)
        self.bounds.require(self.name)

    def noise(self, rng: np.random.Generator, batch: int) -> Array:
        """Draw two uniform numbers for each try on each axis."""
        return rng.random((batch, self._axes * VON_MISES_TRIES * 2), np.float32)

    def sample(self, outputs: Array, raw_log_std: Array, noise: Array) -> Array:
        """Draw angles by rejection from a wrapped Cauchy distribution (Best and Fisher, 1979).

        At an angle φ from the mean, the Cauchy density goes as 1 / c, and the von Mises one as
        exp(−c), where

            c = least + 2 κ sin²(φ / 2),    least = 1/2 + √(1/4 + κ²) − κ

        So a try is accepted with the probability `c exp(1 − c)`. All tries are computed at once, as
        `[batch, axis, try]`. The first accepted one is kept, or failing that, the last.
        """
        points = outputs.astype(np.float64)
        kappa = np.hypot(points[:, 0::2], points[:, 1::2])[..., None]
        uniforms = noise.astype(np.float64).reshape(len(noise), self._axes, VON_MISES_TRIES, 2)
        proposal_noise = uniforms[..., 0]
        acceptance_noise = uniforms[..., 1]

        least = 0.5 + 0.25 / (np.hypot(0.5, kappa) + kappa)  # In this form, nothing cancels.
        tangents = np.tan(math.pi * (proposal_noise - 0.5))
        half_angles = np.arctan(np.sqrt(least / (least + 2 * kappa)) * tangents)
        c = least + 2 * kappa * np.sin(half_angles) ** 2
        with np.errstate(under="ignore"):
            accepted = acceptance_noise < c * np.exp(1 - c)
        accepted[..., -1] = True

        first_accepted = accepted.argmax(axis=-1, keepdims=True)
        kept_half_angles = np.take_along_axis(half_angles, first_accepted, axis=-1)[..., 0]
        angles = self.mode(points) + 2 * kept_half_angles
        # This wraps the angles into the range from −π to π.
        return np.asarray(np.arctan2(np.sin(angles), np.cos(angles)), np.float32)

    def mode(self, outputs: Array) -> Array:
        """Return the angle μ of each point (x, y)."""
        return np.asarray(np.arctan2(outputs[:, 1::2], outputs[:, 0::2]))

    def to_env(self, actions: Array) -> Array:
        """Scale the angles from ±π to the space's bounds."""
        return self.bounds.rescale(actions.astype(np.float64) / math.pi)

    def from_env(self, env_actions: Array) -> Array:
        """Scale the actions so that the space's bounds are ±π."""
        return (self.bounds.unscale(env_actions) * math.pi).astype(np.float32)


Continuous = Gaussian | Squashed | Circular


class Joint:
    """The distribution for a Dict, a Tuple or a Box of integers.

    It has up to two independent *parts*, whose log-probabilities and entropies add up. The first is
    one Categorical for every discrete leaf, and the second one continuous distribution for every
    Box. The two parts' outputs lie side by side in one array, and so do their actions. That array
    has one type, so the discrete choices in it are stored as floats.

    An action in a Box of integers is drawn as a continuous number and then rounded, which keeps the
    order of the values and suits any range. Every integer, even the lowest and the highest, gets an
    equally wide part of the continuous range.

    `kind` is the class of the continuous part, if there is one.
    """

    def __init__(self, space: Space[Any], kind: type[Continuous]) -> None:
        self.space = space
        self.layout = ActionLayout(space)
        self.choices = Choices(space)
        self.parts: list[Categorical | Continuous] = []

        self.discrete: Categorical | None = None
        if len(self.choices.counts):
            self.discrete = Categorical(MultiDiscrete(self.choices.counts))
            self.parts.append(self.discrete)

        ranges = []
        for leaf in self.layout.leaves.values():
            if isinstance(leaf, Box):
                ranges.append(range_before_rounding(leaf))
        self.continuous: Continuous | None = None
        if ranges:
            low, high = np.concatenate(ranges, axis=1)
            self.continuous = kind(Box(low, high, dtype=np.float64))
            self.parts.append(self.continuous)

        # The last part is the continuous one, unless the space has only discrete leaves.
        self.name: str = self.parts[-1].name
        self.size: int = sum(part.size for part in self.parts)
        self.log_stds: int = self.parts[-1].log_stds

    def split_outputs(self, outputs: Any) -> list[Any]:
        """Return each part's columns of the actor's outputs, which are an array or a tensor."""
        return self._split(outputs, self.choices.size)

    def split_actions(self, actions: Any) -> list[Any]:
        """Return each part's columns of the actions, which are an array or a tensor."""
        return self._split(actions, len(self.choices.counts))

    def _split(self, batch: Any, discrete_columns: int) -> list[Any]:
        """Return each part's columns of a batch. The first `discrete_columns` are discrete."""
        if len(self.parts) == 1:
            return [batch]
        return [batch[:, :discrete_columns], batch[:, discrete_columns:]]

    def by_leaf(self, part_actions: Sequence[Any]) -> Iterator[tuple[Leaf, Any]]:
        """Yield each leaf of the space, together with its own columns of the actions.

        `part_actions` has an array or a tensor for each part. A Box takes the next columns of the
        continuous part, and any other leaf takes the next columns of the discrete part.
        """
        # If there is only one part, both names refer to it, and only one of them is used.
        choices = part_actions[0]
        numbers = part_actions[-1]
        for leaf in self.layout.leaves.values():
            size = math.prod(leaf.shape or ())
            if isinstance(leaf, Box):
                yield leaf, numbers[:, :size]
                numbers = numbers[:, size:]
            else:
                yield leaf, choices[:, :size]
                choices = choices[:, size:]

    def noise(self, rng: np.random.Generator, batch: int) -> Array:
        """Draw each part's noise, side by side."""
        return np.hstack([part.noise(rng, batch) for part in self.parts])

    def sample(self, outputs: Array, raw_log_std: Array, noise: Array) -> Array:
        """Return each part's sample, side by side."""
        # The discrete part has one column of noise for each column of its action, so the noise can
        # be split at the same place as the actions.
        pieces = zip(self.split_outputs(outputs), self.split_actions(noise), strict=True)
        samples = []
        for part, (part_outputs, part_noise) in zip(self.parts, pieces, strict=True):
            samples.append(part.sample(part_outputs, raw_log_std, part_noise))
        return np.hstack(samples, dtype=np.float32)

    def mode(self, outputs: Array) -> Array:
        """Return each part's likeliest action, side by side."""
        modes = []
        for part, part_outputs in zip(self.parts, self.split_outputs(outputs), strict=True):
            modes.append(part.mode(part_outputs))
        return np.hstack(modes, dtype=np.float32)

    def to_env(self, actions: Array) -> Array:
        """Convert the actions into a batch of the `layout`'s records."""
        env_actions = []
        for part, part_actions in zip(self.parts, self.split_actions(actions), strict=True):
            env_actions.append(part.to_env(part_actions))
        return self.assemble(env_actions)

    def from_env(self, env_actions: Array) -> Array:
        """Convert a batch of the `layout`'s records into the parts' actions, side by side."""
        choices = []
        numbers = []
        for leaf, batch in zip(
            self.layout.leaves.values(), self.layout.split(env_actions), strict=True
        ):
            values = batch.reshape(len(batch), -1)
            if isinstance(leaf, Box):
                numbers.append(values)
            else:
                choices.append(values - first_choices(leaf))
        if self.continuous is not None:
            numbers = [self.continuous.from_env(np.hstack(numbers))]
        return np.hstack(choices + numbers).astype(np.float32)

    def assemble(self, part_actions: Sequence[Array]) -> Array:
        """Build a batch of actions for the env, as records with a field for each leaf.

        `part_actions` has the result of each part's own `to_env`. Here the choices are shifted to
        count from their leaf's `start`, and the numbers for a Box of integers are rounded.
        """
        leaves = []
        for leaf, values in self.by_leaf(part_actions):
            if not isinstance(leaf, Box):
                leaves.append(values + first_choices(leaf))
            elif holds_integers(leaf):
                low, high = integer_bounds(leaf)
                leaves.append(values.round().clip(low, high))
            else:
                leaves.append(values)
        return self.layout.join(leaves)


Distribution = Categorical | Continuous | Joint


def parts_of(distribution: Distribution) -> tuple[Categorical | None, Continuous | None]:
    """Return a distribution's discrete part and its continuous part. One of them may be None."""
    if isinstance(distribution, Joint):
        return distribution.discrete, distribution.continuous
    if isinstance(distribution, Categorical):
        return distribution, None
    return None, distribution


def distribution_for(space: Space[Any], name: str) -> Distribution:
    """Return the distribution that the `distribution` setting asks for on this action space.

    Where the space has discrete leaves beside a Box, the setting is for the Box. "auto" is the
    first kind that fits. Raises `InputError` if the named one does not fit.
    """
    layout = ActionLayout(space)
    fitting_kinds: list[type[Any]] = [Categorical]
    if any(isinstance(leaf, Box) for leaf in layout.leaves.values()):
        fitting_kinds = [Gaussian, Squashed, Circular]
    is_joint = layout.nested or (isinstance(space, Box) and holds_integers(space))
    for kind in fitting_kinds:
        if name in ("auto", kind.name):
            return Joint(space, kind) if is_joint else kind(space)
    names = ", ".join(repr(kind.name) for kind in fitting_kinds)
    raise InputError(
        f"The {name} distribution does not fit the action space {space!s:.200}. "
        f"Use {names} or 'auto'."
    )
