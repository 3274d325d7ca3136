"""An edit to an env's code makes another experiment, and a resume says what it runs."""

import datetime
import json
import shutil
import subprocess
import sys
import tomllib
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest

import upslope
from upslope.envs import imports
from upslope.envs.state.fingerprint import combined, fingerprint, is_same_code

QUICK = ["--envs=2", "--horizon=4", "--steps=16"]
ENV = """
import gymnasium
from prices import PAY

class Shop(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, PAY + 0, True, False, {}

class Other(Shop):
    pass

if __name__ == "__main__":
    print("seed", 1)
"""


@pytest.fixture
def shop(command):
    """Trains as a new process would, which imports the neighbour again."""
    Path("project").mkdir()
    Path("project/env.py").write_text(ENV)
    Path("project/prices.py").write_text("PAY = 1")

    def train(out, *flags):
        forget_imports()
        assert command("train", "ppo", "project/env.py:Shop", *QUICK, "--out", out, *flags)[0] == 0

    yield train
    forget_imports()


def forget_imports():
    sys.modules.pop("prices", None)
    imports._import_file.cache_clear()


def edit(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


def source_of(folder):
    return tomllib.loads(Path(folder, "settings.toml").read_text())["versions"].get("env_source")


@pytest.mark.parametrize("change", [("env.py", "PAY + 0", "PAY + 9"), ("prices.py", "1", "10")])
def test_runs_from_before_and_after_an_edit_are_two_groups(shop, command, change):
    shop("runs/a"), shop("runs/b", "--seed=1")
    edit(f"project/{change[0]}", *change[1:])
    shop("runs/c")
    before, after = json.loads(command("report", "runs", "--json")[1])["groups"]
    assert [(each["seeds"], each["iqm"]) for each in (before, after)] == [([0, 1], 1), ([0], 10)]
    assert after["label"] == f"PPO env_source={source_of('runs/c')}"
    assert "is the code that runs/c was trained with" in after["notes"][-1]


def test_comments_layout_and_the_main_block_are_no_edit(shop):
    shop("a")
    edit("project/env.py", '"seed", 1', '"seed", 2')
    edit("project/env.py", "PAY + 0, True", "(PAY+0),  True")
    Path("project/prices.py").write_text("# é\n\nPAY = 1\n", "utf-8-sig", newline="\r\n")
    shop("b")
    assert source_of("a") == source_of("b") is not None


def test_the_fingerprint_is_of_the_code_that_ran_and_not_of_the_disk(shop):
    shop("a")
    edit("project/prices.py", "1", "10")
    assert upslope.train("project/env.py:Shop", steps=1, out="b").metrics[0]["return"] == 1
    assert source_of("a") == source_of("b")


def test_gymnasiums_and_upslopes_own_envs_have_none():
    for index, env in enumerate(["CartPole-v1", "upslope/Routing-v0"]):
        upslope.train(env, steps=1, out=str(index))
        assert source_of(str(index)) is None


SCRIPT = """
import argparse, dataclasses, gymnasium
from upslope.envs.state.fingerprint import fingerprint

SEED, LR = 1, 0.001
PRICES, TAGS, VISITS = {"apple": 3}, {"a", "b", "c"}, []
SEED_PRICE, CONFIG = 2.5, {"seed": 3, "log": "logs/a", "scale": 11}
options = argparse.Namespace(size=5, out="runs/a")

@dataclasses.dataclass
class Settings:
    folder: str = "saved/a"
    width: int = 13

settings = Settings()

def bonus():
    return 7

class Shop(gymnasium.Env):
    tax, sold = 0.25, 0

    def step(self, action):
        Shop.sold += 1
        VISITS.append(SEED)
        self.extra = SEED_PRICE + CONFIG["scale"] + settings.width
        return PRICES["apple"] * self.tax + bonus() + options.size + len(TAGS)

first = fingerprint(lambda: Shop())
Shop().step(0)
assert fingerprint(lambda: Shop()) == first
print(first)
"""


@pytest.mark.long
def test_in_a_main_script_only_what_the_env_reaches_counts():
    def fingerprint(old="", new=""):
        assert old in SCRIPT
        words = [sys.executable, "-c", SCRIPT.replace(old, new)]
        return subprocess.run(words, capture_output=True, check=True).stdout

    first = fingerprint()
    same = [("1, 0.001", "2, 0.01"), ("/a", "/b"), ('d": 3', 'd": 4'), ("def bonus", "\ndef bonus")]
    values = [
        ('e": 3', 'e": 4'),
        ("0.25", "0.5"),
        ("=5", "=6"),
        ("2.5", "9"),
        ("11", "9"),
        ("13", "9"),
    ]
    for change in same:
        assert fingerprint(*change) == first, change
    for change in [*values, ("n 7", "n 8"), ("] *", "] +")]:
        assert fingerprint(*change) != first, change


def fingerprint_of(source, **values):
    """Of a script's function that returns the expression, given these globals."""
    names = {"__name__": "__main__", **values}
    exec(f"def make(self): self.size = 1; return {source}", names)
    return fingerprint(names["make"])


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("N_SEEDS", 3, 4),
        ("SEEDS", [1, 2], [1, 3]),
        ("PRICE_PER_SEED", 2, 3),
        ("MAZE_SEED", 1, 2),
        ("size", 5, 6),
        ("STOCK", {"seeds": 3, "apples": 1}, {"seeds": 3, "apples": 2}),
        ("PRICES", np.zeros(20_000), np.arange(20_000) // 19_999 * 1.0),
        ("DAYS", range(5), range(6)),
        ("START", datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)),
        ("DATA", Path("a.csv"), Path("b.csv")),
    ],
)
def test_a_constant_counts_whatever_its_name_size_or_type(name, first, second):
    before = fingerprint_of(name, **{name: first})
    after = fingerprint_of(name, **{name: second})
    assert not is_same_code(before, after)
    assert not is_same_code(combined([before, "0"]), combined([after, "0"]))
    assert fingerprint_of(name, **{name: deepcopy(first)}) == before


