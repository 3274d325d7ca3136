"""A time limit is treated as a terminal state."""

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.rollouts import LIMIT
from upslope.doctor.analysis.sites import flag_sites, return_sites
from upslope.doctor.edits import returns
from upslope.doctor.rules import needs
from upslope.doctor.rules.audited import exact_audits, passed, residuals, unfit
from upslope.doctor.rules.rule import Fault, Result, Rule, Skip
from upslope.text import counted


def check(facts: Facts) -> Result:
    for subject, audit in exact_audits(facts):
        if audit.faults.get("limit") == "zero":
            return Fault(
                "the future is valued at zero when an episode reaches its time limit",
                *residuals(subject, audit),
                [*flag_sites(facts), *return_sites(facts, audit)],
                severity="warning",
                around=True,
                caused_by=("unused-critic",),
                edits=[returns.mask_only_terminals(facts.steps[0].site)],
            )
    policy = facts.audit
    if unfit(facts) or policy is None:
        return passed(facts)
    if LIMIT not in policy.rollouts.ends:
        return Skip("no episode reached its time limit")
    limits = policy.covers(LIMIT)
    if (
        not limits
        or not policy.fit.uses_critic
        or policy.faults.keys() & {"limit", "inside", "masks"}
    ):
        return Skip("no time limit was seen to bootstrap from its final observation")
    return passed(facts, f" and {counted(limits, 'time limit')}", time_limits=limits)


RULE = Rule(
    name="truncation",
    family="Returns",
    tier="returns",
    needs=(needs.values, needs.returns),
    summary="A time limit is treated as a terminal state",
    verified="a time limit bootstraps from the state reached",
    measures="The same fit as for `returns-misaligned`, at the steps where an episode was "
    "truncated. A script with no critic has nothing to bootstrap from, and is left alone.",
    why="At a time limit the future is cut off, not over. Valuing it at zero teaches the critic "
    "that ordinary states sometimes end everything, for a reason that it cannot see.",
    fix="Drop the next value only if `terminated`. If `truncated`, add the value of the final "
    "observation.",
    bad="target = reward + gamma * next_value * (1 - (terminated or truncated))",
    good="target = reward + gamma * next_value * (1 - terminated)",
    check=check,
    checks_return_sum=True,
)
