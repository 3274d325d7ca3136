"""Play whole episodes, and score them in the env's own reward."""

import math
import pickle
import statistics
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from upslope.arrays import require_finite
from upslope.config.goal import INFO
from upslope.config.run import EvalConfig
from upslope.envs.info import TOO_MANY_KEYS, Episode, Info, InfoKeys, mean_of, numbers_in, values_of
from upslope.envs.interface import Envs
from upslope.envs.lookup import EnvSource
from upslope.envs.make import make_envs
from upslope.envs.random_state import global_states, seed_globals, seeded_entropy, seeded_globals
from upslope.envs.sync import SyncEnvs
from upslope.errors import RunError, describe
from upslope.evaluation.players import Act, Player
from upslope.evaluation.repeats import (
    TRIED_COPIES,
    Luck,
    carries_on,
    glimpse_of,
    luck_of,
    sample_labels,
)
from upslope.stats import Difference, paired_difference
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
    mean = mean_of(returns)  # As in a row of metrics, so that the two agree to the last bit.
    assert mean is not None
    return Evaluation(mean, statistics.pstdev(returns), returns, info)


def differences(policy: Sequence[Episode], baseline: Sequence[Episode]) -> dict[str, Difference]:
    """Of the return and of each number in `info`, by its key in a row."""
    both = policy, baseline
    scores = {"return": [[episode.total for episode in episodes] for episodes in both]}
    for key in dict.fromkeys(key for episode in (*policy, *baseline) for key in episode.info):
        values = values_of(key, [*policy, *baseline])
        scores[INFO + key] = [values[: len(policy)], values[len(policy) :]]
    labels = sample_labels(policy, baseline)
    found = {key: paired_difference(ours, theirs, labels) for key, (ours, theirs) in scores.items()}
    return {key: difference for key, difference in found.items() if difference is not None}


def play(
    player: Player,
    source: EnvSource,
    eval_config: EvalConfig,
    keys: InfoKeys | None = None,
    used_before: int = 0,
) -> list[Episode]:
    """Episode `i` starts from `reset(seed=seed + i)`. Every episode that starts is counted: taking
    the first ones to finish would favour short ones. A run gives its own `keys`.

    New seeds give no new episodes in an env that goes by its history. Such an env first plays the
    episodes that have been `used_before`, and those are dropped.
    """
    tracked, cut = keys or InfoKeys(), 0
    episodes: list[Episode] = []
    for some, unfinished in _play(player, source, eval_config, player.side_by_side, used_before):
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
    player: Player, source: EnvSource, eval_config: EvalConfig, together: bool, used_before: int
) -> Iterator[tuple[list[Episode], int]]:
    """Yield some episodes at a time, and how many of them were cut.

    Episode `i` has the same copy of the env and the same seed whoever plays it, whether the copies
    are stepped `together` or in turn. So two players' episodes form pairs. Where copies may repeat
    each other, a single one plays all the episodes.
    """
    total = eval_config.episodes
    for_globals, for_actions = np.random.SeedSequence(eval_config.seed).spawn(2)
    rng = np.random.default_rng(for_actions)
    width = math.ceil(total / math.ceil(total / ENVS))

    def round_of(envs: Envs, seed: int, rows: range) -> tuple[list[Episode], int]:
        seed_globals(np.random.SeedSequence(seed))
        with _explained(envs):
            return play_round(player.start(envs, rng, rows), envs, seed, rows)

    with (
        seeded_globals(for_globals),
        seeded_entropy(for_globals),
        make_envs(source, width) as copies,
    ):
        envs = player.fitted(copies)
        luck, untouched = Luck.UNKNOWN, 0
        if total > TRIED_COPIES:
            with _explained(envs):
                luck, untouched = luck_of(copies, eval_config.seed), TRIED_COPIES
                # Playing on trial takes three episodes, which a small evaluation is spared.
                matters = used_before > 0 or (luck is Luck.SEED and total > ENVS)
                if matters and carries_on(copies, player, eval_config.seed):
                    luck = Luck.HISTORY

        if luck is not Luck.SEED and isinstance(copies, SyncEnvs):
            single = player.fitted(copies.one(untouched))
            for _ in range(used_before if luck is Luck.HISTORY else 0):
                round_of(single, eval_config.seed, range(1))
            for index in range(total):
                yield round_of(single, eval_config.seed + index, range(1))
            return

        for first in range(0, total, envs.count):
            seed = eval_config.seed + first
            rows = range(min(total - first, envs.count))
            if together and luck is not Luck.HISTORY:
                played = round_of(envs, seed, rows)
                if first == 0 and isinstance(copies, SyncEnvs) and _drew_from_globals(seed):
                    break  # Copies that share a generator change each other's episodes.
                yield played
                continue
            for row in rows:
                if isinstance(copies, SyncEnvs):
                    single = player.fitted(copies.one(row))
                    yield round_of(single, seed + row, range(1))
                else:  # A vector env plays the whole round again for each of its copies.
                    yield round_of(envs, seed, range(row, row + 1))
        else:
            return
    yield from _play(player, source, eval_config, False, used_before)


@contextmanager
def _explained(envs: Envs) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RunError(f"Evaluation on {envs.label} failed: {describe(error)}") from error


def _drew_from_globals(seed: int) -> bool:
    """Say whether the global generators have moved since they were given this seed."""
    now = pickle.dumps(global_states())
    seed_globals(np.random.SeedSequence(seed))
    return pickle.dumps(global_states()) != now


def play_round(act: Act, envs: Envs, seed: int, rows: range) -> tuple[list[Episode], int]:
    """Play one episode in each of those envs. Returns them, and how many of them were cut."""
    observations, totals, lengths = envs.reset(seed), np.zeros(envs.count), np.zeros(envs.count)
    playing, steps, cut = np.isin(np.arange(envs.count), rows), 0, 0
    glimpses = {row: glimpse_of(observations, row) for row in rows}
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
            glimpses[index] += glimpse_of(observations, index)
        observations = step.observations
    require_finite(totals[rows], "a return")
    episodes = []
    for row in rows:
        episodes.append(Episode(float(totals[row]), float(lengths[row]), infos[row], glimpses[row]))
    return episodes, cut
