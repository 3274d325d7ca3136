"""Episodes that succeed earn less than those that fail."""

from __future__ import annotations

import numpy as np

from .. import source, thresholds
from ..episode import PlayedEpisode
from ..results import Fault, Page, Pass, Result, Skip
from ..survey import Survey


def check(survey: Survey) -> Result:
    ended = [each for each in survey.episodes if each.ended]
    if all(each.success is None for each in ended):
        return _by_bonus(survey, ended)
    wins, losses = [e for e in ended if e.success], [e for e in ended if not e.success]
    if min(len(wins), len(losses)) < thresholds.MIN_TRIALS:
        return Skip(
            f"{len(wins):,} episodes succeeded and {len(losses):,} failed, too few to compare"
        )
    won, lost = (np.array([each.total for each in group]) for group in (wins, losses))
    measured = (
        f"{len(won):,} episodes that succeeded earned {won.mean():.4g} on average, and "
        f"{len(lost):,} that failed earned {lost.mean():.4g}"
    )
    evidence = {"succeeded": won.mean(), "failed": lost.mean(), "episodes": len(ended)}
    error = np.sqrt(won.var() / len(won) + lost.var() / len(lost))
    # Where each step costs, random play's slow successes lose to quick failures in a sound env too.
    # So a success is compared with the failures that took at least as long.
    lengths = np.array([len(each) for each in losses])
    beaten = [(lost[lengths >= len(e)] > e.total).mean() for e in wins if lengths.max() >= len(e)]
    share = np.mean(beaten) if len(beaten) >= thresholds.MIN_TRIALS else 0
    is_lower = lost.mean() - won.mean() > thresholds.SIGMAS * error
    is_punished = all(
        e.rewards[-1] < 0 and e.rewards[-1] < min(e.rewards[:-1], default=0) for e in wins
    )
    if not (is_lower and (share > thresholds.DENSE or is_punished)):
        return Pass(measured, evidence)
    return Fault(
        "episodes that succeed earn less than those that fail",
        measured,
        evidence,
        source.origin(survey.subject, wins[0], len(wins[0]), source.REWARD),
        severity="error" if share > thresholds.NEARLY_ALL else "warning",
    )


def _by_bonus(survey: Survey, ended: list[PlayedEpisode]) -> Result:
    """Without `is_success`, an early ending that pays far more than any other step is a goal."""
    rewards = np.array([reward for each in ended for reward in each.rewards[:-1]])
    longest = max(map(len, ended), default=0)
    early = [each for each in ended if each.terminated and len(each) < longest]
    goals = [
        e
        for e in early
        if len(rewards) and e.rewards[-1] > thresholds.BONUS * np.abs(rewards).max()
    ]
    if len(goals) < thresholds.MIN_TRIALS:
        return Skip("the env's info has no `is_success`, and no ending pays a bonus", applies=False)
    # Of the steps that a policy could repeat: a reward for progress is paid back on the way out.
    pay, best = float(rewards.mean()), max(goals, key=lambda each: each.rewards[-1])
    steps = min(thresholds.HORIZON, longest - min(map(len, goals)))
    evidence = {"bonus": best.rewards[-1], "staying": pay * steps}
    measured = (
        f"the goal pays {best.rewards[-1]:.4g} and ends the episode, and {steps:,} more steps "
        f"would pay about {pay * steps:.4g}"
    )
    if (
        rewards > 0
    ).mean() < thresholds.NEARLY_ALL or pay * steps < thresholds.BONUS * best.rewards[-1]:
        return Pass(measured, evidence)
    return Fault(
        "staying away from the goal pays better than reaching it",
        measured,
        evidence,
        source.origin(survey.subject, max(ended, key=len), 1, source.REWARD),
        severity="warning",
        fix="Let a step pay nothing, or cost a little, or make the goal pay more than all the "
        "steps that it ends.",
        around=True,
    )


PAGE = Page(
    summary="Episodes that succeed earn less than those that do not",
    verified="success pays better than failure",
    measures="The returns of episodes whose last `info` has a true `is_success` or `success`, "
    "against the others. A success is compared with the failures that lasted at least as long. It "
    "is an error if it nearly always earns less. Without that key, an ending that pays a bonus "
    "counts as the goal, and is compared with 100 more steps if nearly every step pays.",
    why="An agent maximizes the reward, and never sees `is_success`, so it learns to avoid the "
    "goal. Usually a sign is flipped, or each step pays a bonus that reaching the goal puts an end "
    "to.",
    fix="Check the reward's sign. Make success pay more than the rest of the episode could.",
    bad="reward = distance_to_goal",
    good="reward = -distance_to_goal",
)
