"""What the copies of an env share, with each other and with the script."""

import os
import random
import sys
import tomllib
from collections import OrderedDict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from homemade import Walk
from scipy import stats

import upslope
from upslope.errors import RunError, TrainingWarning

TINY = upslope.PPO(envs=2, horizon=4)


class Paying(Walk):
    """It uses up its options."""

    def __init__(self, config, prices, start, shared=None):
        self.price = config["inner"].pop("price", 0) + prices.pop()
        start += 1
        self.price += start[0]
        self.shared = shared

    def step(self, action):
        bonus = self.shared.bonus if self.shared else 0
        return np.zeros(1), self.price + bonus, True, False, {}


def options():
    return {"config": OrderedDict(inner={"price": 100}), "prices": [1, 20], "start": np.zeros(1)}


@pytest.mark.parametrize("by_id", [False, True])
def test_each_copy_gets_the_options_as_they_were_given(by_id, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Paying-v0", Paying, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    env, given = spec.id if by_id else Paying, options()
    assert upslope.train(env, TINY, steps=8, env_options=given).metrics[-1]["return"] == 121
    assert upslope.evaluate("random", env, episodes=5, env_options=given).returns == [121] * 5
    np.testing.assert_equal(given, options())


def test_a_script_steers_through_an_object_and_is_told_that_a_dict_would_not_do():
    given = options() | {"shared": SimpleNamespace(bonus=0)}
    train = partial(upslope.train, Paying, TINY, steps=80, env_options=given)
    rows = train(on_update=lambda _: setattr(given["shared"], "bonus", 5)).metrics
    assert rows[-1]["return"] == 126
    with pytest.raises(RunError, match=r"option config was changed.*SimpleNamespace"):
        train(on_update=lambda _: given["config"]["inner"].update(price=1))


LEVEL, LEVELS = 0, {"now": 0}


class ReadsConstant(Walk):
    def noise(self):
        return self.np_random.random() + LEVEL


class ReadsDict(Walk):
    def noise(self):
        return LEVELS["now"]


class Counts(Walk):
    steps = 0

    def noise(self):
        Counts.steps += 1
        return 0.5


class ReadsEnviron(Walk):
    def noise(self):
        return float(os.environ.get("LEVEL", 0))


class DrawsLate(Walk):
    def noise(self):
        return np.random.random() if getattr(self, "time", 0) > 20 else 0.5


class DrawsFromPython(Walk):
    def noise(self):
        return random.random() if getattr(self, "time", 0) > 20 else 0.5


class DrawsThroughLibrary(Walk):
    def noise(self):
        return stats.special_ortho_group(2)._dist.rvs(2)[0, 0]


def harder(row):
    global LEVEL
    LEVEL = 0


def recorded_workers(env, monkeypatch, **arguments):
    """Whatever the env's speed, workers would pay."""

    def best_count(seconds, *_):
        return 2 if seconds else 0

    monkeypatch.setattr("upslope.run.env_worker_count.best_count", best_count)
    upslope.train(env, TINY, steps=1, out="run", **arguments)
    return tomllib.loads(Path("run/settings.toml").read_text())["env_workers"]


@pytest.mark.parametrize(
    ("env", "on_update"),
    [
        (ReadsConstant, harder),
        (ReadsEnviron, harder),
        (ReadsDict, None),
        (Counts, None),
        (DrawsLate, None),
        (DrawsFromPython, None),
        (DrawsThroughLibrary, None),
        (partial(lambda shared: Walk(), SimpleNamespace()), None),
    ],
)
def test_auto_starts_no_workers_that_could_change_the_run(env, on_update, monkeypatch):
    assert recorded_workers(env, monkeypatch, on_update=on_update) == 0


def test_auto_starts_workers_for_an_env_that_shares_nothing(monkeypatch):
    assert recorded_workers(ReadsConstant, monkeypatch) == 2


def test_auto_starts_no_workers_that_would_miss_what_the_script_has_set(monkeypatch):
    Path("settable.py").write_text(
        "import tiny_envs\nLENGTH = 3\ndef make(): return tiny_envs.Ladder(length=LENGTH)"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "settable", raising=False)
    __import__("settable").LENGTH = 2
    assert recorded_workers("settable:make", monkeypatch) == 0


@pytest.mark.long
def test_a_script_that_steers_envs_in_the_workers_it_asked_for_is_told():
    shared = SimpleNamespace(bonus=0)
    with pytest.warns(TrainingWarning, match=r"shared\.bonus has changed here") as heard:
        upslope.train(
            Paying,
            TINY.replace(env_workers=2),
            steps=24,
            env_options=options() | {"shared": shared},
            on_update=lambda row: setattr(shared, "bonus", row["step"]),
        )
    assert sum("has changed here" in str(warning.message) for warning in heard) == 1
