"""Returns cross a reset, or the done mask is wrong.

The *audit* finds the model of the returns that explains the script's loss, and lists that model's
mistakes as pairs of a part and a choice. For example, ("terminal", "runs on") carries the sum on
past a terminal state. The check looks there for the mistakes that concern an episode's end.
"""

import numpy as np

from upslope.doctor.analysis.audit import Audit
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.rollouts import LIMIT, TERMINAL
from upslope.doctor.analysis.sites import return_sites, running_sum_sites
from upslope.doctor.edits.masks import add_mask, invert_mask
from upslope.doctor.rules import needs
from upslope.doctor.rules.audited import (
    describe_mistaken_fit,
    exact_audits,
    pass_on_fit,
    skip_if_unfit,
)
from upslope.doctor.rules.rule import Fault, Result, Rule, Skip
from upslope.portable.wording import counted

# If a model makes several of these mistakes, the first is reported.
_MESSAGES = {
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
_REPLAY_FIX = "The target is `reward + gamma * (1 - terminated) * next_value`."


def check(facts: Facts) -> Result:
    """Report a mistake at an episode's end in any model that fits, or pass if ends were seen."""
    for subject, audit in exact_audits(facts):
        for part, choice in _MESSAGES:
            if audit.faults.get(part) == choice:
                return _report_mistake(facts, subject, audit, part, choice)

    # `covers` counts the episodes in the fit that end in a terminal state or at a time limit.
    if facts.audit and (ends := facts.audit.covers(TERMINAL, LIMIT)):
        return pass_on_fit(facts, f" and {counted(ends, 'end')} of an episode", episodes=ends)
    return skip_if_unfit(facts) or Skip("no episode ended")


def _report_mistake(facts: Facts, subject: str, audit: Audit, part: str, choice: str) -> Fault:
    """Build the fault for one mistake at the end of an episode.

    `part` and `choice` are the mistake's key in `_MESSAGES`, such as "masks" and "late". `audit` is
    the fit that found it, and `subject` names the fitted numbers, such as "the critic's targets".
    """
    message = _MESSAGES[part, choice]
    # If no episode ended, all that shows of an inverted mask is that nothing is bootstrapped.
    if facts.replay and choice == "inverted" and not audit.covers(TERMINAL, LIMIT):
        message = "each target is its reward alone, as under an inverted done mask"

    if "runs on" in choice:
        sites = running_sum_sites(facts, audit)
    else:
        sites = return_sites(facts, audit)
    if "inverted" in choice:
        edits = invert_mask(sites, facts.steps[0].site)
    else:
        edits = add_mask(sites)

    # If every step pays the same, the last reward tells nothing of success, and is hardly missed.
    is_mild = choice == "on the reward" and np.ptp(audit.rollouts.rewards) == 0
    measured, evidence = describe_mistaken_fit(subject, audit)
    return Fault(
        message=message,
        measured=measured,
        evidence=evidence,
        sites=sites,
        severity="warning" if is_mild else "error",
        fix=_REPLAY_FIX if facts.replay else None,
        around=True,  # The report also shows the neighbouring lines.
        caused_by=("stale-observation",),
        edits=[edits],
    )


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
