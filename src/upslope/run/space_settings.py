"""Resolves the `auto` settings that follow from the observations and the actions."""

from upslope.config.algorithms import Algorithm, GePPO
from upslope.errors import InputError
from upslope.policy.distributions import Categorical, Distribution
from upslope.policy.observation_encoder import Encoder

# In measurements, control tasks with discrete actions gained from a high λ, which credits an action
# with later rewards. Continuous tasks have dense rewards, and gained from relying on the critic.
_DISCRETE_GAE_LAMBDA = 0.98
_CONTINUOUS_GAE_LAMBDA = 0.9
_CONTINUOUS_GEPPO_LAMBDA = 0.95  # Its traces shorten the sums further.


def resolve_exploration(settings: Algorithm, encoder: Encoder) -> Algorithm:
    """Turn the bonus of `auto` off for images, whose states are not counted. Refuse any other."""
    exploration = getattr(settings, "exploration", 0)
    if exploration == "auto" and encoder.images:
        return settings.replace(exploration=0)
    if exploration and encoder.size == 0:
        raise InputError("exploration counts visits to vectors, and not to images. Leave it out.")
    return settings


def resolve_for_actions(settings: Algorithm, distribution: Distribution) -> Algorithm:
    """Resolve `distribution`, `std_floor` and `gae_lambda`, which follow from the actions."""
    settings = settings.replace(distribution=distribution.name)
    if distribution.log_stds == 0:
        settings = settings.replace(std_floor=0)
    if getattr(settings, "gae_lambda", None) != "auto":
        return settings
    if distribution.name == Categorical.name:
        return settings.replace(gae_lambda=_DISCRETE_GAE_LAMBDA)
    if isinstance(settings, GePPO):
        return settings.replace(gae_lambda=_CONTINUOUS_GEPPO_LAMBDA)
    return settings.replace(gae_lambda=_CONTINUOUS_GAE_LAMBDA)
