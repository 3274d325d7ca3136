"""The episodes that choose the best policy and decide `stop_at` do not favour short ones."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from folders import checkpoints_in, outcome, stopped, weights
from gymnasium.spaces import Discrete

import upslope
from upslope.algorithm.fair_sample import LENGTH, RETURN, FairSampler


def samples_from(rng, envs, horizon, rollouts, draw_length):
    """Yields each sample, with every episode that has started, as (start, env, length)."""
    sampler, started = FairSampler(), [(0, env, draw_length(rng)) for env in range(envs)]
    current = list(started)
    for rollout in range(rollouts):
        ended, outcomes = np.zeros((horizon, envs), bool), []
        for time in range(horizon):
            now = rollout * horizon + time + 1
            for env, (start, _, length) in enumerate(current):
                if start + length == now:
                    ended[time, env] = True
                    outcomes.append([started.index(current[env]), length, 0])
                    current[env] = (now, env, draw_length(rng))
                    started.append(current[env])
        open_lengths = np.array([now - start for start, *_ in current])
        sample = sampler.advance(ended, np.reshape(outcomes, (-1, 3)), open_lengths)
        if sample is not None:
            yield sample, started


@pytest.mark.parametrize(("envs", "horizon"), [(1, 50), (5, 7), (16, 64), (50, 3)])
def test_a_sample_is_of_episodes_that_started_one_after_another(envs, horizon):
    rng, count = np.random.default_rng(envs), 0
    for sample, started in samples_from(rng, envs, horizon, 60, lambda r: r.choice([1, 2, 30])):
        first = int(sample[0, RETURN])
        assert sample[:, RETURN].tolist() == list(range(first, first + 32))
        assert sample[:, LENGTH].tolist() == [length for *_, length in started[first:][:32]]
        count += 1
    assert count >= 3


def test_the_first_sample_has_its_share_of_long_episodes():
    def draw_length(rng):
        return 200 if rng.random() < 0.2 else 2

    shares = []
    for seed in range(60):
        sample, _ = next(samples_from(np.random.default_rng(seed), 16, 32, 99, draw_length))
        shares.append(np.mean(sample[:, LENGTH] == 200))
    assert np.mean(shares) > 0.2 - 3 * np.sqrt(0.2 * 0.8 / 32 / 60)


class Grasp(gymnasium.Env):
    """Six in ten succeed at once. The others run into the time limit."""

    observation_space = action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.is_lucky = 0, self.np_random.random() < 0.6
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, float(self.is_lucky), self.is_lucky, self.time == 150, {"won": self.is_lucky}


@pytest.mark.parametrize("metric", ["return", "info/won"])
def test_an_impossible_goal_is_not_reached_and_a_possible_one_is(metric):
    settings = upslope.A2C(envs=40, horizon=16)
    for seed in range(3):
        rows = upslope.train(Grasp, settings, steps=15_000, seed=seed, metric=metric, stop_at=0.95)
        assert rows.metrics[-1]["step"] >= 15_000
        assert max(row[metric] for row in rows.metrics) == 1
    with pytest.warns(UserWarning, match="The very first"):
        rows = upslope.train(Grasp, settings, steps=15_000, metric=metric, stop_at=0.1).metrics
    assert rows[-1]["step"] < 15_000


def test_a_sample_scores_the_policy_that_was_acting_when_it_was_chosen():
    """The first update ends over 32 episodes, and the failures among them take nine more."""
    train = partial(upslope.train, Grasp, upslope.A2C(envs=40, horizon=16), steps=10 * 640)
    train(out="run")
    untrained = upslope.load(checkpoints_in("run")[0])
    assert weights(upslope.load("run/best.safetensors")) == weights(untrained)


def test_a_run_resumes_exactly_while_a_sample_waits():
    stopped(Grasp, upslope.A2C(envs=40, horizon=16), at=2000, steps=15_000, metric="info/won")
    upslope.resume("run", env=Grasp)
    assert outcome("run") == outcome("whole")
