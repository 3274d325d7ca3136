"""Starts the script, watches its budget, and ends every process that it started."""

import os
import re
import selectors
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from upslope.doctor import thresholds
from upslope.doctor.recorder.env_copy import RESULTS
from upslope.doctor.recorder.overlay import Overlay
from upslope.doctor.recorder.recording import STOP_SIGNAL
from upslope.doctor.recorder.settings import SETTINGS_VARIABLE, Settings
from upslope.doctor.supervisor import landlock
from upslope.doctor.supervisor.budget import (
    ENOUGH_EVENTS,
    ENOUGH_SECONDS,
    MAX_BYTES,
    MAX_EVENTS,
    Budget,
    Progress,
    Stopwatch,
)
from upslope.parallel.processes import cores

CRASH_MARK = "upslope doctor: an exception was not caught"
_TAIL_BYTES = 2**15
_IDLE_AFTER_CRASH = 3
_FLUSH_SECONDS = 0.1
_HANG_SECONDS = 2
_COPIED_PACKAGES = "doctor/recorder", "env_experiments", "portable"
"""These run in the script's own Python, where they are a package named `upslope_recorder`."""

_QUIET = {
    "MPLBACKEND": "Agg",
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "QT_QPA_PLATFORM": "offscreen",
    "WANDB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_TRACKING_URI": "mlruns",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONBREAKPOINT": "0",
    "NO_COLOR": "1",
}
_SITECUSTOMIZE = """\
import importlib.machinery, os, sys
import upslope_recorder.doctor.recorder
upslope_recorder.doctor.recorder.install()
_rest = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _rest)
if _hidden:
    exec(_hidden.loader.get_code("sitecustomize"))
"""
# It leads the script's process group, and kills the group if the doctor itself is killed.
_GUARD = "import os, sys; sys.stdin.read(); os.killpg(0, 9)"


@dataclass(frozen=True)
class Ending:
    status: int | None
    """The script's exit status, or None if it was stopped."""
    note: str | None
    """Why it was stopped before it had shown enough."""
    stdout: str
    stderr: str


