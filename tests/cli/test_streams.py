"""The command as a process, with streams that fail and with little memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from folders import rows_in

import upslope

CHATTY = """
import os
import gymnasium

def make():
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformReward(env, announce)

def announce(reward):
    print("paid ±", reward, flush=True)
    return reward

def native():
    return gymnasium.wrappers.TransformReward(make(), lambda _: os.write(2, b"!"))
"""
SHORT = ["--steps=64", "--envs=2", "--horizon=16", "--out=run"]


def shell(line, *words, **streams):
    """Runs a shell's line, in which "$@" is the command."""
    command = ["sh", "-c", line, "sh", sys.executable, "-m", "upslope", *words]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    variables = {**os.environ, "PYTHONUNBUFFERED": ""}
    return subprocess.run(command, text=True, env=variables, check=False, timeout=120, **streams)


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("word", ["explain", "--version"])
def test_a_reader_that_has_left_is_no_error_and_a_full_disk_is_no_verdict(word, closed_pipe):
    left = shell('"$@"', word, stdout=closed_pipe)
    assert (left.returncode, left.stderr) == (0, "")
    full = shell('"$@" >/dev/full', word)
    [line] = full.stderr.splitlines()
    assert (full.returncode, line.endswith("No space left on device.")) == (4, True)


def test_a_refusal_keeps_its_status_where_it_cannot_be_printed():
    assert shell('"$@" 2>/dev/full', "train", "--no-such-flag").returncode == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_an_env_that_prints_into_a_closed_pipe_trains_to_the_end(closed_pipe, workers):
    Path("chatty.py").write_text(CHATTY, encoding="utf-8")
    words = ["train", "ppo", "chatty.py:make", *SHORT, f"--env-workers={workers}", "--json"]
    result = shell('"$@"', *words, stderr=closed_pipe)
    assert (result.returncode, json.loads(result.stdout)["step"]) == (0, 64)


def test_no_file_takes_the_place_of_a_closed_stream():
    Path("chatty.py").write_text(CHATTY, encoding="utf-8")
    result = shell('"$@" >&- 2>&-', "train", "ppo", "chatty.py:native", *SHORT)
    assert result.returncode == 0
    assert [row["step"] for row in rows_in("run")] == [32, 64]
    assert Path("run/.lock").read_bytes().count(b"!") == 0


def test_what_the_encoding_lacks_is_spelled_out():
    upslope.train("CartPole-v1", steps=1, out="run")
    result = shell('PYTHONIOENCODING=ascii "$@"', "eval", "run", "--episodes=5")
    assert (result.returncode, " \\xb1 " in result.stdout) == (0, True)


def test_a_config_may_come_through_a_pipe_but_not_without_end():
    result = shell(
        'echo "seed = 7" | "$@"', "train", "ppo", "CartPole-v1", *SHORT, "--config=/dev/stdin"
    )
    assert result.returncode == 0
    assert "seed = 7" in Path("run/settings.toml").read_text()
    endless = shell('ulimit -v 2000000; "$@"', "train", "--config=/dev/zero")
    assert (endless.returncode, "too large for a config file" in endless.stderr) == (2, True)


@pytest.mark.parametrize("limit", ["-v", "-d"])
def test_a_network_beyond_the_processs_limit_is_refused(limit):
    line = f'ulimit {limit} 1500000; OMP_NUM_THREADS=1 "$@"'
    result = shell(line, "train", "ppo", "CartPole-v1", "--hidden", "4000", "4000", *SHORT)
    assert (result.returncode, "ulimit leaves this process 1." in result.stderr) == (2, True)
    assert not Path("run").exists()


def test_a_library_that_does_not_fit_gets_one_line():
    line = 'ulimit -v 300000; OMP_NUM_THREADS=1 "$@"'
    result = shell(line, "train", "ppo", "CartPole-v1", "--backend=autograd", *SHORT)
    assert (result.returncode, "Traceback" in result.stderr) == (4, False)
    assert result.stderr.splitlines()[-1].startswith("error: The memory ran out")
