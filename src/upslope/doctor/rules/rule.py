"""What a rule is: what it needs, its check, and its explanation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from upslope.doctor.analysis.facts import Facts
from upslope.env_experiments.results import Fault, Page, Pass, Result, Severity, Skip

__all__ = ["Fault", "Need", "Pass", "Result", "Rule", "Severity", "Skip"]

Need = Callable[[Facts], Skip | None]


@dataclass(frozen=True, kw_only=True)
class Rule(Page):
    name: str
    family: str
    tier: Literal["general", "sampling", "returns", "value-based", "env", "progress", "experiment"]
    """Those of the general tier run on any PyTorch training."""
    needs: tuple[Need, ...]
    """From `needs.py`. The check runs only if all of them are met."""
    check: Callable[[Facts], Result] | None
    """None where an experiment on the env gives the result."""

    def run(self, facts: Facts) -> Result | None:
        unmet = (skip for need in self.needs if (skip := need(facts)))
        return next(unmet, None) or (self.check(facts) if self.check else None)
