"""What a job's process does for one trial: train with some settings, and score the policy."""

from dataclasses import dataclass

from upslope.config.goal import is_episode_mean
from upslope.config.run import EvalConfig, RunConfig
from upslope.envs.info import InfoKeys
from upslope.envs.recipe import Recipe
from upslope.errors import InputError, RunError
from upslope.evaluation.episodes import MAX_SIDE_BY_SIDE, play
from upslope.evaluation.players import AgentPlayer
from upslope.files import restoring_directory
from upslope.run.goal import EVALUATION_SEED, check_metric, episode_means, scoring_source
from upslope.run.held_out import check_eval_env
from upslope.run.setup import Setup
from upslope.run.start import set_up_new
from upslope.run.trainer import run_training
from upslope.storage.logs import Row
from upslope.tuning.job import Job, Report

STAGES = 3
"""Training is cut into this many equal stages. A trial may be pruned after each but the last."""


@dataclass(frozen=True)
class TrialTraining:
    """The objective of `upslope tune`. A policy's score is the metric's mean over an evaluation,
    negated if lower is better."""

    config: RunConfig

    def __call__(self, job: Job, report: Report) -> float:
        """Train with the job's settings and seed, and return the policy's score. If the job may be
        pruned, `report` gets a rough score after each stage but the last."""
        config = self._config_for(job)
        with restoring_directory(), set_up_new(config, Recipe.named_in(config)) as setup:
            last_stage = 0

            def report_after_a_stage(row: Row) -> None:
                nonlocal last_stage
                stage = STAGES * row["step"] // config.steps
                if job.may_prune and last_stage < stage < STAGES:
                    last_stage = stage
                    # To be quick, play only as many episodes as can run side by side.
                    episode_count = min(MAX_SIDE_BY_SIDE, config.eval_episodes)
                    rough_score = self._score(setup, job, episode_count)
                    if rough_score is not None:
                        report(stage, rough_score)

            run_training(setup, on_update=report_after_a_stage)
            score = self._score(setup, job, config.eval_episodes)
            if score is None:
                raise RunError(f"No episode of the evaluation gave {self.config.goal.name}.")
            return score

    def check(self) -> tuple[RunConfig, dict[str, str]]:
        """Set a run up once, so as to refuse what no trial could run.

        Returns the settings with each `auto` resolved, and the fingerprints of the user's code.
        """
        config = self._config_for(Job(settings={}, seed=self.config.seed, episode_set=0))
        # A trial's own run has no metric or evaluations. Both are turned on here, so that
        # `check_metric` tests the study's metric as an evaluation would measure it.
        config = config.replace(metric=self.config.metric, eval_every=1)
        with restoring_directory(), set_up_new(config, Recipe.named_in(config)) as setup:
            check_eval_env(setup)
            check_metric(setup)
        if not is_episode_mean(config.goal.name):
            raise InputError(
                f"Trials are scored by playing episodes, which have no {config.goal.name}. Give "
                "return, length or an info/KEY as the metric."
            )
        return setup.config, setup.fingerprints

    def _config_for(self, job: Job) -> RunConfig:
        """Return the config of the job's run, which has no evaluations or goal of its own."""
        algorithm = self.config.algorithm.replace(**job.settings)
        if algorithm.env_workers == "auto":  # The other trials fill the cores.
            algorithm = algorithm.replace(env_workers=0)
        return self.config.replace(
            algorithm=algorithm, seed=job.seed, metric="return", stop_at=None, eval_every=0
        )

    def _score(self, setup: Setup, job: Job, episode_count: int) -> float | None:
        """Evaluate the current policy on `episode_count` episodes, and return its score.

        The evaluation episodes form one fixed sequence, which is cut into sets of `eval_episodes`
        each. This plays from the start of the set numbered `job.episode_set`. Returns None if no
        episode reported the metric.
        """
        goal = self.config.goal
        earlier_episodes = job.episode_set * self.config.eval_episodes
        eval_config = EvalConfig(episodes=episode_count, seed=EVALUATION_SEED + earlier_episodes)
        info_keys = InfoKeys(goal.info_key)
        player = AgentPlayer(setup.state.agent)
        episodes = play(player, scoring_source(setup), eval_config, info_keys, earlier_episodes)
        mean: float | None = episode_means(episodes, info_keys).get(goal.name)
        if mean is None:
            return None
        return goal.sign * mean
