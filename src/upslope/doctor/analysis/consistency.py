"""Compares the policy in the loss with the policy that acted, for equal weights.

Dropout, a lost hidden state, drifting normalization, a mask and a temperature all show here.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.batches import Batch
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors, by_row
from upslope.doctor.analysis.trace import Array, Op

_MAX_ROWS = 600
_MAX_ALTERNATIVES = 64


class Pair(NamedTuple):
    """One row of a loss, and the row that acted. A gap is NaN where it cannot be measured."""

    batch: Batch
    row: int
    acting_row: int
    same_input: bool
    output_gap: float
    """Between the network's outputs, relative to their size."""
    distribution_gap: float
    """Between the probabilities, or between two Gaussians in units of the deviation."""

    @property
    def log_prob(self) -> Op:
        """The op in the loss that scores this row."""
        return next(each.op for each in self.batch.scores if self.row in each.rows)

    @property
    def outputs_differ(self) -> bool:
        return self.same_input and self.output_gap > thresholds.OUTPUT_TOLERANCE

    @property
    def distributions_differ(self) -> bool:
        return self.distribution_gap > thresholds.PROBABILITY_TOLERANCE


@dataclass(frozen=True)
class Consistency:
    pairs: list[Pair]
    other_outputs: list[Pair]
    other_distributions: list[Pair]
    """These two are empty unless enough rows differ."""
    noise: list[Op]
    """The dropout and batch norm calls behind the policy."""

    @property
    def holds(self) -> bool:
        return not self.other_outputs and not self.other_distributions


_known = WeakKeyDictionary[Facts, Consistency]()


def consistency(facts: Facts) -> Consistency:
    """Worked out once, though several rules ask."""
    if facts not in _known:
        _known[facts] = _compare(facts)
    return _known[facts]


def _compare(facts: Facts) -> Consistency:
    pairs = list(islice(_Comparer(facts).pairs(), _MAX_ROWS))
    share = thresholds.DISAGREEING_IN_A_RACE if facts.weights_race else thresholds.DISAGREEING
    outputs, distributions = (
        found if len(found) >= max(thresholds.MIN_REPEATS, share * len(pairs)) else []
        for found in (
            [pair for pair in pairs if pair.outputs_differ],
            [pair for pair in pairs if pair.distributions_differ],
        )
    )
    calls = [*facts.policy_calls[:1], *(batch.scores[0].op for batch in facts.batches[:1])]
    behind = ancestors(calls, lambda op: op.name != "sample")
    noise = [op for op in behind if "dropout" in op.name or op.arguments.uses_batch_statistics]
    return Consistency(pairs, outputs, distributions, sorted(noise, key=lambda op: op.time))


class _Comparer:
    def __init__(self, facts: Facts) -> None:
        self._facts, self._states = facts, facts.graph.states
        self._calls: dict[int, list[Op]] = defaultdict(list)
        """By their first row."""
        self._first_row = np.full(len(self._states), -1)
        for call in facts.policy_calls:
            if call.packed is not None and (rows := facts.graph.rows(call)) is not None:
                self._calls[int(rows.flat[0])].append(call)
                self._first_row[rows.flat[0] : rows.flat[-1] + 1] = rows.flat[0]
        self._tables: dict[int, Array | None] = {}
        # Where a state repeats, the row in the loss may be any of the visits to it.
        self._visits: dict[tuple[int, int], list[int]] = defaultdict(list)
        for row in facts.steps.rows.tolist() if facts.steps else facts.sampled.samples:
            if row >= 0:
                self._visits[self._key(row)].append(row)

    def _key(self, row: int) -> tuple[int, int]:
        return int(self._states[row]), int(self._facts.checksums[row])

    def pairs(self) -> Iterator[Pair]:
        facts = self._facts
        usable = [batch for batch in facts.batches if batch.fresh.any() or not facts.steps]
        each = max(thresholds.MIN_ROWS, _MAX_ROWS // max(1, len(usable)))
        # Late updates tell as much as early ones: a new network's outputs are all near zero.
        for batch in usable[:: max(1, len(usable) * thresholds.MIN_ROWS // _MAX_ROWS)]:
            indices = np.flatnonzero(batch.fresh) if facts.steps else np.arange(len(batch.rows))
            for index in indices[:: -(-len(indices) // each)].tolist():
                row = int(batch.rows[index])
                matched = [facts.steps[batch.steps[index]].row] if facts.steps else []
                visits = self._visits.get(self._key(row), [])
                acted = [row] if row in visits else [*matched, *visits[-_MAX_ALTERNATIVES:]]
                if best := self._best(batch, index, [other for other in acted if other >= 0]):
                    yield best

    def _best(self, batch: Batch, index: int, acting_rows: list[int]) -> Pair | None:
        row, pairs = int(batch.rows[index]), []
        for acted in acting_rows:
            gaps = self._output_gap(row, acted), self._distribution_gap(batch, index, acted)
            pair = Pair(batch, row, acted, bool(self._states[row] == self._states[acted]), *gaps)
            if np.isnan(gaps[1]) and (np.isnan(gaps[0]) or not pair.same_input):
                continue
            if not pair.outputs_differ and not pair.distributions_differ:
                return pair
            pairs.append(pair)
        return min(pairs, key=lambda pair: (pair.outputs_differ, not pair.same_input), default=None)

    def _outputs(self, row: int) -> Array | None:
        """Those of all the policy's heads."""
        first = int(self._first_row[row])
        if first not in self._tables:
            calls = self._calls.get(first, [])
            parts = [by_row(self._facts.graph.rows(call), np.asarray(call.value)) for call in calls]
            known = [part[1] for part in parts if part and len(part[1]) == len(parts[0][1])]  # type: ignore[index]
            self._tables[first] = np.hstack(known) if known else None
        table = self._tables[first]
        return None if table is None or row - first >= len(table) else table[row - first]

    def _output_gap(self, row: int, acted: int) -> float:
        ours, theirs = self._outputs(row), self._outputs(acted)
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return np.nan
        return float(np.abs(ours - theirs).max() / (np.abs(theirs).max() + 1e-4))

    def _distribution_gap(self, batch: Batch, index: int, acted: int) -> float:
        sampled = self._facts.sampled
        table = sampled.drawn_tables.get(acted)
        if table is not None and batch.table is not None and table.shape == batch.table.shape[1:]:
            return float(np.abs(table - batch.table[index]).max())
        mean, deviation = sampled.means.get(acted), sampled.deviations.get(acted)
        if mean is None or batch.means is None or mean.shape != batch.means.shape[1:]:
            return np.nan
        gaps = np.abs(mean - batch.means[index]) / (1 if deviation is None else deviation)
        if deviation is not None and batch.deviations is not None:
            gaps = np.fmax(gaps, np.abs(np.log(deviation / batch.deviations[index])))
        return float(gaps.max()) / 2.5  # The normal's peak density turns this into a probability.
