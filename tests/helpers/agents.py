"""Small agents and batches, for tests below the public interface."""

import math

import numpy as np
from gymnasium.spaces import Box
from torch import nn

from upslope import PPO
from upslope.algorithm.rollout import Batch
from upslope.algorithm.state import State
from upslope.backends.numba.learner import FusedLearner
from upslope.backends.torch.learner import AutogradLearner
from upslope.policy.distributions import distribution_for
from upslope.policy.masks import Choices
from upslope.policy.model import Agent, Network, architecture_for
from upslope.policy.observation_encoder import Encoder

LEARNERS = "fused", "autograd"
PLAIN = PPO(clip=0.2, value_weight=0.5, entropy=0.01, max_grad_norm=0.5)


def make_agent(head, features=3, hidden=(8,), critic=True, seed=0, lstm=0):
    """`head` is an action space and a distribution's name. Every parameter is random, so that no
    zero hides a term."""
    encoder, distribution = Encoder(Box(-1, 1, (features,)), False), distribution_for(*head)
    network = Network(architecture_for(encoder, None, distribution, hidden, critic, lstm))
    rng = np.random.default_rng(seed)
    for array in network.arrays().values():
        fan_in = array.shape[1] if array.ndim == 2 else 4
        array[...] = rng.normal(size=array.shape) / math.sqrt(fan_in)
    return Agent(encoder=encoder, network=network, distribution=distribution)


def make_learner(backend, agent, settings=PLAIN, device="cpu"):
    adam = State(agent, None, np.zeros(1)).adam
    if backend == "fused":
        return FusedLearner(agent, adam, settings)
    return AutogradLearner(agent, adam, settings, device)


def make_batch(agent, size, seed=0):
    """Stale data, under random masks: the ratios fall on both sides of each clip."""
    rng, choices = np.random.default_rng(seed), Choices(agent.distribution.space)
    features = rng.normal(size=(size, agent.encoder.size)).astype(np.float32)
    masks = rng.random((size, choices.size)) < 0.7
    for start, count in zip(choices.edges, choices.counts, strict=False):
        masks[np.arange(size), start + rng.integers(count, size=size)] = True
    actions, log_probs, _ = make_learner("autograd", agent).act(features, masks, rng)
    staleness, advantages, returns = rng.normal(size=(3, size)).astype(np.float32)
    return Batch(features, masks, actions, log_probs + 0.3 * staleness, advantages, returns)


def act(learner, agent, size, mask=True):
    """Fresh actions, all from one state."""
    features = np.ones((size, agent.encoder.size), np.float32)
    masks = np.full((size, Choices(agent.distribution.space).size), mask, bool)
    actions, log_probs, _ = learner.act(features, masks, np.random.default_rng(0))
    return Batch(features, masks, actions, log_probs, *np.ones((2, size), np.float32))


def layers(space, width=8):
    return nn.Sequential(nn.Linear(space.n, width), nn.BatchNorm1d(width), nn.Dropout(), nn.ReLU())
