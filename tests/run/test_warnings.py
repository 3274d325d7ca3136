"""The warnings during training: each once, where it is earned, and nowhere else."""

import re
import warnings
from functools import partial

import gymnasium
import pytest
from folders import until
from homemade import Endless
from tiny_envs import Ladder, Match, Spaces

import upslope
from upslope.cli.main import main
from upslope.run import training_warnings

KINDS = {
    "kl": "KL divergence jumped.*Lower lr",
    "entropy": "entropy has collapsed.*raise entropy",
    "bounds": "actions sit at their bounds.*lower lr",
    "reward": "reward has never varied.*Check the reward",
    "episode": "has not ended after.*time limit",
}


def heard(work, *given, **named):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work(*given, **named)
    texts = [str(each.message) for each in caught]
    return sorted(next(k for k, words in KINDS.items() if re.search(words, t)) for t in texts)


@pytest.mark.parametrize("kind", [upslope.PPO, upslope.A2C, upslope.REINFORCE])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_healthy_run_is_quiet(env, kind):
    assert heard(upslope.train, env, kind(), steps=35_000) == []


@pytest.mark.parametrize("kind", [upslope.PPO, upslope.A2C])
def test_far_too_large_a_step_jumps_and_collapses(kind, backend):
    """With an lr of 1, PPO's entropy often settles near the threshold, on either side of it."""
    found = heard(upslope.train, "CartPole-v1", kind(lr=30), steps=8000, backend=backend)
    assert found == ["entropy", "kl"]


@pytest.mark.parametrize("distribution", ["gaussian", "squashed"])
def test_actions_pile_up_at_their_bounds(distribution):
    algorithm = upslope.PPO(lr=10, distribution=distribution)
    assert heard(upslope.train, "Pendulum-v1", algorithm, steps=12_000).count("bounds") == 1


def test_a3c_warns_once_for_all_its_workers():
    found = heard(upslope.train, Spaces, upslope.A3C(lr=3), steps=4000)
    assert (found.count("kl"), found.count("reward")) == (1, 1)


def test_a_policy_that_grows_sure_as_it_masters_a_task_is_quiet():
    rows, algorithm = [], upslope.A2C(envs=8, horizon=8, entropy=0, lr=3e-4, lr_final=3e-4)
    assert heard(upslope.train, Match, algorithm, steps=60_000, on_update=rows.append) == []
    assert rows[-10]["entropy"] < training_warnings.COLLAPSED_SHARE * rows[0]["entropy"]


@pytest.mark.parametrize(
    ("env", "steps", "expected"),
    [
        (Spaces, 2000, ["reward"]),
        (Spaces, 100, []),
        ("MountainCar-v0", 4000, ["reward"]),
        (Endless, 2000, ["episode"]),
        (lambda: gymnasium.wrappers.TimeLimit(Endless(), 999), 2000, []),
    ],
)
def test_flat_rewards_and_endless_episodes_are_named_by_the_runs_end(env, steps, expected):
    assert heard(upslope.train, env, upslope.A2C(), steps=steps) == expected


def test_a_long_run_hears_early_and_not_again_when_it_is_resumed():
    env, algorithm = partial(Ladder, length=None), upslope.REINFORCE(envs=1, horizon=500)
    stop = until(training_warnings.UNENDED_STEPS)
    found = heard(upslope.train, env, algorithm, steps=1e9, out="run", on_update=stop)
    assert found == ["episode"]
    assert heard(upslope.resume, "run", env=env, steps=9000) == []


@pytest.mark.filterwarnings("default::upslope.errors.TrainingWarning")
def test_the_command_prints_a_warning_as_one_line(capsys):
    assert main(["train", "a2c", "tiny_envs:Spaces", "--steps=2000"]) == 0
    lines = [line for line in capsys.readouterr().err.splitlines() if "varied" in line]
    assert len(lines) == 1
    assert lines[0].startswith("warning: At step 2,048, the reward has never varied")
