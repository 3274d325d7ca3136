"""Follows the *gates*: the conditions that hold learning back, such as `if len(memory) > 1000`.

Each compares a count with a limit. A warm-up is only long if the count keeps nearing the limit. If
the count has *stalled*, the warm-up never ends, and there is no more to wait for.

A gate's *opening outcome* is the truth value of its condition that lets the script learn. A
comparison in it is *closed* until it first has the value that this calls for.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from typing import Callable

from .events import ClosedComparison, Gate, Site
from .peek import FrameVariables, syntax_nodes
from .recording import Recording
from .settings import SETTINGS

_ORDERINGS: dict[type, Callable[[float, float], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_STALLED_FACTOR = 4
"""A count has stalled once the run is this many times as long as when it last neared its limit."""
_STALLED_STEPS = 5000
_STALLED_TESTS = 4
"""No count has stalled before this many env steps, and this many tests of its condition."""
_GROWTH_BETWEEN_EVENTS = 1.05
"""A closed gate is noted again once the run has grown longer by this factor."""


@functools.lru_cache(maxsize=None)
def gates_by_line(filename: str) -> dict[int, FollowedGate]:
    """Return the gates that the settings name in a file, each under every line of its condition."""
    opening_outcomes = {}
    for file, line, outcome in SETTINGS.gates:
        if file == filename:
            opening_outcomes[line] = outcome
    if not opening_outcomes:
        return {}
    gates = {}
    for node in syntax_nodes(filename):
        if isinstance(node, ast.If) and node.lineno in opening_outcomes:
            gate = FollowedGate((filename, node.lineno), node.test, opening_outcomes[node.lineno])
            for line in range(node.lineno, (node.test.end_lineno or 0) + 1):
                gates[line] = gate
    return gates


class FollowedGate:
    """One `if`, and how near its comparisons have come to letting the script learn."""

    def __init__(self, site: Site, condition: ast.expr, opening_outcome: bool) -> None:
        self._site = site
        self._awaited = _required_outcomes(condition, opening_outcome)
        """The comparisons that have never had the outcome that they need, with that outcome."""
        self._closed: dict[ast.Compare, ClosedComparison] = {}
        """Those of them that have been read so far."""
        self._noted_at_step = -1

    def note(self, recording: Recording, scope: FrameVariables) -> None:
        """Read the condition, which the script has just worked out, and add any news to the trace.

        A stalled count ends the recording.
        """
        steps = recording.env_steps
        has_any_opened = self._read_comparisons(scope, steps)
        closed = list(self._closed.values())
        is_stalled = any(comparison.is_stalled for comparison in closed)
        is_due = steps > _GROWTH_BETWEEN_EVENTS * self._noted_at_step
        if has_any_opened or is_stalled or (closed and is_due):
            self._noted_at_step = steps
            recording.add(Gate(site=self._site, closed=closed))
        if is_stalled:
            recording.finish()

    def _read_comparisons(self, scope: FrameVariables, steps: int) -> bool:
        """Evaluate each comparison that has never yet had the outcome that lets the script learn.

        One that now has that outcome is no longer followed. For the others, the distance between
        the two sides is recorded. Returns whether any that had failed before has now succeeded.
        """
        has_any_opened = False
        for comparison, needed_outcome in list(self._awaited.items()):
            left = scope.number_of(comparison.left)
            right = scope.number_of(comparison.comparators[0])
            if left is None or right is None:
                continue
            compare = _ORDERINGS[type(comparison.ops[0])]
            if compare(left, right) == needed_outcome:
                del self._awaited[comparison]
                if self._closed.pop(comparison, None) is not None:
                    has_any_opened = True
            elif comparison in self._closed or math.isfinite(left - right):
                # The smaller side is taken for the count, which has yet to grow to the larger.
                count, limit = sorted([left, right])
                earlier = self._closed.get(comparison)
                self._closed[comparison] = _tested_again(earlier, count, limit, steps)
        return has_any_opened


def _tested_again(
    earlier: ClosedComparison | None, count: float, limit: float, steps: int
) -> ClosedComparison:
    """Return the record of a comparison that has failed once more, or for the first time.

    `earlier` is its record so far, if any. For `len(memory) > 1000`, `count` is the memory's length
    and `limit` is 1000. `steps` is the number of env steps that the script has taken.
    """
    if earlier is None:
        return ClosedComparison(
            first_step=steps,
            first_count=count,
            nearest_step=steps,
            nearest_count=count,
            limit=limit,
            times_tested=1,
            is_stalled=False,
        )
    record = earlier._replace(times_tested=earlier.times_tested + 1)
    if limit - count < record.gap:
        record = record._replace(nearest_step=steps, nearest_count=count, limit=limit)
    patience = max(_STALLED_STEPS, _STALLED_FACTOR * record.nearest_step)
    return record._replace(is_stalled=steps >= patience and record.times_tested >= _STALLED_TESTS)


def _required_outcomes(condition: ast.expr, outcome: bool) -> dict[ast.Compare, bool]:
    """Return the outcomes that comparisons must each have, for the condition to have `outcome`.

    For `a > b and not c < d` to be true, `a > b` must be true and `c < d` false. For it to be
    false, either comparison may be the cause, so nothing is required of each.
    """
    if isinstance(condition, ast.UnaryOp) and isinstance(condition.op, ast.Not):
        return _required_outcomes(condition.operand, not outcome)
    required = {}
    if isinstance(condition, ast.BoolOp):
        # A true `and`, like a false `or`, settles all of its parts.
        if isinstance(condition.op, ast.And) == outcome:
            for part in condition.values:
                required.update(_required_outcomes(part, outcome))
    elif isinstance(condition, ast.Compare):
        is_single_ordering = len(condition.ops) == 1 and type(condition.ops[0]) in _ORDERINGS
        if is_single_ordering:
            required[condition] = outcome
    return required
