"""Wrappers by name and as objects, in every command."""

import json
import re
import shlex
import tomllib
import warnings
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import tiny_envs
from folders import outcome, stopped, weights
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from gymnasium.wrappers import FlattenObservation, TimeLimit, TransformReward
from mixed_envs import Shop
from tiny_envs import MODES, Ladder, Spaces, vectorized

import upslope
from upslope.envs.wrapping import wrapped
from upslope.errors import TrainingWarning
from upslope.wrappers import DropUnsupported

SMALL = upslope.PPO(envs=2, horizon=8, epochs=1, hidden=(8,))
QUICK = "--steps=64", "--envs=2", "--horizon=16"

WRAPPERS = """
import gymnasium
from gymnasium.wrappers import TransformReward

def doubled(env):
    return TransformReward(env, lambda reward: 2 * reward)

class PlusOne(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + 1

class Counting(gymnasium.RewardWrapper):
    count = 0

    def reward(self, reward):
        self.count += 1
        return reward + self.count % 5

def picky(env):
    assert env is None

def forgetful(env):
    pass
"""
LADDER = "tiny_envs:Ladder"
BOTH = "--wrapper", "w.py:doubled", "--wrapper", "w.py:PlusOne"
"""The ladder pays 0, 1 and 2. So it pays 9 in these two, and 12 if they are swapped."""


@pytest.fixture(autouse=True)
def wrappers_file(scratch_folder):
    Path("w.py").write_text(WRAPPERS)


@pytest.fixture
def result(command):
    def result(*words):
        status, out, err = command(*words, "--json")
        assert status == 0, err
        return json.loads(out)

    return result


def test_they_apply_in_order_and_every_command_finds_them_again(result, monkeypatch):
    trained = result("train", "ppo", LADDER, *BOTH, *QUICK, "--eval-every=32", "--out=run")
    assert (trained["return"], trained["eval_return"]) == (9, 9)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert result("eval", "../run")["mean"] == 9
    assert result("eval", "../run", "--wrapper=None")["mean"] == 3
    assert result("eval", "../run", "--wrapper=../w.py:doubled")["mean"] == 6
    assert result("resume", "../run", "--steps=128")["return"] == 9
    assert result("train", "--config=../run/settings.toml")["return"] == 9
    assert result("train", "--config=../run/settings.toml", "--wrapper=none")["return"] == 3
    assert "w.py:PlusOne" in Path("../run/report.html").read_text()


def test_check_takes_a_run_and_gives_a_command_with_its_wrappers(result, command):
    result("train", "ppo", "tiny_envs:Match", *BOTH, *QUICK, "--out=run")
    report = result("check", "run", "--no-train")
    assert 1.3 < report["scores"]["random"] < 2
    text = command("check", "run", "--no-train")[1]
    assert re.findall(r"--wrapper \S*w\.py:(\w+)", text) == ["doubled", "PlusOne"]


@pytest.mark.parametrize("value", ['["w.py:doubled"]', '" w.py:doubled "'])
def test_a_config_file_names_them(result, value):
    Path("config.toml").write_text(f"Wrappers = {value}")
    assert result("train", "ppo", LADDER, "--config=config.toml", *QUICK)["return"] == 6


def test_seeds_side_by_side_get_them(result):
    result(
        "train",
        "ppo",
        f"{tiny_envs.__file__}:Ladder",
        *BOTH,
        *QUICK,
        "--seeds",
        "1",
        "2",
        "--out=runs",
    )
    assert result("eval", "runs/seed-2")["mean"] == 9


@pytest.mark.parametrize("algorithm", [SMALL.replace(env_workers=2), upslope.A3C(envs=2)])
def test_workers_get_names_and_objects(algorithm, no_worker_is_left):
    wrappers = ["w.py:PlusOne", lambda env: TransformReward(env, lambda reward: 2 * reward)]
    run = upslope.train(Ladder, algorithm, steps=64, wrappers=wrappers)
    assert run.metrics[-1]["return"] == 12
    assert upslope.evaluate(run.policy, Ladder, episodes=1, wrappers=wrappers).mean == 12


def test_a_gif_shows_the_wrapped_env(result):
    result(
        "train",
        "ppo",
        "FrozenLake-v1",
        "--wrapper=gymnasium.wrappers:FlattenObservation",
        "--recurrent",
        *QUICK,
        "--out=run",
    )
    assert result("eval", "run", "--episodes=1", "--gif=run/play.gif")["gif"]


def test_a_wrappers_state_resumes_exactly_and_a_change_is_told(saving_envs):
    stopped("CartPole-v1", SMALL, 100, steps=300, wrappers=["w.py:Counting"])
    upslope.resume("run")
    assert outcome("run") == outcome("whole")
    Path("w.py").write_text(WRAPPERS + "GAIN = 2")
    with pytest.warns(UserWarning, match="the env's code has changed"):
        upslope.resume("run", steps=400)
    with pytest.warns(UserWarning, match="the wrappers were Counting, and are now none"):
        upslope.resume("whole", steps=400, wrappers=[])


def test_an_object_is_recorded_by_name_where_it_has_one(command):
    limited = partial(TimeLimit, max_episode_steps=2)
    upslope.train(LADDER, SMALL, steps=16, wrappers=[FlattenObservation, limited], out="run")
    named, unnamed = tomllib.loads(Path("run/settings.toml").read_text())["wrappers"]
    assert (named.endswith(":FlattenObservation"), unnamed) == (True, "(a Python object)")
    for words in ["eval", "run"], ["resume", "run"], ["check", "run"]:
        status, _, err = command(*words)
        assert (status, "--wrapper" in err) == (2, True)
    run = upslope.resume("run", steps=64, wrappers=[FlattenObservation, limited])
    assert run.metrics[-1]["return"] == 1
    with pytest.raises(upslope.Error, match=r"trained with the wrappers .*FlattenObservation"):
        upslope.evaluate(run.policy, LADDER, episodes=1)


