"""A masked action is never taken, wherever the mask comes from."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from tiny_envs import MODES, Ladder, Spaces, vectorized

import upslope
from upslope.errors import TrainingWarning

PRIZES = np.arange(4.0)
SMALL = {"envs": 3, "horizon": 8}


class Shop(gymnasium.Env):
    """Three visits, each with some of four prizes in stock. Taking another is an error. The stock
    is one reused array, and is empty after the last visit."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(4, start=10)

    def __init__(self, stock=None):
        self.stock, self.fixed = np.zeros(4, np.int8), stock

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.visits = 0
        return self.restock()

    def step(self, action):
        assert self.stock[action - 10], "a masked action was taken"
        regret = PRIZES[self.stock == 1].max() - PRIZES[action - 10]
        self.visits += 1
        observation, info = self.restock()
        return observation, -regret, self.visits == 3, False, info

    def restock(self):
        self.stock[:] = 0
        if self.visits < 3:
            self.stock[self.np_random.integers(4, size=2)] = 1
        return self.show(np.zeros(1, np.float32))


class InInfo(Shop):
    def show(self, observation):
        return observation, {"action_mask": self.stock if self.fixed is None else self.fixed}


class InMethod(Shop):
    def show(self, observation):
        return observation, {}

    def action_masks(self):
        return [bool(entry) for entry in self.stock]


class InObservation(Shop):
    observation_space = Dict(action_mask=MultiBinary(4), rest=Shop.observation_space)

    def show(self, observation):
        return {"action_mask": self.stock, "rest": observation}, {}


class InWrapper(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.wrappers.RecordEpisodeStatistics(InMethod()))


class InProperty(Shop):
    show = InMethod.show

    @property
    def action_masks(self):
        return self.stock * (self.visits >= 0)  # It cannot be read before the first reset.


class InAttribute(Shop):
    def show(self, observation):
        self.action_masks = self.stock.copy()
        return observation, {}


class InSingularMethod(Shop):
    show, action_mask = InMethod.show, InMethod.action_masks


class InPluralInfo(Shop):
    def show(self, observation):
        return observation, {"action_masks": self.stock}


class InPluralObservation(Shop):
    observation_space = Dict(action_masks=MultiBinary(4), rest=Shop.observation_space)

    def show(self, observation):
        return {"action_masks": self.stock, "rest": observation}, {}


class InUndeclaredKey(InObservation):
    observation_space = Dict(rest=Shop.observation_space)


class BesideATable(InInfo):
    """An attribute that is no mask of the present state does not displace the info's."""

    action_masks = np.ones((9, 4))


SOURCES = [InInfo, InMethod, InObservation, InWrapper]
SPELLINGS = [InProperty, InAttribute, InSingularMethod, InPluralInfo, InPluralObservation]


