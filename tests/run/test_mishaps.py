"""What goes wrong around a run: its env, its numbers, its disk, its files and its memory."""

import gc
import json
import mmap
import multiprocessing
import os
import re
import resource
import shutil
import signal
import tracemalloc
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import safetensors.numpy
import torch
from folders import checkpoints_in, contents, outcome, rows_in, stopped, until, weights
from gymnasium.spaces import Box, Dict, Discrete
from homemade import Walk
from tiny_envs import Aim, Faulty, Spaces

import upslope
from upslope.cli.main import main
from upslope.errors import InputError, RunError
from upslope.run import ram

SMALL = upslope.PPO(envs=2, horizon=4, epochs=2)


class Odd(gymnasium.Env):
    """Five steps, each paying for the action that matches a sign. `oddity` bends one thing."""

    def __init__(self, oddity):
        self.oddity, self.first = oddity, int(oddity == "start")
        bound = np.inf if oddity == "unbounded" else 2e6
        box = Box(-bound, bound, (2,), np.float64 if oddity == "float64" else np.float32)
        self.observation_space = Dict(a=box, b=Discrete(2)) if oddity == "dict" else box
        self.action_space, self.shown = Discrete(2, start=self.first), np.zeros(2, box.dtype)

    def observe(self):
        self.shown = self.shown if self.oddity == "reused" else self.shown.copy()
        self.shown[:] = self.np_random.choice([-1, 1]), 1e6 * (self.oddity == "constant")
        return {"a": self.shown, "b": 1} if self.oddity == "dict" else self.shown

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        reward = float(action - self.first == (self.shown[0] > 0)) * 1e6 ** (self.oddity == "rich")
        ends = [self.time == 5] if self.oddity == "four" else [False, self.time == 5]
        return self.observe(), reward, *ends, {}


@pytest.mark.parametrize(
    "oddity", ["float64", "unbounded", "dict", "reused", "four", "start", "rich", "constant"]
)
def test_an_odd_env_is_learned_as_usual(oddity):
    env = partial(Odd, oddity)
    policy = upslope.train(env, upslope.PPO(envs=8, horizon=16), steps=3000, out="run").policy
    assert upslope.evaluate(policy, env, episodes=9).mean == 5 * 1e6 ** (oddity == "rich")


@pytest.mark.parametrize("fault", ["raise", "nan", "final", "reward", "shape"])
@pytest.mark.parametrize("algorithm", [SMALL, upslope.REINFORCE(envs=2, horizon=4, max_pending=4)])
def test_a_failing_env_leaves_the_last_good_checkpoint(fault, algorithm):
    with pytest.raises(RunError, match="Faulty failed after 20 steps"):
        upslope.train(partial(Faulty, fault), algorithm, out="run")
    good = upslope.train(partial(Faulty, fault), algorithm, on_update=until(16)).policy
    assert checkpoints_in("run")[-1].stem.endswith("0016")
    assert weights(upslope.load(checkpoints_in("run")[-1])) == weights(good)


@pytest.mark.parametrize("order", [1, -1])
def test_a_dead_worker_of_a_users_vector_env_stops_the_run(order):
    class Doomed(Walk):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 11:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().step(action)

    def workers():
        return gymnasium.vector.AsyncVectorEnv([Doomed, Walk][::order], context="fork")

    with pytest.raises(RunError, match=r"workers failed after \d+ steps: Worker \d was killed by"):
        upslope.train(workers, SMALL, out="run")
    assert checkpoints_in("run")[-1].stem.endswith(f"00{rows_in('run')[-1]['step']}")
    assert multiprocessing.active_children() == []


def test_an_update_that_turns_to_nan_halfway_leaves_the_weights_from_before_it():
    passes = []

    class Spoiling(torch.nn.Linear):
        def forward(self, x):
            passes.extend([1] * torch.is_grad_enabled())
            return super().forward(x) * (np.nan if len(passes) == 2 * 8 + 5 else 1)

    train = partial(upslope.train, Walk, SMALL.replace(target_kl=np.inf))
    with pytest.raises(RunError, match=r"After 24 steps of Walk, the loss .* no longer finite"):
        train(out="run", network=lambda _: Spoiling(1, 4))
    train(out="whole", network=lambda _: torch.nn.Linear(1, 4), on_update=until(16))
    assert outcome("run") == outcome("whole")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", [upslope.PPO, upslope.A2C])
