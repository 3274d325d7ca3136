"""Numbers from `info` in the rows, and the `metric` and `stop_at` that judge a run by them."""

import json
import math
import warnings
from decimal import Decimal
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from folders import outcome, rows_in, stopped, timeless, weights
from gymnasium.wrappers import TimeLimit
from measured_envs import Numbered, Tradeoff
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_envs import MODES, Ladder, vectorized

import upslope
from upslope.config.goal import EPISODE_KEYS, OTHER_KEYS
from upslope.envs.info import MAX_KEYS, mean_of, numbers_in
from upslope.errors import TrainingWarning
from upslope.wrappers import EpisodeTotals

SMALL = upslope.PPO(envs=4, horizon=12, env_workers=0)
TRADEOFF = "measured_envs:Tradeoff"


def info_of(row):
    return {key.removeprefix("info/"): value for key, value in row.items() if key[:5] == "info/"}


def giving(make_info):
    class Giving(Ladder):
        def step(self, action):
            return *super().step(action)[:4], make_info(self)

    return Giving


def test_numbers_and_truth_values_are_read_and_all_else_is_passed_over():
    loop = {"n": 1}
    loop["loop"] = loop
    numbers = {"a": True, "b": np.False_, "c": np.uint8(3), "d": np.array(0.5), 7: Decimal("2.5")}
    others = [None, "3", b"3", [1], np.ones(1), np.ones(3), 1j, 10**400, np.ma.masked, object()]
    info = numbers | {"e": torch.tensor(2.0), "in": {"x": 4}, "\x1b[2J\n\ud800": 1} | loop
    assert numbers_in(info | {f"other {i}": value for i, value in enumerate(others)}) == {
        **{"a": 1, "b": 0, "c": 3, "d": 0.5, "7": 2.5, "e": 2, "in/x": 4, r"\x1b[2J\n\ud800": 1},
        **{"loop/" * depth + "n": 1 for depth in range(4)},
    }


@pytest.mark.parametrize(
    ("values", "mean"),
    [([], None), ([math.nan], None), ([1, math.nan, 2], 1.5), ([1e308, 1e308], 1e308)],
)
def test_a_mean_leaves_out_what_is_undefined_and_does_not_overflow(values, mean):
    assert mean_of(values) == mean


