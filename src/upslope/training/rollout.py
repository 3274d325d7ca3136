"""What the envs did between two updates."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from upslope.arrays import Array
from upslope.policy.observations import columns


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """A rectangle of steps. Arrays are `[time, env, ...]` unless they say otherwise."""

    features: Array
    """The observations, as they were encoded for acting."""
    masks: Array
    samples: Array
    log_probs: Array
    rewards: Array
    """In the env's own scale."""
    terminated: Array
    truncated: Array
    valid: Array
    """The steps that count. The rest only fill the rectangle."""
    final_features: Array
    """`[truncation, ...]`: where each truncated episode stopped, by time and then by env."""
    next_features: Array
    """`[env, ...]`: where each env stands after the last row."""

    @property
    def ended(self) -> Array:
        return np.asarray(self.terminated | self.truncated)

    def counted(self, rectangle: Array) -> Array:
        """The valid steps of any `[time, env, ...]` array, as `[sample, ...]`."""
        steps = rectangle.reshape(self.valid.size, *rectangle.shape[2:])
        return steps.compress(self.valid.ravel(), axis=0)

    def ending_at_rewards(self) -> "Rollout":
        """As if each step that pays anything led to a terminal state."""
        return replace(self, terminated=self.terminated | (self.rewards != 0))

    def followed_by(self, later: "Rollout") -> "Rollout":
        joined = {
            name: np.concatenate([getattr(self, name), getattr(later, name)])
            for name in (*_RECTANGLES, "final_features")
        }
        return replace(later, **joined)

    def since(self, row: int) -> "Rollout":
        finals = self.final_features[np.count_nonzero(self.truncated[:row]) :]
        rest = {name: getattr(self, name)[row:] for name in _RECTANGLES}
        return replace(self, final_features=finals, **rest)

    def save(self) -> dict[str, list[Array]]:
        return {name: columns(array) for name, array in vars(self).items()}

    @classmethod
    def restored(cls, saved: dict[str, list[Array]], features: np.dtype[Any]) -> "Rollout":
        """Only features may have several columns, of which the first is a vector."""
        arrays = {}
        for name, (first, *others) in saved.items():
            arrays[name] = np.empty(first.shape[:-1], features) if others else np.empty_like(first)
            for column, values in zip(columns(arrays[name]), (first, *others), strict=True):
                column[...] = values
        return cls(**arrays)


_RECTANGLES = [
    field.name for field in fields(Rollout) if field.name not in ("final_features", "next_features")
]


def split_finished(rollout: Rollout, max_pending: int) -> tuple[Rollout, Rollout | None]:
    """The steps whose Monte Carlo return is known, and those that wait for their episode to end.

    An env with `max_pending` steps waiting gives them all up: their returns are cut at the
    rollout's edge, as at a time limit. A waiting step keeps the log-probability that it was taken
    with, so the loss's ratio corrects for the updates that it sits out.
    """
    finished = np.logical_or.accumulate(rollout.ended[::-1])[::-1]
    waiting = rollout.valid & ~finished
    waiting &= waiting.sum(axis=0) < max_pending
    ready = replace(rollout, valid=rollout.valid & ~waiting)
    if not waiting.any():
        return ready, None
    return ready, replace(rollout, valid=waiting).since(int(waiting.any(axis=1).argmax()))
