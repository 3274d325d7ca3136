"""Sets up the script's Python so that it starts the recorder, and opens no window or connection.

That Python need not have Upslope. So the recorder is copied into a folder on its PYTHONPATH, beside
a `sitecustomize.py`, which Python imports as it starts. Workers inherit all of this.
"""

import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from upslope.doctor import thresholds
from upslope.doctor.recorder.settings import SETTINGS_VARIABLE, Settings
from upslope.doctor.supervisor.budget import (
    ENOUGH_EVENTS,
    ENOUGH_SECONDS,
    MAX_BYTES,
    MAX_EVENTS,
    Budget,
)
from upslope.doctor.supervisor.ending import CRASH_MARK

_COPIED_PACKAGES = "doctor/recorder", "env_experiments", "portable"
"""These run in the script's own Python, where they are a package named `upslope_recorder`."""
_CORES_FOR_RERUNS = 3
_MAX_THREADS = 8
_QUIET = {
    "MPLBACKEND": "Agg",
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "QT_QPA_PLATFORM": "offscreen",
    "WANDB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONBREAKPOINT": "0",
    "NO_COLOR": "1",
}
"""These turn off windows, sound, online trackers, compilation, breakpoints and colours."""
_SITECUSTOMIZE = """\
import importlib.machinery, os, sys
import upslope_recorder.doctor.recorder
upslope_recorder.doctor.recorder.install()
_rest = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _rest)
if _hidden:
    exec(_hidden.loader.get_code("sitecustomize"))
"""
"""It starts the recorder, and then runs any `sitecustomize` of the user's that it has hidden."""


def prepare_environment(
    scratch: Path, budget: Budget, settings: Settings, import_path: Sequence[str]
) -> dict[str, str]:
    """Put the recorder in the scratch folder, and return the script's environment variables.

    The recorder gets `settings`, with the limits of the budget added. `import_path` follows the
    recorder's own folder on PYTHONPATH.
    """
    site = scratch / "site"
    _copy_recorder(site)
    settings = completed_settings(settings, scratch, budget)
    # Threads that wait for each other crawl if reruns keep taking their cores away.
    free_cores = max(1, (os.cpu_count() or 1) - _CORES_FOR_RERUNS)
    return {
        "OMP_NUM_THREADS": str(min(free_cores, _MAX_THREADS)),
        **os.environ,
        **_QUIET,
        "PYTHONPATH": os.pathsep.join([str(site), *import_path]),
        "TMPDIR": settings.tmp,
        # Compilers, which are other programs, write to these caches.
        "TORCH_EXTENSIONS_DIR": str(scratch / "upslope-extensions"),
        "TRITON_CACHE_DIR": str(scratch / "upslope-triton"),
        SETTINGS_VARIABLE: settings.as_json(),
    }


def rerun_server_command(python: str, script: Path | None) -> list[str]:
    """Return the command that imports a script's libraries, and then forks for each rerun."""
    command = [python, "-m", "upslope_recorder.doctor.recorder.rerun_server"]
    if script:
        command.append(str(script))
    return command


def instrumented_command(python: str) -> list[str]:
    """Return the start of the command for a script that defines a function which may be its env."""
    return [python, "-m", "upslope_recorder.doctor.recorder.start"]


def _copy_recorder(site: Path) -> None:
    """Make a folder that starts the recorder in any Python that has it on its path."""
    site.mkdir()
    upslope_folder = Path(__file__).parents[2]
    for package in _COPIED_PACKAGES:
        shutil.copytree(
            upslope_folder / package,
            site / "upslope_recorder" / package,
            ignore=shutil.ignore_patterns("__pycache__"),
            copy_function=shutil.copyfile,
        )
    (site / "sitecustomize.py").write_text(_SITECUSTOMIZE)


def completed_settings(settings: Settings, scratch: Path, budget: Budget) -> Settings:
    """Add the settings that tell the recorder where to write, and how long to go on."""
    settings = replace(
        settings,
        scratch=str(scratch),
        traces=str(scratch / "traces"),
        crash_mark=CRASH_MARK,
        deadline=time.time() + budget.seconds,
        longest_lag=thresholds.LONGEST_TARGET_LAG,
        long_search=thresholds.LONG_SEARCH,
        max_events=MAX_EVENTS,
        max_bytes=MAX_BYTES,
    )
    if budget.updates:  # With `--updates`, only the number of updates says when to stop.
        return replace(settings, updates=budget.updates, enough_events=0, enough_seconds=None)
    return replace(settings, updates=2, enough_events=ENOUGH_EVENTS, enough_seconds=ENOUGH_SECONDS)
