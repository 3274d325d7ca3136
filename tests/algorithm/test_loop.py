"""What reaches the loss, and what the critic learns, in every autoreset mode."""

from functools import partial

import numpy as np
import pytest
from tiny_envs import MODES, Aim, Clock, Ladder, vectorized
from watching import RAW, joined, watch

import upslope
from upslope.algorithm.collector import EnvCollector
from upslope.algorithm.local_runner import LocalRunner
from upslope.config.run import RunConfig
from upslope.envs.recipe import Recipe
from upslope.policy.normalization import Moments
from upslope.run.setup import set_up
from upslope.run.trainer import learner_for, run_training

WORTH = {"terminated": [1, 2, 2], "both": [1, 2, 2], "truncated": [1.5, 3, 4]}

each_mode = pytest.mark.parametrize("mode", MODES)


@each_mode
@pytest.mark.parametrize("ending", WORTH)
@pytest.mark.parametrize("kind", [upslope.REINFORCE, upslope.A2C, upslope.PPO])
@pytest.mark.sampled
def test_the_critic_learns_the_true_values(kind, ending, mode, backend):
    env = vectorized(partial(Ladder, ending), mode, 2)
    algorithm = kind(envs=2, horizon=5, minibatches=1, gamma=0.5, lr=0.1, hidden=(), **RAW)
    with set_up(RunConfig(algorithm=algorithm, steps=1500, backend=backend), Recipe(env)) as setup:
        run_training(setup)
        values = learner_for(setup).values(np.eye(3, dtype=np.float32))
    np.testing.assert_allclose(values, WORTH[ending], atol=0.03)


@each_mode
@pytest.mark.parametrize("horizon", [1, 2, 7])
def test_each_real_step_is_used_once_with_its_true_successor(mode, horizon):
    # With V = 10 × time and λ = 0, a step from time t is worth (t + 1) + 10 (t + 1) / 2.
    algorithm = upslope.A2C(envs=3, horizon=horizon, gamma=0.5, gae_lambda=0, **RAW)
    run, batches = watch(vectorized(Clock, mode, 3), algorithm, 90, lambda rows: 10 * rows[:, 1])
    lengths, times = joined(batches, "features").T

    assert len(times) == run.metrics[-1]["step"]
    for length in 2, 3, 4:
        seen = times[lengths == length]
        assert seen.tolist() == [step % length for step in range(len(seen))]
    assert joined(batches, "returns").tolist() == (6 * (times + 1)).tolist()
    assert joined(batches, "advantages").tolist() == (6 * (times + 1) - 10 * times).tolist()


