"""The returns that say whether a run has learned.

A report compares the returns of the run's last episodes with those of random actions or, where
those are unknown, with the returns of its first episodes. A *fair sample* is a set of training
episodes that started one after another. Unlike the last episodes to end, it does not favour short
ones.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from upslope.algorithm.fair_sample import LENGTH, RETURN
from upslope.algorithm.loop import Update
from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.envs.frame_stack import FrameStack
from upslope.envs.interface import Envs
from upslope.envs.sync import SyncEnvs
from upslope.evaluation.episodes import play_round
from upslope.evaluation.players import Act, AgentPlayer, Player, RandomBatches, RandomPlayer
from upslope.evaluation.variation import episode_checksum, first_observations, starts_otherwise
from upslope.report.learning import summarized
from upslope.run.setup import Setup
from upslope.stats import Difference
from upslope.storage.logs import RECENT, HeldOut, Returns

_RANDOM_PLAY_SHARE = 0.017
"""The share of the run's steps that random play may take. A random step costs less than a step of
training, so this bounds its share of the time too."""

_REPLAY_SHARE = 0.05
"""Where the trained policy has to be scored by new episodes, they may take this share of the run's
steps. Random actions then play the same number of episodes."""

_FEWEST_EPISODES = 6
"""Fewer episodes than this give no score."""
_ENOUGH_EPISODES = 2 * RECENT
"""Random play stops once it has this many episodes."""

# Keys of `State.notes`: the returns of the first and of the latest fair sample, and the length of
# the first one's longest episode.
_FIRST_RETURNS = "first_returns"
_LAST_RETURNS = "last_returns"
_FIRST_LENGTH = "first_length"


class Scores(NamedTuple):
    """The trained policy's returns and those of random actions. None stands for unknown."""

    last_episodes: Returns | None
    random_play: Returns | None = None
    held_out: HeldOut | None = None
    against_rule: Difference | None = None


class SampleNotes:
    """A callback that notes the returns of the run's first and latest fair sample of episodes."""

    def __init__(self, state: State) -> None:
        self._notes = state.notes

    def __call__(self, update: Update) -> None:
        sample = update.statistics.sample
        if sample is None:
            return
        returns = sample[:, RETURN].tolist()
        self._notes[_LAST_RETURNS] = returns
        if _FIRST_RETURNS not in self._notes:
            self._notes[_FIRST_RETURNS] = returns
            self._notes[_FIRST_LENGTH] = float(sample[:, LENGTH].max())


def last_episodes(state: State) -> Returns | None:
    """Sum up the latest fair sample, or without one, the last episodes that ended."""
    recent_returns = [episode.total for episode in state.recent]
    return summarized(state.notes.get(_LAST_RETURNS, recent_returns))


def first_episodes(state: State) -> Returns | None:
    """Sum up the run's first fair sample, for comparison with its last episodes.

    Returns None if the run is so short that the two may include the same episodes.
    """
    returns = state.notes.get(_FIRST_RETURNS, [])
    overlaps_recent = state.episodes < len(returns) + len(state.recent)
    if overlaps_recent or returns == state.notes.get(_LAST_RETURNS):
        return None
    return summarized(returns)


def final_scores(setup: Setup) -> Scores:
    """Return the trained policy's score, and that of random actions to compare it with.

    Usually the policy's score is that of its last training episodes, and only the random actions
    have to be played here.

    They are played on the run's training envs and not on new copies, because making a copy can do
    harm: a constructor that opens a log file for writing would erase what the env logged during
    training. Playing moves the training envs on, so call this only after the run's last save.
    """
    # The test for an env that depends on its history needs to know how long the episodes are, which
    # the first fair sample tells. The test is not made on a vector env.
    has_first_sample = _FIRST_RETURNS in setup.state.notes
    if has_first_sample and not setup.source.vector:
        with suppress(Exception):  # The run is saved, and an env that fails now must not undo that.
            scores = _scores_if_env_goes_by_history(setup)
            if scores is not None:
                return scores
    return Scores(last_episodes=last_episodes(setup.state), random_play=_score_random_play(setup))


