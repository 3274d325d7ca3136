"""Play whole episodes, and score them in the env's own reward."""

import math
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from upslope.arrays import require_finite
from upslope.config.run import EvalConfig
from upslope.envs.info import TOO_MANY_KEYS, Episode, Info, InfoKeys, mean_of, numbers_in, values_of
from upslope.envs.interface import Envs
from upslope.envs.lookup import EnvSource
from upslope.envs.make import make_envs
from upslope.envs.random_state import seeded_globals
from upslope.errors import RunError, describe
from upslope.evaluation.players import Act, Player
from upslope.text import counted

ENVS = 16
"""The most episodes played side by side."""

STEP_LIMIT = 30_000
"""Where an episode is cut, if the env has no time limit of its own."""


@dataclass(frozen=True)
class Evaluation:
    """Each episode's undiscounted return, with their mean and (population) standard deviation, and
    the mean of each number in `info` at the episodes' last steps."""

    mean: float
    std: float
    returns: list[float]
    info: dict[str, float] = field(default_factory=dict)


def evaluation_of(episodes: Sequence[Episode]) -> Evaluation:
    returns = [episode.total for episode in episodes]
    keys = dict.fromkeys(key for episode in episodes for key in episode.info)
    means = {key: mean_of(values_of(key, episodes)) for key in keys}
    info = {key: mean for key, mean in means.items() if mean is not None}
    return Evaluation(statistics.fmean(returns), statistics.pstdev(returns), returns, info)


def play(
    player: Player, source: EnvSource, eval_config: EvalConfig, keys: InfoKeys | None = None
) -> list[Episode]:
    """Episode `i` starts from `reset(seed=seed + i)`. Every episode that starts is counted: taking
    the first ones to finish would favour short ones. A run gives its own `keys`."""
    for_globals, for_actions = np.random.SeedSequence(eval_config.seed).spawn(2)
    rng, tracked = np.random.default_rng(for_actions), keys or InfoKeys()
    width = math.ceil(eval_config.episodes / math.ceil(eval_config.episodes / ENVS))
    episodes: list[Episode] = []
    cut = 0
    with (
        seeded_globals(for_globals),
        make_envs(source, width if player.side_by_side else 1) as envs,
    ):
        envs = player.fitted(envs)
        width = envs.count if player.side_by_side else 1
        while (wanted := min(eval_config.episodes - len(episodes), width)) > 0:
            try:
                act, seed = player.start(envs, rng), eval_config.seed + len(episodes)
                played, unfinished = play_round(act, envs, seed, wanted)
            except Exception as error:
                raise RunError(f"Evaluation on {envs.label} failed: {describe(error)}") from error
            episodes += map(tracked.admit, played)
            cut += unfinished
    if cut:
        warnings.warn(
            f"{cut} of {counted(len(episodes), 'episode')} had not ended after {STEP_LIMIT:,} "
            "steps, so the score stops there. To play for longer or shorter, give the env a time "
            "limit.",
            stacklevel=3,
        )
    if tracked.overflowed and keys is None:
        warnings.warn(TOO_MANY_KEYS, stacklevel=3)
    return episodes


def play_round(act: Act, envs: Envs, seed: int, wanted: int) -> tuple[list[Episode], int]:
    """One episode in each of the first `wanted` envs, and how many of them were cut."""
    observations, totals, lengths = envs.reset(seed), np.zeros(envs.count), np.zeros(envs.count)
    playing, steps, cut = np.arange(envs.count) < wanted, 0, 0
    infos: list[Info] = [{}] * wanted
    while playing.any():
        step, steps = envs.step(act(observations, envs.masks)), steps + 1
        np.add(totals, step.rewards, out=totals, where=playing)
        lengths += playing
        ended = playing & (step.terminated | step.truncated)
        if steps == STEP_LIMIT and not envs.has_time_limit:
            cut, ended = int(np.sum(playing & ~ended)), playing
        for index in ended.nonzero()[0].tolist():
            infos[index], playing[index] = numbers_in(step.infos[index]), False
        observations = step.observations
    returns = require_finite(totals[:wanted], "a return").tolist()
    return list(map(Episode, returns, lengths.tolist(), infos)), cut
