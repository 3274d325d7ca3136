"""Plays whole episodes, and scores them in the env's own reward.

A *round* resets a batch of envs once, and plays one episode in each env, or in some chosen ones.
Episodes are played *side by side* if their envs are stepped together, as one batch.
"""

import math
import statistics
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upslope.arrays import require_finite
from upslope.config.goal import INFO
from upslope.config.run import EvalConfig
from upslope.envs.info import TOO_MANY_KEYS, Episode, Info, InfoKeys, mean_of, numbers_in, values_of
from upslope.envs.interface import Envs
from upslope.envs.lookup import EnvSource
from upslope.envs.make import make_envs
from upslope.envs.random_state import seed_globals, seeded_entropy, seeded_globals
from upslope.envs.sync import SyncEnvs
from upslope.errors import RunError, describe
from upslope.evaluation.players import Act, Player
from upslope.evaluation.repeats import glimpse_of, sample_labels
from upslope.evaluation.variation import (
    TRIED_COPIES,
    Variation,
    drew_from_globals,
    plays_by_history,
    variation_of,
)
from upslope.portable.wording import counted
from upslope.stats import Difference, paired_difference

MAX_SIDE_BY_SIDE = 16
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


class Round(NamedTuple):
    """The episodes that were played from one reset."""

    episodes: list[Episode]
    cut: int
    """How many of the episodes were cut short, because they had not ended at `STEP_LIMIT`."""


def evaluation_of(episodes: Sequence[Episode]) -> Evaluation:
    """Sum up the scores of one or more episodes."""
    returns = [episode.total for episode in episodes]
    mean = mean_of(returns)  # As in a row of metrics, so that the two agree to the last bit.
    assert mean is not None
    info_means = {}
    for key in _info_keys(episodes):
        info_mean = mean_of(values_of(key, episodes))
        if info_mean is not None:
            info_means[key] = info_mean
    return Evaluation(mean, statistics.pstdev(returns), returns, info_means)


def differences(policy: Sequence[Episode], baseline: Sequence[Episode]) -> dict[str, Difference]:
    """Compare a policy's episodes with a baseline's, pair by pair.

    The result's keys are `return`, and `info/KEY` for each number in `info` that some pair has.
    """
    episodes = [*policy, *baseline]
    scores = {"return": [episode.total for episode in episodes]}
    for key in _info_keys(episodes):
        scores[INFO + key] = values_of(key, episodes)
    # Pairs that only repeat each other get the same label, and count as one sample.
    labels = sample_labels(policy, baseline)
    by_key = {}
    for key, values in scores.items():
        policy_values = values[: len(policy)]
        baseline_values = values[len(policy) :]
        difference = paired_difference(policy_values, baseline_values, labels)
        if difference is not None:
            by_key[key] = difference
    return by_key


def _info_keys(episodes: Iterable[Episode]) -> list[str]:
    """Return each key that some episode's `info` has, in the order in which they first appear."""
    merged: dict[str, float] = {}
    for episode in episodes:
        merged.update(episode.info)
    return list(merged)


def play(
    player: Player,
    source: EnvSource,
    eval_config: EvalConfig,
    keys: InfoKeys | None = None,
    used_before: int = 0,
) -> list[Episode]:
    """Play an evaluation's episodes on new copies of an env.

    Episode `i` starts from `reset(seed=seed + i)`. Every episode that starts is counted: taking the
    first ones to finish would favour short ones.

    `keys` limits which keys of `info` the episodes keep. A training run passes the keys that it
    tracks, and any new ones that appear here are added to them.

    `used_before` is the number of episodes that earlier evaluations have used, if this one should
    play different ones. A new seed is enough for most envs, but not for one that ignores its seed
    and moves through its data. Such an env first plays that many episodes, which are dropped.
    """
    tracked_keys = keys or InfoKeys()
    episodes = []
    cut_count = 0
    for played in _play_rounds(player, source, eval_config, used_before):
        cut_count += played.cut
        for episode in played.episodes:
            episodes.append(tracked_keys.admit(episode))
    if cut_count:
        warnings.warn(
            f"{cut_count} of {counted(len(episodes), 'episode')} had not ended after "
            f"{STEP_LIMIT:,} steps, so the score stops there. To play for longer or shorter, give "
            "the env a time limit.",
            stacklevel=3,
        )
    if tracked_keys.overflowed and keys is None:  # A run that gives `keys` warns by itself.
        warnings.warn(TOO_MANY_KEYS, stacklevel=3)
    return episodes


