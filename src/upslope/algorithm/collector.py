"""Collects a rollout by stepping the envs with the current policy."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from upslope.algorithm.learner import Actor
from upslope.algorithm.open_episodes import Infos
from upslope.algorithm.rollout import Rollout, Statistics
from upslope.algorithm.state import State
from upslope.arrays import Array, require_finite
from upslope.config.algorithms import Algorithm
from upslope.envs.info import Info, numbers_in
from upslope.envs.interface import Envs, Step
from upslope.errors import RunError, describe, diverged
from upslope.policy.model import Agent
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

    All three give the same rollout.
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


@dataclass
class LocalRunner:
    """Acts in this process, one step at a time."""

    envs: Envs
    agent: Agent
    actor: Actor

    def run(self, start: Start) -> Played:
        """Play one rollout. Raises `RolloutError` if an env fails or the policy gives NaN."""
        self.actor.start_rollout()
        buffer = _RolloutBuffer(self.agent, start)
        memory = start.memory
        for time, noise in enumerate(start.noise):
            masks = self.envs.masks  # The legal actions.
            actions, log_probs, memory = self.actor.act(buffer.next_features, masks, noise)
            # A NaN in any entry makes the dot product NaN, which is quicker than testing each.
            if not math.isfinite(log_probs.dot(log_probs)):
                raise RolloutError(buffer.count_steps(), None)
            try:
                step = self.envs.step(self.agent.distribution.to_env(actions))
                buffer.add_outcome(time, step, memory)
            except Exception as error:
                raise RolloutError(buffer.count_steps(), describe(error)) from error
            buffer.masks.append(masks)
            buffer.actions.append(actions)
            buffer.log_probs.append(log_probs)
        return Played(buffer.to_rollout(), buffer.observations, memory, buffer.infos)


class _RolloutBuffer:
    """A rollout while it is being played. Each list gains an `[env, ...]` array at every step."""

    def __init__(self, agent: Agent, start: Start) -> None:
        horizon = len(start.noise)
        env_count = len(start.observations)
        self._agent = agent
        self._no_infos: list[Info] = [{}] * env_count

        self.observations = np.empty((horizon + 1, env_count), agent.encoder.layout.dtype)
        self.features = np.empty((horizon + 1, env_count), agent.feature_dtype)
        """The observations, normalized and encoded."""
        self.rewards = np.empty((horizon, env_count))
        self.masks: list[Array] = []
        self.actions: list[Array] = []
        self.log_probs: list[Array] = []
        self.terminated: list[Array] = []
        self.truncated: list[Array] = []
        self.valid: list[Array] = []
        self.final_features = [np.empty(0, agent.feature_dtype)]
        self.infos: Infos = {}

        self.observations[0] = start.observations
        self.next_features = agent.features(self.observations[0], start.memory)
        """What the actor reads next."""
        self.features[0] = self.next_features

    def add_outcome(self, time: int, step: Step, memory: Array | None) -> None:
        """Store what the envs answered, and zero the `memory` of those that start a new episode.

        Raises `ValueError` if a reward or an observation is not finite.
        """
        self.rewards[time] = step.rewards
        self.observations[time + 1] = step.observations
        require_finite(self.rewards[time], "a reward")
        if step.final_observations:  # Only truncated episodes have one.
            final = np.array(step.final_observations, self.observations.dtype)
            final_memory = None if memory is None else memory[step.truncated]
            self.final_features.append(self._agent.features(final, final_memory))
        if step.infos != self._no_infos:  # A quick way to skip a step whose infos are all empty.
            for index in (step.terminated | step.truncated).nonzero()[0].tolist():
                self.infos[time, index] = numbers_in(step.infos[index])
        if memory is not None:
            memory[step.terminated | step.truncated | ~step.valid] = 0
        self.next_features = self._agent.features(self.observations[time + 1], memory)
        self.features[time + 1] = self.next_features
        self.terminated.append(step.terminated)
        self.truncated.append(step.truncated)
        self.valid.append(step.valid)

    def count_steps(self) -> int:
        """Count the valid env steps that are stored so far."""
        return int(np.sum(self.valid))

    def to_rollout(self) -> Rollout:
        """Stack the steps into `[time, env, ...]` arrays, once all of them are played."""
        return Rollout(
            features=self.features[:-1],
            masks=np.array(self.masks),
            actions=np.array(self.actions),
            log_probs=np.array(self.log_probs),
            rewards=self.rewards,
            terminated=np.array(self.terminated),
            truncated=np.array(self.truncated),
            valid=np.array(self.valid),
            final_features=np.concatenate(self.final_features),
            next_features=self.next_features,
        )
