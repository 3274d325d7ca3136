"""A bonus for visiting new states, for tasks whose reward is hard to find.

States are counted in a few coarse grids, each laid at random over the features (Tang et al., 2017).
A step earns `1 / √visits` of the cells that it leads to. That helps where the reward says nothing
until a goal is reached, and does harm where the reward already shows the way. So `auto` pays the
bonus only until the env has given some *signals*: see `count_signals`.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from upslope.algorithm.collector import Collector
from upslope.algorithm.rollout import Rollout, Statistics
from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.policy.distributions import Distribution, parts_of
from upslope.policy.observation_layout import columns

AUTO_WEIGHT = 0.1
ENOUGH_SIGNALS = 16
"""The weight of `auto` falls with each signal, and is zero from this many on."""

_GRIDS = 8
_GRID_AXES = 3
_CELL_WIDTH = 0.25
"""In standard deviations of the observations."""
_COUNTERS = 4093
"""Each grid's cells are hashed into this many counters. It is a prime."""
_HASH_FACTORS = np.array([73856093, 19349663, 83492791])
_GRID_SEED = 0

_ORDINARY_SHARE = 0.9
"""The share of a rollout's rewards from which the cost of an action is worked out."""
_REWARD_TOLERANCE = 1e-4
"""A share of the typical reward. A smaller difference is taken for rounding."""


@dataclass
class ExploringCollector:
    """Adds the bonus to each rollout's rewards. The statistics keep the env's own rewards."""

    collector: Collector
    weight: float | Literal["auto"]
    """In units of the rewards as the learner sees them."""
    normalize_rewards: bool

    def collect(self, state: State) -> tuple[Rollout, Statistics]:
        """Play the next rollout, and count its visits and its signals in the state."""
        rollout, statistics = self.collector.collect(state)
        weight = self._weight_for(rollout, state)
        if weight == 0:
            state.visits = None
            return rollout, statistics
        if state.step == 0:  # The scales of the features and of the rewards are not known yet.
            return rollout, statistics

        if state.visits is None:
            state.visits = np.zeros((_GRIDS, _COUNTERS), np.float32)
        bonuses = weight * visit(_next_vectors(rollout), state.visits)
        if self.normalize_rewards:
            bonuses *= state.reward_scale()
        rewards = rollout.rewards + bonuses.reshape(rollout.rewards.shape)
        return replace(rollout, rewards=rewards), statistics

    def _weight_for(self, rollout: Rollout, state: State) -> float:
        """Return the bonus's weight for this rollout. Under `auto`, count its signals first."""
        if self.weight != "auto":
            return self.weight
        if state.signals < ENOUGH_SIGNALS and rollout.valid.any():
            state.signals += count_signals(rollout, state.agent.distribution)
        return AUTO_WEIGHT * max(0, 1 - state.signals / ENOUGH_SIGNALS)


def _next_vectors(rollout: Rollout) -> Array:
    """Return the feature vector that follows each step, `[time × env, feature]`."""
    following = np.concatenate([rollout.features[1:], rollout.next_features[None]])
    vectors = columns(following)[0]  # Any images and any memory come after it.
    return vectors.reshape(rollout.valid.size, -1)


def visit(vectors: Array, visits: Array) -> Array:
    """Count a visit to each of `[sample, feature]`, and return each one's novelty, from 0 to 1.

    `visits` is `[grid, counter]`, and is changed in place.
    """
    rng = np.random.default_rng(_GRID_SEED)
    feature_count = vectors.shape[1]
    axes = rng.standard_normal((feature_count, _GRIDS * _GRID_AXES)) / math.sqrt(feature_count)
    shifts = rng.random(_GRIDS * _GRID_AXES)
    cells = np.floor(vectors @ axes / _CELL_WIDTH + shifts).astype(np.int64)
    counters = cells.reshape(-1, _GRIDS, _GRID_AXES) @ _HASH_FACTORS % _COUNTERS
    grids = np.arange(_GRIDS)
    np.add.at(visits, (grids, counters), 1)
    return np.asarray((1 / np.sqrt(visits[grids, counters])).mean(axis=1), np.float64)


def count_signals(rollout: Rollout, distribution: Distribution) -> int:
    """Count the steps whose reward tells the agent something about where it is.

    A reward that is the same at every step does not, nor does a charge for the size of an action.
    So both are fitted to the rewards, and a signal is a reward that differs from the fit. The end
    of an episode is a signal too if its step pays or costs anything, since that then stops.
    """
    rewards = rollout.flatten(rollout.rewards)
    terms = _cost_terms(rollout.flatten(rollout.actions), distribution)
    # The signals would spoil the fit, so the rewards farthest from the median are left out of it.
    distances = np.abs(rewards - np.median(rewards))
    is_ordinary = distances <= np.quantile(distances, _ORDINARY_SHARE)
    coefficients, *_ = np.linalg.lstsq(terms[is_ordinary], rewards[is_ordinary], rcond=None)
    tolerance = _REWARD_TOLERANCE * np.abs(rewards[is_ordinary]).mean()
    is_unexplained = np.abs(rewards - terms @ coefficients) > tolerance
    is_telling_end = rollout.flatten(rollout.terminated) & (rewards != 0)
    return int(np.count_nonzero(is_unexplained | is_telling_end))


def _cost_terms(actions: Array, distribution: Distribution) -> Array:
    """Return a 1 for each step, and `|a|` and `a²` for each continuous axis, `[sample, term]`."""
    terms = [np.ones((len(actions), 1))]
    _, continuous = parts_of(distribution)
    if continuous is not None:
        axes = math.prod(continuous.space.shape)
        numbers = continuous.to_env(actions[:, -axes:]).reshape(-1, axes).astype(np.float64)
        terms += [np.abs(numbers), numbers**2]
    return np.hstack(terms)
