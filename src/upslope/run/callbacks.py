"""What happens after each update: warnings, the best policy, checkpoints and `on_update`."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from upslope.algorithm.loop import Update
from upslope.algorithm.state import Best, State
from upslope.config.algorithms import A3C, name_of
from upslope.config.run import EvalConfig
from upslope.envs.compiled.env import compiled_copies
from upslope.envs.lookup import find_env
from upslope.errors import Error, describe, log
from upslope.evaluation import play
from upslope.report.learning import summarized
from upslope.report.pages import write_report
from upslope.report.progress import notebook_progress
from upslope.run.action_log import ActionLog
from upslope.run.baseline import FirstEpisodes, first_episodes, random_play
from upslope.run.checkpointer import checkpointing
from upslope.run.divergence import finite_snapshot
from upslope.run.resume import SavedRun, fingerprints_so_far, prepare_folder, restore_envs
from upslope.run.setup import Setup
from upslope.run.training_warnings import TrainingWarnings
from upslope.signals import raise_pending_signal
from upslope.storage.folder import BEST, RunFolder
from upslope.storage.logs import Ending, Row, Status, fair_sample, write_status
from upslope.text import counted

Callback = Callable[[Update], object]
"""It returns False to stop the run."""
OnUpdate = Callable[[Row], object]

_EVALUATION_SEED = 2**30
"""A training env's first seed is below this."""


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
        [TrainingWarnings(setup), FirstEpisodes(state)] if setup.ranks.first else []
    )
    if config.eval_every and setup.ranks.first:
        callbacks.append(BestByEvaluation(setup))
    elif folder is not None:
        callbacks.append(BestByRecentReturn(setup))
    callbacks.append(_with_rows(rows.append))

    can_replay = folder is not None and not config.ranks and not isinstance(config.algorithm, A3C)
    action_log = ActionLog(setup.envs, state) if can_replay else None
    if saved is not None and state.step < config.steps:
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
        yield callbacks + [_with_rows(reader) for reader in readers if reader is not None]
    if folder is not None and (best := state.best) is not None:
        measure = "evaluation" if config.eval_every else "recent return"
        found = f"The best {measure} was {best.score:,.4g}, at step {best.step:,}."
        log.info("%s That policy is %s.", found, folder.name / BEST)


class BestByRecentReturn:
    """Keeps the best policy so far, since a policy can collapse late."""

    def __init__(self, setup: Setup) -> None:
        self._state = setup.state
        self._enough = fair_sample(setup.envs.count)
        self._count = setup.state.episodes
        self._acting = setup.state.step, setup.state.snapshot

    def __call__(self, update: Update) -> None:
        """The return is credited to the weights from before this update, which earned it."""
        state, count = self._state, self._state.episodes
        if update.metrics is not None and count > self._count and count >= self._enough:
            _offer(state, Best(update.metrics["return"], *self._acting))
        self._count, self._acting = count, (state.step, state.snapshot)


class BestByEvaluation:
    """Keeps the policy that evaluates best, and adds `eval_return` to each row."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._eval_config = EvalConfig(episodes=setup.config.eval_episodes, seed=_EVALUATION_SEED)

    def __call__(self, update: Update) -> None:
        setup, config, state = self._setup, self._setup.config, self._setup.state
        if update.metrics is None:
            return
        update.metrics["eval_return"] = None
        last = state.notes.get("evaluated_at", 0)
        if (
            state.step // config.eval_every > last // config.eval_every
            or state.step >= config.steps > last
        ):
            preprocessing = state.agent.origin.preprocessing
            source = find_env(
                setup.env, setup.env_options, preprocessing, scoring=True, wrappers=setup.wrappers
            )
            score = play(state.agent, source, self._eval_config, deterministic=True).mean
            update.metrics["eval_return"], state.notes["evaluated_at"] = score, state.step
            _offer(state, Best(score, state.step, state.snapshot))


def _offer(state: State, candidate: Best) -> None:
    """Of two that score the same, the later has learned more."""
    if state.best is None or candidate.score >= state.best.score:
        state.best = candidate


@contextmanager
def _reporting(setup: Setup, folder: RunFolder) -> Iterator[Callback]:
    """Keeps `status.json` up to date, and writes the report however the run ends."""
    state, envs, noted = setup.state, setup.envs, None
    baseline = None

    def note(ending: Ending | None = None, error: str | None = None) -> None:
        status = Status(
            env=envs.label,
            spaces=f"{envs.observation_space!s:.300} → {envs.action_space!s:.300}",
            ending=ending,
            error=error,
            warnings=list(state.warnings.values()),
            last_episodes=summarized([total for total, _ in state.recent]) if ending else None,
            random_play=baseline,
            first_episodes=first_episodes(state),
        )
        folder.write(lambda path: write_status(path, status))

    def callback(_: object) -> None:
        nonlocal noted
        if noted != len(state.warnings):
            noted = len(state.warnings)
            note()

    failure = None
    try:
        yield callback
        baseline = random_play(setup)
    except Exception as error:
        failure = describe(error)
        raise
    finally:
        reached: Ending = "finished" if (folder.step or 0) >= setup.config.steps else "stopped"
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
    means = [sum(column) / len(column) for column in zip(*state.recent, strict=True)]
    mean_return, mean_length = means or (None, None)
    row = {"step": state.step, "seconds": state.seconds, "return": mean_return}
    row |= {"length": mean_length, "episodes": state.episodes, **metrics}
    if not state.agent.network.critic:
        row |= {"value_loss": None, "explained_variance": None}
    return row


def _opening_line(setup: Setup, folder: RunFolder) -> str:
    config, step = setup.config, setup.state.step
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
