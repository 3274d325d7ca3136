"""Two questions that people ask: why PPO fails once it clips, and why REINFORCE's probabilities
change when states are batched."""

import numpy as np
import pytest
import torch

import upslope
from upslope.api import execute, prepare
from upslope.settings.job import Job


def test_clipped_ppo_with_several_epochs_learns_cartpole(backend):
    algorithm = upslope.PPO()
    assert algorithm.epochs > 1
    run = upslope.train("CartPole-v1", algorithm, steps=100_000, backend=backend)
    assert max(row["clip_fraction"] for row in run.metrics) > 0.05
    assert upslope.evaluate(run.policy, "CartPole-v1", episodes=50).mean >= 475


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_ratio_is_one_on_the_first_minibatch_and_only_there(env, backend):
    algorithm = upslope.PPO(envs=4, horizon=64, epochs=2, minibatches=4, target_kl=np.inf)
    worst = []
    with prepare(Job(algorithm=algorithm, steps=3000, backend=backend), env) as setup:
        network, differentiate = setup.state.agent.network, setup.learner.differentiate

        def measure(batch):
            outputs = network.actor(torch.tensor(batch.features))
            if env == "CartPole-v1":
                choice = torch.distributions.Categorical(logits=outputs[:, None])
                now = torch.distributions.Independent(choice, 1)
            else:
                normal = torch.distributions.Normal(
                    outputs, (5 * (network.spread / 5).tanh()).exp()
                )
                now = torch.distributions.Independent(normal, 1)
            log_ratios = now.log_prob(torch.tensor(batch.samples)) - torch.tensor(batch.log_probs)
            worst.append(log_ratios.expm1().abs().max().item())
            return differentiate(batch)

        setup.learner.differentiate = measure
        execute(setup, None, None)
    by_update = np.reshape(worst, (-1, 8))
    assert len(by_update) > 10
    assert by_update[:, 0].max() < 1e-5
    assert by_update[:, 1:].min() > 1e-5


def test_reinforce_learns_cartpole_v0_and_batching_changes_no_probability():
    policy = upslope.train("CartPole-v0", upslope.REINFORCE(), steps=150_000).policy
    assert upslope.evaluate(policy, "CartPole-v0", episodes=50).mean >= 195

    states = np.random.default_rng(0).normal(0, 0.1, (300, 4))
    together = policy.probabilities(states)
    np.testing.assert_allclose(together, [policy.probabilities(s) for s in states], atol=1e-6)
    np.testing.assert_allclose(together.sum(axis=1), 1)
    assert np.ptp(together[:, 0]) > 0.5
    assert policy.act(states).tolist() == [policy.act(state) for state in states]
