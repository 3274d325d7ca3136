"""Whether a run has learned: its last returns against a baseline's, in numbers and in words."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from upslope.config.env_options import as_flags
from upslope.config.run import UNNAMED, RunConfig, wrapper_flags
from upslope.report.run_data import RunData
from upslope.report.trend import Trend, trend_of
from upslope.stats import Difference, Interval, score_labels, welch_interval
from upslope.storage.logs import RANDOM_PLAY, Returns
from upslope.text import command_line, figure

NO_VERDICT = (
    "The run has too few episodes on record, or too few that differ, to say whether it has learned."
)

_RULE = "the rule that it started from"
_MIN_EPISODES = 3
"""Fewer episodes give no usable spread."""
_WIDE_GAP_SHARE = 0.5
_WIDE_GAP_ERRORS = 4
"""Two scores are far apart if their difference exceeds both `_WIDE_GAP_SHARE` of the larger score
and `_WIDE_GAP_ERRORS` standard errors."""

_TREND_SENTENCES: dict[Trend | None, str] = {
    "still improving": "It is still improving.",
    "levelled off": "It has levelled off.",
    "fallen": "It has fallen from its best.",
    "collapsed": "It has collapsed from its best.",
    None: "The curve is too short or too noisy to show a trend.",
}


def summarized(returns: Sequence[float]) -> Returns | None:
    """Summarize episodes' returns. Returns None if they are too few, or their spread overflows."""
    if len(returns) < _MIN_EPISODES:
        return None
    mean = statistics.fmean(returns)
    std = float(np.std(returns, ddof=1))
    if not math.isfinite(std):
        return None
    # A deterministic env may repeat one episode, and the repeats are no further evidence. They
    # share a label, so they count once.
    distinct_episodes = len(set(score_labels(returns)))
    if distinct_episodes == 1:
        std = 0
    return Returns(mean=mean, std=std, episodes=distinct_episodes)


def describe_gain(gain: Interval) -> str:
    """Put into words how much more one policy earns than another."""
    return f"a gain of {gain}, at 95% confidence"


@dataclass(frozen=True)
class Learning:
    """The verdict on a run: how its policy compares with a baseline, and its trend."""

    policy: float
    """The mean return of the last training episodes, or else of those on the evaluation env."""
    baseline: float
    against: str
    """What the baseline is, such as random play or the run's first episodes."""
    gain: Interval
    """How much more the policy earns than the baseline."""
    trend: Trend | None
    """None if the curve is too short or too noisy to tell."""
    is_held_out: bool = False
    """Whether the scores are from the evaluation env."""
    in_training: "Learning | None" = None
    """If they are, the verdict on the training episodes."""
    against_rule: Difference | None = None
    """How the policy compares with the rule that it started from, if that is not the baseline."""

    @property
    def is_better(self) -> bool:
        return self.gain.is_above_zero

    @property
    def needs_check(self) -> bool:
        """Whether to suggest `upslope check`, which looks for the reason in the env."""
        has_learned_in_training = self.in_training is not None and self.in_training.is_better
        return not (self.is_better or has_learned_in_training or self.against == _RULE)

    @property
    def headline(self) -> str:
        """The verdict in a few words, such as "Better than random play"."""
        headline = f"No better than {self.against}"
        if self.is_better:
            headline = f"Better than {self.against}"
        if self.is_held_out:
            headline += " on the evaluation env"
        return headline

    @property
    def details(self) -> str:
        """The scores and the trend, worded to follow the headline and a colon."""
        details = f"a return of {self._scores} ({describe_gain(self.gain)})."
        training = self.in_training
        beats_random_play = self.is_better or self.against != RANDOM_PLAY
        if self.is_held_out and beats_random_play and not self.is_better:
            details += " It does beat random play there."
        if not self.is_held_out:
            details += f" {_TREND_SENTENCES[self.trend]}"
        elif training is not None and training.is_better and not beats_random_play:
            details += (
                f" Training improved, to {training._scores} for {training.against}, while the "
                "evaluation shows no clear gain. The policy may have overfitted."
            )
        elif training is not None:
            details += f" In training it earned {training._scores} for {training.against}."
        if lead := self.against_rule:
            scores = f"{figure(lead.policy)} against {figure(lead.baseline)}"
            details += f" Beside {_RULE}, an evaluation gave {scores} ({lead})."
        return details

    @property
    def _scores(self) -> str:
        return f"{figure(self.policy)} against {figure(self.baseline)}"

    def as_json(self) -> dict[str, Any]:
        fields = {
            "better": self.is_better,
            "return": self.policy,
            "baseline": self.baseline,
            "against": self.against,
            "gain": [self.gain.low, self.gain.high],
            "trend": self.trend,
        }
        if self.is_held_out:
            fields["training"] = self.in_training and self.in_training.as_json()
        if self.against_rule:
            fields["against_rule"] = self.against_rule.model_dump()
        return fields


