"""The bonus for new states, the rule by which `auto` pays it, and the floor under σ."""

import gymnasium
import numpy as np
import pytest
from folders import weights
from gymnasium.spaces import Box, Discrete
from tiny_envs import Spaces
from watching import RAW, joined, watch

import upslope
from upslope.algorithm.exploration import ENOUGH_SIGNALS, visit
from upslope.config.run import RunConfig
from upslope.envs.recipe import Recipe
from upslope.policy.policy import agent_of
from upslope.run.setup import set_up
from upslope.run.trainer import run_training


class Paying(gymnasium.Env):
    """Shows the time, and pays `pay(time, action)`. It terminates every `length` steps."""

    observation_space = Box(0, np.inf, (1,))
    action_space = Box(-3, 5, (2,))

    def __init__(self, pay, length=None):
        self.pay = pay
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        reward = float(self.pay(self.time, action))
        return np.float32([self.time]), reward, self.time == self.length, False, {}


@pytest.mark.parametrize(
    ("pay", "length", "signals"),
    [
        (lambda time, action: 0, None, 0),
        (lambda time, action: -1, None, 0),
        (lambda time, action: -0.1 * action @ action, None, 0),
        (lambda time, action: -1 - abs(action[1]), None, 0),
        (lambda time, action: 0, 20, 0),  # Falling into lava tells nothing, if it costs nothing.
        (lambda time, action: 1, 20, 4),
        (lambda time, action: time == 7, None, 1),
        (lambda time, action: 100 * (time % 30 == 0) - action @ action, None, 2),
    ],
)
def test_only_a_reward_that_the_action_does_not_explain_is_a_signal(pay, length, signals):
    config = RunConfig(algorithm=upslope.GePPO(envs=1, horizon=80), steps=80)
    with set_up(config, Recipe(lambda: Paying(pay, length))) as setup:
        run_training(setup)
    assert setup.state.signals == signals


def test_a_dense_reward_gets_no_bonus_at_all():
    policies = []
    for exploration in "auto", 0:
        algorithm = upslope.GePPO(horizon=ENOUGH_SIGNALS // 8, exploration=exploration)
        policies.append(upslope.train("Pendulum-v1", algorithm, steps=500).policy)
    assert weights(policies[0]) == weights(policies[1])


def test_novelty_is_one_over_the_root_of_the_visits():
    visits = np.zeros((8, 4093), np.float32)
    here, there = [0.0, 0.0], [5.0, -5.0]
    assert visit(np.array([here] * 4 + [there]), visits).tolist() == [0.5] * 4 + [1]
    assert visit(np.array([there] * 15), visits).tolist() == [0.25] * 15


def test_the_bonus_reaches_the_learner_and_not_the_reported_return():
    algorithm = upslope.PPO(envs=1, horizon=4, epochs=1, gamma=0, exploration=2, **RAW)
    run, batches = watch(lambda: Paying(lambda time, action: 1, length=1), algorithm, 12)
    # The first rollout has no bonus. The others visit one state for the 4th and the 8th time.
    expected = np.repeat([1, 1 + 2 / 4**0.5, 1 + 2 / 8**0.5], 4)
    np.testing.assert_allclose(joined(batches, "returns"), expected, rtol=1e-6)
    assert {row["return"] for row in run.metrics} == {1}


def test_images_cannot_be_counted():
    with pytest.raises(upslope.Error, match="not to images"):
        upslope.train(
            lambda: Spaces(Box(0, 255, (8, 8, 3), np.uint8), Discrete(2)),
            upslope.PPO(exploration=0.1),
        )


def final_deviation(pay, algorithm):
    run = upslope.train(lambda: Paying(pay, length=1), algorithm, steps=12_000)
    return np.exp(5 * np.tanh(agent_of(run.policy).network.raw_log_std / 5))


@pytest.mark.parametrize("kind", [upslope.REINFORCE, upslope.PPO])
def test_noise_falls_below_the_floor_only_on_the_axis_where_that_pays(kind):
    """The first axis decides the reward until its noise is as small as the env's own. The second
    has a hundredth of its weight."""
    rng = np.random.default_rng(0)

    def pay(time, action):
        return -((action - 1) ** 2) @ [1, 0.01] + 0.1 * rng.normal()

    algorithm = kind(envs=1, horizon=64, minibatches=1, hidden=(), lr=0.05, entropy=0)
    precise, careless = final_deviation(pay, algorithm)
    assert precise < 0.05
    assert careless > 0.18
    assert final_deviation(pay, algorithm.replace(std_floor=0))[1] < 0.15
