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
    observations = np.empty((horizon + 1, envs.count, *encoder.shape))
    features = np.empty((horizon + 1, envs.count, encoder.size), np.float32)
    rewards = np.empty((horizon, envs.count))
    records: list[tuple[Array, ...]] = []
    finals = [np.empty((0, encoder.size), np.float32)]

    def encode(raw: Array) -> Array:
        return encoder.encode(require_finite(raw, "an observation"))

    observations[0] = state.observations
    features[0] = current = encode(observations[0])
    for time in range(horizon):
        samples, log_probs = learner.act(current, state.rng)
        try:
            step = envs.step(distribution.decode(samples))
            rewards[time], observations[time + 1] = step.rewards, step.observations
            require_finite(rewards[time], "a reward")
            features[time + 1] = current = encode(observations[time + 1])
            if step.final_observations:
                finals.append(encode(np.array(step.final_observations, np.float64)))
        except Exception as error:
            done = state.step + sum(int(valid.sum()) for *_, valid in records)
            message = f"The env {envs.label} failed after {done:,} steps: {describe(error)}"
            raise RunError(message) from error
        records.append((samples, log_probs, step.terminated, step.truncated, step.valid))

    samples, log_probs, terminated, truncated, valid = map(np.array, zip(*records, strict=True))
    rollout = Rollout(
        features=features[:-1],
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
