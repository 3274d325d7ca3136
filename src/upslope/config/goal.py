"""The `metric` and `stop_at` settings: what a run is judged by."""

from dataclasses import dataclass

INFO, EVAL = "info/", "eval_"
"""The prefixes of a row's keys."""

EPISODE_KEYS = ("return", "length")
"""These and the keys from `info` are means over episodes, so an evaluation has them too."""

OTHER_KEYS = (
    *("step", "seconds", "episodes", "lr", "policy_loss", "value_loss", "entropy", "approx_kl"),
    *("clip_fraction", "grad_norm", "gradient_steps", "explained_variance"),
)


def is_episode_mean(key: str) -> bool:
    return key in EPISODE_KEYS or key.startswith(INFO)


@dataclass(frozen=True)
class Goal:
    key: str
    """Of a row."""
    sign: int
    """−1 if lower is better."""
    stop_at: float | None = None

    @classmethod
    def of(cls, metric: str, stop_at: float | None, evaluates: bool) -> "Goal":
        """Where a run `evaluates`, a mean over episodes is taken from its evaluations."""
        key = metric.removeprefix("-")
        if evaluates and is_episode_mean(key):
            key = EVAL + key
        return cls(key, -1 if metric.startswith("-") else 1, stop_at)

    @property
    def name(self) -> str:
        """The key, whether it comes from training or from evaluations."""
        return self.key.removeprefix(EVAL)

    @property
    def info_key(self) -> str | None:
        return self.name.removeprefix(INFO) if self.name.startswith(INFO) else None

    def is_reached_by(self, score: float) -> bool:
        """A score is the key's value times the sign."""
        return self.stop_at is not None and score >= self.sign * self.stop_at
