"""A sample of recent episodes that does not favour short ones.

The last episodes to end are no fair sample: while some envs are held up in long episodes, the
others go on ending short ones. When an episode starts, its length is not yet decided. So a sample
is of episodes that started one after another, and it counts once all of them have ended.
"""

from dataclasses import dataclass, field

import numpy as np

from upslope.arrays import Array
from upslope.storage.logs import RECENT

ORDER, RETURN, LENGTH, INFO_VALUE = range(4)
"""The columns of an episode's row. The last is the run's metric, if that comes from `info`."""


def no_episodes() -> Array:
    return np.empty((0, 4))


@dataclass
class FairSampler:
    """Its arrays are replaced and never changed, so a checkpoint can keep them."""

    time: int = 0
    """The steps that each env has taken."""
    latest: Array = field(default_factory=no_episodes)
    """Of the episodes that have ended, the last `RECENT` to start."""
    waiting: Array = field(default_factory=no_episodes)
    """The sample in progress, with NaN for the episodes that have not ended."""

    def advance(self, ended: Array, outcomes: Array, open_lengths: Array) -> Array | None:
        """Take in one rollout, and return a sample, `[RECENT, 4]`, if one is now complete.

        Args:
            ended: `[time, env]`, true at each episode's last step.
            outcomes: `[episode, 3]`, the columns from `RETURN` on, by time and then by env.
            open_lengths: `[env]`, the steps so far in the episodes that go on.
        """
        horizon, envs = ended.shape
        times, indices = ended.nonzero()
        starts = self.time + times + 1 - outcomes[:, LENGTH - 1]
        self.time += horizon
        if len(outcomes) == 0:
            return None
        new = np.column_stack([starts * envs + indices, outcomes])
        self.latest = _last_to_start(self.latest, new)

        if len(self.waiting):
            sample = self.waiting.copy()
            rows, matches = np.nonzero(sample[:, ORDER, None] == new[:, ORDER])
            sample[rows] = new[matches]
        else:
            still_open = np.full((envs, 4), np.nan)
            still_open[:, ORDER] = (self.time - open_lengths) * envs + np.arange(envs)
            began_earlier = still_open[:, ORDER] < self.latest[-1, ORDER]
            sample = _last_to_start(self.latest, still_open[began_earlier])
            if len(sample) < RECENT:
                return None

        is_complete = not np.isnan(sample[:, LENGTH]).any()
        self.waiting = no_episodes() if is_complete else sample
        return sample if is_complete else None


def _last_to_start(some: Array, others: Array) -> Array:
    episodes = np.concatenate([some, others])
    return np.asarray(episodes[episodes[:, ORDER].argsort()[-RECENT:]])
