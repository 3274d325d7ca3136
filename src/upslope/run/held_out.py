"""Checks a run's evaluation env, and judges the trained policy by playing it there.

Beating random play proves little where acting has a cost, as in trading: a policy that has learned
nothing but to trade less beats it. So the policy also has to beat each *constant* baseline, which
always takes the same action. All play the same seeds.
"""

import math
import statistics
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from upslope.arrays import Array
from upslope.envs.info import Episode
from upslope.envs.interface import Envs
from upslope.envs.lookup import check_options
from upslope.envs.make import make_envs
from upslope.envs.random_state import seeded_globals
from upslope.errors import InputError, RunError, log
from upslope.evaluation.episodes import differences, play
from upslope.evaluation.players import Act, AgentPlayer, Player, RandomBatches
from upslope.policy.action_bounds import Bounds
from upslope.portable.wording import listed
from upslope.run.goal import EVALUATION_SEED, evaluation_config, scoring_source
from upslope.run.setup import Setup
from upslope.stats import Difference, Interval, paired_difference, score_labels, student_quantile
from upslope.storage.logs import RANDOM_PLAY, HeldOut

RULE_RETURNS = "rule_returns"
"""The key of `State.notes` for what the rule that a run has imitated earned in an evaluation."""

_MAX_CONSTANTS = 8
"""With more discrete actions than this, none is tried as a constant."""
_STEPS_PER_POLICY_STEP = 10
_SHARE_OF_RUN = 0.1
"""A baseline's episodes may never end. It is left out once it has taken both that multiple of the
policy's steps, and this share of the run's."""


def check_eval_env(setup: Setup) -> None:
    """Refuse an evaluation env that cannot be made, or whose spaces are not the training's."""
    if not setup.config.has_eval_env:
        return
    recipe = setup.recipe.for_evaluation()
    agent = setup.state.agent
    left_out = [name for name in setup.recipe.options if name not in recipe.options]
    remark = ""
    if left_out and setup.recipe.eval_env is None:
        remark = f"It is made without {listed(left_out)}, since its options replace the training's."
    try:
        check_options(recipe.env, recipe.options)
        source = recipe.scoring_source(agent.origin.preprocessing, has_begun=setup.state.step > 0)
        with seeded_globals(np.random.SeedSequence(EVALUATION_SEED)), make_envs(source, 1) as envs:
            AgentPlayer(agent).fitted(envs)
    except InputError as error:
        raise InputError(f"The evaluation env cannot be used. {error} {remark}".strip()) from error
    if remark:
        log.warning("The evaluation env differs from the training's. %s", remark)


def evaluation_returns(player: Player, setup: Setup) -> list[float]:
    """Return what a player earns in the episodes of the run's evaluations."""
    return _returns_of(play(player, scoring_source(setup), evaluation_config(setup)))


def lead_over_rule(setup: Setup) -> Difference | None:
    """Compare the last policy with the rule that it started from, if there was one."""
    rule_returns = setup.state.notes.get(RULE_RETURNS, [])
    if len(rule_returns) != setup.config.eval_episodes:
        return None
    with suppress(RunError, InputError), warnings.catch_warnings(action="ignore"):
        returns = evaluation_returns(AgentPlayer(setup.state.agent), setup)
        return paired_difference(returns, rule_returns, score_labels(returns, rule_returns))
    return None


def judge_on_eval_env(setup: Setup) -> HeldOut | None:
    """Compare the last policy with the baselines, and return the comparison that decides.

    That is the one with the strongest baseline that the policy does not clearly beat, or else with
    random play. Returns None if there is no evaluation env, or too little could be played on it.
    """
    if not setup.config.has_eval_env:
        return None
    # The run is saved, and an env that fails now must not undo that.
    with suppress(RunError, InputError), warnings.catch_warnings(action="ignore"):
        comparisons = _compare_with_baselines(setup)
        unbeaten = [held_out for held_out in comparisons if not held_out.difference.is_above_zero]
        if unbeaten:
            return max(unbeaten, key=lambda held_out: held_out.difference.baseline)
        return comparisons[0]
    return None


