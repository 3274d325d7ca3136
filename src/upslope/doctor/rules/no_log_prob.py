"""The loss weights probabilities, and not their logarithms."""

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.sites import loss_sites
from upslope.doctor.rules.audited import UNFITTED, residuals
from upslope.doctor.rules.rule import Fault, Results, Rule


def check(facts: Facts) -> Results:
    audit = facts.policy_audit
    if not audit or not audit.exact:
        yield UNFITTED
    elif "factor" in audit.faults:
        yield Fault(
            "the loss has no logarithm in it",
            *residuals("the advantages that your loss uses", audit),
            loss_sites(facts),
        )


RULE = Rule(
    name="no-log-prob",
    family="Objective",
    summary="The loss weights probabilities, and not their logarithms",
    verified="the loss weights log-probabilities",
    measures="Whether the weight on each log-probability is the advantage times the action's "
    "probability.",
    why="Actions are already sampled in proportion to their probability. Without the logarithm "
    "that factor counts twice, so likely actions grow likelier whatever they earn, and rare good "
    "ones hardly move.",
    fix="Take the logarithm of the probability before you weight it.",
    bad="loss = -(probs.gather(1, actions).squeeze(1) * returns).mean()",
    good="loss = -(probs.gather(1, actions).squeeze(1).log() * returns).mean()",
    check=check,
)
