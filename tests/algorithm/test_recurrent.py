"""Recurrent policies: against torch's own LSTM, and learning against acting."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import gymnasium
import homemade
import numpy as np
import pytest
import torch
from agents import make_agent, make_learner
from folders import weights
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st
from mixed_envs import Recall, Shop
from tiny_envs import MODES, Clock, vectorized
from watching import RAW, train_with

import upslope
from upslope.algorithm.collector import EnvCollector
from upslope.algorithm.local_runner import LocalRunner
from upslope.algorithm.rollout import Batch, Rollout, minibatches
from upslope.backends.torch import learner as autograd
from upslope.backends.torch import lstm
from upslope.config.run import RunConfig
from upslope.envs.recipe import Recipe
from upslope.policy.memory import with_memory
from upslope.run import trainer
from upslope.run.setup import set_up

SMALL = {"envs": 3, "horizon": 11, "hidden": (8,), "recurrent": True}
lengths = st.lists(st.integers(1, 12), min_size=1, max_size=9)


class TorchsOwn(torch.nn.LSTM):
    def __init__(self, arrays):
        width, inputs = arrays["lstm.input.weight"].shape
        super().__init__(width, width)
        self.input = torch.nn.Linear(inputs, width)
        self.load_state_dict({k: torch.tensor(arrays[f"lstm.{k}"]) for k in self.state_dict()})

    def forward(self, inputs, state=None):
        return super().forward(self.input(inputs).tanh(), state)


def starts_of(lengths):
    return np.isin(np.arange(sum(lengths)), np.cumsum([0, *lengths]))


@given(lengths | st.just([1] * 60 + [90, 2, 40]), st.integers(0, 99))
def test_sequences_and_their_gradients_are_those_of_torchs_lstm(lengths, seed):
    agent = make_agent((Discrete(3), "auto"), hidden=(), critic=False, lstm=5, seed=seed)
    arrays, rng, size = agent.network.arrays(), np.random.default_rng(seed), sum(lengths)
    vectors, memory = (rng.standard_normal((size, width), np.float32) for width in (3, 10))
    actions, advantages = rng.integers(3, size=(size, 1)), rng.standard_normal(size, np.float32)

    cell, head = TorchsOwn(arrays), torch.nn.Linear(8, 3)
    head.load_state_dict({k: torch.tensor(arrays[f"actor.0.{k}"]) for k in ("weight", "bias")})
    inputs, hidden = torch.tensor(vectors), []
    for start, stop in pairwise(np.cumsum([0, *lengths])):
        hidden.append(cell(inputs[start:stop], torch.tensor(memory[[start]]).chunk(2, 1))[0])
    logits = head(torch.cat([inputs, torch.cat(hidden)], dim=1))
    expected = logits.log_softmax(-1).gather(1, torch.tensor(actions))[:, 0]
    (-expected * torch.tensor(advantages)).mean().backward()

    features, masks = with_memory(vectors, memory, agent.feature_dtype), np.ones((size, 3), bool)
    old = expected.detach().numpy()
    batch = Batch(features, masks, actions, old, advantages, advantages, starts_of(lengths))
    learner = make_learner("autograd", agent, upslope.PPO(entropy=0))
    np.testing.assert_allclose(learner.log_probs(batch), old, atol=1e-5)
    learner.compute_gradients(batch)
    gradients = agent.network.unflatten(learner.gradient.numpy())
    for name, parameter in cell.named_parameters("lstm"):
        np.testing.assert_allclose(gradients[name], parameter.grad, atol=1e-5)
    outputs, _ = agent.network.actor_outputs(vectors[:1], memory[:1])
    np.testing.assert_allclose(outputs, logits[:1].detach(), atol=1e-5)


def test_padding_stays_in_proportion_to_the_steps():
    lengths = np.array([2000, 700] + [1] * 5000)
    padded = sum(len(group) * lengths[group].max() for group in lstm._group_by_length(lengths))
    assert padded < 3 * lengths.sum()


def short_cartpoles():
    """Their episodes end even if the untrained policy happens to balance."""
    return gymnasium.make_vec("CartPole-v1", 3, max_episode_steps=25)


def linear(space):
    return torch.nn.Linear(space.shape[0], 4)


@pytest.mark.parametrize(
    ("env", "algorithm", "network"),
    [
        *((vectorized(Shop, mode, 3), upslope.PPO(**SMALL), None) for mode in MODES),
        (short_cartpoles, upslope.PPO(**SMALL, minibatches=11, end_at_reward=True), None),
        (short_cartpoles, upslope.REINFORCE(**SMALL), None),
        (homemade.Walk, upslope.A2C(**SMALL, frames=2), None),
        (homemade.Walk, upslope.PPO(**SMALL), linear),
        (homemade.Pictured, upslope.PPO(**SMALL), None),
    ],
)
@pytest.mark.sampled
def test_learning_sees_the_log_probabilities_of_acting(env, algorithm, network):
    """The weights are large, so that a wrong memory shows, and they never change."""
    with set_up(RunConfig(algorithm=algorithm, steps=300), Recipe(env, network=network)) as setup:
        setup.state.agent.network.actor[-1] *= 100
        learner, gaps, across_resets = trainer.learner_for(setup), [], []

        def compute_gradients(batch, original=learner.compute_gradients):
            gaps.append(abs(learner.log_probs(batch) - batch.old_log_probs).max())
            alone = learner.log_probs(batch._replace(starts=None))
            gaps.append(abs(alone - batch.old_log_probs).max())
            as_one = learner.log_probs(batch._replace(starts=np.zeros(batch.size, bool)))
            across_resets.append(abs(as_one - batch.old_log_probs).max())
            return original(batch)

        learner.compute_gradients, learner.apply_gradients = compute_gradients, lambda lr: 0.0
        rows = train_with(setup, learner)
    assert rows[-1]["episodes"] > 5
    assert max(gaps) < 1e-4 < 0.01 < max(across_resets)


@pytest.mark.parametrize("mode", MODES)
def test_memory_starts_at_zero_and_a_time_limit_bootstraps_with_the_episodes_own(mode):
    algorithm = upslope.PPO(**SMALL, **RAW)
    with set_up(RunConfig(algorithm=algorithm), Recipe(vectorized(Clock, mode, 3))) as setup:
        learner, arrays = trainer.learner_for(setup), setup.state.agent.network.arrays()
        collector = EnvCollector(LocalRunner(setup.envs, setup.state.agent, learner), algorithm)
        rollouts = [collector.collect(setup.state)[0] for _ in range(2)]
    cell = TorchsOwn(arrays)

    def value(length, time):
        """After a whole episode up to this time, from no memory."""
        episode = torch.tensor([[length, past] for past in range(int(time) + 1)])
        units = np.hstack([episode[-1], cell(episode)[0][-1].detach()])
        units = np.tanh(arrays["critic.0.weight"] @ units + arrays["critic.0.bias"])
        return (arrays["critic.2.weight"] @ units + arrays["critic.2.bias"]).item()

    for rollout in rollouts:
        assert len(rollout.final_features) > 3
        for features in rollout.flatten(rollout.features), rollout.final_features:
            expected = [value(*shown) for shown in features["f0"].tolist()]
            np.testing.assert_allclose(learner.values(features), expected, atol=1e-5)


@given(st.integers(1, 20), st.integers(1, 4), st.integers(1, 6), st.integers(0, 99))
def test_minibatches_are_whole_sequences_and_hold_each_step_once(time, envs, parts, seed):
    rng = np.random.default_rng(seed)
    ended, idle = rng.random((2, time, envs)) < 0.2
    idle[0, 0] = False
    numbers = np.arange(time * envs).reshape(time, envs)
    fields = dict.fromkeys(Rollout.__dataclass_fields__, numbers)
    rollout = replace(Rollout(**fields), terminated=ended, truncated=ended & idle, valid=~idle)
    parts = min(parts, steps := int((~idle).sum()))
    batches = list(minibatches(rollout, numbers, numbers, 1, parts, rng, recurrent=True))
    assert len(batches) == parts
    assert sorted(np.concatenate([batch.actions for batch in batches])) == numbers[~idle].tolist()
    for batch in batches:
        assert batch.starts[0]
        for sequence in np.split(batch.actions, np.flatnonzero(batch.starts)[1:]):
            assert (np.diff(sequence) == envs).all()
            assert not ended.flat[sequence[:-1]].any()
            after = sequence[-1] + envs
            is_whole = after >= numbers.size or ended.flat[sequence[-1]] or idle.flat[after]
            assert is_whole or len(sequence) == steps // parts


@given(lengths, st.integers(1, 30))
def test_chunks_cut_only_a_sequence_that_is_too_long(lengths, most):
    owners = np.repeat(np.arange(len(lengths)), lengths)
    chunks = [chunk.actions for chunk in Batch(*[owners] * 6, starts_of(lengths)).chunks(most)]
    assert np.concatenate(chunks).tolist() == owners.tolist()
    assert max(map(len, chunks)) <= most
    assert all(a[-1] != b[0] or lengths[b[0]] > most for a, b in pairwise(chunks))


def test_images_in_chunks_give_the_whole_batchs_step(monkeypatch):
    train = partial(upslope.train, homemade.Pictured, upslope.A2C(**SMALL), steps=66)
    whole = train().policy
    monkeypatch.setattr(autograd, "CHUNK_PIXELS", 12 * 64)
    first, second = (np.frombuffer(weights(each), np.float32) for each in (whole, train().policy))
    np.testing.assert_allclose(first, second, atol=1e-5)


@pytest.mark.parametrize("name", ["REINFORCE", "A2C", "A3C", "PPO"])
@pytest.mark.sampled
def test_every_algorithm_learns_to_remember(name):
    algorithm = getattr(upslope, name)(recurrent=True, envs=8, horizon=16, hidden=(16,), lr=0.01)
    upslope.train(Recall, algorithm, steps=5000, out="run")
    assert upslope.evaluate(upslope.load("run"), Recall, episodes=40).mean == 1


def test_a_warm_start_inherits_the_memory_and_cannot_add_one():
    plain, recurrent = (
        upslope.train(Recall, upslope.PPO(**SMALL | {"recurrent": flag}), steps=1).policy
        for flag in (False, True)
    )
    again = upslope.train(Recall, upslope.A2C(lr=1e-12), steps=1, init=recurrent).policy
    first, second = (np.frombuffer(weights(each), np.float32) for each in (again, recurrent))
    np.testing.assert_allclose(first, second, atol=1e-9)
    with pytest.raises(upslope.Error, match="recurrent is True, but the init policy was made"):
        upslope.train(Recall, upslope.PPO(recurrent=True), init=plain)


def test_the_fused_learner_and_a_change_within_a_run_are_refused(command):
    flags = "train", "ppo", "CartPole-v1", "--recurrent", "--steps=1", "--out=run"
    status, _, err = command(*flags, "--backend=fused")
    assert (status, "has no recurrent policy" in err, Path("run").exists()) == (2, True, False)
    assert command(*flags)[0] == 0
    settings = Path("run/settings.toml")
    settings.write_text(settings.read_text().replace("recurrent = true", ""))
    assert "recurrent was True, and cannot change to False" in command("resume", "run")[2]
