"""Plays a compiled env's whole rollout in one kernel: encoding, acting, stepping and resetting.

The kernel gives `LocalRunner`'s rollout to the last bit. It explains no failure: `LocalRunner`
plays that rollout again, and does.

The envs are *copies* of one compiled env. The kernel's arrays have a *row* for each step of each
copy: with `count` copies, row `time × count + index` belongs to copy `index`. `at(array, i)` is a
pointer to the i-th number of the flattened array.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from upslope.algorithm.collector import Played, RolloutError, Runner, Start
from upslope.algorithm.local_runner import LocalRunner
from upslope.algorithm.rollout import Rollout
from upslope.arrays import Array
from upslope.backends.numba import conversion, kernel
from upslope.backends.numba.actor import FusedActor, act, as_bytes
from upslope.backends.numba.distributions import Head
from upslope.backends.numba.pointers import Pointer, at, call_env
from upslope.backends.numba.turns import TurnRunner
from upslope.envs.compiled.definition import (
    MASK,
    RESET,
    RESULTS,
    REWARD,
    STEP,
    TERMINATED,
    generator_address,
)
from upslope.envs.compiled.env import compiled_copies
from upslope.envs.interface import Envs
from upslope.envs.sync import SyncEnvs
from upslope.errors import InputError
from upslope.policy.model import Agent

_NO_TIME_LIMIT = 2**62
_FAILED = -1


class _Steps(NamedTuple):
    """A rollout while the kernel fills it. Each array is `[row, ...]`, and the first three have
    rows for one more time, after the last step."""

    observations: Array
    features: Array
    masks: Array
    noise: Array
    actions: Array
    log_probs: Array
    rewards: Array
    terminated: Array
    truncated: Array
    final_features: Array
    """`[truncation, feature]`: where each truncated episode stopped."""


class _Copies(NamedTuple):
    """All copies of the env, as the kernel steps them."""

    address: int
    """The address of the env's machine code."""
    has_mask: bool
    states: Array
    """`[copy, number]`."""
    generators: Array
    """`[copy]`: the address of each one's random generator."""
    elapsed: Array
    """`[copy]`: the steps of each one's episode so far."""
    time_limits: Array
    encoding: Array
    """The table for `conversion.encode`."""
    decoding: Array
    """The table for `conversion.decode`."""
    action: Array
    """Room for the action of one call of the env."""
    results: Array
    """Room for what one call returns. That is a mask, or else the reward, whether the episode has
    terminated, and from `RESULTS` on, the observation."""


def fused_runner(
    envs: Envs, agent: Agent, actor: FusedActor, before_step: Callable[[], None] | None = None
) -> Runner:
    """Return the fastest runner for these envs. Only Python envs have calls of `before_step`."""
    if compiled_copies(envs):
        return KernelRunner(envs, agent, actor)
    if TurnRunner.suits(agent, actor):
        return TurnRunner(envs, agent, actor, before_step)
    return LocalRunner(envs, agent, actor, before_step)


