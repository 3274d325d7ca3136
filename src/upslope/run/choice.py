"""Chooses what a run leaves to `auto`: its algorithm, and the settings that follow from its spaces.

`docs/algorithms.md` has the reasons.
"""

from upslope.config.algorithms import PPO, Algorithm, Auto, GePPO
from upslope.config.run import RunConfig
from upslope.errors import InputError
from upslope.policy.distributions import Categorical, Distribution
from upslope.policy.observation_encoder import Encoder

# In measurements, control tasks with discrete actions gained from a high λ, which credits an action
# with later rewards. Continuous tasks have dense rewards, and gained from relying on the critic.
_DISCRETE_GAE_LAMBDA = 0.98
_CONTINUOUS_GAE_LAMBDA = 0.9
_CONTINUOUS_GEPPO_LAMBDA = 0.95  # Its traces shorten the sums further.


def with_chosen_algorithm(config: RunConfig, suits_geppo: bool) -> RunConfig:
    """Return the config with PPO or GePPO in the place of `auto`. Any other is left as it is.

    GePPO spends more arithmetic on each env step, and needs fewer of them. `suits_geppo` says
    whether that pays with this env and this network. The settings that the user gave are kept, and
    one that only GePPO has decides for it.
    """
    if not isinstance(config.algorithm, Auto):
        return config
    given = config.algorithm.given()
    is_plain_new_policy = not (config.algorithm.recurrent or config.network or config.init)
    needs_geppo = any(name not in PPO.model_fields for name in given)
    if needs_geppo or (suits_geppo and is_plain_new_policy):
        return config.replace(algorithm=GePPO(**given))
    if config.init is None:  # A policy that has been trained or taught knows where the reward is.
        given.setdefault("exploration", "auto")
    return config.replace(algorithm=PPO(**given))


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