@pytest.mark.parametrize(
    ("settings", "options"), [({"lr": 1e30}, {}), ({}, {"pay": 1e200}), ({}, {"offset": 1e200})]
)
def test_numbers_that_overflow_are_never_saved(kind, settings, options, backend):
    with pytest.raises(RunError, match=r"After [\d,]+ steps.* Aim.* finite"):
        upslope.train(Aim, kind(**settings), env_options=options, out="run", backend=backend)
    tensors = safetensors.numpy.load_file("run/policy.safetensors")
    assert all(abs(tensors[name]).max(initial=0) < 9 for name in tensors if "ions." not in name)
    assert rows_in("run") == []


def test_an_action_that_is_not_a_number_never_reaches_the_env():
    class Blind(torch.nn.Identity):
        def forward(self, x):
            return x * np.nan

    with pytest.raises(RunError, match="After 0 steps of Aim, the policy's output"):
        upslope.train(Aim, SMALL, network=lambda _: Blind())  # Aim asserts that it is in bounds.


@contextmanager
def files_limited_to(size):
    """Past this size a write fails, partway, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(("size", "file"), [(60_000, "checkpoints/step-"), (3000, "")])
def test_a_full_disk_is_named_and_leaves_the_earlier_checkpoint_whole(size, file, capsys):
    stopped("CartPole-v1", SMALL, 24, steps=200)
    before = contents("run/checkpoints")
    with files_limited_to(size):
        status = main(["resume", "run"])
    *_, advice, error = capsys.readouterr().err.splitlines()
    assert (status, advice) == (1, "The run is saved at step 24. To go on: upslope resume run")
    assert re.match(f"error: run/{file}.* cannot be saved: File too large.*free space", error)
    assert contents("run/checkpoints") == before
    assert not list(Path("run").glob("*.partial"))
    upslope.resume("run")
    assert outcome("run") == outcome("whole")


def flipped(place):
    return lambda old: old[: place(old)] + bytes([old[place(old)] ^ 1]) + old[place(old) + 1 :]


DAMAGE = {
    "emptied": lambda old: b"",
    "cut": lambda old: old[: len(old) // 2],
    "zeroed": lambda old: old[:-2000] + bytes(2000),
    "one bit of a tensor": flipped(lambda old: len(old) // 2),
    "one digit of the header": flipped(lambda old: old.index(b'moments\\": ') + 11),
    "foreign": lambda old: safetensors.numpy.save({"weight": np.ones(3)}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage):
    stopped("CartPole-v1", SMALL, 24, steps=200)
    upslope.resume("run", on_update=until(100))
    newest, new = checkpoints_in("run")[-1], []
    newest.write_bytes(DAMAGE[damage](newest.read_bytes()))
    with pytest.warns(UserWarning, match=f"{newest} is damaged. Falling back"):
        upslope.resume("run", on_update=lambda row: new.append(row["step"]) or len(new) < 2)
    assert 24 < new[0] < 100
    upslope.resume("run")  # It does not warn again.
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_policy_is_refused_by_name_and_a_resume_restores_it(damage, capsys):
    upslope.train("CartPole-v1", SMALL, steps=24, out="run")
    file = Path("run/policy.safetensors")
    file.write_bytes(DAMAGE[damage](whole := file.read_bytes()))
    assert main(["eval", "run"]) == 2
    assert f"error: {file} is damaged" in capsys.readouterr().err
    assert main(["resume", "run"]) == 0
    assert file.read_bytes() == whole


def test_without_checkpoints_the_policy_is_carried_on():
    first = upslope.train("CartPole-v1", steps=20_000, out="run")
    shutil.rmtree("run/checkpoints")
    with pytest.warns(UserWarning, match="not exact: there is no whole checkpoint"):
        resumed = upslope.resume("run", steps=first.metrics[-1]["step"] + 1)
    assert resumed.metrics[:-1] == first.metrics
    # The one further update has a learning rate of 5e-8.
    before, after = (np.frombuffer(weights(run.policy), np.float32) for run in (first, resumed))
    np.testing.assert_allclose(after, before, rtol=0, atol=1e-5)


def test_a_torn_or_resaved_metrics_file_is_mended():
    stopped("CartPole-v1", SMALL, 24, steps=80)
    file = Path("run/metrics.jsonl")
    text = file.read_text() + '\n{"step": 999}\n{"step": 32, "seco'
    file.write_text(text, "utf-8-sig", newline="\r\n")
    upslope.resume("run")
    assert outcome("run") == outcome("whole")


def rewrite(file, **changes):
    with safetensors.safe_open(file, "numpy") as opened:
        description = json.loads(opened.metadata()["upslope"]) | changes
    tensors = safetensors.numpy.load_file(file)
    Path(file).write_bytes(safetensors.numpy.save(tensors, {"upslope": json.dumps(description)}))


@pytest.mark.parametrize("key", ["format", "checkpoint"])
def test_a_newer_checkpoint_is_refused_and_not_passed_over(key):
    upslope.train("CartPole-v1", SMALL, steps=24, out="run")
    rewrite(checkpoints_in("run")[-1], checksum=None, **{key: 3})
    before = contents("run")
    with pytest.raises(InputError, match=r"format 3.*Upgrade Upslope"):
        upslope.resume("run", steps=99)
    assert contents("run") == before


@pytest.mark.parametrize(("env", "space"), [("Acrobot-v1", "observation"), ("e.py:Env", "action")])
def test_a_policy_on_the_wrong_env_exits_2(env, space, capsys):
    Path("e.py").write_text(
        "import tiny_envs\nEnv = lambda: tiny_envs.Spaces(tiny_envs.Box(0, 1, (3,)))"
    )
    upslope.train("Pendulum-v1", SMALL, steps=8, out="run")
    assert main(["eval", "run", "--env", env]) == 2
    assert f"The policy's {space} space is Box" in capsys.readouterr().err


@pytest.mark.parametrize("env", ["trap:Env", "trap.py:Env", "trap:CartPole-v1"])
def test_a_policy_file_gets_no_code_run(env):
    Path("trap.py").write_text("open('sprung', 'w').close()")
    upslope.train("CartPole-v1", SMALL, steps=8).policy.save("policy")
    rewrite("policy", env=env)
    assert main(["eval", "policy"]) == 2
    assert main(["train", "ppo", "CartPole-v1", "--init=policy", "--steps=1"]) == 0
    assert upslope.load("policy").act([0, 0, 0, 0]) in (0, 1)
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("words", "culprit"),
    [
        ("ppo CartPole-v1 --envs 1e12", "rollouts of 64,000,000,000,000 steps. Lower envs or"),
        ("ppo Pendulum-v1 --envs 1e5 --horizon 1e7", "rollouts of"),
        ("ppo ALE/Pong-v5 --envs 1e6", "rollouts of"),
        ("reinforce CartPole-v1 --max-pending 1e12 --steps 1e15", "or max_pending"),
        ("a2c CartPole-v1 --hidden 1e6 1e6", "a network of 2,000,015,000,003 parameters"),
    ],
)
def test_settings_beyond_the_machines_memory_are_refused_with_their_size(words, culprit, capsys):
    assert main(["train", *words.split()]) == 2
    error = capsys.readouterr().err
    assert re.search(r"need about [\d,]{4,} GB of memory, and this machine has [\d.,]+ GB", error)
    assert culprit in error
    assert not any(Path().iterdir())


def new_pages(size):
    """Straight from the system. An array might get memory that an earlier test has freed."""
    pages = np.frombuffer(mmap.mmap(-1, size), np.uint8)
    pages[:] = 1
    return pages


@pytest.mark.parametrize("env_workers", [0, 2])
@pytest.mark.parametrize("already_held", [0, 2])
def test_heavy_envs_count_too(monkeypatch, env_workers, already_held):
    spare, made = [new_pages(40 * 10**6) for _ in range(already_held)], []

    class Heavy(Spaces):
        def __init__(self):
            super().__init__()
            made.append(spare.pop() if spare else new_pages(40 * 10**6))

    monkeypatch.setattr(ram, "machine_bytes", lambda: 8e9)
    gc.collect()  # Garbage would otherwise be freed while the envs are measured.
    with pytest.raises(InputError, match=r"about [34]\d\.\d GB.*1,000 copies of the env"):
        upslope.train(Heavy, upslope.PPO(envs=1000, env_workers=env_workers))
    assert len(made) <= 8
    made.clear()


def test_many_workers_count_too(monkeypatch):
    monkeypatch.setattr(ram, "machine_bytes", lambda: 8e9)
    with pytest.raises(InputError, match=r"200 processes\. Lower workers"):
        upslope.train(Spaces, upslope.A3C(workers=200))


def test_an_endless_episode_costs_reinforce_no_more_as_it_goes_on():
    algorithm = upslope.REINFORCE(envs=2, horizon=50, max_pending=120, hidden=())
    peaks = []
    tracemalloc.start()
    try:
        listen = lambda _: peaks.append(tracemalloc.get_traced_memory()[0])  # noqa: E731
        upslope.train(partial(Sight, 400), algorithm, steps=6000, on_update=listen)
    finally:
        tracemalloc.stop()
    assert len(peaks) == 20
    assert peaks[-1] - peaks[2] < 120 * 400 * 4  # Less than one env's waiting features.


class Sight(gymnasium.Env):
    action_space = Discrete(2)

    def __init__(self, size):
        self.observation_space = Box(0, 1, (size,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(self.observation_space.shape), {}

    def step(self, action):
        return self.reset()[0], action, False, False, {}