def _play_rounds(
    player: Player, source: EnvSource, eval_config: EvalConfig, used_before: int
) -> list[Round]:
    """Play all the episodes: side by side where that changes nothing, or else one at a time."""
    with _new_match(player, source, eval_config, used_before) as match:
        if not match.can_play_side_by_side():
            return match.play_one_at_a_time()
        rounds = match.play_side_by_side()
    if rounds is not None:
        return rounds
    # The copies turned out to share a global random generator, so they have to play one at a time.
    # The attempt has changed their state, so start again with new copies.
    with _new_match(player, source, eval_config, used_before) as match:
        return match.play_one_at_a_time()


@contextmanager
def _new_match(
    player: Player, source: EnvSource, eval_config: EvalConfig, used_before: int
) -> Iterator["_Match"]:
    """Make and seed new copies of the env for the player, and close them afterwards."""
    globals_seed, actions_seed = np.random.SeedSequence(eval_config.seed).spawn(2)
    # Spread the episodes evenly over the fewest rounds: 20 episodes are 2 rounds on 10 copies.
    round_count = math.ceil(eval_config.episodes / MAX_SIDE_BY_SIDE)
    copy_count = math.ceil(eval_config.episodes / round_count)
    with (
        seeded_globals(globals_seed),
        seeded_entropy(globals_seed),
        make_envs(source, copy_count) as copies,
    ):
        yield _Match(player, copies, eval_config, np.random.default_rng(actions_seed), used_before)


class _Match:
    """One player on new copies of an env, with the ways to share out the episodes among them.

    Episode `i` gets the same copy of the env and the same seed with every player, whether the
    copies are stepped together or in turn. So the episodes of two players can be compared in pairs.
    If the copies may all repeat the same episodes, a single copy plays every episode.
    """

    def __init__(
        self,
        player: Player,
        copies: Envs,
        eval_config: EvalConfig,
        rng: np.random.Generator,
        used_before: int,
    ) -> None:
        self._player = player
        self._copies = copies
        self._episode_count = eval_config.episodes
        self._seed = eval_config.seed
        self._rng = rng
        self._used_before = used_before
        self._fitted_copies = player.fitted(copies)
        """The copies as this player needs them, which may be with their frames stacked."""
        self._variation = Variation.UNKNOWN
        self._first_untried_copy = 0
        # Trying a copy changes its state, so this is done only if an untried copy will be left.
        if self._episode_count > TRIED_COPIES:
            with _explaining_failures(self._fitted_copies):
                self._variation = self._try_copies()
            self._first_untried_copy = TRIED_COPIES

    def can_play_side_by_side(self) -> bool:
        """Say whether the player can take several episodes at once, and the copies suit that.

        Separate copies, which are `SyncEnvs`, have to be known to vary with their seed. A vector
        env cannot step one copy alone, so it plays side by side unless its copies repeat each
        other.
        """
        if not self._player.side_by_side:
            return False
        if isinstance(self._copies, SyncEnvs):
            return self._variation is Variation.SEED
        return self._variation is not Variation.HISTORY

    def play_side_by_side(self) -> list[Round] | None:
        """Play on all the copies at once, round after round.

        Returns None if separate copies draw from a global generator, since they would then change
        each other's episodes.
        """
        envs = self._fitted_copies
        rounds = []
        for first_episode in range(0, self._episode_count, envs.count):
            seed = self._seed + first_episode
            env_indices = range(min(self._episode_count - first_episode, envs.count))
            rounds.append(self._play_round(envs, seed, env_indices))
            is_first_round = first_episode == 0
            if is_first_round and isinstance(self._copies, SyncEnvs) and drew_from_globals(seed):
                return None
        return rounds

    def play_one_at_a_time(self) -> list[Round]:
        """Play a round for each episode, in the way that suits the env."""
        if not isinstance(self._copies, SyncEnvs):
            return self._play_in_turn_on_vector_env()
        if self._variation is Variation.SEED:
            return self._play_in_turn(self._copies)
        return self._play_on_one_copy(self._copies)

    def _try_copies(self) -> Variation:
        """Find out what makes the env's episodes differ. This uses the first two copies."""
        variation = variation_of(self._copies, self._seed)
        # Resets alone may miss a dependence on earlier episodes. Testing for one costs up to three
        # whole episodes, so it is done only if a copy plays several, or some have to be skipped.
        reuses_copies = variation is Variation.SEED and self._episode_count > MAX_SIDE_BY_SIDE
        history_matters = self._used_before > 0 or reuses_copies
        if history_matters and plays_by_history(self._copies, self._player, self._seed):
            return Variation.HISTORY
        return variation

    def _play_on_one_copy(self, copies: SyncEnvs) -> list[Round]:
        """Play every episode on one untried copy, since the others might only repeat it."""
        env = self._player.fitted(copies.one(self._first_untried_copy))
        if self._variation is Variation.HISTORY:
            # Play and drop the episodes that earlier evaluations have used.
            for _ in range(self._used_before):
                self._play_round(env, self._seed, range(1))
        rounds = []
        for episode in range(self._episode_count):
            rounds.append(self._play_round(env, self._seed + episode, range(1)))
        return rounds

    def _play_in_turn(self, copies: SyncEnvs) -> list[Round]:
        """Play each episode alone, on the copy that it would have side by side."""
        rounds = []
        for episode in range(self._episode_count):
            env = self._player.fitted(copies.one(episode % copies.count))
            rounds.append(self._play_round(env, self._seed + episode, range(1)))
        return rounds

    def _play_in_turn_on_vector_env(self) -> list[Round]:
        """Play the whole round again for each copy, since a vector env cannot step one alone."""
        envs = self._fitted_copies
        rounds = []
        for episode in range(self._episode_count):
            env_index = episode % envs.count
            round_seed = self._seed + episode - env_index
            rounds.append(self._play_round(envs, round_seed, range(env_index, env_index + 1)))
        return rounds

    def _play_round(self, envs: Envs, seed: int, env_indices: range) -> Round:
        """Play one episode in each of those envs, with the global generators seeded too."""
        seed_globals(np.random.SeedSequence(seed))
        with _explaining_failures(envs):
            act = self._player.start(envs, self._rng, env_indices)
            return play_round(act, envs, seed, env_indices)


