"""The evaluation env: what plays it, and what the verdict then says."""

import json
import shutil
from pathlib import Path

import pytest
from folders import outcome, until

import upslope
from upslope.envs.imports import import_callable
from upslope.errors import InputError
from upslope.report.learning import learning_of
from upslope.report.run_data import read_run_data

ENVS = """
import gymnasium
import numpy as np

class Quiz(gymnasium.Env):
    '''Pays `prize` for copying a coin, or with `flipped` for the other side. Passing is free.'''

    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, flipped=False, prize=1.0, fee=0.0, is_fixed=False, api_key=None):
        self.flipped, self.prize, self.fee, self.is_fixed = flipped, prize, fee, is_fixed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=0 if self.is_fixed else seed)
        self.coins = list(self.np_random.integers(2, size=21))
        return self.coins[-1], {}

    def step(self, action):
        is_right = action == self.coins.pop() ^ self.flipped
        reward = 0 if action == 2 else self.prize * (1 if is_right else -1) - self.fee
        info = {"prize": self.prize, "left": self.np_random.random()}
        return self.coins[-1], float(reward), len(self.coins) == 1, False, info

class Other(Quiz):
    def __init__(self):
        super().__init__(prize=5.0)

def make():
    return Quiz()
"""
QUIZ = "quiz.py:Quiz"
FAST = upslope.PPO(envs=8, horizon=32, lr=0.01, hidden=(8,))


@pytest.fixture(autouse=True)
def quiz_file():
    Path("quiz.py").write_text(ENVS)


def verdict(**arguments):
    upslope.train(QUIZ, FAST, steps=8000, out="run", **arguments)
    return learning_of(read_run_data(Path("run")))


def evaluations(rows):
    return [row["eval_return"] for row in rows if row["eval_return"] is not None]


def test_it_is_played_ten_times_and_chooses_the_best_policy():
    run = upslope.train(QUIZ, FAST, steps=5120, out="run", eval_env_options={"flipped": True})
    scores = evaluations(run.metrics)
    assert (len(scores), scores[-1]) == (10, -20)
    best = upslope.load("run/best.safetensors")
    flipped = {"flipped": True}
    again = upslope.evaluate(best, QUIZ, episodes=10, seed=2**30, env_options=flipped)
    assert again.mean == max(scores)


def test_it_decides_when_the_run_stops():
    run = upslope.train(QUIZ, FAST, steps=1e5, eval_env="quiz.py:Other", eval_every=512, stop_at=99)
    assert run.metrics[-1]["eval_return"] == 100
    assert run.metrics[-1]["step"] < 1e4


def test_a_gain_in_training_alone_is_no_success():
    learning = verdict(eval_env_options={"flipped": True})
    assert (learning.is_better, learning.policy, learning.in_training.is_better) == (
        False,
        -20,
        True,
    )
    assert "Training improved" in learning.details
    page = Path("run/report.html").read_text()
    assert "No better than random play on the evaluation env" in page
    assert "notice learned" not in page


@pytest.mark.parametrize("options", [{}, {"is_fixed": True, "prize": 1.2345678}])
def test_a_gain_that_carries_over_is_one(options):
    learning = verdict(eval_env_options=options)
    assert (learning.is_better, learning.against) == (True, "random play")


def test_paying_fewer_fees_than_random_play_is_no_success():
    options = {"prize": 0.01, "fee": 1.0}
    learning = verdict(env_options=options, eval_env_options=options)
    assert learning.in_training.is_better
    assert (learning.is_better, learning.against) == (False, "always taking action 2")
    assert "does beat random play" in learning.details


def test_without_one_the_report_claims_no_validation():
    upslope.train("quiz.py:make", FAST, steps=2000, eval_every=500, out="run")
    page = Path("run/report.html").read_text()
    assert "evaluation on the training env" in page
    assert "none is a validation" in page
    assert "PPO on Quiz" in page
    assert page.index("Diagnostics") < page.index("<h3>info/left") < page.index("<dt>info/prize")


def test_the_commands_use_it(command):
    flags = ["--steps=6000", "--lr=0.01", "--eval-env-option=prize=3"]
    status, printed, _ = command("train", "ppo", QUIZ, *flags, "--out=run")
    assert status == 0
    assert printed.splitlines()[-1].startswith("Better than random play on the evaluation env: a")
    assert json.loads(command("eval", "run", "--json")[1])["mean"] == 60
    assert json.loads(command("eval", "run", "--env-option=prize=1", "--json")[1])["mean"] == 20
    assert json.loads(command("resume", "run", "--steps=7000", "--json")[1])["eval_return"] == 60
    repeated = command("train", "--config=run/settings.toml", "--json")[1]
    assert json.loads(repeated)["learning"]["return"] == 60


def test_another_one_puts_the_earlier_scores_aside(command):
    upslope.train(QUIZ, FAST, steps=3000, out="run", eval_env_options={"prize": 9})
    command("eval", "run", "--baseline=random", "--episodes=3")
    assert "Against random" in Path("run/report.html").read_text()
    with pytest.warns(UserWarning, match="with {'prize': 9}, and is now"):
        upslope.resume("run", steps=3500, eval_env_options={"prize": 1})
    assert "Against random" not in Path("run/report.html").read_text()
    assert len(list(Path("run").glob("before-resume-*/*"))) == 2


@pytest.mark.long
def test_it_scores_a_studys_trials(command):
    flags = ["--steps=3000", "--trials=1", "--jobs=1", "--lr=0.01", "--eval-episodes=2"]
    words = ["tune", "ppo", QUIZ, *flags, "--eval-env=quiz.py:Other", "--out=study", "--json"]
    assert json.loads(command(*words)[1])["best"]["score"] == 100


def test_a_resume_is_exact_and_asks_for_what_was_not_stored():
    def other(api_key):
        return import_callable("quiz.py:Other")()

    given = {"eval_env": other, "eval_env_options": {"api_key": "hunter2hunter2"}}
    upslope.train(QUIZ, FAST, steps=3000, out="whole", **given)
    upslope.train(QUIZ, FAST, steps=3000, out="run", on_update=until(1000), **given)
    assert not [file for file in Path("run").rglob("*.*") if b"hunter2" in file.read_bytes()]
    with pytest.raises(InputError, match="give it again as eval_env"):
        upslope.resume("run")
    with pytest.raises(InputError, match="--eval-env-option"):
        upslope.resume("run", eval_env=other)
    upslope.resume("run", **given)
    assert outcome("run") == outcome("whole")


def test_a_strangers_folder_imports_no_evaluation_env(monkeypatch, tmp_path):
    Path("pole.py").write_text("import gymnasium\nmake = lambda: gymnasium.make('CartPole-v1')")
    upslope.train("CartPole-v1", steps=1, eval_env="pole.py:make", out="run")
    shutil.copytree("run", "copy")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    with pytest.raises(InputError, match=r"--eval-env \S+pole.py:make"):
        upslope.resume("copy")


@pytest.mark.parametrize(
    ("given", "message"),
    [({"eval_env": "CartPole-v1"}, "observation space"), ({"eval_env_options": {"x": 1}}, "'x'")],
)
def test_one_that_does_not_fit_is_refused_before_any_training(given, message):
    with pytest.raises(InputError, match=f"evaluation env cannot be used.*{message}"):
        upslope.train(QUIZ, out="run", **given)
    assert not Path("run").exists()