@pytest.mark.parametrize("mode", MODES)
def test_a_row_has_the_mean_of_the_last_32_episodes_last_steps(mode):
    """Each of 4 copies ends its episode number 1, 2, 3... together with the others."""
    rows = upslope.train(vectorized(Numbered, mode, 4), SMALL, steps=300).metrics
    for row in rows:
        numbers = np.arange(1, row["episodes"] // 4 + 1)[-8:]
        assert info_of(row) == pytest.approx(
            {
                "time": 3,
                "number": numbers.mean(),
                "is_even": np.mean(numbers % 2 == 0),
                "only_if_odd": numbers[numbers % 2 == 1].mean(),
                "nan_if_odd": numbers[numbers % 2 == 0].mean(),
                "only_at_first": 5 if 1 in numbers else None,
                "never_finite": None,
            }
        )
    assert rows[-1]["episodes"] > 64


@pytest.mark.usefixtures("no_worker_is_left")
def test_workers_give_the_rows_of_one_process(backend):
    alone, shared = (
        upslope.train(
            Tradeoff, SMALL.replace(env_workers=count), steps=400, backend=backend
        ).metrics
        for count in (0, 2)
    )
    assert timeless(alone) == timeless(shared)
    assert 0 < shared[-1]["info/risk"] < 1


def test_a3cs_workers_report_info_and_stop_at_the_goal():
    settings = upslope.A3C(envs=2, horizon=12)
    run = upslope.train(Numbered, settings, steps=1e9, metric="info/number", stop_at=30)
    # A sample is one worker's last 32 episodes. Their mean passes 30 in its tenth rollout, when
    # each of its envs has played 40. The other worker has had no tenth.
    assert 10 <= len(run.metrics) <= 19
    assert run.metrics[-1]["episodes"] == 8 * len(run.metrics)
    assert run.metrics[-1]["info/number"] > 9


def test_odd_keys_reach_every_file_and_a_resume_is_exact():
    keys = ["$tensor", "<b>", "a\x00\ud800", "é/ü", "step", "x" * 999]
    env = giving(lambda env: dict.fromkeys(keys, env.np_random.random()) | {"huge": 1e308})
    stopped(env, SMALL, at=100, steps=300)
    upslope.resume("run", env=env)
    assert outcome("run") == outcome("whole")
    last = rows_in("run")[-1]
    assert len(info_of(last)) == 7
    json.dumps(last, allow_nan=False)
    assert EventAccumulator("run").Reload().Scalars("info/é/ü")[-1].value == np.float32(
        last["info/é/ü"]
    )
    page = Path("run/report.html").read_text()
    assert ("info/&lt;b&gt;" in page, "<b>" in page) == (True, False)


def test_keys_past_the_limit_are_dropped_with_a_warning_but_never_the_metric():
    env = giving(lambda env: {f"{env.np_random.random()}": 1 for _ in range(150)} | {"mine": 2})
    with pytest.warns(TrainingWarning, match=f"over {MAX_KEYS} numbers"):
        rows = upslope.train(env, SMALL, steps=300, metric="info/mine").metrics
    assert (len(info_of(rows[-1])), rows[-1]["info/mine"]) == (MAX_KEYS + 1, 2)
    with pytest.warns(UserWarning, match=f"over {MAX_KEYS} numbers"):
        assert len(upslope.evaluate("random", env, episodes=40).info) == MAX_KEYS


def test_episode_totals_sum_and_average_the_steps_that_have_a_key():
    env = partial(giving(lambda env: {"t": env.time, "nan": [math.nan, 4][env.time % 2]}), length=9)
    wrappers = [EpisodeTotals, partial(TimeLimit, max_episode_steps=4)]
    expected = {"t": 4, "episode_sum/t": 10, "episode_mean/t": 2.5}
    expected |= {"episode_sum/nan": 8, "episode_mean/nan": 4}
    assert upslope.evaluate("random", env, episodes=20, wrappers=wrappers).info == expected
    run = upslope.train(env, SMALL, steps=100, wrappers=wrappers)
    assert info_of(run.metrics[-1]) == expected | {"nan": None}


def test_an_event_that_an_episode_never_had_sums_to_zero():
    env = giving(lambda env: {"crash": True} if env.np_random_seed % 4 == 0 else {})
    info = upslope.evaluate("random", env, episodes=8, wrappers=[EpisodeTotals]).info
    assert info["episode_sum/crash"] == 3 / 4


def test_a_flag_that_is_given_only_when_true_is_a_rate():
    env = giving(lambda env: {"is_success": True} if env.np_random.random() < 0.5 else {})
    info = upslope.evaluate("random", env, episodes=400).info
    assert info["is_success"] == pytest.approx(0.5, abs=0.08)
    rows = upslope.train(env, SMALL, steps=1000, metric="info/is_success", stop_at=0.95).metrics
    assert rows[-1]["step"] >= 1000
    assert np.mean([row["info/is_success"] for row in rows]) == pytest.approx(0.5, abs=0.1)


def test_episode_totals_resume_in_the_middle_of_an_episode():
    stopped(Numbered, SMALL.replace(horizon=5), at=50, steps=200, wrappers=[EpisodeTotals])
    upslope.resume("run", env=Numbered)
    assert outcome("run") == outcome("whole")
    assert rows_in("run")[-1]["info/episode_sum/time"] == 1 + 2 + 3


def test_the_listed_keys_are_those_of_a_row():
    assert {*upslope.train(Ladder, SMALL, steps=1).metrics[0]} == {*EPISODE_KEYS, *OTHER_KEYS}


@pytest.mark.parametrize(("metric", "pick"), [("info/risk", max), ("-info/risk", min)])
def test_the_metric_chooses_the_policy_that_earned_it(metric, pick):
    train = partial(upslope.train, Tradeoff, SMALL.replace(lr=1e-3, lr_final=1e-3))
    rows = train(steps=1500, metric=metric, out="run").metrics
    fair = [row for row in rows if row["episodes"] >= 36]
    best = pick(reversed(fair), key=lambda row: row["info/risk"])
    assert (best["step"] < 700) == (pick is min)
    before = train(steps=best["step"] - 48).policy
    assert weights(upslope.load("run/best.safetensors")) == weights(before)


@pytest.mark.parametrize(
    ("metric", "stop_at", "eval_every", "key"),
    [
        ("return", 2.7, 0, "return"),
        ("-info/safe", 0.1, 0, "info/safe"),
        ("info/risk", 1, 200, "eval_info/risk"),
        ("-entropy", 0.4, 0, "entropy"),
    ],
)
def test_a_run_stops_at_the_first_row_that_reaches_the_goal(metric, stop_at, eval_every, key):
    arguments = {"metric": metric, "stop_at": stop_at, "eval_every": eval_every}
    *earlier, last = upslope.train(Tradeoff, SMALL, steps=1e5, **arguments).metrics
    sign = -1 if metric[0] == "-" else 1
    assert sign * last[key] >= sign * stop_at
    assert all(row[key] is None or sign * row[key] < sign * stop_at for row in earlier[2:])
    assert last["step"] < 1e4


def test_a_goal_that_is_met_at_once_gets_a_hint_about_the_sign():
    with pytest.warns(TrainingWarning, match="If lower is better, give -info/risk"):
        upslope.train(Tradeoff, SMALL, metric="info/risk", stop_at=0.1)


def test_a_run_that_reached_its_goal_is_finished_until_the_goal_moves(command):
    flags = ["--metric", "-info/safe", "--stop-at", "0.2", "--envs=4", "--horizon=12", "--out=run"]
    status, _, err = command("train", "ppo", TRADEOFF, *flags)
    assert (status, "which reaches stop_at = 0.2" in err) == (0, True)
    assert json.loads(Path("run/status.json").read_text())["ending"] == "finished"
    assert "ended early" in Path("run/report.html").read_text()
    before = outcome("run")
    assert "has reached stop_at" in command("resume", "run", "--steps=2e5")[2]
    assert outcome("run") == before

    settings = Path("run/settings.toml")
    settings.write_text(settings.read_text().replace("stop_at = 0.2", "stop_at = 0.05"))
    assert upslope.resume("run").metrics[-1]["info/safe"] <= 0.05
    # Under another metric, the old best score means nothing.
    text = settings.read_text().replace("-info/safe", "-length").replace("0.05\n", "3\n", 1)
    settings.write_text(text)
    count = len(rows_in("run"))
    with pytest.warns(UserWarning, match="metric was -info/safe"):
        assert len(upslope.resume("run").metrics) == count + 1


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("info/rsk", r"no metric 'info/rsk'\. Did you mean 'info/risk'.*info/safe, return, length"),
        ("-risk", "Did you mean 'info/risk'"),
        ("Return", "Did you mean 'return'"),
        ("info/note", "have info/risk, info/safe, return"),
        ("", "no metric ''"),
        ("eval_return", "needs evaluations"),
    ],
)
def test_a_misspelt_metric_is_refused_before_anything_is_written(metric, message):
    with pytest.raises(upslope.Error, match=message) as raised:
        upslope.train(Tradeoff, SMALL, metric=metric, out="run")
    assert (raised.value.status, list(Path().iterdir())) == (2, [])


def test_a_metric_that_only_some_episodes_have_is_accepted_and_changes_no_weight():
    env = giving(lambda env: {"rare": 1} if env.np_random.random() < 0.15 else {})
    runs = [upslope.train(env, SMALL, steps=200, metric=key) for key in ("info/rare", "return")]
    assert weights(runs[0].policy) == weights(runs[1].policy)


def test_gymnasiums_own_episode_statistics_agree_with_the_rows():
    wrappers = [gymnasium.wrappers.RecordEpisodeStatistics]
    with warnings.catch_warnings(action="ignore"):
        row = upslope.train("CartPole-v1", steps=3000, wrappers=wrappers).metrics[-1]
    assert (row["info/episode/r"], row["info/episode/l"]) == (row["return"], row["length"])
