"""Groups of seeds, their statistics, and `--seeds`."""

import json
import os
import re
import signal
import time
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np
import psutil
import pytest
from folders import checkpoints_in, invented, outcome, rows_in
from processes import has_rows, launched, wait_for
from scipy import stats
from tiny_envs import Ladder, Match

import upslope
from upslope.parallel.pool import Pool
from upslope.parallel.processes import cores
from upslope.report.comparison import grouped
from upslope.report.run_data import read_run_data

QUICK = ["--envs=2", "--horizon=16", "--backend=autograd"]


def groups_of(command, *paths):
    status, out, _ = command("report", *paths, "--json")
    assert status == 0
    return json.loads(out)["groups"]


def test_runs_are_grouped_by_all_but_their_seed_and_labelled_by_what_differs(command):
    for seed, last in enumerate([1.0, 5.0, 7.0, 100.0]):
        invented(f"runs/fast-{seed}", [0.0, last], seed=seed, lr=0.01)
    for seed in 1, 2:
        invented(f"runs/slow/seed-{seed}", [0.0, 2.0 * seed], seed=seed, env_options={"size": 3})
    invented("runs/t", [1.0, 1.0], env="Other-v0")
    fast, slow, other = groups_of(command, "runs", "runs/fast-0")
    assert (fast["label"], fast["seeds"], fast["iqm"]) == (
        "PPO lr=0.01 size=unset",
        [0, 1, 2, 3],
        6,
    )
    # Of 5, 5, 7 and 7, with two seeds kept: 6 ± 12.706 sqrt(4 / 2).
    assert fast["interval"] == pytest.approx([-11.969, 23.969], abs=1e-3)
    assert (slow["label"], slow["iqm"], slow["interval"]) == ("PPO lr=0.001 size=3", 3, None)
    assert "Too few seeds for an interval" in slow["notes"][0]
    assert (other["env"], other["label"]) == ("Other-v0", "PPO")
    assert "Too few seeds for an interval" in Path("comparison.html").read_text()


def test_each_algorithms_own_defaults_go_without_saying(command):
    runs = [invented(name, [1.0], algorithm=name) for name in ("ppo", "reinforce")]
    assert [group["label"] for group in groups_of(command, *runs)] == ["PPO", "REINFORCE"]


def test_a_repeated_seed_and_a_run_with_no_return_do_not_count(command):
    runs = [invented(name, [1.0]) for name in "abc"] + [invented("d", [None], seed=1)]
    (group,) = groups_of(command, *runs)
    assert (group["seeds"], group["interval"]) == ([0], None)
    assert "c is left out: it has the same seed as a." in group["notes"]
    assert "d is left out: no episode has ended in it." in group["notes"]
    assert groups_of(command, "d", "./d")[0]["iqm"] is None


def test_a_seed_that_has_not_begun_and_a_stray_file_make_no_group(command):
    invented("runs/seed-1", [1.0], device="cpu")
    Path(invented("runs/seed-2", [1.0], seed=2), "settings.toml").rename("runs/seed-2/request.toml")
    assert "runs/seed-2 has not begun." in command("report", "runs")[1]
    assert [group["label"] for group in groups_of(command, *map(str, Path("runs").iterdir()))] == [
        "PPO"
    ]


def test_python_objects_of_one_name_are_told_apart_by_their_spaces(command):
    for seed, env in enumerate([lambda: Ladder(), lambda: Match(), lambda: Ladder()]):
        upslope.train(env, upslope.PPO(envs=2, horizon=4), steps=1, seed=seed, out=f"runs/{seed}")
    assert [group["seeds"] for group in groups_of(command, "runs")] == [[0, 2], [1]]


def test_curves_against_steps_and_seconds_cover_what_all_the_runs_share():
    """Run k's return is `k × update`, and its updates take k seconds each."""
    runs = [
        invented(f"{k}", [float(k * i) for i in range(1, updates + 1)], seed=k, pace=k, steps=900)
        for k, updates in [(1, 9), (2, 9), (3, 6)]
    ]
    ((group,),) = grouped([read_run_data(Path(run)) for run in runs]).values()
    steps, seconds = group.line("step", 0), group.line("seconds", 0)
    assert (steps.x[0], steps.x[-1], seconds.x[0], seconds.x[-1]) == (100, 600, 3, 9)
    ends = stats.ttest_1samp([1, 2, 3], 0).confidence_interval()
    np.testing.assert_allclose([steps.y, *steps.band], np.outer([2, *ends], steps.x / 100))
    np.testing.assert_allclose(seconds.y, seconds.x)
    assert "3 is unfinished at step 600" in group.notes[0]


def processes_of_the_runs(command):
    """All that the command has started, but for multiprocessing's tracker, which outlasts it."""
    descendants = psutil.Process(command.pid).children(recursive=True)
    return [child for child in descendants if "resource_tracker" not in str(child.cmdline())]


@pytest.mark.long
def test_seeds_that_are_interrupted_and_resumed_equal_single_runs(command):
    train = ["train", "ppo", "CartPole-v1", *QUICK, "--steps=1500"]
    with launched("-m", "upslope", *train, "--seeds", "1,2", "3", "--out=my runs") as process:
        wait_for(has_rows("my runs/seed-1", 2), process)
        children = processes_of_the_runs(process)
        os.kill(process.pid, signal.SIGTERM)
        err = process.communicate(timeout=60)[1]
        assert not any(child.is_running() for child in children)
    assert process.returncode == 143
    assert "To go on: upslope resume 'my runs'" in err
    assert rows_in("my runs/seed-1")[-1]["step"] < 1500

    status, out, _ = command("resume", "my runs", "--json")
    result = json.loads(out)
    assert (status, result["report"]) == (0, "my runs/report.html")
    assert result["groups"][0]["seeds"] == [1, 2, 3]
    for seed in 1, 3:
        assert command(*train, f"--seed={seed}", f"--out={seed}")[0] == 0
        assert outcome(f"my runs/seed-{seed}") == outcome(str(seed))


