"""Learning again from the last few rollouts, as in GePPO (Queeney et al., 2021).

An earlier rollout was played by an earlier policy μ. Each of its steps gets the importance weight
`π(a|s) / μ(a|s)`, where π is the policy at the start of this update.
"""

from dataclasses import replace

import numpy as np

from upslope.algorithm.learner import Learner
from upslope.algorithm.rollout import Rollout, whole_batch
from upslope.arrays import Array

MAX_WEIGHT = 2.0
"""No step counts for more, so that one unlikely action cannot decide an update."""

MIN_WEIGHT = 0.05
"""A step that counts for less is left out of the minibatches. It would teach little, and the ratio
of an action that has become so unlikely can be huge, which would pass for a jump in the KL."""


def reweighted(rollout: Rollout, learner: Learner) -> tuple[Rollout, Array]:
    """Return the rollout with the current policy's log-probabilities, and each step's weight.

    PPO's ratio then starts at 1 for every step, and its clip limits only this update's change.
    The weights are `[time, env]`.
    """
    not_known_yet = np.zeros(rollout.valid.shape)
    steps = whole_batch(rollout, advantages=not_known_yet, returns=not_known_yet)
    log_probs = rollout.log_probs.copy()
    log_probs[rollout.valid] = learner.log_probs(steps)
    log_weights = np.minimum(log_probs - rollout.log_probs, np.log(MAX_WEIGHT), dtype=np.float64)
    with np.errstate(under="ignore"):
        return replace(rollout, log_probs=log_probs), np.exp(log_weights)
