"""One examination, from a script's path to its report.

The script runs in a copy of its folder, under a recorder that writes a trace of what each of its
threads computes. The rules then read those traces. A `Stage` is that copy, made ready for one run.

Two things guard the user's files. The *overlay* sends what the script's Python code writes outside
the copy to stand-in files, and Landlock, a feature of Linux, refuses the writes of all other code.
"""

import gc
import math
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import NamedTuple

from upslope.doctor.analysis.trace import Asides, Trace, merged_asides, read
from upslope.doctor.blame import blame_copy, blame_guard, blame_recorder, find_missing_file
from upslope.doctor.crashes import with_crash, with_output
from upslope.doctor.diagnosis import run_rules
from upslope.doctor.episodes import Episodes, read_episodes
from upslope.doctor.own_env import EXPERIMENT_SECONDS, advise_env_check, read_experiments
from upslope.doctor.recorder import OLDEST_TORCH
from upslope.doctor.recorder.settings import Settings
from upslope.doctor.report import Report
from upslope.doctor.rules import rule_named
from upslope.doctor.staging import Stage, staged
from upslope.doctor.supervisor import landlock, process
from upslope.doctor.supervisor.backup import ChangedFile, backed_up
from upslope.doctor.supervisor.budget import Budget, Stopwatch
from upslope.doctor.supervisor.ending import Ending
from upslope.doctor.supervisor.interpreter import find_python
from upslope.doctor.supervisor.notebook import CellLine
from upslope.doctor.supervisor.program import find_program
from upslope.doctor.supervisor.scratch import MAX_FILES
from upslope.env_experiments.rules import ENV_RULES
from upslope.errors import InputError, log
from upslope.portable.wording import counted

_DEFAULT_BUDGET = Budget()
_MAX_MAGICS_LISTED = 10


def diagnose(
    script: str | os.PathLike[str],
    *,
    args: Sequence[object] = (),
    python: str | os.PathLike[str] | None = None,
    seconds: float = 60,
    updates: int | None = None,
) -> Report:
    """Run a script or a notebook for a few updates, and name what keeps it from learning.

    The arguments are those of `upslope doctor`. The report prints as text and shows as HTML in a
    notebook. Its attributes, and those of its `findings`, are the keys of the command's JSON.
    """
    if not isinstance(script, str | os.PathLike):
        raise InputError(f"script should be the path of a script or a notebook, not {script!r}.")
    if isinstance(args, str) or not isinstance(args, Iterable):
        raise InputError(f"args should be a list, such as ['--lr', '0.001'], and not {args!r}.")
    require_seconds(seconds)
    if updates is not None:
        if not _is_positive(updates) or updates != int(updates):
            raise InputError(f"updates should be a whole number above 0, and not {updates!r}.")
        updates = int(updates)
    return examine(
        Path(script).expanduser(),
        [str(argument) for argument in args],
        python=os.fspath(python or sys.executable),
        budget=Budget(float(seconds), updates),
    )


def require_seconds(seconds: object) -> None:
    """Raise `InputError` unless a user's time limit is a finite number above 0."""
    if not _is_positive(seconds):
        raise InputError(f"seconds should be a number above 0, and not {seconds!r}.")


def _is_positive(value: object) -> bool:
    """Tell whether a value is a finite number above 0. True is not taken for 1."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return False
    return 0 < float(value) < math.inf


def examine(
    target: Path | str,
    arguments: Sequence[str] = (),
    *,
    python: str = sys.executable,
    budget: Budget = _DEFAULT_BUDGET,
    megabytes: float = 200,
    ignore: Iterable[str] = (),
) -> Report:
    """Examine a target once, and return the report. The arguments are those of `Examination`."""
    return Examination(target, arguments, python, budget, megabytes, ignore).report()


class _Outcome(NamedTuple):
    """What one run of the script gave."""

    report: Report
    missing_file: Path | None
    """A file of the user's that the copy lacked, if the script crashed for want of it."""


