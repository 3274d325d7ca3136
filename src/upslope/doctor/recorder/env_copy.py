"""Runs the env rules on a copy of the script's own env, in a forked process.

The env's state is saved before its first reset. Once the script has shown how it calls `step`, the
process forks, and the child puts that state back and experiments. The script's env is only read.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import json
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from .events import Asides, EnvDescription
from .recording import Recording, current, is_users
from .settings import SETTINGS

RESULTS = "experiments.jsonl"
"""Each line has a rule's name, or * for all the rest, and its result. The last one is empty."""
_ENOUGH_STEPS = 200
_FEWEST_STEPS = 10
"""For a script that learns or ends before it has taken enough."""
_MAX_ENVS = 4
_OUTWARD = "socket.", "subprocess.", "os.system", "os.exec", "os.posix_spawn", "os.fork", "sqlite3."
_FILE_CHANGES = "os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.truncate", "shutil."


class Watched:
    """One env, and the calls that the script has made of it."""

    def __init__(self, env: Any, reset_args: Any, reset_kwargs: Any) -> None:
        from ...env_experiments.snapshot import Snapshot

        self.env, self.snapshot = env, Snapshot(env)
        self.reset_args, self.reset_kwargs = reset_args, reset_kwargs
        self.state_arguments = 0
        self.step_keywords: list[str] = []
        self.actions: list[Any] = []
        self.returned: list[Any] = []
        """What the last call returned, and its parts."""
        self.has_other_arguments = False
        """Whether `step` gets more than an action and the state that the env last returned."""
        self.set_by_script: set[str] = set()
        """The attributes that have changed between two calls."""
        self._values: dict[Any, Any] | None = None

    def note_values(self) -> None:
        from ...env_experiments.variables import find_variables

        if self._values is None:
            found = find_variables(self.env, self.snapshot)
            self._values = {each: None for each in found if not each.is_large()}
        self._values = {each: each.read(last) for each, last in self._values.items()}

    def compare_values(self) -> None:
        values = (self._values or {}).items()
        self.set_by_script |= {each.name for each, last in values if each.read(last) is not last}


class EnvCopies:
    def __init__(self) -> None:
        self._watched: dict[int, Watched | None] = {}
        self._is_done = not SETTINGS.experiment_seconds

    def after_call(self, env: Any, result: Any) -> None:
        watched = None if self._is_done else self._watched.get(id(env))
        if watched:
            watched.returned = [result, *(result[:1] if isinstance(result, tuple) else ())]
        if watched and watched.actions:
            watched.note_values()

    def before_reset(self, env: Any, args: Any, kwargs: Any) -> None:
        watched = None if self._is_done else self._watched.get(id(env))
        if watched:
            watched.compare_values()
        if self._is_done or id(env) in self._watched or len(self._watched) >= _MAX_ENVS:
            return
        from ...env_experiments.snapshot import layers_of

        files = [_file_of(type(layer)) for layer in layers_of(env)]
        self._watched[id(env)] = Watched(env, args, kwargs) if any(files) else None
        current().add(Asides(env=_description(layers_of(env))))

    def before_step(self, recording: Recording, env: Any, args: Any, kwargs: Any) -> None:
        watched = None if self._is_done else self._watched.get(id(env))
        if watched is None:
            return
        watched.compare_values()
        given = [*args, *kwargs.values()]
        action = given[-1].detach() if hasattr(given[-1], "detach") else given[-1]
        watched.actions.append(copy.deepcopy(action))
        is_state = [any(each is part for part in watched.returned) for each in given[:-1]]
        watched.has_other_arguments |= not all(is_state)
        watched.state_arguments, watched.step_keywords = len(given) - 1, list(kwargs)
        if len(watched.actions) >= (_FEWEST_STEPS if recording.attempts else _ENOUGH_STEPS):
            self._is_done = True
            _fork(watched)


def _file_of(kind: type) -> str | None:
    """The user's file in which it, or one of its bases, has a method."""
    members = (
        inspect.unwrap(each)
        for base in kind.__mro__
        for each in vars(base).values()
        if inspect.isfunction(each)
    )
    return next(filter(is_users, (each.__code__.co_filename for each in members)), None)


def _description(layers: list[Any]) -> EnvDescription:
    """What `upslope check` could be given."""
    core = layers[-1]
    code = getattr(type(core).__init__, "__code__", None)
    return EnvDescription(
        id=getattr(vars(core).get("spec"), "id", None) if hasattr(core, "__dict__") else None,
        file=_file_of(type(core)),
        class_name=type(core).__qualname__,
        arguments=list(getattr(code, "co_varnames", ())[1 : getattr(code, "co_argcount", 0)]),
        has_spaces=all(hasattr(core, name) for name in ("observation_space", "action_space")),
    )


def _fork(watched: Watched) -> None:
    """Twice, so that the script has no child that it did not start. Of its workers, one does."""
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
        results = os.open(Path(SETTINGS.traces, RESULTS), flags)
    except FileExistsError:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of forking a process that has threads.
        child = os.fork()
    if child:
        os.close(results)
        with suppress(ChildProcessError):
            os.waitpid(child, 0)
        return
    try:
        if not os.fork():
            current().finished, current().paused = True, 1
            _experiment(watched, results)
    finally:
        os._exit(0)


def _experiment(watched: Watched, results: int) -> None:
    from ...env_experiments.results import Skip
    from ...env_experiments.rules import ENV_RULES
    from ...env_experiments.runner import FAILED, run_rules
    from ...env_experiments.snapshot import Snapshot
    from ...env_experiments.subject import Subject
    from ...env_experiments.survey import Survey
    from .script_driver import ScriptDriver

    def send(name: str, result: Any) -> None:
        line = [name, type(result).__name__, dataclasses.asdict(result)]
        os.write(results, f"{json.dumps(line, default=lambda each: each.tolist())}\n".encode())

    try:
        resource, seconds = Snapshot(watched.env).resource, SETTINGS.experiment_seconds
        if resource:
            send("*", Skip(f"the env holds {resource}, so it is left alone"))
            return
        if watched.has_other_arguments:
            send("*", Skip("`step` takes more than a state and an action"))
            return
        reached = _isolate(results)
        watched.snapshot.restore()
        driver = ScriptDriver(watched)
        survey = Survey(Subject(driver, patience=1), seconds / 2)
        for name, result in run_rules(survey, ENV_RULES, seconds / 2):
            if reached:
                send("*", Skip("the env writes a file or uses a socket or a process"))
                return
            send(name, driver.excuse(name, result))
    except Exception as error:
        send("*", Skip(f"{FAILED}: {error!r}"))
    finally:
        os.write(results, b"[]\n")


def _isolate(keep: int) -> list[str]:
    """Cuts this process off from the script's files, sockets and processes. Returns the list of
    what the env then tries."""
    import numpy as np

    sys.settrace(None)
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # The script's threads are not in this process.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(each.name) for each in Path("/dev/fd").iterdir()} - {keep, nothing}:
        os.dup2(nothing, descriptor)
    reached: list[str] = []

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event.startswith(_OUTWARD + _FILE_CHANGES):
            reached.append(event)
            raise PermissionError(event)

    sys.addaudithook(refuse)
    return reached
