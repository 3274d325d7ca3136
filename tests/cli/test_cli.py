import json
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import upslope
from upslope.cli.main import main

QUICK = ["--steps", "64", "--envs", "2", "--horizon", "16"]
COMMAND = [sys.executable, "-m", "upslope"]

OWN_ENV = """
import gymnasium
from neighbour import PAY

class Chatty(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, bonus=0, complaint=None):
        print("hello from the env")
        self.bonus, self.complaint = bonus, complaint

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if self.complaint:
            raise RuntimeError(self.complaint)
        return 0, PAY + self.bonus, True, False, {}
"""


@pytest.fixture
def own_env():
    Path("my énvs").mkdir()
    Path("my énvs/neighbour.py").write_text("PAY = 7")
    Path("my énvs/own.py").write_text(OWN_ENV, encoding="utf-8-sig", newline="\r\n")
    return "my énvs/own.py:Chatty"


def settings_of(folder):
    return tomllib.loads(Path(folder, "settings.toml").read_text(encoding="utf-8"))


def test_train_makes_a_fresh_folder_and_eval_scores_it(command):
    for number in 1, 2:
        status, out, err = command("train", "PpO", *QUICK, "CartPole-v1")
        assert status == 0
        assert f"fused learner, into runs/ppo-CartPole-v1-{number}" in err
        assert f"upslope eval runs/ppo-CartPole-v1-{number}" in out

    expected = upslope.evaluate(
        upslope.load("runs/ppo-CartPole-v1-1"), "CartPole-v1", episodes=10, seed=4
    )
    for path in "runs/ppo-CartPole-v1-1", "runs/ppo-CartPole-v1-2/policy.safetensors":
        status, out, _ = command("eval", path, "--episodes", "1e1", "--seed", "4", "--json")
        assert (status, json.loads(out)) == (0, vars(expected))


def test_flags_and_arguments_override_the_config(command):
    Path("c.toml").write_text(
        'algorithm = "ppo"\nenv = "Acrobot-v1"\nlr = 0.5\ngamma = 0.5\nnormalize_rewards = true\n'
        "[env_options]\ng = 1.0\nmax_episode_steps = 9"
    )
    flags = [
        "--lr",
        "1e-4",
        "--hidden",
        "8",
        "4",
        "--no-normalize-rewards",
        "--env-option",
        "g=2.5",
    ]
    command("train", "a2c", "Pendulum-v1", "--config", "c.toml", "--out", "run", *QUICK, *flags)
    expected = {
        "algorithm": "a2c",
        "env": "Pendulum-v1",
        "lr": 1e-4,
        "gamma": 0.5,
        "hidden": [8, 4],
        "normalize_rewards": False,
        "env_options": {"g": 2.5, "max_episode_steps": 9},
    }
    assert {name: settings_of("run")[name] for name in expected} == expected


def test_env_options_are_read_as_people_type_them(command):
    options = ["is_slippery=FALSE", "map_name=8x8", "desc = ['SF', 'HG']", "max_episode_steps=1_0"]
    flags = [word for option in options for word in ("--env-option", option)]
    command("train", "ppo", "FrozenLake-v1", "--out", "run", *QUICK, *flags)
    assert settings_of("run")["env_options"] == {
        "is_slippery": False,
        "map_name": "8x8",
        "desc": ["SF", "HG"],
        "max_episode_steps": 10,
    }


def test_a_runs_settings_repeat_it_in_another_process():
    algorithm = upslope.REINFORCE(envs=3, horizon=90, baseline=False, lr=1 / 300)
    upslope.train("Pendulum-v1", algorithm, steps=900, seed=5, out="a", env_options={"g": 3.0})
    subprocess.run([*COMMAND, "train", "--config", "a/settings.toml", "--out", "b"], check=True)
    for name in "settings.toml", "policy.safetensors":
        assert Path("a", name).read_bytes() == Path("b", name).read_bytes()


