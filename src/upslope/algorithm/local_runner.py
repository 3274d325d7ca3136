"""Plays a rollout in this process, where the policy and the envs take turns."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from upslope.algorithm.collector import Played, RolloutError, Start
from upslope.algorithm.learner import Actor
from upslope.algorithm.open_episodes import Infos
from upslope.algorithm.rollout import Rollout
from upslope.arrays import Array, require_finite
from upslope.envs.info import Info, numbers_in
from upslope.envs.interface import Envs, Step
from upslope.errors import describe
from upslope.policy.model import Agent


class RolloutBuffer:
    """A rollout while it is being played. Its arrays are `[time, env, ...]`.

    The observations, the masks and the features have one more time, after the last step.
    """

    def __init__(self, agent: Agent, start: Start, masks: Array) -> None:
        horizon, env_count, _ = start.noise.shape
        self._agent = agent
        self._no_infos: list[Info] = [{}] * env_count

        # The envs' turns fill these.
        self.observations = np.empty((horizon + 1, env_count), agent.encoder.layout.dtype)
        self.masks = np.empty((horizon + 1, *masks.shape), bool)
        self.rewards = np.empty((horizon, env_count))
        self.terminated: list[Array] = []
        self.truncated: list[Array] = []
        self.valid: list[Array] = []
        self.final_features = [np.empty(0, agent.feature_dtype)]
        self.infos: Infos = {}

        # The policy's turns fill these.
        self.features = np.zeros((horizon + 1, env_count), agent.feature_dtype)
        """The observations, normalized and encoded."""
        self.log_probs = np.empty((horizon, env_count), np.float32)
        self.actions: Array = np.empty(0)
        """It is set once the last turn has been taken."""
        self.memory = start.memory
        """A recurrent policy's memory, before it reads the next observations."""

        self.observations[0] = start.observations
        self.masks[0] = masks

    def add_outcome(self, time: int, step: Step, masks: Array) -> None:
        """Store what the envs answered, and zero the memory of those that start a new episode."""
        self.rewards[time] = step.rewards
        self.observations[time + 1] = step.observations
        self.masks[time + 1] = masks
        memory = self.memory
        if step.final_observations:  # Only truncated episodes have one.
            final = np.array(step.final_observations, self.observations.dtype)
            final_memory = None if memory is None else memory[step.truncated]
            self.final_features.append(self._agent.features(final, final_memory))
        if step.infos != self._no_infos:  # A quick way to skip a step whose infos are all empty.
            for index in (step.terminated | step.truncated).nonzero()[0].tolist():
                self.infos[time, index] = numbers_in(step.infos[index])
        if memory is not None:
            memory[step.terminated | step.truncated | ~step.valid] = 0
        self.terminated.append(step.terminated)
        self.truncated.append(step.truncated)
        self.valid.append(step.valid)

    def encode(self, time: int) -> Array:
        """Store and return the features at this time.

        Raises `ValueError` if an observation, or a reward that came with it, is not finite.
        """
        if time > 0:
            require_finite(self.rewards[time - 1], "a reward")
        features = self._agent.features(self.observations[time], self.memory)
        self.features[time] = features
        return features

    def failure(self, time: int, env_error: str | None = None) -> RolloutError:
        """Return the error for a rollout that has failed at this time. See `RolloutError`."""
        return RolloutError(int(np.sum(self.valid[:time])), env_error)

    def as_played(self) -> Played:
        """Return the rollout, once all its steps are played."""
        rollout = Rollout(
            features=self.features[:-1],
            masks=self.masks[:-1],
            actions=self.actions,
            log_probs=self.log_probs,
            rewards=self.rewards,
            terminated=np.array(self.terminated),
            truncated=np.array(self.truncated),
            valid=np.array(self.valid),
            final_features=np.concatenate(self.final_features),
            next_features=self.features[-1],
        )
        return Played(rollout, self.observations, self.memory, self.infos)


@dataclass
class LocalRunner:
    """Acts in this process, one step at a time."""

    envs: Envs
    agent: Agent
    actor: Actor
    before_step: Callable[[], None] | None = None
    """Called before each step of the envs. It may raise, to abandon the rollout."""

    def run(self, start: Start) -> Played:
        """Play one rollout. Raises `RolloutError` if an env fails or the policy gives NaN."""
        self.actor.start_rollout()
        buffer = RolloutBuffer(self.agent, start, self.envs.masks)
        for time, env_actions in enumerate(self._policy_turns(buffer, start.noise)):
            if self.before_step is not None:
                self.before_step()
            try:
                step = self.envs.step(env_actions)
                buffer.add_outcome(time, step, self.envs.masks)
            except Exception as error:
                raise buffer.failure(time, describe(error)) from error
        return buffer.as_played()

    def _policy_turns(self, buffer: RolloutBuffer, noise: Array) -> Iterator[Array]:
        """Yield the envs' actions for each time. Their outcome must be in `buffer` by the next."""
        all_actions = []
        features = buffer.encode(0)
        for time in range(len(noise)):
            actions, log_probs, buffer.memory = self.actor.act(
                features, buffer.masks[time], noise[time]
            )
            # A NaN in any entry makes the dot product NaN, which is quicker than testing each.
            if not math.isfinite(log_probs.dot(log_probs)):
                raise buffer.failure(time)
            all_actions.append(actions)
            buffer.log_probs[time] = log_probs
            yield self.agent.distribution.to_env(actions)
            features = self._read_outcome(buffer, time)
        buffer.actions = np.array(all_actions)

    @staticmethod
    def _read_outcome(buffer: RolloutBuffer, time: int) -> Array:
        """Return the features after the step at this time. Raises `RolloutError` for a bad step."""
        try:
            return buffer.encode(time + 1)
        except Exception as error:
            raise buffer.failure(time, describe(error)) from error
