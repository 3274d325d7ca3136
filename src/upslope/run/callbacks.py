"""What happens after each update: warnings, the best policy, checkpoints and `on_update`."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from upslope.algorithm.loop import Update
from upslope.algorithm.state import State
from upslope.config.algorithms import A3C, name_of
from upslope.envs.compiled.env import compiled_copies
from upslope.envs.options import OptionWatch
from upslope.errors import Error, describe, log
from upslope.report.pages import write_report
from upslope.report.progress import notebook_progress
from upslope.run.action_log import ActionLog
from upslope.run.baseline import (
    SampleNotes,
    final_scores,
    first_episodes,
    last_episodes,
)
from upslope.run.checkpointer import checkpointing
from upslope.run.divergence import finite_snapshot
from upslope.run.goal import BestKeeper, Evaluator, episode_means, has_finished, has_reached_goal
from upslope.run.isolation import EnvCode, SteeringWatch
from upslope.run.resume import SavedRun, fingerprints_so_far, prepare_folder, restore_envs
from upslope.run.setup import Setup
from upslope.run.training_warnings import TrainingWarnings
from upslope.signals import raise_pending_signal
from upslope.storage.folder import BEST, SETTINGS, RunFolder
from upslope.storage.logs import Ending, Returns, Row, Status, write_status
from upslope.text import counted

Callback = Callable[[Update], object]
"""It returns False to stop the run."""
OnUpdate = Callable[[Row], object]


def run_updates(setup: Setup, updates: Iterator[Update], callbacks: Sequence[Callback]) -> None:
    """Pass each update to the callbacks, until one of them, on any rank, says to stop."""
    state = setup.state
    started = time.perf_counter() - state.seconds
    for update in updates:
        state.snapshot = finite_snapshot(state, setup.envs.label)
        state.seconds = time.perf_counter() - started
        if update.metrics is not None:
            update = update._replace(metrics=_row(state, update.metrics))
        answers = [callback(update) for callback in callbacks]
        raise_pending_signal()
        stop = any(answer is False or answer is np.False_ for answer in answers)
        if any(setup.ranks.gather(stop)):
            return


@contextmanager
def callbacks_for(
    setup: Setup,
    folder: RunFolder | None,
    saved: SavedRun | None,
    rows: list[Row],
    on_update: OnUpdate | None,
) -> Iterator[list[Callback]]:
    """A run's callbacks, in order. One of them appends each row of metrics to `rows`."""
    config, state = setup.config, setup.state
    if folder is not None:
        log.info("%s", _opening_line(setup, folder))
    callbacks: list[Callback] = (
        [TrainingWarnings(setup), SampleNotes(state)] if setup.ranks.first else []
    )
    if config.eval_every and setup.ranks.first:
        callbacks.append(Evaluator(setup))
    if folder is not None or (config.stop_at is not None and setup.ranks.first):
        callbacks.append(BestKeeper(setup))
    callbacks.append(_with_rows(rows.append))

    can_replay = folder is not None and not config.ranks and not isinstance(config.algorithm, A3C)
    action_log = ActionLog(setup.envs, state) if can_replay else None
    if saved is not None and not has_finished(setup):
        restore_envs(setup, saved, action_log)
    with ExitStack() as stack:
        if folder is not None:
            prepare_folder(folder, saved)
            folder.fingerprints = fingerprints_so_far(setup, saved, folder)
            resumed = saved is not None and saved.checkpoint is not None
            # They exit in reverse, so the run is saved before its report is written.
            callbacks += (
                stack.enter_context(_reporting(setup, folder)),
                stack.enter_context(checkpointing(setup, action_log, folder, rows, saved=resumed)),
            )
        readers = stack.enter_context(notebook_progress(config.steps)), on_update
        callbacks += [_with_rows(reader) for reader in readers if reader is not None]
        if on_update is not None:
            callbacks.append(OptionWatch(setup.recipe.options))
            if config.algorithm.env_workers or isinstance(config.algorithm, A3C):
                code = EnvCode(setup.source, setup.recipe.wrappers)
                callbacks.append(SteeringWatch(code, setup.recipe.options))
        yield callbacks
    if folder is not None and (line := _closing_line(setup, folder)):
        log.info("%s", line)


