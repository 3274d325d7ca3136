"""The listener that writes the run folder.

After each update it copies the run's state, which is cheap, and every so often it writes that copy
out. However the run ends, it writes the last copy: never the state that the end left behind.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from upslope.arrays import Array
from upslope.config.env_options import stored
from upslope.config.file import versions
from upslope.config.run import RunConfig
from upslope.envs.random_state import global_states
from upslope.files import FolderGoneError
from upslope.policy.agent import Weights
from upslope.policy.file import StoredAgent, store_copy, write_stored
from upslope.signals import signals_deferred
from upslope.storage.checkpoints import write_checkpoint
from upslope.storage.folder import BEST, CHECKPOINTS, POLICY, RunFolder
from upslope.storage.logs import Logs, Row, open_logs
from upslope.training.journal import Journal, Page
from upslope.training.loop import Update
from upslope.training.setup import Setup
from upslope.training.state import Best

FIRST_GAP_SECONDS = 1.0
GAP_SECONDS = 30.0
"""The time between checkpoints doubles from the first to this."""


class Moment(NamedTuple):
    """The run, just after an update. All of it is in the CPU's memory."""

    weights: Weights
    buffers: dict[str, Array]
    best: Best | None
    state: dict[str, Any]
    generators: list[Any] | None
    page: Page | None
    envs: Any
    """Without a page, what could be saved of the envs."""


class Keeper:
    def __init__(
        self,
        setup: Setup,
        journal: Journal | None,
        folder: RunFolder,
        logs: Logs,
        rows: list[Row],
        saved: bool,
    ) -> None:
        self._state, self._journal = setup.state, journal
        self._folder, self._logs, self._rows = folder, logs, rows
        self._conditions = conditions_of(setup.config) | setup.fingerprints
        self._frozen = setup.state.agent.network.untrained(frozen=True)
        self._last = self._now()
        self._written = self._last if saved else None
        self._gap = FIRST_GAP_SECONDS
        self._saved_at = self._heard_at = time.monotonic()

    def __call__(self, update: Update) -> None:
        with signals_deferred():
            if self._journal is not None:
                self._journal.add(update.samples, update.rewards)
            moment = self._now()
            if update.row is not None:
                self._logs.append(update.row)
            self._last = moment
            now = time.monotonic()
            next_chance, self._heard_at = 2 * now - self._heard_at, now
            if next_chance - self._saved_at >= self._gap:
                self.save()
                self._saved_at = self._heard_at = time.monotonic()
                self._gap = min(2 * self._gap, GAP_SECONDS)
        if self._journal is not None:
            self._journal.shorten()

    def save(self) -> None:
        """The checkpoint comes first, since the policies can be made again from it."""
        self._folder.require_contents()
        self.checkpoint()
        last, policy = self._last, self._stored(self._last.weights)
        self._folder.write(lambda path: write_stored(policy, path / POLICY))
        best = policy if last.best is None else self._stored(last.best.weights)
        self._folder.write(lambda path: write_stored(best, path / BEST))

    def rescue(self) -> None:
        """Save the whole run in a new folder, since its own is gone."""
        lost = self._folder.name
        self._folder.replace()
        self._written = None
        self.save()
        logging.getLogger("upslope").warning(
            "%s is gone, so the run is saved in %s.", lost, self._folder.name
        )

    def checkpoint(self) -> None:
        last, step = self._last, self._last.state["step"]
        self._logs.sync(row for row in self._rows if row["step"] <= step)
        if last is not self._written:
            training = {
                "conditions": self._conditions,
                # Without the envs, the episodes that REINFORCE's steps wait for will never end.
                "state": last.state if last.page else last.state | {"pending": None},
                "generators": last.generators,
                "journal": last.page and last.page.stored(),
                "envs": last.envs,
            }
            agent = self._stored(last.weights)
            self._folder.write(
                lambda path: write_checkpoint(path / CHECKPOINTS, step, agent, training)
            )
        self._written, self._folder.step = last, step

    def _now(self) -> Moment:
        state, page = self._state, self._journal.page() if self._journal else None
        # The journal's replay repeats the envs' draws. Only a user's network can make others.
        generators = global_states() if state.agent.make_network else None
        buffers = state.agent.network.untrained(frozen=False) if state.agent.make_network else {}
        envs = self._journal.part if self._journal and not page else None
        return Moment(state.weights, buffers, state.best, state.save(), generators, page, envs)

    def _stored(self, weights: Weights) -> StoredAgent:
        return store_copy(self._state.agent, weights, self._frozen | self._last.buffers)


@contextmanager
def keeping(
    setup: Setup, journal: Journal | None, folder: RunFolder, rows: list[Row], *, saved: bool
) -> Iterator[Keeper]:
    """`saved` says that the run starts from a checkpoint, which is left as it is. The caller adds
    each new row to `rows` before the keeper hears of it."""
    folder.settle(setup.config)
    with open_logs(folder, rows) as logs:
        keeper = Keeper(setup, journal, folder, logs, rows, saved)
        try:
            keeper.checkpoint()
            yield keeper
        finally:
            with signals_deferred():
                try:
                    keeper.save()
                except FolderGoneError:
                    keeper.rescue()


def conditions_of(config: RunConfig) -> dict[str, Any]:
    """What has to stay the same for a resumed run to take the same path."""
    settings = {**config.flat(), "hidden": list(config.algorithm.hidden)}
    settings["env_options"] = stored(config.env_options)
    for name in "steps", "env", "network", "init":
        settings.pop(name, None)
    return {**settings, **versions(), "the thread count": torch.get_num_threads()}