@contextmanager
def _explaining_failures(envs: Envs) -> Iterator[None]:
    """Turn any exception into a `RunError` that names the env."""
    try:
        yield
    except Exception as error:
        raise RunError(f"Evaluation on {envs.label} failed: {describe(error)}") from error


def play_round(act: Act, envs: Envs, seed: int, env_indices: range) -> Round:
    """Reset the envs, and play one episode in each of those at `env_indices`.

    All the envs are stepped until the last of those episodes has ended, but only those episodes are
    counted. Each one also gets `glimpses`: a few numbers from its first and its last observation,
    by which a repeated episode can be recognized.
    """
    observations = envs.reset(seed)
    returns = np.zeros(envs.count)
    lengths = np.zeros(envs.count)
    playing = np.isin(np.arange(envs.count), env_indices)
    glimpses = {index: glimpse_of(observations, index) for index in env_indices}
    infos: dict[int, Info] = {}
    steps = 0
    cut_count = 0
    while playing.any():
        step = envs.step(act(observations, envs.masks))
        steps += 1
        np.add(returns, step.rewards, out=returns, where=playing)
        lengths += playing
        ended = playing & (step.terminated | step.truncated)
        if steps == STEP_LIMIT and not envs.has_time_limit:
            cut_count = int(np.sum(playing & ~ended))
            ended = playing
        for index in ended.nonzero()[0].tolist():
            infos[index] = numbers_in(step.infos[index])
            glimpses[index] += glimpse_of(observations, index)
            playing[index] = False
        observations = step.observations

    require_finite(returns[env_indices], "a return")
    episodes = []
    for index in env_indices:
        episode_return = float(returns[index])
        length = float(lengths[index])
        episodes.append(Episode(episode_return, length, infos[index], glimpses[index]))
    return Round(episodes, cut_count)
