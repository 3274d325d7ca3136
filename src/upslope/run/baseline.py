"""The returns that say whether a run has learned: its own last ones, beside those of random play
or else its own first ones."""

import math
import warnings
from contextlib import suppress

import numpy as np

from upslope.algorithm.fair_sample import LENGTH, RETURN
from upslope.algorithm.loop import Update
from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.config.run import EvalConfig
from upslope.envs.frame_stack import FrameStack
from upslope.envs.make import make_envs
from upslope.envs.random_state import seeded_globals
from upslope.envs.sync import SyncEnvs
from upslope.evaluation.episodes import play, play_round
from upslope.evaluation.players import AgentPlayer, Player, RandomPlayer, random_actions
from upslope.evaluation.repeats import TRIED_COPIES, Luck, carries_on, luck_of
from upslope.report.learning import summarized
from upslope.run.goal import EVALUATION_SEED, scoring_source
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


def copies_repeat_each_other(setup: Setup) -> bool:
    """Say whether all the training's envs had the same luck, so that its last 32 episodes are only
    a few. New copies are tried, since the run's own have drifted apart."""
    if setup.envs.count == 1 or setup.source.vector or _FIRST not in setup.state.notes:
        return False
    with (
        suppress(Exception),  # The run is saved, and an env that fails now must not undo that.
        seeded_globals(np.random.SeedSequence(EVALUATION_SEED)),
        warnings.catch_warnings(action="ignore"),
        make_envs(scoring_source(setup), TRIED_COPIES) as copies,
    ):
        if luck_of(copies, EVALUATION_SEED) is Luck.HISTORY:
            return True
        steps_needed = _FEWEST_EPISODES * setup.state.notes[_FIRST_LENGTH]
        can_afford_play = steps_needed <= _REPLAY_SHARE * setup.state.step
        return can_afford_play and carries_on(copies, RandomPlayer(), EVALUATION_SEED)
    return False


def played_anew(setup: Setup) -> tuple[Returns | None, Returns | None]:
    """Return the scores of the policy and of random play, each on one new copy of the env.
    They are None if too few episodes fit."""
    state = setup.state
    longest = max(state.notes[_FIRST_LENGTH], *(episode.length for episode in state.recent))
    count = min(int(_REPLAY_SHARE * state.step / longest), RECENT)
    if count < _FEWEST_EPISODES:
        return None, None
    seed = EVALUATION_SEED + setup.config.seed % 2**20 * RECENT  # Each run has luck of its own.
    eval_config = EvalConfig(episodes=count, seed=seed)

    def scores_of(player: Player) -> Returns | None:
        episodes = play(player, scoring_source(setup), eval_config)
        return summarized([episode.total for episode in episodes])

    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        return scores_of(AgentPlayer(state.agent, deterministic=False)), scores_of(RandomPlayer())
    return None, None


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