def _compare_with_baselines(setup: Setup) -> list[HeldOut]:
    """Compare the policy with random play and then, if it beats that, with each constant."""
    source = scoring_source(setup)
    config = evaluation_config(setup)
    policy = play(AgentPlayer(setup.state.agent), source, config)
    policy_steps = config.episodes * max(episode.length for episode in policy)
    max_steps = max(_STEPS_PER_POLICY_STEP * policy_steps, _SHARE_OF_RUN * setup.state.step)

    random = play(_SimplePlayer(None, max_steps), source, config)
    comparisons = [HeldOut(against=RANDOM_PLAY, difference=_lead(policy, random, random))]
    if not comparisons[0].difference.is_above_zero:
        return comparisons
    for name, action in _constant_actions(setup.envs.action_space).items():
        with suppress(RunError):
            constant = play(_SimplePlayer(action, max_steps), source, config)
            lead = _lead(policy, constant, random)
            # Finding that one action always pays is learning too, if it does pay.
            is_the_policy = _returns_of(constant) == _returns_of(policy)
            if not (is_the_policy and lead.policy > 0):
                comparisons.append(HeldOut(against=name, difference=lead))
    return comparisons


def _lead(
    policy: Sequence[Episode], baseline: Sequence[Episode], random: Sequence[Episode]
) -> Difference:
    """Return the policy's lead over a baseline, with its 95% interval if that can be had.

    On a backtest, the policy only repeats one episode, and its own luck is unknown. The spread s of
    n random episodes then stands for that: the margin is t × s × √(1 + 1/n), as for one more draw.
    """
    difference = differences(policy, baseline).get("return")
    if difference is None:
        raise RunError("The returns are too large to compare.")
    random_returns = _returns_of(random)
    if difference.interval is not None or len(set(random_returns)) == 1:
        return difference
    count = len(random_returns)
    spread = statistics.stdev(random_returns) * math.sqrt(1 + 1 / count)
    margin = student_quantile(count - 1) * spread
    interval = Interval(difference.mean - margin, difference.mean + margin)
    return difference.model_copy(update={"interval": interval})


def _returns_of(episodes: Sequence[Episode]) -> list[float]:
    return [episode.total for episode in episodes]


def _constant_actions(space: Space[Any]) -> dict[str, Any]:
    """Return the constant baselines' actions, by what a verdict calls each baseline."""
    actions: dict[str, Any] = {}
    if isinstance(space, Discrete) and space.n <= _MAX_CONSTANTS:
        for action in range(space.start, space.start + space.n):
            actions[f"always taking action {action}"] = action
    elif isinstance(space, Box):
        bounds = Bounds(space)
        for name, level in ("lowest", -1), ("middle", 0), ("highest", 1):
            action = bounds.rescale(np.full((1, *space.shape), level))[0]
            actions[f"always taking the {name} action"] = action
    return actions


class _SimplePlayer:
    """Plays one action wherever that is legal, and otherwise at random. None is always random."""

    side_by_side = True

    def __init__(self, action: Any, max_steps: float) -> None:
        self._action = action
        self._steps_left = max_steps

    def fitted(self, envs: Envs) -> Envs:
        self._random_batches = RandomBatches(envs.action_space)
        return envs

    def start(self, envs: Envs, rng: np.random.Generator, env_indices: range) -> Act:
        """Return the function that acts. It raises `TimeoutError` once the steps are used up."""

        def act(observations: Array, masks: Array) -> Array:
            self._steps_left -= len(env_indices)
            if self._steps_left < 0:
                raise TimeoutError
            actions = self._random_batches.draw(masks, rng)
            if self._action is None:
                return actions
            is_legal = np.ones(envs.count, bool)
            if isinstance(envs.action_space, Discrete):
                is_legal = masks[:, self._action - envs.action_space.start]
            actions[is_legal] = self._action
            return actions

        return act
