"""Judges a run by its metric: evaluates it, keeps its best policy, and ends it at `stop_at`."""

import warnings
from collections.abc import Collection

from upslope.algorithm.fair_sample import INFO_VALUE, LENGTH, RETURN
from upslope.algorithm.loop import Update
from upslope.algorithm.state import Best
from upslope.arrays import Array
from upslope.config.goal import EPISODE_KEYS, EVAL, INFO, OTHER_KEYS, Goal, is_episode_mean
from upslope.config.run import EvalConfig
from upslope.envs.info import MAX_KEYS, Episode, InfoKeys, filled_in, mean_of, values_of
from upslope.envs.lookup import EnvSource
from upslope.errors import InputError, RunError, TrainingWarning, did_you_mean
from upslope.evaluation.episodes import STEP_LIMIT, play
from upslope.evaluation.players import AgentPlayer, RandomPlayer
from upslope.run.setup import Setup
from upslope.storage.logs import RECENT, Row, warm_up_episodes
from upslope.text import figure

EVALUATION_SEED = 2**30
"""A training env's first seed is below this."""

_NEEDS_CRITIC = ("value_loss", "explained_variance")


def episode_means(episodes: Collection[Episode], keys: InfoKeys) -> Row:
    returns = [episode.total for episode in episodes]
    lengths = [episode.length for episode in episodes]
    means = {"return": mean_of(returns), "length": mean_of(lengths)}
    return means | {INFO + key: mean_of(values_of(key, episodes)) for key in keys.names}


def has_finished(setup: Setup) -> bool:
    return setup.state.step >= setup.config.steps or has_reached_goal(setup)


def has_reached_goal(setup: Setup) -> bool:
    best = setup.state.best
    return best is not None and setup.config.goal.is_reached_by(best.score)


class Evaluator:
    """A callback that adds `eval_return` and the evaluation's other means to each row."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._eval_config = EvalConfig(episodes=setup.config.eval_episodes, seed=EVALUATION_SEED)

    def __call__(self, update: Update) -> None:
        config, state = self._setup.config, self._setup.state
        if update.metrics is None:
            return
        last, episodes = state.notes.get("evaluated_at", 0), []
        if (
            state.step // config.eval_every > last // config.eval_every
            or state.step >= config.steps > last
        ):
            source = scoring_source(self._setup)
            episodes = play(AgentPlayer(state.agent), source, self._eval_config, state.info_keys)
            state.notes["evaluated_at"] = state.step
        means = episode_means(episodes, state.info_keys)
        if config.goal.name != "length":
            del means["length"]
        update.metrics.update({EVAL + key: mean for key, mean in means.items()})


class BestKeeper:
    """A callback that keeps the best policy so far, since a policy can collapse late."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._goal = setup, setup.config.goal
        self._acting = Best(0.0, setup.state.step, setup.state.snapshot)
        """The policy from before this update, which played its rollout."""

    def __call__(self, update: Update) -> bool:
        """Returns False once the run has reached `stop_at`."""
        state = self._setup.state
        latest = Best(0.0, state.step, state.snapshot)
        if is_episode_mean(self._goal.key):
            self._judge_by_training(update)
        else:
            self._judge(latest, (update.metrics or {}).get(self._goal.key))
        self._acting = latest
        return not has_reached_goal(self._setup)

    def _judge_by_training(self, update: Update) -> None:
        """A sample scores the policy that was acting when its episodes were chosen."""
        state, statistics = self._setup.state, update.statistics
        candidate = state.candidate or self._acting
        if statistics.sample is not None:
            if state.episodes >= warm_up_episodes(self._setup.envs.count):
                self._judge(candidate, self._mean_over(statistics.sample))
            state.candidate = None
        elif statistics.awaits_sample:
            state.candidate = candidate

    def _mean_over(self, sample: Array) -> float | None:
        if self._goal.info_key is not None:
            return mean_of(filled_in(self._goal.info_key, sample[:, INFO_VALUE].tolist()))
        return mean_of(sample[:, RETURN if self._goal.key == "return" else LENGTH].tolist())

    def _judge(self, policy: Best, value: float | None) -> None:
        if value is None:
            return
        state, score = self._setup.state, self._goal.sign * value
        if state.best is None and self._goal.is_reached_by(score):
            warnings.warn(_reached_at_once(self._goal, value), TrainingWarning, stacklevel=1)
        if state.best is None or score >= state.best.score:  # The later has learned more.
            state.best = policy._replace(score=score)


def _reached_at_once(goal: Goal, value: float) -> str:
    other, metric = ("lower", f"-{goal.name}") if goal.sign > 0 else ("higher", goal.name)
    return (
        f"The very first {goal.key}, {figure(value)}, reaches stop_at = {goal.stop_at:g}, so the "
        f"run ends. If {other} is better, give {metric} as the metric."
    )


def check_metric(setup: Setup) -> None:
    """Refuse a metric that the rows will not have. Only the env can say what its `info` holds, so
    this plays it at random: one episode if that has the key, and otherwise some more."""
    goal, has_critic = setup.config.goal, setup.state.agent.network.critic
    own = [*EPISODE_KEYS, *(key for key in OTHER_KEYS if has_critic or key not in _NEEDS_CRITIC)]
    if goal.key.startswith(EVAL) and not setup.config.eval_every:
        raise InputError(f"The metric {goal.key!r} needs evaluations. Set eval_every.")
    if goal.key in own or goal.name in EPISODE_KEYS:
        return
    keys = InfoKeys(goal.info_key)
    for count in 1, RECENT:
        eval_config = EvalConfig(episodes=count, seed=EVALUATION_SEED)
        try:
            with warnings.catch_warnings(action="ignore"):
                episodes = play(RandomPlayer(), scoring_source(setup), eval_config, keys)
        except RunError as error:
            raise InputError(f"The metric {goal.name!r} cannot be looked up. {error}") from error
        is_endless = all(episode.length == STEP_LIMIT for episode in episodes)
        if goal.info_key in keys.names or (is_endless and goal.info_key is not None):
            return
        if is_endless:
            break
    real = [*(INFO + key for key in keys.names), *own]
    advice = did_you_mean(goal.name, real) or did_you_mean(INFO + goal.name, real, cutoff=0.8)
    raise InputError(
        f"There is no metric {goal.name!r}.{advice} The rows of {setup.envs.label} have "
        f"{', '.join(real)}{f' and more than {MAX_KEYS} from info' * keys.overflowed}. An info/KEY "
        "is a number in info at an episode's last step. If only some episodes have yours, give "
        "NaN in the others."
    )


def scoring_source(setup: Setup) -> EnvSource:
    preprocessing = setup.state.agent.origin.preprocessing
    return setup.recipe.scoring_source(preprocessing, has_begun=True)
