"""Scripts that were written for a GPU, that do much before they train, or that inspect Python."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from doctor_cases import FAULTY, HEALTHY, edited, examined, script

from upslope.doctor.recorder.reruns.preloading import _import_if_possible
from upslope.doctor.rules.single_frame import _name_motion_cue

REINFORCE = script("bases/reinforce")


@pytest.fixture(autouse=True)
def with_the_env(scratch_folder):
    Path("walk.py").write_text(script("walk"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="Nothing has to stand in for the GPU.")
def test_cuda_and_mixed_precision_change_no_verdict():
    text = edited(
        REINFORCE,
        *("nn.Linear(16, 3))", "nn.Linear(16, 3)).cuda()\nscaler = torch.amp.GradScaler('cpu')"),
        *("torch.tensor(state)", "torch.tensor(state, device='cuda:0')"),
        *("actor(x))", "actor(x.to('cuda')).float())"),
        *("def policy", "@torch.autocast('cpu', torch.bfloat16)\ndef policy"),
        *("loss.backward()", "scaler.scale(loss).backward()"),
        *("optimizer.step()", "scaler.step(optimizer)\n    scaler.update()"),
    )
    copies = "x = np.zeros(2)\nsent = torch.from_numpy(x).cuda()\nx += 1\nassert not sent.any()\n"
    report = examined(edited(text, "env = Walk()\n", f"env = Walk()\n{copies}"))
    assert (report.verdict, report.recovered["gamma"]) == ("healthy", 0.9), report
    assert "the CPU stood in" in report.notes[0]
    assert "Mixed precision was switched off" in report.notes[1]


def test_a_transfer_that_copies_hides_no_fault():
    as_on_a_gpu = """\
import torch
from torch.overrides import handle_torch_function, has_torch_function_unary

def cpu(self):
    if has_torch_function_unary(self):
        return handle_torch_function(cpu, (self,), self)
    return self.clone()

torch.Tensor.cpu = cpu
torch.nn.Sequential.__call__ = lambda self, x: torch.nn.Module.__call__(self, x).cpu()
"""
    assert examined(as_on_a_gpu + FAULTY).findings[0].rule == "broadcast"


@pytest.mark.long
def test_an_opening_evaluation_is_passed_at_full_speed():
    opening = """\
for episode in range(3000):
    state, _ = env.reset()
    for _ in range(9):
        env.step(policy(torch.tensor(state)).sample().numpy() if episode < 120 else 1)

for update in range(7):"""
    report = examined(edited(REINFORCE, "for update in range(7):", opening))
    assert (report.verdict, report.observed["updates"]) == ("healthy", 7), report
    assert report.observed["env_steps"] < 2000


def test_a_lazy_layer_is_read():
    report = examined(edited(REINFORCE, "nn.Linear(2, 16)", "nn.LazyLinear(16)"))
    assert (report.verdict, report.notes) == ("healthy", []), report


@pytest.mark.long
def test_a_large_batch_is_read():
    text = """\
import numpy as np
import torch

class Fleet:
    num_envs = 2000

    def reset(self):
        self.x, self.time = np.random.uniform(-1, 1, 2000), 0
        return np.float32(self.x[:, None])

    def step(self, actions):
        self.x, self.time = self.x + 0.2 * (actions - 1), self.time + 1
        return np.float32(self.x[:, None]), self.x, np.full(2000, self.time == 5), {}

env, net = Fleet(), torch.nn.Linear(1, 3)
optimizer = torch.optim.Adam(net.parameters(), 0.03)
for update in range(3):
    state, states, actions, rewards = env.reset(), [], [], []
    for _ in range(5):
        states.append(torch.tensor(state))
        actions.append(torch.distributions.Categorical(logits=net(states[-1])).sample())
        state, reward, _, _ = env.step(actions[-1].numpy())
        rewards.append(reward)
    returns = [sum(0.8**k * r for k, r in enumerate(rewards[t:])) for t in range(5)]
    policy = torch.distributions.Categorical(logits=net(torch.cat(states)))
    loss = -(policy.log_prob(torch.cat(actions)) * torch.tensor(np.concatenate(returns))).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
    assert examined(text).recovered["gamma"] == 0.8


def test_a_class_body_finds_the_code_that_defines_it():
    counts_frames = """\
import sys

class Store:
    assert sys._getframe(1).f_globals is globals()
"""
    report = examined(counts_frames + HEALTHY)
    assert (report.verdict, report.crash) == ("healthy", None), report


def test_a_crash_that_only_the_recorder_brings_about_is_not_blamed_on_the_script():
    report = examined("import builtins\nassert builtins.__build_class__.__module__ == 'builtins'\n")
    assert "ran to its end without it" in report.reason


def test_a_part_of_the_analysis_that_fails_costs_only_its_own_rules(monkeypatch):
    monkeypatch.setattr("upslope.doctor.analysis.facts.audit", lambda *_: 1 / 0)
    report = examined(FAULTY)
    assert report.findings[0].rule == "broadcast"
    assert "failed to read this script's returns" in report.reason


def test_a_history_in_some_channels_shows_motion():
    walls, before, now, later = np.eye(4).reshape(4, 2, 2)
    with_history = np.array([now, before, walls]), np.array([later, now, walls])
    without = np.array([now, walls, walls]), np.array([later, walls, walls])
    assert _name_motion_cue([with_history]) == "earlier frames in some channels"
    assert _name_motion_cue([without]) is None


def test_preloading_does_not_put_a_module_in_the_place_of_a_class(monkeypatch, tmp_path):
    (tmp_path / "wrapping").mkdir()
    (tmp_path / "wrapping/__init__.py").write_text("class Stack: pass")
    (tmp_path / "wrapping/Stack.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    _import_if_possible("wrapping.Stack")
    assert isinstance(sys.modules.pop("wrapping").Stack, type)
