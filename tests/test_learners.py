"""The fused learner against autograd, and both against SciPy and torch's own optimizer."""

import math

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from upslope.learners.autograd import AutogradLearner
from upslope.learners.fused.learner import FusedLearner
from upslope.learners.fused.mlp import CHUNK, tanh_in_place
from upslope.learners.protocol import Adam, Batch, Objective
from upslope.policy.agent import Agent, architecture_for
from upslope.policy.distributions import distribution_for
from upslope.policy.network import Network
from upslope.policy.observations import encoder_for

LEARNERS = {"fused": FusedLearner, "autograd": AutogradLearner}
PLAIN = Objective(clip=0.2, value_weight=0.5, entropy_weight=0.01, max_grad_norm=0.5)

shapes = st.fixed_dictionaries(
    {
        "features": st.integers(1, 9),
        "hidden": st.lists(st.integers(1, 70), max_size=3).map(tuple),
        "actions": st.integers(1, 6).flatmap(
            lambda size: st.sampled_from([Discrete(size), Box(-1, 1, (size,))])
        ),
        "critic": st.booleans(),
        "seed": st.integers(0, 2**32),
    }
)
objectives = st.builds(
    Objective,
    clip=st.sampled_from([0.05, 0.2, 1.5, math.inf]),
    value_weight=st.sampled_from([0.0, 0.5, 2.0]),
    entropy_weight=st.sampled_from([0.0, 0.01, 1.0]),
    max_grad_norm=st.sampled_from([0.01, 0.5, math.inf]),
)
sizes = st.integers(1, 70) | st.sampled_from([CHUNK, CHUNK + 1, 3 * CHUNK - 7])


def make_agent(actions, features=3, hidden=(8,), critic=True, seed=0):
    """Every parameter is random, so that no zero hides a term."""
    encoder = encoder_for(Box(-1, 1, (features,)), normalize=False)
    distribution = distribution_for(actions, "auto")
    network = Network(architecture_for(encoder, distribution, hidden, critic))
    rng = np.random.default_rng(seed)
    for parameter in network.parameters():
        fan_in = parameter.shape[1] if parameter.ndim == 2 else 4
        parameter.data.copy_(torch.tensor(rng.normal(size=parameter.shape) / math.sqrt(fan_in)))
    return Agent(encoder=encoder, network=network, distribution=distribution)


def make_learner(backend, agent, objective=PLAIN):
    return LEARNERS[backend](agent, Adam.start(agent.network.flat), objective)


