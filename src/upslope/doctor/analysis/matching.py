"""From which env step is each row of a loss?

A *row* is one input in one forward pass, and its *state* is the fingerprint of that input. A
*batch* is the rows of one loss, and an *update* is the batches that learn from one rollout. Three
ways are tried in turn:

1. A row from the forward pass that acted is known outright.
2. Any other is looked up by its state and its action.
3. Where those repeat, as on a grid, the batch must be a stretch of some *layout*: an order in which
   scripts store their steps, perhaps shuffled by indices that the script was seen to hold.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.batches import LossBatch
from upslope.doctor.analysis.fields import by_time
from upslope.doctor.analysis.graph import Graph
from upslope.doctor.analysis.steps import Steps
from upslope.doctor.analysis.trace import Array, Packed, Trace, unpacked
from upslope.doctor.analysis.updates import LearnerUpdate

# These bound the search for a layout.
_SHUFFLES_LOOKED_AT = 200
_SHUFFLES_TRIED = 8
_MAX_STEPS_NEVER_EMPTIED = 20_000


class _Shuffle(NamedTuple):
    """A list of distinct indices that the script held."""

    time: int
    indices: Array


class Matcher:
    """Sets the `steps` and `is_matched` of batches."""

    def __init__(self, trace: Trace, graph: Graph, steps: Steps) -> None:
        self._graph = graph
        self._steps = steps
        # A step that no row chose has the row -1. The spare last entry takes those writes.
        self._step_of_row = np.full(len(graph.states) + 1, -1)
        self._step_of_row[steps.rows] = np.arange(len(steps))
        self._step_states = steps.states(graph.states)
        self._step_actions = np.array([_hash_action(step.action) for step in steps], np.int64)
        self._steps_by_state: dict[int, list[int]] = defaultdict(list)
        for index, state in enumerate(self._step_states.tolist()):
            self._steps_by_state[state].append(index)
        env_ignored_action = steps.column("filler", bool)
        self._is_policy_step = (steps.rows >= 0) & ~env_ignored_action
        self._is_recurrent = bool(graph.recurrent_layers(graph.heads))
        self._shuffles = _find_shuffles(trace)

    def match(self, update: LearnerUpdate) -> None:
        """Find the step of every row in an update's batches.

        The results go into each batch's `steps` and `is_matched`. A row whose forward pass chose an
        action is known at once. Others are looked up by their observation and action. If some are
        still in doubt, the whole batch is compared with the orders in which scripts store steps.
        """
        orders: list[Array] = []
        for batch in update.batches:
            batch.steps = self._step_of_row[batch.rows]
            batch.is_matched = batch.steps >= 0
            if not batch.is_matched.all():
                self._match_by_state(batch, update)
            if not batch.is_matched.all():
                orders = orders or self._storage_orders(update)
                self._match_by_layout(batch, orders)

    def _match_by_state(self, batch: LossBatch, update: LearnerUpdate) -> None:
        """Match each remaining input of a batch to an env step that had the same observation.

        If several steps had it, those with the same action are preferred, and the latest is taken.
        `is_matched` is set only where just one step was possible.
        """
        states = self._graph.states[batch.rows].tolist()
        for position in np.flatnonzero(~batch.is_matched):
            visits = self._steps_by_state.get(states[position], [])
            start = bisect_left(visits, update.start)
            stop = bisect_left(visits, update.end)
            # Prefer the visits in this update's own rollout, and else take all the earlier ones.
            candidates = visits[start:stop] or visits[:stop]
            is_certain = len(candidates) == 1
            if len(candidates) > 1:
                action = _hash_action(batch.actions[position])
                with_action = np.array(candidates)[self._step_actions[candidates] == action]
                is_certain = len(with_action) == 1
                candidates = with_action.tolist() or candidates
            if candidates:
                batch.steps[position] = candidates[-1]
                batch.is_matched[position] = is_certain

    def _storage_orders(self, update: LearnerUpdate) -> list[Array]:
        """List the orders in which a script may hold the steps that an update learns from.

        Each order is an array of the steps' indices. The script may hold only the steps since its
        last update, or all since the run began. It may also leave out those whose actions the
        policy did not choose, or the env ignored.
        """
        starts = [update.start]
        if update.start > 0 and update.end < _MAX_STEPS_NEVER_EMPTIED:
            starts.append(0)  # The script may never empty its memory.
        orders: list[Array] = []
        for start in starts:
            stored = np.arange(start, update.end)
            orders += self._orders_of(stored)
            # The script may skip steps such as the one that a vector env spends on a reset.
            if not self._is_policy_step[stored].all():
                orders += self._orders_of(stored[self._is_policy_step[stored]])
        return orders

    def _orders_of(self, stored: Array) -> Iterator[Array]:
        """Yield these steps in each order that scripts are known to keep them in."""
        episodes = self._steps.episodes[stored]
        env_indices = self._steps.env_indices[stored]
        yield stored
        yield stored[::-1]
        yield stored[np.lexsort((-stored, episodes))]  # Each episode backwards.
        if len(set(env_indices.tolist())) > 1:
            yield stored[np.lexsort((stored, env_indices))]  # Env by env.
            _, episode_of_step = np.unique(episodes, return_inverse=True)
            last_steps = np.zeros(len(stored), int)
            last_steps[episode_of_step] = stored  # The last write to each episode stays.
            # Episode by episode, in the order in which they end.
            yield stored[np.lexsort((stored, last_steps[episode_of_step]))]

    def _match_by_layout(self, batch: LossBatch, orders: list[Array]) -> None:
        """Match a whole batch at once, to a run of consecutive steps in the script's storage.

        On a grid, the same observation and action occur at many steps, but a long sequence of them
        rarely repeats. So the batch's sequence is searched for in each of the `orders` in which the
        script may store its steps, both plain and shuffled. If it is not found, nothing changes.

        The search first compares observations and actions together, then observations alone, and
        then actions alone, since the loss may hold either in another form than when it acted.
        """
        states = self._graph.states[batch.rows]
        actions = np.array([_hash_action(action) for action in batch.actions], np.int64)
        # Each pair is the keys of the rows and those of all steps. `^` joins two hashes into one.
        key_pairs = [
            (states ^ actions, self._step_states ^ self._step_actions),
            (states, self._step_states),
        ]
        # Actions alone identify the steps only if there are many, and they are not all the same.
        if len(actions) >= thresholds.MIN_RUN and np.ptp(actions):
            key_pairs.append((actions, self._step_actions))

        shuffles = self._latest_shuffles(batch.backward.time)
        for row_keys, step_keys in key_pairs:
            for order in orders:
                for layout in self._layouts(order, shuffles, len(row_keys)):
                    start = _find_last_stretch(row_keys, step_keys[layout])
                    if start is not None:
                        batch.steps = layout[start : start + len(row_keys)]
                        batch.is_matched[:] = True
                        return

    def _latest_shuffles(self, time: int) -> list[Array]:
        """Return the distinct lists of indices that were seen up to a time, the latest first."""
        stop = bisect_right(self._shuffles, time, key=by_time)
        distinct = {}
        for shuffle in reversed(self._shuffles[max(0, stop - _SHUFFLES_LOOKED_AT) : stop]):
            distinct[shuffle.indices.tobytes()] = shuffle.indices
        return list(distinct.values())

    def _layouts(self, order: Array, shuffles: list[Array], batch_size: int) -> Iterator[Array]:
        """Yield the sequences of steps from which a script may have cut a minibatch.

        `order` is the steps as they are stored. `shuffles` are lists of indices that the script was
        seen to hold, the latest first, such as the result of `np.random.permutation(n)`. This
        yields `order` itself, and `order[indices]` for each list that could have been used on it.
        """
        long_enough = [indices for indices in shuffles if len(indices) >= batch_size]
        # Where states repeat, a short batch may match the plain order by chance. So if the latest
        # shuffle is one of all the steps, it goes first.
        if long_enough:
            latest = long_enough[0]
            if len(latest) == len(order) and latest.max() < len(order):
                yield order[latest]
        yield order
        for indices in long_enough[:_SHUFFLES_TRIED]:
            if indices.max() < len(order):
                yield order[indices]
        if self._is_recurrent:
            # Each index may pick a whole sequence. Their number then divides the batch's size.
            dividing = [indices for indices in shuffles if batch_size % len(indices) == 0]
            for indices in dividing[:_SHUFFLES_TRIED]:
                sequence_length = batch_size // len(indices)
                yield from _layouts_of_sequences(order, indices, sequence_length)


def _layouts_of_sequences(order: Array, picked: Array, length: int) -> Iterator[Array]:
    """Yield the layouts of a recurrent policy's minibatch, which picks whole sequences.

    The steps may be stored by sequence or by time, and so may the minibatch be.
    """
    if len(order) % length or picked.max() >= len(order) // length:
        return
    for sequences in (order.reshape(-1, length), order.reshape(length, -1).T):  # [sequence, time]
        yield sequences[picked].ravel()
        yield sequences[picked].T.ravel()


def _find_last_stretch(wanted: Array, keys: Array) -> int | None:
    """Return where `wanted` last begins in `keys`, or None. A search in bytes makes this fast."""
    offset = keys.tobytes().rfind(wanted.tobytes())
    if offset < 0 or offset % wanted.itemsize:
        return None
    return offset // wanted.itemsize


def _hash_action(action: Array | None) -> int:
    """Return a number that is equal for equal actions, whatever their dtypes."""
    if action is None:
        return 0
    without_negative_zero = action.astype(np.float32) + 0
    return hash(without_negative_zero.tobytes())


def _find_shuffles(trace: Trace) -> list[_Shuffle]:
    """Find every list of distinct indices that the script stored or indexed with, in order."""
    shuffles = []
    for time, packed in _arrays_held(trace):
        holds_integers = packed.kind in "iu"
        if not holds_integers or len(packed.shape) != 1:
            continue
        indices = unpacked(packed)
        are_distinct = len(set(indices.tolist())) == len(indices)
        if len(indices) > 1 and are_distinct and indices.min() >= 0:
            shuffles.append(_Shuffle(time, indices))
    return sorted(shuffles, key=by_time)


def _arrays_held(trace: Trace) -> Iterator[tuple[int, Packed]]:
    """Yield `(time, array)` for each array that a statement stored or that indexed a tensor."""
    for stored in trace.stored:
        for value in stored.values:
            if isinstance(value, Packed):
                yield stored.time, value
    for op in trace.ops.values():
        if op.name in ("getitem", "index_select"):
            # The index is either a plain array, or a tensor and so the op's last parent.
            for index in (op.arguments.array_index, op.parents[-1].packed):
                if index:
                    yield op.time, index
