"""Each step costs, so failing early pays best."""

from __future__ import annotations

import numpy as np

from .. import source, thresholds
from ..episode import PlayedEpisode
from ..results import Fault, Page, Pass, Result, Skip
from ..survey import Survey


def check(survey: Survey) -> Result:
    episodes = [each for each in survey.episodes if not each.error]
    rewards = np.array([r for e in episodes for r in e.rewards[: len(e) - e.terminated]])
    endings = [each for each in episodes if each.terminated]
    if (
        len(endings) < thresholds.MIN_TRIALS
        or len({len(each) for each in episodes}) == 1
        or not len(rewards)
    ):
        return Skip("episodes do not end early", applies=False)
    costly = float((rewards < 0).mean())
    if costly < thresholds.NEARLY_ALL:
        return Pass(f"only {costly:.0%} of the steps cost anything", {"costly_steps": costly})
    usual = float(np.median(rewards))
    limit = max(map(len, episodes))
    is_limit = sum(len(each) == limit for each in episodes) > 1
    early = [each for each in endings if not (is_limit and len(each) == limit)]
    goals = [each for each in early if _looks_like_success(each, usual)]
    # Beside endings that pay, one that does not is a failure even if it costs nothing extra.
    failures = [
        each
        for each in early
        if each not in goals and (each.success is False or goals or _worsens(each, episodes, usual))
    ]
    evidence: dict[str, float] = {
        "failures": len(failures),
        "other_endings": len(early) - len(failures),
    }
    if len(failures) < max(thresholds.MIN_TRIALS, (len(early) - len(goals)) / 2):
        return Pass("each step costs, but the endings look like goals", evidence)

    trained = survey.training.episodes if survey.training else []
    failing = np.mean([each in failures for each in trained]) if trained else None
    # What a good policy might earn without failing: by staying alive cheaply, or by a quick goal.
    cheap = float(np.quantile(rewards, 0.75))
    horizon = min(limit, thresholds.HORIZON) if is_limit else thresholds.HORIZON
    alternatives = [cheap * horizon]
    detour = 1 if failing is not None else thresholds.DETOUR  # Training would find a short way.
    alternatives += [e.rewards[-1] + sum(e.rewards[:-1]) / detour for e in goals]
    best = max(failures, key=lambda each: each.total)
    evidence = {**evidence, "failing": best.total, "otherwise": max(alternatives)}
    measured = (
        f"{costly:.0%} of the steps cost, and {len(failures):,} episodes ended as their reward "
        f"worsened. The best of those earned {best.total:.4g}, and a policy that does not fail can "
        f"expect about {max(alternatives):.4g}"
    )
    if best.total <= max(alternatives) or (failing is not None and failing < thresholds.DENSE):
        return Pass(measured, evidence)
    before, after = (
        np.mean([len(e) for e in group or [best]]) for group in (survey.random, trained)
    )
    confirmed = failing is not None and failing > thresholds.NEARLY_ALL and after < 0.8 * before
    if confirmed:
        measured += (
            f". PPO learned to fail in {after:.3g} steps, where random play takes {before:.3g}"
        )
    return Fault(
        "failing early pays best",
        measured,
        evidence,
        source.origin(survey.subject, best, len(best), source.REWARD),
        severity="error" if confirmed and best.success is False else "warning",
        caused_by=("reward-against-success", "action-scale"),
        only_if_unexplained=True,
    )


def _looks_like_success(episode: PlayedEpisode, usual: float) -> bool:
    """The env says so, or the last step pays clearly better than the usual one."""
    if episode.success is not None:
        return episode.success
    return bool(
        episode.rewards[-1] > np.median(episode.rewards[:-1] or [usual]) * thresholds.IMPROVED
    )


def _worsens(episode: PlayedEpisode, episodes: list[PlayedEpisode], usual: float) -> bool:
    """Whether its last step costs more than its others. A cost that only grows with time does not
    count, so it must also cost more than that step does in episodes that go on."""
    *before, last = episode.rewards
    others = [each.rewards[len(before)] for each in episodes if len(each) > len(episode)]
    is_worse = last < thresholds.WORSENED * min(np.median(before or [usual]), 0)
    return bool(is_worse and others and last < np.median(others))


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
