"""`Policy.initial_state` and `Policy.step`, for every kind of policy."""

import subprocess
import sys
from functools import cache

import gymnasium
import homemade
import numpy as np
import pytest
from gymnasium.wrappers import FrameStackObservation
from mixed_envs import Shop

import upslope


def cart_pole():
    return gymnasium.make("CartPole-v1")


def masked_shop():
    return Shop("observation")


@cache
def trained(env, **settings):
    algorithm = upslope.PPO(envs=2, horizon=16, hidden=(8,), lr=0.03, **settings)
    return upslope.train(env, algorithm, steps=64).policy


@pytest.mark.parametrize("env", [cart_pole, masked_shop, homemade.Pictured])
@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize("recurrent", [False, True])
def test_stepping_plays_the_episodes_of_an_evaluation(env, frames, recurrent):
    trained(env, frames=frames, recurrent=recurrent).save("policy")
    policy, played, returns = upslope.load("policy"), env(), []
    for seed in range(4):
        (obs, _), state, rewards, ended = played.reset(seed=seed), policy.initial_state(), [], ()
        while not any(ended):
            action, state = policy.step(obs, state)
            obs, reward, *ended, _ = played.step(action)
            rewards.append(reward)
        returns.append(sum(rewards))
    assert returns == pytest.approx(upslope.evaluate(policy, env, episodes=4).returns, abs=1e-4)


def test_the_stack_is_gymnasiums():
    policy = trained(masked_shop, frames=3)
    env, state = FrameStackObservation(masked_shop(), 3), policy.initial_state()
    stack, _ = env.reset(seed=0)
    for _ in range(3):
        masks = {key: frames[-1] for key, frames in stack["action_mask"].items()}
        action, state = policy.step({"wish": stack["wish"][-1], "action_mask": masks}, state)
        np.testing.assert_equal(action, policy.act(stack))
        stack, *_ = env.step(action)


def test_a_batch_has_a_state_for_each_row_and_no_state_is_changed():
    policy = trained("Pendulum-v1", frames=2, recurrent=True)
    batches = np.random.default_rng(0).normal(size=(4, 3, 3))
    states, alone = np.stack([policy.initial_state()] * 3), policy.initial_state()
    for time, batch in enumerate(batches):
        if time == 2:
            states[1] = alone = policy.initial_state()
        states.flags.writeable = False
        actions, states = policy.step(batch, states)
        action, alone = policy.step(batch[1], alone)
        np.testing.assert_allclose([*actions[1], *states[1]], [*action, *alone], atol=1e-5)


def test_masks_and_random_actions():
    policy = trained(cart_pole, recurrent=True)
    step = lambda *more: policy.step([0, 0, 0, 0], policy.initial_state(), *more)[0]  # noqa: E731
    assert (step([1, 0]), step([0, 1])) == (0, 1)
    assert {step(None, False) for _ in range(200)} == {0, 1}


@pytest.mark.parametrize("method", ["act", "probabilities"])
def test_a_recurrent_policy_says_what_to_call(method):
    with pytest.raises(upslope.Error, match=r"initial_state\(\).*policy\.step\(obs, state\)"):
        getattr(trained(cart_pole, recurrent=True), method)([0, 0, 0, 0])


@pytest.mark.parametrize(
    ("shape", "state", "words"),
    [
        ((4,), None, "should be 25 numbers, from initial_state"),
        ((4,), np.zeros(16), "should be 25 numbers"),
        ((3, 4), np.zeros(25), "one observation, not a stack of frames"),
        ((4,), np.zeros((2, 25)), "one observation, and a state of shape"),
        ((4,), np.full(25, np.nan), "the state is not a finite number"),
        ((5,), np.zeros(25), r"an observation of shape \(4,\)"),
    ],
)
def test_a_state_or_an_observation_that_does_not_fit_is_explained(shape, state, words):
    with pytest.raises(upslope.Error, match=words):
        trained(cart_pole, frames=3, recurrent=True).step(np.zeros(shape), state)


def test_a_recurrent_policy_loads_and_steps_without_torch():
    trained(cart_pole, recurrent=True).save("policy")
    script = (
        "import sys, upslope; policy = upslope.load('policy');"
        "policy.step([0, 0, 0, 0], policy.initial_state()); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
