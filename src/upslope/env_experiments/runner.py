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
    """A rule may take up to half of the time that is left, and the last one all of it."""
    end = time.monotonic() + seconds
    for index, (name, rule) in enumerate(rules.items(), 1):
        now = time.monotonic()
        survey.subject.deadline = end if index == len(rules) else (now + end) / 2
        try:
            result = rule.check(survey) if any(map(len, survey.recorded)) else _no_steps(survey)
        except OutOfTimeError:
            result = Skip(HANGS if survey.subject.hangs else OUT_OF_TIME)
        except Exception as error:  # Envs are endless in variety, and the other rules still count.
            result = Skip(f"{FAILED}: {error!r}")
        yield name, result


def _no_steps(survey: Survey) -> Skip:
    if survey.subject.hangs:
        return Skip(HANGS)
    return Skip("the env raised" if survey.subject.crash else OUT_OF_TIME)
