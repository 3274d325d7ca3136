"""Envs that are stepped in worker processes."""

import os
import subprocess
import sys
import threading
import time
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from folders import outcome, rows_in, stopped, timeless, weights
from gymnasium.spaces import Box, Dict
from homemade import Globals, Walk
from tiny_envs import TAXI, Faulty, Ladder, Spaces

import upslope
from upslope.errors import InputError, RunError
from upslope.parallel.processes import Workers
from upslope.run import env_worker_count

TWO = upslope.PPO(envs=5, horizon=60, epochs=1, env_workers=2)

pytestmark = pytest.mark.usefixtures("no_worker_is_left")


def recorded_workers():
    return tomllib.loads(Path("run/settings.toml").read_text())["env_workers"]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (TAXI, {"horizon": 120}),
        ("Pendulum-v1", {"horizon": 120, "frames": 2}),
        (lambda: gymnasium.make("CartPole-v1", max_episode_steps=19), {}),
        ("Pendulum-v1", {"recurrent": True}),
        (lambda: Spaces(Dict(a=Box(0, 255, (8, 8, 1), np.uint8), b=Box(0, 1, (2,)))), {}),
    ],
)
@pytest.mark.sampled
def test_workers_change_nothing_in_a_run(env, settings):
    """These have masks, time limits, continuous actions and nested observations."""
    apart, together = (
        upslope.train(env, TWO.replace(env_workers=count, **settings), steps=1200)
        for count in (2, 0)
    )
    assert weights(apart.policy) == weights(together.policy)
    assert timeless(apart.metrics) == timeless(together.metrics)


def test_workers_change_nothing_in_geppo():
    runs = []
    for count in 2, 0:
        algorithm = upslope.GePPO(envs=3, hidden=(8,), env_workers=count)
        runs.append(upslope.train("MountainCar-v0", algorithm, steps=1000))
    assert weights(runs[0].policy) == weights(runs[1].policy)


def test_there_is_one_exchange_for_each_rollout(monkeypatch):
    requests, ask = [], Workers.ask
    monkeypatch.setattr(Workers, "ask", lambda *both: requests.append(both[1][0][0]) or ask(*both))
    upslope.train("Pendulum-v1", TWO, steps=900)
    assert requests == ["describe", "reset", "assign", "perform", "perform", "perform"]


@pytest.mark.long
def test_stacked_frames_resume_exactly(monkeypatch):
    monkeypatch.setattr("upslope.checkpoint.action_log._MIN_GAP_SECONDS", 0)
    stopped("Pendulum-v1", TWO.replace(frames=3), 600, steps=1200)
    upslope.resume("run")
    assert outcome("run") == outcome("whole")


class Slow(Walk):
    def step(self, action):
        Path("began").touch()
        time.sleep(0.01)
        return super().step(action)

    def close(self):
        Path(f"closed-{os.getpid()}").touch()


def test_an_interrupted_worker_leaves_its_rollout_and_closes_its_envs(monkeypatch):
    def interrupted(self, *arguments):
        if Path("began").exists():
            raise KeyboardInterrupt
        return receive(self, *arguments)

    upslope.train(Walk, steps=1)  # So that the workers find the kernels compiled.
    receive = Workers.receive
    monkeypatch.setattr(Workers, "receive", interrupted)
    with pytest.raises(KeyboardInterrupt):
        upslope.train(Slow, TWO.replace(envs=2, horizon=5000))
    assert len({*Path().glob("closed-*")} - {Path(f"closed-{os.getpid()}")}) == 2


@pytest.mark.long
def test_an_env_on_the_global_generators_resumes_exactly(monkeypatch):
    monkeypatch.setattr("upslope.checkpoint.action_log._MIN_GAP_SECONDS", 0)
    stopped(Globals, TWO, 900, steps=1500)
    upslope.resume("run", env=Globals)
    assert outcome("run") == outcome("whole")


def test_an_error_in_a_worker_is_named_and_the_run_is_saved():
    with pytest.raises(RunError, match=r"Faulty failed after 50 steps: In worker 0: .* is gone"):
        upslope.train(Faulty, TWO.replace(horizon=4), env_options={"fault": "raise"}, out="run")
    assert rows_in("run")[-1]["step"] == 40
    assert upslope.load("run").act([0, 0]) in (0, 1)


class Mortal(Ladder):
    def step(self, action):
        if self.time == 9:
            os._exit(7)
        return super().step(action)


def test_a_worker_that_dies_is_named_and_the_run_is_saved():
    """It takes its rollout with it, so the count is that of the last update."""
    with pytest.raises(RunError, match=r"after 40 steps: Worker 0 exited with status 7"):
        upslope.train(Mortal, TWO.replace(horizon=4), env_options={"length": 99}, out="run")
    assert rows_in("run")[-1]["step"] == 40


class Waiting(Walk):
    def step(self, action):
        time.sleep(0.02)
        return super().step(action)


def test_auto_gives_workers_to_a_slow_env_unless_it_cannot_travel():
    settings, lock = upslope.A2C(envs=2, horizon=2), threading.Lock()
    upslope.train(Waiting, settings, out="run", on_update=lambda _: False)
    assert recorded_workers() == 2

    def bound():
        return lock and Waiting()

    assert upslope.train(bound, settings, on_update=lambda _: False).metrics
    with pytest.raises(InputError, match="cannot be sent to a worker"):
        upslope.train(bound, settings.replace(env_workers=2))


def test_workers_that_could_not_start_leave_no_trace_in_the_run(monkeypatch):
    monkeypatch.setattr("upslope.run.env_worker_count.workers_for", lambda *_: 2)
    lock = threading.Lock()
    tried, untried = (
        upslope.train(lambda: lock and Globals(), TWO.replace(env_workers=count), steps=1).policy
        for count in ("auto", 0)
    )
    assert weights(tried) == weights(untried)


def test_auto_keeps_a_short_run_in_one_process_and_its_probe_changes_nothing():
    def make():
        return gymnasium.wrappers.TimeLimit(Globals(), 9)

    probed = upslope.train(make, steps=1, out="run").policy
    assert recorded_workers() == 0
    assert weights(probed) == weights(
        upslope.train(make, upslope.GePPO(env_workers=0), steps=1).policy
    )


@pytest.mark.parametrize(
    ("seconds", "busy", "steps", "cores", "workers"),
    [
        (1e-5, 1e-5, 10**9, 8, 0),
        (1e-3, 1e-3, 10**6, 1, 0),
        (1e-3, 1e-3, 10**6, 2, 2),
        (4e-3, 3.9e-3, 10**6, 2, 2),
        (1e-2, 1e-2, 10**6, 8, 8),
        (1e-2, 1e-2, 200, 8, 0),
        (1e-1, 1e-4, 10**6, 1, 16),
    ],
)
def test_the_count_follows_the_step_time_and_the_cores(seconds, busy, steps, cores, workers):
    assert env_worker_count.best_count(seconds, busy, 16, steps, cores) == workers


@pytest.mark.parametrize(("seconds", "workers"), [(8e-5, 2), (2e-5, 0)])
def test_a_default_run_of_a_physics_engine_takes_the_second_core(seconds, workers):
    assert env_worker_count.best_count(seconds, seconds, 16, 100_000, 2, 32) == workers


def test_a_worker_starts_without_torch():
    script = "import sys, upslope.run.rollout_workers; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
