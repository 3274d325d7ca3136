"""All that a run changes as it goes, outside the envs. A checkpoint stores it."""

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from upslope.algorithm.learner import Adam
from upslope.algorithm.open_episodes import OpenEpisodes
from upslope.algorithm.rollout import Statistics
from upslope.arrays import Array, aligned_zeros
from upslope.envs.info import Episode, InfoKeys
from upslope.policy.model import Agent, AgentSnapshot
from upslope.policy.normalization import Moments, RunningMeanStd
from upslope.storage.logs import RECENT


class ScoredPolicy(NamedTuple):
    """The policy as it was at some step of the run, and how well it did."""

    score: float
    """The run's metric, negated if lower is better."""
    step: int
    snapshot: AgentSnapshot


class StoredCall(NamedTuple):
    """A call of the envs that `on_update` has made, as a checkpoint holds it."""

    written: Any
    """None if it cannot be stored."""
    size: int
    """About how many bytes that takes."""


class State:
    """The agent, its optimizer, and the run's counts and statistics."""

    def __init__(
        self,
        agent: Agent,
        rng: np.random.Generator,
        observations: Array,
        info_keys: InfoKeys | None = None,
    ) -> None:
        """Start at step 0, with envs that have just been reset to `observations`."""
        parameters = agent.network.parameters
        self.agent = agent
        self.snapshot = agent.snapshot()
        """The agent after the last update that left it finite."""
        self.adam = Adam(
            parameters=parameters,
            first_moment=aligned_zeros(len(parameters)),
            second_moment=aligned_zeros(len(parameters)),
            steps=np.zeros(1),
        )
        self.rng = rng
        """Draws the actions and shuffles the minibatches."""
        self.open_episodes = OpenEpisodes.starting_at(observations, agent)
        self.step = 0
        self.episodes = 0
        self.seconds = 0.0
        self.recent: deque[Episode] = deque(maxlen=RECENT)
        """The last episodes that ended."""
        self.info_keys = info_keys or InfoKeys()
        self.discounted_returns = RunningMeanStd(Moments.empty())
        self.visits: Array | None = None
        """How often each state has been visited, while a bonus is paid. See `exploration.py`."""
        self.signals = 0
        """How many rewards have told states apart, up to when the bonus of `auto` ended."""
        self.best: ScoredPolicy | None = None
        self.candidate: ScoredPolicy | None = None
        """The policy that the awaited sample of episodes will score. Its score is 0 till then."""
        self.warnings: dict[str, str] = {}
        """The warnings given so far, by their kind."""
        self.notes: dict[str, Any] = {}
        """Numbers that callbacks carry from one update to the next."""
        self.changed_settings: dict[str, Any] = {}
        """What `on_update` has set. The dict is replaced, and never changed."""
        self.new_calls: list[StoredCall] = []
        """The calls that `on_update` has made of the envs since the last rollout."""
        self.last_calls: dict[str, Any] = {}
        """The written form of its last call of each method, the oldest first."""

    @property
    def running(self) -> list[RunningMeanStd]:
        """The running means and variances, in the order of `Statistics.moments`."""
        return [self.discounted_returns, *self.agent.encoder.running]

    def merge(self, statistics: Statistics) -> None:
        """Add one rollout's steps, episodes and moments to the run's."""
        self.step += statistics.steps
        self.episodes += statistics.episodes
        for episode in statistics.recent:
            self.recent.append(self.info_keys.admit(episode))
        # An A3C worker sends no moments, since it has merged them into shared memory.
        for running, moments in zip(self.running, statistics.moments, strict=False):
            running.merge(moments)

    def reward_scale(self) -> float:
        """Return the root mean square of the discounted return, or 1 while that is zero.

        Its standard deviation, which VecNormalize uses, can be near zero. Rewards would then need
        clipping, which changes the task.
        """
        moments = self.discounted_returns.read()
        return math.sqrt(moments.variance + moments.mean**2) or 1.0
