"""A network that gives its own logits and value."""

from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from folders import outcome, stopped
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import upslope
from upslope.errors import InputError
from upslope.policy.policy import agent_of

SMALL = upslope.PPO(envs=8, horizon=16, lr=0.02)


class Pick(gymnasium.Env):
    """Pays the number in the chosen row, and a bonus that only the critic may read."""

    observation_space = Dict(bonus=Box(-1, 1, (1,)), rows=Box(0, 1, (4, 1)))
    action_space = Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rows = self.np_random.uniform(0.1, 1, (4, 1)).astype(np.float32)
        self.rows[self.np_random.integers(2, 5) :] = 0
        self.bonus = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return {"rows": self.rows, "bonus": self.bonus}, {}

    def step(self, action):
        reward = self.rows[action, 0] + 5 * self.bonus[0]
        return {"rows": self.rows, "bonus": self.bonus}, float(reward), True, False, {}

    def action_masks(self):
        return self.rows[:, 0] > 0


class Scorer(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.score = nn.Linear(1, 1)
        self.value = nn.Linear(1, 1)

    def forward(self, seen):
        logits = self.score(seen["rows"])[..., 0]
        return logits.masked_fill(seen["rows"][..., 0] == 0, -torch.inf), self.value(seen["bonus"])


def test_it_learns_with_no_layers_added_and_exports(command):
    run = upslope.train(Pick, SMALL, steps=3000, network=Scorer, out="run")
    network = agent_of(run.policy).network
    assert len(network.parameters) == 4
    assert run.metrics[-1]["explained_variance"] > 0.95

    rows = np.float32([[[0.2], [0.9], [0.5], [0]], [[0.3], [0.2], [0.4], [0.8]]])
    seen = {"rows": rows, "bonus": np.zeros((2, 1), np.float32)}
    logits, _ = network.trunk.module({key: torch.tensor(part) for key, part in seen.items()})
    np.testing.assert_allclose(run.policy.probabilities(seen), logits.softmax(-1).detach(), 1e-5)
    mask = np.array([True, True, True, False])
    assert upslope.load("run", network=Scorer).act(seen, mask).tolist() == [1, 2]

    assert command("export", "run", "--onnx=pick.onnx", f"--network={__name__}:Scorer")[0] == 0
    inputs = {f"observation.{key}": part for key, part in seen.items()} | {"mask": mask[None]}
    assert onnxruntime.InferenceSession("pick.onnx").run(None, inputs)[0].tolist() == [1, 2]


def test_it_resumes_exactly():
    stopped(Pick, SMALL, 200, steps=500, network=Scorer)
    upslope.resume("run", env=Pick, network=Scorer)
    assert outcome("run") == outcome("whole")
    assert "hidden = []" in Path("run/settings.toml").read_text()


class Giving(nn.Linear):
    def __init__(self, outputs, values):
        super().__init__(3, outputs + values)
        self.sizes = [outputs, values]

    def forward(self, seen):
        return super().forward(seen).split(self.sizes, dim=1)


def test_a_gaussians_means_are_on_the_scale_of_its_bounds():
    policy = upslope.train("Pendulum-v1", steps=1, network=lambda _: Giving(1, 1)).policy
    module = agent_of(policy).network.trunk.module
    module.weight.data[:] = 0
    module.bias.data[:] = 0.25
    assert policy.act([1, 0, 0]) == 0.5


@pytest.mark.parametrize(
    ("settings", "sizes", "message"),
    [
        ({}, (2, 1), "gives 2 outputs .* needs 1"),
        ({}, (1, 2), r"it gave \(3, 1\) and \(3, 2\)"),
        ({"hidden": (8,)}, (1, 1), "Leave hidden out"),
        ({"recurrent": True}, (1, 1), "no LSTM can follow"),
    ],
)
def test_what_does_not_fit_is_named(settings, sizes, message):
    with pytest.raises(InputError, match=message):
        upslope.train("Pendulum-v1", upslope.PPO(**settings), network=lambda _: Giving(*sizes))
