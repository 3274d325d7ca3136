"""Step the envs with the current policy."""

import math

import numpy as np

from upslope.arrays import Array, require_finite
from upslope.envs.interface import Envs
from upslope.errors import RunError, describe
from upslope.learners.protocol import Learner
from upslope.text import counted
from upslope.training.rollout import Rollout
from upslope.training.soundness import diverged
from upslope.training.state import State


def collect(state: State, envs: Envs, learner: Learner, horizon: int) -> Rollout:
    encoder, distribution = state.agent.encoder, state.agent.distribution
    observations = np.empty((horizon + 1, envs.count), encoder.layout.dtype)
    features = np.empty((horizon + 1, envs.count), encoder.dtype)
    rewards = np.empty((horizon, envs.count))
    records: list[tuple[Array, ...]] = []
    finals = [np.empty(0, encoder.dtype)]

    observations[0] = state.observations
    features[0] = current = encoder.encode(observations[0])
    for time in range(horizon):
        masks = envs.masks
        samples, log_probs = learner.act(current, masks, state.rng)
        if not math.isfinite(log_probs.dot(log_probs)):
            raise diverged("the policy's output is", envs.label, _steps(state, records))
        try:
            step = envs.step(distribution.decode(samples))
            rewards[time], observations[time + 1] = step.rewards, step.observations
            require_finite(rewards[time], "a reward")
            features[time + 1] = current = encoder.encode(observations[time + 1])
            if step.final_observations:
                finals.append(encoder.encode(np.array(step.final_observations, observations.dtype)))
        except Exception as error:
            done = counted(_steps(state, records), "step")
            message = f"The env {envs.label} failed after {done}: {describe(error)}"
            raise RunError(message) from error
        records.append((masks, samples, log_probs, step.terminated, step.truncated, step.valid))

    masks, samples, log_probs, terminated, truncated, valid = map(
        np.array, zip(*records, strict=True)
    )
    rollout = Rollout(
        features=features[:-1],
        masks=masks,
        samples=samples,
        log_probs=log_probs,
        rewards=rewards,
        terminated=terminated,
        truncated=truncated,
        valid=valid,
        final_features=np.concatenate(finals),
        next_features=current,
    )
    encoder.learn(rollout.counted(observations[:-1]))
    state.observations = observations[-1].copy()
    state.step += int(valid.sum())
    return rollout


def _steps(state: State, records: list[tuple[Array, ...]]) -> int:
    return state.step + sum(int(valid.sum()) for *_, valid in records)
