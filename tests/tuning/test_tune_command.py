"""`upslope tune`, with real training."""

import json
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest
from folders import contents, invented
from processes import launched

from upslope.config.file import read_config

TRADEOFF = "measured_envs:Tradeoff"
QUICK = ["--steps=600", "--envs=4", "--horizon=10", "--eval-episodes=2", "--confirm=2", "--jobs=1"]


@pytest.mark.long
def test_it_beats_poor_defaults_by_a_metric_and_train_takes_the_result(command):
    """With so low a rate the policy stays as it began. A huge one diverges."""
    Path("own.py").write_text(
        "from measured_envs import Tradeoff\n"
        "from gymnasium.spaces import Box\n"
        "class Own(Tradeoff):\n"
        "    action_space = Box(0, 1, ())\n"
    )
    words = ["tune", "ppo", "own.py:Own", *QUICK, "--lr=1e-9", "--out", out := "a {b}?%41#"]
    words += ["--search", "lr=1e-2,1e30", "--metric", "-info/safe", "--json"]
    status, text, err = command(*words, "--trials=6")
    result = json.loads(text)
    assert (status, result["better"], result["best"]["settings"]) == (0, True, {"lr": 0.01})
    assert result["trials"][0]["score"] == pytest.approx(0.5, abs=0.05)
    assert 0 <= result["best"]["score"] < 0.3
    assert result["confirmation"]["difference"] < 0
    failed = [trial for trial in result["trials"] if trial["state"] == "failed"]
    assert {trial["settings"]["lr"] for trial in failed} == {1e30}
    assert "Trials 6/6" in err
    assert {path.name for path in Path().iterdir()} == {"own.py", out}

    assert command("train", "--config", result["config"], "--out=run")[0] == 0
    settings = read_config(Path("run/settings.toml"))
    assert [settings[name] for name in ("lr", "envs", "metric")] == [0.01, 4, "-info/safe"]

    assert json.loads(command(*words, "--trials=6")[1]) == result
    before = contents(out)
    assert "steps was 600, and is now 700" in command(*words, "--steps=700")[2]
    assert "Leave --storage out" in command(*words, "--storage=sqlite:///other.db")[2]
    Path("own.py").write_text(Path("own.py").read_text() + "    length = 3\n")
    assert "the env's code has changed" in command(*words)[2]
    assert contents(out) == before


@pytest.mark.long
def test_ctrl_c_and_kill_lose_no_trial_that_had_ended(command):
    words = ["tune", "ppo", TRADEOFF, *QUICK, "--steps=2000", "--trials=9", "--out=study"]
    told = []
    for number, status in (signal.SIGINT, 130), (signal.SIGKILL, -9):
        with launched("-m", "upslope", *words) as process:
            lines = (line for line in process.stderr if line.startswith("Trial "))
            told += [next(lines), next(lines)]
            children = psutil.Process(process.pid).children(recursive=True)
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
            rest = process.stderr.read()  # It ends once the workers have gone too.
            assert (process.wait(), "Traceback" in rest, bool(children)) == (status, False, True)
        assert "has not finished" in Path("study/report.html").read_text()
    status, text, err = command(*words, "--json")
    trials = json.loads(text)["trials"]
    assert (status, len(trials), "Going on with" in err) == (0, 9, True)
    assert len({line[:8] for line in told} & {f"Trial {each['number']}," for each in trials}) == 4
    assert len({str(trial["settings"]) for trial in trials}) == 9


@pytest.mark.long
def test_equal_commands_share_a_study_through_a_database(command):
    words = ["tune", "a2c", TRADEOFF, *QUICK, "--storage=sqlite:///shared.db", "--json"]
    first = json.loads(command(*words, "--trials=2", "--out=a")[1])["trials"]
    second = json.loads(command(*words, "--trials=3", "--out=b")[1])["trials"]
    assert (len(second), second[:2], list(Path().glob("*/*.db"))) == (3, first, [])
    assert "Give the same --storage" in command(*words[:-2], "--out=a")[2]


@pytest.mark.parametrize(
    "words",
    [
        ["--storage", "postgresql://me:hunter2@127.0.0.1:{port}/db"],
        ["--storage", "postgresql://me@127.0.0.1:{port}/db?password=hunter2"],
        ["--storage", "postgresql://me:x@hunter2@127.0.0.1:{port}/db"],
        ["--storage", "postgresql://me:x@y/hunter2@127.0.0.1:{port}/db"],
        ["--storage", "postgresql://me:hunter2/db"],
        ["--storage", "postgress://me:hunter2@127.0.0.1:{port}/db"],
        ["--storage", "me:hunter2@127.0.0.1"],
        ["--storage", "sqlite://me:hunter2@/nowhere/study.db"],
        ["postgresql://me:hunter2@127.0.0.1:{port}/db"],
        ["127.0.0.1:{port}/db?password=hunter2"],
        ["127.0.0.1:{port}/db?password=x,hunter2"],
        ["--search", "postgresql://me:hunter2@127.0.0.1:{port}/db"],
    ],
)
def test_a_password_is_never_repeated(words, command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # Ours, and it does not listen.
        words = [word.format(port=closed.getsockname()[1]) for word in words]
        status, out, err = command("tune", "ppo", TRADEOFF, "--out=study", *words)
    assert (status, "hunter2" in out + err, list(Path().iterdir())) == (2, False, [])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--metric=info/rsk"], "Did you mean 'info/risk'"),
        (["--metric=entropy"], "which have no entropy"),
        (["--trials=0"], "trials cannot be '0'"),
        (["--trials=1e6"], "10000"),
        (["--confirm=1"], "confirm cannot be"),
        (["--env-option=nois=1"], "nois"),
        (["--out=run"], "holds a run"),
        (["--out=run/settings.toml"], "cannot hold a study"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(words, message, command):
    invented("run", [1.0])
    before = sorted(Path().rglob("*"))
    status, _, err = command("tune", "ppo", TRADEOFF, "--out=study", *words)
    assert (status, message in err, sorted(Path().rglob("*"))) == (2, True, before)