UNLUCKY = """
import gymnasium, psutil

class Unlucky(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert "seed-2/.lock" not in str(psutil.Process().open_files()), "bad luck"
        return 0, 1, True, False, {}
"""


def test_a_seed_that_fails_does_not_stop_the_others(command):
    Path("env.py").write_text(UNLUCKY)
    words = ["train", "a2c", "env.py:Unlucky", *QUICK, "--steps=64", "--out=runs"]
    status, _, err = command(*words, "--seeds", "2", "1")
    assert status == 1
    assert "error: runs/seed-2: The env Unlucky failed after 0 steps" in err
    assert rows_in("runs/seed-1")[-1]["step"] == 64
    assert "runs/seed-2 is left out" in Path("runs/report.html").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["CartPole-v7", "--seeds", "1", "2", "3"], "Did you mean 'CartPole-v1'?"),
        (["CartPole-v1", "--seeds", "1", "1"], "Give each seed once"),
        (["CartPole-v1", "--seeds", "1", "x"], "seed cannot be 'x'"),
        (["CartPole-v1", "--seeds", "1", "--seed", "2"], "not both"),
    ],
)
def test_refused_seeds_write_nothing(command, words, message):
    status, _, err = command("train", "ppo", *words)
    assert (status, err.count(message), list(Path().iterdir())) == (2, 1, [])


def test_a_seed_that_is_there_already_refuses_them_all(command):
    invented("runs/seed-2", [1.0])
    status, _, err = command("train", "ppo", "CartPole-v1", "--out=runs", "--seeds", "1", "2")
    assert (status, "runs/seed-2 already holds a run" in err) == (2, True)
    assert list(Path("runs").iterdir()) == [Path("runs/seed-2")]


def test_env_workers_part_only_runs_that_are_otherwise_the_same(command):
    chosen = [
        invented(f"a{seed}", [1, 2], seed=seed, env_workers=2 + seed % 2) for seed in range(3)
    ]
    assert [(group["label"], group["seeds"]) for group in groups_of(command, *chosen)] == [
        ("PPO", [0, 1, 2])
    ]
    asked = [invented(f"b{count}", [1, 2], env_workers=count) for count in (0, 2)]
    labels = [group["label"] for group in groups_of(command, *asked)]
    assert labels == ["PPO env_workers=0", "PPO env_workers=2"]


@pytest.mark.long
def test_seeds_stop_and_are_saved_when_their_parent_is_killed(command):
    train = ["train", "ppo", "CartPole-v1", *QUICK, "--steps=1e9", "--seeds", "1", "2"]
    with launched("-m", "upslope", *train, "--out=runs") as process:
        wait_for(has_rows("runs/seed-1", 2), process)
        children = processes_of_the_runs(process)
        holders = "|".join(str(child.pid) for child in children)
        assert re.search(rf"in use .*\(pid ({holders}) on ", command("resume", "runs/seed-1")[2])
        process.kill()
        deadline = time.monotonic() + 60
        while any(map(is_training, children)):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert int(checkpoints_in("runs/seed-1")[-1].stem[5:]) == rows_in("runs/seed-1")[-1]["step"]
    assert json.loads(Path("runs/seed-1/status.json").read_text())["ending"] == "stopped"


def is_training(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_seeds_are_saved_where_terminate_is_a_hard_kill_as_on_windows(command, monkeypatch):
    def interrupt(pool):
        while not has_rows("runs/seed-1", 2)():
            assert list(poll(pool)) == []
        raise KeyboardInterrupt

    poll = Pool.poll
    monkeypatch.setattr(BaseProcess, "terminate", BaseProcess.kill)
    monkeypatch.setattr(Pool, "poll", interrupt)
    train = ["train", "ppo", "CartPole-v1", *QUICK, "--steps=1e9", "--out=runs"]
    status, _, err = command(*train, "--seeds", "1")
    assert (status, "Training 1 run in runs" in err) == (130, True)
    assert int(checkpoints_in("runs/seed-1")[-1].stem[5:]) == rows_in("runs/seed-1")[-1]["step"]


@pytest.mark.long
def test_a_folder_of_seeds_is_followed_to_its_new_name():
    train = ["train", "ppo", "CartPole-v1", *QUICK, "--steps=3000", "--seeds", "1", "2", "3"]
    with launched("-m", "upslope", *train, "--out=old", "--json") as process:
        for seed in range(1, min(cores(), 3) + 1):
            wait_for(has_rows(f"old/seed-{seed}", 1), process)
        Path("old").rename("new")
        result = json.loads(process.communicate(timeout=200)[0])
    assert (result["path"], result["groups"][0]["seeds"]) == ("new", [1, 2, 3])
    assert not Path("old").exists()


@pytest.mark.parametrize("text", ["algorithm = ppo", 'algorithm = "ppo"\nlr = -1', "format = 9"])
def test_a_run_with_bad_settings_is_left_out_and_the_rest_are_compared(command, text):
    for seed in range(3):
        invented(f"runs/{seed}", [1.0], seed=seed)
    Path("runs/1/settings.toml").write_text(text)
    status, out, _ = command("report", "runs")
    assert (status, "over 2 seeds" in out, "runs/1 is left out" in out) == (0, True, True)
    assert "runs/1 is left out" in Path("runs/report.html").read_text()
    assert command("report", "runs/1", "./runs/1")[0] == 2
