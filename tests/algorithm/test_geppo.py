"""GePPO's parts against their papers' own formulas, and GePPO against PPO."""

from functools import partial

import numpy as np
import pytest
import torch
from folders import weights
from gymnasium.spaces import Box
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg
from tiny_envs import MODES, Aim, Clock, Ladder, Spaces, vectorized
from watching import RAW, joined, train_with, watch

import upslope
from upslope.algorithm import soap
from upslope.algorithm.advantages import generalized_advantages
from upslope.algorithm.soap import Soap
from upslope.config.run import RunConfig
from upslope.envs.recipe import Recipe
from upslope.policy.architecture import Architecture
from upslope.run.setup import learner_for, set_up
from upslope.run.trainer import run_training

seeds = st.integers(0, 2**32)


@given(st.integers(1, 20), st.floats(0, 1), st.floats(0, 1), seeds)
def test_the_targets_are_those_of_v_trace(time, gamma, gae_lambda, seed):
    """Equation 1 of Espeholt et al. (2018), with the λ of their remark 2, one sum at a time."""
    rng = np.random.default_rng(seed)
    rewards, values, next_values = rng.normal(size=(3, time, 2))
    terminated, truncated = rng.random((2, time, 2)) < 0.15
    traces = np.minimum(1, rng.lognormal(size=(time, 2)))

    expected = values.copy()
    for start, env in np.ndindex(time, 2):
        factor = 1.0
        for step in range(start, time):
            following = 0 if terminated[step, env] else next_values[step, env]
            error = rewards[step, env] + gamma * following - values[step, env]
            expected[start, env] += factor * traces[step, env] * error
            if terminated[step, env] or truncated[step, env]:
                break
            factor *= gamma * gae_lambda * traces[step, env]

    advantages = generalized_advantages(
        rewards=rewards,
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
        gamma=gamma,
        gae_lambda=gae_lambda,
        traces=traces,
    )
    np.testing.assert_allclose(values + traces * advantages, expected, atol=1e-10)


def one_layer(inputs, outputs, log_stds=0):
    """A SOAP for an actor of one layer, `[inputs, outputs]` with its bias, and any log-stds."""
    architecture = Architecture(
        features=inputs - 1, hidden=(), outputs=outputs, log_stds=log_stds, critic=False
    )
    return Soap(np.ones(architecture.size, np.float32), architecture)


def reference_soap(gradients, lr, weight_decay):
    """SOAP in float64, as one rotation of the flattened layer by a Kronecker product.

    As in the paper, and unlike in Upslope, the first moment stays in the layer's own coordinates.
    """
    rows, columns = gradients[0].shape
    layer = np.ones(rows * columns)
    first_moment = np.zeros(rows * columns)
    second_moment = np.zeros(rows * columns)
    left = np.zeros((rows, rows))
    right = np.zeros((columns, columns))
    basis = np.eye(rows * columns)
    for step, gradient in enumerate(gradients, start=1):
        left += gradient @ gradient.T
        right += gradient.T @ gradient
        first_moment = 0.9 * first_moment + 0.1 * gradient.ravel()
        second_moment = 0.99 * second_moment + 0.01 * (basis.T @ gradient.ravel()) ** 2
        deviations = np.sqrt(second_moment / (1 - 0.99**step)) + 1e-7
        direction = basis @ (basis.T @ first_moment / (1 - 0.9**step) / deviations)
        layer -= lr * (direction + weight_decay * layer)
        if step in (1, 2, 4, 8, 16, 32) or step % 40 == 0:
            new_basis = np.kron(linalg.eigh(left)[1], linalg.eigh(right)[1])
            second_moment = (new_basis.T @ basis) ** 2 @ second_moment
            basis = new_basis
            left *= 0.99 ** min(step, 40)
            right *= 0.99 ** min(step, 40)
    return layer


@settings(max_examples=20)
@given(st.integers(2, 6), st.integers(-1, 1), st.sampled_from([0, 0.1]), seeds)
def test_soap_matches_its_definition(rows, extra_columns, weight_decay, seed):
    # The layer is nearly square. Otherwise its first gradient would not determine the bases.
    columns = rows + extra_columns
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(rows, rows))
    gradients = mixing @ rng.normal(size=(90, rows, columns))
    optimizer = one_layer(rows, columns)
    for gradient in gradients:
        optimizer.step(gradient.ravel().astype(np.float32), 0.01, weight_decay)
    expected = reference_soap(gradients, 0.01, weight_decay)
    np.testing.assert_allclose(optimizer.parameters, expected, atol=1e-3)


def test_what_soap_does_not_rotate_follows_torchs_adamw(monkeypatch):
    monkeypatch.setattr(soap, "MAX_SIDE", 2)
    optimizer = one_layer(4, 3, log_stds=3)
    layer, log_stds = torch.ones(12, requires_grad=True), torch.ones(3, requires_grad=True)
    groups = [{"params": [layer], "weight_decay": 0.1}, {"params": [log_stds], "weight_decay": 0}]
    reference = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.99), eps=1e-7)
    for gradient in np.random.default_rng(0).normal(size=(50, 15)).astype(np.float32):
        optimizer.step(gradient, 0.01, 0.1)
        layer.grad, log_stds.grad = torch.from_numpy(gradient).split([12, 3])
        reference.step()
    expected = torch.cat([layer, log_stds]).detach()
    np.testing.assert_allclose(optimizer.parameters, expected, atol=1e-5)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_one_rollout_with_adam_is_ppo(env, backend):
    ppo = upslope.PPO(envs=2, horizon=16, gae_lambda=0.9)
    geppo = upslope.GePPO(**dict(ppo), reuse=1, optimizer="adam")
    runs = [upslope.train(env, algorithm, steps=200, backend=backend) for algorithm in (ppo, geppo)]
    assert weights(runs[0].policy) == weights(runs[1].policy)


