"""A critic is trained, but the policy never uses it."""

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.sites import loss_sites
from upslope.doctor.rules.audited import UNFITTED
from upslope.doctor.rules.rule import Fault, Results, Rule, Skip


def check(facts: Facts) -> Results:
    audit = facts.policy_audit
    if not facts.critic & facts.trained:
        yield Skip("the script trains no critic")
    elif not audit or not audit.exact:
        yield UNFITTED
    elif not audit.fit.uses_critic and audit.fit.model.order != "shuffled":
        yield Fault(
            "the critic has no part in the policy's loss",
            "the rewards alone explain the advantages that your loss uses, to "
            f"{audit.fit.residual:.0e}",
            {"residual": audit.fit.residual},
            loss_sites(facts),
            severity="warning",
            last_resort=True,
        )


RULE = Rule(
    name="unused-critic",
    family="Objective",
    summary="A critic is trained, but the policy never uses it",
    verified="the critic enters the advantages",
    measures="Whether the critic's estimates explain any part of the weights on the "
    "log-probabilities.",
    why="A critic helps only as a baseline or a bootstrap. Left out of the weights, it takes time "
    "and changes nothing, and the policy learns from raw returns with all their noise.",
    fix="Weight each log-probability by the return minus the value.",
    bad="loss = -(log_probs * returns).mean()",
    good="loss = -(log_probs * (returns - values.detach())).mean()",
    check=check,
)