def test_an_env_in_a_file_trains_and_is_found_again(command, own_env, monkeypatch):
    flags = ["--env-option", "bonus=2", "--out", "run", "--json"]
    _, out, err = command("train", "ppo", own_env, *QUICK, *flags)
    assert (json.loads(out)["return"], json.loads(out)["path"]) == (9, "run")
    assert "hello from the env" in err

    status, _, err = command("eval", "run/policy.safetensors")
    assert status == 2
    assert "importing code" in err
    assert "9.00 ± 0.00" in command("eval", "run/policy.safetensors", "--env", own_env)[1]
    monkeypatch.chdir("run")
    assert json.loads(command("eval", ".", "--json")[1])["mean"] == 9
    assert json.loads(command("eval", ".", "--json", "--env-option", "bonus=1")[1])["mean"] == 8


def test_a_tuple_option_is_still_a_tuple_in_eval(command):
    Path("goal.py").write_text(
        "import tiny_envs\nmake = lambda at: tiny_envs.Ladder(length=2 + (at == (3, 0)))"
    )
    command("train", "ppo", "goal.py:make", "--env-option", "at=(3, 0)", "--out", "run", *QUICK)
    assert json.loads(command("eval", "run", "--json")[1])["mean"] == 3


def test_a_module_in_this_folder_can_register_an_id(command):
    Path("registers_an_id.py").write_text(
        "import gymnasium\ngymnasium.register('Rungs-v0', 'tiny_envs:Ladder', kwargs={'length': 4})"
    )
    _, out, _ = command("train", "a2c", "registers_an_id:Rungs-v0", *QUICK, "--json")
    assert json.loads(out)["return"] == 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train ppo CartPole-v2", "Did you mean 'CartPole-v1'?"),
        ("train dqn CartPole-v1", "Choose from reinforce, a2c, a3c, ppo"),
        ("train ppo", "Name an env"),
        ("train", "Name an env"),
        ("train ppo CartPole-v1 --gama 0.9", "Did you mean '--gamma'?"),
        ("train ppo CartPole-v1 --target_kl=1", "Did you mean '--target-kl'?"),
        ("train ppo CartPole-v1 --lr -1e-3", "lr cannot be '-1e-3'"),
        ("train ppo CartPole-v1 --steps 1.5", "steps cannot be"),
        ("train a2c CartPole-v1 --clip 0.1", "belongs to PPO"),
        ("train ppo CartPole-v1 --env-option g", "KEY=VALUE"),
        ("train ppo CartPole-v1 --config none.toml", "none.toml cannot be read"),
        ("train ppo Blackjack-v1 --distribution circular", "does not fit"),
        ("train ppo CartPole-v1 --steps 1.000", "Write 1000, or 1."),
        ("train ppo CartPole-v1 --eval-every 20.000", "Write 20000, or 20."),
        ("train ppo CartPole-v1 --hidden 1,024", "a comma parts two numbers"),
        ("train ppo CartPole-v1 --seeds 1,000", "a comma parts two seeds"),
        ("doctor --updates 1.000 script.py", "with no dot"),
        ("train ppo FrozenLake-v1 --env-option is_slippery=no", "Write is_slippery=false"),
        ("train ppo FrozenLake-v1 --env-option is_slippery=Off", "Write is_slippery=false"),
        ("train ppo FrozenLake-v1 --env-option is_slippery=n", "Write is_slippery=false"),
        ("train ppo FrozenLake-v1 --env-option is_slippery='false'", "Python counts as true"),
        ("train ppo FrozenLake-v1 --env-option desc=null", "Write desc=None"),
        ("train ppo CartPole-v1 --env-option max_episode_steps=1,000", "one number or several"),
        ("train ppo CartPole-v1 --eval-every 9 --eval-episodes 1e12", "eval_episodes cannot be"),
        ("train ppo Pendulum-v1 --env-option g=inf", "its default is the number 10.0"),
        ("train ppo Pendulum-v1 --env-option g=010", "its default is the number 10.0"),
        ("train ppo CartPole-v1 --lr 0,001", "with no comma"),
        ("train ppo CartPole-v1 --epochs 1e12", "epochs cannot be"),
        ("eval nowhere --episodes 1e12", "episodes cannot be"),
        ("eval nowhere", "no policy at nowhere"),
        ("resume run", "no run in run"),
        ("retrain run", "invalid choice"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_2(command, words, message):
    status, out, err = command(*words.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert not any(Path().iterdir())


@pytest.mark.parametrize(
    ("typed", "value", "warns"),
    [("'no'", "no", False), ("None", None, False), ("9,81", (9, 81), True), ("1.000", 1.0, True)],
)
def test_an_option_that_could_mean_two_things_is_spelled_out(command, typed, value, warns):
    Path("e.py").write_text(
        f"import tiny_envs\ndef make(x):\n    assert x == {value!r}\n    return tiny_envs.Match()"
    )
    status, _, err = command("train", "ppo", "e.py:make", *QUICK, f"--env-option=x={typed}")
    assert (status, f"x={typed} is read as {value!r}" in err) == (0, warns)


@pytest.mark.parametrize(
    ("line", "message"),
    [("steps = 100.000", "Write 100000, or 100."), ('env_options.is_slippery = "no"', "as true")],
)
def test_an_ambiguous_config_file_is_refused(command, line, message):
    Path("c.toml").write_text(f"gamma = 1.000\n{line}")
    status, _, err = command("train", "ppo", "FrozenLake-v1", "--config=c.toml")
    assert (status, message in err) == (2, True)


def test_a_run_that_was_trained_with_text_for_a_truth_value_still_goes_on(command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("upslope.run.setup.check_options", lambda *_: None)
        upslope.train("FrozenLake-v1", steps=1, out="run", env_options={"is_slippery": "no"})
    assert command("eval", "run")[0] == command("resume", "run", "--steps=2000")[0] == 0
    for name in "eval", "resume":
        assert command(name, "run", "--env-option=is_slippery=n")[0] == 2


def test_a_folder_with_a_run_is_refused(command):
    assert command("train", "ppo", "CartPole-v1", *QUICK, "--out", "run")[0] == 0
    status, _, err = command("train", "a2c", "CartPole-v1", *QUICK, "--out", "run")
    assert (status, settings_of("run")["algorithm"]) == (2, "ppo")
    assert "already holds a run" in err


def test_a_failed_run_exits_1_and_the_envs_words_stay_text(command, own_env):
    status, _, err = command("train", "ppo", own_env, "--env-option", "complaint=[bold]\x1b[2J")
    assert status == 1
    assert "failed after 0 steps: RuntimeError: [bold]\\x1b[2J (" in err
    assert err.endswith("own.py, line 17)\n")


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], ["eval", "--help"], []])
def test_help_imports_nothing_heavy(words):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "upslope", *words],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith("usage: upslope")
    assert "upslope.cli.main" in imported
    assert not imported & {"torch", "numba", "numpy", "gymnasium"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_live_bar_and_ctrl_c_saves_the_policy():
    ours, theirs = os.openpty()
    with subprocess.Popen(
        [*COMMAND, "train", "ppo", "CartPole-v1", "--steps", "1e7", "--out", "run"],
        stderr=theirs,
        env={"TERM": "xterm", "COLUMNS": "100", "HOME": str(Path.home())},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(theirs)
        shown = b""
        while shown.count(b" left") < 2:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        while b"Interrupted" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert process.returncode == 130
    assert all(part in shown for part in (b"/10,000,000 steps", b"return ", b"/s", b"\r\x1b[2K"))
    assert b"Traceback" not in shown
    assert upslope.load("run").act([0, 0, 0, 0]) in (0, 1)


@pytest.mark.parametrize(
    ("code", "status"), [("Env.step = lambda *_: sys.exit(0)", 1), ("sys.exit(0)", 2)]
)
def test_an_env_that_exits_is_no_success(code, status, capsys):
    Path("exits.py").write_text(f"import sys, tiny_envs\nclass Env(tiny_envs.Match): pass\n{code}")
    assert main(["train", "ppo", "exits.py:Env"]) == status
    assert "exits.py, line 3" in capsys.readouterr().err
