"""An MLP trains, resumes, loads, acts, is scored and is reported on without importing torch."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from folders import outcome

HELPERS = Path(__file__).parents[1] / "helpers"


def python(code, *paths):
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, [*paths, HELPERS, os.environ["PYTHONPATH"]])),
    }
    env.pop("OMP_NUM_THREADS", None)
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def broken_torch():
    """A folder for the path, in which importing torch fails, in worker processes too."""
    Path("blocked").mkdir()
    Path("blocked/torch.py").write_text("raise SystemExit('torch was imported')")
    return Path("blocked").absolute()


def test_no_command_imports_it(broken_torch):
    code = """
import upslope
from upslope.cli.main import main

for command in [
    "train ppo CartPole-v1 --steps 2000 --eval-every 1000 --out run",
    "resume run --steps 4000",
    "eval run --episodes 2",
    "report run",
    "train reinforce Pendulum-v1 --steps 1 --distribution circular --env-workers 2",
    "train a2c Pendulum-v1 --steps 1 --distribution squashed",
    "train a3c CartPole-v1 --steps 1 --init run",
]:
    assert main(command.split()) == 0
policy = upslope.load("run")
policy.act([0, 0, 0, 0], deterministic=False), policy.probabilities([0, 0, 0, 0])
policy.save("copy.safetensors")
"""
    assert "not exact" not in python(code, broken_torch).stderr


@pytest.mark.skipif(not version("torch").endswith("+cpu"), reason="torch has to look for a GPU")
def test_a_wide_mlp_does_not_import_a_build_that_has_no_gpu(broken_torch):
    code = "import upslope; upslope.train('CartPole-v1', upslope.PPO(hidden=(400, 400)), steps=1)"
    assert "torch" not in python(code, broken_torch).stderr


def test_an_env_that_imports_it_late_is_seeded_has_one_thread_and_resumes_exactly():
    Path("late.py").write_text("""
import gymnasium

class Late(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        import torch

        observation, _, *rest = self.env.step(action)
        return observation, torch.rand(()).item() + torch.get_num_threads(), *rest
""")
    train = "upslope.train('late.py:Late', upslope.A2C(envs=2, env_workers=0), steps=320"
    python(f"import torch, upslope; {train}, out='whole')")
    python(f"import upslope; {train}, out='run', on_update=lambda row: row['step'] < 100)")
    assert "not exact" not in python("import upslope; upslope.resume('run')").stderr
    assert outcome("run") == outcome("whole")
