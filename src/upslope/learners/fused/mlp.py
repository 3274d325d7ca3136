"""A tanh MLP, on its slice of the flat parameters."""

from itertools import pairwise

import numpy as np
import torch

from upslope.arrays import Array
from upslope.learners.fused import passes

CHUNK = 480
"""Rows in one pass, so that the activations stay in the CPU's cache. A whole number of tiles."""


class Mlp:
    """A gradient takes a `forward` and a `backward` for each `CHUNK` of rows."""

    def __init__(self, widths: tuple[int, ...], parameters: Array, gradient: Array) -> None:
        self._widths = np.array(widths)
        self._parameters = parameters
        self._gradient = gradient
        self._activations = _aligned(CHUNK * (sum(widths) + len(widths)))
        self._scratch = _aligned(max(max(CHUNK, a + 1) * b for a, b in pairwise(widths)))

    def forward(self, features: Array) -> Array:
        """`[rows, features]` to `[rows, outputs]`. Keeps the activations for `backward`."""
        assert len(features) <= CHUNK
        return passes.forward(self._widths, self._parameters, features, self._activations)

    def backward(self, output_gradient: Array) -> None:
        """Add these rows' share to the parameters' gradient."""
        memory = self._activations, self._scratch, self._gradient
        passes.backward(self._widths, self._parameters, output_gradient, *memory)

    def __call__(self, features: Array) -> Array:
        """The outputs for any number of rows."""
        if len(features) <= CHUNK:
            return self.forward(features)
        starts = range(0, len(features), CHUNK)
        return np.concatenate([self.forward(features[start : start + CHUNK]) for start in starts])


def _aligned(size: int) -> Array:
    """Memory from torch, which starts it on a cache line. The products run faster there."""
    return torch.empty(size, dtype=torch.float32, device="cpu").numpy()
