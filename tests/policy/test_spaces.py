"""Each kind of space is learned, saved and acted on."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array
from tiny_envs import MODES, Cue, Spaces, vectorized

import upslope

NOISE = Box(-1, 1, (2, 2))
NESTED = Dict(
    noise=NOISE, inner=Tuple([MultiBinary(2), Dict(cue=Discrete(3, start=-5), size=Box(0, 1, ()))])
)

# A space, and how to show a cue from 0 to 2 in a sample of it.
OBSERVATIONS = {
    "Dict": (
        Dict(cue=Box(0, 2e3, (1,)), noise=NOISE),
        lambda s, cue: s | {"cue": np.float32([1e3 * cue])},
    ),
    "Tuple": (Tuple([NOISE, Discrete(3)]), lambda sample, cue: (sample[0], cue)),
    "nested": (
        NESTED,
        lambda s, cue: s | {"inner": (s["inner"][0], s["inner"][1] | {"cue": cue - 5})},
    ),
    "MultiDiscrete": (
        MultiDiscrete([4, 3], start=[0, 7]),
        lambda s, cue: np.array([s[0], cue + 7]),
    ),
    "MultiBinary": (MultiBinary(3), lambda _, cue: np.eye(3, dtype=np.int8)[cue]),
}

# A space, and the right action for each cue.
ACTIONS = {
    "start": (Discrete(3, start=-7), [-5, -7, -6]),
    "MultiDiscrete": (MultiDiscrete([2, 4], start=[5, -1]), [[5, 2], [6, -1], [6, 0]]),
    "MultiDiscrete grid": (MultiDiscrete([[2], [3]]), [[[0], [2]], [[1], [0]], [[1], [1]]]),
    "MultiBinary": (MultiBinary(3), [[0, 1, 1], [1, 0, 0], [1, 0, 1]]),
    "MultiBinary grid": (MultiBinary([1, 2]), [[[0, 1]], [[1, 0]], [[1, 1]]]),
}

QUICK = upslope.PPO(envs=4, horizon=64, lr=0.01)


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_observations_are_learned_and_survive_saving(name, backend):
    env = partial(Cue, *OBSERVATIONS[name])
    trained = upslope.train(env, QUICK, steps=3000, backend=backend, out="run").policy
    policy = upslope.load("run")
    assert upslope.evaluate(policy, env, episodes=40).mean == 1

    space, singles = env().observation_space, [env().reset(seed=seed)[0] for seed in range(4)]
    together = concatenate(space, singles, create_empty_array(space, 4))
    expected = [trained.probabilities(single) for single in singles]
    np.testing.assert_allclose(policy.probabilities(singles), expected, atol=1e-6)
    np.testing.assert_allclose(policy.probabilities(together), expected, atol=1e-6)


@pytest.mark.parametrize("name", ACTIONS)
def test_actions_are_learned_and_survive_saving(name, backend):
    space, answers = ACTIONS[name]
    env = partial(Cue, actions=space, answers=answers)
    upslope.train(env, QUICK, steps=4000, backend=backend, out="run")
    policy = upslope.load("run")
    assert policy.act([0, 1, 2]).tolist() == answers
    assert space.contains(policy.act(1, deterministic=False))


@pytest.mark.parametrize("mode", MODES)
def test_nested_observations_pass_through_every_vector_env_and_time_limit(mode):
    def cut():
        return gymnasium.wrappers.TimeLimit(Cue(*OBSERVATIONS["nested"]), 1)

    env = vectorized(cut, mode, 4)
    policy = upslope.train(env, QUICK, steps=4000).policy
    assert upslope.evaluate(policy, env, episodes=20).mean == 1


@pytest.mark.parametrize("distribution", ["squashed", "circular"])
@pytest.mark.sampled
def test_bounded_distributions_learn_several_dimensions(distribution, backend):
    space = Box(np.float32([10, -1, 0]), np.float32([30, 0, 360]))
    answers = np.array([[12, -0.5, 300], [25, -0.2, 90], [20, -0.8, 200]])

    class Near(Cue):
        def pay(self, action):
            return -np.square((action - answers[self.cue]) / (space.high - space.low)).sum()

    algorithm = upslope.PPO(envs=4, horizon=64, lr=3e-3, distribution=distribution)
    upslope.train(partial(Near, actions=space), algorithm, steps=16e3, backend=backend, out="run")
    misses = (upslope.load("run").act([0, 1, 2]) - answers) / (space.high - space.low)
    assert np.abs(misses).max() < 0.05


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"noise": np.zeros((2, 2))}, "cue"),
        ({"cue": [0, 1], "noise": np.zeros((2, 2))}, "shape"),
        ({"cue": [0], "noise": np.zeros(3)}, "noise"),
        ({"cue": [np.nan], "noise": np.zeros((2, 2))}, "nan"),
        ([0.0, 1.0], "cue"),
    ],
)
def test_a_wrong_dict_observation_is_named(observation, message):
    policy = upslope.train(partial(Cue, *OBSERVATIONS["Dict"]), steps=1).policy
    with pytest.raises(upslope.Error, match=message):
        policy.act(observation)


def test_nesting_has_a_limit():
    space = Discrete(2)
    for _ in range(17):
        space = Tuple([space])
    with pytest.raises(upslope.Error, match="16"):
        upslope.train(partial(Spaces, space))
    assert upslope.train(partial(Spaces, space[0]), upslope.A2C(envs=1), steps=1).metrics
