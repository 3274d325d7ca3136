"""Groups backward passes into updates, and finds which env step each row of a loss is.

A row from the acting pass is known outright. Any other is found by its state and its action. Where
those repeat, as on a grid, the rows must follow some order of the steps, directly or through a
shuffle whose indices the script was seen to hold.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.batches import Batch
from upslope.doctor.analysis.graph import Graph
from upslope.doctor.analysis.steps import Steps
from upslope.doctor.analysis.trace import Array, Backward, Trace, unpacked

_RECENT_SHUFFLES = 8


@dataclass(eq=False)
class Update:
    """The backward passes between two env steps."""

    backwards: list[Backward]
    end: int
    """The number of steps taken before it."""
    start: int = 0
    """The first step that it could be expected to learn from."""
    batches: list[Batch] = field(default_factory=list)
    complete: bool = True

    @property
    def time(self) -> int:
        return self.backwards[0].time


def updates_of(trace: Trace, graph: Graph, steps: Steps, batches: list[Batch]) -> list[Update]:
    updates: list[Update] = []
    of = {batch.backward: batch for batch in batches}
    calls = [step.time for step in trace.env_steps]
    taken, states = -1, set[int]()
    for backward in trace.backwards:
        before, taken, batch = taken, bisect_left(calls, backward.time), of.get(backward)
        begins = taken > before
        if trace.has_actors or not calls:  # Env steps do not part the updates, but new data does.
            read = set(graph.states[batch.rows].tolist()) if batch else set()
            minibatch = batch is not None and batch.ratios is not None and bool(calls)
            new = bool(states) and len(read - states) > len(read) / 2 and (begins or not minibatch)
            begins = new or not batches or not updates
            states = read if begins else states | read
        if begins:
            updates.append(Update([], int(np.searchsorted(steps.times, backward.time))))
        updates[-1].backwards.append(backward)
        updates[-1].batches += [batch] if batch else []
        updates[-1].complete = bool(calls) and calls[-1] > backward.time
    start = 0
    for update in updates:
        update.start = start
        start = update.end if update.batches else start
    return updates


class Matcher:
    def __init__(self, trace: Trace, graph: Graph, steps: Steps) -> None:
        self._graph, self._steps = graph, steps
        self._acted = np.full(len(graph.states) + 1, -1)
        self._acted[steps.rows] = np.arange(len(steps))
        self._states = steps.states(graph.states)
        self._by_state: dict[int, list[int]] = defaultdict(list)
        for index, state in enumerate(self._states.tolist()):
            self._by_state[state].append(index)
        self._actions = np.array([_code(step.action) for step in steps], np.int64)
        self._usable = (steps.rows >= 0) & ~steps.column("filler", bool)
        self._recurrent = bool(graph.recurrent_layers(graph.heads))
        self._shuffles = _shuffles(trace)
        self._shuffle_times = [time for time, _ in self._shuffles]

    def match(self, update: Update) -> None:
        orders = None
        for batch in update.batches:
            batch.steps = self._acted[batch.rows]
            batch.certain = batch.steps >= 0
            if batch.certain.all():
                continue
            self._by_key(batch, update)
            if not batch.certain.all():
                orders = orders or list(self._orders(update))
                self._by_order(batch, orders)

    def _by_key(self, batch: Batch, update: Update) -> None:
        states = self._graph.states[batch.rows].tolist()
        for index in np.flatnonzero(~batch.certain):
            steps = self._by_state.get(states[index], [])
            stop = bisect_left(steps, update.end)
            recent = steps[bisect_left(steps, update.start) : stop] or steps[:stop]
            certain = len(recent) == 1
            if len(recent) > 1:
                alike = np.array(recent)[self._actions[recent] == _code(batch.actions[index])]
                recent, certain = alike.tolist() or recent, len(alike) == 1
            batch.steps[index], batch.certain[index] = recent[-1] if recent else -1, certain

    def _orders(self, update: Update) -> Iterator[Array]:
        """The ways in which scripts lay out their steps."""
        steps = self._steps
        for start in dict.fromkeys([update.start, 0] if update.end < 20_000 else [update.start]):
            every = np.arange(start, update.end)
            for kept in (
                [every] if self._usable[every].all() else [every, every[self._usable[every]]]
            ):
                episodes, env_indices = steps.episodes[kept], steps.env_indices[kept]
                _, inverse = np.unique(episodes, return_inverse=True)
                endings = np.zeros(len(kept), int)
                endings[inverse] = kept
                yield kept
                yield kept[::-1]
                yield kept[np.lexsort((-kept, episodes))]
                if len(set(env_indices.tolist())) > 1:
                    yield kept[np.lexsort((kept, env_indices))]
                    yield kept[np.lexsort((kept, endings[inverse]))]

    def _by_order(self, batch: Batch, orders: list[Array]) -> None:
        states = self._graph.states[batch.rows]
        actions = np.array([_code(action) for action in batch.actions], np.int64)
        keys = [(states ^ actions, self._states ^ self._actions), (states, self._states)]
        if len(actions) >= thresholds.MIN_RUN and np.ptp(actions):
            keys.append((actions, self._actions))
        stop = bisect_right(self._shuffle_times, batch.backward.time)
        recent = [indices for _, indices in self._shuffles[max(0, stop - 200) : stop]]
        distinct = {indices.tobytes(): indices for indices in reversed(recent)}.values()
        shuffles = [each for each in distinct if len(each) >= len(states)][:_RECENT_SHUFFLES]
        picks = [each for each in distinct if self._recurrent and len(states) % len(each) == 0]
        for wanted, known in keys:
            for order in orders:
                mixed = (order[each] for each in shuffles if each.max() < len(order))
                chunks = _sequences(order, picks[:_RECENT_SHUFFLES], len(states))
                # Where states repeat, a short batch may match the plain order by chance.
                latest = (
                    order[each] for each in shuffles[:1] if len(each) == len(order) > each.max()
                )
                for layout in chain(latest, [order], mixed, chunks):
                    at = known[layout].tobytes().rfind(wanted.tobytes())
                    if at >= 0 and at % wanted.itemsize == 0:
                        batch.steps = layout[at // wanted.itemsize :][: len(wanted)]
                        batch.certain[:] = True
                        return


def _sequences(order: Array, picks: list[Array], count: int) -> Iterator[Array]:
    """A recurrent policy's minibatches pick whole sequences, laid out by time or by sequence."""
    for picked in picks:
        length = count // len(picked)
        if len(order) % length == 0 and picked.max() < len(order) // length:
            for table in order.reshape(-1, length), order.reshape(length, -1).T:
                yield table[picked].ravel()
                yield table[picked].T.ravel()


def _code(action: Array | None) -> int:
    return 0 if action is None else hash((action.astype(np.float32) + 0).tobytes())


def _shuffles(trace: Trace) -> list[tuple[int, Array]]:
    """Every list of distinct indices, with when it was seen."""
    seen = [(n.time, value) for n in trace.stored for value in n.values if isinstance(value, tuple)]
    for op in trace.ops.values():
        if op.name in ("getitem", "index_select"):
            seen += [
                (op.time, each)
                for each in (op.arguments.array_index, op.parents[-1].packed)
                if each
            ]
    arrays = [
        (time, unpacked(each)) for time, each in seen if each.kind in "iu" and len(each.shape) == 1
    ]
    return sorted(
        (
            (time, each)
            for time, each in arrays
            if 1 < len(each) == len(set(each.tolist())) and each.min() >= 0
        ),
        key=lambda pair: pair[0],
    )
