"""Finds a discount whose horizon is far shorter than the delay of the rewards.

An *outcome* is a terminal state, or a reward that stands out from the usual one. If it comes
`delay` steps after an action, that action is credited with γ^delay of it. The discount γ is the one
that the audit recovered, by fitting the numbers in the loss to the env's rewards.
"""

from itertools import compress

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.sites import return_sites, settings_sites
from upslope.doctor.analysis.steps import ObservedStep
from upslope.doctor.edits import settings
from upslope.doctor.rules import needs
from upslope.doctor.rules.audited import skip_if_unfit
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.doctor.rules.wording import round_to_one_digit


def check(facts: Facts) -> Result:
    """Check that the discount leaves enough of an outcome that comes after the typical delay."""
    if skip := skip_if_unfit(facts):
        return skip
    audit = facts.audit
    if audit is None or audit.fit.gamma is None:
        return Skip("the discount makes no difference to what was seen")
    discount_is_about_zero = audit.fit.myopic  # `returns-misaligned` reports that.
    if discount_is_about_zero or audit.fit.model.has_stored_rewards:
        return Skip("the script's rewards are not the env's", applies=False)
    delay = _typical_delay(facts.play.training)
    if delay is None:
        return Skip(
            "the rewards vary at most steps, or never, so they have no delay to measure",
            applies=False,
        )

    gamma = audit.fit.gamma
    share_left = gamma**delay
    evidence = {"gamma": gamma, "delay": delay, "left": share_left}
    measured = (
        f"an outcome typically takes {delay:,.0f} steps to come, and a discount of {gamma:.3g} "
        f"leaves {share_left:.2g} of it"
    )
    if share_left >= thresholds.FADED:
        return Pass(measured=measured, evidence=evidence)

    discounting_sites = return_sites(facts, audit)
    lines_that_use_gamma = [*discounting_sites, *settings_sites(facts)]
    lines_that_set_gamma = facts.definitions.of_value(gamma, lines_that_use_gamma)
    sites = [*lines_that_set_gamma, *discounting_sites]
    better_gamma = _discount_for(delay)
    return Fault(
        message="the discount hides the rewards from the actions that earn them",
        measured=measured,
        evidence=evidence,
        sites=sites,
        severity="warning",
        fix=f"Raise the discount to about {better_gamma:g}.",
        edits=[settings.set_weight(sites, gamma, better_gamma)],
    )


def _typical_delay(steps: list[ObservedStep]) -> float | None:
    """Return the median wait for an outcome, in steps, or None if outcomes are dense or too few."""
    rewards = np.array([step.reward for step in steps])
    is_terminal = np.array([step.terminated for step in steps])
    deviations = np.abs(rewards - np.median(rewards))
    is_outcome = (deviations > thresholds.STANDS_OUT * deviations.max()) | is_terminal
    outcomes_are_common = is_outcome.mean() > thresholds.SPARSE_REWARDS
    small_rewards_dominate = deviations[~is_outcome].sum() > deviations[is_outcome].sum()
    if outcomes_are_common or small_rewards_dominate:
        return None

    waits = []
    last_outcome_age: dict[int, int] = {}  # By episode. A step's age counts from 0 in its episode.
    for step in compress(steps, is_outcome):
        waits.append(step.age - last_outcome_age.get(step.episode, -1))
        last_outcome_age[step.episode] = step.age
    if len(waits) < thresholds.MIN_REPEATS:
        return None
    # Only the early waits count, since a better policy may survive for longer.
    return float(np.median(waits[: 2 * thresholds.MIN_STEPS]))


def _discount_for(delay: float) -> float:
    """Return a round γ, at least 0.99, whose horizon 1 / (1 − γ) is about twice the delay."""
    loss_per_step = min(0.01, 0.5 / delay)
    return 1 - round_to_one_digit(loss_per_step)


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
