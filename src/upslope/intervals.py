"""The difference between paired scores, with its confidence interval."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from upslope.text import figure


class Difference(BaseModel, frozen=True, allow_inf_nan=False):
    """Over the `pairs` of scores in which both are defined."""

    policy: float
    baseline: float
    mean: float
    """The policy's minus the baseline's."""
    interval: tuple[float, float] | None
    """Student's, at 95%. None for a single pair."""
    pairs: int

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)

    def __str__(self) -> str:
        text = f"{'+' * (self.mean > 0)}{figure(self.mean)}"
        if self.interval is None:
            return f"{text}, with no interval from one pair"
        return f"{text}, 95% interval {figure(self.interval[0])} to {figure(self.interval[1])}"


def paired_difference(policy: Sequence[float], baseline: Sequence[float]) -> Difference | None:
    """None if no pair has two numbers. One that is too large to square counts as undefined."""
    from scipy.special import stdtrit  # It takes a tenth of a second, and few commands need it.

    scores = np.array([policy, baseline], float)
    scores = scores[:, (abs(scores) < 1e150).all(axis=0)]
    gaps = scores[0] - scores[1]
    if not (pairs := len(gaps)):
        return None
    interval, mean = None, float(gaps.mean())
    if pairs > 1:
        margin = stdtrit(pairs - 1, 0.975) * gaps.std(ddof=1) / math.sqrt(pairs)
        interval = mean - margin, mean + margin
    ours, theirs = scores.mean(axis=1).tolist()
    return Difference(policy=ours, baseline=theirs, mean=mean, interval=interval, pairs=pairs)
