"""Action distributions, in plain torch: what the actor's outputs mean.

A *sample* is what a log-probability belongs to, and is what rollouts store. An *action* is what the
env receives: `decode` makes it from the sample, and nothing ever maps it back.

Noise is drawn with NumPy, so that both learners follow the same random stream.
"""

from typing import Any

from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from upslope.errors import InputError
from upslope.policy.distributions.categorical import Categorical
from upslope.policy.distributions.circular import Circular
from upslope.policy.distributions.gaussian import Gaussian, Squashed

__all__ = ["Categorical", "Circular", "Distribution", "Gaussian", "Squashed", "distribution_for"]

Distribution = Categorical | Gaussian | Squashed | Circular


def distribution_for(space: Space[Any], name: str) -> Distribution:
    """The distribution that the `distribution` setting asks for on this space."""
    kinds: list[type[Any]]
    if isinstance(space, Discrete | MultiDiscrete | MultiBinary) and all(space.shape or ()):
        kinds = [Categorical]
    elif isinstance(space, Box) and space.low.dtype.kind == "f" and all(space.shape):
        kinds = [Gaussian, Squashed, Circular]
    else:
        raise InputError(
            f"The action space {space!s:.200} is not supported: it should be Discrete, "
            "MultiDiscrete, MultiBinary or a Box of floats. Convert it with a "
            "gymnasium.ActionWrapper."
        )
    for kind in kinds:
        if name in ("auto", kind.name):
            distribution: Distribution = kind(space)
            return distribution
    raise InputError(
        f"The {name} distribution does not fit the action space {space!s:.200}. "
        f"Use {', '.join(repr(kind.name) for kind in kinds)} or 'auto'."
    )
