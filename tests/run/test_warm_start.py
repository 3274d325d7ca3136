"""`init=`: training on from a policy."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from agents import layers
from tiny_envs import Aim, Match

import upslope
from upslope.cli.main import main

FAR = partial(Aim, offset=1e4)
STATES = 1e4 + np.array([[-0.5], [0.0], [0.9]])


@pytest.fixture
def trained():
    algorithm = upslope.PPO(hidden=(16,), lr=0.01)
    return upslope.train(FAR, algorithm, steps=10_000, out="first").policy


@pytest.mark.parametrize("kind", [upslope.REINFORCE, upslope.A2C, upslope.A3C, upslope.PPO])
def test_every_algorithm_starts_where_the_policy_stood(kind, trained):
    expected = trained.act(STATES)
    assert np.ptp(expected[:, 0]) > 5
    run = upslope.train(FAR, kind(lr=1e-9, envs=2, horizon=8), steps=1, init=trained)
    np.testing.assert_allclose(run.policy.act(STATES), expected, atol=0.03)


def test_the_first_policy_is_left_as_it_is_and_a_path_does_the_same(trained, backend):
    expected = trained.act(STATES).tolist()
    later = [
        upslope.train(FAR, steps=2000, init=init, backend=backend).policy.act(STATES).tolist()
        for init in (trained, "first", Path("first/policy.safetensors"))
    ]
    assert later[0] == later[1] == later[2] != expected
    assert trained.act(STATES).tolist() == expected


@pytest.mark.parametrize("critic", [True, False])
def test_a_critic_may_be_added_or_dropped_and_an_own_network_comes_along(critic):
    first = upslope.train(Match, upslope.REINFORCE(baseline=critic), steps=1, network=layers).policy
    algorithm = upslope.REINFORCE(baseline=not critic, lr=1e-9)
    second = upslope.train(Match, algorithm, steps=1, init=first, seed=1).policy
    np.testing.assert_allclose(second.probabilities(5), first.probabilities(5), atol=1e-6)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "observation space"),
        (FAR, {"hidden": (8,)}, r"hidden is \(8,\), but the init policy was made with \(16,\)"),
        (FAR, {"hidden": upslope.PPO().hidden}, "Leave hidden out"),
        (FAR, {"frames": 2}, "Leave frames out"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(env, settings, message, trained):
    with pytest.raises(upslope.Error, match=message):
        upslope.train(env, upslope.PPO(**settings).replace(lr=1e-4), init=trained)


def test_a_warm_start_is_recorded_and_repeats():
    command = ["train", "a2c", "CartPole-v1", "--steps=500"]
    assert main([*command, "--frames=2", "--out=a"]) == main([*command, "--init=a", "--out=b"]) == 0
    assert main(["train", "--config=b/settings.toml", "--out=c"]) == 0
    a, b, c = (Path(run, "policy.safetensors").read_bytes() for run in "abc")
    assert a != b == c


@pytest.mark.parametrize("kind", [upslope.PPO, upslope.A3C])
def test_actions_change_only_by_learning_where_the_states_differ(kind, trained):
    elsewhere, expected = partial(Aim, offset=1e4 + 2), trained.act(STATES)
    upslope.train(elsewhere, kind(lr=1e-12, envs=4), steps=3000, init=trained, out="run")
    with warnings.catch_warnings(action="ignore"):  # A3C's resume is not exact.
        run = upslope.resume("run", env=elsewhere, steps=6000)
    np.testing.assert_allclose(run.policy.act(STATES), expected, atol=1e-4)
