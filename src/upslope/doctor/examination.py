"""One examination, from a script's path to its report.

The script runs in a copy of its folder, under a recorder that writes a trace of what each of its
threads computes. The rules then read those traces. A `Stage` is that copy, made ready for one run.
Meanwhile the experiments run the script again, in a *lab*, to measure whether it learns.

Two things guard the user's files. The *overlay* sends what the script's Python code writes outside
the copy to stand-in files, and Landlock, a feature of Linux, refuses the writes of all other code.
"""

import gc
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import NamedTuple

from upslope.doctor.analysis.trace import Asides, merged_asides, read
from upslope.doctor.blame import blame_copy, blame_guard, blame_recorder, find_missing_file
from upslope.doctor.conclusion import with_conclusion
from upslope.doctor.crashes import with_crash, with_output
from upslope.doctor.diagnosis import report_on
from upslope.doctor.evidence import gather_evidence
from upslope.doctor.experiments.lab import open_lab
from upslope.doctor.experiments.programme import EXPERIMENT_RULES, Programme, started_programme
from upslope.doctor.own_env import EXPERIMENT_SECONDS, advise_env_check, read_experiments
from upslope.doctor.plain_run import blame_by_plain_run
from upslope.doctor.reading import read_recording
from upslope.doctor.recorder import OLDEST_TORCH
from upslope.doctor.report import Report
from upslope.doctor.rules import rule_named
from upslope.doctor.run_notes import ask_for_reward, notes_on_redirected_writes, notes_on_run
from upslope.doctor.staging import Launch, Stage, backed_up_if_unprotected, plan_launch, staged
from upslope.doctor.supervisor import landlock, process
from upslope.doctor.supervisor.backup import ChangedFile
from upslope.doctor.supervisor.budget import Budget
from upslope.doctor.supervisor.ending import Ending, has_traceback
from upslope.env_experiments.rules import ENV_RULES
from upslope.errors import InputError
from upslope.text import command_line

_DEFAULT_BUDGET = Budget()
_EXPERIMENTS_SHARE = 0.95
"""The rest of the time limit is for Upslope's own start, the report and the clearing up."""


