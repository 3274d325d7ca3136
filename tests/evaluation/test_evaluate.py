from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from tiny_envs import MODES, Clock, Ladder, Match, Spaces, vectorized

import upslope


def barely_trained(env):
    return upslope.train(env, upslope.PPO(envs=2, horizon=4), steps=8).policy


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_scores_match_a_plain_loop(env_id):
    policy, env, expected = barely_trained(env_id), gymnasium.make(env_id), []
    for episode in range(19):
        (observation, _), total, over = env.reset(seed=7 + episode), 0, False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
            total, over = total + reward, terminated or truncated
        expected.append(total)
    result = upslope.evaluate(policy, env_id, episodes=19, seed=7)
    assert result.returns == pytest.approx(expected, rel=1e-4)
    assert (result.mean, result.std) == pytest.approx((np.mean(expected), np.std(expected)), 1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_short_episodes_are_not_favoured(mode):
    result = upslope.evaluate(barely_trained(Clock), vectorized(Clock, mode, 4), episodes=21)
    assert result.returns == [1 + 2, 1 + 2 + 3, 1 + 2 + 3 + 4] * 7


def test_random_actions_repeat_with_the_seed():
    play = partial(upslope.evaluate, barely_trained(Match), Match, episodes=60)
    assert play(deterministic=False) == play(deterministic=False) != play()


def test_only_an_env_without_a_time_limit_is_cut(monkeypatch):
    monkeypatch.setattr("upslope.evaluation.episodes.STEP_LIMIT", 10)
    policy, endless = barely_trained(Ladder), partial(Ladder, length=None)
    with pytest.warns(UserWarning, match="2 of 2 episodes had not ended after 10 steps"):
        assert upslope.evaluate(policy, endless, episodes=2).returns == [17, 17]
    limited = upslope.evaluate(
        policy, lambda: gymnasium.wrappers.TimeLimit(endless(), 20), episodes=1
    )
    assert limited.returns == [37]


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (Box(-1, 1, (3,)), Box(-1, 1), r"observation space is Box.*\(2,\).*\(3,\)"),
        (Discrete(2), Box(-1, 1), "observation space"),
        (None, Box(-2, 2), "action space"),
        (None, Discrete(2), "action space"),
    ],
)
def test_the_wrong_env_is_refused(observations, actions, message):
    policy = barely_trained(partial(Spaces, None, Box(-1, 1)))
    with pytest.raises(upslope.Error, match=message):
        upslope.evaluate(policy, partial(Spaces, observations, actions), episodes=1)


def test_wrong_arguments_are_refused():
    with pytest.raises(upslope.Error, match="episodes cannot be 0"):
        upslope.evaluate(barely_trained(Match), Match, episodes=0)
    with pytest.raises(upslope.Error, match=r"upslope\.load"):
        upslope.evaluate("runs/a", Match, episodes=1)
