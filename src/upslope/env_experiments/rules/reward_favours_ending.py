"""Finds an env in which each step costs, so that failing early pays best.

It plays nothing more, and sorts the survey's early endings into *goals* and *failures*, by the
env's `info` or else by their last reward. The best failure is then compared with an estimate of
what a policy could earn without failing. A short training, if there was one, can confirm the fault
or clear it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...portable.spaces import Array
from .. import source, thresholds
from ..episode import PlayedEpisode, mean_length, without_errors
from ..results import Fault, Page, Pass, Result, Skip
from ..survey import Survey

_CHEAP_QUANTILE = 0.75
"""A good policy's steps may cost as little as those at this quantile of random play's rewards."""
_FAILS_SOONER = 0.8
"""A policy has learned to fail if its episodes last under this share of random play's length."""


class _Endings(NamedTuple):
    """The episodes that terminated before any time limit. Some are neither goals nor failures."""

    early: list[PlayedEpisode]
    goals: list[PlayedEpisode]
    failures: list[PlayedEpisode]


def check(survey: Survey) -> Result:
    """Test that steps cost and that episodes end in failures, and then what failing earns."""
    episodes = without_errors(survey.episodes)
    step_rewards = _rewards_before_terminations(episodes)
    num_terminated = sum(episode.terminated for episode in episodes)
    lengths = [len(episode) for episode in episodes]
    if num_terminated < thresholds.MIN_TRIALS or len(set(lengths)) == 1 or not step_rewards.size:
        return Skip("episodes do not end early", applies=False)
    share_costly = float((step_rewards < 0).mean())
    if share_costly < thresholds.NEARLY_ALL:
        measured = f"only {share_costly:.0%} of the steps cost anything"
        return Pass(measured, {"costly_steps": share_costly})

    time_limit = _guess_time_limit(lengths)
    usual_reward = float(np.median(step_rewards))
    early, goals, failures = _sort_endings(episodes, time_limit, usual_reward)
    evidence: dict[str, float] = {
        "failures": len(failures),
        "other_endings": len(early) - len(failures),
    }
    num_without_goal = len(early) - len(goals)
    if len(failures) < max(thresholds.MIN_TRIALS, num_without_goal / 2):
        return Pass("each step costs, but the endings look like goals", evidence)

    # Compare the best of the failures with what a policy could earn if it did not fail.
    best_failure = max(failures, key=_return_without_bonuses)
    failing = _return_without_bonuses(best_failure)
    trained_share = _share_of_trained_that_fail(survey, failures)
    was_trained = trained_share is not None
    without_failing = _return_without_failing(step_rewards, goals, time_limit, was_trained)
    evidence["failing"] = failing
    evidence["otherwise"] = without_failing
    measured = (
        f"{share_costly:.0%} of the steps cost, and {len(failures):,} episodes ended as their "
        f"reward worsened. The best of those earned {failing:.4g}, and a policy that "
        f"does not fail can expect about {without_failing:.4g}"
    )
    training_avoids_failure = trained_share is not None and trained_share < thresholds.MAJORITY
    if failing <= without_failing or training_avoids_failure:
        return Pass(measured, evidence)

    confirmation = _describe_learned_failure(survey, trained_share)
    if confirmation:
        measured += f". {confirmation}"
    env_calls_it_a_failure = best_failure.success is False  # It is None if the env does not say.
    return Fault(
        "failing early pays best",
        measured,
        evidence,
        source.origin(survey.subject, best_failure, len(best_failure), source.REWARD),
        severity="error" if confirmation and env_calls_it_a_failure else "warning",
        caused_by=("reward-against-success", "action-scale"),
        only_if_unexplained=True,
    )


def _return_without_bonuses(failure: PlayedEpisode) -> float:
    """Add up an episode's costs. What it gained on the way, it would also gain without failing."""
    return sum(min(reward, 0) for reward in failure.rewards)


def _rewards_before_terminations(episodes: list[PlayedEpisode]) -> Array:
    """Return the rewards of all the steps that did not terminate their episode."""
    rewards = []
    for episode in episodes:
        if episode.terminated:
            rewards += episode.rewards[:-1]
        else:
            rewards += episode.rewards
    return np.array(rewards)


def _guess_time_limit(lengths: list[int]) -> int | None:
    """Return the greatest of the episodes' lengths, if more than one episode stopped just there."""
    longest = max(lengths)
    if lengths.count(longest) > 1:
        return longest
    return None