def diagnose(
    script: str | os.PathLike[str],
    *,
    args: Sequence[object] = (),
    python: str | os.PathLike[str] | None = None,
    seconds: float = 60,
    updates: int | None = None,
    reward: str | None = None,
) -> Report:
    """Run a script or a notebook for a few updates, and name what keeps it from learning.

    The arguments are those of `upslope doctor`. The report prints as text and shows as HTML in a
    notebook. Its attributes, and those of its `findings`, are the keys of the command's JSON.
    """
    if not isinstance(script, str | os.PathLike):
        raise InputError(f"script should be the path of a script or a notebook, not {script!r}.")
    if isinstance(args, str) or not isinstance(args, Iterable):
        raise InputError(f"args should be a list, such as ['--lr', '0.001'], and not {args!r}.")
    if reward is not None and not isinstance(reward, str):
        raise InputError(f"reward should be a name, such as 'Game.play', and not {reward!r}.")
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
        reward=reward,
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
    reward: str | None = None,
) -> Report:
    """Examine a target once, and return the report. The arguments are those of `Examination`."""
    return Examination(target, arguments, python, budget, megabytes, ignore, reward).report()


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
        reward: str | None = None,
    ) -> None:
        """Check what the user asked for. Nothing is copied or run yet.

        Args:
            target: The path of a script or a notebook, or else the name of a module.
            arguments: The script's own arguments.
            python: The Python to run it in.
            budget: How long each run may last.
            megabytes: The most to copy of the script's folder.
            ignore: The names of the rules to leave out.
            reward: The name of the function that returns the reward.
        """
        self._ignored = {rule_named(name).name for name in ignore}
        self.launch = plan_launch(target, arguments, python, megabytes, reward)
        """The script as it is. `report` may widen the folder that is copied."""
        self._budget = budget
        self._left_out_of_reruns = set(EXPERIMENT_RULES)
        """The rules that `report_with` leaves out, since the script had no finding of theirs."""
        self.changed_files: list[ChangedFile] = []
        """The user's files that changed during any run. They are watched only if unprotected."""

    def report(self) -> Report:
        """Examine the script as it is, in a copy of a wider folder if it turns out to need one."""
        report, missing_file = self._examine(self.launch, self._ignored)
        # Scripts often reach into the folder above their own, for code or data.
        if missing_file and not report.observed["backward_passes"]:
            wider = self.launch.program.widened_to(missing_file)
            if wider:
                self.launch = replace(self.launch, program=wider)
                report = self._examine(self.launch, self._ignored).report
                note = (
                    f"The script needs {missing_file}, so it ran again in a copy of {wider.folder}."
                )
                report = replace(report, notes=[*report.notes, note])

        for finding in report.findings:
            self._left_out_of_reruns.discard(finding.rule)
        # This is a sentence for the user if the kernel cannot protect the folder, and else None.
        folder = self.launch.program.folder
        unprotected = landlock.unprotected(folder)
        if unprotected:
            unprotected += f" Only {folder} was backed up and checked for changes."
        return replace(report, unprotected=unprotected, changed_files=list(self.changed_files))

    def report_with(self, contents: Mapping[Path, bytes]) -> Report:
        """Examine the script with these contents in place of its files', to prove a repair.

        Call `report` first, which settles what folder is copied, and which experiments matter.
        """
        launch = replace(self.launch, contents=contents)
        return self._examine(launch, self._ignored | self._left_out_of_reruns).report

    def _examine(self, launch: Launch, ignored: set[str]) -> _Outcome:
        """Record one run of the script, with the experiments beside it, and judge it."""
        deadline = time.monotonic() + _EXPERIMENTS_SHARE * self._budget.seconds
        with ExitStack() as stack:
            stage = stack.enter_context(staged(launch))
            stages = [stage]
            lab = None
            if not ignored.issuperset(EXPERIMENT_RULES):
                lab = stack.enter_context(open_lab(launch, deadline))
                stages.append(lab.stage)
            changed_files = stack.enter_context(backed_up_if_unprotected(stages))
            programme = stack.enter_context(started_programme(lab, ignored)) if lab else None
            outcome = self._judge(stage, self._record(stage), programme, ignored, deadline)
        self.changed_files += changed_files
        return outcome

    def _record(self, stage: Stage) -> Ending:
        """Run the script in its copy, under the recorder."""
        settings = stage.recorder_settings
        if not self._ignored.issuperset(ENV_RULES):  # Those rules experiment on the env.
            settings = replace(settings, experiment_seconds=EXPERIMENT_SECONDS)
        return process.run(
            stage.command(), stage.cwd, stage.scratch, self._budget, settings, stage.import_path()
        )

    def _judge(
        self,
        stage: Stage,
        ending: Ending,
        programme: Programme | None,
        ignored: set[str],
        deadline: float,
    ) -> _Outcome:
        """Run the rules on a run's traces, finish the experiments, and add how the run went."""
        with _garbage_collection_paused():  # A trace is many small objects and no garbage.
            traces = [read(file) for file in sorted(stage.traces.glob("*.trace"))]
            asides = merged_asides(traces)  # The recorder's notes on the run as a whole.
            self._refuse_old_torch(asides)
            reading = read_recording(traces, read_experiments(stage.traces))
            if not reading.observed["env_steps"]:  # There is nothing to experiment on.
                programme = None
            evidence = gather_evidence(programme, reading, ignored)
            report = report_on(evidence.reading, stage.sources, ignored)
        self._left_out_of_reruns.update(evidence.overruled)
        report = replace(report, notes=report.notes + notes_on_run(stage, traces, asides, ending))

        missing_file = find_missing_file(ending, stage.sources, stage.cwd)
        doctors_fault = _explain_crash_by_doctor(stage, ending, asides, missing_file)
        if doctors_fault is None and has_traceback(ending.last_error or "") and not report.findings:
            doctors_fault = blame_by_plain_run(stage, ending, deadline)
        report = with_output(report, ending, stage.sources)
        report = with_crash(report, ending, stage.sources, cause=doctors_fault)
        report = replace(report, notes=report.notes + notes_on_redirected_writes(stage))

        env_advice = None if asides.found_step else advise_env_check(asides.env, stage.sources)
        report = with_conclusion(report, evidence, _command_to_prove_change(stage), env_advice)
        # A script without PyTorch shows no backward pass, and may have trained all the same.
        is_unread = reading.learner is None and not (report.crash or report.output)
        has_trained = report.observed["backward_passes"] or is_unread
        if has_trained and not report.observed["env_steps"] and not report.next_step:
            report = replace(report, next_step=_command_to_name_reward(stage))
        return _Outcome(report, missing_file)

    def _refuse_old_torch(self, asides: Asides) -> None:
        """Raise `InputError` if the recorder found the script's torch too old."""
        if asides.old_torch:
            raise InputError(
                f"{self.launch.python} has torch {asides.old_torch}, which is too old to be "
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


def _command_to_prove_change(stage: Stage) -> str:
    """Return the command that compares the script, once it is edited, with how it is now."""
    script = stage.program.script
    is_in_git = any((folder / ".git").exists() for folder in (script or Path()).parents)
    flags = ["--against", "HEAD" if is_in_git else "ITS_OLD_COPY"]
    if stage.launch.reward:
        flags += ["--reward", stage.launch.reward]
    return _command(stage, "compare", flags)


def _command_to_name_reward(stage: Stage) -> str:
    advice, likeliest = ask_for_reward(stage)
    return f"{advice}: {_command(stage, 'doctor', ['--reward', likeliest or 'NAME'])}"


def _command(stage: Stage, verb: str, flags: list[str]) -> str:
    """Write a command that runs the script as the user has had it run."""
    script = stage.program.script
    name = stage.sources.name_for_user(str(script)) if script else "SCRIPT"
    words = ["upslope", verb, name, *flags]
    if stage.launch.python != sys.executable:
        words += ["--python", stage.launch.python]
    if stage.launch.arguments:
        words += ["--", *stage.launch.arguments]
    return command_line(*words)
