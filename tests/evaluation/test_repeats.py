"""An episode that is played twice is one sample."""

import json
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from repeating_envs import Coin, Market, Stream, buy, sell
from scipy import stats

import upslope
from upslope.api import play_episodes
from upslope.config.run import EvalConfig, RunConfig
from upslope.envs.recipe import Recipe
from upslope.evaluation.episodes import differences
from upslope.evaluation.players import player_for
from upslope.policy.model import Origin
from upslope.report.learning import learning_of, summarized
from upslope.report.run_data import read_run_data
from upslope.tuning.job import Job
from upslope.tuning.trial import TrialTraining
from upslope.tuning.tuner import Confirmation

TINY = upslope.PPO(envs=2, horizon=4)


def compared(env, first, second, episodes=48):
    config = EvalConfig(episodes=episodes, seed=0)
    sides = [
        play_episodes(player_for(who), Origin(), Recipe(env), config) for who in (first, second)
    ]
    return differences(*sides)["return"]


def plain_loop(env, act, episodes):
    returns = []
    for seed in range(episodes):
        (observation, _), total, over = env.reset(seed=seed), 0, False
        while not over:
            observation, reward, over, *_ = env.step(act(observation))
            total += reward
        returns.append(total)
    return returns


@pytest.mark.parametrize(
    "env",
    [
        partial(Market, days=100),
        partial(Market, days=100, jitter=0.1),
        Coin,
        partial(Coin, seeded_start=True),
        partial(Stream, jitter=0.1),
    ],
)
def test_an_env_that_goes_by_its_history_plays_on_as_in_a_plain_loop(env):
    policy = upslope.train(env, TINY, steps=1).policy
    for player, act in (policy, policy.act), (buy, buy):
        returns = upslope.evaluate(player, env, episodes=40).returns
        assert returns == pytest.approx(plain_loop(env(), act, 40))
        assert len(set(returns)) == 40


def test_a_vector_env_whose_copies_repeat_each_other_plays_on():
    def make():
        return gymnasium.vector.SyncVectorEnv([Coin] * 4)

    assert len(set(upslope.evaluate("random", make, episodes=12).returns)) == 12
    policy = upslope.train(Coin, TINY, steps=1).policy
    assert len(set(upslope.evaluate(policy, make, episodes=12).returns)) == 12


@pytest.mark.parametrize("whole_numbers", [False, True])
def test_the_interval_is_that_of_the_distinct_episodes(whole_numbers):
    env = partial(Market, days=4, whole_numbers=whole_numbers)
    expected = stats.ttest_rel(plain_loop(env(), buy, 4), plain_loop(env(), sell, 4))
    difference = compared(env, buy, sell)
    assert difference.pairs == 4
    assert difference.interval == pytest.approx(expected.confidence_interval())


@pytest.mark.parametrize("whole_numbers", [False, True])
def test_a_cursor_that_goes_round_only_in_part_counts_each_day_once(whole_numbers):
    assert compared(partial(Market, days=30, whole_numbers=whole_numbers), buy, sell).pairs == 30


@pytest.mark.parametrize("baseline", [sell, "random"])
def test_a_backtest_has_no_interval(baseline):
    difference = compared(Market, buy, baseline)
    assert (difference.pairs, difference.interval) == (1, None)
    assert (difference.is_above_zero, difference.is_below_zero) == (False, False)


def test_a_few_data_sets_in_a_random_order_count_once_each():
    class Shuffled(Market):
        def reset(self, *, seed=None, options=None):
            self.day = np.random.default_rng(seed).integers(5)
            return super().reset(seed=seed)

    assert compared(partial(Shuffled, days=5, whole_numbers=True), buy, sell).pairs == 5


def test_both_players_meet_what_a_constructor_draws_with_no_seed():
    difference = compared(partial(Market, path=None), buy, buy)
    assert difference.policy == difference.baseline != 0


