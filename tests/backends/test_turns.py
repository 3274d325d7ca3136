"""The kernel that takes the policy's turns, against the loop that does so with NumPy."""

import math

import gymnasium
import numpy as np
import pytest
from folders import weights
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import upslope
from upslope.algorithm.local_runner import LocalRunner
from upslope.backends.numba.turns import TurnRunner

SETTINGS = upslope.PPO(envs=3, horizon=10, epochs=1, minibatches=1, hidden=(8,), env_workers=0)
VECTOR = Box(-5, 5, (2,))
TREE = Dict(
    push=Box(-0.3, 0.7, (2, 2)),
    turn=Discrete(3, start=-1),
    count=Box(-2, 7, (1,), np.int16),
    choices=Tuple([MultiDiscrete([2, 3], start=[4, 0]), MultiBinary(2)]),
)


class Sampled(gymnasium.Env):
    """Shows samples of its space, and notes each action with its type.

    `fault` holds the values that replace an observation or a reward at its 14th step.
    """

    def __init__(self, observation_space, action_space, actions, fault):
        self.observation_space = observation_space
        self.action_space = action_space
        self.actions = actions
        self.fault = fault
        self.steps = 0

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space
        self.actions.append(action)
        self.steps += 1
        outcome = {"observation": self.observe(), "reward": self.np_random.normal()}
        if self.steps == 14:
            outcome |= self.fault
        terminated, truncated = self.np_random.random(2) < 0.1
        return outcome["observation"], outcome["reward"], terminated, truncated, {}


def train(observation_space, action_space, settings=SETTINGS, **fault):
    """Return the trained weights, and the actions that the envs got, as text."""
    actions = []
    run = upslope.train(
        lambda: Sampled(observation_space, action_space, actions, fault), settings, steps=90
    )
    with np.printoptions(precision=20):
        return weights(run.policy), repr(actions)


@pytest.fixture
def in_both_ways(monkeypatch):
    def call(function):
        with monkeypatch.context() as patch:
            patch.delattr(LocalRunner, "_policy_turns")
            in_kernel = function()
        monkeypatch.setattr(TurnRunner, "suits", lambda *_: False)
        return in_kernel, function()

    return call


@pytest.mark.parametrize(
    ("observation_space", "action_space", "changes"),
    [
        (VECTOR, Discrete(3, start=5), {}),
        (VECTOR, MultiDiscrete([[2, 3], [4, 2]], np.uint8), {"frames": 3}),
        (Discrete(4, start=-2), MultiBinary([2, 2]), {}),
        (Box(0, 9, (2, 3), int), Box(-1, 3, (2, 1)), {"normalize_observations": False}),
        (Box(-1, 1, ()), Box(0.1, 0.7, (), np.float64), {"distribution": "squashed"}),
        (MultiBinary(3), Box(0.1, 0.7, (3,), np.float16), {"distribution": "circular"}),
        (VECTOR, Box(-np.inf, np.inf, (2,)), {"envs": 100, "horizon": 1}),
        (VECTOR, Box(0, 200, (2,), np.uint8), {"envs": 1}),
        (VECTOR, Box(0, 1, (2,), bool), {}),
        (TREE, TREE, {}),
        (TREE, Tuple([Discrete(2)]), {}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_kernel_gives_numpys_run(observation_space, action_space, changes, in_both_ways):
    settings = SETTINGS.replace(**changes)
    in_kernel, in_numpy = in_both_ways(lambda: train(observation_space, action_space, settings))
    assert in_kernel == in_numpy


@pytest.mark.parametrize(
    ("observation_space", "fault", "words"),
    [
        (VECTOR, {"reward": math.inf}, "a reward is not a finite number"),
        (VECTOR, {"observation": [0, math.nan]}, "an observation is not a finite number"),
        (Discrete(4), {"observation": 4}, "The observation 4 is not in Discrete(4)"),
        (Discrete(4), {"observation": 1.5}, "The observation 1.5 is not in Discrete(4)"),
    ],
)
@pytest.mark.parametrize("horizon", [7, 10])  # The fault ends a rollout, or lies within one.
def test_the_kernel_refuses_what_numpy_does(observation_space, fault, words, horizon, in_both_ways):
    def fail():
        with pytest.raises(upslope.Error) as caught:
            train(observation_space, Discrete(2), SETTINGS.replace(horizon=horizon), **fault)
        return str(caught.value)

    in_kernel, in_numpy = in_both_ways(fail)
    assert in_kernel == in_numpy
    assert "failed after 39 steps" in in_kernel
    assert words in in_kernel
