"""Finds which of the env's observations a network's input was made from.

A replayed step may never have been acted on by a network. So the script's encoding is learned from
the steps that were: as the identity, as a linear map, or else state by state.
"""

from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.play import Play
from upslope.doctor.analysis.trace import Array, Op, unpacked
from upslope.doctor.recorder.recording import fingerprints

UNKNOWN = -1
UNSCALED = -2
"""An observation as the env gave it, in a script that otherwise encodes them."""
_MAX_PAIRS = 1000


class Read(NamedTuple):
    """What one forward pass read. Each array is by row."""

    states: Array
    """The fingerprints of the env's observations."""
    actions: Array | None
    """Where a critic is given actions as data."""
    actor_states: Array | None
    """Where an actor gives them, the observations that it read."""
    actor: Op | None


def linear_map(observations: Array, inputs: Array) -> Array:
    """`[feature + 1, input]`: the scale, and then the offset, that fit best."""
    return np.asarray(np.linalg.lstsq(_with_ones(observations), inputs, rcond=None)[0])


def mapped(observations: Array, weights: Array) -> Array:
    return np.asarray(_with_ones(observations) @ weights)


def _with_ones(observations: Array) -> Array:
    return np.hstack([observations, np.ones((len(observations), 1))])


class Observations:
    def __init__(self, play: Play) -> None:
        self._graph = graph = play.graph
        seen = (each for step in play.steps for each in (step.before, step.after) if each)
        self._values = {each.state: each.values for each in seen}
        acted = [(step.before, step.row) for step in play.training if step.before and step.row >= 0]
        # A script that learns from a fixed set of steps acts only in its evaluation.
        acted = acted or [(s.before, s.row) for s in play.steps if s.before and s.row >= 0]
        self._acted = {int(graph.states[row]): before.state for before, row in acted}
        if len(self._acted) < thresholds.NEARLY_ALL * len({before.state for before, _ in acted}):
            self._acted = {}  # Several observations give one input, which so names no step.
        same = sum(graph.states[row] == before.state for before, row in acted)
        self._is_identity = same >= len(acted) / 2
        pairs = [(before.values, graph.input(row)) for before, row in acted[-_MAX_PAIRS:]]
        known = [(a, b.ravel()) for a, b in pairs if a is not None and b is not None]
        sizes = [b.size for _, b in known] or [np.size(next(iter(self._values.values()), 0))]  # type: ignore[arg-type]
        self._width = Counter(sizes).most_common(1)[0][0]
        self._encoded: tuple[Array, Array, Array] | None = None
        if known and not self._is_identity:
            self._encode(
                *map(np.array, zip(*(p for p in known if p[1].size == self._width), strict=True))
            )
        self.read = cache(self._read)

    def _encode(self, observations: Array, inputs: Array) -> None:
        """Sorted along one direction, so that the nearest can be looked up."""
        if not np.isfinite(observations).all() or not np.isfinite(inputs).all():
            return
        weights = linear_map(observations, inputs)
        misses = np.abs(mapped(observations, weights) - inputs).max(axis=1)
        if (kept := misses <= np.quantile(misses, 0.8)).sum() > observations.shape[1] + 2:
            weights = linear_map(observations[kept], inputs[kept])  # A few pairs may be wrong.
        known = {
            s: v for s, v in self._values.items() if v is not None and len(v) == len(weights) - 1
        }
        table = mapped(np.array(list(known.values())), weights)
        keys = self._key(table)
        order = np.argsort(keys)
        self._encoded = keys[order], table[order], np.array(list(known))[order]

    def _key(self, inputs: Array) -> Array:
        return np.asarray(inputs @ np.random.default_rng(0).uniform(0.5, 1, inputs.shape[1]))

    def _identify(self, prints: list[int], inputs: Array | None) -> Array:
        if self._is_identity:
            return np.array([each if each in self._values else UNKNOWN for each in prints])
        others = (UNSCALED if each in self._values else UNKNOWN for each in prints)
        found = np.array([self._acted.get(*pair) for pair in zip(prints, others, strict=True)])
        if self._encoded is not None and inputs is not None and inputs.shape[1] == self._width:
            keys, table, states = self._encoded
            nearby = np.searchsorted(keys, self._key(inputs))[:, None] + np.arange(-3, 3)
            nearby = nearby.clip(0, len(keys) - 1)
            gaps = np.abs(table[nearby] - inputs[:, None]).max(axis=2)
            is_same = gaps.min(axis=1) <= thresholds.SAME_INPUT * np.abs(inputs).max()
            nearest = states[nearby[np.arange(len(inputs)), gaps.argmin(axis=1)]]
            found = np.where(is_same, nearest, found)
        return found

    def _read(self, call: Op, count: int) -> Read:
        """`call` is that of a last layer, on so many rows."""
        graph = self._graph

        def is_actor(op: Op) -> bool:
            return op is not call and op.applies_any(graph.actors)

        options: list[tuple[Array, Array | None]] = []
        actor = None
        for op in ancestors(
            [call], lambda op: bool(op.layers) and not is_actor(op) and not op.enters_network
        ):
            inputs, prints = None, None
            if is_actor(op):
                actor = actor or op
            elif op.enters_network and len(op.network_input.states) == count:
                prints, kept = op.network_input.states, op.network_input.values
                inputs = unpacked(kept) if kept and kept.shape[0] == count else None
            elif not op.layers and op.name != "parameter" and op.shape[:1] == (count,):
                inputs = op.value
            if inputs is not None or prints is not None:
                options += self._splits(
                    prints, None if inputs is None else inputs.reshape(count, -1)
                )
        states, actions = max(
            options,
            key=lambda each: (each[0] != UNKNOWN).sum(),
            default=(np.full(count, UNKNOWN), None),
        )
        if actions is None:  # They entered by a layer of their own.
            actions = next((rest for found, rest in options if (found == UNKNOWN).all()), None)
        actor_states = self.read(actor, count).states if actor else None
        if actor_states is not None and (states == UNKNOWN).all():
            states = actor_states
        return Read(states, None if actor else actions, actor_states, actor)

    def _splits(
        self, prints: list[int] | None, inputs: Array | None
    ) -> list[tuple[Array, Array | None]]:
        """The ways to read an input as an observation, each with the rest of it."""
        if inputs is None or inputs.shape[1] == self._width:
            return [(self._identify(prints or fingerprints(inputs), inputs), None)]
        if inputs.shape[1] < self._width:
            return [(np.full(len(inputs), UNKNOWN), inputs)]
        width = self._width
        parts = (inputs[:, :width], inputs[:, width:]), (inputs[:, -width:], inputs[:, :-width])
        return [(self._identify(fingerprints(state), state), rest) for state, rest in parts]
