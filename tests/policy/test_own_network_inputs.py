"""Which observations a user's network gets as the env gave them."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from tiny_envs import Spaces

import upslope
from upslope.policy import observation_encoder

RAW = {
    "flags": Box(0, 1, (3,), bool),
    "indices": Box(0, 500, (3,), np.int64),
    "table": Box(-1, 1, (2, 3)),
}
SPACE = Dict(**RAW, wide=Box(5, 9, (3,)), image=Box(0, 255, (8, 8, 1), np.uint8))
TINY = upslope.PPO(envs=2, horizon=16)


class Spy(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, observations):
        Spy.seen = {key: value[0].detach().numpy().copy() for key, value in observations.items()}
        return self.layer(observations["wide"])


def keys_seen_raw(policy):
    SPACE.seed(0)
    given = SPACE.sample()
    policy.act(given)
    return {key for key in given if np.array_equal(Spy.seen[key], given[key])}


def test_flags_indices_and_unit_boxes_arrive_as_they_were_given():
    run = upslope.train(partial(Spaces, SPACE), TINY, steps=64, network=Spy, out="run")
    assert keys_seen_raw(run.policy) == keys_seen_raw(upslope.load("run", network=Spy)) == {*RAW}


def test_a_stored_policy_keeps_its_encoding(monkeypatch):
    env = partial(Spaces, SPACE)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(observation_encoder, "_may_hold_flags", lambda _: False)
        upslope.train(env, TINY, steps=64, network=Spy, out="run")
    loaded = upslope.load("run", network=Spy)
    resumed = upslope.resume("run", env=env, network=Spy, steps=96).policy
    warm = upslope.train(env, TINY, steps=32, init=loaded).policy
    assert keys_seen_raw(loaded) == keys_seen_raw(resumed) == keys_seen_raw(warm) == set()


def test_a_networks_nan_is_not_blamed_on_too_little_normalization():
    class Root(Spy):
        def forward(self, observations):
            return self.layer(observations["wide"].sqrt())

    with pytest.raises(upslope.Error, match="turn normalize_observations off"):
        upslope.train(partial(Spaces, SPACE), TINY, steps=640, network=Root)
