"""What the rules about returns share: how to read the audit, and how to word its evidence.

The *audit* measures the advantages or targets in a script's loss, and searches for the model of
the returns, correct or mistaken, that explains them. A fit's *residual* is what the model misses,
relative to the spread of those numbers. The audit is *exact* if little more than rounding is left.
"""

from collections.abc import Iterator

from upslope.doctor import thresholds
from upslope.doctor.analysis.audit import Audit
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.rules.rule import Pass, Skip


def subject(facts: Facts) -> str:
    """Name the numbers that the audit explains, for use in a sentence."""
    if facts.replay:
        return "the targets that your loss uses"
    return "the advantages that your loss uses"


def exact_audits(facts: Facts) -> Iterator[tuple[str, Audit]]:
    """Yield the fits that explain the script's numbers exactly: the policy's, then the critic's.

    Each comes as a pair of a phrase for messages, such as "the critic's targets", and the audit.
    """
    if facts.audit and facts.audit.exact:
        yield subject(facts), facts.audit
    critic = facts.critic_audit
    # The critic's audit counts only if it found a discount, and one that is not next to zero
    # (`myopic`). Otherwise the targets may be constant, as after a broadcast, and fit any mistake.
    if critic and critic.exact and critic.fit.gamma is not None and not critic.fit.myopic:
        yield "the critic's targets", critic


def shapes_rewards(facts: Facts) -> bool:
    """Tell whether the script was shown to learn, on purpose, from other rewards than the env's."""
    audit = facts.audit
    if audit is None or not audit.exact:
        return False
    return audit.fit.model.rewards != "env" and "rewards" not in audit.faults


def skip_if_unfit(facts: Facts) -> Skip | None:
    """Return why the audit cannot vouch for any detail of the returns, or None if it can."""
    audit = facts.audit
    if audit is None:
        return Skip("too few rows of the loss could be matched to env steps")
    if not audit.exact:
        return Skip("the loss fits no model of the returns")
    if "order" in audit.faults or "sums" in audit.faults:
        return Skip("the returns are misaligned, which hides this")
    return None


def pass_on_fit(facts: Facts, detail: str = "", **evidence: float) -> Pass | Skip:
    """Return a pass that cites the audit's fit, or a skip if the audit cannot vouch for one.

    `detail` continues "over 500 steps", as " and 3 ends of an episode" would. `evidence` holds
    the numbers in it.
    """
    if skip := skip_if_unfit(facts):
        return skip
    assert facts.audit is not None
    fit = facts.audit.fit
    return Pass(
        measured=f"over {fit.rows:,} steps{detail}, {subject(facts)} match such returns to "
        f"{fit.residual:.0e}",
        evidence={"steps": fit.rows, "residual": fit.residual, **evidence},
    )


def describe_mistaken_fit(explained: str, audit: Audit) -> tuple[str, dict[str, float]]:
    """Return the evidence that a mistaken model fits, as a sentence and as numbers.

    `explained` names the audit's subject, such as "the critic's targets".
    """
    fit = audit.fit
    sentence = f"over {fit.rows:,} steps, {explained} match this mistake to {fit.residual:.0e}"
    # Cite the best correct model only if it fits clearly worse. Its residual is 1 if it cannot be
    # compared, as when it needs a value that the script never computed.
    if thresholds.NEEDED * fit.residual < audit.sound_residual < 1:
        sentence += f", and miss correct returns by {audit.sound_residual:.2g}"
    numbers = {
        "residual": fit.residual,
        "correct_residual": audit.sound_residual,
        "steps": fit.rows,
    }
    return sentence, numbers