@pytest.mark.parametrize("mode", MODES)
def test_each_update_has_the_last_rollouts_with_their_true_successors(mode):
    # The policy stands still. With V = 10 × time and λ = 0, a step from time t is worth 6 (t + 1).
    algorithm = upslope.GePPO(
        envs=3, horizon=4, minibatches=1, reuse=3, gamma=0.5, gae_lambda=0, lr=1e-30, **RAW
    ).replace(exploration=0)
    run, batches = watch(vectorized(Clock, mode, 3), algorithm, 60, lambda rows: 10 * rows[:, 1])
    times = joined(batches, "features")[:, 1]
    np.testing.assert_allclose(joined(batches, "returns"), 6 * (times + 1))

    steps = [0, 0, 0] + [row["step"] for row in run.metrics]
    for update, row in enumerate(run.metrics):
        assert row["gradient_steps"] == min(update + 1, 3)
        own_batches, batches = batches[: row["gradient_steps"]], batches[row["gradient_steps"] :]
        assert sum(batch.size for batch in own_batches) == steps[update + 3] - steps[update]


def test_an_old_step_is_weighed_by_how_much_likelier_it_has_become():
    algorithm = upslope.GePPO(envs=1, horizon=32, minibatches=1, reuse=2, lr=0.05, hidden=(), **RAW)
    algorithm = algorithm.replace(exploration=0, target_kl=np.inf)
    _, batches = watch(Aim, algorithm, 64, lambda rows: np.zeros(len(rows)))
    first, second = batches[:1], batches[1:]
    rows = {tuple(action): row for row, action in enumerate(joined(second, "actions"))}
    again = [rows[tuple(action)] for action in joined(first, "actions")]

    # Each episode is one step, and V = 0. So on fresh data, the advantage is the reward.
    rewards = joined(first, "advantages")
    ratios = np.exp(joined(second, "old_log_probs")[again] - joined(first, "old_log_probs"))
    assert ratios.min() < 0.9 < 1.1 < ratios.max()
    advantages = joined(second, "advantages")[again]
    np.testing.assert_allclose(advantages, np.minimum(ratios, 2) * rewards, rtol=1e-4)
    returns = joined(second, "returns")[again]
    np.testing.assert_allclose(returns, np.minimum(ratios, 1) * rewards, rtol=1e-4)


def test_the_critic_learns_the_true_values(backend):
    algorithm = upslope.GePPO(envs=2, horizon=5, minibatches=1, gamma=0.5, lr=0.1, hidden=(), **RAW)
    algorithm = algorithm.replace(weight_decay=0, exploration=0)
    config = RunConfig(algorithm=algorithm, steps=600, backend=backend)
    with set_up(config, Recipe(partial(Ladder, "truncated"))) as setup:
        run_training(setup)
        values = learner_for(setup).values(np.eye(3, dtype=np.float32))
    np.testing.assert_allclose(values, [1.5, 3, 4], atol=0.03)


def test_a_pretend_gpu_takes_the_same_steps_as_the_cpu():
    from pretend_gpu import pretend_gpu

    from upslope.backends.torch.learner import AutogradLearner

    algorithm = upslope.GePPO(envs=2, horizon=8, hidden=(4,))
    config = RunConfig(algorithm=algorithm, steps=48, backend="autograd")
    states = []
    for device in "cpu", "cuda":
        with set_up(config, Recipe(Aim)) as setup, pretend_gpu():
            state = setup.state
            train_with(setup, AutogradLearner(state.agent, state.adam, algorithm, device))
            states.append(state.adam)
    np.testing.assert_array_equal(states[0].parameters, states[1].parameters)
    np.testing.assert_array_equal(states[0].second_moment, states[1].second_moment)


@pytest.mark.parametrize(("axes", "deviation"), [(3, 0.5), (12, 0.25), (100, 0.2)])
def test_many_axes_start_with_less_noise(axes, deviation):
    env = partial(Spaces, Box(-1, 1), Box(-1, 1, (axes,)))
    with set_up(RunConfig(algorithm=upslope.GePPO()), Recipe(env)) as setup:
        np.testing.assert_allclose(np.exp(setup.state.agent.network.raw_log_std), deviation, 0.01)


def test_the_actor_slows_when_it_moves_too_far_and_the_critic_does_not():
    architecture = Architecture(features=1, hidden=(), outputs=1, log_stds=1, critic=True)
    optimizer = Soap(np.zeros(architecture.size, np.float32), architecture)
    for kl, share in (
        (0.1, 1 / 1.2),
        (0.1, 1 / 1.44),
        (0.012, 1 / 1.44),
        (0, 1 / 1.2),
        (0, 1),
        (0, 1),
    ):
        optimizer.pace(kl, aim=0.01)
        np.testing.assert_allclose(optimizer.rate_shares, [share, share, 1, 1, share], 1e-6)


def test_a_recurrent_policy_cannot_reuse_rollouts():
    with pytest.raises(upslope.Error, match="Use PPO, or set reuse to 1"):
        upslope.GePPO(recurrent=True)
    assert upslope.GePPO(recurrent=True, reuse=1).recurrent