def _closing_line(setup: Setup, folder: RunFolder) -> str | None:
    config, best = setup.config, setup.state.best
    if best is None:
        if not config.has_goal:
            return None
        return (
            f"Too few episodes gave {config.goal.name} to judge by, so {BEST} is the last policy."
        )
    goal = config.goal
    measure = {"return": "recent return", "eval_return": "evaluation"}.get(goal.key, goal.key)
    found = f"The best {measure} was {goal.sign * best.score:,.4g}"
    if goal.stop_at is not None:
        verb = "reaches" if has_reached_goal(setup) else "falls short of"
        found += f", which {verb} stop_at = {goal.stop_at:g}"
    return f"{found}. That policy, from step {best.step:,}, is {folder.name / BEST}."


@contextmanager
def _reporting(setup: Setup, folder: RunFolder) -> Iterator[Callback]:
    """Keeps `status.json` up to date, and writes the report however the run ends."""
    state, envs, noted = setup.state, setup.envs, None
    scores: dict[str, Returns | None] = {}

    def note(ending: Ending | None = None, error: str | None = None) -> None:
        status = Status(
            env=envs.label,
            spaces=f"{envs.observation_space!s:.300} → {envs.action_space!s:.300}",
            ending=ending,
            error=error,
            warnings=list(state.warnings.values()),
            last_episodes=last_episodes(state) if ending else None,
            first_episodes=first_episodes(state),
        )
        folder.write(lambda path: write_status(path, status.model_copy(update=scores)))

    def callback(_: object) -> None:
        nonlocal noted
        if noted != len(state.warnings):
            noted = len(state.warnings)
            note()

    failure = None
    try:
        yield callback
        scores = final_scores(setup)
    except Exception as error:
        failure = describe(error)
        raise
    finally:
        is_saved = folder.step == state.step
        reached: Ending = "finished" if is_saved and has_finished(setup) else "stopped"
        try:
            if folder.step is not None:
                note("failed" if failure else reached, failure)
                folder.write(write_report)
        except (Error, OSError) as error:
            if failure is None:  # Otherwise, a full disk say, the run's own error tells it all.
                warnings.warn(f"The run is saved, but has no report: {error}", stacklevel=1)


def _with_rows(reader: OnUpdate) -> Callback:
    return lambda update: update.metrics and reader(dict(update.metrics))


def _row(state: State, metrics: Row) -> Row:
    row: Row = {"step": state.step, "seconds": state.seconds}
    row |= {**episode_means(state.recent, state.info_keys), "episodes": state.episodes, **metrics}
    if not state.agent.network.critic:
        row |= {"value_loss": None, "explained_variance": None}
    return row


def _opening_line(setup: Setup, folder: RunFolder) -> str:
    config, step = setup.config, setup.state.step
    if has_reached_goal(setup):
        return (
            f"{folder.name} has reached stop_at = {config.stop_at:g}. To go further, change or "
            f"remove that line in {folder.name / SETTINGS}."
        )
    if step >= config.steps:
        return f"{folder.name} has finished. To extend it, give a new total with --steps."
    if step > 0:
        return f"Resuming {folder.name} from step {step:,} of {config.steps:,}"
    counts = {"rank": config.ranks or 0, "env worker": int(config.algorithm.env_workers)}
    where = "" if config.device == "cpu" else f" on {config.device}"
    if config.backend == "fused" and compiled_copies(setup.envs):
        where += " and compiled rollouts"
    where += "".join(f", {counted(count, name)}" for name, count in counts.items() if count)
    return (
        f"Training {name_of(config.algorithm).upper()} on {setup.envs.label} with the "
        f"{config.backend} learner{where}, into {folder.name}"
    )
