"""The loss weights probabilities, and not their logarithms."""

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.sites import loss_sites
from upslope.doctor.edits import expressions
from upslope.doctor.rules import needs
from upslope.doctor.rules.audited import passed, residuals
from upslope.doctor.rules.rule import Fault, Result, Rule


def check(facts: Facts) -> Result:
    audit = facts.audit
    if audit and audit.exact and "factor" in audit.faults:
        return Fault(
            "the loss has no logarithm in it",
            *residuals("the advantages that your loss uses", audit),
            loss_sites(facts),
            edits=[
                expressions.take_logarithm(product, ours)
                for batch in facts.batches[:1]
                for product, ours, _ in batch.surrogate.weightings[:1]
            ],
        )
    return passed(facts)


RULE = Rule(
    name="no-log-prob",
    family="Objective",
    tier="returns",
    needs=(needs.matched_steps,),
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
