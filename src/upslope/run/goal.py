"""Judges a run by its metric: evaluates it, keeps its best policy, and ends it at `stop_at`.

A *row* is one update's metrics, and the metric is one of its keys. A *fair sample* is a set of
training episodes that started one after another, so that it does not favour short ones.
"""

import warnings
from collections.abc import Collection

from upslope.algorithm.fair_sample import INFO_VALUE, LENGTH, RETURN
from upslope.algorithm.loop import Update
from upslope.algorithm.rollout import Statistics
from upslope.algorithm.state import ScoredPolicy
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
"""The seed of an evaluation's first episode. A training env's first seed is below this."""

_CRITIC_KEYS = ("value_loss", "explained_variance")


def episode_means(episodes: Collection[Episode], keys: InfoKeys) -> Row:
    """Return the episodes' mean return, length and `info/KEY`s. Each is None if none has it."""
    means = {
        "return": mean_of([episode.total for episode in episodes]),
        "length": mean_of([episode.length for episode in episodes]),
    }
    for key in keys.names:
        means[INFO + key] = mean_of(values_of(key, episodes))
    return means


def has_finished(setup: Setup) -> bool:
    """Say whether the run has taken all its steps, or has reached `stop_at`."""
    return setup.state.step >= setup.config.steps or has_reached_goal(setup)


def has_reached_goal(setup: Setup) -> bool:
    """Say whether the best policy so far reaches `stop_at`."""
    best = setup.state.best
    return best is not None and setup.config.goal.is_reached_by(best.score)


def evaluation_config(setup: Setup) -> EvalConfig:
    """Return the number and the seeds of the episodes that each of the run's evaluations plays."""
    return EvalConfig(episodes=setup.config.eval_episodes, seed=EVALUATION_SEED)


def scoring_source(setup: Setup) -> EnvSource:
    """Find the env that the run's evaluations play, with a seed of its own for each copy."""
    preprocessing = setup.state.agent.origin.preprocessing
    return setup.recipe.for_evaluation().scoring_source(preprocessing, has_begun=True)


class Evaluator:
    """A callback that adds `eval_return` and the evaluation's other means to each row.

    They are None in the rows between two evaluations.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._eval_config = evaluation_config(setup)

    def __call__(self, update: Update) -> None:
        if update.metrics is None:
            return
        state = self._setup.state
        episodes = []
        if self._is_due():
            source = scoring_source(self._setup)
            episodes = play(AgentPlayer(state.agent), source, self._eval_config, state.info_keys)
            state.notes["evaluated_at"] = state.step
        means = episode_means(episodes, state.info_keys)
        # The rows get the evaluation's mean length only if the run is judged by the length.
        if self._setup.config.goal.name != "length":
            del means["length"]
        for key, mean in means.items():
            update.metrics[EVAL + key] = mean

    def _is_due(self) -> bool:
        """Say whether an evaluation is due.

        It is if, since the last one, the run has passed a multiple of `eval_every` or its last
        step.
        """
        config = self._setup.config
        step = self._setup.state.step
        evaluated_at: int = self._setup.state.notes.get("evaluated_at", 0)
        has_passed_multiple = step // config.eval_every > evaluated_at // config.eval_every
        has_passed_end = evaluated_at < config.steps <= step
        return has_passed_multiple or has_passed_end


class BestKeeper:
    """A callback that keeps the best policy so far, since a policy can collapse late."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._state = setup.state
        self._goal = setup.config.goal
        self._acting_policy = self._current_policy()
        """The policy from before this update, which played its rollout."""

    def __call__(self, update: Update) -> bool:
        """Score a policy if the update has a value of the metric. Returns False at `stop_at`.

        A mean over training episodes scores the earlier policy that played them. Any other metric,
        such as an evaluation's return, scores the policy as this update has left it.
        """
        updated_policy = self._current_policy()
        if is_episode_mean(self._goal.key):
            self._judge_by_training(update.statistics)
        elif update.metrics is not None:
            self._judge(updated_policy, update.metrics.get(self._goal.key))
        self._acting_policy = updated_policy
        return not has_reached_goal(self._setup)

    def _current_policy(self) -> ScoredPolicy:
        """Return the policy as it is now, with a score of 0 until it is judged."""
        return ScoredPolicy(score=0.0, step=self._state.step, snapshot=self._state.snapshot)

    def _judge_by_training(self, statistics: Statistics) -> None:
        """Once a fair sample is complete, score the policy that acted when it was chosen.

        A sample's last episodes may end several updates after it was chosen. Until they do, that
        policy is kept in `state.candidate`. Samples from the very start of the run are not judged.
        """
        state = self._state
        candidate = state.candidate or self._acting_policy
        if statistics.sample is not None:
            if state.episodes >= warm_up_episodes(self._setup.envs.count):
                self._judge(candidate, self._metric_over(statistics.sample))
            state.candidate = None
        elif statistics.awaits_sample:
            state.candidate = candidate

    def _metric_over(self, sample: Array) -> float | None:
        """Return the metric's mean over a fair sample, or None if none of its episodes has it."""
        if self._goal.info_key is not None:
            # `filled_in` gives 0 or NaN to the episodes whose `info` lacks the key.
            return mean_of(filled_in(self._goal.info_key, sample[:, INFO_VALUE].tolist()))
        if self._goal.key == "return":
            return mean_of(sample[:, RETURN].tolist())
        return mean_of(sample[:, LENGTH].tolist())

    def _judge(self, policy: ScoredPolicy, value: float | None) -> None:
        """Make the policy the best one, if this value of the metric is as good as any before."""
        if value is None:
            return
        best = self._state.best
        score = self._goal.sign * value
        if best is None and self._goal.is_reached_by(score):
            warnings.warn(_reached_at_once(self._goal, value), TrainingWarning, stacklevel=1)
        if best is None or score >= best.score:  # In a tie, the later has learned more.
            self._state.best = policy._replace(score=score)


