"""`examples/ppo_single_file.py` is the library's PPO."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from safetensors.torch import load_file

import upslope

EXAMPLE = Path(__file__).parents[2] / "examples/ppo_single_file.py"


class Recorded(gymnasium.Wrapper):
    def __init__(self, rows):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=20))
        self.rows = rows

    def reset(self, **options):
        self.observation, info = super().reset(**options)
        return self.observation, info

    def step(self, action):
        reached, reward, terminated, truncated, info = super().step(action)
        self.rows.append((self.observation, action, reward, reached, terminated, truncated))
        self.observation = reached
        return reached, reward, terminated, truncated, info


def weights_of(policy):
    policy.save("policy.safetensors")
    tensors = load_file("policy.safetensors").items()
    layers = {name.removeprefix("network."): tensor.clone() for name, tensor in tensors}
    return {name: each for name, each in layers.items() if name.startswith(("actor", "critic"))}


def test_its_update_gives_the_librarys_weights(backend):
    example = SimpleNamespace(**runpy.run_path(EXAMPLE))
    # One minibatch, so that the order of the rows does not matter, and steps long enough to clip.
    shared = {"envs": 1, "horizon": 200, "minibatches": 1, "epochs": 12, "lr": 0.01}
    settings = upslope.PPO(
        **shared, normalize_observations=False, normalize_rewards=False, env_workers=0
    )
    start, rows = upslope.train("CartPole-v1", settings, steps=1).policy, []
    run = upslope.train(lambda: Recorded(rows), settings, steps=1, init=start, backend=backend)
    assert run.metrics[0]["clip_fraction"] > 0

    agent = example.Agent(4, 2)
    agent.load_state_dict(weights_of(start))
    columns = (
        torch.tensor(np.array(each)).float()[:, None] for each in zip(*rows[-200:], strict=True)
    )
    observations, actions, rewards, reached, terminated, truncated = columns
    assert terminated.any()
    assert truncated.any()
    log_probs = agent.policy(observations).log_prob(actions).detach()
    rollout = example.Rollout(
        observations, actions, log_probs, rewards, reached, terminated, truncated
    )
    optimizer = torch.optim.Adam(agent.parameters(), shared["lr"], eps=1e-5)
    example.update(agent, optimizer, rollout, example.Settings(**shared))
    torch.testing.assert_close(dict(agent.state_dict()), weights_of(run.policy), atol=2e-4, rtol=0)


def test_the_doctor_finds_it_healthy():
    report = upslope.diagnose(EXAMPLE, updates=2, seconds=300)
    assert (report.verdict, report.findings) == ("healthy", [])
    assert (report.recovered["gamma"], report.recovered["lambda"]) == (0.99, 0.98)
