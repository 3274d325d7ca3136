"""Whether a run says that it has learned."""

import json
from pathlib import Path

import envs_to_check
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from scipy import stats

import upslope
from upslope.evaluation.players import RandomBatches
from upslope.report.run_data import Metrics
from upslope.report.trend import trend_of
from upslope.run.scores import Scores
from upslope.storage.logs import Returns


@pytest.mark.parametrize(
    ("curve", "trend"),
    [
        (lambda x: 100 * x, "still improving"),
        (lambda x: 100 * np.minimum(3 * x, 1), "levelled off"),
        (lambda x: 0 * x, "levelled off"),
        (lambda x: 100 * np.where(x < 0.7, x, 0.1), "collapsed"),
    ],
)
def test_the_trend_of_a_known_curve(curve, trend):
    rng, shares = np.random.default_rng(0), np.linspace(0.01, 1, 100)
    found = []
    for _ in range(300):
        returns = curve(shares) + rng.normal(0, 10 / 32**0.5, 100)
        rows = [
            {"step": 1000 * n, "return": float(each), "episodes": 40 * n}
            for n, each in enumerate(returns, 1)
        ]
        last, baseline = (Returns(mean=mean, std=10, episodes=32) for mean in (returns[-1], 0))
        found.append(trend_of(Metrics(rows), last, baseline, envs=16))
    assert found.count(trend) >= 297  # Noise passes three standard errors once in 700 curves.


def test_random_actions_are_uniform_over_what_is_legal():
    rng, masks = np.random.default_rng(0), np.tile([True, False, True], (4000, 1))
    actions = RandomBatches(Discrete(3, start=5)).draw(masks, rng)
    assert set(actions) == {5, 7}
    assert stats.binomtest(int((actions == 5).sum()), 4000).pvalue > 0.01
    actions = RandomBatches(MultiDiscrete([1, 2])).draw(masks, rng)
    assert np.unique(actions, axis=0).tolist() == [[0, 1]]
    actions = RandomBatches(Box(2, 6, (1,))).draw(masks[:, :0], rng)
    assert stats.kstest(actions[:, 0], stats.uniform(2, 4).cdf).pvalue > 0.01


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_random_actions_without_bounds_are_about_standard_normal(dtype):
    batches = RandomBatches(Box(-np.inf, np.inf, (1,), dtype))
    actions = batches.draw(np.zeros((4000, 0), bool), np.random.default_rng(0))
    assert (actions.mean(), actions.std()) == pytest.approx((0, 1), abs=0.1)


def test_a_run_that_learned_says_so_last_and_atop_its_report(command):
    _, text, _ = command("train", "ppo", "CartPole-v1", "--out", "run")
    assert text.splitlines()[-1].startswith("Better than random play: a return of ")
    assert "upslope check" not in text
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert page.index("Better than random play") < page.index("Learning curve")
    # Random play on CartPole lasts 22 steps on average.
    assert 17 < json.loads(Path("run/status.json").read_text())["random_play"]["mean"] < 28


def test_a_run_that_did_not_points_to_check(command):
    """Every walk pays the same, or one run in forty would beat random play by chance."""
    Path("deaf.py").write_text(
        "from envs_to_check import Walk\n"
        "class Deaf(Walk):\n"
        "    def move(self, action):\n"
        "        super().move(int(self.np_random.integers(2)))\n"
        "    def pay(self):\n"
        "        return float(self.x == self.goal or self.time == 12)\n"
    )
    env = f"{Path.cwd() / 'deaf.py'}:Deaf"
    _, text, _ = command("train", "ppo", env, "--steps=3e4", "--env-workers=0", "--out=run")
    assert text.splitlines()[-1].startswith("No better than random play")
    assert text.endswith(f"upslope check {env}\n")
    assert "upslope check" in Path("run/report.html").read_text(encoding="utf-8")


def test_long_episodes_are_compared_with_the_first_ones(command):
    _, text, _ = command("train", "ppo", "Pendulum-v1", "--steps", "2e4", "--json")
    learning = json.loads(text)["learning"]
    assert learning["against"] == "its first episodes"
    assert -1500 < learning["baseline"] < -1000


def test_a_run_with_too_few_episodes_claims_nothing(command):
    _, text, _ = command("train", "ppo", "Pendulum-v1", "--steps", "4000")
    assert "too few episodes" in text.splitlines()[-1]


def test_random_play_is_brief_and_changes_no_weight(monkeypatch):
    steps = []

    class Counted(envs_to_check.Walk):
        def move(self, action):
            steps.append(np.random.random())
            super().move(action)

    def weights(out):
        steps.clear()
        upslope.train(Counted, upslope.PPO(env_workers=0), steps=20_480, out=out)
        upslope.resume(out, env=Counted, steps=30_720)
        return upslope.load(out).probabilities([0, 2]).tolist(), len(steps)

    with_play, played = weights("a")
    monkeypatch.setattr("upslope.run.status.final_scores", lambda _: Scores(None))
    without, trained = weights("b")
    assert with_play == without
    assert json.loads(Path("a/status.json").read_text())["random_play"]["episodes"] >= 6
    assert played - trained < 0.02 * (20_480 + 30_720) + 2 * 1024  # A resume replays some steps.


def test_an_env_whose_state_cannot_be_stored_gets_random_play_too():
    class Opaque(envs_to_check.Walk):
        def start(self):
            super().start()
            self.moves = (each for each in range(100))

    upslope.train(Opaque, steps=20_000, out="run")
    assert json.loads(Path("run/status.json").read_text())["random_play"]["episodes"] >= 6


@pytest.mark.parametrize(("episodes_per_row", "rows_lifted"), [(8, 4), (100, 1)])
def test_one_lucky_episode_is_no_collapse(episodes_per_row, rows_lifted):
    rows = [
        {
            "step": 100 * n,
            "return": (0 <= n - 40 < rows_lifted) / 32,
            "episodes": episodes_per_row * n,
        }
        for n in range(100)
    ]
    nothing = Returns(mean=0, std=0, episodes=32)
    assert trend_of(Metrics(rows), nothing, nothing, envs=16) == "levelled off"


@pytest.mark.parametrize(("fall_begins", "std"), [(0.5, 100), (0.7, 130), (0.9, 100)])
def test_a_run_that_has_fallen_has_not_levelled_off(fall_begins, std):
    shares = np.linspace(0.01, 1, 100)
    returns = np.interp(shares, [0, 0.3, fall_begins, 1], [22, 450, 450, 302])
    rows = [
        {"step": 1000 * n, "return": float(value), "episodes": 10 * n}
        for n, value in enumerate(returns, 1)
    ]
    last, baseline = Returns(mean=302, std=std, episodes=32), Returns(mean=22, std=9, episodes=32)
    assert trend_of(Metrics(rows), last, baseline, envs=16) == "fallen"
