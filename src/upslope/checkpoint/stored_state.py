"""Turns the training state into the JSON and arrays that a checkpoint holds, and back.

The keys here are stored in files, and keep their names whatever the code calls things. A key that
is read with `get` is missing from the checkpoints of an earlier release.
"""

from dataclasses import fields
from itertools import zip_longest
from typing import Any

import numpy as np

from upslope.algorithm.fair_sample import FairSampler
from upslope.algorithm.rollout import Rollout
from upslope.algorithm.soap import Soap
from upslope.algorithm.state import ScoredPolicy, State
from upslope.arrays import Array
from upslope.envs.info import Episode
from upslope.policy.model import AgentSnapshot
from upslope.policy.normalization import Moments
from upslope.policy.observation_layout import columns

Stored = dict[str, Any]
"""JSON, with arrays among its values."""

_RENAMED_ROLLOUT_FIELDS = {"actions": "samples"}


def store_state(state: State) -> Stored:
    """Return the state as a checkpoint holds it, without the agent and the observations.

    The result can be written later, since further training changes nothing in it.
    """
    open_episodes = state.open_episodes
    stored = {
        "step": state.step,
        "seconds": state.seconds,
        "adam": {
            "first_moment": state.adam.first_moment.copy(),
            "second_moment": state.adam.second_moment.copy(),
            "steps": float(state.adam.steps[0]),
        },
        "rng": state.rng.bit_generator.state,
        "episodes": _store_episodes(state),
        "pending": None,
        "best": _store_policy(state.best),
        "candidate": _store_policy(state.candidate),
        "sampler": dict(vars(open_episodes.sampler)),
    }
    if open_episodes.pending is not None:
        stored["pending"] = _store_rollout(open_episodes.pending)
    if open_episodes.memory is not None:
        stored["memory"] = open_episodes.memory
    if open_episodes.earlier_rollouts:
        stored["earlier"] = [_store_rollout(rollout) for rollout in open_episodes.earlier_rollouts]
    if isinstance(state.adam, Soap):
        stored["soap"] = [(side.covariance.copy(), side.basis.copy()) for side in state.adam.sides]
        stored["actor_share"] = float(state.adam.actor_share)
    if state.visits is not None:
        stored["visits"] = state.visits.copy()
    if state.signals:
        stored["signals"] = state.signals
    stored["warnings"] = dict(state.warnings)
    stored["notes"] = dict(state.notes)
    if state.changed_settings or state.last_calls:
        stored["steering"] = [state.changed_settings, dict(state.last_calls)]
    return stored


def restore_state(state: State, stored: Stored) -> None:
    """Load what `store_state` returned into a new state."""
    state.step = stored["step"]
    state.seconds = stored["seconds"]
    state.adam.first_moment[:] = stored["adam"]["first_moment"]
    state.adam.second_moment[:] = stored["adam"]["second_moment"]
    state.adam.steps[0] = stored["adam"]["steps"]
    state.rng.bit_generator.state = stored["rng"]
    _restore_episodes(state, stored["episodes"])
    _restore_kept_rollouts(state, stored)
    if isinstance(state.adam, Soap):
        for side, (covariance, basis) in zip(state.adam.sides, stored["soap"], strict=True):
            side.covariance[:] = covariance
            side.basis[:] = basis
        state.adam.actor_share = np.float32(stored["actor_share"])
    if "visits" in stored:
        state.visits = stored["visits"].copy()
    state.signals = stored.get("signals", 0)
    state.best = _restore_policy(stored["best"])
    state.candidate = _restore_policy(stored.get("candidate"))
    state.open_episodes.sampler = FairSampler(**stored.get("sampler", {}))
    state.open_episodes.memory = stored.get("memory")
    state.warnings = stored["warnings"]
    state.notes = stored["notes"]
    state.changed_settings, state.last_calls = stored.get("steering", ({}, {}))


