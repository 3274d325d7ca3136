"""The updates hardly move the network."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.movement import Movement, movements
from upslope.doctor.analysis.sites import optimizer_sites
from upslope.doctor.analysis.trace import OptimizerStep
from upslope.doctor.edits import settings
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip

_CAUSES = (
    "not-optimized",
    "gradient-cut",
    "unscaled-input",
    "dead-units",
    "squash",
    "double-softmax",
)


def check(facts: Facts) -> Result:
    found = min(movements(facts), key=lambda each: each.step, default=None)
    if found is None:
        return Skip("too few updates were seen")
    reach = found.step * found.usual
    evidence = {"step": found.step, "reach": reach}
    measured = f"a gradient step moves the weights by {found.step:.2g} of their size"
    step, sites = optimizer_sites(facts, found.heads)
    ours = [
        each
        for each in facts.trace.optimizer_steps
        if step and each.gradient_sizes.keys() == step.gradient_sizes.keys()
    ]
    rates = [each.rate for each in ours]
    if ours and not facts.play.improves and (fault := _faded(facts, ours, found)):
        return fault
    if found.step >= thresholds.SHORT_WEIGHT_STEP or reach >= thresholds.SHORT_REACH:
        return Pass(measured, evidence)
    if facts.play.improves or (rates and rates[-1] > rates[0]):
        return Skip("the steps are very short, but the returns or the learning rate rise")
    factor = float(f"{thresholds.USUAL_WEIGHT_STEP / found.step:.1g}")
    return Fault(
        "the updates hardly change the network",
        f"{f'with {step.name} at {step.rate:g}, ' if step else ''}{measured}. Even if all pointed "
        f"one way, the {found.usual:,.0f} steps of a whole run would change them by {reach:.1%}",
        evidence | {"factor": factor},
        sites,
        severity="warning",
        fix="Multiply the learning rate by about "
        f"{factor:,g}{', or use Adam' * bool(step and step.name == 'SGD')}.",
        caused_by=_CAUSES,
        only_if_unexplained=True,
        edits=[settings.set_rate(step, sites, factor)],
    )


def _faded(facts: Facts, steps: list[OptimizerStep], movement: Movement) -> Fault | None:
    """A schedule that runs out long before the run does."""
    top = max(steps, key=lambda step: step.rate)
    low = [s for s in steps if s.time > top.time and s.rate < thresholds.FADED_RATE * top.rate]
    shares = facts.play.share_of_run(np.array([step.time for step in low[:1]]))
    if (
        not low
        or low[-1] is not steps[-1]
        or shares is None
        or shares[0] > 2 * thresholds.SEEN_OF_RUN
    ):
        return None
    return Fault(
        "the learning rate decays to almost nothing early in the run",
        f"it falls from {top.rate:g} to {low[0].rate:.2g} within {max(shares[0], 0.001):.1%} of "
        f"the run, and a gradient step then moves the weights by {movement.step:.2g} of their size",
        {"step": movement.step, "first_rate": top.rate, "rate": low[-1].rate},
        [*facts.landmarks.schedule(), top.built_at],
        severity="warning",
        fix=f"Stretch the schedule about {float(f'{1 / max(shares[0], 1e-4):.1g}'):,g} times, or "
        "keep the rate constant.",
        around=True,
    )


RULE = Rule(
    name="step-too-small",
    family="Settings",
    tier="progress",
    needs=(needs.objective, needs.env),
    summary="The updates hardly move the network",
    verified="the steps are long enough to change the network within the run",
    measures="How far a gradient step moves the weights, relative to their size, times the steps "
    "of the whole run. Its length is read from the script's loop, and counts as 50,000 env steps "
    "at least, or as a million if it cannot be read. A learning rate that is still rising is left "
    "alone, and so is a script whose returns rise. A schedule must not take 99% of the rate in the "
    "first fifth of the run.",
    why="Learning changes the weights by about their own size. If all the run's steps together "
    "come to far less, the policy ends where it began.",
    fix="Raise the learning rate. With Adam on a small network, 3e-4 to 3e-3 is usual.",
    bad="torch.optim.Adam(net.parameters(), lr=1e-6)",
    good="torch.optim.Adam(net.parameters(), lr=1e-3)",
    check=check,
)
