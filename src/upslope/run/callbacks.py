"""What happens after each update: warnings, the best policy, checkpoints and `on_update`.

A *row* is one update's metrics, as a dict.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from upslope.algorithm.loop import Update
from upslope.algorithm.state import State
from upslope.checkpoint.action_log import ActionLog
from upslope.checkpoint.checkpointer import checkpointing
from upslope.checkpoint.code_changes import fingerprints_so_far
from upslope.checkpoint.conditions import conditions_of
from upslope.checkpoint.saved_run import SavedRun, prepare_folder
from upslope.config.algorithms import A3C
from upslope.envs.calls import CallEnvs
from upslope.errors import log
from upslope.report.progress import notebook_progress
from upslope.run.announcements import announce_best, announce_start
from upslope.run.divergence import finite_snapshot
from upslope.run.goal import BestKeeper, Evaluator, episode_means, has_finished
from upslope.run.resume import restore_envs
from upslope.run.scores import SampleNotes
from upslope.run.setup import Setup
from upslope.run.status import reporting
from upslope.run.steering import Steering, is_steered
from upslope.run.training_warnings import TrainingWarnings
from upslope.run.unseen_changes import UnseenChanges
from upslope.signals import raise_pending_signal
from upslope.storage.folder import RunFolder
from upslope.storage.logs import Row

Callback = Callable[[Update], object]
"""It is called after each update, and returns False to stop the run."""

OnUpdate = Callable[..., object]
"""Like a `Callback`, but it gets the update's row and, if it has such a parameter, `training`."""


def run_updates(setup: Setup, updates: Iterator[Update], callbacks: Sequence[Callback]) -> None:
    """Pass each update to the callbacks, until one of them, on any rank, says to stop."""
    state = setup.state
    started = time.perf_counter() - state.seconds  # A resumed run's clock goes on from before.
    for update in updates:
        state.snapshot = finite_snapshot(state, setup.envs.label)
        state.seconds = time.perf_counter() - started
        if update.metrics is not None:
            update = update._replace(metrics=_whole_row(state, update.metrics))
        should_stop = False
        for callback in callbacks:
            answer = callback(update)
            # Only an explicit False stops the run. Most callbacks return None.
            if answer is False or answer is np.False_:
                should_stop = True
        raise_pending_signal()
        if any(setup.ranks.gather(should_stop)):
            return


def _whole_row(state: State, loop_metrics: Row) -> Row:
    """Put the run's counts and the means over its recent episodes before the loop's own metrics."""
    row: Row = {
        "step": state.step,
        "seconds": state.seconds,
        **episode_means(state.recent, state.info_keys),
        "episodes": state.episodes,
        **loop_metrics,
    }
    if not state.agent.network.architecture.critic:
        row["value_loss"] = None
        row["explained_variance"] = None
    return row


@contextmanager
def callbacks_for(
    setup: Setup,
    folder: RunFolder | None,
    saved: SavedRun | None,
    rows: list[Row],
    on_update: OnUpdate | None,
    call_envs: CallEnvs,
) -> Iterator[list[Callback]]:
    """Yield a run's callbacks, in order. One of them appends each new row to `rows`.

    On entry, the envs of a `saved` run are restored. On exit, a run with a `folder` is saved there.
    """
    if folder is not None:
        announce_start(setup, folder)
    callbacks = _judging_callbacks(setup, has_folder=folder is not None)
    callbacks.append(_passing_rows_to(rows.append))
    # Steering comes before the checkpoint, which has to hold what it has set and called.
    steers = is_steered(on_update)
    if any(setup.ranks.gather(steers)):
        callbacks.append(Steering(setup, on_update if steers else None, call_envs))
    elif (setup.state.last_calls or setup.state.changed_settings) and not has_finished(setup):
        log.warning(
            "The run was steered by on_update. Without it, what it last set stays as it is."
        )

    action_log = None
    if folder is not None and _can_replay_envs(setup):
        action_log = ActionLog(setup.envs, setup.state)
    if saved is not None and not has_finished(setup):
        restore_envs(setup, saved, action_log, call_envs)

    with ExitStack() as stack:
        if folder is not None:
            callbacks += stack.enter_context(_saving(setup, folder, saved, action_log, rows))
        show_progress = stack.enter_context(notebook_progress(setup.config.steps))
        if show_progress is not None:
            callbacks.append(_passing_rows_to(show_progress))
        if on_update is not None and not steers:
            callbacks.append(_passing_rows_to(on_update))
        if on_update is not None:
            callbacks.append(UnseenChanges(setup))
        yield callbacks
    if folder is not None:
        announce_best(setup, folder)


def _judging_callbacks(setup: Setup, has_folder: bool) -> list[Callback]:
    """Return the callbacks that judge how the run is doing. Only the first rank has any."""
    if not setup.ranks.is_first:
        return []
    callbacks: list[Callback] = [TrainingWarnings(setup), SampleNotes(setup.state)]
    if setup.config.eval_every:
        callbacks.append(Evaluator(setup))
    if has_folder or setup.config.stop_at is not None:
        callbacks.append(BestKeeper(setup))
    return callbacks


def _can_replay_envs(setup: Setup) -> bool:
    """Say whether a resume can restore the envs by replaying one log of all the run's actions.

    It cannot under `torchrun` or with A3C, where several processes each act in envs of their own.
    """
    return not setup.config.ranks and not isinstance(setup.config.algorithm, A3C)


@contextmanager
def _saving(
    setup: Setup,
    folder: RunFolder,
    saved: SavedRun | None,
    action_log: ActionLog | None,
    rows: list[Row],
) -> Iterator[list[Callback]]:
    """Yield the callbacks that write the run folder. On exit, save the run and then its report."""
    prepare_folder(folder, saved)
    folder.fingerprints = fingerprints_so_far(saved, setup.config, setup.fingerprints, folder)
    conditions = conditions_of(setup.config, setup.state.agent, setup.threads) | setup.fingerprints
    has_checkpoint = saved is not None and saved.checkpoint is not None
    with reporting(setup, folder) as status_keeper:
        folder.settle(setup.config)  # Writes the settings file, with every `auto` resolved.
        with checkpointing(
            setup.state, conditions, action_log, folder, rows, has_checkpoint=has_checkpoint
        ) as checkpointer:
            yield [status_keeper, checkpointer]


def _passing_rows_to(reader: Callable[[Row], object]) -> Callback:
    """Return a callback that gives the reader its own copy of each row."""

    def callback(update: Update) -> object:
        if update.metrics is None:
            return None
        return reader(dict(update.metrics))

    return callback
