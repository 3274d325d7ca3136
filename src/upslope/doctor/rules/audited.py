"""Shared by the rules that read the gradient audit."""

from collections.abc import Iterator

from upslope.doctor.analysis.audit import Audit
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.rules.rule import Skip

UNFITTED = Skip("the policy's weights could not be fitted to any model of the returns")


def exact_audits(facts: Facts) -> Iterator[tuple[str, Audit]]:
    """Each with the name of what it explains."""
    if facts.policy_audit and facts.policy_audit.exact:
        yield "the advantages that your loss uses", facts.policy_audit
    if facts.critic_audit and facts.critic_audit.exact:
        yield "the critic's targets", facts.critic_audit


def fitted(facts: Facts) -> bool:
    return bool(facts.policy_audit and facts.policy_audit.exact)


def residuals(subject: str, audit: Audit) -> tuple[str, dict[str, float]]:
    """The evidence for a faulty model, as a sentence and as numbers."""
    fit = audit.fit
    sentence = (
        f"over {fit.rows:,} steps, {subject} match this mistake to {fit.residual:.0e}, "
        f"and miss correct returns by {audit.sound_residual:.2g}"
    )
    return sentence, {
        "residual": fit.residual,
        "correct_residual": audit.sound_residual,
        "steps": fit.rows,
    }
