"""A sample of recent episodes that does not favour short ones.

The last episodes to end are no fair sample: while some envs are held up in long episodes, the
others go on ending short ones. When an episode starts, its length is not yet decided. So a sample
consists of episodes that started one after another, and it counts once all of them have ended.

Episodes are kept in arrays, `[episode, 4]`, with the columns below.
"""

from dataclasses import dataclass, field

import numpy as np

from upslope.arrays import Array
from upslope.storage.logs import RECENT

ORDER = 0
"""Ranks episodes by their start: the time of the first step × the number of envs + the env."""
RETURN = 1
LENGTH = 2
INFO_VALUE = 3
"""The run's metric, if that comes from `info`."""
_COLUMNS = 4


def _no_episodes() -> Array:
    return np.empty((0, _COLUMNS))


@dataclass
class FairSampler:
    """Draws one fair sample after another from a run's rollouts.

    Its arrays are replaced and never changed, so a checkpoint can keep them.
    """

    time: int = 0
    """The steps that each env has taken."""
    latest: Array = field(default_factory=_no_episodes)
    """Of the episodes that have ended, the last `RECENT` to start."""
    waiting: Array = field(default_factory=_no_episodes)
    """The sample in progress, with NaN for the episodes that have not ended."""

    def advance(self, ended: Array, outcomes: Array, open_lengths: Array) -> Array | None:
        """Take in one rollout, and return a sample, `[RECENT, 4]`, if one is now complete.

        Args:
            ended: `[time, env]`, true at each episode's last step.
            outcomes: `[episode, 3]`, the columns from `RETURN` on, by time and then by env.
            open_lengths: `[env]`, the steps so far in the episodes that go on.
        """
        rollout_start = self.time
        self.time += len(ended)
        if len(outcomes) == 0:
            return None
        just_ended = _with_order(outcomes, ended, rollout_start)
        self.latest = _last_to_start(self.latest, just_ended)

        if len(self.waiting):
            sample = _filled_in(self.waiting, just_ended)
        else:
            sample = self._choose_sample(open_lengths)
            if len(sample) < RECENT:
                return None

        if np.isnan(sample[:, LENGTH]).any():
            self.waiting = sample
            return None
        self.waiting = _no_episodes()
        return sample

    def _choose_sample(self, open_lengths: Array) -> Array:
        """Choose `RECENT` episodes that started one after another, or as many as there are.

        The newest of them is the last to start of all the episodes that have ended. Older episodes
        that still go on are included, with NaN in every column but `ORDER`.
        """
        env_count = len(open_lengths)
        still_open = np.full((env_count, _COLUMNS), np.nan)
        start_times = self.time - open_lengths
        still_open[:, ORDER] = start_times * env_count + np.arange(env_count)
        newest_ended_order = self.latest[-1, ORDER]
        began_earlier = still_open[:, ORDER] < newest_ended_order
        return _last_to_start(self.latest, still_open[began_earlier])


def _with_order(outcomes: Array, ended: Array, rollout_start: int) -> Array:
    """Put the `ORDER` column in front of the outcomes of the episodes that ended in a rollout."""
    env_count = ended.shape[1]
    last_steps, env_indices = ended.nonzero()
    lengths = outcomes[:, LENGTH - RETURN]  # The columns of `outcomes` start at `RETURN`.
    start_times = rollout_start + last_steps + 1 - lengths
    return np.column_stack([start_times * env_count + env_indices, outcomes])


def _filled_in(waiting: Array, just_ended: Array) -> Array:
    """Return a copy of the sample in progress, with the outcomes of those that have just ended."""
    sample = waiting.copy()
    # `ORDER` identifies an episode, so this finds the pairs of rows that are the same episode.
    in_sample, in_just_ended = np.nonzero(sample[:, ORDER, None] == just_ended[:, ORDER])
    sample[in_sample] = just_ended[in_just_ended]
    return sample


def _last_to_start(episodes: Array, other_episodes: Array) -> Array:
    """Return the last `RECENT` episodes to start, of both arrays, in the order of starting."""
    joined = np.concatenate([episodes, other_episodes])
    return np.asarray(joined[joined[:, ORDER].argsort()[-RECENT:]])
