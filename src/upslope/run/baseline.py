"""What a run's return is compared with: random play, or else its own first episodes."""

import math
from contextlib import suppress

import numpy as np

from upslope.algorithm.loop import Update
from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.envs.frame_stack import FrameStack
from upslope.envs.sync import SyncEnvs
from upslope.evaluation.episodes import play_round
from upslope.evaluation.players import random_actions
from upslope.report.learning import summarized
from upslope.run.setup import Setup
from upslope.storage.logs import RECENT, Returns

STEP_SHARE = 0.017
"""Of the run's steps. A random step costs less than a step of training, so also of its time."""
_FEWEST_EPISODES = 6
_ENOUGH_EPISODES = 2 * RECENT
_FIRST, _FIRST_LENGTH = "first_returns", "first_length"


class FirstEpisodes:
    """A callback that notes the returns of the run's first episodes."""

    def __init__(self, state: State) -> None:
        self._state = state

    def __call__(self, update: Update) -> None:
        state, statistics = self._state, update.statistics
        if state.episodes - statistics.episodes < RECENT // 2 and statistics.episodes:
            new = [episode.total for episode in statistics.recent]
            state.notes[_FIRST] = [*state.notes.get(_FIRST, []), *new]
            state.notes[_FIRST_LENGTH] = max(episode.length for episode in statistics.recent)


def first_episodes(state: State) -> Returns | None:
    """None while they are still among the last episodes."""
    returns = state.notes.get(_FIRST, [])
    return summarized(returns) if state.episodes >= len(returns) + len(state.recent) else None


def random_play(setup: Setup) -> Returns | None:
    """None if too few episodes fit. It uses the run's own envs, so call it after the last save."""
    state, rng = setup.state, np.random.default_rng(setup.config.seed)
    steps_left, length = STEP_SHARE * state.step, state.notes.get(_FIRST_LENGTH, math.inf)
    if steps_left < _FEWEST_EPISODES * length:
        return None
    envs = setup.envs.envs if isinstance(setup.envs, FrameStack) else setup.envs
    returns: list[float] = []

    def act(_: Array, masks: Array) -> Array:
        nonlocal steps_left
        steps_left -= envs.count
        if steps_left < 0:
            raise TimeoutError
        return random_actions(state.agent.distribution, masks, rng)

    with suppress(Exception):  # The run is saved, and an env that fails now must not undo that.
        if isinstance(envs, SyncEnvs):
            envs = envs.some(slice(int(steps_left / length)))
        while len(returns) < _ENOUGH_EPISODES and steps_left >= envs.count * length:
            episodes, _ = play_round(act, envs, int(rng.integers(2**30)), range(envs.count))
            returns += [episode.total for episode in episodes]
    return summarized(returns) if len(returns) >= _FEWEST_EPISODES else None
