"""The `frames` setting."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from tiny_envs import MODES, Clock, Cue, vectorized
from watching import RAW, joined, watch

import upslope


class Recall(gymnasium.Env):
    """Shows a cue, then two blanks, and then pays for naming the cue."""

    observation_space, action_space = Dict(screen=Discrete(3)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return {"screen": self.cue}, {}

    def step(self, action):
        self.time += 1
        over = self.time == 3
        return {"screen": 2}, float(over and action == self.cue), over, False, {}


@pytest.mark.parametrize(("frames", "solved"), [(2, False), (3, True)])
def test_a_stack_remembers_just_as_far_as_it_reaches(frames, solved, backend):
    algorithm = upslope.PPO(frames=frames, envs=4, lr=0.01)
    upslope.train(Recall, algorithm, steps=3000, backend=backend, out="run")
    assert (upslope.evaluate(upslope.load("run"), Recall, episodes=40).mean == 1) == solved


@pytest.mark.parametrize("mode", MODES)
def test_stacks_and_their_bootstraps_are_those_of_gymnasiums_wrapper(mode):
    def wrapped():
        return FrameStackObservation(TransformObservation(Clock(), np.copy, None), 3)

    ours, theirs = (
        watch(
            vectorized(make, mode, 3),
            upslope.A2C(envs=3, horizon=5, frames=frames, **RAW),
            60,
            lambda rows: rows @ np.arange(6),
        )[1]
        for make, frames in [(Clock, 3), (wrapped, 1)]
    )
    for field in "features", "returns":
        assert joined(ours, field).tolist() == joined(theirs, field).tolist()


def test_the_policy_acts_on_a_stack_and_plays_a_plain_or_a_stacked_env():
    policy = upslope.train("CartPole-v1", upslope.PPO(frames=2), steps=3000).policy
    assert policy.act(np.zeros((2, 4))) in (0, 1)
    plain, stacked = (
        upslope.evaluate(policy, env, episodes=5).returns
        for env in ("CartPole-v1", lambda: FrameStackObservation(gymnasium.make("CartPole-v1"), 2))
    )
    assert plain == stacked
    with pytest.raises(upslope.Error, match=r"frames=2.*shape \(2, 4\).*FrameStackObservation"):
        policy.act(np.zeros(4))


def test_a_dicts_leaves_keep_their_names_in_any_order():
    observations = Dict([("z", Discrete(3)), ("a", Discrete(3))])
    env = partial(Cue, observations, lambda sample, cue: {**sample, "z": cue})
    policy = upslope.train(env, upslope.PPO(envs=8, horizon=8, frames=2), steps=3000).policy
    assert [policy.act({"z": [cue, cue], "a": [1, 1]}) for cue in range(3)] == [0, 1, 2]
