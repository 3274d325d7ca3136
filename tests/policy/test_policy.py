import json
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import scipy.stats
import torch
from gymnasium.spaces import Box, Discrete
from tiny_envs import Aim, Match, Spaces

import upslope
from upslope.policy.distributions import distribution_for

SMALL = upslope.PPO(envs=4, horizon=8, lr=0.01)
LARGEST = np.finfo(np.float32).max


@pytest.fixture(scope="module")
def discrete():
    return upslope.train(Match, SMALL, steps=32).policy


@pytest.fixture(scope="module")
def continuous():
    return upslope.train(partial(Aim, 50), SMALL, steps=200).policy


@pytest.mark.parametrize(
    "observations",
    [Box(-9, 9, (3,)), Box(0, 1, ()), Box(0, 9, (2, 3), np.int64), Discrete(4, start=2)],
)
@pytest.mark.parametrize(
    "actions",
    [Discrete(3, start=1), Box(-2, 5, (2, 2), np.float64), Box(0, np.inf, (1,)), Box(0, 1, ())],
)
def test_any_supported_spaces_train_save_load_and_act(observations, actions):
    trained = upslope.train(partial(Spaces, observations, actions), SMALL, steps=64).policy
    trained.save("policy.safetensors")
    loaded = upslope.load("policy.safetensors")
    batch = [observations.sample() for _ in range(3)]
    np.testing.assert_array_equal(loaded.act(batch), trained.act(batch))
    np.testing.assert_allclose(loaded.act(batch), [loaded.act(one) for one in batch], atol=1e-5)
    assert actions.contains(loaded.act(batch[0]))
    assert actions.contains(loaded.act(batch[0], deterministic=False))
    assert loaded.act(batch[:1]).shape == (1, *actions.shape)


def test_samples_are_scaled_to_the_bounds_and_clipped():
    low, high = np.float32([[10, 0, -np.inf, -LARGEST], [30, np.inf, np.inf, LARGEST]])
    samples = np.float32([[-3] * 4, [0.5] * 4, [3] * 4])
    assert distribution_for(Box(low, high), "auto").to_env(samples).tolist() == [
        [10, 0, -3, -3],
        [25, 0.5, 0.5, 0.5],
        [30, 3, 3, 3],
    ]


def test_acting_changes_nothing(continuous):
    before = continuous.act([50.5])
    continuous.act(np.full((1000, 1), 1e9))
    assert continuous.act([50.5]).tolist() == before.tolist()


def test_random_actions_follow_the_probabilities_and_the_mask(discrete):
    probabilities = discrete.probabilities(5, mask=[1, 0, 1])
    unmasked = discrete.probabilities(5)
    np.testing.assert_allclose(probabilities, unmasked * [1, 0, 1] / (1 - unmasked[1]))
    actions = discrete.act([5] * 10_000, mask=[1, 0, 1], deterministic=False)
    assert set(actions) == {-1, 1}
    assert scipy.stats.binomtest((actions == 1).sum(), 10_000, probabilities[2]).pvalue > 1e-9
    assert discrete.act([5, 5, 5], np.eye(3, dtype=bool)).tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[[5, 6]]], r"shape \(\).*given shape \(1, 2\)"),
        ([4], r"4 is not in Discrete\(3, start=5\)"),
        ([5.5], "5.5 is not in"),
        ([(5, {})], r"returns \(observation, info\)"),
        ([np.nan], "not a finite number"),
        ([5, [1, 1]], "one entry for each of the 3 actions"),
        ([[5, 6], [[1, 0, 0], [0, 0, 0]]], "no legal action"),
    ],
)
def test_a_wrong_observation_or_mask_is_explained(discrete, arguments, message):
    with pytest.raises(upslope.Error, match=message):
        discrete.act(*arguments)


def test_continuous_actions_have_no_probabilities_or_masks(continuous):
    with pytest.raises(upslope.Error, match="Probabilities are for Discrete actions"):
        continuous.probabilities([0])
    with pytest.raises(upslope.Error, match="Masks are for Discrete actions"):
        continuous.act([0], [1, 1])


def test_the_file_alone_gives_the_actions(continuous):
    """Follows docs/files.md, with nothing but NumPy."""
    continuous.save("policy.safetensors")
    tensors = safetensors.numpy.load_file("policy.safetensors")
    x = (np.array([50.3]) - tensors["moments.mean"]) / np.sqrt(tensors["moments.variance"] + 1e-12)
    for layer in 0, 2, 4:
        x = tensors[f"network.actor.{layer}.weight"] @ x + tensors[f"network.actor.{layer}.bias"]
        x = np.tanh(x) if layer < 4 else x
    np.testing.assert_allclose(continuous.act([50.3]), [20 + 10 * x[0], x[1]], atol=1e-5)


def described_as(policy, **changes):
    policy.save("changed")
    with safetensors.safe_open("changed", "numpy") as file:
        description = json.loads(file.metadata()["upslope"]) | changes
    tensors = safetensors.numpy.load_file("changed")
    return safetensors.numpy.save(tensors, {"upslope": json.dumps(description)})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda policy: b"", "damaged"),
        (lambda policy: pickle.dumps({}), "damaged"),
        (lambda policy: safetensors.numpy.save({"a": np.ones(1)}), "not an Upslope policy"),
        (lambda policy: described_as(policy)[:-9], "damaged"),
        (lambda policy: described_as(policy, hidden=[10**6] * 2, checksum=None), "weights do not"),
        (lambda policy: described_as(policy, frames=2), "do not match its checksum"),
        (lambda policy: described_as(policy, format=3), "Upgrade Upslope"),
    ],
)
def test_a_bad_file_is_refused_by_name(discrete, content, message):
    Path("bad.bin").write_bytes(content(discrete))
    with pytest.raises(upslope.Error, match=f"bad.bin.*{message}"):
        upslope.load("bad.bin")


def test_a_tilde_is_the_home_folder(discrete, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    discrete.save("~/policy.safetensors")
    assert [path.name for path in Path().iterdir()] == ["home"]
    assert upslope.load("~/policy.safetensors").act(5) == discrete.act(5)


def test_a_missing_policy_is_refused():
    with pytest.raises(upslope.Error, match="no policy at nowhere"):
        upslope.load("nowhere")


def test_masks_work_where_numpy_raises_on_underflow():
    policy = upslope.train("CartPole-v1", steps=1).policy
    with np.errstate(all="raise"):
        assert policy.probabilities([0, 0, 0, 0], mask=[0, 1]).tolist() == [0, 1]
        assert policy.act([0, 0, 0, 0], mask=[0, 1], deterministic=False) == 1


def test_a_tensor_that_requires_a_gradient_is_read_like_an_array():
    policy, tensor = upslope.train("CartPole-v1", steps=1).policy, torch.ones(4, requires_grad=True)
    assert policy.probabilities(tensor).tolist() == policy.probabilities(np.ones(4)).tolist()
    assert policy.act(tensor) == policy.act(np.ones(4))
