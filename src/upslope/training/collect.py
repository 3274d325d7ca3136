"""Step the envs with the current policy."""

import numpy as np

from upslope.arrays import Array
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
    finals: list[Array] = []

    observations[0] = state.observations
    features[0] = encoder.encode(observations[0])
    for time in range(horizon):
        sample, log_probs[time] = learner.act(features[time], state.rng)
        samples.append(sample)
        try:
            step = envs.step(distribution.decode(sample))
            rewards[time], valid[time] = step.rewards, step.valid
            terminated[time], truncated[time] = step.terminated, step.truncated
            finals += step.final_observations
            observations[time + 1] = step.observations
            features[time + 1] = encoder.encode(observations[time + 1])
        except Exception as error:
            raise _failure(envs, state.step + int(valid[:time].sum()), describe(error)) from error

    final_observations = np.array(finals, np.float64).reshape(-1, *encoder.shape)
    for name, numbers, times in [
        ("an observation", observations[1:], np.arange(horizon)),
        ("an observation", final_observations, truncated.nonzero()[0]),
        ("a reward", rewards, np.arange(horizon)),
    ]:
        if not np.isfinite(numbers).all():
            first = tuple(np.argwhere(~np.isfinite(numbers))[0])
            before = state.step + int(valid[: times[first[0]]].sum())
            raise _failure(envs, before, f"it gave {name} of {numbers[first]}")

    rollout = Rollout(
        features=features[:-1],
        samples=np.array(samples),
        log_probs=log_probs,
        rewards=rewards,
        terminated=terminated,
        truncated=truncated,
        valid=valid,
        final_features=encoder.encode(final_observations),
        next_features=features[-1],
    )
    encoder.learn(rollout.counted(observations[:-1]))
    state.observations = observations[-1].copy()
    state.step += int(valid.sum())
    return rollout


def _failure(envs: Envs, step: int, cause: str) -> RunError:
    return RunError(f"The env {envs.label} failed after {step:,} steps: {cause}")
