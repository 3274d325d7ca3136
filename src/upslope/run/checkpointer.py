"""The callback that writes the run folder.

After each update it copies the run's state, which is cheap, and every so often it writes that copy
out. However the run ends, it writes the last copy. The live state may be half updated.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from upslope.algorithm.fair_sample import FairSampler
from upslope.algorithm.loop import Update
from upslope.algorithm.rollout import Rollout
from upslope.algorithm.state import Best, State
from upslope.arrays import Array
from upslope.config.env_options import stored
from upslope.config.file import versions
from upslope.config.run import RunConfig
from upslope.envs.info import Episode
from upslope.envs.random_state import global_states
from upslope.errors import log
from upslope.files import FolderGoneError
from upslope.policy.file import StoredAgent, store_snapshot, write_stored
from upslope.policy.model import Snapshot
from upslope.policy.normalization import Moments
from upslope.policy.observation_layout import columns
from upslope.run.action_log import ActionLog, Position
from upslope.run.cpu import cpu_kind
from upslope.run.setup import Setup
from upslope.signals import signals_deferred
from upslope.storage.checkpoints import write_checkpoint
from upslope.storage.folder import BEST, CHECKPOINTS, POLICY, RunFolder
from upslope.storage.logs import Logs, Row, open_logs

FIRST_GAP_SECONDS = 1.0
GAP_SECONDS = 30.0
"""The time between checkpoints doubles from the first to this."""

NORMALIZATION = "the observations' normalization"
"""A condition of warm starts."""

_ROLLOUT_KEYS = {name: name for name in Rollout.__dataclass_fields__} | {"actions": "samples"}


class SavePoint(NamedTuple):
    """The run, just after an update. All of it is in the CPU's memory."""

    snapshot: Snapshot
    buffers: dict[str, Array]
    best: Best | None
    state: dict[str, Any]
    generators: list[Any] | None
    position: Position | None
    envs: Any
    """Without a position in the action log, what could be saved of the envs."""


class Checkpointer:
    def __init__(
        self,
        setup: Setup,
        action_log: ActionLog | None,
        folder: RunFolder,
        logs: Logs,
        rows: list[Row],
        saved: bool,
    ) -> None:
        self._state, self._action_log = setup.state, action_log
        self._folder, self._logs, self._rows = folder, logs, rows
        self._conditions = conditions_of(setup) | setup.fingerprints
        self._frozen = setup.state.agent.network.untrained(frozen=True)
        self._last = self._now()
        self._written = self._last if saved else None
        self._gap = FIRST_GAP_SECONDS
        self._saved_at = self._called_at = time.monotonic()

    def __call__(self, update: Update) -> None:
        with signals_deferred():
            if self._action_log is not None:
                self._action_log.add(update.statistics.actions, update.statistics.rewards)
            point = self._now()
            if update.metrics is not None:
                self._logs.append(update.metrics)
            self._last = point
            now = time.monotonic()
            next_chance, self._called_at = 2 * now - self._called_at, now
            if next_chance - self._saved_at >= self._gap:
                self.save()
                self._saved_at = self._called_at = time.monotonic()
                self._gap = min(2 * self._gap, GAP_SECONDS)
        if self._action_log is not None:
            self._action_log.save_envs_if_due()

    def save(self) -> None:
        """The checkpoint comes first, since the policies can be made again from it."""
        self._folder.require_contents()
        self.checkpoint()
        last, policy = self._last, self._stored(self._last.snapshot)
        self._folder.write(lambda path: write_stored(policy, path / POLICY))
        best = policy if last.best is None else self._stored(last.best.snapshot)
        self._folder.write(lambda path: write_stored(best, path / BEST))

    def rescue(self) -> None:
        """Save the whole run in a new folder, since its own is gone."""
        lost = self._folder.name
        self._folder.replace()
        self._written = None
        self.save()
        log.warning("%s is gone, so the run is saved in %s.", lost, self._folder.name)

    def checkpoint(self) -> None:
        last, step = self._last, self._last.state["step"]
        self._logs.sync(row for row in self._rows if row["step"] <= step)
        if last is not self._written:
            training = {
                "conditions": self._conditions,
                # Without the envs, the episodes that REINFORCE's steps wait for will never end.
                "state": last.state if last.position else last.state | {"pending": None},
                "generators": last.generators,
                "journal": last.position and last.position.stored(),
                "envs": last.envs,
            }
            agent = self._stored(last.snapshot)
            self._folder.write(
                lambda path: write_checkpoint(path / CHECKPOINTS, step, agent, training)
            )
        self._written, self._folder.step = last, step

    def _now(self) -> SavePoint:
        state, position = self._state, self._action_log.position() if self._action_log else None
        # A replay repeats the envs' random draws, so only a user's network needs these saved.
        generators = global_states() if state.agent.make_network else None
        buffers = state.agent.network.untrained(frozen=False) if state.agent.make_network else {}
        envs = self._action_log.partial_state if self._action_log and not position else None
        return SavePoint(
            state.snapshot, buffers, state.best, _stored_state(state), generators, position, envs
        )

    def _stored(self, snapshot: Snapshot) -> StoredAgent:
        return store_snapshot(self._state.agent, snapshot, self._frozen | self._last.buffers)


