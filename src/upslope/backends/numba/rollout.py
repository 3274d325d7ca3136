"""A compiled env's whole rollout in one kernel: encoding, acting, stepping and resetting.

The kernel repeats the arithmetic of `Encoder.encode` and of `to_env`, so it gives `LocalRunner`'s
rollout to the last bit. It explains no failure: `LocalRunner` plays that rollout again, and does.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from upslope.algorithm.collector import LocalRunner, Played, RolloutError, Runner, Start
from upslope.algorithm.rollout import Rollout
from upslope.arrays import Array
from upslope.backends.numba import kernel
from upslope.backends.numba.actor import FusedActor, act, as_bytes
from upslope.backends.numba.distributions import CIRCULAR, SQUASHED, Head
from upslope.backends.numba.intrinsics import Pointer, as_integers, at, call_env
from upslope.envs.compiled.definition import MASK, RESET, RESULTS, STEP, generator_address
from upslope.envs.compiled.env import compiled_copies
from upslope.envs.interface import Envs
from upslope.envs.sync import SyncEnvs
from upslope.errors import InputError
from upslope.policy.action_layout import ActionLayout
from upslope.policy.distributions import Distribution, holds_integers, integer_bounds, parts_of
from upslope.policy.model import Agent
from upslope.policy.observation_encoder import FEATURE_LIMIT, Encoder, OneHot, scale_of

_NO_LIMIT = 2**62

_ENCODING = np.dtype(
    [("place", "i8"), ("count", "i8"), ("mean", "f8"), ("scale", "f8"), ("limit", "f8")]
)
"""For each number of an observation. One with a `count` is one-hot, and starts at `mean`."""

_DECODING = np.dtype(
    [(name, "i8") for name in ("place", "is_integer", "is_single")]
    + [(name, "f8") for name in ("centre", "radius", "low", "high")]
)
"""For each number of a sampled action. A choice is added to its `centre`."""

_COPY = np.dtype([(name, "i8") for name in ("generator", "elapsed", "limit")])


class _Arrays(NamedTuple):
    """A rollout, as `[time × env, ...]`. The first three have one more time."""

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


def fused_runner(envs: Envs, agent: Agent, actor: FusedActor) -> Runner:
    return (KernelRunner if compiled_copies(envs) else LocalRunner)(envs, agent, actor)


class KernelRunner:
    """The envs keep their state. It is gathered before each rollout, and handed back after it."""

    def __init__(self, envs: Envs, agent: Agent, actor: FusedActor) -> None:
        self.envs, self._agent, self._actor = envs, agent, actor
        self._copies = compiled_copies(envs)
        self._code, self._decoding = self._copies[0].core.code, _decoding(agent.distribution)
        self._limits = [
            min([_NO_LIMIT, *(each._max_episode_steps for each in copy.time_limits)])
            for copy in self._copies
        ]

    def run(self, start: Start) -> Played:
        envs, actor, code, copies = self.envs, self._actor, self._code, self._copies
        arrays, own = self._arrays(start), actor.workspaces[0]
        states, table = np.array([copy.core.state for copy in copies]), np.zeros(envs.count, _COPY)
        table["generator"] = [generator_address(copy.core.np_random) for copy in copies]
        table["limit"] = self._limits
        table["elapsed"] = [c.time_limits[0]._elapsed_steps if c.time_limits else 0 for c in copies]
        generators = [copy.core.np_random.bit_generator for copy in copies]
        before = [generator.state for generator in generators]

        own.load()
        network = actor.program.actor, own.memory, actor.program.offsets, own.head
        scratch = np.empty(len(self._decoding)), np.empty(code.results)
        codes = _encoding(self._agent.encoder), self._decoding
        env = code.address, code.has_mask, states, table
        rest: tuple[Any, ...] = *codes, *env, *scratch
        truncations = _rollout(*network, as_bytes(arrays.features), arrays, *rest)
        if truncations < 0:
            for generator, state in zip(generators, before, strict=True):
                generator.state = state
            return LocalRunner(envs, self._agent, actor).run(start)
        try:
            copies[0].core.compilation.trial.play_on_if_due(states[0])
        except InputError as error:
            raise RolloutError(len(arrays.rewards), str(error)) from error

        for copy, state, elapsed in zip(copies, states, table["elapsed"].tolist(), strict=True):
            copy.core.state[:] = state
            for limit in copy.time_limits:
                limit._elapsed_steps = elapsed
        assert isinstance(envs, SyncEnvs)
        envs.masks = arrays.masks[-envs.count :].copy()
        return self._played(arrays, truncations)

    def _arrays(self, start: Start) -> _Arrays:
        encoder, (horizon, count, _) = self._agent.encoder, start.noise.shape
        steps, first = horizon * count, np.ascontiguousarray(start.observations).view(np.float64)
        most_truncations = count * (1 + horizon // min(self._limits))
        arrays = _Arrays(
            observations=np.empty((steps + count, first.size // count)),
            features=np.zeros((steps + count, encoder.size), np.float32),
            masks=np.ones((steps + count, self.envs.masks.shape[1]), bool),
            noise=start.noise.reshape(steps, -1),
            actions=np.empty((steps, self._actor.action_size), np.float32),
            log_probs=np.empty(steps, np.float32),
            rewards=np.empty(steps),
            terminated=np.empty(steps, bool),
            truncated=np.empty(steps, bool),
            final_features=np.zeros((int(most_truncations), encoder.size), np.float32),
        )
        arrays.observations[:count] = first.reshape(count, -1)
        arrays.masks[:count] = self.envs.masks
        arrays.features[:count] = encoder.encode(start.observations)
        return arrays

    def _played(self, arrays: _Arrays, truncations: int) -> Played:
        count = self.envs.count

        def by_time(array: Array) -> Array:
            return array.reshape(len(array) // count, count, *array.shape[1:])

        rollout = Rollout(
            features=by_time(arrays.features)[:-1],
            masks=by_time(arrays.masks)[:-1],
            actions=by_time(arrays.actions).astype(self._actor.action_dtype, copy=False),
            log_probs=by_time(arrays.log_probs),
            rewards=by_time(arrays.rewards),
            terminated=by_time(arrays.terminated),
            truncated=by_time(arrays.truncated),
            valid=by_time(np.ones_like(arrays.truncated)),
            final_features=arrays.final_features[:truncations],
            next_features=arrays.features[-count:],
        )
        observations = np.frombuffer(arrays.observations, self._agent.encoder.layout.dtype)
        return Played(rollout, by_time(observations), None, {})


def _encoding(encoder: Encoder) -> Array:
    tables, place = [], 0
    for part in encoder.parts:
        table = np.zeros(len(part.counts) if isinstance(part, OneHot) else part.size, _ENCODING)
        table["place"], table["scale"], table["limit"] = place + np.arange(len(table)), 1, np.inf
        if isinstance(part, OneHot):
            table["place"] = place + part.offsets
            table["count"], table["mean"] = part.counts, part.starts
        elif part.moments is not None:
            table["mean"], table["scale"] = part.moments.mean, scale_of(part.moments)
            table["limit"] = FEATURE_LIMIT
        tables.append(table)
        place += part.size
    return tables[0] if len(tables) == 1 else np.concatenate(tables)


def _decoding(distribution: Distribution) -> Array:
    choices, axes, place = [np.zeros(0, _DECODING)], [np.zeros(0, _DECODING)], 0
    for leaf in ActionLayout(distribution.space).leaves.values():
        table = np.zeros(math.prod(leaf.shape), _DECODING)
        table["place"], place = place + np.arange(len(table)), place + len(table)
        if not isinstance(leaf, Box):
            table["centre"] = np.ravel(getattr(leaf, "start", 0))
        elif holds_integers(leaf):
            table["is_integer"], (table["low"], table["high"]) = True, integer_bounds(leaf)
        else:
            table["is_single"] = leaf.dtype == np.float32
            table["low"], table["high"] = leaf.low.ravel(), leaf.high.ravel()
        (axes if isinstance(leaf, Box) else choices).append(table)
    table = np.concatenate(axes)
    if (continuous := parts_of(distribution)[1]) is not None:
        table["centre"] = continuous.bounds.centre.ravel()
        table["radius"] = continuous.bounds.radius.ravel()
    return np.concatenate([*choices, table])


@kernel()
def _rollout(
    operations: Array,
    memory: Array,
    offsets: Array,
    head: Head,
    feature_bytes: Array,
    arrays: _Arrays,
    encoding: Array,
    decoding: Array,
    env: int,
    has_mask: bool,
    states: Array,
    copies: Array,
    action: Array,
    results: Array,
) -> int:
    """Fills `arrays`. Returns the number of truncations, or −1 on any failure."""
    observations, features, masks, noise, actions, log_probs = arrays[:6]
    rewards, terminated, truncated, finals = arrays[6:]
    acting = operations, memory, offsets, head, feature_bytes, masks, noise, actions, log_probs
    count, width, truncations = len(copies), features.shape[1], 0
    given, returned, seen = at(action, 0), at(results, 0), at(results, RESULTS)
    for row in range(len(rewards)):
        index, following = row % count, row + count
        if index == 0:
            act(*acting, row, following)
        if not math.isfinite(log_probs[row] * log_probs[row]):
            return -1
        copy, state = copies[index], at(states, index * states.shape[1])
        _decode(decoding, head, at(actions, row * actions.shape[1]), given)
        if call_env(env, STEP, state, given, copy.generator, returned):
            return -1
        copy.elapsed += 1
        rewards[row], terminated[row] = returned[0], returned[1] != 0
        truncated[row] = copy.elapsed >= copy.limit
        is_sound = math.isfinite(returned[0])
        if truncated[row]:
            is_sound &= _encode(encoding, seen, at(finals, truncations * width))
            truncations += 1
        if terminated[row] or truncated[row]:
            copy.elapsed = 0
            is_sound &= not call_env(env, RESET, state, given, copy.generator, returned)
        is_sound &= _encode(encoding, seen, at(features, following * width))
        for i in range(len(encoding)):
            at(observations, following * len(encoding))[i] = seen[i]
        if has_mask:
            is_sound &= not call_env(env, MASK, state, given, copy.generator, returned)
            is_sound &= _read_mask(head.edges, returned, at(masks, following * masks.shape[1]))
        if not is_sound:
            return -1
    return truncations


@kernel(inner=True)
def _encode(encoding: Array, observation: Pointer, features: Pointer) -> bool:
    for index in range(len(encoding)):
        code = encoding[index]
        x = (observation[index] - code.mean) * code.scale
        if not math.isfinite(observation[index]) or (code.count and not 0 <= x < code.count):
            return False
        if code.count:
            features[code.place + np.int64(x)] = 1
        else:
            features[code.place] = (
                code.limit if x > code.limit else -code.limit if x < -code.limit else x
            )
    return True


@kernel(inner=True)
def _decode(decoding: Array, head: Any, sampled: Pointer, action: Pointer) -> None:
    for index in range(len(decoding)):
        code, x = decoding[index], sampled[index] * 1.0
        if index < len(head.edges) - 1:
            as_integers(action)[code.place] = np.int64(code.centre + x)
            continue
        x = math.tanh(x) if head.kind == SQUASHED else x / math.pi if head.kind == CIRCULAR else x
        x = code.centre + code.radius * x
        x = code.low if x < code.low else code.high if x > code.high else x
        if code.is_integer:
            as_integers(action)[code.place] = round(x)
        else:
            action[code.place] = np.float32(x) if code.is_single else x


@kernel(inner=True)
def _read_mask(edges: Array, numbers: Pointer, mask: Pointer) -> bool:
    """Whether it is all 0 and 1, with a legal choice in each group."""
    for group in range(len(edges) - 1):
        legal = 0.0
        for choice in range(edges[group], edges[group + 1]):
            if numbers[choice] != 0 and numbers[choice] != 1:
                return False
            mask[choice] = numbers[choice]
            legal += numbers[choice]
        if not legal:
            return False
    return True