def _reached_at_once(goal: Goal, value: float) -> str:
    """Return the warning for a first score that reaches `stop_at`, as a wrong sign would cause."""
    if goal.sign > 0:
        advice = f"If lower is better, give -{goal.name} as the metric."
    else:
        advice = f"If higher is better, give {goal.name} as the metric."
    return (
        f"The very first {goal.key}, {figure(value)}, reaches stop_at = {goal.stop_at:g}, so the "
        f"run ends. {advice}"
    )


def check_metric(setup: Setup) -> None:
    """Refuse a metric that the rows will not have.

    Only the env can say which keys its `info` holds. So for a metric that is not built in, this
    plays one episode with random actions, and `RECENT` more if the key is not in that one.
    """
    goal = setup.config.goal
    if goal.key.startswith(EVAL) and not setup.config.eval_every:
        raise InputError(f"The metric {goal.key!r} needs evaluations. Set eval_every.")
    if goal.key in _built_in_keys(setup) or goal.name in EPISODE_KEYS:
        return
    info_keys = InfoKeys(goal.info_key)
    for episode_count in 1, RECENT:
        episodes = _play_at_random(setup, episode_count, info_keys)
        if goal.info_key in info_keys.names:
            return
        no_episode_ended = all(episode.length == STEP_LIMIT for episode in episodes)
        if no_episode_ended:
            if goal.info_key is not None:  # The key may yet appear at the end of an episode.
                return
            break
    raise _no_such_metric(setup, info_keys)


def _built_in_keys(setup: Setup) -> list[str]:
    """Return the keys of this run's rows that do not come from `info` or from evaluations."""
    keys = [*EPISODE_KEYS, *OTHER_KEYS]
    if setup.state.agent.network.architecture.critic:
        return keys
    return [key for key in keys if key not in _CRITIC_KEYS]


def _play_at_random(setup: Setup, episode_count: int, info_keys: InfoKeys) -> list[Episode]:
    """Play random episodes on new envs, and note in `info_keys` what their `info` holds."""
    eval_config = EvalConfig(episodes=episode_count, seed=EVALUATION_SEED)
    try:
        with warnings.catch_warnings(action="ignore"):
            return play(RandomPlayer(), scoring_source(setup), eval_config, info_keys)
    except RunError as error:
        name = setup.config.goal.name
        raise InputError(f"The metric {name!r} cannot be looked up. {error}") from error


def _no_such_metric(setup: Setup, info_keys: InfoKeys) -> InputError:
    """Return the error for an unknown metric, which lists the keys that the rows do have."""
    name = setup.config.goal.name
    row_keys = [INFO + key for key in info_keys.names] + _built_in_keys(setup)
    advice = did_you_mean(name, row_keys) or did_you_mean(INFO + name, row_keys, cutoff=0.8)
    listed = ", ".join(row_keys)
    if info_keys.overflowed:
        listed += f" and more than {MAX_KEYS} from info"
    return InputError(
        f"There is no metric {name!r}.{advice} The rows of {setup.envs.label} have {listed}. An "
        "info/KEY is a number in info at an episode's last step. If only some episodes have yours, "
        "give NaN in the others."
    )
