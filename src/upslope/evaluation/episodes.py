"""Play whole episodes, and score them in the env's own reward."""

import math
import pickle
import statistics
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from upslope.arrays import require_finite
from upslope.config.goal import INFO
from upslope.config.run import EvalConfig
from upslope.envs.info import TOO_MANY_KEYS, Episode, Info, InfoKeys, mean_of, numbers_in, values_of
from upslope.envs.interface import Envs
from upslope.envs.lookup import EnvSource
from upslope.envs.make import make_envs
from upslope.envs.random_state import global_states, seed_globals, seeded_globals
from upslope.envs.sync import SyncEnvs
from upslope.errors import RunError, describe
from upslope.evaluation.players import Act, Player
from upslope.intervals import Difference, paired_difference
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


def differences(policy: Sequence[Episode], baseline: Sequence[Episode]) -> dict[str, Difference]:
    """Of the return and of each number in `info`, by its key in a row."""
    both = policy, baseline
    scores = {"return": [[episode.total for episode in episodes] for episodes in both]}
    for key in dict.fromkeys(key for episode in (*policy, *baseline) for key in episode.info):
        scores[INFO + key] = [values_of(key, episodes) for episodes in both]
    found = {key: paired_difference(*pair) for key, pair in scores.items()}
    return {key: difference for key, difference in found.items() if difference is not None}


def play(
    player: Player, source: EnvSource, eval_config: EvalConfig, keys: InfoKeys | None = None
) -> list[Episode]:
    """Episode `i` starts from `reset(seed=seed + i)`. Every episode that starts is counted: taking
    the first ones to finish would favour short ones. A run gives its own `keys`."""
    tracked, cut = keys or InfoKeys(), 0
    episodes: list[Episode] = []
    for some, unfinished in _play(player, source, eval_config, together=player.side_by_side):
        episodes += map(tracked.admit, some)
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


def _play(
    player: Player, source: EnvSource, eval_config: EvalConfig, together: bool
) -> Iterator[tuple[list[Episode], int]]:
    """Episode `i` has the same copy of the env and the same seed whoever plays it, whether the
    copies are stepped `together` or in turn. So two players' episodes form pairs."""
    total = eval_config.episodes
    for_globals, for_actions = np.random.SeedSequence(eval_config.seed).spawn(2)
    rng, width = np.random.default_rng(for_actions), math.ceil(total / math.ceil(total / ENVS))

    def round_of(envs: Envs, seed: int, rows: range) -> tuple[list[Episode], int, bool]:
        """Also whether it drew from the global generators."""
        seed_globals(np.random.SeedSequence(seed))
        before = pickle.dumps(global_states())
        try:
            episodes, cut = play_round(player.start(envs, rng, rows), envs, seed, rows)
        except Exception as error:
            raise RunError(f"Evaluation on {envs.label} failed: {describe(error)}") from error
        return episodes, cut, pickle.dumps(global_states()) != before

    with seeded_globals(for_globals), make_envs(source, width) as copies:
        envs, can_part = player.fitted(copies), isinstance(copies, SyncEnvs)
        singles = []
        if isinstance(copies, SyncEnvs) and not together:
            singles = [player.fitted(copies.some(slice(i, i + 1))) for i in range(copies.count)]
        for first in range(0, total, envs.count):
            seed, rows = eval_config.seed + first, range(min(total - first, envs.count))
            if not together:
                for row in rows:
                    if singles:
                        yield round_of(singles[row], seed + row, range(1))[:2]
                    else:  # A vector env plays the whole round again for each of its copies.
                        yield round_of(envs, seed, range(row, row + 1))[:2]
                continue
            episodes, cut, drew = round_of(envs, seed, rows)
            if drew and can_part and first == 0 and envs.count > 1:
                break  # Copies that share a generator change each other's episodes.
            yield episodes, cut
        else:
            return
    yield from _play(player, source, eval_config, together=False)


def play_round(act: Act, envs: Envs, seed: int, rows: range) -> tuple[list[Episode], int]:
    """One episode in each of those envs, and how many of them were cut."""
    observations, totals, lengths = envs.reset(seed), np.zeros(envs.count), np.zeros(envs.count)
    playing, steps, cut = np.isin(np.arange(envs.count), rows), 0, 0
    infos: dict[int, Info] = {}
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
    returns = require_finite(totals[rows], "a return").tolist()
    return list(map(Episode, returns, lengths[rows].tolist(), (infos[row] for row in rows))), cut
