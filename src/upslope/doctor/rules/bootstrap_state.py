"""The bootstrap uses the wrong state."""

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.rollouts import CUT
from upslope.doctor.analysis.sites import bootstrap_sites
from upslope.doctor.rules.audited import UNFITTED, exact_audits, residuals
from upslope.doctor.rules.rule import Fault, Results, Rule, Skip

_MISTAKES = {
    ("inside", "own"): "each step bootstraps from the state that it left",
    ("inside", "last"): "every step bootstraps from the rollout's last state",
    ("cut", "own"): "an unfinished rollout bootstraps from the last state acted in",
    ("cut", "first"): "an unfinished rollout bootstraps from its first state",
    ("limit", "own"): "a time limit bootstraps from the last state acted in",
    ("limit", "next"): "a time limit bootstraps from the next episode's first state",
    ("cut", "zero"): "an unfinished rollout is treated as if its episode had ended",
}


def check(facts: Facts) -> Results:
    for subject, audit in exact_audits(facts):
        for mistake, message in _MISTAKES.items():
            if mistake in audit.faults.items():
                yield Fault(
                    message,
                    *residuals(subject, audit),
                    bootstrap_sites(facts, audit),
                    severity="warning" if mistake[1] == "zero" else "error",
                    around=True,
                    caused_by=("unused-critic",),
                )
    policy = facts.policy_audit
    if not facts.critic:
        yield Skip("the script trains no critic")
    elif not policy or not policy.exact:
        yield UNFITTED
    elif not policy.covers(CUT):
        yield Skip("no rollout ended mid-episode in a state that the critic was seen to value")


RULE = Rule(
    name="bootstrap-state",
    family="Returns",
    summary="The bootstrap uses the wrong state",
    verified="unfinished returns bootstrap from the state reached",
    measures="The same fit as for `returns-misaligned`, with each of the critic's estimates that "
    "a script might put in place of the right one.",
    why="The value that stands in for the rest of an episode must be that of the state which the "
    "last action led to. Any other state's value says nothing about what that action achieved.",
    fix="Evaluate the critic on the observation that the last `step` returned, before any reset.",
    bad="total = 0 if done else values[-1]",
    good="total = 0 if done else critic(next_state).item()",
    check=check,
)
