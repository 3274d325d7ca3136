"""Finds episodes that are only another one over again, and so are no new sample.

An env that ignores its seed repeats itself. It may be a backtest, keep a cursor into its data, or
draw from a generator that its constructor seeded.
"""

import pickle
import zlib
from collections import Counter
from collections.abc import Hashable, Sequence
from enum import Enum, auto

import numpy as np

from upslope.arrays import Array
from upslope.envs.info import Episode
from upslope.envs.interface import Envs
from upslope.envs.random_state import Generator, seed_globals, state_of
from upslope.envs.sync import SyncEnvs
from upslope.evaluation.players import Player
from upslope.policy.observation_layout import columns
from upslope.stats import can_recur_by_chance

TRIED_COPIES = 2
"""This many copies are tried, and any others are left as they were made."""

_TRIED_STEPS = 2000
_GLIMPSED_NUMBERS = 8

_TELLING_VARIETY = 4
"""This many different episodes do not come again in the same order by chance."""


class Luck(Enum):
    """What makes one episode of an env differ from another."""

    SEED = auto()
    """The seed, or the copy. Copies can play side by side."""
    HISTORY = auto()
    """The episodes that it has played before. Copies repeat each other."""
    UNKNOWN = auto()
    """Every episode starts alike, so it may be either."""


def luck_of(envs: Envs, seed: int) -> Luck:
    """Tell an env's kind from a few resets of new copies. No step is taken."""
    if not isinstance(envs, SyncEnvs):
        return _luck_of_vector_env(envs, seed)

    def first_observation(index: int, seed: int) -> bytes:
        return first_observations(envs.one(index), seed).tobytes()

    first = first_observation(0, seed)
    if first_observation(1, seed) != first:
        return Luck.SEED
    again = first_observation(0, seed)
    with_other_seed = first_observation(1, seed + 1)
    if again != first or _generator_states(envs.layers[0]) & _generator_states(envs.layers[1]):
        return Luck.HISTORY
    return Luck.UNKNOWN if with_other_seed == first else Luck.SEED


def carries_on(envs: Envs, player: Player, seed: int) -> bool:
    """Say whether two new copies play the same episode, and then another one, all from one seed.

    That finds what resets alone do not show, such as a cursor that only `step` moves.
    """
    if not isinstance(envs, SyncEnvs):
        return False

    first = episode_checksum(envs.one(0), player, seed)
    if episode_checksum(envs.one(0), player, seed) == first:
        return False
    return episode_checksum(envs.one(1), player, seed) == first


def episode_checksum(single: Envs, player: Player, seed: int) -> int:
    """Play an episode with every generator seeded, and checksum its observations and rewards."""
    env = player.fitted(single)
    seed_globals(np.random.SeedSequence(seed))
    act = player.start(env, np.random.default_rng(seed), range(1))
    observations, checksum = env.reset(seed), 0
    for _ in range(_TRIED_STEPS):
        checksum = zlib.crc32(observations.tobytes(), checksum)
        step = env.step(act(observations, env.masks))
        checksum = zlib.crc32(step.rewards.tobytes(), checksum)
        if step.terminated[0] or step.truncated[0]:
            break
        observations = step.observations
    return checksum


def first_observations(envs: Envs, seed: int) -> Array:
    """Reset the envs, with the global generators seeded too."""
    seed_globals(np.random.SeedSequence(seed))
    return envs.reset(seed).copy()


def _luck_of_vector_env(envs: Envs, seed: int) -> Luck:
    first = first_observations(envs, seed)
    start_alike = envs.count > 1 and len({row.tobytes() for row in first}) == 1
    if start_alike and first_observations(envs, seed).tobytes() != first.tobytes():
        return Luck.HISTORY
    return Luck.SEED


def _generator_states(layers: list[object]) -> set[bytes]:
    """After resets with different seeds, two copies share a state only if it ignores the seed."""
    states = set()
    for layer in layers:
        for value in getattr(layer, "__dict__", {}).values():
            if isinstance(value, Generator):
                states.add(pickle.dumps(state_of(value)))
    return states


def sample_labels(policy: Sequence[Episode], baseline: Sequence[Episode]) -> list[Hashable]:
    """Label each pair of episodes, so that pairs which repeat each other share a label.

    Two tosses of a coin may be equal and are still two samples. So equal episodes count as one only
    if the whole series runs in a cycle, or if they hold a number too exact to recur by chance.
    """
    ours = [_outline(episode) for episode in policy]
    theirs = [_outline(episode) for episode in baseline]
    cycle = _cycle_length(list(zip(ours, theirs, strict=True)))
    labels: list[Hashable] = [index % cycle for index in range(len(ours))]
    for side, outlines in enumerate([theirs, ours]):
        counts = Counter(outlines)
        for index, outline in enumerate(outlines):
            if counts[outline] > 1 and not all(map(can_recur_by_chance, outline)):
                labels[index] = side, outline
    return labels


def glimpse_of(observations: Array, row: int) -> tuple[float, ...]:
    """Return a few evenly spaced numbers of one observation, which tell episodes apart."""
    numbers = []
    for column in columns(observations):
        values = np.ravel(column[row])
        numbers += values[:: max(1, len(values) // _GLIMPSED_NUMBERS)].tolist()
    return tuple(numbers)


def _outline(episode: Episode) -> tuple[float, ...]:
    return episode.total, episode.length, *episode.glimpses


def _cycle_length(series: Sequence[Hashable]) -> int:
    """Return the period of a series, or its length if it has none that chance would not explain."""
    # overlaps[i] is the length of the longest start of the series that also ends at i, as in
    # Knuth, Morris and Pratt's search.
    overlaps = [0] * len(series)
    for index in range(1, len(series)):
        overlap = overlaps[index - 1]
        while overlap and series[index] != series[overlap]:
            overlap = overlaps[overlap - 1]
        overlaps[index] = overlap + (series[index] == series[overlap])
    period = len(series) - overlaps[-1]
    comes_twice = 2 * period <= len(series)
    if comes_twice or len(set(series[period:])) >= _TELLING_VARIETY:
        return period
    return len(series)