@each_mode
def test_episode_metrics_leave_out_filler_steps(mode):
    env = vectorized(partial(Ladder, "truncated", 5), mode, 2)
    rows = upslope.train(env, upslope.PPO(envs=2, horizon=3), steps=100).metrics
    assert (rows[0]["return"], rows[0]["episodes"]) == (None, 0)
    assert {(row["return"], row["length"]) for row in rows[1:]} == {(0 + 1 + 2 + 2 + 2, 5)}
    assert all(row["episodes"] == row["step"] // 10 * 2 for row in rows)


@each_mode
@pytest.mark.parametrize("horizon", [1, 3, 8])
def test_reinforce_waits_for_whole_episodes(mode, horizon):
    # Without a baseline, a step's return is the sum of all later times in its episode.
    algorithm = upslope.REINFORCE(envs=3, horizon=horizon, gamma=1, baseline=False, **RAW)
    run, batches = watch(vectorized(Clock, mode, 3), algorithm, 100)
    assert sum(batch.size for batch in batches) == run.metrics[-1]["step"]
    lengths, times = joined(batches[:-1], "features").T  # The run's end cuts the last batch.
    expected = (lengths * (lengths + 1) - times * (times + 1)) / 2
    assert joined(batches[:-1], "returns").tolist() == expected.tolist()
    assert {(row["value_loss"], row["explained_variance"]) for row in run.metrics} == {(None, None)}


@each_mode
def test_reinforce_bootstraps_a_time_limit_from_the_baseline(mode):
    algorithm = upslope.REINFORCE(envs=3, horizon=3, gamma=1, **RAW)
    _, batches = watch(vectorized(Clock, mode, 3), algorithm, 100, lambda rows: 100 * rows[:, 1])
    lengths, times = joined(batches[:-1], "features").T
    expected = (lengths * (lengths + 1) - times * (times + 1)) / 2 + 100 * lengths
    assert joined(batches[:-1], "returns").tolist() == expected.tolist()


def test_reinforce_cuts_an_endless_episode_at_max_pending():
    algorithm = upslope.REINFORCE(envs=1, horizon=2, max_pending=6, gamma=1, baseline=False, **RAW)
    _, batches = watch(partial(Ladder, length=None), algorithm, 18)
    assert [batch.returns.tolist() for batch in batches] == [
        [9, 9, 8, 6, 4, 2],
        [12, 10, 8, 6, 4, 2],
        [12, 10, 8, 6, 4, 2],
    ]


@each_mode
def test_statistics_cover_exactly_the_real_steps(mode):
    algorithm = upslope.A2C(envs=1, horizon=4, gamma=0.5)
    with set_up(
        RunConfig(algorithm=algorithm, steps=30), Recipe(vectorized(Clock, mode, 1))
    ) as setup:
        length = int(setup.state.open_episodes.observations[0, 0])
        run_training(setup)
    times = np.arange(setup.state.step) % length
    moments = setup.state.agent.encoder.parts[0].moments
    np.testing.assert_allclose(moments.mean, [length, times.mean()])
    np.testing.assert_allclose(moments.variance, [0, times.var()], atol=1e-12)
    discounted = np.array([1, 2.5, 4.25, 6.125])[times]
    assert setup.state.reward_scale() == pytest.approx(np.sqrt(np.mean(discounted**2)))


def test_moments_match_numpy_on_a_large_offset():
    samples = np.random.default_rng(0).normal(1e9, [1, 30], (100, 2))
    moments = Moments.empty(2)
    for part in np.split(samples, [1, 1, 8, 70]):
        moments = moments.merged(Moments.of(part))
    np.testing.assert_allclose(moments.mean, samples.mean(axis=0), rtol=1e-14)
    np.testing.assert_allclose(moments.variance, samples.var(axis=0), rtol=1e-6)


def test_each_epoch_uses_each_sample_once_in_a_new_order():
    algorithm = upslope.PPO(envs=1, horizon=10, epochs=2, minibatches=3, target_kl=np.inf)
    _, batches = watch(Aim, algorithm, 10)
    first, second = (joined(epoch, "features")[:, 0] for epoch in (batches[:3], batches[3:]))
    assert [batch.size for batch in batches] == [3, 3, 4] * 2
    assert len(set(first)) == 10
    assert set(first) == set(second)
    assert first.tolist() != second.tolist()


@each_mode
@pytest.mark.parametrize("kind", [upslope.REINFORCE, upslope.A2C])
def test_returns_can_end_at_each_reward_while_episodes_are_reported_whole(kind, mode):
    # The ladder pays 0, 1, 2, 2. Only its first step waits for a later reward.
    algorithm = kind(envs=2, horizon=20, gamma=0.5, end_at_reward=True, **RAW)
    algorithm = algorithm.replace(gae_lambda=1) if kind is upslope.A2C else algorithm
    env = vectorized(partial(Ladder, "truncated", 4), mode, 2)
    run, batches = watch(env, algorithm, 1, lambda rows: np.full(len(rows), 100.0))
    rungs = joined(batches, "features").argmax(axis=1)
    assert joined(batches, "returns").tolist() == np.array([0.5, 1, 2])[rungs].tolist()
    assert (run.metrics[0]["return"], run.metrics[0]["length"]) == (5, 4)


def test_collecting_changes_no_total_and_no_statistic_until_they_are_merged():
    algorithm = upslope.A2C(envs=3, horizon=5)
    with set_up(RunConfig(algorithm=algorithm), Recipe(Clock)) as setup:
        state = setup.state
        runner = LocalRunner(setup.envs, setup.state.agent, learner_for(setup))
        collector = EnvCollector(runner, algorithm)
        rollout, statistics = collector.collect(state)
    assert rollout.features.shape == (5, 3, 2)
    assert (state.step, state.episodes, list(state.recent)) == (0, 0, [])
    assert [running.read().count for running in state.running] == [0, 0]
    state.merge(statistics)
    assert (state.step, state.episodes) == (15, rollout.truncated.sum())
    assert [running.read().count for running in state.running] == [15, 15]


def test_first_weights_are_orthogonal_and_follow_the_seed():
    def network(seed):
        config = RunConfig(algorithm=upslope.PPO(hidden=(8, 3)), seed=seed)
        with set_up(config, Recipe("CartPole-v1")) as setup:
            return setup.state.agent.network

    first = network(0)
    gains = [2**0.5, 2**0.5, 0.01, 2**0.5, 2**0.5, 1]
    for layer, gain in zip(first.actor + first.critic, gains, strict=True):
        np.testing.assert_allclose(np.linalg.svd(layer[:-1], compute_uv=False), gain, rtol=1e-5)
        assert not layer[-1].any()
    assert np.array_equal(first.parameters, network(0).parameters)
    assert not np.array_equal(first.parameters, network(1).parameters)