@pytest.mark.parametrize("name", ["SEED", "env_seed"])
def test_the_runs_seed_does_not_count(name):
    assert fingerprint_of(name, **{name: 1}) == fingerprint_of(name, **{name: 2})


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="It is a fingerprint of bytecode.")
def test_a_fingerprint_that_an_earlier_release_stored_is_of_the_same_code():
    current = fingerprint_of("N_SEEDS * PAY", N_SEEDS=3, PAY=[1, {"a": (2.5,)}])
    assert is_same_code("642a2f13", current)
    assert is_same_code("fa08d4cd", combined([current, "0"]))


def test_resume_says_which_file_it_imports_and_whether_that_has_changed(shop, command):
    file = Path("project/env.py").resolve()
    shop("run"), shop("kept")
    err = command("resume", "run", "--steps=32")[2]
    assert f"The env is imported from {file}. Its code has not changed" in err

    edit(file, "import gymnasium", "import gymnasium, os")
    with pytest.warns(UserWarning, match=r"not exact: the env's code has changed\.$"):
        upslope.resume("run", steps=48)
    upslope.resume("run", steps=64)
    assert "Its code has changed" in command("resume", "kept")[2]
    shop("new")
    assert source_of("run") == f"{source_of('kept')}+{source_of('new')}"


def test_a_copied_project_is_told_of_its_own_file(shop, command, monkeypatch):
    shop("project/runs/a")
    original = Path("project/env.py").resolve()
    shutil.copytree("project", "copy")
    monkeypatch.chdir("copy")
    err = command("resume", "runs/a", "--steps=32")[2]
    assert f"imported from {original}." in err
    assert "add --env env.py:Shop\n" in err
    status, _, err = command("resume", "runs/a", "--steps=48", "--env=env.py:Shop")
    assert (status, f"from {Path.cwd()}/env.py." in err, "--env" in err) == (0, True, False)


def test_another_env_is_reported(shop):
    shop("a")
    with pytest.warns(UserWarning, match=r"not exact: env was .*:Shop, and is now .*:Other\.$"):
        upslope.resume("a", steps=32, env="project/env.py:Other")

    upslope.train("FrozenLake-v1", steps=1, out="b")
    edit("b/settings.toml", '"FrozenLake-v1"', '"gymnasium.envs.toy_text:FrozenLakeEnv"')
    with pytest.warns(UserWarning, match="env was FrozenLake-v1, and is now gymnasium"):
        upslope.resume("b", steps=2000)


def test_an_edited_network_is_reported_too():
    Path("net.py").write_text("from torch import nn\nmake = lambda _: nn.Sequential(nn.Tanh())")
    upslope.train("CartPole-v1", steps=1, network="net.py:make", out="run")
    edit("net.py", "Tanh", "ReLU")
    with pytest.warns(UserWarning, match="the network's code has changed"):
        upslope.resume("run", steps=2000)
