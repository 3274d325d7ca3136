"""A study's unit of work, which is to train and score one policy, and how a process does it.

The process knows nothing of Optuna or of its database. It reports its score now and then, and is
told whether it is *pruned*: stopped early, because other trials did better by then.
"""

import gc
import time
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from upslope.errors import describe, log
from upslope.parallel.jobs import Ask
from upslope.parallel.processes import ran_out_of_memory
from upslope.signals import raise_pending_signal

_TRAINER = "upslope.run.trainer"
LIBRARIES = (_TRAINER, "torch")
"""Modules that are slow to import, and safe to fork once they are imported."""


class Job(NamedTuple):
    """One run to train and score."""

    settings: dict[str, Any]
    """The values of the settings that the study varies."""
    seed: int
    episode_set: int
    """Jobs with the same number are scored on the same episodes."""
    may_prune: bool = False


class Result(NamedTuple):
    """What came of a job."""

    score: float | None
    """Higher is better. For a pruned job it is the last one, and for one that failed, None."""
    seconds: float
    error: str | None = None
    pruned: bool = False


class TrialProgress(NamedTuple):
    """A job's score after a stage of its training. The answer is whether to prune the job."""

    stage: int
    score: float


class Mishap(NamedTuple):
    """A failure that the job's settings may not have caused."""

    error: str
    died: bool
    lacked_memory: bool


Report = Callable[[int, float], None]
"""Takes a stage and the score so far. It raises an exception if the job is pruned."""

Objective = Callable[[Job, Report], float]
"""Does a job, and returns its score."""


class _PrunedError(Exception):
    """Unwinds the objective of a job that is pruned."""


def run_objective(objective: Objective, job: Job, should_prune: Ask) -> Result | Mishap:
    """Call the objective on the job, and describe how that went.

    An exception in the objective gives a `Result` with an error. A lack of memory gives a `Mishap`
    instead, since other jobs may have caused it. `should_prune` sends the job's progress to the
    process that runs the study, and returns its answer.
    """
    _silence()
    started = time.perf_counter()
    last_score = None

    def report(stage: int, score: float) -> None:
        nonlocal last_score
        last_score = score
        if should_prune(TrialProgress(stage, score)):
            raise _PrunedError

    try:
        score = objective(job, report)
    except _PrunedError:
        return Result(last_score, time.perf_counter() - started, pruned=True)
    except Exception as error:
        raise_pending_signal()  # If a signal caused the error, stop, and do not blame the job.
        cause = f"{describe(error):.1000}"
        if ran_out_of_memory(error):
            return Mishap(cause, died=False, lacked_memory=True)
        return Result(None, time.perf_counter() - started, error=cause)
    return Result(score, time.perf_counter() - started)


def preload(libraries: Sequence[str]) -> None:
    """Load what every job would load, so that each fork of this process starts with it."""
    _silence()
    for name in libraries:
        import_module(name)
    if _TRAINER in libraries:
        from upslope.api import train

        # Numba loads each kernel at its first call, so a tiny run loads them for all the jobs.
        train("CartPole-v1", steps=1, device="cpu")
    # The garbage collector writes to the objects that it visits, which would make each fork copy
    # the memory that it shares with this process. Frozen objects are not visited.
    gc.freeze()


def _silence() -> None:
    """Turn warnings and the log off. Poor settings earn warnings, and trying them is the point."""
    warnings.simplefilter("ignore")
    log.disabled = True
