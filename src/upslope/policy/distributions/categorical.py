"""Discrete, MultiDiscrete and MultiBinary actions."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete
from torch import Tensor

from upslope.arrays import Array
from upslope.policy.masks import MASKED, Choices


class Categorical:
    """An independent choice in each group. The outputs are the groups' logits, end to end; a sample
    is `[batch, group]`, counted from zero within each group."""

    name = "categorical"
    spread_size = 0

    def __init__(self, space: "Discrete[Any] | MultiDiscrete[Any] | MultiBinary") -> None:
        self.space = space
        self.choices = choices = Choices(space)
        self.size = choices.size
        self._shape = (-1, *(space.shape or ()))
        self._start = getattr(space, "start", 0)
        self._grid = (len(choices.counts), int(choices.counts.max()))
        self._real = torch.from_numpy(np.arange(self._grid[1]) < choices.counts[:, None])

    def noise(self, rng: np.random.Generator, batch: int) -> Array:
        return rng.random((batch, self._grid[0]), np.float32)

    def sample(self, outputs: Tensor, spread: Tensor, rng: np.random.Generator) -> Tensor:
        """The first choice at which the cumulative probability passes the uniform noise."""
        noise = torch.from_numpy(self.noise(rng, len(outputs))[..., None]).to(outputs.device)
        cumulative = self._grouped(outputs).softmax(dim=-1).cumsum(dim=-1)
        return (cumulative <= noise * cumulative[..., -1:]).sum(dim=-1)

    def mode(self, outputs: Tensor) -> Tensor:
        return self._grouped(outputs).argmax(dim=-1)

    def probabilities(self, outputs: Tensor) -> Tensor:
        """Laid out like the outputs. They sum to 1 within each group."""
        return self._grouped(outputs).softmax(dim=-1)[:, self._real]

    def log_prob(self, outputs: Tensor, spread: Tensor, samples: Tensor) -> Tensor:
        log_probs = self._grouped(outputs).log_softmax(dim=-1)
        return log_probs.gather(-1, samples.unsqueeze(-1)).sum(dim=(1, 2))

    def entropy(self, outputs: Tensor, spread: Tensor) -> Tensor:
        log_probs = self._grouped(outputs).log_softmax(dim=-1)
        return -(log_probs.exp() * log_probs).sum(dim=(1, 2))

    def decode(self, samples: Array) -> Array:
        return np.asarray(samples.reshape(self._shape) + self._start, self.space.dtype)

    def _grouped(self, outputs: Tensor) -> Tensor:
        """`[batch, group, choice]`. Smaller groups are filled up with masked choices."""
        if self.size == self._grid[0] * self._grid[1]:
            return outputs.view(-1, *self._grid)
        filler = outputs.new_full((len(outputs), *self._grid), MASKED)
        return filler.masked_scatter(self._real.to(outputs.device), outputs)


def masked(logits: Tensor, masks: Array) -> Tensor:
    if np.count_nonzero(masks) == masks.size:
        return logits
    return logits.masked_fill(torch.from_numpy(~masks).to(logits.device), MASKED)
