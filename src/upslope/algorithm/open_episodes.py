"""Follows each env's episode from one rollout into the next, and sums up those that end."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from upslope.algorithm.advantages import discounted_sums
from upslope.algorithm.fair_sample import FairSampler
from upslope.algorithm.rollout import Rollout, Statistics
from upslope.arrays import Array
from upslope.envs.info import ABSENT, Episode, Info
from upslope.policy.model import Agent
from upslope.policy.normalization import Moments
from upslope.storage.logs import RECENT

Infos = dict[tuple[int, int], Info]
"""By time and env, the last `info` of each episode that ended in a rollout, unless it was empty."""

# The columns of an episode's totals.
_RETURN = 0
_LENGTH = 1
_DISCOUNTED_RETURN = 2
_COLUMNS = 3


@dataclass
class OpenEpisodes:
    """The episode that each env is in, which runs on from one rollout into the next."""

    observations: Array
    """`[env, ...]`: what each env acts on next."""
    totals: Array
    """`[env, 3]`: the episode's return, its length and its discounted return, so far."""
    memory: Array | None
    """A recurrent policy's memory, before it reads `observations`."""
    pending: Rollout | None = None
    """REINFORCE's steps that wait for their episode to end."""
    earlier_rollouts: tuple[Rollout, ...] = ()
    """The rollouts that GePPO will learn from again, the oldest first."""
    sampler: FairSampler = field(default_factory=FairSampler)

    @classmethod
    def starting_at(cls, observations: Array, agent: Agent) -> Self:
        """Return new episodes, for envs that have just been reset to these observations."""
        env_count = len(observations)
        memory = agent.initial_memory(env_count) if agent.network.lstm else None
        return cls(observations, np.zeros((env_count, _COLUMNS)), memory)

    def latest_rollouts(self, newest: Rollout, count: int) -> tuple[Rollout, ...]:
        """Return up to `count` rollouts that end in this one, and keep those needed next time."""
        rollouts = (*self.earlier_rollouts, newest)[-count:]
        self.earlier_rollouts = rollouts[1:] if len(rollouts) == count else rollouts
        return rollouts

    def advance(
        self,
        rollout: Rollout,
        infos: Infos,
        observation_moments: list[Moments],
        gamma: float,
        info_key: str | None,
    ) -> Statistics:
        """Add a rollout to each episode's totals, and return the rollout's statistics.

        `info_key` is the run's metric, if that comes from `info`.
        """
        ended = rollout.terminated | rollout.truncated
        totals = _running_totals(rollout, ended, gamma, carried=self.totals)
        # Carry the last step's totals on, or zeros for an env whose episode ended at that step.
        self.totals = totals[-1] * ~ended[-1, :, None]
        open_lengths = self.totals[:, _LENGTH]

        outcomes = totals[ended]
        # The sampler wants each ended episode's return, length and metric. So in this copy of their
        # totals, the metric overwrites the last column, which held the discounted return.
        outcomes[:, -1] = np.nan if info_key is None else _info_values(info_key, infos, ended)
        sample = self.sampler.advance(ended, outcomes, open_lengths)

        steps = int(np.count_nonzero(rollout.valid))
        return_moments = Moments.of(rollout.flatten(totals[:, :, _DISCOUNTED_RETURN]))
        return Statistics(
            steps=steps,
            ready_steps=steps,
            episodes=len(outcomes),
            recent=_last_episodes(outcomes, infos, ended),
            sample=sample,
            awaits_sample=len(self.sampler.waiting) > 0,
            longest_open_episode=int(open_lengths.max()),
            moments=[return_moments, *observation_moments],
            actions=rollout.actions,
            rewards=rollout.rewards,
            valid=rollout.valid,
        )


def _running_totals(rollout: Rollout, ended: Array, gamma: float, carried: Array) -> Array:
    """Return each episode's return, length and discounted return at each step, `[time, env, 3]`.

        totals[t] = terms[t] + discounts × totals[t − 1]

    That holds within an episode, and starts from the `carried` totals of the rollout before. It is
    `discounted_sums` with time reversed.
    """
    rewards = rollout.rewards * rollout.valid
    terms = np.stack([rewards, rollout.valid, rewards], axis=-1)
    discounts = np.array([1, 1, gamma])  # Of the three columns, only the last is discounted.
    terms[0] += discounts * carried
    # A step continues an episode unless the step before ended one. What `roll` wraps around into
    # the first step is never used, since no totals come before it.
    continues_episode = ~np.roll(ended, 1, axis=0)
    step_discounts = discounts * continues_episode[:, :, None]
    return discounted_sums(terms[::-1], step_discounts[::-1])[::-1]


def _info_values(key: str, infos: Infos, ended: Array) -> list[float]:
    """Return `info[key]` for each episode that ended, or `ABSENT` where it has no such key."""
    values = []
    for time, index in np.argwhere(ended).tolist():
        values.append(infos.get((time, index), {}).get(key, ABSENT))
    return values


def _last_episodes(outcomes: Array, infos: Infos, ended: Array) -> list[Episode]:
    """Return the last `RECENT` episodes that ended. `outcomes` has the totals of all that did."""
    last_infos: list[Info] = [{}] * RECENT  # `zip` ignores any that are left over.
    if infos:
        last_steps = np.argwhere(ended)[-RECENT:].tolist()
        last_infos = [infos.get((time, index), {}) for time, index in last_steps]
    episodes = []
    for outcome, info in zip(outcomes[-RECENT:].tolist(), last_infos, strict=False):
        episodes.append(Episode(outcome[_RETURN], outcome[_LENGTH], info))
    return episodes