@pytest.mark.parametrize(
    "env",
    [
        *(vectorized(source, mode, 3) for source in [*SPELLINGS, BesideATable] for mode in MODES),
        InUndeclaredKey,
        lambda: gymnasium.wrappers.TimeLimit(InProperty(), 9),
        upslope.adapt(InProperty, actions=Shop.action_space),
        lambda: gymnasium.vector.AsyncVectorEnv([InProperty] * 3, context="fork"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*use of fork", "error:.*action mask")
def test_a_mask_is_obeyed_however_it_is_offered(env):
    policy = upslope.train(env, upslope.PPO(lr=0.05, hidden=(), **SMALL), steps=900).policy
    assert upslope.evaluate(policy, env, episodes=12).mean == 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("where", ["reset", "step"])
def test_a_mask_from_only_one_of_reset_and_step_is_pointed_out(where, mode):
    class Patchy(Ladder):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], {
                "action_mask": [1, 1]
            } if where == "reset" else {}

        def step(self, action):
            return *super().step(action)[:4], {"action_mask": [1, 1]} if where == "step" else {}

    with pytest.warns(TrainingWarning, match="mask at some times and not at others"):
        upslope.train(vectorized(Patchy, mode, 3), upslope.PPO(**SMALL), steps=1)


def test_a_policy_obeys_a_plural_key_only_if_it_fits_the_actions():
    def probabilities(mask):
        env = partial(Spaces, Dict(action_masks=Box(1, 1, (len(mask),))))
        return upslope.train(env, steps=1).policy.probabilities({"action_masks": mask})

    assert probabilities([0, 1]).tolist() == [0, 1]
    assert probabilities([0, 1, 0, 1]).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("kind", [upslope.REINFORCE, upslope.A2C, upslope.PPO])
@pytest.mark.sampled
def test_no_masked_action_is_taken_and_the_best_legal_one_is_learned(kind, source, mode, backend):
    env = vectorized(source, mode, 3)
    run = upslope.train(env, kind(lr=0.05, hidden=(), **SMALL), steps=900, backend=backend)
    assert upslope.evaluate(run.policy, env, episodes=12).mean == 0
    upslope.evaluate(run.policy, env, episodes=12, deterministic=False)


@pytest.mark.long
def test_a3c_obeys_masks_too(backend):
    # The workers race, so no seed fixes the result. Small steps keep it from settling too soon.
    run = upslope.train(InInfo, upslope.A3C(lr=0.01, **SMALL), steps=8000, backend=backend)
    assert upslope.evaluate(run.policy, InInfo, episodes=20).mean == 0


@pytest.mark.parametrize("source", SOURCES)
def test_stacked_frames_use_the_newest_mask(source):
    policy = upslope.train(source, upslope.PPO(frames=3, **SMALL), steps=200).policy
    assert upslope.evaluate(policy, source, episodes=30, deterministic=False).mean < 0
    if source is InObservation:
        stack = {"action_mask": np.eye(4)[:3], "rest": np.zeros((3, 1))}
        assert policy.probabilities(stack).tolist() == [0, 0, 1, 0]


def test_the_entropy_is_that_of_the_legal_actions(backend):
    rows = upslope.train(InInfo, upslope.A2C(envs=64, horizon=64), steps=1, backend=backend).metrics
    # Two draws from four prizes differ three times in four.
    assert rows[0]["entropy"] == pytest.approx(0.75 * np.log(2), abs=0.02)


@pytest.mark.parametrize(
    ("stock", "message"),
    [
        ([0, 0, 0, 0], "no legal action"),
        ([1, 1], "each of the 4 actions, and this one has 2"),
        ([0, 2, 3, 1], "holds 2"),
        ([0, -np.inf, 0, 0], "holds -inf"),
    ],
)
@pytest.mark.parametrize("mode", MODES[:2])
def test_a_mask_that_makes_no_sense_is_an_error(stock, message, mode):
    with pytest.raises(upslope.Error, match=message):
        upslope.train(vectorized(partial(InInfo, np.array(stock)), mode, 2))


def test_running_out_of_legal_actions_in_mid_episode_is_an_error():
    class Endless(InInfo):
        def step(self, action):
            observation, reward, _, _, info = super().step(action)
            return observation, reward, False, False, info

    with pytest.raises(upslope.Error, match=r"Endless failed after 32 steps.*no legal action"):
        upslope.train(Endless)
    with pytest.raises(upslope.Error, match="no legal action"):
        upslope.evaluate(upslope.train(InInfo, steps=1).policy, Endless, episodes=1)


@pytest.mark.parametrize("whole", [True, False])
def test_each_part_of_a_multi_discrete_action_has_its_own_mask(whole, backend):
    class Parts(Spaces):
        def action_masks(self):
            return np.array([0, 1, 1, 0, 1]) if whole else (np.array([0, 1]), np.array([1, 0, 1]))

        def step(self, action):
            taken.add(tuple(action))
            return super().step(action)

    taken = set()
    upslope.train(partial(Parts, actions=MultiDiscrete([2, 3])), steps=1, backend=backend)
    assert taken == {(1, 0), (1, 2)}


def test_a_policy_joins_the_mask_in_its_observation_with_the_one_it_is_given():
    policy = upslope.train(InObservation, steps=1).policy
    observation = {"action_mask": [1, 1, 0, 0], "rest": [0.0]}
    assert policy.probabilities(observation)[2:].tolist() == [0, 0]
    assert policy.act(observation, mask=[0, 1, 1, 0]) == 11
    with pytest.raises(upslope.Error, match="no legal action"):
        policy.act(observation, mask=[0, 0, 1, 1])
    with pytest.raises(upslope.Error, match="1 or True for each legal action"):
        policy.act(observation, mask=[-1e9, 0, -1e9, 0])
