"""The short training of `upslope check`, which shows whether a correct agent learns the env."""

import time
from dataclasses import replace
from typing import NamedTuple

from upslope.algorithm.state import State
from upslope.config.algorithms import Auto, title_of
from upslope.config.run import RunConfig
from upslope.env_check.messages import Request
from upslope.env_experiments.survey import Training
from upslope.policy.model import Agent
from upslope.report.learning import summarized
from upslope.stats import welch_interval
from upslope.storage.logs import Returns

ENOUGH_STEPS = 100_000
"""A training that has clearly learned stops here, at the length of a default run."""
_MAX_STEPS = 2_000_000
ONE_COPY_SETTINGS = {"envs": 1, "horizon": Auto().envs * Auto().horizon, "env_workers": 0}
"""The settings for an env that allows one instance only. A rollout keeps its usual size."""
_DECIMALS = 9
"""Returns are rounded to this many, since the same rewards in another order may sum differently."""


class Trained(NamedTuple):
    """A trained agent, and what the env rules need to know of its training."""

    agent: Agent
    training: Training
    algorithm: str


def train_briefly(
    request: Request, settings: Auto, random_returns: Returns | None, deadline: float
) -> Trained:
    """Train until the deadline, or until the agent clearly beats random play.

    `deadline` is a value of `time.monotonic`. `random_returns` summarizes the returns of random
    play. It is None if too few episodes were played, and then no comparison is made.

    The learning rate does not decay, since the length of the training is not known beforehand.
    """
    # The trainer is slow to import, and only the worker needs it.
    from upslope.envs.recipe import Recipe
    from upslope.run.setup import set_up
    from upslope.run.trainer import run_training

    monitor = _Monitor(random_returns, deadline)
    config = RunConfig(algorithm=settings, steps=_MAX_STEPS)
    recipe = Recipe(request.env, request.options, tuple(request.wrappers))
    with set_up(config, recipe) as setup:
        state = setup.state
        algorithm = setup.config.algorithm  # The rate is known only now that this is chosen.
        config = setup.config.replace(algorithm=algorithm.replace(lr_final=algorithm.lr))
        run_training(replace(setup, config=config), on_update=lambda _: monitor.should_go_on(state))

    if monitor.distinct_returns:
        reward_varied = len(monitor.distinct_returns) > 1
    else:  # No episode ended, but the trainer notes whether the rewards of its steps varied.
        reward_varied = bool(state.notes.get("varied"))
    training = Training(state.step, reward_varied, episodes_ended=state.episodes, episodes=[])
    return Trained(state.agent, training, title_of(algorithm))


class _Monitor:
    """Decides after each update whether to go on, and notes whether the returns vary."""

    def __init__(self, random_returns: Returns | None, deadline: float) -> None:
        self.distinct_returns: set[float] = set()
        """Up to two different returns of episodes, which is enough to know that returns vary."""
        self._random_returns = random_returns
        self._deadline = deadline
        self._last_update_at = time.monotonic()

    def should_go_on(self, state: State) -> bool:
        """Return False if enough has been learned, or another update would pass the deadline."""
        returns = [episode.total for episode in state.recent]
        for total in returns:
            if len(self.distinct_returns) < 2:
                self.distinct_returns.add(round(total, _DECIMALS))
        has_learned_enough = state.step >= ENOUGH_STEPS and self._beat_random_play(returns)

        now = time.monotonic()
        update_seconds = now - self._last_update_at
        self._last_update_at = now
        return now + update_seconds < self._deadline and not has_learned_enough

    def _beat_random_play(self, returns: list[float]) -> bool:
        recent_returns = summarized(returns)
        if recent_returns is None or self._random_returns is None:
            return False
        return welch_interval(recent_returns, self._random_returns).is_above_zero
