"""A run that names no algorithm."""

import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from mixed_envs import Shop
from tiny_envs import Aim, Spaces

import upslope

PICTURE = Box(0, 255, (8, 8, 3), np.uint8)


def recorded(folder="run"):
    return tomllib.loads(Path(folder, "settings.toml").read_text())


@pytest.mark.parametrize(
    ("env", "arguments", "algorithm", "exploration"),
    [
        (Aim, {}, "geppo", "auto"),
        (Shop, {}, "geppo", "auto"),
        (partial(Spaces, Discrete(9), Discrete(2)), {}, "geppo", "auto"),
        (partial(Spaces, Dict(seen=PICTURE, n=Discrete(2)), Box(-1, 1)), {}, "ppo", 0),
        ("upslope/CompiledCartPole-v0", {}, "ppo", "auto"),
        (Aim, {"network": lambda space: torch.nn.Linear(space.shape[0], 4)}, "ppo", "auto"),
    ],
)
def test_the_choice_follows_the_spaces_and_the_network(env, arguments, algorithm, exploration):
    upslope.train(env, steps=1, out="run", **arguments)
    settings = recorded()
    assert (settings["algorithm"], settings["exploration"]) == (algorithm, exploration)
    defaults = {"geppo": upslope.GePPO(), "ppo": upslope.PPO()}[algorithm]
    assert (settings["lr"], settings["horizon"]) == (defaults.lr, defaults.horizon)


def test_a_warm_start_takes_ppos_small_steps():
    upslope.train(Aim, steps=1, out="run", init=upslope.train(Aim, steps=1).policy)
    assert (recorded()["algorithm"], recorded()["exploration"]) == ("ppo", 0)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["CartPole-v1", "--lr", "0.02"], {"algorithm": "geppo", "lr": 0.02}),
        (["CartPole-v1", "--recurrent"], {"algorithm": "ppo", "recurrent": True}),
        (["upslope/CompiledCartPole-v0", "--reuse", "3"], {"algorithm": "geppo", "reuse": 3}),
        (["Auto", "CartPole-v1"], {"algorithm": "geppo"}),
        (["GePPO", "CartPole-v1", "--optimizer", "Adam"], {"optimizer": "adam"}),
    ],
)
def test_the_command_keeps_the_settings_that_are_given(command, words, expected):
    status, _, _ = command("train", *words, "--steps", "1", "--out", "run")
    assert status == 0
    assert expected.items() <= recorded().items()


def test_a_config_file_needs_no_algorithm_and_a_lone_word_replaces_its_env(command):
    Path("mine.toml").write_text('env = "CartPole-v1"\nsteps = 1')
    assert command("train", "Pendulum-v1", "--config", "mine.toml", "--out", "run")[0] == 0
    assert (recorded()["algorithm"], recorded()["env"]) == ("geppo", "Pendulum-v1")
    assert "<h1>GePPO on" in Path("run/report.html").read_text()


def test_another_algorithms_setting_is_refused_with_its_owner(command):
    status, _, errors = command("train", "CartPole-v1", "--workers", "2")
    assert status == 2
    assert "It belongs to A3C" in errors


def test_seeds_make_the_choice_in_their_own_processes(command):
    assert command("train", "CartPole-v1", "--steps", "1", "--seeds", "1", "--out", "runs")[0] == 0
    assert recorded("runs/seed-1")["algorithm"] == "geppo"


def test_settings_in_an_earlier_format_have_no_floor_under_the_deviation(command):
    upslope.train("Pendulum-v1", upslope.PPO(std_floor=0), steps=1, out="earlier")
    assert recorded("earlier")["format"] == 1
    assert not {"std_floor", "exploration"} & recorded("earlier").keys()
    assert command("train", "--config", "earlier/settings.toml", "--out", "again")[0] == 0
    assert recorded("again") == recorded("earlier")

    upslope.train("Pendulum-v1", upslope.PPO(), steps=1, out="run")
    assert (recorded()["format"], recorded()["std_floor"]) == (4, 0.2)


@pytest.mark.long
def test_a_study_tunes_the_algorithm_that_a_run_would_take(command):
    little = ["--steps=600", "--trials=2", "--confirm=2", "--jobs=1", "--eval-episodes=2"]
    assert command("tune", "CartPole-v1", *little, "--out", "study")[0] == 0
    assert tomllib.loads(Path("study/best.toml").read_text())["algorithm"] == "geppo"