def test_random_play_does_not_begin_in_the_middle_of_an_episode():
    upslope.train(Stream, upslope.PPO(lr=1e-9, epochs=1), steps=12_288, out="run")
    learning = learning_of(read_run_data(Path("run")))
    assert learning.baseline == pytest.approx(5, abs=1)


def test_a_run_makes_no_copy_of_its_env_after_training():
    class Logging(Coin):
        def __init__(self):
            super().__init__()
            Path("log").write_text("")

        def step(self, action):
            with Path("log").open("a") as log:
                log.write(".")
            return super().step(action)

    upslope.train(Logging, steps=2048, out="run")
    assert len(Path("log").read_text()) > 2048


def test_eval_gives_no_verdict_on_a_backtest(command):
    upslope.train("repeating_envs:Market", TINY, steps=1, out="run")
    out = command("eval", "run", "--baseline=random")[1]
    assert "All 50 episodes are the same one" in out
    assert "95% interval" not in out
    assert "earns" not in out


class Toss(gymnasium.Env):
    observation_space = action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(self.np_random.random() < 0.2 + 0.6 * action), True, False, {}


def test_episodes_that_are_equal_by_chance_all_count():
    expected = stats.ttest_rel(plain_loop(Toss(), buy, 48), plain_loop(Toss(), sell, 48))
    difference = compared(Toss, buy, sell)
    assert (difference.pairs, difference.is_above_zero) == (48, True)
    assert difference.interval == pytest.approx(expected.confidence_interval())


def test_a_summary_counts_a_repeated_return_once_unless_it_is_round():
    exact = np.random.default_rng(0).normal(size=2).tolist()
    assert summarized(exact * 16).episodes == 2
    assert summarized([0.0, 1.0, 0.1 + 0.2, 123456.0] * 8).episodes == 32


def test_a_run_whose_copies_share_their_luck_is_not_better_by_that_luck():
    """Of 20 intervals at 95%, more than 3 miss in one trial of 60."""
    misses = 0
    for luck in range(20):
        settings = upslope.PPO(lr=1e-9, epochs=1)
        upslope.train(Coin, settings, steps=3000, env_options={"luck": luck}, out=str(luck))
        gain = learning_of(read_run_data(Path(str(luck)))).gain
        misses += not gain.low < 0 < gain.high
    assert misses <= 3


def test_a_study_confirms_on_episodes_that_its_search_did_not_see():
    config = RunConfig(
        algorithm=TINY, env="repeating_envs:Market", env_options={"days": 99}, steps=1
    )
    training = TrialTraining(config.replace(eval_episodes=5))
    policy = upslope.train(config.env, TINY, steps=1, env_options=config.env_options).policy
    returns = plain_loop(Market(days=99), policy.act, 15)
    for episode_set in 0, 2:
        expected = np.mean(returns[5 * episode_set :][:5])
        assert training(Job({}, 0, episode_set), print) == pytest.approx(expected)


def test_seeds_that_all_play_the_same_backtest_alike_confirm_nothing():
    confirmation = Confirmation([1, 2, 3], [0.0123456] * 3, [0.0] * 3)
    assert (confirmation.difference().pairs, confirmation.is_better) == (1, False)
    assert Confirmation([1, 2, 3], [500.0] * 3, [9.0] * 3).is_better


@pytest.mark.long
def test_check_plays_on_through_the_data():
    """Every action pays the same on a day, and only the first two days pay nothing."""

    class Calendar(Market):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(self.day > 1), *rest

    assert upslope.check(partial(Calendar, days=1000), seconds=8).scores["random"] > 4


def test_small_returns_keep_their_digits(command):
    Path("small.py").write_text(
        "import gymnasium, repeating_envs\n"
        "def make():\n"
        "    return gymnasium.wrappers.TransformReward(repeating_envs.Coin(), lambda r: r / 1e4)\n"
    )
    upslope.train("small.py:make", TINY, steps=1, out="run")
    result = json.loads(command("eval", "run", "--json")[1])
    mean, _, std = command("eval", "run")[1].split()[-3:]
    assert [float(mean), float(std)] == pytest.approx([result["mean"], result["std"]], rel=0.01)
