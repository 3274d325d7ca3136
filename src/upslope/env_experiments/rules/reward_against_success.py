"""Finds a reward under which episodes that succeed earn less than those that fail.

It plays nothing more, and compares the returns of the survey's episodes. The env's `info` says
which of them succeeded. If it does not, an early ending that pays far more than any other step is
taken for a *goal*, and its bonus is compared with what staying in the episode would pay.
"""

from __future__ import annotations

import numpy as np

from ...portable.spaces import Array
from .. import source, thresholds
from ..episode import PlayedEpisode
from ..results import Fault, Page, Pass, Result, Skip
from ..survey import Survey


def check(survey: Survey) -> Result:
    """Compare successes with failures, or if the env names neither, the goal with staying."""
    ended = [episode for episode in survey.episodes if episode.ended]
    if all(episode.success is None for episode in ended):
        return _compare_goal_with_staying(survey, ended)
    return _compare_successes_with_failures(survey, ended)


def _compare_successes_with_failures(survey: Survey, ended: list[PlayedEpisode]) -> Result:
    """Report successes that earn clearly less than failures, and not only for being slow."""
    successes = []
    failures = []
    for episode in ended:
        if episode.success:
            successes.append(episode)
        else:
            failures.append(episode)
    if min(len(successes), len(failures)) < thresholds.MIN_TRIALS:
        return Skip(
            f"{len(successes):,} episodes succeeded and {len(failures):,} failed, too few to "
            "compare"
        )

    success_returns = _returns_of(successes)
    failure_returns = _returns_of(failures)
    measured = (
        f"{len(successes):,} episodes that succeeded earned {success_returns.mean():.4g} on "
        f"average, and {len(failures):,} that failed earned {failure_returns.mean():.4g}"
    )
    evidence = {
        "succeeded": success_returns.mean(),
        "failed": failure_returns.mean(),
        "episodes": len(ended),
    }
    if not _is_clearly_lower(success_returns, failure_returns):
        return Pass(measured, evidence)
    share_beaten = _share_beaten_by_longer_failures(successes, failures)
    success_is_punished = all(_ends_with_its_worst_cost(episode) for episode in successes)
    if share_beaten <= thresholds.MAJORITY and not success_is_punished:
        return Pass(measured, evidence)
    return Fault(
        "episodes that succeed earn less than those that fail",
        measured,
        evidence,
        source.origin(survey.subject, successes[0], len(successes[0]), source.REWARD),
        severity="error" if share_beaten > thresholds.NEARLY_ALL else "warning",
    )


def _returns_of(episodes: list[PlayedEpisode]) -> Array:
    return np.array([episode.total for episode in episodes])


def _is_clearly_lower(returns: Array, other_returns: Array) -> bool:
    """Return whether the mean of `returns` is several standard errors below that of the others.

    standard error = √(variance₁ / count₁ + variance₂ / count₂)
    """
    variance = returns.var() / len(returns) + other_returns.var() / len(other_returns)
    return bool(other_returns.mean() - returns.mean() > thresholds.SIGMAS * np.sqrt(variance))


def _share_beaten_by_longer_failures(
    successes: list[PlayedEpisode], failures: list[PlayedEpisode]
) -> float:
    """Return how often a failure that took at least as long as a success earned more than it.

    Quicker failures are left out. Where each step costs, they beat random play's slow successes in
    a sound env too. The result is 0 if too few successes can be compared.
    """
    failure_returns = _returns_of(failures)
    failure_lengths = np.array([len(failure) for failure in failures])
    shares = []
    for success in successes:
        rival_returns = failure_returns[failure_lengths >= len(success)]
        if rival_returns.size:
            shares.append((rival_returns > success.total).mean())
    if len(shares) < thresholds.MIN_TRIALS:
        return 0.0
    return float(np.mean(shares))


def _ends_with_its_worst_cost(episode: PlayedEpisode) -> bool:
    """Return whether an episode's last reward is negative, and lower than all its others."""
    *earlier_rewards, last_reward = episode.rewards
    return last_reward < 0 and last_reward < min(earlier_rewards, default=0)


def _compare_goal_with_staying(survey: Survey, ended: list[PlayedEpisode]) -> Result:
    """Report a goal whose bonus is clearly less than the pay for the steps that it cuts off."""
    rewards_before_endings = []
    for episode in ended:
        rewards_before_endings += episode.rewards[:-1]
    step_rewards = np.array(rewards_before_endings)
    goals = _find_goals(ended, step_rewards)
    if len(goals) < thresholds.MIN_TRIALS:
        return Skip("the env's info has no `is_success`, and no ending pays a bonus", applies=False)

    bonus = max(goal.rewards[-1] for goal in goals)
    longest = max(ended, key=len)
    quickest_goal = min(goals, key=len)
    steps_cut_off = min(thresholds.HORIZON, len(longest) - len(quickest_goal))
    # A policy could go on earning the mean reward, but not the best one: what a step toward the
    # goal earns, a step away from it loses.
    pay_for_staying = float(step_rewards.mean()) * steps_cut_off
    evidence = {"bonus": bonus, "staying": pay_for_staying}
    measured = (
        f"the goal pays {bonus:.4g} and ends the episode, and {steps_cut_off:,} more steps would "
        f"pay about {pay_for_staying:.4g}"
    )
    share_that_pays = (step_rewards > 0).mean()
    if share_that_pays < thresholds.NEARLY_ALL or pay_for_staying < thresholds.BONUS * bonus:
        return Pass(measured, evidence)
    return Fault(
        "staying away from the goal pays better than reaching it",
        measured,
        evidence,
        source.origin(survey.subject, longest, 1, source.REWARD),
        severity="warning",
        fix="Let a step pay nothing, or cost a little, or make the goal pay more than all the "
        "steps that it ends.",
        around=True,  # The report shows the neighbouring lines too.
    )


def _find_goals(ended: list[PlayedEpisode], step_rewards: Array) -> list[PlayedEpisode]:
    """List the episodes that terminated early, with a reward far above any of `step_rewards`."""
    if not step_rewards.size:
        return []
    least_bonus = thresholds.BONUS * np.abs(step_rewards).max()
    longest = max(ended, key=len)
    goals = []
    for episode in ended:
        is_early = episode.terminated and len(episode) < len(longest)
        if is_early and episode.rewards[-1] > least_bonus:
            goals.append(episode)
    return goals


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
