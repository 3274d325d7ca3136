"""The whole state of an env's random generator: what it draws next, and what it spawns next."""

from typing import Any

import numpy as np

from upslope.envs.random_state import Generator, set_state, state_of

_SEEDS = "seed_sequence"


def whole_state_of(generator: Generator) -> Any:
    state = state_of(generator)
    if (seeds := _seeds_of(generator)) is not None:
        state[_SEEDS] = seeds
    return state


def set_whole_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator) and _SEEDS in state:
        state = dict(state)
        seeds = state.pop(_SEEDS)
        if seeds != _seeds_of(generator):
            # Only its constructor sets the sequence, and the env must keep the same object.
            bits: Any = generator.bit_generator
            bits.__init__(np.random.SeedSequence(**seeds))
    set_state(generator, state)


def _seeds_of(generator: Generator) -> dict[str, Any] | None:
    """Return the arguments of the `SeedSequence` that `spawn` draws on, as JSON holds them."""
    if not isinstance(generator, np.random.Generator):
        return None
    sequence = generator.bit_generator.seed_seq
    if not isinstance(sequence, np.random.SeedSequence):
        return None
    entropy: Any = sequence.entropy
    return {
        "entropy": [int(word) for word in np.ravel(np.array(entropy, object))],
        "spawn_key": [int(number) for number in sequence.spawn_key],
        "pool_size": sequence.pool_size,
        "n_children_spawned": sequence.n_children_spawned,
    }
