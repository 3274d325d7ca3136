"""Chooses the algorithm for a run that names none. `docs/algorithms.md` has the reasons."""

from upslope.config.algorithms import PPO, Auto, GePPO
from upslope.config.run import RunConfig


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