def learning_of(run: RunData) -> Learning | None:
    """Judge a run, on its evaluation env if it has one.

    Returns None if it has too few episodes on record, or too few that differ.
    """
    in_training = _learning_in_training(run)
    if not run.config.has_eval_env:
        return _with_rule(in_training, run.status.against_rule)
    held_out = run.status.held_out
    if held_out is None or held_out.difference.interval is None:
        return None
    return Learning(
        policy=held_out.difference.policy,
        baseline=held_out.difference.baseline,
        against=held_out.against,
        gain=held_out.difference.interval,
        trend=None,
        is_held_out=True,
        in_training=in_training,
        against_rule=run.status.against_rule,
    )


def _with_rule(learning: Learning | None, lead: Difference | None) -> Learning | None:
    """Add the policy's lead over its rule. Where random play is unknown, that is the verdict."""
    knows_random_play = learning is not None and learning.against == RANDOM_PLAY
    if lead is None or lead.interval is None or knows_random_play:
        return learning and replace(learning, against_rule=lead)
    trend = learning.trend if learning else None
    return Learning(lead.policy, lead.baseline, against=_RULE, gain=lead.interval, trend=trend)


def no_verdict(run: RunData) -> str:
    """Say why a run has no verdict, after any score that it has on an evaluation env."""
    score = run.metrics.last("eval_return")
    if score is None or not run.config.has_eval_env:
        return NO_VERDICT
    return (
        f"The last return on the evaluation env was {figure(score)}. It was not compared with a "
        "baseline on enough distinct episodes to say whether the run has learned."
    )


def _learning_in_training(run: RunData) -> Learning | None:
    last = run.status.last_episodes
    baseline = run.status.random_play or run.status.first_episodes
    if last is None or baseline is None:
        return None
    # With one distinct episode on each side, there is no spread to judge their difference by.
    if last.episodes == 1 and baseline.episodes == 1:
        return None
    return Learning(
        policy=last.mean,
        baseline=baseline.mean,
        against=RANDOM_PLAY if run.status.random_play else "its first episodes",
        gain=welch_interval(last, baseline),
        trend=trend_of(run.metrics, last, baseline, run.config.algorithm.envs),
    )


def sampling_gap(run: RunData, likeliest: float | None, episodes: int) -> str | None:
    """Write a warning if an evaluation scored far from the run's last training episodes.

    Training samples its actions, whereas an evaluation takes the likeliest action, so the two can
    score differently. `likeliest` is the evaluation's mean return, and `episodes` is how many
    episodes it played. Returns None if the gap is small, or if either score is missing.
    """
    sampled = run.metrics.last("return")
    if sampled is None or likeliest is None:
        return None
    last = run.status.last_episodes
    standard_error = 0.0
    if last is not None:
        standard_error = last.std * math.sqrt(1 / last.episodes + 1 / episodes)
    larger_score = max(abs(sampled), abs(likeliest))
    widest_usual_gap = max(_WIDE_GAP_SHARE * larger_score, _WIDE_GAP_ERRORS * standard_error)
    if abs(sampled - likeliest) <= widest_usual_gap:
        return None

    if likeliest < sampled:
        advice = (
            "The policy may rely on its randomness: score that with `upslope eval --stochastic`, "
            "or lower entropy."
        )
    else:
        advice = (
            "Exploration is costly here, or the policy was still improving: go by the evaluation."
        )
    return (
        f"Sampled and likeliest actions score very differently: {figure(sampled)} in training, "
        f"and {figure(likeliest)} in evaluation. {advice}"
    )


def final_sampling_gap(run: RunData) -> str | None:
    """Return the `sampling_gap` warning for the run's own last evaluation.

    Returns None if there is no wide gap, or if the run made no evaluation after its last update.
    """
    if run.config.has_eval_env:  # The two scores are then of different tasks.
        return None
    steps, scores = run.metrics.curve("eval_return")
    if len(steps) == 0 or steps[-1] != run.metrics.last("step"):
        return None
    return sampling_gap(run, float(scores[-1]), run.config.eval_episodes)


def check_command(config: RunConfig) -> str:
    """Write the `upslope check` command for a run's env.

    If the env or a wrapper was a Python object, which a command line cannot name, write the Python
    call instead.
    """
    if config.env is None or UNNAMED in config.wrappers:
        if config.wrappers:
            return "upslope.check(env, wrappers=...)"
        return "upslope.check(env)"
    option_flags = as_flags(config.env_options) or []
    return command_line(
        "upslope", "check", config.env, *option_flags, *wrapper_flags(config.wrappers)
    )
