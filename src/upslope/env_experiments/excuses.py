"""Sets aside a fault that shows only because the experiments do not use an env as its script does.

The doctor's copy of an env lacks what the script does to the env between calls, and gets other
actions than the script's. A rule that this can mislead has a function `excuse(fault, use)`, which
returns the `Skip` to report in place of the fault, or None.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..portable.wording import listed
from .results import Fault, Result, Skip


class ScriptUse(NamedTuple):
    """What a script was seen to do with its env."""

    attributes_set: list[str]
    """The attributes that changed between two calls of the env, sorted, as in `self.goal`."""
    actions: list[Any]


def excused(rule: Any, result: Result, use: ScriptUse) -> Result:
    """Return a rule's result, or the `Skip` with which the rule's own module excuses it."""
    if not isinstance(result, Fault) or not hasattr(rule, "excuse"):
        return result
    skip: Skip | None = rule.excuse(result, use)
    return skip or result


def excuse_if_script_sets_attributes(fault: Fault, use: ScriptUse) -> Skip | None:
    """Excuse a fault if the script itself sets an attribute that the fault blames.

    A fault that blames none is excused if the script sets any attribute at all.
    """
    if not use.attributes_set:
        return None
    blamed = set(fault.evidence.get("attributes", ()))
    if blamed and blamed.isdisjoint(use.attributes_set):
        return None
    return Skip(f"the script itself sets {listed(use.attributes_set)}")