class Examination:
    """Runs one script as often as is needed, each time in a fresh copy of its folder."""

    def __init__(
        self,
        target: Path | str,
        arguments: Sequence[str],
        python: str,
        budget: Budget,
        megabytes: float,
        ignore: Iterable[str],
    ) -> None:
        """Check what the user asked for. Nothing is copied or run yet.

        Args:
            target: The path of a script or a notebook, or else the name of a module.
            arguments: The script's own arguments.
            python: The Python to run it in.
            budget: How long each run may last.
            megabytes: The most to copy of the script's folder.
            ignore: The names of the rules to leave out.
        """
        if os.name != "posix":
            raise InputError("The doctor needs Linux or macOS. On Windows, run it under WSL.")
        self._ignored = {rule_named(name).name for name in ignore}
        self._program = find_program(target)
        self._python = find_python(python)
        self._arguments = arguments
        self._budget = budget
        self._megabytes = megabytes
        self.changed_files: list[ChangedFile] = []
        """The user's files that changed during any run. They are watched only if unprotected."""

    def report(self) -> Report:
        """Examine the script as it is, in a copy of a wider folder if it turns out to need one."""
        report, missing_file = self._examine(contents={})
        # Scripts often reach into the folder above their own, for code or data.
        if missing_file and not report.observed["backward_passes"]:
            wider = self._program.widened_to(missing_file)
            if wider:
                self._program = wider
                report = self._examine(contents={}).report
                note = (
                    f"The script needs {missing_file}, so it ran again in a copy of {wider.folder}."
                )
                report = replace(report, notes=[*report.notes, note])

        # This is a sentence for the user if the kernel cannot protect the folder, and else None.
        unprotected = landlock.unprotected(self._program.folder)
        if unprotected:
            unprotected += f" Only {self._program.folder} was backed up and checked for changes."
        return replace(report, unprotected=unprotected, changed_files=list(self.changed_files))

    def report_with(self, contents: Mapping[Path, bytes]) -> Report:
        """Examine the script with these contents in place of its files'.

        Call `report` first, which settles what folder is copied.
        """
        return self._examine(contents).report

    def episodes(
        self, contents: Mapping[Path, bytes], seconds: float, seed: int, stop: threading.Event
    ) -> Episodes:
        """Run the script with these contents, and record only its episodes' lengths and returns.

        The run ends after `seconds`, or when `stop` is set. Several may go on at once.
        """
        with staged(self._program, contents, self._megabytes) as stage:
            settings = replace(stage.recorder_settings(), seed=seed)
            ending = self._run(stage, settings, Stopwatch(stage.traces, seconds, stop))
            if cause := blame_guard(ending, stage.overlay):
                log.warning("A run of the comparison ended early. %s", cause)
            return read_episodes(stage.traces, ending.crashed)

    def _examine(self, contents: Mapping[Path, bytes]) -> _Outcome:
        """Record one run of the script with these contents, and judge it."""
        with staged(self._program, contents, self._megabytes) as stage:
            settings = stage.recorder_settings()
            if not self._ignored.issuperset(ENV_RULES):  # Those rules experiment on the env.
                settings = replace(settings, experiment_seconds=EXPERIMENT_SECONDS)
            ending = self._run(stage, settings)
            with _garbage_collection_paused():  # A trace is many small objects and no garbage.
                return self._judge(stage, ending)

    def _run(self, stage: Stage, settings: Settings, stopwatch: Stopwatch | None = None) -> Ending:
        """Run the script in its copy, and note any of the user's files that change meanwhile."""
        command = stage.command(self._python, self._arguments)
        import_path = stage.import_path()
        with _backed_up_if_unprotected(stage) as changed_files:
            ending = process.run(
                command, stage.cwd, stage.scratch, self._budget, settings, import_path, stopwatch
            )
        self.changed_files += changed_files
        return ending

    def _judge(self, stage: Stage, ending: Ending) -> _Outcome:
        """Run the rules on a run's traces, and add how the run went and what to do next."""
        traces = [read(file) for file in sorted(stage.traces.glob("*.trace"))]
        asides = merged_asides(traces)  # The recorder's notes on the run as a whole.
        self._refuse_old_torch(asides)
        env_results = read_experiments(stage.traces)
        report = run_rules(traces, stage.sources, self._ignored, env_results)
        report = replace(report, notes=report.notes + _notes_on_run(stage, traces, asides, ending))

        missing_file = find_missing_file(ending, stage.sources, stage.cwd)
        doctors_fault = _explain_crash_by_doctor(stage, ending, asides, missing_file)
        report = with_output(report, ending, stage.sources)
        report = with_crash(report, ending, stage.sources, cause=doctors_fault)

        notes = report.notes + _notes_on_redirected_writes(stage)
        next_step = _advise_next_step(report, asides, stage)
        return _Outcome(replace(report, notes=notes, next_step=next_step), missing_file)

    def _refuse_old_torch(self, asides: Asides) -> None:
        """Raise `InputError` if the recorder found the script's torch too old."""
        if asides.old_torch:
            raise InputError(
                f"{self._python} has torch {asides.old_torch}, which is too old to be "
                f"recorded. Install torch {OLDEST_TORCH}.0 or later there, or name another "
                "with --python."
            )


