"""No episode ends, and there is no time limit."""

from __future__ import annotations

from ...portable.env_conventions import layers_of
from .. import source, thresholds
from ..results import Fault, Page, Pass, Result, Skip
from ..subject import OutOfTimeError
from ..survey import Survey

_LONGEST = 30_000
_MAX_BYTES = 200 * 2**20


def check(survey: Survey) -> Result:
    subject, played = survey.subject, survey.episodes
    ended = sum(each.ended for each in played)
    ended += survey.training.episodes_ended if survey.training else 0
    if ended:
        return Pass(f"{ended:,} episodes ended", {"episodes": ended})
    for layer in layers_of(subject.env):
        limit = getattr(layer, "__dict__", {}).get("_max_episode_steps")
        if limit:
            return Pass(f"it has a time limit of {limit:,} steps", {"limit": limit})
    if not played or any(each.error for each in played):
        return Skip("the env raised before an episode ended")
    try:
        steps = min(_LONGEST, _MAX_BYTES // max(played[0].observations[0].nbytes, 1))
        episode = subject.play(played[0].seed, steps=steps)
    except OutOfTimeError as stop:
        episode = stop.episode
    evidence = {"steps": len(episode)}
    if episode.ended:
        return Pass(f"an episode ended after {len(episode):,} steps", evidence)
    if episode.error or len(episode) < thresholds.ENDLESS_STEPS:
        return Skip(f"no episode ended, but only {len(episode):,} steps of one could be played")
    return Fault(
        "no episode ends, and there is no time limit",
        f"an episode of random play was still going after {len(episode):,} steps, and none of "
        f"{len(played):,} shorter tries ended",
        evidence,
        source.origin(subject, episode, 1, source.ENDING),
        severity="warning",
        caused_by=("action-ignored",),
    )


PAGE = Page(
    summary="No episode ends, and there is no time limit",
    verified="episodes end",
    measures="Random play, the short training, and one episode of up to 30,000 steps. It is a "
    "warning, since some tasks are meant to go on for ever.",
    why="An episode has no return until it ends, so logs stay empty and an evaluation never "
    "finishes. The agent is never put back to the start, and may stay wherever it first got lost.",
    fix="Return `terminated` when the task is over, and `truncated` at a step limit. "
    "`gymnasium.wrappers.TimeLimit` adds one.",
    bad="return obs, reward, False, False, {}",
    good="return obs, reward, at_goal, self.steps >= 200, {}",
)
