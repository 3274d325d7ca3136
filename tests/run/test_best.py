"""A policy can collapse late, so the run folder also keeps the best one."""

import tomllib
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
from folders import timeless, until, weights
from tiny_envs import Match

import upslope
from upslope.cli.main import main

QUICK = upslope.PPO(envs=8, horizon=8, lr_final=1e-3)
STATES, RIGHT = [5, 6, 7], [-1, 0, 1]


def turncoat():
    """Match, until training has taken 2,500 steps. Then it teaches a wrong action, for less."""
    steps = [0]

    class Turncoat(Match):
        def step(self, action):
            state, reward, *rest = super().step(action)
            return state, reward if steps[0] < 2500 else 0.5 * (action == 1), *rest

    return Turncoat, lambda row: steps.__setitem__(0, row["step"])


@pytest.mark.parametrize("eval_every", [0, 500])
def test_the_best_policy_outlives_a_late_collapse(eval_every):
    env, clock = turncoat()
    algorithm = QUICK.replace(entropy=0.3)
    upslope.train(env, algorithm, steps=8000, out="run", on_update=clock, eval_every=eval_every)
    assert upslope.load("run").act(STATES).tolist() == [1, 1, 1]
    assert upslope.load("run/best.safetensors").act(STATES).tolist() == RIGHT


def test_the_best_is_the_policy_that_earned_the_highest_recent_return():
    """Where all episodes are equally long, the last to end are a fair sample."""
    train = partial(upslope.train, "Pendulum-v1", upslope.A2C(lr=0.05), steps=30_000)
    rows = train(out="run").metrics
    pairs = [
        (after["return"], before["step"])
        for before, after in pairwise(rows)
        if after["episodes"] > before["episodes"] and after["episodes"] >= 32 + 16
    ]
    then = train(on_update=until(max(pairs)[1]))
    assert len(then.metrics) < len(rows)
    assert weights(upslope.load("run/best.safetensors")) == weights(then.policy)


def test_until_there_is_a_score_the_best_is_the_latest():
    run = upslope.train("Pendulum-v1", QUICK, steps=200, out="run")
    assert weights(upslope.load("run/best.safetensors")) == weights(run.policy)


def test_evaluations_are_on_schedule_and_leave_training_as_it_was(capsys):
    flags = ["--steps=700", "--envs=8", "--horizon=8", "--eval-every=3e2", "--eval-episodes=3"]
    assert main(["train", "ppo", "Pendulum-v1", *flags, "--out=run"]) == 0
    rows = upslope.resume("run").metrics
    scores = {row["step"]: row.pop("eval_return") for row in rows}
    assert [step for step, score in scores.items() if score is not None] == [320, 640, 704]
    plain = upslope.train("Pendulum-v1", upslope.PPO(envs=8, horizon=8), steps=700)
    assert timeless(rows) == timeless(plain.metrics)

    best = upslope.load("run/best.safetensors")
    score = upslope.evaluate(best, "Pendulum-v1", episodes=3, seed=2**30).mean
    assert score == max(filter(None, scores.values()))
    assert f"The best evaluation was {score:,.4g}" in capsys.readouterr().err
    assert tomllib.loads(Path("run/settings.toml").read_text())["eval_every"] == 300
