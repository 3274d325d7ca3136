"""Takes the policy's turns between the steps of Python envs, in one kernel for a whole rollout.

The kernel is a generator. It is given its arrays once, and each turn only resumes it, where a call
of a kernel and of NumPy's functions would each cost more than their arithmetic. It gives
`LocalRunner`'s rollout to the last bit. `at(array, i)` is a pointer to the i-th number of the
flattened array.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from upslope.algorithm.local_runner import LocalRunner, RolloutBuffer
from upslope.arrays import Array
from upslope.backends.numba import conversion, kernel
from upslope.backends.numba.actor import FusedActor, act, as_bytes
from upslope.backends.numba.distributions import Head
from upslope.backends.numba.pointers import at
from upslope.envs.compiled.definition import packed_dtype
from upslope.envs.interface import Envs
from upslope.policy.action_layout import ActionLayout
from upslope.policy.model import Agent
from upslope.policy.observation_layout import columns, is_image


class _Turns(NamedTuple):
    """What the kernel reads and fills. Arrays are `[row, ...]`, by time and then by env."""

    observations: Array
    masks: Array
    rewards: Array
    noise: Array
    features: Array
    feature_bytes: Array
    actions: Array
    log_probs: Array
    env_actions: Array
    """`[env, number]`: the latest actions, as `conversion.decode` writes them."""


class TurnRunner(LocalRunner):
    """A `LocalRunner` whose policy encodes, acts and decodes in a kernel."""

    actor: FusedActor

    def __init__(
        self, envs: Envs, agent: Agent, actor: FusedActor, before_step: Callable[[], None] | None
    ) -> None:
        super().__init__(envs, agent, actor, before_step)
        layout = ActionLayout(agent.distribution.space)
        self._decoding = conversion.decoding_table(agent.distribution)
        self._packed_dtype = packed_dtype(layout.leaves.values())
        self._env_dtype = layout.dtype.base

    @staticmethod
    def suits(agent: Agent, actor: FusedActor) -> bool:
        """Say whether every observation is kept as float64, and one thread acts."""
        encoder = agent.encoder
        has_images = encoder.images or any(map(is_image, encoder.layout.leaves.values()))
        return not has_images and len(actor.workspaces) == 1

    def _policy_turns(self, buffer: RolloutBuffer, noise: Array) -> Iterator[Array]:
        """Yield the envs' actions for each time. Their outcome must be in `buffer` by the next."""
        horizon, env_count, _ = noise.shape
        rows = horizon * env_count
        turns = _Turns(
            observations=np.frombuffer(buffer.observations, np.float64),
            masks=buffer.masks.reshape(rows + env_count, -1),
            rewards=buffer.rewards,
            noise=noise.reshape(rows, -1),
            features=buffer.features.reshape(rows + env_count, -1),
            feature_bytes=as_bytes(buffer.features),
            actions=np.empty((rows, self.actor.action_size), np.float32),
            log_probs=buffer.log_probs.ravel(),
            env_actions=np.empty((env_count, len(self._decoding))),
        )
        decoded = np.frombuffer(turns.env_actions, self._packed_dtype)
        if self._env_dtype.names is None:  # A plain space's actions are no records.
            [decoded] = columns(decoded)
        # The generator counts no references, so each array that it reads needs a name here.
        encoding = conversion.encoding_table(self.agent.encoder)
        program = self.actor.program
        workspace = self.actor.workspaces[0]
        actor = program.actor, workspace.memory, program.offsets, workspace.head

        for time, is_sound in enumerate(_take_turns(*actor, turns, encoding, self._decoding)):
            if not is_sound:
                self._read_outcome(buffer, time - 1)  # This raises, if an env is to blame.
                raise buffer.failure(time)
            if time < horizon:
                yield decoded.astype(self._env_dtype)
        actions = turns.actions.reshape(horizon, env_count, -1)
        buffer.actions = actions.astype(self.actor.action_dtype, copy=False)


@kernel()
def _take_turns(
    operations: Array,
    memory: Array,
    offsets: Array,
    head: Head,
    turns: _Turns,
    encoding: Array,
    decoding: Array,
) -> Iterator[bool]:
    """Encode each time's observations and act on them, and yield whether all numbers were sound.

    The observations after the last step are only encoded.
    """
    count = len(turns.env_actions)
    actor = operations, memory, offsets, head
    arrays = turns.feature_bytes, turns.masks, turns.noise, turns.actions, turns.log_probs
    for first_row in range(0, len(turns.features), count):
        is_sound = True
        for row in range(first_row, first_row + count):
            observation = at(turns.observations, row * len(encoding))
            features = at(turns.features, row * turns.features.shape[1])
            is_sound &= conversion.encode(encoding, observation, features)
            if row >= count:
                is_sound &= math.isfinite(at(turns.rewards, row - count)[0])

        if first_row < len(turns.actions):
            act(*actor, *arrays, first_row, first_row + count)
            for index in range(count):
                row = first_row + index
                # It is squared as in `LocalRunner`, so that both refuse the same numbers.
                is_sound &= math.isfinite(turns.log_probs[row] * turns.log_probs[row])
                sampled = at(turns.actions, row * turns.actions.shape[1])
                env_action = at(turns.env_actions, index * len(decoding))
                conversion.decode(decoding, head, sampled, env_action)
        yield is_sound
