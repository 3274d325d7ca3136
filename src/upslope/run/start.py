"""Sets up a new run. If its `init` is a rule, a policy first learns to imitate that."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from upslope.algorithm.loop import as_ppo
from upslope.backends import make_trunk
from upslope.config.run import RunConfig, names_a_rule
from upslope.envs.imports import find_network
from upslope.envs.recipe import Recipe
from upslope.errors import InputError, log
from upslope.evaluation.players import (
    RANDOM,
    AgentPlayer,
    FunctionPlayer,
    find_baseline,
    player_for,
)
from upslope.parallel.ranks import ALONE, Ranks
from upslope.policy.file import StoredAgent, rebuild, store
from upslope.policy.normalization import Moments
from upslope.policy.policy import Policy
from upslope.portable.wording import counted
from upslope.run.choice import with_chosen_algorithm
from upslope.run.devices import explaining_failures
from upslope.run.held_out import RULE_RETURNS, check_eval_env, evaluation_returns
from upslope.run.imitation import imitate
from upslope.run.setup import Setup, learner_for, set_up
from upslope.text import figure

LR_SHARE_AFTER_IMITATION = 0.3
"""Unless `lr` is given, it is this share of the default, whose steps can undo what was imitated."""
_IMITATION_STREAM = 5
"""The stream of the run's seed for the envs and the actions. `setup.py` has the others."""


class _Pupil(NamedTuple):
    """A policy that has imitated a rule."""

    agent: StoredAgent
    discounted_returns: Moments
    """They give the scale of the rewards that its critic was fitted to."""
    rule_returns: list[float]
    """What the rule earned in the episodes of an evaluation."""


@contextmanager
def set_up_new(
    config: RunConfig,
    recipe: Recipe,
    *,
    ranks: Ranks = ALONE,
    init: Any = None,
    on_update: object = None,
) -> Iterator[Setup]:
    """Yield a new run that is ready to train. The arguments are those of `set_up`."""
    if init is None:
        init = config.init
    rule = _rule_in(init)
    if rule is None:
        with set_up(config, recipe, ranks=ranks, init=init, on_update=on_update) as setup:
            yield setup
        return

    config = with_chosen_algorithm(config, suits_geppo=False)
    own_pupil = _teach(rule, config, recipe) if ranks.is_first else None
    pupil = ranks.gather(own_pupil)[0]
    assert pupil is not None
    agent = rebuild(pupil.agent, find_network(recipe.network), make_trunk)
    algorithm = config.algorithm
    if "lr" not in algorithm.model_fields_set:
        lr = max(float(f"{LR_SHARE_AFTER_IMITATION * algorithm.lr:.3g}"), algorithm.lr_final)
        config = config.replace(algorithm=algorithm.replace(lr=lr))
    with set_up(
        config, recipe, ranks=ranks, init=init, resumed=agent, on_update=on_update
    ) as setup:
        setup.state.discounted_returns.write(pupil.discounted_returns)
        setup.state.notes[RULE_RETURNS] = pupil.rule_returns
        yield setup


def _rule_in(init: Any) -> FunctionPlayer | None:
    """Return the rule that `init` is or names. Returns None if it stands for a policy, or none."""
    if isinstance(init, str) and init.strip().casefold() == RANDOM:
        raise InputError("A new policy acts at random already. Leave init out.")
    if names_a_rule(init):
        player = find_baseline(init)
    elif init is None or isinstance(init, str | PathLike | Policy):
        return None
    else:
        player = player_for(init)
    if not isinstance(player, FunctionPlayer):
        raise InputError(f"{init} is no rule. To start from a policy, give its file as init.")
    return player


def _teach(rule: FunctionPlayer, config: RunConfig, recipe: Recipe) -> _Pupil:
    """Train a new policy to imitate the rule, on copies of the env that serve only for that."""
    seed = np.random.SeedSequence(config.seed, spawn_key=(_IMITATION_STREAM,))
    with set_up(config.replace(init=None, ranks=None), recipe, seed=seed) as setup:
        state = setup.state
        check_eval_env(setup)
        log.info("Imitating %s on %s", rule.label, setup.envs.label)
        with explaining_failures(setup.config.device, state):
            settings = as_ppo(setup.config.algorithm)
            likeness = imitate(rule, setup.envs, state, learner_for(setup), settings, config.steps)
        log.info("After %s, %s.", counted(state.step, "step"), likeness)
        rule_returns = []
        if state.episodes or setup.envs.has_time_limit:  # Otherwise its episodes may never end.
            rule_returns = evaluation_returns(rule, setup)
            own_returns = evaluation_returns(AgentPlayer(state.agent), setup)
            means = figure(fmean(own_returns)), figure(fmean(rule_returns))
            log.info("In an evaluation it earns %s, and the rule %s.", *means)
        return _Pupil(store(state.agent), state.discounted_returns.read(), rule_returns)
