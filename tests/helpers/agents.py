"""Small agents and batches, for tests below the public interface."""

import math

import numpy as np
from gymnasium.spaces import Box
from torch import nn

from upslope import PPO
from upslope.algorithm.rollout import Batch
from upslope.algorithm.state import State
from upslope.backends import make_trunk
from upslope.backends.numba.learner import FusedLearner
from upslope.backends.torch.learner import AutogradLearner
from upslope.policy.distributions import distribution_for
from upslope.policy.masks import Choices
from upslope.policy.model import Agent, Network, architecture_for
from upslope.policy.normalization import Moments
from upslope.policy.observation_encoder import Encoder
from upslope.policy.observation_layout import columns

LEARNERS = "fused", "autograd"
PLAIN = PPO(clip=0.2, value_weight=0.5, entropy=0.01, max_grad_norm=0.5)


def make_agent(head, features=3, hidden=(8,), critic=True, seed=0, lstm=0, space=None):
    """`head` is an action space and a distribution's name. Every parameter is random, so that no
    zero hides a term."""
    encoder = Encoder(Box(-1, 1, (features,)) if space is None else space, False)
    distribution, trunk = distribution_for(*head), make_trunk(encoder, None)
    network = Network(architecture_for(encoder, trunk, distribution, hidden, critic, lstm), trunk)
    rng = np.random.default_rng(seed)
    for array in network.arrays().values():
        fan_in = array[0].size if array.ndim > 1 else 4
        array[...] = rng.normal(size=array.shape) / math.sqrt(fan_in)
    for image in encoder.images.values():
        mean, deviation = image.top * rng.uniform(0.3, 0.6, (2, math.prod(image.shape)))
        image.use(Moments(1, mean, deviation**2))
    return Agent(encoder=encoder, network=network, distribution=distribution)


def make_learner(backend, agent, settings=PLAIN, device="cpu", threads=1):
    adam = State(agent, None, np.zeros(1)).adam
    if backend == "fused":
        return FusedLearner(agent, adam, settings, threads)
    return AutogradLearner(agent, adam, settings, device)


def sample(learner, agent, features, masks, rng):
    """Actions and their log-probabilities."""
    learner.start_rollout()
    return learner.act(features, masks, agent.distribution.noise(rng, len(features)))[:2]


def make_batch(agent, size, seed=0):
    """Stale data, under random masks: the ratios fall on both sides of each clip."""
    rng, choices = np.random.default_rng(seed), Choices(agent.distribution.space)
    features = np.empty(size, agent.encoder.dtype)
    for column in columns(features):
        is_bytes = column.dtype == np.uint8
        column[...] = (
            rng.integers(256, size=column.shape) if is_bytes else rng.normal(size=column.shape)
        )
    masks = rng.random((size, choices.size)) < 0.7
    for start, count in zip(choices.edges, choices.counts, strict=False):
        masks[np.arange(size), start + rng.integers(count, size=size)] = True
    actions, log_probs = sample(make_learner("autograd", agent), agent, features, masks, rng)
    staleness, advantages, returns = rng.normal(size=(3, size)).astype(np.float32)
    return Batch(features, masks, actions, log_probs + 0.3 * staleness, advantages, returns)


def act(learner, agent, size, mask=True):
    """Fresh actions, all from one state."""
    features = np.ones((size, agent.encoder.size), np.float32)
    masks = np.full((size, Choices(agent.distribution.space).size), mask, bool)
    actions, log_probs = sample(learner, agent, features, masks, np.random.default_rng(0))
    return Batch(features, masks, actions, log_probs, *np.ones((2, size), np.float32))


def layers(space, width=8):
    return nn.Sequential(nn.Linear(space.n, width), nn.BatchNorm1d(width), nn.Dropout(), nn.ReLU())
