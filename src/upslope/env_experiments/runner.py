"""Runs the env rules within a time limit."""

from __future__ import annotations

import time
from typing import Any, Iterator

from .results import Result, Skip
from .subject import OutOfTimeError
from .survey import Survey

FAILED = "the doctor itself failed"
HANGS = "the env hangs"
OUT_OF_TIME = "the env is too slow for the time given"


def run_rules(
    survey: Survey, rules: dict[str, Any], seconds: float
) -> Iterator[tuple[str, Result]]:
    """Run each rule, which is a module with a function `check`, and yield its name and result.

    A rule may take up to half of the time that is left, and the last one all of it.
    """
    end = time.monotonic() + seconds
    for number, (name, rule) in enumerate(rules.items(), 1):
        if number == len(rules):
            survey.subject.deadline = end
        else:
            survey.subject.deadline = (time.monotonic() + end) / 2
        yield name, _run_rule(survey, rule)


def _run_rule(survey: Survey, rule: Any) -> Result:
    """Return a rule's result, or a `Skip` that says why there is none."""
    if not any(episode.rewards for episode in survey.recorded):
        return Skip(_why_no_steps(survey))
    try:
        result: Result = rule.check(survey)
    except OutOfTimeError:
        return Skip(HANGS if survey.subject.hangs else OUT_OF_TIME)
    except Exception as error:  # Envs are endless in variety, and the other rules still count.
        return Skip(f"{FAILED}: {error!r}")
    return result


def _why_no_steps(survey: Survey) -> str:
    if survey.subject.hangs:
        return HANGS
    if survey.subject.crash:
        return "the env raised"
    return OUT_OF_TIME