def _scores_if_env_goes_by_history(setup: Setup) -> Scores | None:
    """Score an env whose episodes depend on those before. Returns None for any other env.

    An example is an env that ignores its seed and moves a cursor through its data. All its copies
    may play the same episodes, so the last training episodes may be only a few different ones,
    repeated. The policy and random actions therefore play new episodes on a single copy. If that is
    not possible, both scores are unknown.
    """
    envs = _without_frame_stack(setup.envs)
    episode_count = _affordable_episodes(setup.state)
    # Only `SyncEnvs`, whose copies are in this process, can step one copy alone.
    if not isinstance(envs, SyncEnvs) or episode_count < _FEWEST_EPISODES:
        if envs.count > 1 and _resets_differ(envs):
            return Scores(last_episodes=None)
        return None

    single_env = envs.one(0)
    if not _episodes_differ(single_env):
        return None
    policy = AgentPlayer(setup.state.agent, deterministic=False)
    return Scores(
        last_episodes=_score_player(policy, single_env, episode_count, setup.config.seed),
        random_play=_score_player(RandomPlayer(), single_env, episode_count, setup.config.seed),
    )


def _affordable_episodes(state: State) -> int:
    """Return how many episodes fit into one player's share of the steps, up to `RECENT`."""
    longest = state.notes[_FIRST_LENGTH]
    for episode in state.recent:
        longest = max(longest, episode.length)
    return min(int(_REPLAY_SHARE * state.step / longest), RECENT)


def _resets_differ(envs: Envs) -> bool:
    """Say whether two resets with the same seed give different observations."""
    first_start = first_observations(envs, seed=0)
    return starts_otherwise(envs, seed=0, earlier_start=first_start)


def _episodes_differ(single_env: Envs) -> bool:
    """Say whether one seed and the same actions give two different episodes."""
    # One episode is played and ignored, since it may be the rest of an unfinished training episode.
    episode_checksum(single_env, RandomPlayer(), seed=0)
    first = episode_checksum(single_env, RandomPlayer(), seed=0)
    second = episode_checksum(single_env, RandomPlayer(), seed=0)
    return first != second


def _score_player(
    player: Player, single_env: Envs, episode_count: int, seed: int
) -> Returns | None:
    """Have the player play some episodes, one after another, and sum up their returns."""
    env = player.fitted(single_env)
    rng = np.random.default_rng(seed)
    returns = []
    for _ in range(episode_count):
        act = player.start(env, rng, env_indices=range(1))
        returns += _returns_of_round(act, env, rng)
    return summarized(returns)


def _score_random_play(setup: Setup) -> Returns | None:
    """Score random actions on the run's own envs. Returns None if too few episodes fit."""
    state = setup.state
    steps_left = _RANDOM_PLAY_SHARE * state.step
    # An untrained policy's episodes are about as long as random ones.
    episode_length = state.notes.get(_FIRST_LENGTH, math.inf)
    if steps_left < _FEWEST_EPISODES * episode_length:
        return None
    envs = _without_frame_stack(setup.envs)
    rng = np.random.default_rng(setup.config.seed)
    random_batches = RandomBatches(envs.action_space)

    def act(observations: Array, masks: Array) -> Array:
        nonlocal steps_left
        steps_left -= len(observations)
        if steps_left < 0:
            # This ends the loop below, where it is suppressed. The episodes that have ended in the
            # unfinished round are dropped too, since they are the short ones.
            raise TimeoutError
        return random_batches.draw(masks, rng)

    returns: list[float] = []
    with suppress(Exception):  # The run is saved, and an env that fails now must not undo that.
        if isinstance(envs, SyncEnvs):
            affordable_copies = int(steps_left / episode_length)
            envs = envs.some(slice(affordable_copies))
        while len(returns) < _ENOUGH_EPISODES and steps_left >= envs.count * episode_length:
            returns += _returns_of_round(act, envs, rng)
    if len(returns) < _FEWEST_EPISODES:
        return None
    return summarized(returns)


def _returns_of_round(act: Act, envs: Envs, rng: np.random.Generator) -> list[float]:
    """Play one episode in each env, from a seed that `rng` draws, and return their returns."""
    seed = int(rng.integers(2**30))
    episodes = play_round(act, envs, seed, range(envs.count)).episodes
    return [episode.total for episode in episodes]


def _without_frame_stack(envs: Envs) -> Envs:
    return envs.envs if isinstance(envs, FrameStack) else envs
