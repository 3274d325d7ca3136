"""Finds an env in which no episode ends, and that has no time limit.

If no episode of the survey or of the training has ended, the experiment plays one more that is far
longer.
"""

from __future__ import annotations

from ...portable.env_conventions import layers_of
from .. import source, thresholds
from ..episode import PlayedEpisode
from ..results import Fault, Page, Pass, Result, Skip
from ..subject import OutOfTimeError, Subject
from ..survey import Survey

# The long episode is cut at this many steps, or where its observations fill this much memory.
_MAX_STEPS = 30_000
_MAX_BYTES = 200 * 2**20


def check(survey: Survey) -> Result:
    """Look for an episode that ended, then for a time limit, and then play one long episode."""
    episodes = survey.episodes
    num_ended = sum(episode.ended for episode in episodes)
    if survey.training:
        num_ended += survey.training.episodes_ended
    if num_ended:
        return Pass(f"{num_ended:,} episodes ended", {"episodes": num_ended})
    limit = _time_limit_of(survey.subject)
    if limit:
        return Pass(f"it has a time limit of {limit:,} steps", {"limit": limit})
    if not episodes or any(episode.error for episode in episodes):
        return Skip("the env raised before an episode ended")

    long_episode = _play_at_length(survey.subject, episodes[0])
    steps = len(long_episode)
    if long_episode.ended:
        return Pass(f"an episode ended after {steps:,} steps", {"steps": steps})
    if long_episode.error or steps < thresholds.ENDLESS_STEPS:
        return Skip(f"no episode ended, but only {steps:,} steps of one could be played")
    return Fault(
        "no episode ends, and there is no time limit",
        f"an episode of random play was still going after {steps:,} steps, and none of "
        f"{len(episodes):,} shorter tries ended",
        {"steps": steps},
        source.origin(survey.subject, long_episode, 1, source.ENDING),
        severity="warning",
        caused_by=("action-ignored",),
    )


def _time_limit_of(subject: Subject) -> int | None:
    """Return the steps that a `TimeLimit` wrapper allows, if the env has one."""
    for layer in layers_of(subject.env):
        limit: int | None = getattr(layer, "__dict__", {}).get("_max_episode_steps")
        if limit:
            return limit
    return None


def _play_at_length(subject: Subject, episode: PlayedEpisode) -> PlayedEpisode:
    """Play an episode's seed again, for as many steps as the time and the memory allow."""
    bytes_per_step = max(episode.observations[0].nbytes, 1)
    steps = min(_MAX_STEPS, _MAX_BYTES // bytes_per_step)
    try:
        return subject.play(episode.seed, steps=steps)
    except OutOfTimeError as stop:
        return stop.episode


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
