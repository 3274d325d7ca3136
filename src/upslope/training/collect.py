"""Step the envs with the current policy."""

import numpy as np

from upslope.arrays import Array
from upslope.envs.checks import require_finite
from upslope.envs.vector import Envs
from upslope.errors import RunError, describe
from upslope.learners.protocol import Learner
from upslope.training.rollout import Rollout
from upslope.training.state import State


def collect(state: State, envs: Envs, learner: Learner, horizon: int) -> Rollout:
    """The observation statistics hold still during a rollout, and take it in at its end."""
    encoder, distribution = state.agent.encoder, state.agent.distribution
    shape = (horizon, envs.count)
    observations = np.empty((horizon + 1, envs.count, *encoder.shape))
    features = np.empty((horizon + 1, envs.count, encoder.size), np.float32)
    log_probs, rewards = np.empty(shape, np.float32), np.empty(shape)
    terminated, truncated, valid = (np.zeros(shape, bool) for _ in range(3))
    samples: list[Array] = []
    finals = [np.empty((0, encoder.size), np.float32)]

    def encode(raw: Array) -> Array:
        return encoder.encode(require_finite(raw, "an observation"))

    observations[0] = state.observations
    features[0] = encoder.encode(observations[0])
    for time in range(horizon):
        sample, log_probs[time] = learner.act(features[time], state.rng)
        samples.append(sample)
        try:
            step = envs.step(distribution.decode(sample))
            rewards[time], valid[time] = step.rewards, step.valid
            terminated[time], truncated[time] = step.terminated, step.truncated
            observations[time + 1] = step.observations
            require_finite(rewards[time], "a reward")
            features[time + 1] = encode(observations[time + 1])
            if step.final_observations:
                finals.append(encode(np.array(step.final_observations, np.float64)))
        except Exception as error:
            done = state.step + int(valid[:time].sum())
            message = f"The env {envs.label} failed after {done:,} steps: {describe(error)}"
            raise RunError(message) from error

    rollout = Rollout(
        features=features[:-1],
        samples=np.array(samples),
        log_probs=log_probs,
        rewards=rewards,
        terminated=terminated,
        truncated=truncated,
        valid=valid,
        final_features=np.concatenate(finals),
        next_features=features[-1],
    )
    encoder.learn(rollout.counted(observations[:-1]))
    state.observations = observations[-1].copy()
    state.step += int(valid.sum())
    return rollout
