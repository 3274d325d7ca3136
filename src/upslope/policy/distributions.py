"""Action distributions, in plain torch: what the actor's outputs mean.

A *sample* is what a log-probability belongs to, and is what rollouts store. An *action* is what the
env receives: `decode` makes it from the sample, and nothing ever maps it back.

Noise is drawn with NumPy and passed in, so that both learners follow the same random stream.
"""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from torch import Tensor

from upslope.arrays import Array
from upslope.errors import InputError

LOG_STD_LIMIT = 5.0
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
UNBOUNDED = 1e30
"""Envs write the largest float32 for "no bound", so a bound past this counts as none."""


class Categorical:
    """One of `size` choices. The outputs are logits, `[batch, size]`; a sample is an index."""

    name = "categorical"
    spread_size = 0

    def __init__(self, space: Discrete[Any]) -> None:
        self.space = space
        self.size = int(space.n)

    def noise(self, rng: np.random.Generator, batch: int) -> Array:
        return rng.random(batch, np.float32)

    def sample(self, outputs: Tensor, spread: Tensor, noise: Tensor) -> Tensor:
        """The first choice at which the cumulative probability passes the uniform noise."""
        cumulative = outputs.softmax(dim=-1).cumsum(dim=-1)
        return (cumulative <= noise[:, None] * cumulative[:, -1:]).sum(dim=-1)

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(dim=-1)

    def log_prob(self, outputs: Tensor, spread: Tensor, samples: Tensor) -> Tensor:
        return outputs.log_softmax(dim=-1).gather(-1, samples[:, None])[:, 0]

    def entropy(self, outputs: Tensor, spread: Tensor) -> Tensor:
        log_probs = outputs.log_softmax(dim=-1)
        return -(log_probs.exp() * log_probs).sum(dim=-1)

    def decode(self, samples: Array) -> Array:
        return np.asarray(samples + self.space.start, self.space.dtype)


class Gaussian:
    """Independent normals. The outputs are means, `[batch, size]`, on a scale where ±1 are the
    action's bounds. `spread`, `[size]`, is learned too, and is the same in every state.
    """

    name = "gaussian"

    def __init__(self, space: Box) -> None:
        self.space = space
        self.size = self.spread_size = math.prod(space.shape)
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
        low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        self._centre, self._radius = (high + low) / 2, (high - low) / 2

    def noise(self, rng: np.random.Generator, batch: int) -> Array:
        return rng.standard_normal((batch, self.size), np.float32)

    def sample(self, outputs: Tensor, spread: Tensor, noise: Tensor) -> Tensor:
        return outputs + _log_std(spread).exp() * noise

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs

    def log_prob(self, outputs: Tensor, spread: Tensor, samples: Tensor) -> Tensor:
        log_std = _log_std(spread)
        scores = (samples - outputs) * (-log_std).exp()
        return -(0.5 * scores.square() + log_std + HALF_LOG_TWO_PI).sum(dim=-1)

    def entropy(self, outputs: Tensor, spread: Tensor) -> Tensor:
        return (_log_std(spread) + 0.5 + HALF_LOG_TWO_PI).sum().expand(len(outputs))

    def decode(self, samples: Array) -> Array:
        actions = self._centre + self._radius * samples.reshape(len(samples), *self.space.shape)
        clipped: Array = np.minimum(np.maximum(actions, self.space.low), self.space.high)
        return clipped.astype(self.space.dtype)


def _log_std(spread: Tensor) -> Tensor:
    """Bounded by a tanh. Beyond a clamp the gradient is zero, and it could never come back."""
    return LOG_STD_LIMIT * (spread / LOG_STD_LIMIT).tanh()


Distribution = Categorical | Gaussian


def distribution_for(space: Space[Any], name: str) -> Distribution:
    """The distribution that the `distribution` setting asks for on this space."""
    distribution: Distribution
    if isinstance(space, Discrete):
        distribution = Categorical(space)
    elif isinstance(space, Box) and space.low.dtype.kind == "f" and 0 not in space.shape:
        distribution = Gaussian(space)
    else:
        raise InputError(
            f"The action space {space!s:.200} is not supported: it should be Discrete or a Box "
            "of floats. Convert it with a gymnasium.ActionWrapper."
        )
    if name not in ("auto", distribution.name):
        raise InputError(
            f"The {name} distribution does not fit the action space {space!s:.200}. "
            f"Use {distribution.name!r} or 'auto'."
        )
    return distribution