@contextmanager
def checkpointing(
    setup: Setup, action_log: ActionLog | None, folder: RunFolder, rows: list[Row], *, saved: bool
) -> Iterator[Checkpointer]:
    """`saved` says that the run starts from a checkpoint, which is left as it is. The caller adds
    each new row to `rows` before it calls the checkpointer."""
    folder.settle(setup.config)
    with open_logs(folder, rows) as logs:
        checkpointer = Checkpointer(setup, action_log, folder, logs, rows, saved)
        try:
            checkpointer.checkpoint()
            yield checkpointer
        finally:
            with signals_deferred():
                try:
                    checkpointer.save()
                except FolderGoneError:
                    checkpointer.rescue()


def conditions_of(setup: Setup) -> dict[str, Any]:
    """Return what has to stay the same for a resumed run to take the same path."""
    config = setup.config
    conditions = {**settings_of(config), **versions(), "the CPU": cpu_kind()}
    if config.backend == "fused":
        conditions["the BLAS thread count"] = setup.threads
        if setup.state.agent.network.trunk is None:
            conditions.pop("torch", None)
    else:
        conditions["the thread count"] = setup.threads
    if config.init is not None and config.algorithm.normalize_observations:
        conditions[NORMALIZATION] = "fixed"
    return conditions


def settings_of(config: RunConfig) -> dict[str, Any]:
    """Return the settings that bear on a run's path, as a checkpoint holds them."""
    settings = {**config.flat(), "hidden": list(config.algorithm.hidden)}
    settings["env_options"] = stored(config.env_options)
    for name in "steps", "stop_at", "env", "wrappers", "network", "init":
        settings.pop(name, None)
    return settings


# The keys below are stored in files, and keep their names whatever the code calls things.


def _stored_state(state: State) -> dict[str, Any]:
    """All but the agent and the observations, as JSON and arrays that training will not change."""
    adam, pending = state.adam, state.open_episodes.pending
    memory, has_info = state.open_episodes.memory, bool(state.info_keys.names)
    return {
        "step": state.step,
        "seconds": state.seconds,
        "adam": {
            "first_moment": adam.first_moment.copy(),
            "second_moment": adam.second_moment.copy(),
            "steps": float(adam.steps[0]),
        },
        "rng": state.rng.bit_generator.state,
        "episodes": {
            "count": state.episodes,
            "recent": [episode[:2] for episode in state.recent],
            "unfinished": state.open_episodes.totals,
            "discounted": state.discounted_returns.memory.copy(),
            "info_keys": list(state.info_keys.names),
            # As pairs, so that no key of the user's can be taken for one of the file's.
            "infos": [list(episode.info.items()) for episode in state.recent if has_info],
        },
        "pending": pending
        and {key: columns(getattr(pending, name)) for name, key in _ROLLOUT_KEYS.items()},
        "best": _stored_best(state.best),
        "candidate": _stored_best(state.candidate),
        "sampler": dict(vars(state.open_episodes.sampler)),
        **({} if memory is None else {"memory": memory}),
        "warnings": dict(state.warnings),
        "notes": dict(state.notes),
    }


def restore_state(state: State, stored: dict[str, Any]) -> None:
    adam, episodes = stored["adam"], stored["episodes"]
    state.step, state.seconds = stored["step"], stored["seconds"]
    state.adam.first_moment[:] = adam["first_moment"]
    state.adam.second_moment[:] = adam["second_moment"]
    state.adam.steps[0] = adam["steps"]
    state.rng.bit_generator.state = stored["rng"]
    state.episodes, state.open_episodes.totals = episodes["count"], episodes["unfinished"]
    for numbers, info in zip_longest(episodes["recent"], episodes.get("infos", ()), fillvalue=()):
        state.recent.append(Episode._make([*numbers, dict(info), ()]))
    state.info_keys.names = dict.fromkeys(episodes.get("info_keys", ()))
    state.discounted_returns.memory[:] = episodes["discounted"]
    state.open_episodes.memory = stored.get("memory")
    if pending := stored["pending"]:
        dtype = state.agent.feature_dtype
        arrays = {name: _from_columns(pending[key], dtype) for name, key in _ROLLOUT_KEYS.items()}
        state.open_episodes.pending = Rollout(**arrays)
    state.best = _restored_best(stored["best"])
    state.candidate = _restored_best(stored.get("candidate"))
    state.open_episodes.sampler = FairSampler(**stored.get("sampler", {}))
    state.warnings, state.notes = stored["warnings"], stored["notes"]


def _stored_best(best: Best | None) -> dict[str, Any] | None:
    if best is None:
        return None
    return {
        "score": best.score,
        "step": best.step,
        "weights": best.snapshot.parameters,
        "moments": [moments and vars(moments) for moments in best.snapshot.moments],
    }


def _restored_best(stored: dict[str, Any] | None) -> Best | None:
    if stored is None:
        return None
    moments = [fields and Moments(**fields) for fields in stored["moments"]]
    return Best(stored["score"], stored["step"], Snapshot(stored["weights"].copy(), moments))


def _from_columns(stored: list[Array], features: np.dtype[Any]) -> Array:
    """Only features may have several columns, of which the first is a vector."""
    first = stored[0]
    array = np.empty(first.shape[:-1], features) if stored[1:] else np.empty_like(first)
    for column, values in zip(columns(array), stored, strict=True):
        column[...] = values
    return array