def test_a_policy_file_alone_never_imports_them(result, command):
    result("train", "ppo", "CartPole-v1", *BOTH, *QUICK, "--out=run")
    Path("w.py").write_text("open('imported', 'w').close()" + WRAPPERS)
    upslope.load("run")
    status, _, err = command("eval", "run/policy.safetensors")
    assert (status, Path("imported").exists()) == (2, False)
    flags = shlex.split(err.partition("code, add ")[2])
    assert result("eval", "run/policy.safetensors", *flags) == result("eval", "run")


class Old(gymnasium.Env):
    observation_space, action_space = Discrete(2), Discrete(2)

    def reset(self):
        return 0

    def step(self, action):
        return 1, 1.0, True, {}


class Duck:
    observation_space, action_space = Discrete(2), Discrete(2)
    reset, step = Old.reset, Old.step


@pytest.mark.parametrize("env", [Old, Duck])
@pytest.mark.parametrize("wrapper", ["w.py:PlusOne", "w.py:doubled"])
def test_gymnasiums_wrappers_fit_an_env_in_the_old_style(env, wrapper):
    assert upslope.train(env, SMALL, steps=16, wrappers=[wrapper]).metrics[-1]["return"] == 2


def test_a_vector_env_takes_a_vector_wrapper():
    clipped = partial(gymnasium.wrappers.vector.ClipReward, max_reward=1)
    run = upslope.train(vectorized(Ladder, MODES[1], 2), SMALL, steps=16, wrappers=[clipped])
    assert run.metrics[-1]["return"] == 2


@pytest.mark.parametrize(
    ("env", "wrapper", "words"),
    [
        (Ladder, "ClipAction", "as in gymnasium.wrappers:ClipAction"),
        (Ladder, "w.py:Plusone", "Did you mean 'PlusOne'"),
        (Ladder, "gymnasium.wrappers:TimeLimit", "max_episode_steps.*name a function"),
        (Ladder, "gymnasium.wrappers:TimeLimit(5)", "has arguments.*name a function"),
        (Ladder, "w.py:forgetful", "forgetful returned no env"),
        (Ladder, "gymnasium.wrappers:ClipAction", "ClipAction failed on Ladder"),
        (Ladder, "gymnasium.wrappers.vector:ClipAction", "wraps a vector env"),
        (vectorized(Ladder, MODES[1], 2), "w.py:PlusOne", "wraps a single env"),
        ("ALE/Pong-v5", "w.py:PlusOne", "obs_type=rgb"),
        (Ladder, str, "str returned no env, but .*return it wrapped"),
        (Ladder, "w.py:picky", "AssertionError at `assert env is None`"),
        (Ladder, 3, "should be a list of classes"),
    ],
)
def test_a_wrapper_that_cannot_work_is_refused_before_anything_is_written(env, wrapper, words):
    with pytest.raises(upslope.Error, match=words):
        upslope.train(env, SMALL, wrappers=[wrapper], out="run")
    assert not Path("run").exists()


def talking():
    nested = Tuple([Text(4), Discrete(3)])
    return Spaces(
        Dict([("x", Box(0, 1)), ("mission", Text(9)), ("pair", nested), ("all", Dict(a=Text(2)))])
    )


def test_the_flag_in_the_error_drops_what_is_unsupported(command, result):
    words = "train", "ppo", f"{__name__}:talking", *QUICK, "--out=run"
    status, _, err = command(*words)
    assert (status, "['mission'] is not supported" in err) == (2, True)
    result(*words, *re.search(r"--wrapper \S+", err)[0].split())
    assert result("eval", "run")["mean"] == 1

    env = DropUnsupported(talking())
    assert env.observation_space == Dict([("x", Box(0, 1)), ("pair", Tuple([Discrete(3)]))])
    seen = env.observation({"x": np.ones(1), "mission": "go", "pair": ("a", 2), "all": {"a": "b"}})
    assert seen == {"x": 1, "pair": (2,)}
    with pytest.raises(upslope.Error, match=r"ObservationWrapper\.$"):
        upslope.train(partial(Spaces, Text(3)))


def test_an_ids_copies_are_wrapped_one_by_one():
    by_id, by_hand = (
        upslope.train(env, SMALL, steps=64, wrappers=[FlattenObservation]).policy
        for env in ("CartPole-v1", partial(gymnasium.make, "CartPole-v1"))
    )
    assert weights(by_id) == weights(by_hand)


def test_a_run_that_began_with_a_normalizer_resumes_with_a_warning(monkeypatch):
    wrappers = ["gymnasium.wrappers:NormalizeObservation"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("upslope.envs.lookup.normalizer_fault", lambda _: None)
        upslope.train("Pendulum-v1", SMALL, steps=16, wrappers=wrappers, out="run")
    with pytest.warns(TrainingWarning, match="NormalizeObservation, which keeps its statistics"):
        assert upslope.resume("run", steps=64).metrics[-1]["step"] >= 64


class Bare:
    def __init__(self, env):
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.reset, self.step = env.reset, env.step


@pytest.mark.parametrize(
    ("masks", "hiding"), [("observation", FlattenObservation), ("method", Bare)]
)
def test_a_wrapper_that_hides_the_mask_is_warned_of(masks, hiding):
    with warnings.catch_warnings(action="error"):
        wrapped(Shop(masks), [gymnasium.Wrapper], "Shop")
    with pytest.warns(TrainingWarning, match=f"{hiding.__name__} hides the action mask of Shop"):
        wrapped(Shop(masks), [hiding], "Shop")
