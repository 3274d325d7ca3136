"""Finds out, by trying an env, what makes its episodes differ from each other.

An env that ignores its seed repeats itself. It may be a backtest, keep a cursor into its data, or
draw from a generator that its constructor seeded. Copies of such an env all play the same episodes.
"""

import pickle
import zlib
from enum import Enum, auto

import numpy as np

from upslope.arrays import Array
from upslope.envs.interface import Envs
from upslope.envs.random_state import global_states, seed_globals
from upslope.envs.sync import SyncEnvs
from upslope.evaluation.players import Player
from upslope.portable.generators import GENERATORS, state_of

TRIED_COPIES = 2
"""This many copies are tried, and any others are left as they were made."""

_MAX_TRIED_STEPS = 2000
"""An episode that is played on trial is cut here."""


class Variation(Enum):
    """What makes one episode of an env differ from another."""

    SEED = auto()
    """The seed, or the copy. Copies can play side by side."""
    HISTORY = auto()
    """The episodes that it has played before. Copies repeat each other."""
    UNKNOWN = auto()
    """Every episode starts alike, so resets cannot tell which of the two it is."""


def variation_of(envs: Envs, seed: int) -> Variation:
    """Find out what makes an env's episodes differ, by resetting two new copies a few times.

    No step is taken.
    """
    if not isinstance(envs, SyncEnvs):
        return _variation_of_vector_env(envs, seed)
    start = first_observations(envs.one(0), seed)
    other_copy_differs = starts_otherwise(envs.one(1), seed, start)
    if other_copy_differs:
        return Variation.SEED
    second_reset_differs = starts_otherwise(envs.one(0), seed, start)
    other_seed_differs = starts_otherwise(envs.one(1), seed + 1, start)
    # The two copies were last reset with different seeds. If they hold generators in the same state
    # even so, then `reset` does not seed those, and both copies will draw the same numbers.
    shared_states = _generator_states(envs.layers[0]) & _generator_states(envs.layers[1])
    if second_reset_differs or shared_states:
        return Variation.HISTORY
    if other_seed_differs:
        return Variation.SEED
    return Variation.UNKNOWN


def plays_by_history(envs: Envs, player: Player, seed: int) -> bool:
    """Say whether an env's episodes depend on the earlier ones, by playing up to three of them.

    They do if one copy plays two different episodes from the same seed, while a second new copy
    repeats the first of them, which rules out chance. This finds what resets alone do not show,
    such as a cursor that only `step` moves.
    """
    if not isinstance(envs, SyncEnvs):
        return False
    first_episode = episode_checksum(envs.one(0), player, seed)
    second_episode = episode_checksum(envs.one(0), player, seed)
    if second_episode == first_episode:
        return False
    return episode_checksum(envs.one(1), player, seed) == first_episode


def episode_checksum(single_env: Envs, player: Player, seed: int) -> int:
    """Play an episode with every generator seeded, and checksum its observations and rewards."""
    env = player.fitted(single_env)
    seed_globals(np.random.SeedSequence(seed))
    act = player.start(env, np.random.default_rng(seed), range(1))
    observations = env.reset(seed)
    checksum = 0
    for _ in range(_MAX_TRIED_STEPS):
        checksum = zlib.crc32(observations.tobytes(), checksum)
        step = env.step(act(observations, env.masks))
        checksum = zlib.crc32(step.rewards.tobytes(), checksum)
        if step.terminated[0] or step.truncated[0]:
            break
        observations = step.observations
    return checksum


def first_observations(envs: Envs, seed: int) -> Array:
    """Reset the envs, with the global generators seeded too, and return their observations."""
    seed_globals(np.random.SeedSequence(seed))
    return envs.reset(seed).copy()


def starts_otherwise(envs: Envs, seed: int, earlier_start: Array) -> bool:
    """Reset the envs, and say whether their observations differ from those of an earlier reset."""
    return first_observations(envs, seed).tobytes() != earlier_start.tobytes()


def drew_from_globals(seed: int) -> bool:
    """Say whether anything has drawn from the global generators since they were given this seed.

    To find out, this seeds them again and compares the states. They are left freshly seeded.
    """
    current_states = pickle.dumps(global_states())
    seed_globals(np.random.SeedSequence(seed))
    return pickle.dumps(global_states()) != current_states


def _variation_of_vector_env(envs: Envs, seed: int) -> Variation:
    """Do what `variation_of` does, for an env whose copies can only be reset all at once."""
    start = first_observations(envs, seed)
    distinct_starts = {observation.tobytes() for observation in start}
    copies_start_alike = envs.count > 1 and len(distinct_starts) == 1
    if copies_start_alike and starts_otherwise(envs, seed, start):
        return Variation.HISTORY
    return Variation.SEED


def _generator_states(layers: list[object]) -> set[bytes]:
    """Return the state of each random generator that an env or one of its wrappers holds."""
    states = set()
    for layer in layers:
        for value in getattr(layer, "__dict__", {}).values():
            # A `SystemRandom` has no state, and draws otherwise in each copy.
            if isinstance(value, GENERATORS) and state_of(value) is not None:
                states.add(pickle.dumps(state_of(value)))
    return states
