"""The critic's estimates, as the script saw them."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import cache

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.graph import Graph
from upslope.doctor.analysis.steps import Step, Steps
from upslope.doctor.analysis.trace import Array

_UNKNOWN = -1


class Values:
    def __init__(self, graph: Graph, heads: set[int]) -> None:
        self._times: dict[int, list[int]] = defaultdict(list)
        self._values: dict[int, list[float]] = defaultdict(list)
        rows = [np.empty(0, int)]
        self.by_row = np.full(len(graph.states) + 1, np.nan)
        for call in sorted((c for head in heads for c in graph.calls[head]), key=lambda c: c.time):
            read, values = graph.rows(call), call.value
            if read is not None and values is not None:
                rows.append(read.ravel())
                self.by_row[read.ravel()] = values.ravel()
                states = graph.states[read.ravel()].tolist()
                for state, value in zip(states, values.ravel().tolist(), strict=True):
                    self._times[state].append(call.time)
                    self._values[state].append(value)
        self.rows = np.unique(np.concatenate(rows))

    def latest(self, state: int, before: int, limit: int) -> float:
        """The last estimate before a time, or else the first one after it, up to `limit`."""
        times = self._times.get(state, [])
        index = max(0, bisect_left(times, before) - 1)
        return self._values[state][index] if times and times[index] < limit else np.nan

    def earliest(self, state: int, since: int, limit: int) -> float:
        times = self._times.get(state, [])
        index = bisect_left(times, since)
        return self._values[state][index] if index < len(times) and times[index] < limit else np.nan

    def knows(self, state: int, since: int, limit: int) -> bool:
        return not np.isnan(self.earliest(state, since, limit))


class Arrivals:
    """Finds the state that a step led to among the critic's inputs.

    Within an episode that is the next state acted in. A final observation is never acted in, and
    the script may have transformed it in any way.
    """

    def __init__(self, graph: Graph, steps: Steps, values: Values) -> None:
        self._graph, self._steps, self._values = graph, steps, values
        self._input = cache(graph.input)
        self._acted_as = {
            step.before.state: int(graph.states[step.row])
            for step in steps
            if step.before and step.row >= 0
        }
        acted = np.isin(graph.states[values.rows], graph.states[steps.rows[steps.rows >= 0]])
        self._orphans = values.rows[~acted]
        self._orphan_times = graph.row_times[self._orphans]

    def state(self, step: Step, neighbours: list[Step], limit: int) -> int:
        candidates = []
        following = self._steps[step.following] if step.following >= 0 else None
        if following and following.episode == step.episode and following.row >= 0:
            candidates.append(int(self._graph.states[following.row]))
        if step.after:
            candidates += [self._acted_as.get(step.after.state, _UNKNOWN), step.after.state]
        for state in candidates:
            if self._values.knows(state, neighbours[0].time - 50, limit):
                return state
        orphans = self._orphans[slice(*np.searchsorted(self._orphan_times, [step.time, limit]))]
        row = self._nearest(step, neighbours, orphans)
        if row is None and following:  # The only new state before the next action.
            prompt = orphans[self._graph.row_times[orphans] < following.time]
            alone = len({each.env_index for each in neighbours}) == 1
            row = prompt[0] if alone and len(set(self._graph.states[prompt])) == 1 else None
        return _UNKNOWN if row is None else int(self._graph.states[row])

    def _nearest(self, step: Step, neighbours: list[Step], orphans: Array) -> int | None:
        """Assumes that inputs are linear in observations, as after scaling or normalizing."""
        if not len(orphans) or step.after is None or step.after.values is None:
            return None
        stop = max(64, bisect_right(neighbours, step.time, key=lambda each: each.time))
        near = neighbours[stop - 64 : stop]
        pairs = [
            (np.append(each.before.values, 1), read.ravel())
            for each in near
            if each.before and each.before.values is not None and each.row >= 0
            if (read := self._input(each.row)) is not None
        ]
        inputs = {row: self._input(row) for row in orphans[:1024].tolist()}
        known = {row: read.ravel() for row, read in inputs.items() if read is not None}
        if len(pairs) <= len(step.after.values) + 1 or not known:
            return None
        seen, read = map(np.array, zip(*pairs, strict=True))
        if not np.isfinite(seen).all() or not np.isfinite(read).all():
            return None
        expected = np.append(step.after.values, 1) @ np.linalg.lstsq(seen, read, rcond=None)[0]
        rows = [row for row, each in known.items() if len(each) == len(expected)]
        if not rows:
            return None
        gaps = np.abs(np.array([known[row] for row in rows]) - expected).max(axis=1)
        return (
            rows[gaps.argmin()]
            if gaps.min() < thresholds.NEAR_INPUT * read.std(axis=0).max()
            else None
        )
