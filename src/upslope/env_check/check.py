"""Implements `upslope.check`: starts the worker process, and keeps it to its time."""

import linecache
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from upslope.config.algorithms import Auto
from upslope.config.run import RunConfig, Wrapper, read_wrappers
from upslope.doctor.examination import require_seconds
from upslope.env_check.messages import Failure, Received, Request
from upslope.env_check.report import EnvReport, make_report
from upslope.env_check.worker import examine, kill_children
from upslope.envs.lookup import EnvLike, find_env, register, registrations, require_secrets
from upslope.errors import InputError, ending
from upslope.parallel.processes import DiedError, Parent, running_workers
from upslope.portable.wording import counted

_GRACE_SECONDS = 2.0
"""The worker is killed once it is this far past the time limit."""


def check(
    env: EnvLike,
    *,
    env_options: Mapping[str, Any] | None = None,
    wrappers: Sequence[Wrapper] = (),
    seconds: float = 30,
    train: bool = True,
) -> EnvReport:
    """Experiment on an env, and name what keeps an agent from learning it. Nothing is written.

    Args:
        env: As for `train`.
        env_options: Keyword arguments for the env.
        wrappers: Classes or functions that wrap the env, or their names, applied in order.
        seconds: The time limit.
        train: Whether to also train an agent briefly, and compare it with random play.

    Returns:
        A report like that of `diagnose`, with `scores` too.
    """
    require_seconds(seconds)
    if not isinstance(train, bool):
        raise InputError(f"train should be True or False, and not {train!r}.")
    config = RunConfig.model_validate({"algorithm": Auto(), "env_options": env_options or {}})
    options = config.env_options
    require_secrets(options)
    if not isinstance(env, str):
        find_env(env, options)  # This refuses an instance, before any attempt to pickle it.
    request = Request(env, options, read_wrappers(wrappers), float(seconds), train)
    return make_report(request, _run_worker(request))


def _run_worker(request: Request) -> Received:
    """Examine the env in a new process, and return what that sent before it ended or was killed.

    Raises `InputError` for an env that `train` would refuse.
    """
    # The worker needs the Gymnasium ids and the notebook cells that only this process knows.
    pickled_specs = {}
    if isinstance(request.env, str):
        pickled_specs = registrations()
    cells = _notebook_cells()

    def work(_rank: int, parent: Parent) -> None:
        sys.dont_write_bytecode = True  # `check` writes nothing, not even a `__pycache__`.
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
        linecache.cache.update(cells)
        register(pickled_specs)
        parent.ready()
        try:
            examine(request, parent.send)
        except InputError as error:
            parent.send(error)  # It is raised again in the main process.
        except Exception as error:
            parent.send(Failure(f"The check failed, through no fault of the env's: {error!r}"))

    received = Received()
    with running_workers(work, 1, may_fork=True) as workers:
        process = workers.processes[0]
        try:
            for message in workers.messages(request.seconds + _GRACE_SECONDS):
                received.add(message)
        except TimeoutError:
            kill_children(process.pid)
            process.kill()
            limit = counted(request.seconds, "second")
            received.failure = f"The env hangs, or needs more than {limit}. The check was stopped."
        except DiedError:
            received.failure = f"The env's process {ending(process.exitcode)}."
    return received


def _notebook_cells() -> dict[str, Any]:
    """Return the entries of `linecache` for source that is in no file, such as a notebook's cell.

    An entry is `(size, time of modification, lines, name)`, and these have None for the time.
    """
    cells = {}
    for name, entry in linecache.cache.items():
        # An entry whose source is not loaded yet has only one item, a function that loads it.
        if len(entry) > 1 and entry[1] is None:
            cells[name] = entry
    return cells
