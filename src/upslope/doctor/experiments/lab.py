"""The harness of the experiments: starts reruns of a script, each in a fresh copy of its folder.

A *rerun* is a seeded run of the unmodified script, with a hook on its env that does what a
`RerunPlan` says. All the reruns of a lab are forks of one process in the user's Python, which has
imported the script's libraries, so that each costs little more than the script's own work.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from upslope.doctor.blame import blame_guard
from upslope.doctor.experiments.episode_log import EpisodeLog
from upslope.doctor.experiments.forks import Fork, ForkServer, fork_server
from upslope.doctor.recorder.settings import RerunJob, RerunPlan, Settings
from upslope.doctor.staging import Launch, Stage, staged
from upslope.doctor.supervisor.budget import Budget
from upslope.doctor.supervisor.ending import tells_of_a_crash
from upslope.doctor.supervisor.environment import (
    completed_settings,
    prepare_environment,
    rerun_server_command,
)
from upslope.doctor.supervisor.process import kill_marked

ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
"""Several reruns share the cores, and a sum over threads may round differently each time."""
_FORKABLE = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
"""With these, asking whether there is a GPU does not spoil a fork, and no rerun takes all of it."""
_POLL_SECONDS = 0.02
_REST_FACTOR = 5
"""A wait rests for this many times as long as its last look took, which grows with a run's logs."""
_NO_INPUT = "EOF when reading a line"
_ENDLESS = Budget(seconds=10**6, updates=10**9)
"""The limits of a recorded rerun, which its own plan ends."""


class Rerun:
    """One rerun, which may still be waiting for the lab's imports, or may have ended."""

    def __init__(self, stage: Stage, fork: Fork) -> None:
        self.stage = stage
        self.fork = fork
        self.episodes = EpisodeLog(stage.traces)

    @property
    def ran_to_its_end(self) -> bool:
        """Whether it ended well, or played and then asked for input, as in "Press Enter"."""
        if not self.fork.status:
            return self.fork.status == 0
        return self.episodes.has_begun and _NO_INPUT in self.fork.ending().last_line

    @property
    def failure(self) -> str | None:
        """Say why the rerun, or one of its workers, ended early. It is a clause for a report."""
        if refusal := self.fork.refusal:
            return refusal
        ending = self.fork.ending()
        if not ending.crashed or (ending.status and self.ran_to_its_end):
            return None
        if cause := blame_guard(ending, self.stage.overlay):
            return f"a rerun ended early. {cause.rstrip('.')}"
        return f"a rerun of the script ended with {ending.last_line}"

    @property
    def has_crashed_by_itself(self) -> bool:
        """Whether it raised an error that is not due to the doctor's guard or its empty input."""
        ending = self.fork.ending()
        if not tells_of_a_crash(ending.stderr) or blame_guard(ending, self.stage.overlay):
            return False
        return _NO_INPUT not in ending.last_line


class Lab:
    """Starts reruns of one version of a script. Several threads may use it at once."""

    def __init__(
        self, stage: Stage, settings: Settings, server: ForkServer, deadline: float
    ) -> None:
        self.stage = stage
        """The server's own copy. The folders of the reruns lie inside its folders."""
        self._server = server
        self._deadline = deadline
        self.settings = settings
        self._is_called_off = threading.Event()

    @property
    def seconds_left(self) -> float:
        """How long the experiments may still take. It is 0 once they have been called off."""
        if self._is_called_off.is_set():
            return 0
        return max(0, self._deadline - time.monotonic())

    def call_off(self) -> None:
        """Make every `wait`, in any thread, return at once from now on."""
        self._is_called_off.set()

    def wait(self, condition: Callable[[], object], seconds: float = math.inf) -> bool:
        """Wait until a condition holds, and return False if the time is up first."""
        end = time.monotonic() + seconds
        while True:
            start = time.thread_time()
            if condition():
                return True
            if not self.seconds_left or time.monotonic() >= end:
                return False
            time.sleep(max(_POLL_SECONDS, _REST_FACTOR * (time.thread_time() - start)))

    @contextmanager
    def rerun(self, plan: RerunPlan) -> Iterator[Rerun]:
        """Run the script by a plan for the length of a `with` block, and then kill it."""
        with staged(self.stage.launch, inside=self.stage) as stage:
            script = None if stage.script is None else str(stage.script)
            job = RerunJob(
                settings=self._settings_for(stage, plan).as_json(),
                cwd=str(stage.cwd),
                script=script,
                module=stage.program.module,
                arguments=stage.arguments,
            )
            fork = self._server.fork(stage.traces, asdict(job))
            try:
                yield Rerun(stage, fork)
            finally:
                fork.kill()

    def _settings_for(self, stage: Stage, plan: RerunPlan) -> Settings:
        """Return the server's settings with a rerun's own folders and plan."""
        settings = replace(
            self.settings,
            copy=f"{stage.sources.copy}/",
            tmp=str(stage.tmp),
            gates=[],  # These name files of the server's copy, and only a recording needs them.
            plays=[],
            training_loops=[],
            is_recorded=plan.is_frozen,
            plan=plan,
        )
        return completed_settings(settings, stage.scratch, _ENDLESS)


@contextmanager
def open_lab(
    launch: Launch, deadline: float = math.inf, twin_folder: Path | None = None
) -> Iterator[Lab]:
    """Start a lab, whose server begins its imports at once.

    `deadline` is by `time.monotonic`. `twin_folder` holds another version of the same project.
    """
    with ExitStack() as stack:
        stage = stack.enter_context(staged(launch))
        settings = replace(
            stage.recorder_settings, is_recorded=False, twin_folder=str(twin_folder or "")
        )
        environment = prepare_environment(stage.scratch, _ENDLESS, settings, stage.import_path())
        environment |= ONE_THREAD | _FORKABLE
        stack.callback(kill_marked, stage.scratch)
        server = stack.enter_context(
            fork_server(
                rerun_server_command(launch.python, stage.script),
                environment,
                stage.cwd,
                writable_folders=[stage.scratch, stage.tmp],
            )
        )
        yield Lab(stage, settings, server, deadline)