def make_batch(agent, size, seed=0):
    """Stale data: the ratios fall on both sides of each clip."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(size, agent.encoder.size)).astype(np.float32)
    samples, log_probs = make_learner("autograd", agent).act(features, rng)
    staleness, advantages, returns = rng.normal(size=(3, size)).astype(np.float32)
    return Batch(features, samples, log_probs + 0.3 * staleness, advantages, returns)


@given(shapes, objectives, sizes)
def test_fused_gradients_match_autograd(shape, objective, size):
    agent = make_agent(**shape)
    batch = make_batch(agent, size, shape["seed"])
    fused, reference = (make_learner(name, agent, objective) for name in LEARNERS)
    for learner in fused, reference:
        learner.differentiate(make_batch(agent, 5))  # An earlier gradient must leave no trace.
    assert fused.differentiate(batch) == pytest.approx(reference.differentiate(batch), 1e-4, 1e-5)
    tolerance = 1e-5 * max(1, reference.gradient.abs().max())
    np.testing.assert_allclose(fused.gradient, reference.gradient, rtol=0, atol=tolerance)


@given(shapes, sizes)
def test_fused_acting_and_values_match_autograd(shape, size):
    agent = make_agent(**shape)
    features = make_batch(agent, size, shape["seed"]).features
    fused, reference = (
        [*learner.act(features, np.random.default_rng(1)), learner.values(features)]
        for learner in (make_learner(name, agent) for name in LEARNERS)
    )
    for ours, theirs in zip(fused, reference, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("backend", LEARNERS)
@given(shape=shapes, objective=objectives, lr=st.sampled_from([1e-4, 1e-2]))
def test_steps_match_torchs_adam_and_clipping(backend, shape, objective, lr):
    agent = make_agent(**shape)
    learner = make_learner(backend, agent, objective)
    expected = torch.nn.Parameter(agent.network.flat.double())
    optimizer = torch.optim.Adam([expected], lr=lr, eps=1e-5)
    for step in range(5):
        learner.differentiate(make_batch(agent, 20, step))
        expected.grad = learner.gradient.double()
        norm = torch.nn.utils.clip_grad_norm_([expected], objective.max_grad_norm)
        optimizer.step()
        assert learner.descend(lr) == pytest.approx(norm.item(), rel=1e-5)
        np.testing.assert_allclose(agent.network.flat, expected.detach(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("field", ["features", "log_probs", "advantages", "returns"])
@pytest.mark.parametrize("actions", [Discrete(3), Box(-1, 1, (2,))])
def test_a_nan_reaches_the_norm_and_never_the_weights(backend, actions, field):
    agent = make_agent(actions)
    learner, batch, before = make_learner(backend, agent), make_batch(agent, 9), make_agent(actions)
    getattr(batch, field)[4] = np.nan
    learner.differentiate(batch)
    assert math.isnan(learner.descend(0.1))
    assert torch.equal(agent.network.flat, before.network.flat)


def test_categorical_agrees_with_scipy(backend):
    agent = make_agent(Discrete(4))
    learner, features = make_learner(backend, agent), np.ones((20_000, 3), np.float32)
    probabilities = scipy.special.softmax(agent.network.actor(torch.ones(3)).tolist())
    samples, log_probs = learner.act(features, np.random.default_rng(0))

    assert scipy.stats.chisquare(np.bincount(samples), 20_000 * probabilities).pvalue > 0.01
    np.testing.assert_allclose(log_probs, np.log(probabilities[samples]), atol=1e-5)
    diagnostics = learner.differentiate(Batch(features, samples, *[log_probs] * 3))
    assert diagnostics.entropy == pytest.approx(scipy.stats.entropy(probabilities), abs=1e-5)


@pytest.mark.parametrize("spread", [0.0, -1.0, 1e6, -1e6])
def test_gaussian_agrees_with_scipy_and_its_deviation_is_bounded(backend, spread):
    agent = make_agent(Box(-1, 1, (2,)))
    agent.network.spread.data[:] = torch.tensor([spread, 0.5])
    learner, features = make_learner(backend, agent), np.ones((5000, 3), np.float32)
    means = agent.network.actor(torch.ones(3)).tolist()
    normal = scipy.stats.norm(means, np.exp(5 * np.tanh(np.array([spread, 0.5]) / 5)))
    samples, log_probs = learner.act(features, np.random.default_rng(0))

    assert scipy.stats.kstest(normal.cdf(samples).ravel(), "uniform").pvalue > 0.01
    np.testing.assert_allclose(log_probs, normal.logpdf(samples).sum(axis=1), atol=5e-4)
    diagnostics = learner.differentiate(Batch(features, samples, *[log_probs] * 3))
    assert diagnostics.entropy == pytest.approx(normal.entropy().sum(), abs=1e-5)


def test_huge_logits_stay_finite(backend):
    agent = make_agent(Discrete(3))
    agent.network.actor[-1].bias.data[:] = torch.tensor([-1e4, 1e4, 0])
    learner, batch = make_learner(backend, agent), make_batch(agent, 50)
    assert set(learner.act(batch.features, np.random.default_rng(0))[0]) == {1}
    assert learner.differentiate(batch).entropy == 0
    assert math.isfinite(learner.descend(0.1))


def test_the_fused_tanh_is_accurate_everywhere():
    inputs = np.concatenate([np.linspace(-12, 12, 1_000_001), [1e30, -np.inf, np.nan, 1e-20]])
    numbers = inputs.astype(np.float32)
    expected = np.tanh(numbers.astype(np.float64))
    tanh_in_place(numbers)
    np.testing.assert_allclose(numbers, expected, rtol=4e-7, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_gradients_match_the_cpus():
    on_cpu = make_agent(Box(-1, 1, (2,)))
    network = Network(on_cpu.network.architecture, "cuda")
    network.flat.copy_(on_cpu.network.flat)
    on_gpu = Agent(encoder=on_cpu.encoder, network=network, distribution=on_cpu.distribution)
    cpu, gpu = make_learner("autograd", on_cpu), make_learner("autograd", on_gpu)
    for learner in cpu, gpu:
        learner.differentiate(make_batch(on_cpu, 50))
    np.testing.assert_allclose(gpu.gradient.cpu(), cpu.gradient, atol=1e-4)
