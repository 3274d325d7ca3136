"""Collects a rollout by stepping the envs with the current policy."""

import math
from dataclasses import replace
from typing import Protocol

import numpy as np

from upslope.algorithm.learner import Learner
from upslope.algorithm.rollout import Rollout, Statistics
from upslope.algorithm.state import State
from upslope.arrays import Array, require_finite
from upslope.config.algorithms import Algorithm
from upslope.envs.interface import Envs
from upslope.errors import RunError, describe, diverged
from upslope.text import counted


class Collector(Protocol):
    def collect(self, state: State) -> tuple[Rollout, Statistics]:
        """Of the state, it changes only `rng` and `open_episodes`."""


class EnvCollector:
    """Acts in this process, for `settings.horizon` steps of every env."""

    def __init__(self, envs: Envs, learner: Learner, settings: Algorithm) -> None:
        self._envs, self._learner, self._settings = envs, learner, settings

    def collect(self, state: State) -> tuple[Rollout, Statistics]:
        envs, horizon, agent = self._envs, self._settings.horizon, state.agent
        encoder, memory = agent.encoder, state.open_episodes.memory
        observations = np.empty((horizon + 1, envs.count), encoder.layout.dtype)
        features = np.empty((horizon + 1, envs.count), agent.feature_dtype)  # The same, normalized.
        rewards = np.empty((horizon, envs.count))
        records: list[tuple[Array, ...]] = []
        final_features = [np.empty(0, agent.feature_dtype)]

        def steps_so_far() -> int:
            return state.step + sum(int(valid.sum()) for *_, valid in records)

        observations[0] = state.open_episodes.observations
        features[0] = current = agent.features(observations[0], memory)
        for time in range(horizon):
            masks = envs.masks  # The legal actions.
            actions, log_probs, memory = self._learner.act(current, masks, state.rng)
            if not math.isfinite(log_probs.dot(log_probs)):  # A quick check for NaN.
                raise diverged("the policy's output is", envs.label, steps_so_far())
            try:
                step = envs.step(agent.distribution.to_env(actions))
                rewards[time], observations[time + 1] = step.rewards, step.observations
                require_finite(rewards[time], "a reward")
                if step.final_observations:  # Of the truncated episodes.
                    final = np.array(step.final_observations, observations.dtype)
                    final_memory = None if memory is None else memory[step.truncated]
                    final_features.append(agent.features(final, final_memory))
                if memory is not None:  # It is zero when an episode starts.
                    memory[step.terminated | step.truncated | ~step.valid] = 0
                features[time + 1] = current = agent.features(observations[time + 1], memory)
            except Exception as error:
                done = counted(steps_so_far(), "step")
                message = f"The env {envs.label} failed after {done}: {describe(error)}"
                raise RunError(message) from error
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
        # The episodes' returns and lengths, and the numbers for normalizing later rollouts.
        moments = encoder.moments_of(rollout.flatten(observations[:-1]))
        state.open_episodes.memory = memory
        statistics = state.open_episodes.advance(
            rollout, observations[-1].copy(), moments, self._settings.gamma
        )
        if self._settings.end_at_reward:
            rollout = replace(rollout, terminated=rollout.terminated | (rewards != 0))
        return rollout, statistics
