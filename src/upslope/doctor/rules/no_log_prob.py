"""Finds a loss that weights the actions' probabilities, and not their logarithms.

Since ∇π = π · ∇log π, the loss −A · π pulls on each log-probability with A · π, where a correct
loss pulls with the advantage A alone. The audit fits those pulls to models of the returns, and
names the mistake "factor" if only a model with the extra π fits.
"""

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.sites import loss_sites
from upslope.doctor.edits.edit import Edits
from upslope.doctor.edits.policy import take_logarithm
from upslope.doctor.rules import needs
from upslope.doctor.rules.audited import describe_mistaken_fit, pass_on_fit
from upslope.doctor.rules.rule import Fault, Result, Rule


def check(facts: Facts) -> Result:
    """Report a fault if the advantages fit the returns only when multiplied by a probability."""
    audit = facts.audit
    if not (audit and audit.exact and "factor" in audit.faults):
        return pass_on_fit(facts)

    measured, evidence = describe_mistaken_fit("the advantages that your loss uses", audit)
    return Fault(
        message="the loss has no logarithm in it",
        measured=measured,
        evidence=evidence,
        sites=loss_sites(facts),
        edits=_logarithm_edits(facts),
    )


def _logarithm_edits(facts: Facts) -> list[Edits]:
    """Offer to take the logarithm in the first product of a probability and an advantage."""
    if not facts.batches or not facts.batches[0].surrogate.weightings:
        return []
    product, probability, _ = facts.batches[0].surrogate.weightings[0]
    return [take_logarithm(product, probability)]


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
