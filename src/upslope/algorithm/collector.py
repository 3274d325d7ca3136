"""Collects a rollout: has a runner play it, and keeps count of its episodes."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from upslope.algorithm.open_episodes import Infos
from upslope.algorithm.rollout import Rollout, Statistics
from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.config.algorithms import Algorithm
from upslope.envs.interface import Envs
from upslope.errors import RunError, diverged
from upslope.portable.wording import counted


class Collector(Protocol):
    """Gives the training loop its rollouts."""

    def collect(self, state: State) -> tuple[Rollout, Statistics]:
        """Play the next rollout. Of the state, this changes only `rng` and `open_episodes`."""


class Start(NamedTuple):
    """All that a rollout depends on, besides the agent and the envs."""

    observations: Array
    memory: Array | None
    """A recurrent policy's memory, before it reads `observations`."""
    noise: Array
    """`[time, env, ...]`: the random numbers that the actions are sampled with."""


class Played(NamedTuple):
    """A rollout, with what else is needed to count its episodes and to start the next one."""

    rollout: Rollout
    observations: Array
    """`[time + 1, env]`, as the envs gave them."""
    memory: Array | None
    """A recurrent policy's memory after the last step."""
    infos: Infos


class Runner(Protocol):
    """Acts and steps the envs: here, in worker processes, or in one kernel.

    All of them give the same rollout.
    """

    envs: Envs

    def run(self, start: Start) -> Played:
        """Play one rollout. Raises `RolloutError` if an env fails or the policy gives NaN."""


@dataclass
class RolloutError(Exception):
    """A rollout could not be finished.

    Give its fields by position. Workers send it by pickle, which keeps only an exception's
    positional arguments to build it again.
    """

    steps: int
    """The steps of this rollout that were taken before the failure."""
    env_error: str | None
    """None if the envs did no wrong, and the policy's output was not finite."""


@dataclass
class EnvCollector:
    """Has a runner play each rollout, and keeps count of the episodes in it."""

    runner: Runner
    settings: Algorithm

    def collect(self, state: State) -> tuple[Rollout, Statistics]:
        """Play the next rollout. Of the state, this changes only `rng` and `open_episodes`."""
        episodes = state.open_episodes
        start = Start(episodes.observations, episodes.memory, self._draw_noise(state))
        try:
            played = self.runner.run(start)
        except RolloutError as error:
            raise self._explain(error, state) from error.__cause__

        rollout = played.rollout
        acted_on = rollout.flatten(played.observations[:-1])
        observation_moments = state.agent.encoder.moments_of(acted_on)
        episodes.observations = played.observations[-1].copy()
        episodes.memory = played.memory
        statistics = episodes.advance(
            rollout, played.infos, observation_moments, self.settings.gamma, state.info_keys.wanted
        )
        if self.settings.end_at_reward:
            # The learner treats each nonzero reward as the end of an episode. The statistics above
            # have counted the env's real episodes.
            rollout = replace(rollout, terminated=rollout.terminated | (rollout.rewards != 0))
        return rollout, statistics

    def _draw_noise(self, state: State) -> Array:
        """Draw the random numbers for all of a rollout's actions, `[time, env, ...]`."""
        horizon = self.settings.horizon
        env_count = len(state.open_episodes.observations)
        noise = state.agent.distribution.noise(state.rng, horizon * env_count)
        return noise.reshape(horizon, env_count, -1)

    def _explain(self, error: RolloutError, state: State) -> RunError:
        """Return the error that tells the user why the rollout failed, and at which step."""
        label = self.runner.envs.label
        steps = state.step + error.steps
        if error.env_error is None:
            has_own_network = state.agent.make_network is not None
            return diverged("the policy's output is", label, steps, has_own_network)
        return RunError(f"The env {label} failed after {counted(steps, 'step')}: {error.env_error}")
