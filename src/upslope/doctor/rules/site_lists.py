"""Lists lines for a rule to blame. A *site* is a line of the user's code, or None if unknown."""

from collections.abc import Iterable

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.trace import Op, Site


def sites_of(ops: Iterable[Op]) -> list[Site | None]:
    """Return the line at which each of these torch calls was made."""
    return [op.site for op in ops]


def settings_sites(facts: Facts) -> list[Site | None]:
    """Return the line that built the first optimizer to take a step, if any took one.

    In a script that uses a library, that is the line which is given all the settings.
    """
    if not facts.trace.optimizer_steps:
        return []
    return [facts.trace.optimizer_steps[0].built_at]
