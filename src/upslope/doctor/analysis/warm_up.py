"""What still holds learning back, in a script that has made no backward pass?

A *gate* is an `if` around the learning that compares a count with a limit, such as
`if len(memory) > 1000`. The recorder follows each such count, and its rate tells when it will pass.
"""

from typing import NamedTuple

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.trace import ClosedComparison, Site


class ClosedGate(NamedTuple):
    """A gate whose count has never passed its limit."""

    site: Site
    """The file and line of the `if`."""
    reached: float
    """The nearest that the count has come to the limit."""
    limit: float
    since: int
    """The env step at which it got there."""
    is_stalled: bool
    """Whether the count has stopped coming nearer."""
    opens_at: float | None
    """The env step at which it would reach the limit at its rate so far. None if it never would."""


def closed_gate(facts: Facts) -> ClosedGate | None:
    """Return the condition, such as `if len(memory) > 1000`, that most holds learning back.

    That is one whose count has stopped growing towards its limit, or else the one that will be the
    last to pass. Returns None if no condition has been tested several times without ever passing.
    """
    latest_by_site = {event.site: event for event in facts.trace.gates}
    gates = []
    for site, event in latest_by_site.items():
        for comparison in event.closed:
            if comparison.times_tested >= thresholds.MIN_REPEATS:
                gates.append(_extrapolate(site, comparison))
    return max(gates, key=_hindrance, default=None)


def _hindrance(gate: ClosedGate) -> tuple[bool, float]:
    """Rank a stalled gate highest, then those that open last, then those with no estimate."""
    return gate.is_stalled, gate.opens_at or 0


def _extrapolate(site: Site, comparison: ClosedComparison) -> ClosedGate:
    """Describe a comparison as a gate, with the step at which a steady count would open it."""
    # "Nearest" is the moment at which the count came nearest to the limit.
    steps_watched = max(1, comparison.nearest_step - comparison.first_step)
    rate = (comparison.nearest_count - comparison.first_count) / steps_watched
    opens_at = None
    if rate > 0:
        opens_at = comparison.nearest_step + comparison.gap / rate
    return ClosedGate(
        site=site,
        reached=comparison.nearest_count,
        limit=comparison.limit,
        since=comparison.nearest_step,
        is_stalled=comparison.is_stalled,
        opens_at=opens_at,
    )
