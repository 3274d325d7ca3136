"""Follows the conditions that hold learning back, such as `if len(memory) > batch_size`.

A warm-up is only long if such a count keeps nearing its limit. If it has stopped, it never ends.
"""

from __future__ import annotations

import ast
import functools
import operator
from typing import Any, Iterator

from . import events
from .peek import nodes_of, peek_number
from .recording import Recording
from .settings import SETTINGS

_ORDERS: dict[type, Any] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_STALLED_STEPS = 5000
_STALLED_FACTOR = 4
"""A count has stopped if it has come no nearer in this many times the steps that it took to get
there, and in that many steps at least."""


@functools.lru_cache(maxsize=None)
def gates_of(filename: str) -> dict[int, Gate]:
    """By each line of its condition."""
    wanted = {line: value for file, line, value in SETTINGS.gates if file == filename}
    found: dict[int, Gate] = {}
    for node in nodes_of(filename) if wanted else ():
        if isinstance(node, ast.If) and node.lineno in wanted:
            gate = Gate((filename, node.lineno), node.test, wanted[node.lineno])
            found.update(dict.fromkeys(range(node.lineno, (node.test.end_lineno or 0) + 1), gate))
    return found


def _required(test: Any, wanted: bool) -> Iterator[tuple[ast.Compare, bool]]:
    """The comparisons that must each have a certain outcome, for the test to have that one."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _required(test.operand, not wanted)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == wanted:
        for part in test.values:
            yield from _required(part, wanted)
    elif isinstance(test, ast.Compare) and len(test.ops) == 1 and type(test.ops[0]) in _ORDERS:
        yield test, wanted


class Gate:
    def __init__(self, site: tuple[str, int], test: Any, wanted: bool) -> None:
        self._site = site
        self._required = dict(_required(test, wanted))
        self._nearest: dict[Any, events.ClosedComparison] = {}
        self._noted = -1

    def note(self, recording: Recording, frame: Any, returned: Any) -> None:
        """Called once the condition has been worked out."""
        steps, names, was_open = recording.steps, frame.f_locals, False
        for test, wanted in list(self._required.items()):
            sides = test.left, test.comparators[0]
            left, right = (peek_number(side, frame, names, returned) for side in sides)
            if left is None or right is None:
                continue
            if _ORDERS[type(test.ops[0])](left, right) == wanted:
                del self._required[test]
                was_open |= self._nearest.pop(test, None) is not None
                continue
            count, limit = sorted([left, right])
            near = self._nearest.get(test)
            if near is None:
                if not limit - count < float("inf"):
                    continue
                near = events.ClosedComparison(
                    first_step=steps,
                    first_count=count,
                    nearest_step=steps,
                    nearest_count=count,
                    limit=limit,
                    times_tested=0,
                    is_stalled=False,
                )
            if limit - count < near.gap:
                near = near._replace(nearest_step=steps, nearest_count=count, limit=limit)
            tests = near.times_tested + 1
            patience = max(_STALLED_STEPS, _STALLED_FACTOR * near.nearest_step)
            is_stalled = steps >= patience and tests >= _STALLED_FACTOR
            self._nearest[test] = near._replace(times_tested=tests, is_stalled=is_stalled)
        closed = list(self._nearest.values())
        stalled = any(each.is_stalled for each in closed)
        if was_open or (closed and (stalled or steps > 1.05 * self._noted)):
            self._noted = steps
            recording.add(events.Gate(site=self._site, closed=closed))
        if stalled:
            recording.finish()
