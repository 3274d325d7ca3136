"""Stable-Baselines3's models: converted, and as baselines. SB3 itself gives the right answers."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import upslope
from upslope.errors import InputError

NUMBERS = Box(-3, 50, (2, 2))
LOPSIDED = Box(np.float32([-1, 0]), np.float32([3, 0.5]))


class Drawing(gymnasium.Env):
    def __init__(self, observations, actions):
        self.observation_space = observations
        self.action_space = actions
        observations.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def model_of(algorithm, observations, actions, normalizing=None, **options):
    """Return a model whose every weight is random, and whose statistics have seen some steps."""
    env = DummyVecEnv([lambda: Drawing(observations, actions)])
    if normalizing is not None:
        env = VecNormalize(env, **normalizing)
        for _ in range(20):
            env.reset()
    name = "MultiInputPolicy" if isinstance(observations, Dict) else "MlpPolicy"
    model = algorithm(name, env, seed=0, device="cpu", **options)
    for parameter in model.policy.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions", "normalizing", "options"),
    [
        (PPO, NUMBERS, Discrete(4), None, {}),
        (PPO, NUMBERS, LOPSIDED, {}, {}),
        (A2C, NUMBERS, LOPSIDED, None, {"policy_kwargs": {"net_arch": {"pi": [8], "vf": [4, 4]}}}),
        (A2C, Discrete(5), MultiDiscrete([2, 3]), {"norm_obs": False}, {}),
        (PPO, MultiDiscrete([3, 4]), MultiBinary(3), None, {"policy_kwargs": {"net_arch": []}}),
        (PPO, Dict(z=NUMBERS, a=Discrete(3)), Discrete(4), {"norm_obs_keys": ["z"]}, {}),
        (MaskablePPO, NUMBERS, MultiBinary(2), {}, {}),
    ],
)
def test_a_converted_policy_takes_the_models_actions(
    algorithm, observations, actions, normalizing, options
):
    model = model_of(algorithm, observations, actions, normalizing, **options)
    upslope.from_sb3(model).save("policy.safetensors")
    policy = upslope.load("policy.safetensors")
    taken = []
    for _ in range(50):
        observation = observations.sample()
        seen = observation if normalizing is None else model.env.normalize_obs(observation)
        taken.append(policy.act(observation))
        np.testing.assert_allclose(taken[-1], model.predict(seen, deterministic=True)[0], atol=1e-4)
    assert len(np.unique(taken, axis=0)) > 1


def test_the_masks_and_the_deviations_mean_the_same():
    model = model_of(MaskablePPO, NUMBERS, Discrete(4))
    observation, mask = NUMBERS.sample(), np.array([True, False, True, True])
    expected = model.policy.get_distribution(torch.tensor(observation[None]), mask)
    probabilities = upslope.from_sb3(model).probabilities(observation, mask)
    np.testing.assert_allclose(probabilities, expected.distribution.probs[0].detach(), atol=1e-5)

    model = model_of(PPO, NUMBERS, Box(-20, 40, (2,)))
    samples = upslope.from_sb3(model).act(np.stack([observation] * 4000), deterministic=False)
    np.testing.assert_allclose(samples.std(axis=0), model.policy.log_std.detach().exp(), rtol=0.08)


@pytest.mark.parametrize(
    ("algorithm", "normalizing", "options", "name"),
    [
        (PPO, None, {"policy_kwargs": {"activation_fn": torch.nn.ReLU}}, "activation_fn ReLU"),
        (PPO, None, {"use_sde": True}, "use_sde"),
        (PPO, {"clip_obs": 5}, {}, "clip_obs=5"),
    ],
)
def test_what_cannot_be_converted_is_named(algorithm, normalizing, options, name):
    with pytest.raises(InputError, match=name):
        upslope.from_sb3(model_of(algorithm, NUMBERS, LOPSIDED, normalizing, **options))


@pytest.mark.parametrize(
    ("algorithm", "name"), [(DQN, "MlpPolicy"), (RecurrentPPO, "MlpLstmPolicy")]
)
def test_any_other_model_is_refused_and_plays_as_a_baseline(algorithm, name):
    model = algorithm(name, "CartPole-v1", seed=0, device="cpu")
    with pytest.raises(InputError, match=algorithm.__name__):
        upslope.from_sb3(model)

    env = gymnasium.make("CartPole-v1")
    expected = []
    for seed in range(2):
        observation, _ = env.reset(seed=seed)
        memory, steps, is_over = None, 0, False
        while not is_over:
            action, memory = model.predict(observation, memory, deterministic=True)
            observation, _, is_over, _, _ = env.step(action)
            steps += 1
        expected.append(steps)
    assert upslope.evaluate(model, "CartPole-v1", episodes=2).returns == expected


def test_a_model_scores_as_its_conversion_does_and_that_trains_on():
    env = VecNormalize(DummyVecEnv([lambda: gymnasium.make("Pendulum-v1")]))
    model = A2C("MlpPolicy", env, seed=0, device="cpu").learn(50)
    policy = upslope.from_sb3(model)
    trained_on = upslope.train("Pendulum-v1", upslope.PPO(lr=1e-12), steps=1, init=policy).policy
    expected = upslope.evaluate(model, "Pendulum-v1", episodes=2).returns
    for player in policy, trained_on:
        returns = upslope.evaluate(player, "Pendulum-v1", episodes=2).returns
        assert returns == pytest.approx(expected, rel=1e-3)


def test_a_saved_model_is_pointed_to_the_conversion():
    PPO("MlpPolicy", "CartPole-v1", device="cpu").save("model")
    with pytest.raises(InputError, match=r"Stable-Baselines3.*from_sb3"):
        upslope.load("model.zip")
    with pytest.raises(InputError, match="takes a live"):
        upslope.from_sb3("model.zip")