def _sort_endings(
    episodes: list[PlayedEpisode], time_limit: int | None, usual_reward: float
) -> _Endings:
    """Find the episodes that terminated early, and the goals and the failures among them."""
    early = []
    goals = []
    for episode in episodes:
        if episode.terminated and len(episode) != time_limit:
            early.append(episode)
            if _looks_like_success(episode, usual_reward):
                goals.append(episode)

    failures = []
    for episode in early:
        if episode in goals:
            continue
        # If the env has goals, any other early ending is a failure, even one that costs no extra.
        if episode.success is False or goals or _ends_worse(episode, episodes, usual_reward):
            failures.append(episode)
    return _Endings(early, goals, failures)


def _looks_like_success(episode: PlayedEpisode, usual_reward: float) -> bool:
    """Return what the env says, or else whether the last step paid clearly more than the others.

    An episode that earned more than it cost has done more than stop the costs, and is one too.
    """
    if episode.success is not None:
        return episode.success
    if episode.total > 0:
        return True
    median_reward = _median_before_last_step(episode, usual_reward)
    # The steps cost, so the median is negative, and a share of it is a higher reward.
    return episode.rewards[-1] > median_reward * thresholds.IMPROVED


def _ends_worse(episode: PlayedEpisode, episodes: list[PlayedEpisode], usual_reward: float) -> bool:
    """Return whether an episode's last step costs clearly more than its others.

    A cost that only grows with time does not count. So the step must also cost more than the step
    at the same time does in the `episodes` that go on.
    """
    last_step = len(episode) - 1
    last_reward = episode.rewards[last_step]
    usual_cost = min(_median_before_last_step(episode, usual_reward), 0)  # A negative reward.
    is_worse_than_usual = last_reward < thresholds.WORSENED * usual_cost
    rewards_at_same_time = []
    for other in episodes:
        if len(other) > len(episode):
            rewards_at_same_time.append(other.rewards[last_step])
    if not is_worse_than_usual or not rewards_at_same_time:
        return False
    return bool(last_reward < np.median(rewards_at_same_time))


def _median_before_last_step(episode: PlayedEpisode, default: float) -> float:
    """Return the median reward of all steps but the last, or `default` if there is only one."""
    if len(episode) == 1:
        return default
    return float(np.median(episode.rewards[:-1]))


def _return_without_failing(
    step_rewards: Array, goals: list[PlayedEpisode], time_limit: int | None, was_trained: bool
) -> float:
    """Estimate what a good policy would earn, by staying alive cheaply or by a quick goal."""
    horizon = thresholds.HORIZON
    if time_limit is not None:
        horizon = min(time_limit, horizon)
    best_return = float(np.quantile(step_rewards, _CHEAP_QUANTILE)) * horizon

    # Random play takes a long way to a goal, so the cost of its way is divided by a detour. After a
    # training, the goals include those reached by a short way, and their cost counts in full.
    detour = 1 if was_trained else thresholds.DETOUR
    for goal in goals:
        *rewards_on_the_way, last_reward = goal.rewards
        best_return = max(best_return, last_reward + sum(rewards_on_the_way) / detour)
    return best_return


def _share_of_trained_that_fail(survey: Survey, failures: list[PlayedEpisode]) -> float | None:
    """Return the share of a trained policy's episodes that are failures, if it has played any."""
    if not survey.training or not survey.training.episodes:
        return None
    trained_episodes = survey.training.episodes
    return sum(episode in failures for episode in trained_episodes) / len(trained_episodes)


def _describe_learned_failure(survey: Survey, share_failing: float | None) -> str | None:
    """Say that the trained policy nearly always fails, and sooner than random play, if it does."""
    if not survey.training or share_failing is None or share_failing <= thresholds.NEARLY_ALL:
        return None
    random_length = mean_length(survey.random)
    trained_length = mean_length(survey.training.episodes)
    if trained_length >= _FAILS_SOONER * random_length:
        return None
    return (
        f"An agent learned to fail in {trained_length:.3g} steps, where random play takes "
        f"{random_length:.3g}"
    )


PAGE = Page(
    summary="Each step costs, the ending is a failure, and so failing early pays best",
    verified="failing early does not pay best",
    measures="Where nearly every step costs, the endings toward which the reward worsens are taken "
    "for failures. The best of them is compared with staying alive for 100 cheap steps, and with "
    "the other endings. A constant cost until a goal passes. It is a warning, and an error if "
    "`is_success` is false and the short training has learned to fail sooner than random play.",
    why="An episode's end stops the costs. If that saves more than the failure costs, the best "
    "policy is to crash at once, and the agent will find it while its return rises.",
    fix="Pay a bonus for each step alive, so that steps are worth taking. Or make failure cost "
    "more than all the steps that it saves.",
    bad="reward = -abs(angle)\nterminated = abs(angle) > 0.5",
    good="reward = 1 - abs(angle)\nterminated = abs(angle) > 0.5",
)
