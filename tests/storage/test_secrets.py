"""A key or a password in an env option reaches no file and no message."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from folders import contents, outcome, until

import upslope
from upslope.credentials import SECRET, redacted
from upslope.errors import InputError

ENV = """
import tiny_envs
def make(api_key, db="", n_tokens=1, fail_at=None):
    assert api_key == "MADEUPKEY123", "The key is wrong."
    env = tiny_envs.Ladder(length=n_tokens)
    if fail_at:
        env.step = lambda action: {}[f"no reply from {db} for {api_key}"]
    return env
"""
OPTIONS = {
    "api_key": "MADEUPKEY123",
    "db": "postgresql://me:MADEUPPASS@db.invalid/x",
    "n_tokens": 5,
}
FLAGS = [f"--env-option={name}={value}" for name, value in OPTIONS.items()]
QUICK = ["--envs=2", "--horizon=8", "--steps=64"]


@pytest.fixture(autouse=True)
def market(scratch_folder):
    Path("market.py").write_text(ENV)


def leaks(folder, *texts):
    files = [path for path, content in contents(folder).items() if b"MADEUP" in content]
    return files + [text for text in texts if "MADEUP" in text]


@pytest.mark.parametrize(
    ("options", "recorded"),
    [
        ({"password": 123456, "apiKey": "abc"}, {"password": SECRET, "apiKey": SECRET}),
        ({"hf_token": "x9Y2k7Q1", "KEY": "A1B2C3D4"}, {"hf_token": SECRET, "KEY": SECRET}),
        ({"auth": ("me", "pw")}, {"auth": (SECRET, SECRET)}),
        ({"c": [{"X-API-Key": "k", "size": 3}]}, {"c": [{"X-API-Key": SECRET, "size": 3}]}),
        ({"url": "redis://:p@ss/w@host/0"}, {"url": f"redis://:{SECRET}@host/0"}),
        ({"url": f"pg://me:{'p' * 2000}@host"}, {"url": f"pg://me:{SECRET}@host"}),
        ({"url": "https://h/q?apikey=K&x=1"}, {"url": f"https://h/q?apikey={SECRET}&x=1"}),
        ({"dsn": "host=h password=pw user=u"}, {"dsn": f"host=h password={SECRET} user=u"}),
        (
            {"APCA_API_KEY_ID": "K", "appid": "9f8e7d6c"},
            {"APCA_API_KEY_ID": SECRET, "appid": SECRET},
        ),
        ({"headers": [("X-Api-Key", "k")]}, {"headers": [("X-Api-Key", SECRET)]}),
        ({"args": ["--password", "k", "-v"]}, {"args": ["--password", SECRET, "-v"]}),
        ({"url": "https://h/api/webhooks/1/k"}, {"url": f"https://h/api/webhooks/{SECRET}"}),
        ({"header": "Bearer abcd1234efgh"}, {"header": f"Bearer {SECRET}"}),
    ],
)
def test_a_secret_is_found_by_its_name_or_its_form(options, recorded):
    assert redacted(options) == recorded == redacted(recorded)


def test_ordinary_options_are_no_secrets():
    options = {
        "n_tokens": 5,
        "max_tokens": 4096,
        "eos_token": 50256,
        "pad_token": "<pad>",
        "tokenizer": "gpt2",
        "obs_key": "desired_goal",
        "obs_keys": ["robot0_eef_pos", "object-state"],
        "key": "Close",
        "token": "WETH-USDC",
        "tokens": ["BTC", "eth"],
        "dataset_key": "BTCUSDT_1h",
        "s3_key": "prices/2020/aapl.csv",
        "columns": ["token", "price"],
        "has_key": True,
        "key_color": "red",
        "monkey": "A1B2C3",
        "secret": 7,
        "api_key": "",
        "password_file": "/run/password",
        "compass": "north",
        "url": "http://localhost:8080/a?b=c",
    }
    assert redacted(options) == options


def test_a_run_stores_none_and_asks_for_it_again(command):
    _, out, err = command("train", "ppo", "market.py:make", *QUICK, *FLAGS, "--out=run")
    assert leaks("run", out, err) == []
    assert "n_tokens = 5" in Path("run/settings.toml").read_text()
    [suggested] = [line for line in out.splitlines() if line.startswith("To score it")]
    for words in (
        shlex.split(suggested)[4:],
        ["eval", "run"],
        ["resume", "run"],
        ["check", "run"],
        ["train", "--config=run/settings.toml"],
    ):
        status, _, err = command(*words)
        assert (status, "--env-option api_key=..." in err) == (2, True)
    status, out, err = command("eval", "run", "--baseline=random", *FLAGS[:2])
    assert (status, leaks("run", out, err)) == (0, [])
    assert Path("run/baselines.json").exists()


def test_a_resume_that_is_given_the_secret_is_exact():
    arguments = {"steps": 64, "env_options": OPTIONS}
    settings = upslope.PPO(envs=2, horizon=8)
    upslope.train("market.py:make", settings, out="whole", **arguments)
    upslope.train("market.py:make", settings, out="run", on_update=until(32), **arguments)
    with pytest.raises(InputError, match="never stored"):
        upslope.resume("run")
    upslope.resume("run", env_options=OPTIONS).policy.save("run/saved.safetensors")
    assert (outcome("run"), leaks("run")) == (outcome("whole"), [])


def test_an_envs_error_does_not_pass_it_on(command):
    flags = [*FLAGS, "--env-option=fail_at=1"]
    status, out, err = command("train", "ppo", "market.py:make", *QUICK, *flags, "--out=run")
    assert (status, "no reply from" in err, leaks("run", out, err)) == (1, True, [])
    _, out, err = command("check", "market.py:make", *flags, "--no-train", "--json")
    assert ("no reply from" in out, leaks("run", out, err)) == (True, [])


def test_seeds_get_it_and_store_none(command, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "helpers"))
    words = "train", "ppo", "market.py:make", *QUICK, *FLAGS, "--seeds", "1", "--out=runs"
    status, out, err = command(*words)
    assert (status, leaks("runs", out, err)) == (0, [])


def test_a_study_stores_none(command):
    words = "tune", "ppo", "market.py:make", *QUICK, *FLAGS, "--trials=1", "--out=study", "--json"
    status, out, err = command(*words)
    assert (status, leaks("study", out, err)) == (0, [])
    assert json.loads(command(*words)[1])["trials"] == json.loads(out)["trials"]


def test_a_secret_that_an_earlier_release_stored_stays_out_of_the_page(command):
    upslope.train("market.py:make", steps=1, env_options=OPTIONS, out="run")
    settings = Path("run/settings.toml")
    settings.write_text(settings.read_text().replace(SECRET, "MADEUPKEY123"))
    assert command("report", "run")[0] == 0
    assert leaks("run") == [settings]
    assert command("resume", "run", "--steps=2048")[0] == 0
    assert leaks("run") == []


def test_an_option_may_be_a_list_of_arrays():
    prices = [np.arange(3.0), np.arange(4.0)]
    assert redacted({"prices": prices})["prices"] is prices
