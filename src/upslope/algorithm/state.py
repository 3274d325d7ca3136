"""All that a run changes as it goes, outside the envs. A checkpoint stores it."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from upslope.algorithm.advantages import discounted_sums
from upslope.algorithm.fair_sample import FairSampler
from upslope.algorithm.learner import Adam
from upslope.algorithm.rollout import Rollout, Statistics
from upslope.arrays import Array, aligned_zeros
from upslope.envs.info import ABSENT, Episode, Info, InfoKeys
from upslope.policy.model import Agent, Snapshot
from upslope.policy.normalization import Moments, RunningMeanStd
from upslope.storage.logs import RECENT

Infos = dict[tuple[int, int], Info]
"""By time and env, for the episodes that ended in a rollout. One with no `info` may be absent."""


class Best(NamedTuple):
    score: float
    """The run's metric, negated if lower is better."""
    step: int
    snapshot: Snapshot


@dataclass
class OpenEpisodes:
    """The episode that each env is in, which runs on from one rollout into the next."""

    observations: Array
    totals: Array
    """`[env, 3]`: the episode's return, its length and its discounted return, so far."""
    memory: Array | None
    """A recurrent policy's, before it reads `observations`."""
    pending: Rollout | None = None
    """REINFORCE's steps that wait for their episode to end."""
    sampler: FairSampler = field(default_factory=FairSampler)

    @classmethod
    def starting_at(cls, observations: Array, agent: Agent) -> "OpenEpisodes":
        memory = agent.initial_memory(len(observations)) if agent.network.lstm else None
        return cls(observations, np.zeros((len(observations), 3)), memory)

    def advance(
        self,
        rollout: Rollout,
        observations: Array,
        infos: Infos,
        moments: list[Moments],
        gamma: float,
        info_key: str | None = None,
    ) -> Statistics:
        """Add a rollout to each episode's totals, and return its statistics. `observations` are
        where the envs now stand. `moments` are those of the rollout's observations.
        `info_key` is the run's metric, if that comes from `info`."""
        rewards, ended = rollout.rewards * rollout.valid, rollout.terminated | rollout.truncated
        terms = np.stack([rewards, rollout.valid, rewards], axis=-1)
        discounts = np.array([1, 1, gamma])  # For the three columns of `totals`.
        totals = _running_totals(terms, discounts, ended, self.totals)
        self.observations, self.totals = observations, totals[-1] * ~ended[-1, :, None]
        steps = int(np.count_nonzero(rollout.valid))
        last = np.argwhere(ended)[-RECENT:].tolist() if infos else []
        last_infos: Iterable[Info] = [
            infos.get((time, index), {}) for time, index in last
        ] or repeat({})
        outcomes = totals[ended]
        returns, lengths, _ = outcomes[-RECENT:].T.tolist()
        outcomes[:, 2] = np.nan if info_key is None else _info_values(info_key, infos, ended)
        sample = self.sampler.advance(ended, outcomes, self.totals[:, 1])
        return Statistics(
            steps=steps,
            ready_steps=steps,
            episodes=int(np.count_nonzero(ended)),
            recent=list(map(Episode, returns, lengths, last_infos)),
            sample=sample,
            awaits_sample=len(self.sampler.waiting) > 0,
            longest_open_episode=int(self.totals[:, 1].max()),
            moments=[Moments.of(rollout.flatten(totals[:, :, 2])), *moments],
            actions=rollout.actions,
            rewards=rollout.rewards,
            valid=rollout.valid,
        )


class State:
    def __init__(
        self,
        agent: Agent,
        rng: np.random.Generator,
        observations: Array,
        info_keys: InfoKeys | None = None,
    ) -> None:
        self.agent = agent
        self.snapshot = agent.snapshot()
        """The agent after the last update that left it finite."""
        size = len(agent.network.parameters)
        moments = aligned_zeros(size), aligned_zeros(size)
        self.adam = Adam(agent.network.parameters, *moments, steps=np.zeros(1))
        self.rng = rng
        """Draws the actions and shuffles the minibatches."""
        self.open_episodes = OpenEpisodes.starting_at(observations, agent)
        self.step = self.episodes = 0
        self.seconds = 0.0
        self.recent: deque[Episode] = deque(maxlen=RECENT)
        """The last episodes that ended."""
        self.info_keys = info_keys or InfoKeys()
        self.discounted_returns = RunningMeanStd(Moments.empty())
        self.best: Best | None = None
        self.candidate: Best | None = None
        """The policy that the awaited sample of episodes will score. Its score is 0 till then."""
        self.warnings: dict[str, str] = {}
        """Those given so far, by their kind."""
        self.notes: dict[str, Any] = {}
        """Numbers that callbacks carry from one update to the next."""

    @property
    def running(self) -> list[RunningMeanStd]:
        """In the order of `Statistics.moments`."""
        return [self.discounted_returns, *self.agent.encoder.running]

    def merge(self, statistics: Statistics) -> None:
        self.step += statistics.steps
        self.episodes += statistics.episodes
        self.recent.extend(map(self.info_keys.admit, statistics.recent))
        for running, moments in zip(self.running, statistics.moments, strict=False):
            running.merge(moments)

    def reward_scale(self) -> float:
        """The root mean square of the discounted return. Its standard deviation, which VecNormalize
        uses, can be near zero. Rewards would then need clipping, which changes the task."""
        moments = self.discounted_returns.read()
        return math.sqrt(moments.variance + moments.mean**2) or 1.0


def _info_values(key: str, infos: Infos, ended: Array) -> list[float]:
    """Return that number for each episode that ended."""
    values = []
    for time, index in np.argwhere(ended).tolist():
        values.append(infos.get((time, index), {}).get(key, ABSENT))
    return values


def _running_totals(terms: Array, discounts: Array, ended: Array, carried: Array) -> Array:
    """`totals[t] = terms[t] + discounts * totals[t − 1]` within each episode, `[time, env, kind]`,
    starting from `carried`. That is `discounted_sums` with time reversed."""
    terms[0] += discounts * carried
    continues = ~np.roll(ended, 1, axis=0)
    return discounted_sums(terms[::-1], (discounts * continues[:, :, None])[::-1])[::-1]
