"""The whole state of an env's random generator: what it draws next, and what it spawns next.

A NumPy `Generator` spawns children from its `SeedSequence`, which its ordinary state leaves out.
"""

from typing import Any

import numpy as np

from upslope.portable.generators import set_state, state_of

_SEED_SEQUENCE_KEY = "seed_sequence"


def whole_state_of(generator: Any) -> Any:
    """Return a generator's state, with its seed sequence if it has one."""
    state = state_of(generator)
    seed_sequence = _seed_sequence_of(generator)
    if seed_sequence is not None:
        state[_SEED_SEQUENCE_KEY] = seed_sequence
    return state


def set_whole_state(generator: Any, state: Any) -> None:
    """Give a generator, in place, a state from `whole_state_of`."""
    if isinstance(generator, np.random.Generator) and _SEED_SEQUENCE_KEY in state:
        state = dict(state)
        seed_sequence = state.pop(_SEED_SEQUENCE_KEY)
        if seed_sequence != _seed_sequence_of(generator):
            # Only its constructor sets the sequence, and the env must keep the same object.
            bit_generator: Any = generator.bit_generator
            bit_generator.__init__(np.random.SeedSequence(**seed_sequence))
    set_state(generator, state)


def _seed_sequence_of(generator: Any) -> dict[str, Any] | None:
    """Return the arguments of the `SeedSequence` that `spawn` draws on, as JSON holds them."""
    if not isinstance(generator, np.random.Generator):
        return None
    sequence = generator.bit_generator.seed_seq
    if not isinstance(sequence, np.random.SeedSequence):
        return None
    return {
        "entropy": _as_integers(sequence.entropy),
        "spawn_key": _as_integers(sequence.spawn_key),
        "pool_size": sequence.pool_size,
        "n_children_spawned": sequence.n_children_spawned,
    }


def _as_integers(numbers: Any) -> list[int]:
    """Return one integer of any size, or a sequence of them, as a list of Python's own."""
    return [int(number) for number in np.ravel(np.array(numbers, object))]
