"""The `metric` and `stop_at` settings: what a run is judged by.

A *row* is the dict of metrics that a run logs after each update. Its keys are like `return`,
`info/fill_rate`, and `eval_return` for the same measure in an evaluation.
"""

from dataclasses import dataclass

INFO = "info/"
"""The prefix of a row's keys that come from the env's `info`."""
EVAL = "eval_"
"""The prefix of a row's keys that come from an evaluation."""

EPISODE_KEYS = ("return", "length")
"""These and the keys from `info` are means over episodes, so an evaluation has them too."""

OTHER_KEYS = (
    "step",
    "seconds",
    "episodes",
    "lr",
    "policy_loss",
    "value_loss",
    "entropy",
    "approx_kl",
    "clip_fraction",
    "grad_norm",
    "gradient_steps",
    "explained_variance",
)


def is_episode_mean(key: str) -> bool:
    """Return whether a row's key is a mean over episodes, as against a measure of the update."""
    return key in EPISODE_KEYS or key.startswith(INFO)


@dataclass(frozen=True)
class Goal:
    """The metric that a run is judged by. A *score* is its value times `sign`, so a higher score
    is always better."""

    key: str
    """The metric's key in a row."""
    sign: int
    """1 if a higher value is better, and −1 if a lower one is."""
    stop_at: float | None = None
    """The value of the metric at which the run stops."""

    @classmethod
    def of(cls, metric: str, stop_at: float | None, evaluates: bool) -> "Goal":
        """Read the two settings. A leading `-` in `metric` means that lower is better. If the run
        `evaluates`, a mean over episodes is taken from its evaluations and not from training."""
        key = metric.removeprefix("-")
        if evaluates and is_episode_mean(key):
            key = EVAL + key
        sign = -1 if metric.startswith("-") else 1
        return cls(key, sign, stop_at)

    @property
    def name(self) -> str:
        """The key without any `eval_`: `return` for both `return` and `eval_return`."""
        return self.key.removeprefix(EVAL)

    @property
    def info_key(self) -> str | None:
        """The metric's key in the env's `info`, or None if it does not come from there."""
        if not self.name.startswith(INFO):
            return None
        return self.name.removeprefix(INFO)

    def is_reached_by(self, score: float) -> bool:
        """Return whether the score is good enough for the run to stop."""
        return self.stop_at is not None and score >= self.sign * self.stop_at
