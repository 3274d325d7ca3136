"""A network in the form that the kernels run: lists of operations on one block of memory.

`translation.py` writes such a program, and `passes.py` runs it. A *place* is an offset into the
memory. The memory holds a padded copy of each layer's weights, another that is transposed for the
backward pass, and their gradient.
"""

from dataclasses import dataclass
from typing import NamedTuple

from upslope.arrays import Array
from upslope.backends.numba.memory_plan import MemoryPlan, Units
from upslope.policy.architecture import Architecture
from upslope.policy.observation_encoder import Pixels

CHUNK = 96
"""The most samples that a pass takes at a time, so that their activations stay in the cache."""

# The rows of `NetworkProgram.parameter_places`
COPY = 0
TRANSPOSED_COPY = 1
GRADIENT = 2


class ImageScaling(NamedTuple):
    """An image of the observation, and the place of the numbers that standardize its pixels."""

    image: Pixels
    start: int


@dataclass(frozen=True, kw_only=True)
class NetworkProgram:
    """Four passes through one network, each an array of `passes.OPERATION`, and their memory."""

    architecture: Architecture
    actor: Array
    """The pass from the features to `outputs`."""
    critic: Array
    """The pass from the features to `values`."""
    forward: Array
    """The pass from the features to both."""
    backward: Array
    """The pass from the gradients of both to those of the weights. It adds to what is there."""

    plan: MemoryPlan
    offsets: Array
    """The tables through which the passes' products find their rows and their terms."""
    parameter_places: Array
    """`[3, parameter]`: the places of each one's `COPY`, `TRANSPOSED_COPY` and `GRADIENT`."""
    scalings: list[ImageScaling]
    outputs: Units
    """The actor's last layer."""
    values: Units | None
    """The critic's last layer, if there is a critic."""
