"""Checks an install with no extras. `make plain` makes one, and runs this file with its Python."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

MAX_MEGABYTES = 500
HEAVY = ["torch", "scipy", "IPython", "tensorboard", "optuna", "pygame"]

USER_FILE = """
import numpy as np
from gymnasium.spaces import Box, Discrete

import upslope


def reset(state, rng):
    return state


def step(state, action, rng):
    return state, np.ones(2) @ state, False


spaces = {"observation_space": Box(-1, 1, (2,)), "action_space": Discrete(2)}
product = upslope.compiled(reset, step, state_size=2, max_steps=9, **spaces)


class Pixels:
    observation_space = Box(0, 255, (36, 36, 1), np.uint8)
    action_space = Discrete(2)

    def reset(self):
        return np.zeros((36, 36, 1), np.uint8)

    def step(self, action):
        return self.reset(), 0.0, True
"""

NEEDING_AN_EXTRA = {
    "train ppo CartPole-v1 --steps 1 --recurrent": "torch",
    "train ppo CartPole-v1 --steps 1 --backend autograd": "torch",
    "train ppo CartPole-v1 --steps 1 --device cuda": "torch",
    "train ppo CartPole-v1 --steps 1 --network networks.py:Network": "torch",
    "train ppo mine.py:Pixels --steps 1": "torch",
    "train ppo mine.py:product --steps 1": "linalg",
    "train ppo ALE/Pong-v5 --steps 1": "atari",
    "export run --onnx policy.onnx": "onnx",
    "tune ppo CartPole-v1 --out study": "tune",
    "doctor script.ipynb": "notebook",
}


def upslope(command):
    words = [sys.executable, "-m", "upslope", *command.split()]
    return subprocess.run(words, capture_output=True, text=True)


def result_of(command):
    done = upslope(f"{command} --json")
    assert done.returncode == 0, (command, done.stdout, done.stderr)
    assert "not exact" not in done.stderr, done.stderr
    return json.loads(done.stdout)


def check_size():
    for module in HEAVY:
        assert find_spec(module) is None, f"{module} is installed"
    size = 0
    for file in Path(sys.prefix).rglob("*"):
        size += file.lstat().st_size
    megabytes = size / 1e6
    print(f"A plain install takes {megabytes:.0f} MB.")
    assert megabytes < MAX_MEGABYTES


def check_commands():
    result_of("train ppo CartPole-v1 --steps 2e4 --out run")
    result_of("resume run --steps 6e4")
    assert result_of("eval run --episodes 10")["mean"] > 200
    result_of("report run")
    result_of("train ppo CartPole-v1 --steps 1 --hidden 400 400")  # Large enough to seek a GPU.
    assert result_of("check CartPole-v1")["findings"] == []


def check_refusals():
    Path("mine.py").write_text(USER_FILE)
    Path("networks.py").write_text("import torch")
    Path("script.ipynb").write_text('{"cells": []}')
    for command, extra in NEEDING_AN_EXTRA.items():
        done = upslope(command)
        assert done.returncode == 2, (command, done.stderr)
        assert f"upslope[{extra}]" in done.stderr, (command, done.stderr)

    report = json.loads(upslope("check mine.py:Pixels --json").stdout)
    assert report["crash"] is None, report
    assert "upslope[torch]" in " ".join(report["notes"]), report

    Path("script.py").write_text("import torch")
    printed = upslope("doctor script.py").stdout
    assert "--python" in printed, printed
    assert "upslope[torch]" in printed, printed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_STATE_HOME"] = folder
        check_size()
        check_commands()
        check_refusals()
    print("It trains, and names each extra that a command needs.")
