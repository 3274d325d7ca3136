"""Runs the env rules on a copy of the script's own env, in a forked process.

The env's state is saved before its first reset. Once the script has shown how it calls `step`, the
process forks, and the child puts that state back and experiments. The script's env is only read.

The modules that do the rest need NumPy, so they are imported only once the script has an env.
"""

from __future__ import annotations

import inspect
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...portable.attributes import attributes_of
from ...portable.env_conventions import layers_of
from .events import Asides, EnvDescription
from .recording import Recording, current, is_users
from .settings import SETTINGS

if TYPE_CHECKING:
    from .watched_env import WatchedEnv

RESULTS = "experiments.jsonl"
"""The file that the forked process writes. Each line has a rule's name, or * for all the other
rules, and its result. An empty list on the last line says that the experiments have ended."""

_ENOUGH_STEPS = 200
_ENOUGH_STEPS_ONCE_LEARNING = 10
"""A script that has begun to learn may be stopped before it has taken more."""
_MAX_ENVS = 4


class EnvCopies:
    """Watches the script's first few envs, and forks for the first that has taken enough steps."""

    def __init__(self) -> None:
        self._watched_by_id: dict[int, WatchedEnv | None] = {}
        """None for an env that has none of the user's code."""
        self._is_done = not SETTINGS.experiment_seconds

    def before_reset(self, env: Any, args: Any, kwargs: Any) -> None:
        """Start to watch a new env. For a known one, note which attributes the script has set."""
        if watched := self._watched(env):
            watched.note_changes_by_script()
        is_new = id(env) not in self._watched_by_id
        if self._is_done or not is_new or len(self._watched_by_id) >= _MAX_ENVS:
            return

        layers = layers_of(env)
        if any(_users_file_of(type(layer)) for layer in layers):
            from .watched_env import WatchedEnv

            self._watched_by_id[id(env)] = WatchedEnv(env, args, kwargs)
        else:
            self._watched_by_id[id(env)] = None
        unwrapped_env = layers[-1]
        # `Asides` is the event for facts about the run as a whole.
        current().add(Asides(env=_description(unwrapped_env)))

    def before_step(self, recording: Recording, env: Any, args: Any, kwargs: Any) -> None:
        """Note how the script calls `step`. After enough calls, start the experiments."""
        watched = self._watched(env)
        if watched is None:
            return
        watched.note_changes_by_script()
        watched.note_step(args, kwargs)
        has_begun_to_learn = recording.attempts > 0
        enough_steps = _ENOUGH_STEPS_ONCE_LEARNING if has_begun_to_learn else _ENOUGH_STEPS
        if len(watched.actions) >= enough_steps:
            self._is_done = True
            _fork_and_experiment(watched)

    def after_call(self, env: Any, result: Any) -> None:
        """Note what `reset` or `step` returned, and the state in which it left the env."""
        if watched := self._watched(env):
            watched.note_result(result)

    def _watched(self, env: Any) -> WatchedEnv | None:
        if self._is_done:
            return None
        return self._watched_by_id.get(id(env))


def _users_file_of(cls: type) -> str | None:
    """Return the first file of the user's in which a class, or one of its bases, has a method."""
    for base in cls.__mro__:
        for member in vars(base).values():
            if not inspect.isfunction(member):
                continue
            file: str = inspect.unwrap(member).__code__.co_filename
            if is_users(file):
                return file
    return None


def _description(env: Any) -> EnvDescription:
    """Describe an unwrapped env, so that the report can say how to give it to `upslope check`."""
    arguments = []
    if constructor := getattr(type(env).__init__, "__code__", None):
        arguments = list(constructor.co_varnames[1 : constructor.co_argcount])  # After `self`.
    return EnvDescription(
        id=getattr(attributes_of(env).get("spec"), "id", None),
        file=_users_file_of(type(env)),
        class_name=type(env).__qualname__,
        arguments=arguments,
        has_spaces=hasattr(env, "observation_space") and hasattr(env, "action_space"),
    )


def _fork_and_experiment(watched: WatchedEnv) -> None:
    """Start the experiments in a copy of this process, and return without waiting for them.

    It forks twice, so that the script has no child that it did not start. If the script has several
    workers, only the one that creates the file of results goes on.
    """
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
        results_descriptor = os.open(Path(SETTINGS.traces, RESULTS), flags)
    except FileExistsError:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of forking a process that has threads.
        child_pid = os.fork()
    if child_pid:  # This is the script's process. Its child ends as soon as it has forked again.
        os.close(results_descriptor)
        with suppress(ChildProcessError):
            os.waitpid(child_pid, 0)
        return
    try:
        is_grandchild = os.fork() == 0
        if is_grandchild:
            # The experiments add no events to the trace, and their torch calls are not recorded.
            current().is_finished = True
            current().pauses = 1
            from .forked_experiments import run_experiments

            run_experiments(watched, results_descriptor)
    finally:
        os._exit(0)
