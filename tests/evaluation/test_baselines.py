"""Random play, functions and objects as policies, and `eval --baseline`."""

import json
import math
import random
import re
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from folders import invented
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from measured_envs import Tradeoff, careful
from scipy import stats
from tiny_envs import MODES, TAXI, Ladder, vectorized

import upslope
from upslope.stats import paired_difference


class Echo(gymnasium.Env):
    """One step. It notes what it showed and what it was given."""

    def __init__(self, space, log):
        self.observation_space = self.action_space = space
        self.log = log

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        self.log.append((self.shown, action))
        return self.shown, 0.0, True, False, {}


def test_a_function_scores_as_in_a_plain_loop():
    def lean(observation):
        return observation[2] > 0

    env, expected = gymnasium.make("CartPole-v1"), []
    for seed in range(5, 25):
        (observation, _), steps, over = env.reset(seed=seed), 0, False
        while not over:
            observation, _, over, *_ = env.step(int(lean(observation)))
            steps += 1
        expected.append(steps)
    assert upslope.evaluate(lean, "CartPole-v1", episodes=20, seed=5).returns == expected


def test_a_function_gets_the_envs_own_types_and_the_env_its_answer():
    parts = Discrete(3, start=-1), MultiDiscrete([2, 5], start=[1, -2]), MultiBinary(2)
    space = Dict(a=Tuple(parts), b=Box(-1, 1, (2, 1)), c=Box(0, 9, (), int))
    log, seen = [], []
    upslope.evaluate(lambda x: seen.append(x) or x, partial(Echo, space, log), episodes=9)
    assert len(log) == 9
    for given, (shown, action) in zip(seen, log, strict=True):
        assert space.contains(given)
        assert type(given["a"][0]) is int
        np.testing.assert_equal([given, action], [shown, shown])


@pytest.mark.parametrize("mode", MODES)
def test_an_object_plays_one_episode_at_a_time_and_is_reset_before_each(mode):
    class Twice:
        def reset(self):
            self.left = 2

        def act(self, observation):
            self.left -= 1
            return int(self.left >= 0)

    for baseline in Twice, Twice():
        result = upslope.evaluate(baseline, vectorized(Tradeoff, mode, 3), episodes=20)
        assert result.returns == [2] * 20
        assert result.info == pytest.approx({"risk": 2 / 3, "safe": 1 / 3})


class Weather(Ladder):
    """Each copy has a climate of its own. All its luck is from the global generators."""

    def __init__(self):
        super().__init__()
        self.climate = random.random()

    def reset(self):
        self.length = np.random.randint(1, 9)
        return super().reset()[0]

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.climate + random.random(), *rest


class Fleet(gymnasium.vector.VectorEnv):
    """One generator serves all the copies."""

    num_envs = 5
    single_observation_space = single_action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.pay = np.random.default_rng(seed).random(5)
        return np.zeros(5, int), {}

    def step(self, actions):
        return np.zeros(5, int), self.pay, np.ones(5, bool), np.zeros(5, bool), {}


@pytest.mark.parametrize("env", [Weather, Fleet])
def test_every_kind_of_player_meets_the_same_luck(env):
    policy = upslope.train(env, upslope.PPO(envs=2, horizon=4), steps=1).policy
    players = policy, "random", lambda _: 1
    first, *others = (upslope.evaluate(each, env, episodes=23).returns for each in players)
    assert (others, len(set(first))) == ([first, first], 23)


def test_random_play_repeats_with_its_seed_and_keeps_to_the_mask():
    play = partial(upslope.evaluate, " Random", Tradeoff, episodes=600)
    assert play() == play() != play(seed=1)
    assert play().info["risk"] == pytest.approx(0.5, abs=0.04)
    # In Taxi, only an illegal pickup or drop-off costs more than 1.
    assert min(upslope.evaluate("random", TAXI, episodes=3).returns) >= -200
    assert upslope.evaluate(lambda _, mask: mask.argmax(), TAXI, episodes=2).returns == [-200] * 2
    with pytest.raises(
        upslope.Error, match=r"returned 5, which the action mask forbids.*named mask"
    ):
        upslope.evaluate(lambda _: 5, TAXI, episodes=1)


@pytest.mark.parametrize("action", [None, 0.7, 2, -1, math.nan, [0, 1], "left", (0, None), {}])
def test_an_action_outside_the_space_is_refused_and_not_rounded(action):
    with pytest.raises(upslope.Error, match=re.escape(f"{action!r}, but the action should be in")):
        upslope.evaluate(lambda _: action, Ladder, episodes=1)


def test_a_number_past_a_boxs_bounds_is_passed_on_with_a_warning():
    log = []
    with pytest.warns(UserWarning, match="returned 3, which is outside") as heard:
        upslope.evaluate(lambda _: 3, partial(Echo, Box(-1, 1), log), episodes=2)
    assert (len(heard), log[0][1].tolist()) == (1, [3])


