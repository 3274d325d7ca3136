"""A3C's workers: what they share, what they do not, and how they end. Each run starts processes."""

import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from tiny_envs import Faulty, Ladder, Match, Spaces

import upslope
from upslope.cli.main import main
from upslope.config.run import RunConfig
from upslope.envs.recipe import Recipe
from upslope.run.setup import set_up
from upslope.run.trainer import learner_for, run_training

RAW = {"normalize_rewards": False, "normalize_advantages": False}

pytestmark = pytest.mark.usefixtures("no_worker_is_left")


def test_it_learns_cartpole_and_writes_the_same_folder_as_the_others(capsys):
    assert main(["train", "a3c", "CartPole-v1", "--steps=3e5", "--out=a3c"]) == 0
    assert main(["train", "a2c", "CartPole-v1", "--steps=1", "--out=a2c"]) == 0
    ours, theirs = (
        {path.name.rstrip(".0123456789") for path in Path(run).iterdir()} for run in ("a3c", "a2c")
    )
    assert ours == theirs
    rows = [json.loads(line) for line in Path("a3c/metrics.jsonl").read_text().splitlines()]
    assert list(rows[0]) == list(json.loads(Path("a2c/metrics.jsonl").read_text()))
    assert (np.diff([row["step"] for row in rows]) > 0).all()
    assert 300_000 <= rows[-1]["step"] <= 300_000 + 2 * 16 * 16
    assert rows[-1]["lr"] < 0.01 * rows[0]["lr"]
    # The order of the workers' updates is up to the machine, so the score varies. Chance gets 22.
    assert upslope.evaluate(upslope.load("a3c"), "CartPole-v1", episodes=20).mean > 200


@pytest.mark.sampled
def test_workers_share_one_model_and_one_adam_and_learn_n_step_values(backend):
    algorithm = upslope.A3C(envs=2, horizon=5, gamma=0.5, lr=0.1, hidden=(), **RAW)
    config = RunConfig(algorithm=algorithm, steps=6000, backend=backend)
    with set_up(config, Recipe(partial(Ladder, "truncated"))) as setup:
        rows = run_training(setup)
        values = learner_for(setup).values(np.eye(3, dtype=np.float32))
        adam = setup.state.adam
    np.testing.assert_allclose(values, [1.5, 3, 4], atol=0.05)
    assert 0.9 * len(rows) < adam.steps[0] <= len(rows)  # Without a lock, a few counts may be lost.
    assert adam.second_moment.any()
    assert (rows[-1]["return"], rows[-1]["length"]) == (3, 3)
    assert abs(rows[-1]["episodes"] - rows[-1]["step"] / 3) < 4


def test_each_worker_is_a_process_with_random_streams_of_its_own(tmp_path):
    class Diary(Spaces):  # A local class, around a local variable.
        def reset(self, *, seed=None, options=None):
            gymnasium.Env.reset(self, seed=seed)
            return super().reset()

        def step(self, action):
            with (tmp_path / f"{os.getpid()}.txt").open("a") as file:
                print(action, random.random(), np.random.rand(), self.np_random.random(), file=file)
            time.sleep(0.002)
            return super().step(action)

    upslope.train(lambda: Diary(), upslope.A3C(workers=3, envs=1, horizon=40), steps=400)
    diaries = {int(path.stem): np.loadtxt(path)[:40] for path in tmp_path.glob("*.txt")}
    assert len(diaries) == 3
    assert os.getpid() not in diaries
    for column in range(4):
        assert len({tuple(diary[:, column]) for diary in diaries.values()}) == 3


def test_an_id_registered_in_the_parent_reaches_the_workers_and_a_listener_can_stop(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Local-v0", lambda: Match())
    monkeypatch.setitem(gymnasium.registry, "Local-v0", spec)
    run = upslope.train(
        "Local-v0", upslope.A3C(), steps=1e9, out="run", on_update=lambda row: row["return"] < 1
    )
    assert upslope.load("run").act([5, 6, 7]).tolist() == [-1, 0, 1]
    assert run.metrics[-1]["step"] < 1e6


def test_an_env_that_raises_ends_the_run_with_its_message():
    with pytest.raises(upslope.Error, match=r"In worker \d: .*the simulator is gone"):
        upslope.train(partial(Faulty, "raise"), upslope.A3C(horizon=4), out="run")
    assert upslope.load("run").act([0, 0]) in (0, 1)


def test_a_killed_worker_ends_the_run_with_a_message():
    def kill_one(row):
        if row["step"] == 256:
            multiprocessing.active_children()[0].kill()

    with pytest.raises(upslope.Error, match=r"Worker \d was killed by signal 9"):
        upslope.train(Spaces, upslope.A3C(), steps=1e9, on_update=kill_one)


def test_an_env_that_cannot_travel_is_refused_before_anything_is_written():
    lock = threading.Lock()
    with pytest.raises(upslope.Error, match=r"cannot be sent to a worker.*lock"):
        upslope.train(lambda: lock and Spaces(), upslope.A3C(), out="run")
    assert not Path("run").exists()


SCRIPT = """
import os, time, upslope

class Stuck:
    def reset(self):
        return 0
    def step(self, action):
        os.write(1, b"stepping\\n")
        time.sleep(600)

upslope.train(upslope.adapt(Stuck, actions=2), upslope.A3C())
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.sampled
def test_no_worker_outlives_its_parent_even_in_an_endless_step(ending):
    Path("unguarded.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, "unguarded.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == [b"stepping\n"] * 2
        parent.send_signal(ending)
        # The pipe ends only when every process that inherited it is gone.
        assert parent.communicate(timeout=60)[0] == b""