def run(
    command: list[str],
    cwd: Path,
    scratch: Path,
    budget: Budget,
    settings: Settings,
    import_path: Sequence[str] = (),
    stopwatch: Stopwatch | None = None,
) -> Ending:
    """Leaves a trace for each thread in `scratch / "traces"`. A `stopwatch` replaces the budget."""
    environment = _environment(scratch, budget, settings, import_path) | {"PWD": str(cwd)}
    if stopwatch:  # Two such runs share the machine.
        environment.setdefault("OMP_NUM_THREADS", str(max(1, cores() // 2)))
    Overlay(settings.folder, settings.copy, str(scratch), settings.tmp).create()
    guard = [sys.executable, "-I", "-S", "-c", _GUARD]
    with subprocess.Popen(guard, stdin=subprocess.PIPE, process_group=0) as leader:

        def start() -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                command,
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=leader.pid,
            )

        with landlock.confined(start, [scratch, Path(settings.tmp)]) as script:
            try:
                progress = Progress(scratch / "traces", budget, settings.differentiates)
                ending = _watch(script, stopwatch or progress)
                # An actor that waits still holds its last steps, and so may a script that hangs.
                if ending.status is None and (progress.threads != 1 or ending.note):
                    os.killpg(leader.pid, STOP_SIGNAL)
                    time.sleep(_FLUSH_SECONDS)
                _await_experiments(scratch / "traces" / RESULTS, settings.experiment_seconds)
                return ending
            finally:
                _kill(environment[SETTINGS_VARIABLE], leader.pid)
                script.kill()


def _environment(
    scratch: Path, budget: Budget, settings: Settings, import_path: Sequence[str]
) -> dict[str, str]:
    for name in ("site", "traces"):
        (scratch / name).mkdir()
    for package in _COPIED_PACKAGES:
        shutil.copytree(
            Path(__file__).parents[2] / package,
            scratch / "site" / "upslope_recorder" / package,
            ignore=shutil.ignore_patterns("__pycache__"),
            copy_function=shutil.copyfile,
        )
    (scratch / "site" / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    settings = replace(
        settings,
        scratch=str(scratch),
        traces=str(scratch / "traces"),
        updates=budget.updates or 2,
        enough_events=0 if budget.updates else ENOUGH_EVENTS,
        enough_seconds=None if budget.updates else ENOUGH_SECONDS,
        deadline=time.time() + budget.seconds,
        longest_lag=thresholds.LONGEST_TARGET_LAG,
        long_search=thresholds.LONG_SEARCH,
        max_events=MAX_EVENTS,
        max_bytes=MAX_BYTES,
        crash_mark=CRASH_MARK,
    )
    return {
        **os.environ,
        **_QUIET,
        "PYTHONPATH": os.pathsep.join([str(scratch / "site"), *import_path]),
        "TMPDIR": settings.tmp,
        # Compilers, which are other programs, write to these caches.
        "TORCH_EXTENSIONS_DIR": str(scratch / "upslope-extensions"),
        "TRITON_CACHE_DIR": str(scratch / "upslope-triton"),
        SETTINGS_VARIABLE: settings.as_json(),
    }


def tells_of_a_crash(stderr: str) -> bool:
    """Whether an exception ended the script, or one of its workers or threads."""
    of_a_worker = re.search(r"(Process|Exception in thread) .{1,200}:\n", stderr)
    return CRASH_MARK in stderr or (of_a_worker is not None and "Traceback (most" in stderr)


def _watch(script: subprocess.Popen[bytes], progress: Progress | Stopwatch) -> Ending:
    checked = time.monotonic()
    tails: dict[Any, bytes] = {script.stdout: b"", script.stderr: b""}
    with selectors.DefaultSelector() as selector:
        for pipe in tails:
            selector.register(pipe, selectors.EVENT_READ)
        while True:
            status, printed = script.poll(), False
            for key, _ in selector.select(0.05):
                chunk = os.read(key.fd, 2**16)
                tails[key.fileobj] = (tails[key.fileobj] + chunk)[-_TAIL_BYTES:]
                printed |= bool(chunk)
                if not chunk:
                    selector.unregister(key.fileobj)
            ended = status is not None and not printed
            if not ended and time.monotonic() - checked < 0.05:
                continue
            checked = time.monotonic()
            progress.refresh()
            stdout, stderr = (tail.decode(errors="replace") for tail in tails.values())
            # A worker that crashes can leave the others waiting for ever.
            stuck = progress.idle_seconds() > _IDLE_AFTER_CRASH and tells_of_a_crash(stderr)
            if ended or stuck or progress.suffices():
                return Ending(status, None, stdout, stderr)
            if note := progress.reason_to_give_up():
                return Ending(status, note, stdout, stderr)


def _await_experiments(results: Path, seconds: float) -> None:
    """They run beside the script, and have usually finished before it."""
    with suppress(FileNotFoundError):
        # Each rule's result is written as it comes.
        deadline = results.stat().st_mtime + seconds + _HANG_SECONDS
        while time.time() < deadline and not results.read_text().endswith("[]\n"):
            time.sleep(0.02)


def _kill(mark: str, group: int) -> None:
    """With no warning, since a `finally` block might save over a checkpoint.

    A process that left the group is known by its environment.
    """
    trackers, others = list[psutil.Process](), list[psutil.Process]()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(SETTINGS_VARIABLE) == mark:
                tracks = "multiprocessing.resource_tracker" in " ".join(process.cmdline())
                (trackers if tracks else others).append(process)
    for process in others:
        with suppress(psutil.Error):
            process.kill()
    # Python's tracker frees the workers' semaphores once they are gone, and then ends.
    psutil.wait_procs(trackers, timeout=0.5)
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
