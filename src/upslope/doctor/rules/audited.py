"""Shared by the rules that read the gradient audit."""

from collections.abc import Iterator

from upslope.doctor import thresholds
from upslope.doctor.analysis.audit import Audit
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.rules.rule import Pass, Skip

UNFITTED = Skip("the loss fits no model of the returns")
_MISALIGNED = Skip("the returns are misaligned, which hides this")


def subject(facts: Facts) -> str:
    """What the audit explains."""
    return f"the {'targets' if facts.replay else 'advantages'} that your loss uses"


def exact_audits(facts: Facts) -> Iterator[tuple[str, Audit]]:
    """Each with the name of what it explains."""
    if facts.audit and facts.audit.exact:
        yield subject(facts), facts.audit
    critic = facts.critic_audit
    # A constant target, such as a broadcast leaves, fits many mistakes and tells none apart.
    if critic and critic.exact and critic.fit.gamma is not None and not critic.fit.myopic:
        yield "the critic's targets", critic


def fitted(facts: Facts) -> bool:
    return bool(facts.audit and facts.audit.exact)


def shapes_rewards(facts: Facts) -> bool:
    """Tell whether the script was shown to learn, on purpose, from other rewards than the env's."""
    audit = facts.audit
    if audit is None or not audit.exact:
        return False
    return audit.fit.model.rewards != "env" and "rewards" not in audit.faults


def unfit(facts: Facts) -> Skip | None:
    """Why the fit cannot vouch for any detail of the returns."""
    audit = facts.audit
    if audit is None:
        return Skip("too few rows of the loss could be matched to env steps")
    if not audit.exact:
        return UNFITTED
    return _MISALIGNED if audit.faults.keys() & {"order", "sums"} else None


def passed(facts: Facts, detail: str = "", **evidence: float) -> Pass | Skip:
    """A pass on the evidence of the fit, if there is a fit."""
    audit, skip = facts.audit, unfit(facts)
    if skip or audit is None:
        return skip or UNFITTED
    fit = audit.fit
    return Pass(
        f"over {fit.rows:,} steps{detail}, {subject(facts)} match such returns to "
        f"{fit.residual:.0e}",
        {"steps": fit.rows, "residual": fit.residual, **evidence},
    )


def residuals(explained: str, audit: Audit) -> tuple[str, dict[str, float]]:
    """The evidence for a faulty model, as a sentence and as numbers."""
    fit = audit.fit
    sentence = f"over {fit.rows:,} steps, {explained} match this mistake to {fit.residual:.0e}"
    # Correct returns may need a value that the script never computed, and so cannot be compared.
    if thresholds.NEEDED * fit.residual < audit.sound_residual < 1:
        sentence += f", and miss correct returns by {audit.sound_residual:.2g}"
    return sentence, {
        "residual": fit.residual,
        "correct_residual": audit.sound_residual,
        "steps": fit.rows,
    }
