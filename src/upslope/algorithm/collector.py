"""Collects a rollout by stepping the envs with the current policy."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from upslope.algorithm.learner import Actor
from upslope.algorithm.rollout import Rollout, Statistics
from upslope.algorithm.state import Infos, State
from upslope.arrays import Array, require_finite
from upslope.config.algorithms import Algorithm
from upslope.envs.info import Info, numbers_in
from upslope.envs.interface import Envs
from upslope.errors import RunError, describe, diverged
from upslope.policy.model import Agent
from upslope.text import counted


class Collector(Protocol):
    def collect(self, state: State) -> tuple[Rollout, Statistics]:
        """Of the state, it changes only `rng` and `open_episodes`."""


class Start(NamedTuple):
    """All that a rollout depends on, besides the agent and the envs."""

    observations: Array
    memory: Array | None
    noise: Array
    """`[time, env, ...]`: the random numbers that the actions are sampled with."""


class Played(NamedTuple):
    rollout: Rollout
    observations: Array
    """`[time + 1, env]`, as the envs gave them."""
    memory: Array | None
    infos: Infos


class Runner(Protocol):
    """Acts and steps the envs: here, in worker processes, or in one kernel. All three give the same
    rollout."""

    envs: Envs

    def run(self, start: Start) -> Played:
        """Or it raises `RolloutError`."""


@dataclass
class RolloutError(Exception):
    steps: int
    """Those of this rollout that were taken before."""
    env_error: str | None
    """None if the envs did no wrong, and the policy's output was not finite."""


@dataclass
class EnvCollector:
    runner: Runner
    settings: Algorithm

    def collect(self, state: State) -> tuple[Rollout, Statistics]:
        agent, episodes, settings = state.agent, state.open_episodes, self.settings
        shape = settings.horizon, len(episodes.observations)
        noise = agent.distribution.noise(state.rng, math.prod(shape)).reshape(*shape, -1)
        start = Start(episodes.observations, episodes.memory, noise)
        try:
            rollout, observations, episodes.memory, infos = self.runner.run(start)
        except RolloutError as error:
            label, steps = self.runner.envs.label, state.step + error.steps
            if error.env_error is None:
                has_own_network = agent.make_network is not None
                raise diverged("the policy's output is", label, steps, has_own_network) from None
            message = f"The env {label} failed after {counted(steps, 'step')}: {error.env_error}"
            raise RunError(message) from error.__cause__

        # The episodes' returns and lengths, and the numbers for normalizing later rollouts.
        moments = agent.encoder.moments_of(rollout.flatten(observations[:-1]))
        following = observations[-1].copy()
        info_key = state.info_keys.wanted
        statistics = episodes.advance(rollout, following, infos, moments, settings.gamma, info_key)
        if settings.end_at_reward:
            rollout = replace(rollout, terminated=rollout.terminated | (rollout.rewards != 0))
        return rollout, statistics


@dataclass
class LocalRunner:
    """Acts in this process, one step at a time."""

    envs: Envs
    agent: Agent
    actor: Actor

    def run(self, start: Start) -> Played:
        envs, agent, horizon = self.envs, self.agent, len(start.noise)
        encoder, memory = agent.encoder, start.memory
        observations = np.empty((horizon + 1, envs.count), encoder.layout.dtype)
        features = np.empty((horizon + 1, envs.count), agent.feature_dtype)  # The same, normalized.
        rewards = np.empty((horizon, envs.count))
        records: list[tuple[Array, ...]] = []
        final_features = [np.empty(0, agent.feature_dtype)]
        infos: Infos = {}
        no_infos: list[Info] = [{}] * envs.count

        def steps_so_far() -> int:
            return sum(int(valid.sum()) for *_, valid in records)

        self.actor.start_rollout()
        observations[0] = start.observations
        features[0] = current = agent.features(observations[0], memory)
        for time, noise in enumerate(start.noise):
            masks = envs.masks  # The legal actions.
            actions, log_probs, memory = self.actor.act(current, masks, noise)
            if not math.isfinite(log_probs.dot(log_probs)):  # A quick check for NaN.
                raise RolloutError(steps_so_far(), None)
            try:
                step = envs.step(agent.distribution.to_env(actions))
                rewards[time], observations[time + 1] = step.rewards, step.observations
                require_finite(rewards[time], "a reward")
                if step.final_observations:  # Of the truncated episodes.
                    final = np.array(step.final_observations, observations.dtype)
                    final_memory = None if memory is None else memory[step.truncated]
                    final_features.append(agent.features(final, final_memory))
                if step.infos != no_infos:
                    for index in (step.terminated | step.truncated).nonzero()[0].tolist():
                        infos[time, index] = numbers_in(step.infos[index])
                if memory is not None:  # It is zero when an episode starts.
                    memory[step.terminated | step.truncated | ~step.valid] = 0
                features[time + 1] = current = agent.features(observations[time + 1], memory)
            except Exception as error:
                raise RolloutError(steps_so_far(), describe(error)) from error
            records.append((masks, actions, log_probs, step.terminated, step.truncated, step.valid))

        masks, actions, log_probs, terminated, truncated, valid = (
            np.array(column) for column in zip(*records, strict=True)
        )
        rollout = Rollout(
            features=features[:-1],
            masks=masks,
            actions=actions,
            log_probs=log_probs,
            rewards=rewards,
            terminated=terminated,
            truncated=truncated,
            valid=valid,
            final_features=np.concatenate(final_features),
            next_features=current,
        )
        return Played(rollout, observations, memory, infos)
