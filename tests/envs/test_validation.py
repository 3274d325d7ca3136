"""What an env returns is read as it was meant, or refused by its name."""

from fractions import Fraction
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode, VectorEnv
from tiny_envs import Spaces, vectorized

import upslope
from upslope.errors import InputError

SMALL = upslope.PPO(envs=2, horizon=10)


class Five(gymnasium.Env):
    """Five steps that pay 1 each. `bend` has functions that change what `step` returns."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, values=5, **bend):
        self.values, self.bend = values, bend

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        step = {
            "observation": np.zeros(1, np.float32),
            "reward": 1.0,
            "terminated": self.time == 5,
            **({"truncated": False} if self.values == 5 else {}),
            **({"info": {}} if self.values > 3 else {}),
        }
        return tuple(self.bend.get(name, lambda x: x)(value) for name, value in step.items())


class Batched(VectorEnv):
    """A hand-written vector env of one copy."""

    num_envs, metadata = 1, {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = Five.observation_space, Five.action_space

    def __init__(self, **bend):
        self.env = Five(**bend)

    def reset(self, *, seed=None, options=None):
        return self.env.reset()[0][None], {}

    def step(self, actions):
        *values, _ = self.env.step(actions[0])
        self.env.time %= 5
        return *([value] for value in values), {}


FORMS = {
    "plain": lambda bend: partial(Five, **bend),
    "adapted": lambda bend: upslope.adapt(partial(Five, **bend), actions=2, max_steps=9),
    "sync": lambda bend: vectorized(partial(Five, **bend), AutoresetMode.NEXT_STEP, 2),
    "batched": lambda bend: partial(Batched, **bend),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "bend",
    [
        *({"terminated": kind} for kind in (int, float, np.bool_, np.atleast_1d, torch.tensor)),
        {"terminated": lambda over: over or None},
        *({"reward": kind} for kind in (bool, np.float16, np.atleast_1d, torch.tensor, Fraction)),
        {"reward": lambda reward: [reward]},
        {"info": lambda _: None},
        {"observation": lambda numbers: numbers.tolist()},
    ],
)
def test_a_value_with_one_meaning_is_read(bend, form):
    row = upslope.train(FORMS[form](bend), SMALL, steps=1).metrics[0]
    assert (row["return"], row["length"]) == (5, 5)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("terminated", [False], r"terminated should be True or False.*\[False\].*one agent"),
        ("terminated", np.array([False, False]), "terminated should be True or False"),
        ("terminated", {"__all__": False}, 'terminated should be.*its "__all__"'),
        ("terminated", "False", "terminated should be True or False"),
        ("terminated", -0.5, "terminated should be.*the order"),
        ("truncated", (False,), "truncated should be True or False"),
        ("truncated", np.nan, "truncated should be True or False"),
        ("reward", None, "reward should be one number, but step returned None"),
        ("reward", [1.0, 2.0], r"reward should be one number.*\[1.0, 2.0\].*add them up"),
        ("reward", np.ones(2), "reward should be one number"),
        ("reward", {"a": 1.0}, "reward should be one number"),
        ("reward", np.ma.masked, "reward should be one number"),
        ("reward", "1", "reward should be one number"),
        ("reward", np.complex128(1j), "reward should be one number"),
    ],
)
def test_a_value_that_could_be_misread_is_refused(name, value, message, form):
    with pytest.raises(upslope.Error, match=f"after 0 steps: .*{message}"):
        upslope.train(FORMS[form]({name: lambda _: value}), SMALL, steps=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": 4, "terminated": lambda over: [over]}, "done should be True or False"),
        ({"values": 3, "terminated": lambda over: {"a": over}}, "done should be True or False"),
        ({"info": lambda _: [{}, {}]}, "info should be a dict"),
        ({"observation": lambda _: np.array(["1"])}, "holds '1', which is not a real number"),
        ({"observation": lambda _: np.array([1j])}, "holds 1j, which is not a real number"),
        ({"observation": lambda _: [None]}, "holds None, which is not a real number"),
    ],
)
def test_the_other_values_are_held_to_their_contract_in_evaluation_too(options, message):
    policy = upslope.train(Five, SMALL, steps=1).policy
    for run in partial(upslope.train, steps=1), partial(upslope.evaluate, policy, episodes=1):
        with pytest.raises(upslope.Error, match=message):
            run(Five, env_options=options)


class ParallelEnv:
    """PettingZoo's interface."""

    possible_agents = ("a", "b")
    reset = step = observation_space = action_space = lambda self, agent: Discrete(2)


class DummyVecEnv:
    """Stable-Baselines3's interface."""

    num_envs, observation_space, action_space = 2, Box(0, 1, (1,)), Discrete(2)
    reset = step = step_async = step_wait = lambda self: np.zeros((2, 1))


@pytest.mark.parametrize("as_instance", [False, True])
@pytest.mark.parametrize(
    ("kind", "message"),
    [(ParallelEnv, "PettingZoo env.*several agents"), (DummyVecEnv, "VecEnv.*makes one env")],
)
def test_another_librarys_interface_is_named(kind, message, as_instance):
    with pytest.raises(InputError, match=message):
        upslope.train(kind() if as_instance else kind)


@pytest.mark.parametrize(
    ("spaces", "message"),
    [
        ({"observations": Discrete(10**9)}, r"Discrete\(1000000000\) has over.*use a Box"),
        ({"observations": Dict(a=MultiDiscrete([2**62] * 2))}, r"at \['a'\] has over"),
        ({"observations": Discrete(16 * 10**6)}, "likely cause is the observation's 16,000,000"),
        ({"actions": Discrete(10**9)}, r"action space Discrete\(1000000000\) has over"),
    ],
)
def test_a_huge_discrete_space_is_refused_as_the_cause(spaces, message):
    with pytest.raises(InputError, match=message):
        upslope.train(Spaces, env_options=spaces)