def _store_episodes(state: State) -> Stored:
    """Return the run's counts of its episodes: those that have ended, and those that go on."""
    infos = []
    if state.info_keys.names:
        # Each `info` is a list of pairs and not a dict, so that none of the user's keys can be
        # mistaken for a key that has a meaning in the file's format.
        infos = [list(episode.info.items()) for episode in state.recent]
    return {
        "count": state.episodes,
        "recent": [(episode.total, episode.length) for episode in state.recent],
        "unfinished": state.open_episodes.totals,
        "discounted": state.discounted_returns.memory.copy(),
        "info_keys": list(state.info_keys.names),
        "infos": infos,
    }


def _restore_episodes(state: State, stored: Stored) -> None:
    """Load what `_store_episodes` returned into a new state."""
    state.episodes = stored["count"]
    infos = stored.get("infos", ())
    # `infos` is empty if the run tracks no key of `info`, and `info_pairs` is then None.
    for (total, length), info_pairs in zip_longest(stored["recent"], infos):
        state.recent.append(Episode(total, length, dict(info_pairs or ())))
    state.open_episodes.totals = stored["unfinished"]
    state.discounted_returns.memory[:] = stored["discounted"]
    state.info_keys.names = dict.fromkeys(stored.get("info_keys", ()))


def _restore_kept_rollouts(state: State, stored: Stored) -> None:
    """Load the steps that REINFORCE holds back, and the rollouts that GePPO reuses."""
    open_episodes = state.open_episodes
    feature_dtype = state.agent.feature_dtype
    if stored["pending"] is not None:
        open_episodes.pending = _restore_rollout(stored["pending"], feature_dtype)
    for rollout in stored.get("earlier", ()):
        open_episodes.earlier_rollouts += (_restore_rollout(rollout, feature_dtype),)


def _store_rollout(rollout: Rollout) -> Stored:
    """Return each of the rollout's arrays as a list of plain arrays, called its columns.

    The features may be a structured array, which a checkpoint cannot hold. It has a column for each
    of its fields. Any other array is its own only column.
    """
    stored = {}
    for field in fields(Rollout):
        key = _RENAMED_ROLLOUT_FIELDS.get(field.name, field.name)
        stored[key] = columns(getattr(rollout, field.name))
    return stored


def _restore_rollout(stored: Stored, feature_dtype: np.dtype[Any]) -> Rollout:
    """Undo `_store_rollout`. `feature_dtype` is the record type of the agent's features."""
    arrays = {}
    for field in fields(Rollout):
        key = _RENAMED_ROLLOUT_FIELDS.get(field.name, field.name)
        arrays[field.name] = _join_columns(stored[key], feature_dtype)
    return Rollout(**arrays)


def _join_columns(stored_columns: list[Array], feature_dtype: np.dtype[Any]) -> Array:
    """Put an array together again from its columns.

    Only the features may have several columns. The first of them then has a vector for each step,
    so its shape without the last axis is that of the structured array.
    """
    first = stored_columns[0]
    if len(stored_columns) == 1:
        return first.copy()
    records = np.empty(first.shape[:-1], feature_dtype)
    for column, values in zip(columns(records), stored_columns, strict=True):
        column[...] = values
    return records


def _store_policy(policy: ScoredPolicy | None) -> Stored | None:
    """Return the policy's score, step and weights, and its observations' means and variances."""
    if policy is None:
        return None
    stored_moments = []
    for moments in policy.snapshot.moments:
        stored_moments.append(None if moments is None else vars(moments))
    return {
        "score": policy.score,
        "step": policy.step,
        "weights": policy.snapshot.parameters,
        "moments": stored_moments,
    }


def _restore_policy(stored: Stored | None) -> ScoredPolicy | None:
    """Undo `_store_policy`."""
    if stored is None:
        return None
    moments = []
    for stored_moments in stored["moments"]:
        moments.append(None if stored_moments is None else Moments(**stored_moments))
    snapshot = AgentSnapshot(stored["weights"].copy(), moments)
    return ScoredPolicy(stored["score"], stored["step"], snapshot)