def _explain_crash_by_doctor(
    stage: Stage, ending: Ending, asides: Asides, missing_file: Path | None
) -> str | None:
    """Say how the doctor itself made the script crash, or return None if it did not.

    The cause may be a file that the copy lacks, the guard on the user's files, or the recorder.
    """
    if missing_file:
        return blame_copy(missing_file, stage.sources.folder)
    if error := ending.last_error:
        return blame_guard(ending, stage.overlay) or blame_recorder(error, asides)
    return None


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _backed_up_if_unprotected(stage: Stage) -> AbstractContextManager[list[ChangedFile]]:
    """Return a context that lists the user's changed files, unless the kernel protects them."""
    folder = stage.sources.folder
    if landlock.unprotected(folder):
        return backed_up(folder, avoid=[stage.scratch, stage.tmp])
    return nullcontext([])


def _advise_next_step(report: Report, asides: Asides, stage: Stage) -> str | None:
    """Add to the rules' advice how to examine the env. A script with any problem gets no advice."""
    is_clean = report.verified and not report.findings and not report.crash
    if not is_clean or not report.observed["env_steps"]:
        return None
    env_advice = advise_env_check(asides.env, stage.sources)
    if report.next_step:
        return f"{report.next_step} {env_advice}"
    return env_advice


def _notes_on_run(stage: Stage, traces: list[Trace], asides: Asides, ending: Ending) -> list[str]:
    """List the ways in which this run differed from one without the doctor, or fell short."""
    notes = []
    if asides.stand_in_values:
        notes.append(
            "`gym` is not installed, so Gymnasium stood in for it, with "
            f"{asides.stand_in_values} values from `step`."
        )
    notebook_script = stage.sources.notebook_script
    if notebook_script and notebook_script.notebook.skipped:
        notes.append(_describe_skipped_magics(notebook_script.notebook.skipped))
    if stage.left_out:
        notes.append(
            f"The script's copy of its folder lacks {counted(len(stage.left_out), 'file')}, such "
            f"as {stage.left_out[0]}. Python reads the real ones, but compiled libraries and other "
            f"programs miss them. The copy takes up to {MAX_FILES:,} files and --copy-mb."
        )
    for trace in traces:
        if trace.troubles:  # These are tracebacks of the recorder's own failures.
            exception = trace.troubles[0].strip().splitlines()[-1]
            notes.append(f"The recorder missed some calls: {exception}")
            break
    if ending.note:
        notes.append(ending.note)
    return notes


def _describe_skipped_magics(skipped: list[CellLine]) -> str:
    """Name the first few lines of a notebook that were not run."""
    places = []
    for place in skipped[:_MAX_MAGICS_LISTED]:
        places.append(f"cell {place.cell} line {place.line}")
    if len(skipped) > _MAX_MAGICS_LISTED:
        places.append("and more")
    return f"Magics and shell commands were skipped: {', '.join(places)}."


def _notes_on_redirected_writes(stage: Stage) -> list[str]:
    """Return a note if the script would have overwritten files other than libraries' caches."""
    files = []
    for file in stage.overlay.replaced_files():
        is_cache = "/." in file or "/__pycache__/" in file  # Libraries use hidden folders.
        if not is_cache:
            files.append(file)
    if not files:
        return []
    return [
        f"The script wrote to {counted(len(files), 'file')} outside its folder, such as "
        f"{files[0]}. The doctor sent that to a copy, which only the script's Python code saw."
    ]