class KernelRunner:
    """Plays rollouts of a compiled env.

    The envs keep their own state. It is gathered before each rollout, and handed back after it.
    """

    def __init__(self, envs: Envs, agent: Agent, actor: FusedActor) -> None:
        self.envs = envs
        self._agent = agent
        self._actor = actor
        self._copies = compiled_copies(envs)
        self._code = self._copies[0].core.code
        self._decoding = conversion.decoding_table(agent.distribution)
        self._time_limits = np.full(envs.count, _NO_TIME_LIMIT, np.int64)
        for index, copy in enumerate(self._copies):
            for wrapper in copy.time_limits:
                self._time_limits[index] = min(self._time_limits[index], wrapper._max_episode_steps)

    def run(self, start: Start) -> Played:
        """Play one rollout. Raises `RolloutError` if an env fails or the policy gives NaN."""
        steps = self._allocate_steps(start)
        copies = self._gather_copies()
        generator_states = [copy.core.np_random.bit_generator.state for copy in self._copies]

        program = self._actor.program
        workspace = self._actor.workspaces[0]
        workspace.load()
        truncations = _rollout(
            program.actor,
            workspace.memory,
            program.offsets,
            workspace.head,
            as_bytes(steps.features),
            steps,
            copies,
        )
        if truncations == _FAILED:
            # Rewind the envs, and let Python play the rollout again to explain the failure. The
            # kernel worked on copies of their states, so only their generators have changed.
            for copy, state in zip(self._copies, generator_states, strict=True):
                copy.core.np_random.bit_generator.state = state
            return LocalRunner(self.envs, self._agent, self._actor).run(start)

        # Now and then, the env's machine code is compared with its Python.
        try:
            self._copies[0].core.compilation.trial.play_on_if_due(copies.states[0])
        except InputError as error:
            raise RolloutError(len(steps.rewards), str(error)) from error
        self._hand_back(copies, steps)
        return self._as_played(steps, truncations)

    def _allocate_steps(self, start: Start) -> _Steps:
        """Return the arrays for a rollout, with the first observations and masks filled in."""
        encoder = self._agent.encoder
        horizon, count, _ = start.noise.shape
        rows = horizon * count
        observations = np.ascontiguousarray(start.observations).view(np.float64).reshape(count, -1)
        most_truncations = count * (1 + horizon // int(self._time_limits.min()))
        steps = _Steps(
            observations=np.empty((rows + count, observations.shape[1])),
            features=np.zeros((rows + count, encoder.size), np.float32),
            masks=np.ones((rows + count, self.envs.masks.shape[1]), bool),
            noise=start.noise.reshape(rows, -1),
            actions=np.empty((rows, self._actor.action_size), np.float32),
            log_probs=np.empty(rows, np.float32),
            rewards=np.empty(rows),
            terminated=np.empty(rows, bool),
            truncated=np.empty(rows, bool),
            final_features=np.zeros((most_truncations, encoder.size), np.float32),
        )
        steps.observations[:count] = observations
        steps.masks[:count] = self.envs.masks
        steps.features[:count] = encoder.encode(start.observations)
        return steps

    def _gather_copies(self) -> _Copies:
        """Copy the envs' states and clocks into arrays that the kernel can change."""
        states = []
        generators = []
        elapsed = []
        for copy in self._copies:
            states.append(copy.core.state)
            generators.append(generator_address(copy.core.np_random))
            elapsed.append(copy.time_limits[0]._elapsed_steps if copy.time_limits else 0)
        return _Copies(
            address=self._code.address,
            has_mask=self._code.has_mask,
            states=np.array(states),
            generators=np.array(generators, np.int64),
            elapsed=np.array(elapsed, np.int64),
            time_limits=self._time_limits,
            encoding=conversion.encoding_table(self._agent.encoder),
            decoding=self._decoding,
            action=np.empty(len(self._decoding)),
            results=np.empty(self._code.results),
        )

    def _hand_back(self, copies: _Copies, steps: _Steps) -> None:
        """Give the envs the states, the clocks and the masks with which the rollout ended."""
        endings = zip(self._copies, copies.states, copies.elapsed.tolist(), strict=True)
        for copy, state, elapsed in endings:
            copy.core.state[:] = state
            for wrapper in copy.time_limits:
                wrapper._elapsed_steps = elapsed
        assert isinstance(self.envs, SyncEnvs)
        self.envs.masks = steps.masks[-self.envs.count :].copy()

    def _as_played(self, steps: _Steps, truncations: int) -> Played:
        """Reshape the kernel's rows into the `[time, env]` arrays of a rollout."""
        count = self.envs.count

        def by_time(array: Array) -> Array:
            return array.reshape(len(array) // count, count, *array.shape[1:])

        rollout = Rollout(
            features=by_time(steps.features)[:-1],
            masks=by_time(steps.masks)[:-1],
            actions=by_time(steps.actions).astype(self._actor.action_dtype, copy=False),
            log_probs=by_time(steps.log_probs),
            rewards=by_time(steps.rewards),
            terminated=by_time(steps.terminated),
            truncated=by_time(steps.truncated),
            valid=by_time(np.ones_like(steps.truncated)),
            final_features=steps.final_features[:truncations],
            next_features=steps.features[-count:],
        )
        observations = np.frombuffer(steps.observations, self._agent.encoder.layout.dtype)
        return Played(rollout, by_time(observations), memory=None, infos={})


@kernel()
def _rollout(
    operations: Array,
    memory: Array,
    offsets: Array,
    head: Head,
    feature_bytes: Array,
    steps: _Steps,
    copies: _Copies,
) -> int:
    """Fill `steps` by playing the envs. Return the number of truncations, or `_FAILED`.

    The first four arguments are the actor. `feature_bytes` is a view of `steps.features`.
    """
    count = len(copies.states)
    actor = operations, memory, offsets, head
    arrays = feature_bytes, steps.masks, steps.noise, steps.actions, steps.log_probs
    truncations = 0
    for first_row in range(0, len(steps.rewards), count):
        act(*actor, *arrays, first_row, first_row + count)
        for index in range(count):
            row = first_row + index
            # The log-probability is squared as in `LocalRunner`, so both refuse the same numbers.
            if not math.isfinite(steps.log_probs[row] * steps.log_probs[row]):
                return _FAILED
            final_features = at(steps.final_features, truncations * steps.features.shape[1])
            if not _step(copies, index, head, steps, row, final_features):
                return _FAILED
            if not _observe(copies, index, head, steps, row + count):
                return _FAILED
            truncations += steps.truncated[row]
    return truncations


@kernel(inline=True)
def _step(
    copies: _Copies, index: int, head: Head, steps: _Steps, row: int, final_features: Pointer
) -> bool:
    """Step one copy with a row's action, and record the outcome. Return whether all went well.

    If the time limit is reached, the last observation is encoded into `final_features`. If the
    episode ends in either way, the copy is reset.
    """
    results = at(copies.results, 0)
    sampled = at(steps.actions, row * steps.actions.shape[1])
    conversion.decode(copies.decoding, head, sampled, at(copies.action, 0))
    if not _call(copies, index, STEP) or not math.isfinite(results[REWARD]):
        return False

    elapsed = at(copies.elapsed, index)
    elapsed[0] += 1
    terminated = results[TERMINATED] != 0
    truncated = elapsed[0] >= at(copies.time_limits, index)[0]
    steps.rewards[row] = results[REWARD]
    steps.terminated[row] = terminated
    steps.truncated[row] = truncated
    if truncated and not conversion.encode(copies.encoding, at(results, RESULTS), final_features):
        return False
    if terminated or truncated:
        elapsed[0] = 0
        return _call(copies, index, RESET)
    return True


@kernel(inline=True)
def _observe(copies: _Copies, index: int, head: Head, steps: _Steps, row: int) -> bool:
    """Record the observation that a copy has just returned, and its mask, in this row.

    Return whether both were valid.
    """
    observation = at(copies.results, RESULTS)
    features = at(steps.features, row * steps.features.shape[1])
    if not conversion.encode(copies.encoding, observation, features):
        return False
    size = len(copies.encoding)  # It has one record for each number of an observation.
    recorded = at(steps.observations, row * size)
    for number in range(size):
        recorded[number] = observation[number]

    if not copies.has_mask:
        return True
    mask = at(steps.masks, row * steps.masks.shape[1])
    if not _call(copies, index, MASK):
        return False
    return conversion.read_mask(head.edges, at(copies.results, 0), mask)


@kernel(inline=True)
def _call(copies: _Copies, index: int, operation: int) -> bool:
    """Have one copy `RESET`, `STEP` or give its `MASK`. Return whether it succeeded."""
    state = at(copies.states, index * copies.states.shape[1])
    generator = at(copies.generators, index)[0]
    action = at(copies.action, 0)
    results = at(copies.results, 0)
    status: int = call_env(copies.address, operation, state, action, generator, results)
    return status == 0
