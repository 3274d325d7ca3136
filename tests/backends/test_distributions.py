"""Both learners' samples, densities and entropies, against SciPy and quadrature."""

import math

import numpy as np
import pytest
import scipy.integrate
import scipy.special
import scipy.stats
import torch
from agents import act, make_agent, make_learner
from gymnasium.spaces import Box, MultiDiscrete

from upslope.backends.torch.distributions import Squashed
from upslope.policy.distributions import distribution_for


def draw(backend, head, outputs, raw_log_std=(), size=4000, mask=True):
    """From a policy with these parameters: samples, their log-probabilities, and its entropy."""
    agent = make_agent(head, hidden=())
    agent.network.actor[0][:-1], agent.network.actor[0][-1] = 0, outputs
    agent.network.raw_log_std[:] = raw_log_std
    learner = make_learner(backend, agent)
    batch = act(learner, agent, size, mask)
    diagnostics = learner.compute_gradients(batch)
    assert diagnostics.approx_kl == pytest.approx(0, abs=1e-6)
    assert torch.as_tensor(learner.gradient).isfinite().all()
    return batch.actions, batch.old_log_probs, diagnostics.entropy


def deviation(raw_log_std):
    return np.exp(5 * np.tanh(np.divide(raw_log_std, 5)))


def is_uniform(shares):
    return scipy.stats.kstest(np.ravel(shares), "uniform").pvalue > 0.001


def test_categorical_groups_are_independent_and_masked(backend):
    logits, mask = [0.3, -1, 50, 0.9, 0.2, -0.4], [1, 1, 0, 1, 1, 1]
    head = MultiDiscrete([4, 2]), "auto"
    samples, log_probs, entropy = draw(backend, head, logits, size=20_000, mask=mask)
    first, second = (
        scipy.special.softmax([0.3, -1, -np.inf, 0.9]),
        scipy.special.softmax(logits[4:]),
    )
    joint, pairs = np.outer(first, second).ravel(), 2 * samples[:, 0] + samples[:, 1]

    counts, legal = np.bincount(pairs), joint > 0
    assert not counts[~legal].any()
    assert scipy.stats.chisquare(counts[legal], 20_000 * joint[legal]).pvalue > 0.01
    np.testing.assert_allclose(log_probs, np.log(joint[pairs]), atol=1e-5)
    assert entropy == pytest.approx(scipy.stats.entropy(joint), abs=1e-5)


@pytest.mark.parametrize("raw_log_std", [0.0, -1.0, 1e6, -1e6])
def test_gaussian_agrees_with_scipy_and_its_deviation_is_bounded(backend, raw_log_std):
    means, raw_log_stds = [0.25, -1.5], [raw_log_std, 0.5]
    samples, log_probs, entropy = draw(backend, (Box(-1, 1, (2,)), "auto"), means, raw_log_stds)
    normal = scipy.stats.norm(means, deviation(raw_log_stds))
    assert is_uniform(normal.cdf(samples))
    np.testing.assert_allclose(log_probs, normal.logpdf(samples).sum(axis=1), atol=5e-4)
    assert entropy == pytest.approx(normal.entropy().sum(), abs=1e-5)


@pytest.mark.parametrize("raw_log_std", [-1e6, -1.0, 0.0, 2.0, 1e6])
@pytest.mark.parametrize("mean", [0.0, -0.75, 12.0, 300.0])
def test_squashed_agrees_with_scipy_and_quadrature(backend, mean, raw_log_std):
    samples, log_probs, entropy = draw(
        backend, (Box(-1, 1, (1,)), "squashed"), [mean], [raw_log_std]
    )
    normal = scipy.stats.norm(mean, deviation(raw_log_std))
    # This logistic has the distribution function (1 + tanh u) / 2, so its density is the slope.
    logistic = scipy.stats.logistic(scale=0.5)

    def log_density(u):
        return normal.logpdf(u) - logistic.logpdf(u) - math.log(2)

    assert is_uniform(normal.cdf(samples))
    np.testing.assert_allclose(log_probs, log_density(samples[:, 0].astype(float)), 1e-6, 1e-4)
    u = np.linspace(*normal.interval(1 - 1e-14), 200_001)
    expected = -scipy.integrate.simpson(normal.pdf(u) * log_density(u), x=u)
    assert entropy == pytest.approx(expected, rel=2e-6, abs=1e-5)


def test_the_squashed_density_of_the_action_integrates_to_one():
    squashed = Squashed(torch.tensor([-0.5]))
    actions = torch.linspace(-1, 1, 100_001, dtype=torch.float64)[1:-1, None]
    log_probs = squashed.log_prob(torch.tensor([[0.8]]), actions.atanh())
    assert scipy.integrate.simpson(log_probs.exp(), x=actions[:, 0]) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("kappa", [0, 1e-20, 1e-3, 1, 40, 800, 1e6])
@pytest.mark.parametrize("angle", [1.0, math.pi])
def test_circular_agrees_with_scipy(backend, angle, kappa):
    x, y = np.float32([[kappa * math.cos(angle), 0], [kappa * math.sin(angle), -2]]).astype(float)
    head = Box(-1, 1, (2,)), "circular"
    samples, log_probs, entropy = draw(backend, head, [x[0], y[0], x[1], y[1]])
    centred = (samples - np.arctan2(y, x) + math.pi) % math.tau - math.pi
    expected = scipy.stats.vonmises(np.hypot(x, y) + 1e-30)
    assert is_uniform(expected.cdf(centred))
    np.testing.assert_allclose(log_probs, expected.logpdf(centred).sum(axis=1), atol=1e-5)
    assert entropy == pytest.approx(expected.entropy().sum(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "samples"),
    [("squashed", [-1e9, 0, math.atanh(0.5), 40]), ("circular", np.pi * np.r_[-1, 0, 0.5, 1])],
)
def test_samples_map_onto_any_finite_bounds(name, samples):
    space = Box(np.float32([0, -0.1]), np.float32([360, 0.7]))
    actions = distribution_for(space, name).to_env(np.float32([samples, samples]).T)
    np.testing.assert_allclose(actions, [[0, -0.1], [180, 0.3], [270, 0.5], [360, 0.7]], rtol=1e-6)
    assert all(map(space.contains, actions))
