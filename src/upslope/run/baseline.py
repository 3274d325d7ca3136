"""The returns that say whether a run has learned: its own last ones, beside those of random play
or else its own first ones."""

import math
from contextlib import suppress

import numpy as np

from upslope.algorithm.fair_sample import LENGTH, RETURN
from upslope.algorithm.loop import Update
from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.envs.frame_stack import FrameStack
from upslope.envs.interface import Envs
from upslope.envs.sync import SyncEnvs
from upslope.evaluation.episodes import play_round
from upslope.evaluation.players import AgentPlayer, Player, RandomPlayer, random_actions
from upslope.evaluation.repeats import episode_checksum, first_observations
from upslope.report.learning import summarized
from upslope.run.setup import Setup
from upslope.storage.logs import RECENT, Returns

STEP_SHARE = 0.017
"""Of the run's steps. A random step costs less than a step of training, so also of its time."""
_REPLAY_SHARE = 0.05
"""Of the run's steps, for each of two players, where training's own episodes repeat each other."""
_FEWEST_EPISODES = 6
_ENOUGH_EPISODES = 2 * RECENT
_FIRST, _FIRST_LENGTH, _LAST = "first_returns", "first_length", "last_returns"


class SampleNotes:
    """A callback that notes the returns of the run's first and latest fair sample of episodes."""

    def __init__(self, state: State) -> None:
        self._notes = state.notes

    def __call__(self, update: Update) -> None:
        sample = update.statistics.sample
        if sample is None:
            return
        self._notes[_LAST] = sample[:, RETURN].tolist()
        if _FIRST not in self._notes:
            self._notes[_FIRST] = self._notes[_LAST]
            self._notes[_FIRST_LENGTH] = float(sample[:, LENGTH].max())


def last_episodes(state: State) -> Returns | None:
    recent = [episode.total for episode in state.recent]
    return summarized(state.notes.get(_LAST, recent))


def first_episodes(state: State) -> Returns | None:
    """Returns None while they are still among the last episodes."""
    returns = state.notes.get(_FIRST, [])
    is_past = state.episodes >= len(returns) + len(state.recent)
    return summarized(returns) if is_past and returns != state.notes.get(_LAST) else None


def final_scores(setup: Setup) -> dict[str, Returns | None]:
    """Return the fields of `Status` that take some play. It is on the run's own envs, since a new
    copy's constructor may empty the env's log. So call it after the last save.

    If an env goes by its history, its copies may all have had the same luck, and the last 32
    episodes of training are then only a few. So the policy plays anew, on one copy.
    """
    envs = setup.envs.envs if isinstance(setup.envs, FrameStack) else setup.envs
    state = setup.state
    if _FIRST not in state.notes or setup.source.vector:
        return {"random_play": random_play(setup)}
    longest = max(state.notes[_FIRST_LENGTH], *(episode.length for episode in state.recent))
    count = min(int(_REPLAY_SHARE * state.step / longest), RECENT)
    single = envs.one(0) if isinstance(envs, SyncEnvs) and count >= _FEWEST_EPISODES else None

    with suppress(Exception):  # The run is saved, and an env that fails now must not undo that.
        if single is not None and _episodes_differ(single):
            policy = AgentPlayer(state.agent, deterministic=False)
            return {
                "last_episodes": _scores_of(policy, single, count, setup.config.seed),
                "random_play": _scores_of(RandomPlayer(), single, count, setup.config.seed),
            }
        if single is None and envs.count > 1 and _starts_differ(envs):
            return {"last_episodes": None}
    return {"random_play": random_play(setup)}


def _episodes_differ(single: Envs) -> bool:
    """Say whether one seed and the same actions give two different episodes."""
    episode_checksum(single, RandomPlayer(), 0)  # It may be the rest of an episode of training.
    first = episode_checksum(single, RandomPlayer(), 0)
    second = episode_checksum(single, RandomPlayer(), 0)
    return first != second


def _starts_differ(envs: Envs) -> bool:
    return first_observations(envs, 0).tobytes() != first_observations(envs, 0).tobytes()


def _scores_of(player: Player, single: Envs, count: int, seed: int) -> Returns | None:
    env, rng = player.fitted(single), np.random.default_rng(seed)
    returns = []
    for _ in range(count):
        act = player.start(env, rng, range(1))
        [episode], _ = play_round(act, env, int(rng.integers(2**30)), range(1))
        returns.append(episode.total)
    return summarized(returns)


def random_play(setup: Setup) -> Returns | None:
    """Score random actions on the run's own envs. Returns None if too few episodes fit."""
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
