"""Whether a run has learned: its return against random play's, and where the curve is heading."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from upslope.config.env_options import as_flags
from upslope.config.run import UNNAMED, RunConfig, wrapper_flags
from upslope.report.run_data import Metrics, RunData
from upslope.stats import Interval, score_labels, welch_interval
from upslope.storage.logs import RECENT, Returns, warm_up_episodes
from upslope.text import command_line, figure

NO_VERDICT = (
    "The run has too few episodes on record, or too few that differ, to say whether it has learned."
)
MIN_EPISODES = 3
_WINDOW = 0.2
"""The trend compares the last such share of the steps with the one before it."""
_STILL_GAINING = 0.05
"""Of the whole gain so far."""
_COLLAPSED = 0.5
"""The share of the highest gain that has been lost again."""
_FALLEN = 0.15
"""Likewise. A run that has lost this much has not levelled off."""
_FEWEST_FLAT_ROWS = 10
"""A shorter curve that rises within its noise is not called flat."""
_WIDE_GAP = 0.5

Trend = Literal["still improving", "levelled off", "fallen", "collapsed"]


def summarized(returns: Sequence[float]) -> Returns | None:
    """None for too few episodes to have a spread."""
    if len(returns) < MIN_EPISODES:
        return None
    mean, std = statistics.fmean(returns), float(np.std(returns, ddof=1))
    if not math.isfinite(std):
        return None
    distinct = len(set(score_labels(returns)))
    return Returns(mean=mean, std=std if distinct > 1 else 0, episodes=distinct)


def describe_gain(gain: Interval) -> str:
    return f"a gain of {gain}, at 95% confidence"


@dataclass(frozen=True)
class Learning:
    policy: Returns
    """The last training episodes."""
    baseline: Returns
    against: str
    """Either random play, or the run's first episodes."""
    gain: Interval
    trend: Trend | None
    """None if the curve is too short or too noisy to tell."""

    @property
    def needs_check(self) -> bool:
        return not self.gain.is_above_zero

    def as_json(self) -> dict[str, Any]:
        return {
            "better": self.gain.is_above_zero,
            "return": self.policy.mean,
            "baseline": self.baseline.mean,
            "against": self.against,
            "gain": [self.gain.low, self.gain.high],
            "trend": self.trend,
        }

    @property
    def headline(self) -> str:
        return f"{'Better' if self.gain.is_above_zero else 'No better'} than {self.against}"

    @property
    def details(self) -> str:
        scores = f"{figure(self.policy.mean)} against {figure(self.baseline.mean)}"
        trend = {
            "still improving": " It is still improving.",
            "levelled off": " It has levelled off.",
            "fallen": " It has fallen from its best.",
            "collapsed": " It has collapsed from its best.",
            None: " The curve is too short or too noisy to show a trend.",
        }[self.trend]
        return f"a return of {scores} ({describe_gain(self.gain)}).{trend}"


def learning_of(run: RunData) -> Learning | None:
    """None where too few episodes have ended, or the run has no record of them."""
    status = run.status
    baseline = status.random_play or status.first_episodes
    if status.last_episodes is None or baseline is None:
        return None
    if status.last_episodes.episodes == baseline.episodes == 1:
        return None
    return Learning(
        status.last_episodes,
        baseline,
        "random play" if status.random_play else "its first episodes",
        welch_interval(status.last_episodes, baseline),
        trend_of(run.metrics, status.last_episodes, baseline, run.config.algorithm.envs),
    )


def sampling_gap(run: RunData, likeliest: float | None, episodes: int) -> str | None:
    """Says so if the `likeliest` actions, over that many `episodes`, score far from the last
    training episodes: by half of the larger score, and by four standard errors."""
    sampled, last = run.metrics.last("return"), run.status.last_episodes
    if sampled is None or likeliest is None:
        return None
    error = last.std * math.sqrt(1 / last.episodes + 1 / episodes) if last else 0
    if abs(sampled - likeliest) <= max(_WIDE_GAP * max(abs(sampled), abs(likeliest)), 4 * error):
        return None
    cause = (
        "The policy may rely on its randomness: score that with `upslope eval --stochastic`, or "
        "lower entropy."
        if likeliest < sampled
        else "Exploration is costly here, or the policy was still improving: go by the evaluation."
    )
    return (
        f"Sampled and likeliest actions score very differently: {figure(sampled)} in training, "
        f"and {figure(likeliest)} in evaluation. {cause}"
    )


def final_sampling_gap(run: RunData) -> str | None:
    """Of the run's own evaluation, if it made one after its last update."""
    steps, scores = run.metrics.curve("eval_return")
    if not len(steps) or steps[-1] != run.metrics.last("step"):
        return None
    return sampling_gap(run, float(scores[-1]), run.config.eval_episodes)


def check_command(config: RunConfig) -> str:
    if config.env is None or UNNAMED in config.wrappers:
        return f"upslope.check(env{', wrappers=...' * bool(config.wrappers)})"
    flags = [*(as_flags(config.env_options) or ()), *wrapper_flags(config.wrappers)]
    return command_line("upslope", "check", config.env, *flags)


def trend_of(metrics: Metrics, last: Returns, baseline: Returns, envs: int) -> Trend | None:
    steps, returns, episodes = (metrics.column(name) for name in ("step", "return", "episodes"))
    fair = np.isfinite(returns) & (episodes >= warm_up_episodes(envs))
    steps, returns, episodes = steps[fair], returns[fair], episodes[fair]
    if not len(steps):
        return None
    window = np.minimum(((steps[-1] - steps) / (_WINDOW * steps[-1])).astype(int), 2)
    if not (window == 1).any():
        return None
    now, before = (returns[window == index].mean() for index in (0, 1))
    # One lucky episode lifts every row that covers it, so a height must last for three rows that
    # share no episode. The highest of many is still high by chance, so it must stand out clearly.
    rows_per_sample = max(RECENT * len(returns) / max(np.ptp(episodes), 1), 1)
    rows = int(min(3 * rows_per_sample, len(returns) / 4 + 1))
    stride = max(1, rows // 8)
    highest = np.median(sliding_window_view(returns, rows)[::stride], axis=1).max()
    lost, gained = highest - last.mean, highest - baseline.mean
    noise = max(last.std, baseline.std) * math.sqrt(2 / RECENT)
    jitter = np.diff(returns).std() / math.sqrt(2)  # Rare rewards may be in neither sample.
    noise = max(noise, jitter)
    if min(lost, gained) > 4 * noise and lost > _COLLAPSED * gained > 0:
        return "collapsed"
    # Rows share their episodes, and none covers more than RECENT.
    count = np.clip(np.ptp(episodes[window == 0]), RECENT, RECENT * np.sum(window == 0))
    rise, error = now - before, max(last.std, jitter * math.sqrt(RECENT)) * math.sqrt(2 / count)
    whole_gain = abs(now - baseline.mean)
    if -rise > max(_STILL_GAINING * whole_gain, 3 * error):
        return "fallen"
    if lost > _FALLEN * gained and gained > 4 * noise:
        return "fallen" if lost > 3 * noise else None
    if rise <= _STILL_GAINING * whole_gain:
        return "levelled off"
    if not welch_interval(last, baseline).is_above_zero or now - baseline.mean < 3 * error:
        if rise > 3 * error:
            return "still improving"
        return "levelled off" if len(returns) >= _FEWEST_FLAT_ROWS else None
    return "still improving" if rise > error else None
