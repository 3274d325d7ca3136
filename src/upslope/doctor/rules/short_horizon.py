"""The discount's horizon is far shorter than the delay of the rewards."""

from itertools import compress

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.sites import return_sites
from upslope.doctor.edits import settings
from upslope.doctor.rules import needs
from upslope.doctor.rules.audited import unfit
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip


def check(facts: Facts) -> Result:
    audit = facts.audit
    gamma = audit.fit.gamma if audit else None
    if audit is None or gamma is None or unfit(facts):
        return unfit(facts) or Skip("the discount makes no difference to what was seen")
    if audit.fit.myopic or not isinstance(audit.fit.model.rewards, str):
        return Skip("the script's rewards are not the env's", applies=False)
    delay = _delay(facts)
    if delay is None:
        return Skip(
            "the rewards vary at most steps, or never, so they have no delay to measure",
            applies=False,
        )
    left = gamma**delay
    evidence = {"gamma": gamma, "delay": delay, "left": left}
    measured = (
        f"an outcome typically takes {delay:,.0f} steps to come, and a discount of {gamma:.3g} "
        f"leaves {left:.2g} of it"
    )
    if left >= thresholds.FADED:
        return Pass(measured, evidence)
    uses = return_sites(facts, audit)
    made = [step.built_at for step in facts.trace.optimizer_steps[:1]]
    sites = [*facts.definitions.of_value(gamma, [*uses, *made]), *uses]
    enough = 1 - float(f"{min(0.01, 0.5 / delay):.1g}")
    return Fault(
        "the discount hides the rewards from the actions that earn them",
        measured,
        evidence,
        sites,
        severity="warning",
        fix=f"Raise the discount to about {enough:g}.",
        edits=[settings.set_weight(sites, gamma, enough)],
    )


def _delay(facts: Facts) -> float | None:
    """The typical wait for an outcome: a terminal state, or a reward that stands out. It is taken
    early, since a better policy may survive for longer."""
    steps = facts.play.training
    rewards = np.array([step.reward for step in steps])
    sizes = np.abs(rewards - np.median(rewards))
    is_outcome = (sizes > thresholds.STANDS_OUT * sizes.max()) | [step.terminated for step in steps]
    waits, last = [], dict[int, int]()
    for step in compress(steps, is_outcome):
        waits.append(step.age - last.get(step.episode, -1))
        last[step.episode] = step.age
    is_dense = (
        is_outcome.mean() > thresholds.SPARSE_REWARDS
        or sizes[~is_outcome].sum() > sizes[is_outcome].sum()
    )
    if is_dense or len(waits) < thresholds.MIN_REPEATS:
        return None
    return float(np.median(waits[: 2 * thresholds.MIN_STEPS]))


RULE = Rule(
    name="short-horizon",
    family="Settings",
    tier="returns",
    needs=(needs.returns,),
    summary="The discount's horizon is far shorter than the delay of the rewards",
    verified="rewards come within the horizon of the discount",
    measures="The discount that the audit recovered, to the power of the typical wait for a reward "
    "that differs from the usual one, or for a terminal state. It must leave a hundredth. Dense "
    "rewards have no such wait, and are not judged.",
    why="An action is credited with about the next 1 / (1 − γ) steps. If its outcome comes much "
    "later, good and bad actions get the same return.",
    fix="Raise the discount until its horizon covers the delay. 0.99 looks about 100 steps ahead.",
    bad="gamma = 0.5",
    good="gamma = 0.99",
    check=check,
)
