"""State that no replay shows is restored or named all the same, and no secret is stored."""

import argparse
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from folders import outcome, until
from homemade import Walk

import upslope

SMALL = upslope.PPO(envs=2, horizon=8, epochs=1, hidden=(4,), env_workers=0)
STOP, STEPS = 112, 240

often = pytest.mark.parametrize("saving_envs", ["often"], indirect=True)
pytestmark = pytest.mark.usefixtures("saving_envs")


class Long(Walk):
    """Its episodes last 20 steps, so the last rollout before `STOP` holds no reset."""

    pay = 0

    def begin(self):
        pass

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.begin()
        return result

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward + self.pay, False, self.time == 20, {}


def stop(env):
    upslope.train(env, SMALL, steps=STEPS, out="run", on_update=until(STOP))


def assert_resumes_exactly(env):
    upslope.train(env, SMALL, steps=STEPS, out="whole")
    stop(env)
    upslope.resume("run", env=env)
    assert outcome("run") == outcome("whole")


class Spawning(Long):
    def begin(self):
        self.pay = self.np_random.spawn(1)[0].random()


class SpawningFromAChild(Long):
    def begin(self):
        self.child = getattr(self, "child", self.np_random).spawn(2)[1]
        self.pay = self.child.random()


class WithCallback(Long):
    """Each episode makes its function anew, and always the same one."""

    def begin(self):
        self.clock = lambda: self.time


@often
@pytest.mark.parametrize("env", [Spawning, SpawningFromAChild, WithCallback])
def test_spawned_generators_and_remade_functions_resume_exactly(env):
    assert_resumes_exactly(env)


class InClosure(Long):
    def begin(self):
        self.pay = pay = getattr(self, "rule", int)()
        self.rule = lambda: pay + 1


class InCode(Long):
    episodes = 0

    def begin(self):
        self.episodes += 1
        if self.episodes == 1:
            self.rule = lambda: 1
        elif self.episodes == 2:
            self.rule = lambda: 2


@often
@pytest.mark.parametrize("env", [InClosure, InCode])
def test_a_new_lambda_is_named(env):
    stop(env)
    with pytest.warns(UserWarning, match=rf"not exact: {env.__name__}\.rule could not be restored"):
        upslope.resume("run", env=env)


@often
def test_a_method_that_the_env_replaces_is_named():
    def make_class():
        class Replacing(Long):
            def rule(self):
                return 1

            def step(self, action):
                if self.time == 19:
                    type(self).rule = lambda _: 2
                return super().step(action)

        return Replacing

    stop(make_class())
    with pytest.warns(UserWarning, match=r"Replacing\.rule could not be restored"):
        upslope.resume("run", env=make_class())


class Unseeded(Long):
    def __init__(self):
        self.levels = np.random.default_rng().random(9)
        self.started, self.clock = time.time(), time.perf_counter()


def test_what_the_constructor_drew_with_no_seed_is_named_and_a_clock_is_not():
    stop(Unseeded)
    with pytest.warns(UserWarning, match=r"not exact: Unseeded\.levels \([\w ]+\) could not"):
        upslope.resume("run", env=Unseeded)


def test_an_environment_variable_that_the_env_reads_is_named(monkeypatch):
    class Configured(Long):
        def begin(self):
            self.pay = int(os.environ.get("BONUS", "0")) * hasattr(self, "began")
            self.began = True

    stop(Configured)
    monkeypatch.setenv("BONUS", "3")
    with pytest.warns(UserWarning, match=r"os\.environ\['BONUS'\]"):
        upslope.resume("run", env=Configured)


@often
def test_a_setting_that_the_env_never_reads_may_differ():
    arguments = argparse.Namespace(size=3, resume=False)

    class Scripted(Long):
        def begin(self):
            self.pay = arguments.size

    stop(Scripted)
    arguments.resume = True
    assert upslope.resume("run", env=Scripted).metrics[-1]["step"] == STEPS


ACROSS_PROCESSES = """
import sys, gymnasium, upslope

class Words(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.words = {"table": {"north", "south", "east", "west"}, "pairs": [frozenset("abcdef")]}

wrappers = [gymnasium.wrappers.RecordEpisodeStatistics, Words]
if sys.argv[1] == "train":
    settings = upslope.PPO(envs=2, horizon=8, env_workers=0)
    upslope.train("Taxi-v4", settings, steps=32, wrappers=wrappers, out="run")
else:
    upslope.resume("run", steps=64, wrappers=wrappers)
"""


@often
def test_equal_constants_are_equal_in_another_process():
    Path("script.py").write_text(ACROSS_PROCESSES)
    for hash_seed, verb in enumerate(["train", "resume"]):
        variables = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
        words = [sys.executable, "script.py", verb]
        done = subprocess.run(words, env=variables, capture_output=True, text=True, check=True)
        assert "not exact" not in done.stderr


@often
@pytest.mark.parametrize("maxsize", [None, 8])
def test_a_cache_is_named_only_if_it_holds_state(maxsize):
    @functools.lru_cache(maxsize)
    def tally():
        return {"episodes": 0}

    @functools.lru_cache(maxsize)
    def level(number):
        return np.random.random() + number

    @functools.lru_cache(maxsize)
    def squares(count):
        return np.arange(count) ** 2

    class Caching(Long):
        def begin(self):
            tally()["episodes"] += 1
            self.pay = level(0) + squares(tally()["episodes"]).sum()

    stop(Caching)
    with pytest.warns(UserWarning, match="not exact") as caught:
        upslope.resume("run", env=Caching)
    named = str(caught[0].message).partition("not exact: ")[2].partition(" could not")[0]
    assert sorted(named.split(", ")) == ["the cache of level", "the cache of tally"]


KEY = "Zq81-hunter-Lm42"


def stored_bytes():
    return b"".join(file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


class WithKey(Long):
    def __init__(self):
        self.config = {"service": {"api_key": os.environ["SHOP_API_KEY"]}, "level": 0}

    def begin(self):
        self.config["level"] += 1
        self.pay = self.config["level"]
        self.used = [self.config["service"]["api_key"]] * self.pay

    def step(self, action):
        assert self.used[0] == self.config["service"]["api_key"] == os.environ["SHOP_API_KEY"]
        return super().step(action)


@often
def test_a_key_among_state_is_not_stored_and_comes_from_the_constructor(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)
    upslope.train(WithKey, SMALL, steps=STEPS, out="whole")
    stop(WithKey)
    assert KEY.encode() not in stored_bytes()
    monkeypatch.setenv("SHOP_API_KEY", "Another-Key-77")
    upslope.resume("run", env=WithKey)
    assert outcome("run") == outcome("whole")


class LoggingIn(Long):
    logins = 0

    def begin(self):
        self.logins += 1
        self.access_token = f"{KEY}-{self.logins}"
        self.headers = {"Authorization": f"Basic {KEY[::-1]}{self.logins}"}


@often
def test_a_token_from_training_is_named_and_not_stored():
    stop(LoggingIn)
    assert KEY.encode() not in stored_bytes()
    assert KEY[::-1].encode() not in stored_bytes()
    with pytest.warns(UserWarning, match=r"LoggingIn\.access_token, LoggingIn\.headers could not"):
        upslope.resume("run", env=LoggingIn)


class WordGame(Long):
    def begin(self):
        self.secret = str(self.np_random.choice(["elephant", "giraffe", "monkey"]))

    def step(self, action):
        self.pay = len(self.secret)
        return super().step(action)


@often
def test_a_games_secret_word_is_state():
    assert_resumes_exactly(WordGame)
