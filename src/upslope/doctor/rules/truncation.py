"""A time limit is treated as a terminal state."""

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.rollouts import LIMIT
from upslope.doctor.analysis.sites import return_sites
from upslope.doctor.rules.audited import UNFITTED, exact_audits, residuals
from upslope.doctor.rules.rule import Fault, Results, Rule, Skip


def check(facts: Facts) -> Results:
    for subject, audit in exact_audits(facts):
        if audit.faults.get("limit") == "zero":
            yield Fault(
                "the future is valued at zero when an episode reaches its time limit",
                *residuals(subject, audit),
                return_sites(facts, audit),
                severity="warning",
                around=True,
                caused_by=("unused-critic",),
            )
    policy = facts.policy_audit
    if not facts.critic:
        yield Skip("the script trains no critic")
    elif not policy or not policy.exact:
        yield UNFITTED
    elif not (policy.rollouts.ends == LIMIT).any():
        yield Skip("no episode reached its time limit")
    elif not policy.covers(LIMIT):
        yield Skip("the final observations could not be found among the critic's inputs")


RULE = Rule(
    name="truncation",
    family="Returns",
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
)
