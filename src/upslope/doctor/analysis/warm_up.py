"""The condition that still holds learning back, in a script that has made no backward pass."""

from typing import NamedTuple

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.trace import Site


class ClosedGate(NamedTuple):
    site: Site
    reached: float
    """The nearest that it has come to its limit."""
    limit: float
    since: int
    """The env step at which it got there."""
    is_stalled: bool
    opens_at: float | None
    """The env step at which it would reach the limit, at its rate so far."""


def closed_gate(facts: Facts) -> ClosedGate | None:
    """One that has stalled, or else the one that opens last."""
    found = []
    for site, closed in {gate.site: gate.closed for gate in facts.trace.gates}.items():
        for each in closed:
            since = each.nearest_step
            rate = (each.nearest_count - each.first_count) / max(1, since - each.first_step)
            opens_at = since + each.gap / rate if rate > 0 else None
            if each.times_tested >= thresholds.MIN_REPEATS:
                found.append(
                    ClosedGate(
                        site, each.nearest_count, each.limit, since, each.is_stalled, opens_at
                    )
                )
    return max(found, key=lambda gate: (gate.is_stalled, gate.opens_at or 0), default=None)
