"""The five tasks of docs/troubleshooting.md, except Pong: benchmarks/pong.py runs that one."""

import math
import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from scipy.sparse.csgraph import shortest_path
from watching import train_with

import upslope
from upslope.backends.torch.trunks import columns_on
from upslope.cli.main import main
from upslope.config.run import RunConfig
from upslope.envs.recipe import Recipe
from upslope.run.setup import set_up
from upslope.run.trainer import learner_for

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.sampled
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
    with set_up(RunConfig(algorithm=algorithm, steps=3000, backend=backend), Recipe(env)) as setup:
        network, learner = setup.state.agent.network, learner_for(setup)
        compute_gradients = learner.compute_gradients

        def measure(batch):
            features = columns_on(batch.features, "cpu")[0].numpy()
            outputs = torch.tensor(network.actor_outputs(features, np.empty(0))[0])
            if env == "CartPole-v1":
                choice = torch.distributions.Categorical(logits=outputs[:, None])
                now = torch.distributions.Independent(choice, 1)
            else:
                normal = torch.distributions.Normal(
                    outputs, (5 * (torch.tensor(network.raw_log_std) / 5).tanh()).exp()
                )
                now = torch.distributions.Independent(normal, 1)
            log_ratios = now.log_prob(torch.tensor(batch.actions)) - torch.tensor(
                batch.old_log_probs
            )
            worst.append(log_ratios.expm1().abs().max().item())
            return compute_gradients(batch)

        learner.compute_gradients = measure
        train_with(setup, learner)
    by_update = np.reshape(worst, (-1, 8))
    assert len(by_update) > 10
    assert by_update[:, 0].max() < 1e-5
    assert by_update[:, 1:].min() > 1e-5


def test_reinforce_learns_cartpole_v0_and_batching_changes_no_probability():
    policy = upslope.train("CartPole-v0", upslope.REINFORCE(), steps=250_000).policy
    assert upslope.evaluate(policy, "CartPole-v0", episodes=50).mean >= 195

    states = np.random.default_rng(0).normal(0, 0.1, (300, 4))
    together = policy.probabilities(states)
    np.testing.assert_allclose(together, [policy.probabilities(s) for s in states], atol=1e-6)
    np.testing.assert_allclose(together.sum(axis=1), 1)
    assert np.ptp(together[:, 0]) > 0.5
    assert policy.act(states).tolist() == [policy.act(state) for state in states]


@pytest.mark.long
def test_a3c_routes_every_pair_of_nodes_on_a_plain_class(capsys):
    runpy.run_path(str(EXAMPLES / "routing.py"), run_name="__main__")
    words = capsys.readouterr().out.split()
    assert float(words[0].removesuffix("%")) >= 99
    assert 1 <= float(words[-4]) <= 1.05


def test_the_routing_check_agrees_with_scipy_and_can_fail():
    routing = runpy.run_path(str(EXAMPLES / "routing.py"))
    links = routing["Network"](graph_seed=3).links
    _, towards = shortest_path(links, return_predecessors=True)

    class Router:
        def __init__(self, choose):
            self.act = lambda observation, mask: choose(*np.flatnonzero(observation) % 22)

    assert routing["check"](Router(lambda node, goal: towards[goal, node]), links, False) == (1, 1)
    direct = routing["check"](Router(lambda node, goal: goal), links, False)
    assert direct == (links.sum() / (22 * 21), 1)


def test_the_penalty_config_trains(monkeypatch, tmp_path):
    monkeypatch.chdir(EXAMPLES.parent)
    config = "--config=examples/routing-a3c.toml"
    assert main(["train", config, "--steps=1", f"--out={tmp_path / 'run'}"]) == 0


@pytest.mark.long
def test_circular_angles_have_no_seam_and_squashed_ones_do(capsys):
    runpy.run_path(str(EXAMPLES / "angles.py"), run_name="__main__")
    circular, squashed = (line.split() for line in capsys.readouterr().out.splitlines())
    assert float(circular[-3]) < 0.25
    assert float(squashed[1]) < 0.3
    assert float(squashed[-3]) > 1


@pytest.mark.parametrize("target_kl", [0.05, math.inf])
@pytest.mark.parametrize("distribution", ["squashed", "circular"])
@pytest.mark.sampled
def test_harsh_updates_leave_angles_finite_and_in_range(distribution, target_kl, backend):
    class Strict(gymnasium.ActionWrapper):
        def action(self, action):
            assert self.action_space.contains(action)
            return action

    harsh = {"envs": 4, "horizon": 5, "minibatches": 1, "epochs": 80, "lr": 0.01, "lr_final": 0.01}
    algorithm = upslope.PPO(distribution=distribution, target_kl=target_kl, **harsh)
    updates = 200 if backend == "fused" else 25
    run = upslope.train(
        lambda: Strict(gymnasium.make("upslope/Rotation-v0")),
        algorithm,
        steps=20 * updates,
        backend=backend,
    )
    assert len(run.metrics) == updates
    assert all(math.isfinite(value or 0) for row in run.metrics for value in row.values())
