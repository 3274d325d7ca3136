"""What a worker does for one trial: trains with some settings, and scores the policy."""

from collections.abc import Callable
from dataclasses import dataclass

from upslope.config.goal import is_episode_mean
from upslope.config.run import EvalConfig, RunConfig
from upslope.envs.info import InfoKeys
from upslope.envs.recipe import Recipe
from upslope.errors import InputError, RunError
from upslope.evaluation.episodes import ENVS, play
from upslope.evaluation.players import AgentPlayer
from upslope.files import restoring_directory
from upslope.run.goal import EVALUATION_SEED, check_metric, episode_means, scoring_source
from upslope.run.setup import Setup, set_up
from upslope.run.trainer import run_training
from upslope.storage.logs import Row
from upslope.tuning.worker import Job

STAGES = 3
"""A trial may be pruned after each but the last of this many equal stretches."""


@dataclass(frozen=True)
class Training:
    """An objective. A score is the metric's mean over an evaluation, negated if lower is better."""

    config: RunConfig

    def __call__(self, job: Job, report: Callable[[int, float], None]) -> float:
        config = self._config_for(job)
        with (
            restoring_directory(),
            set_up(config, Recipe.named_in(config)) as setup,
        ):
            reported = 0

            def on_update(row: Row) -> None:
                nonlocal reported
                stage = STAGES * row["step"] // config.steps
                if job.may_prune and reported < stage < STAGES:
                    reported = stage
                    score = self._score(setup, job, min(ENVS, config.eval_episodes))
                    if score is not None:
                        report(stage, score)

            run_training(setup, on_update=on_update)
            if (score := self._score(setup, job, config.eval_episodes)) is None:
                raise RunError(f"No episode of the evaluation gave {self.config.goal.name}.")
            return score

    def check(self) -> tuple[RunConfig, dict[str, str]]:
        """Refuses what no trial could run. Returns the settings with each `auto` resolved, and the
        fingerprints of the user's code."""
        config = self._config_for(Job({}, self.config.seed, 0)).replace(
            metric=self.config.metric, eval_every=1
        )
        with (
            restoring_directory(),
            set_up(config, Recipe.named_in(config)) as setup,
        ):
            check_metric(setup)
        if not is_episode_mean(config.goal.name):
            raise InputError(
                f"Trials are scored by playing episodes, which have no {config.goal.name}. Give "
                "return, length or an info/KEY as the metric."
            )
        return setup.config, setup.fingerprints

    def _config_for(self, job: Job) -> RunConfig:
        algorithm = self.config.algorithm.replace(**job.settings)
        if algorithm.env_workers == "auto":  # The other trials fill the cores.
            algorithm = algorithm.replace(env_workers=0)
        plain = {"metric": "return", "stop_at": None, "eval_every": 0}
        return self.config.replace(algorithm=algorithm, seed=job.seed, **plain)

    def _score(self, setup: Setup, job: Job, count: int) -> float | None:
        goal, seed = self.config.goal, EVALUATION_SEED + job.episode_set * self.config.eval_episodes
        keys, player = InfoKeys(goal.info_key), AgentPlayer(setup.state.agent)
        eval_config = EvalConfig(episodes=count, seed=seed)
        used_before = job.episode_set * self.config.eval_episodes
        episodes = play(player, scoring_source(setup), eval_config, keys, used_before)
        value = episode_means(episodes, keys).get(goal.name)
        return None if value is None else goal.sign * value
