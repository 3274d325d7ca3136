"""The returns that say whether a run has learned.

They are its own last ones, beside those of random play or else its own first ones. A *fair sample*
is of episodes that started one after another, so that it does not favour short ones.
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
from upslope.storage.logs import RECENT, Returns

_RANDOM_PLAY_SHARE = 0.017
"""The share of the run's steps that random play may take. A random step costs less than a step of
training, so this bounds its share of the time too."""

_REPLAY_SHARE = 0.05
"""The share of the run's steps for each of two players, where training's episodes repeat."""

_FEWEST_EPISODES = 6
"""Fewer than this give no score."""
_ENOUGH_EPISODES = 2 * RECENT

# Keys of `State.notes`: the returns of the first and of the latest fair sample, and the length of
# the first one's longest episode.
_FIRST_RETURNS = "first_returns"
_LAST_RETURNS = "last_returns"
_FIRST_LENGTH = "first_length"


class Scores(NamedTuple):
    """The trained policy's returns and those of random actions. None stands for unknown."""

    last_episodes: Returns | None
    random_play: Returns | None = None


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
    """Sum up the first fair sample. Returns None while it is still among the last episodes."""
    returns = state.notes.get(_FIRST_RETURNS, [])
    overlaps_recent = state.episodes < len(returns) + len(state.recent)
    if overlaps_recent or returns == state.notes.get(_LAST_RETURNS):
        return None
    return summarized(returns)


def final_scores(setup: Setup) -> Scores:
    """Score the trained policy and random actions, which takes some play.

    That is on the run's own envs, since a new copy's constructor may empty the env's log. So call
    this after the last save.
    """
    if _FIRST_RETURNS in setup.state.notes and not setup.source.vector:
        with suppress(Exception):  # The run is saved, and an env that fails now must not undo that.
            scores = _scores_if_env_goes_by_history(setup)
            if scores is not None:
                return scores
    return Scores(last_episodes(setup.state), _score_random_play(setup))


def _scores_if_env_goes_by_history(setup: Setup) -> Scores | None:
    """Score an env whose episodes depend on those before. Returns None for any other env.

    The copies of such an env may all have had the same luck, and the last 32 episodes of training
    are then only a few. So the policy plays anew, on one copy. If it cannot, its score is unknown.
    """
    envs = _without_frame_stack(setup.envs)
    episode_count = _affordable_episodes(setup.state)
    if not isinstance(envs, SyncEnvs) or episode_count < _FEWEST_EPISODES:
        if envs.count > 1 and starts_otherwise(envs, 0, first_observations(envs, 0)):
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


def _episodes_differ(single_env: Envs) -> bool:
    """Say whether one seed and the same actions give two different episodes."""
    episode_checksum(single_env, RandomPlayer(), 0)  # It may be the rest of an episode of training.
    first = episode_checksum(single_env, RandomPlayer(), 0)
    second = episode_checksum(single_env, RandomPlayer(), 0)
    return first != second


def _score_player(
    player: Player, single_env: Envs, episode_count: int, seed: int
) -> Returns | None:
    """Have the player play some episodes, one after another, and sum up their returns."""
    env = player.fitted(single_env)
    rng = np.random.default_rng(seed)
    returns = []
    for _ in range(episode_count):
        act = player.start(env, rng, range(1))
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
            raise TimeoutError  # This drops the round, whose finished episodes are the short ones.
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
