"""Returns cross a reset, or the done mask is inverted."""

import numpy as np

from upslope.doctor.analysis.audit import Audit
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.rollouts import LIMIT, TERMINAL
from upslope.doctor.analysis.sites import return_sites, running_sum_sites
from upslope.doctor.edits import returns
from upslope.doctor.rules import needs
from upslope.doctor.rules.audited import exact_audits, passed, residuals, unfit
from upslope.doctor.rules.rule import Fault, Result, Rule, Skip
from upslope.text import counted

_MISTAKES = {
    ("masks", "inverted"): "the done mask is inverted",
    ("masks", "terminals inverted"): "the done mask is inverted",
    ("masks", "late"): "the done mask comes one step late",
    ("masks", "early"): "the done mask comes one step early",
    ("terminal", "runs on"): "returns run on from one episode into the next",
    ("terminal", "zero, runs on"): "advantages run on from one episode into the next",
    ("terminal", "reached, runs on"): "returns run on from one episode into the next",
    ("masks", "on the reward"): "the done mask also removes the last step's reward",
    ("terminal", "own"): "a terminal state is given a value",
    ("terminal", "next"): "a terminal step bootstraps from the next episode's first state",
    ("terminal", "reached"): "a terminal state is given a value",
    ("limit", "runs on"): "returns run on through a time limit into the next episode",
    ("limit", "zero, runs on"): "advantages run on through a time limit into the next episode",
    ("limit", "reached, runs on"): "advantages run on through a time limit into the next episode",
}

_TARGET = "The target is `reward + gamma * (1 - terminated) * next_value`."


def _ends_pay_as_usual(audit: Audit) -> bool:
    return not np.ptp(audit.rollouts.rewards)


def check(facts: Facts) -> Result:
    for subject, audit in exact_audits(facts):
        for mistake, message in _MISTAKES.items():
            if mistake in audit.faults.items():
                if facts.replay and mistake[1] == "inverted" and not audit.covers(TERMINAL, LIMIT):
                    message = "each target is its reward alone, as under an inverted done mask"
                sites = (running_sum_sites if "runs on" in mistake[1] else return_sites)(
                    facts, audit
                )
                return Fault(
                    message,
                    *residuals(subject, audit),
                    sites,
                    severity="warning"
                    if mistake[1] == "on the reward" and _ends_pay_as_usual(audit)
                    else "error",
                    fix=_TARGET if facts.replay else None,
                    around=True,
                    caused_by=("stale-observation",),
                    edits=[
                        returns.invert_mask(sites, facts.steps[0].site)
                        if "inverted" in mistake[1]
                        else returns.add_mask(sites)
                    ],
                )
    ends = facts.audit.covers(TERMINAL, LIMIT) if facts.audit else 0
    if not ends:
        return unfit(facts) or Skip("no episode ended")
    return passed(facts, f" and {counted(ends, 'end')} of an episode", episodes=ends)


RULE = Rule(
    name="episode-boundary",
    family="Returns",
    tier="returns",
    needs=(needs.returns,),
    summary="Returns cross a reset, or the done mask is inverted",
    verified="returns stop at each episode's end",
    measures="The same fit as for `returns-misaligned`, with the mistaken ways of treating an "
    "episode's end.",
    why="Nothing follows a terminal state. If the sum runs on into the next episode, or adds a "
    "value there, failing costs nothing, and the steps that led to the failure look as good as "
    "any.",
    fix="Multiply both the next value and the running sum by `1 - done`, where `done` belongs to "
    "this same step.",
    bad="total = reward + gamma * total",
    good="total = reward + gamma * total * (1 - done)",
    check=check,
    checks_return_sum=True,
)