def test_a_baselines_own_error_names_its_line():
    with pytest.raises(
        upslope.Error, match=r"<lambda> raised ZeroDivisionError.*test_baselines.*given 0"
    ):
        upslope.evaluate(lambda _: 1 / 0, Ladder, episodes=1)


@pytest.mark.parametrize("pairs", [2, 3, 50])
def test_the_interval_is_scipys_paired_one(pairs):
    ours, theirs = np.random.default_rng(pairs).normal(size=(2, pairs))
    found = paired_difference([*ours, math.nan, 1], [*theirs, 1, math.nan])
    assert found.interval == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())
    assert (found.pairs, found.policy) == (pairs, pytest.approx(ours.mean()))


def test_eval_compares_on_the_same_seeds_and_draws_the_baseline(command):
    """The noise is far larger than the difference, so only pairing can show that exactly."""
    options = {"noise": 0.5}
    run = upslope.train("measured_envs:Tradeoff", steps=8000, env_options=options, out="run")
    result = json.loads(command("eval", "run", "--baseline=measured_envs:careful", "--json")[1])
    assert result["info"] == {"risk": 1, "safe": 0}
    theirs = upslope.evaluate(careful, Tradeoff, episodes=50, env_options=options)
    assert result["baseline"] == {"name": "careful", **vars(theirs)}
    assert result["differences"]["return"]["interval"] == pytest.approx([2, 2])
    assert result["differences"]["info/risk"]["mean"] == pytest.approx(2 / 3)

    out = command("eval", "run", "--baseline=RANDOM", "--stochastic")[1]
    sampled = upslope.evaluate(run.policy, Tradeoff, episodes=50, deterministic=False)
    assert f"info/risk: {sampled.info['risk']:.4g}\n" in out
    assert "The policy earns more than random." in out
    assert command("report", "run")[0] == 0
    page = Path("run/report.html").read_text()
    # On the return's chart and on those of both keys.
    assert [page.count(f"<title>{name}</title>") for name in ("careful", "random")] == [3, 3]

    before = Path("run/baselines.json").read_bytes()
    out = command("eval", "run", "--baseline=random", "--env-option=noise=0")[1]
    assert ("not drawn" in out, Path("run/baselines.json").read_bytes()) == (True, before)
    for name, message in [
        ("careful", "no baseline 'careful'"),
        ("measured_envs:carful", "Did you mean 'careful'"),
        ("math:pi", "is not a policy"),
        ("", "no baseline ''"),
    ]:
        status, _, err = command("eval", "run", "--baseline", name)
        assert (status, message in err) == (2, True)


@pytest.mark.parametrize(
    ("evaluation", "note"),
    [(-1200, "may rely on its randomness"), (5000, "go by the evaluation"), (1400, None)],
)
def test_a_comparison_shows_evaluations_and_says_when_sampling_differs(evaluation, note, command):
    for seed in range(3):
        file = Path(invented(f"runs/{seed}", [0.0, 1612.0], seed=seed), "metrics.jsonl")
        first, last = map(json.loads, file.read_text().splitlines())
        last |= {"eval_return": evaluation + seed, "info/fill": 0.25 * seed, "eval_info/fill": 1}
        file.write_text(f"{json.dumps(first)}\n{json.dumps(last)}\n")
    [group] = json.loads(command("report", "runs", "--json")[1])["groups"]
    assert (group["iqm"], group["evaluation"]["iqm"]) == (1612, evaluation + 1)
    finals = {key: last["iqm"] for key, last in group["metrics"].items()}
    assert finals == {"info/fill": 0.25, "eval_info/fill": 1}
    assert command("report", "runs/0")[0] == 0
    pages = [Path(page).read_text() for page in ("runs/report.html", "runs/0/report.html")]
    assert "Evaluation against steps" in pages[0]
    for text in *pages, command("report", "runs")[1]:
        assert note in text if note else "very differently" not in text


def test_eval_says_so_when_the_policy_relies_on_its_randomness(command):
    Path("own.py").write_text(
        "from tiny_envs import Ladder\n"
        "class Varying(Ladder):\n"
        "    length, last = 40, None\n"
        "    def __init__(self): self.ending = 'truncated'\n"
        "    def step(self, action):\n"
        "        changed, self.last = action != self.last, action\n"
        "        return 0, float(changed), *super().step(action)[2:]\n"
    )
    assert command("train", "ppo", "own.py:Varying", "--steps=3000", "--out=run")[0] == 0
    assert "may rely on its randomness" in command("eval", "run")[1]
    assert "randomness" not in command("eval", "run", "--stochastic")[1]
