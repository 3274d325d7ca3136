"""The callback that writes the run folder.

After each update it copies the run's state, which is cheap, and every so often it writes that copy
out. However the run ends, it writes the last copy and not the live state, which an error or a
signal may have left half updated.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from upslope.algorithm.loop import Update
from upslope.algorithm.state import ScoredPolicy, State
from upslope.arrays import Array
from upslope.checkpoint.action_log import ActionLog, Position
from upslope.checkpoint.conditions import Conditions
from upslope.checkpoint.stored_state import Stored, store_state
from upslope.envs.random_state import global_states
from upslope.errors import log
from upslope.files import FolderGoneError
from upslope.policy.file import StoredAgent, store_snapshot, write_stored
from upslope.policy.model import AgentSnapshot
from upslope.signals import signals_deferred
from upslope.storage.checkpoints import write_checkpoint
from upslope.storage.folder import BEST, CHECKPOINTS, POLICY, RunFolder
from upslope.storage.logs import Logs, Row, open_logs

FIRST_GAP_SECONDS = 1.0
GAP_SECONDS = 30.0
"""The time between checkpoints doubles from the first to this."""


class SavePoint(NamedTuple):
    """A copy of the run, just after an update. All of it is in the CPU's memory."""

    step: int
    snapshot: AgentSnapshot
    buffers: dict[str, Array]
    """What a user's network changes without gradients, such as a batch norm's statistics."""
    best: ScoredPolicy | None
    state: Stored
    generators: list[Any] | None
    """The states of the global generators, if the network is the user's own."""
    position: Position | None
    """None if the envs cannot be replayed to this point."""
    envs: Any
    """Without a position in the action log, what could be saved of the envs."""


class Checkpointer:
    """Logs each update's metrics, and now and then saves a checkpoint and the two policy files."""

    def __init__(
        self,
        state: State,
        conditions: Conditions,
        action_log: ActionLog | None,
        folder: RunFolder,
        logs: Logs,
        rows: list[Row],
        has_checkpoint: bool,
    ) -> None:
        self._state = state
        self._conditions = conditions
        self._action_log = action_log
        self._folder = folder
        self._logs = logs
        self._rows = rows
        self._frozen_weights = state.agent.network.untrained(frozen=True)
        self._latest = self._copy_run()
        self._written = self._latest if has_checkpoint else None
        """The copy of the run that the newest checkpoint holds."""
        self._gap = FIRST_GAP_SECONDS
        self._saved_at = time.monotonic()
        self._called_at = self._saved_at

    def __call__(self, update: Update) -> None:
        """Copy the run as this update has left it, and save that copy if it is time to."""
        with signals_deferred():
            if self._action_log is not None:
                self._action_log.add(update.statistics.actions, update.statistics.rewards)
                if self._state.new_calls:
                    self._action_log.add_calls(self._state.new_calls)
            point = self._copy_run()
            if update.metrics is not None:
                self._logs.append(update.metrics)
            self._latest = point  # Only now, so that no checkpoint is ahead of the metrics.
            self._save_if_due()
        if self._action_log is not None:
            self._action_log.save_envs_if_due()

    def save(self) -> None:
        """Write the checkpoint, and then the files of the last and the best policy.

        The checkpoint goes first, since both policy files can be made again from it.
        """
        self._folder.require_contents()
        self.checkpoint()
        policy = self._stored_agent(self._latest.snapshot)
        self._folder.write(lambda path: write_stored(policy, path / POLICY))
        best = policy
        if self._latest.best is not None:
            best = self._stored_agent(self._latest.best.snapshot)
        self._folder.write(lambda path: write_stored(best, path / BEST))

    def rescue(self) -> None:
        """Save the whole run in a new folder, since its own is gone."""
        lost_name = self._folder.name
        self._folder.replace()
        self._written = None
        self.save()
        log.warning("%s is gone, so the run is saved in %s.", lost_name, self._folder.name)

    def checkpoint(self) -> None:
        """Flush the metrics, and write the latest copy as a checkpoint unless that is done."""
        point = self._latest
        self._logs.sync(row for row in self._rows if row["step"] <= point.step)
        if point is not self._written:
            training = self._stored_training(point)
            agent = self._stored_agent(point.snapshot)
            self._folder.write(
                lambda path: write_checkpoint(path / CHECKPOINTS, point.step, agent, training)
            )
        self._written = point
        self._folder.step = point.step

    def _save_if_due(self) -> None:
        """Save now if the gap between checkpoints will have passed when the next update ends."""
        now = time.monotonic()
        last_update_seconds = now - self._called_at
        next_update_ends_at = now + last_update_seconds
        self._called_at = now
        if next_update_ends_at - self._saved_at < self._gap:
            return
        self.save()
        self._saved_at = time.monotonic()
        self._called_at = self._saved_at
        self._gap = min(2 * self._gap, GAP_SECONDS)

    def _copy_run(self) -> SavePoint:
        """Copy all that a checkpoint needs, so that training can go on to change the original."""
        state = self._state
        position = None
        envs = None
        if self._action_log is not None:
            position = self._action_log.position()
            if position is None:
                envs = self._action_log.partial_state
        generators = None
        buffers = {}
        if state.agent.make_network is not None:
            # Replaying the envs repeats their draws from the global generators. A user's network
            # may draw too, as dropout does, and for that the generators have to be saved.
            generators = global_states()
            buffers = state.agent.network.untrained(frozen=False)
        return SavePoint(
            step=state.step,
            snapshot=state.snapshot,
            buffers=buffers,
            best=state.best,
            state=store_state(state),
            generators=generators,
            position=position,
            envs=envs,
        )

    def _stored_training(self, point: SavePoint) -> Stored:
        """Return all that a checkpoint holds besides the agent. The keys are those of the file."""
        if point.position is None:
            # A resume will have to start new episodes. So drop the steps that lead into the current
            # ones: those that REINFORCE holds back, and those that GePPO reuses.
            state: Stored = point.state | {"pending": None, "earlier": []}
            journal = None
        else:
            state = point.state
            journal = point.position.stored()  # The file's name for the action log.
        return {
            "conditions": self._conditions,
            "state": state,
            "generators": point.generators,
            "journal": journal,
            "envs": point.envs,
        }

    def _stored_agent(self, snapshot: AgentSnapshot) -> StoredAgent:
        """Return the agent as a policy file holds it, with the weights of this snapshot."""
        untrained = self._frozen_weights | self._latest.buffers
        return store_snapshot(self._state.agent, snapshot, untrained)


@contextmanager
def checkpointing(
    state: State,
    conditions: Conditions,
    action_log: ActionLog | None,
    folder: RunFolder,
    rows: list[Row],
    *,
    has_checkpoint: bool,
) -> Iterator[Checkpointer]:
    """Yield the checkpointer, and save the run on exit, however it has ended.

    The caller adds each new row of metrics to `rows` before it calls the checkpointer. If the run
    `has_checkpoint` for the step that it starts from, that one is left as it is.
    """
    with open_logs(folder, rows) as logs:
        checkpointer = Checkpointer(
            state, conditions, action_log, folder, logs, rows, has_checkpoint
        )
        try:
            checkpointer.checkpoint()
            yield checkpointer
        finally:
            with signals_deferred():
                try:
                    checkpointer.save()
                except FolderGoneError:
                    checkpointer.rescue()
