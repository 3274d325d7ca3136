"""One examination, from a script's path to its report."""

import gc
import math
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import NamedTuple

from upslope.doctor.analysis.trace import Asides, Trace, merged_asides, read
from upslope.doctor.comparison import Episodes, read_episodes
from upslope.doctor.crashes import guards_doing, missing_file, with_ending
from upslope.doctor.diagnosis import run_rules
from upslope.doctor.locations import Sources
from upslope.doctor.own_env import EXPERIMENT_SECONDS, next_step, read_experiments
from upslope.doctor.recorder import OLDEST_TORCH
from upslope.doctor.recorder.overlay import Overlay
from upslope.doctor.recorder.settings import Settings
from upslope.doctor.report import Report
from upslope.doctor.rules import rule_named
from upslope.doctor.supervisor import landlock, process
from upslope.doctor.supervisor.backup import ChangedFile, backed_up
from upslope.doctor.supervisor.budget import Budget, Stopwatch
from upslope.doctor.supervisor.notebook import read_notebook
from upslope.doctor.supervisor.process import tells_of_a_crash
from upslope.doctor.supervisor.program import Program, find_program, find_python
from upslope.doctor.supervisor.scratch import MAX_FILES, copy_folder
from upslope.doctor.syntax import usage
from upslope.env_experiments.rules import ENV_RULES
from upslope.errors import InputError, log
from upslope.text import counted

_MAX_SOURCES = 200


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
    if updates is not None and not (_is_positive(updates) and updates == int(updates)):
        raise InputError(f"updates should be a whole number above 0, and not {updates!r}.")
    return examine(
        Path(script).expanduser(),
        [str(each) for each in args],
        python=os.fspath(python or sys.executable),
        budget=Budget(float(seconds), updates and int(updates)),
    )


def require_seconds(seconds: object) -> None:
    if not _is_positive(seconds):
        raise InputError(f"seconds should be a number above 0, and not {seconds!r}.")


def _is_positive(number: object) -> bool:
    return (
        isinstance(number, Real) and not isinstance(number, bool) and 0 < float(number) < math.inf
    )


def examine(
    target: Path | str,
    arguments: Sequence[str] = (),
    *,
    python: str = sys.executable,
    budget: Budget = Budget(),  # noqa: B008
    megabytes: float = 200,
    ignore: Iterable[str] = (),
) -> Report:
    """`target` is the path of a script or a notebook, or else the name of a module."""
    return Examination(target, arguments, python, budget, megabytes, ignore).report()


class _Stage(NamedTuple):
    """A copy of the user's folder, and how to start the script in it."""

    scratch: Path
    cwd: Path
    sources: Sources
    left_out: list[Path]
    overlay: Overlay
    run: Callable[..., process.Ending]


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
        if os.name != "posix":
            raise InputError("The doctor needs Linux or macOS. On Windows, run it under WSL.")
        self._ignored = {rule_named(name).name for name in ignore}
        self._program, self._python = find_program(target), find_python(python)
        self._arguments, self._budget, self._megabytes = arguments, budget, megabytes
        self.changed_files: list[ChangedFile] = []
        """In the user's folder, over all the runs. It is watched only where it is unprotected."""

    def report(self) -> Report:
        report, missing = self._examine({})
        # Scripts often reach into the folder above their own, for code or data.
        is_early = missing and not report.observed["backward_passes"]
        if missing and is_early and (wider := self._program.widened(missing)):
            self._program = wider
            report, _ = self._examine({})
            note = f"The script needs {missing}, so it ran again in a copy of {wider.folder}."
            report = replace(report, notes=[*report.notes, note])
        unprotected = landlock.unprotected(self._program.folder)
        if unprotected:
            unprotected += f" Only {self._program.folder} was backed up and checked for changes."
        return replace(report, unprotected=unprotected, changed_files=list(self.changed_files))

    def report_with(self, contents: Mapping[Path, bytes]) -> Report:
        """With these in place of the user's files. Call `report` first."""
        return self._examine(contents)[0]

    def episodes(
        self, contents: Mapping[Path, bytes], seconds: float, seed: int, stop: threading.Event
    ) -> Episodes:
        """A run that records only its episodes' returns. Several may go on at once."""
        with self._staged(contents, Settings(seed=seed)) as stage:
            traces = stage.scratch / "traces"
            ending = stage.run(stopwatch=Stopwatch(traces, seconds, stop))
            if cause := guards_doing(ending, stage.overlay):
                log.warning("A run of the comparison ended early. %s", cause)
            return read_episodes(traces, bool(ending.status) or tells_of_a_crash(ending.stderr))

    def _examine(self, contents: Mapping[Path, bytes]) -> tuple[Report, Path | None]:
        """The report, and any file for want of which the script crashed."""
        seconds = 0 if ENV_RULES.keys() <= self._ignored else EXPERIMENT_SECONDS
        with (
            self._staged(contents, Settings(experiment_seconds=seconds)) as stage,
            ExitStack() as stack,
        ):
            ending, sources, folder = stage.run(), stage.sources, stage.scratch / "traces"
            gc.disable()  # A trace is many small objects and no garbage.
            stack.callback(gc.enable)
            traces = [read(file) for file in sorted(folder.glob("*.trace"))]
            asides = merged_asides(traces)
            if asides.old_torch:
                raise InputError(
                    f"{self._python} has torch {asides.old_torch}, which is too old to be "
                    f"recorded. Install torch {OLDEST_TORCH}.0 or later there, or name another "
                    "with --python."
                )
            report = run_rules(traces, sources, self._ignored, read_experiments(folder))
            notes = [
                *report.notes,
                *_notes(traces, asides, sources, stage.left_out),
                *filter(None, [ending.note]),
            ]
            missing = missing_file(ending, sources, stage.cwd)
            report = replace(report, notes=notes)
            report = with_ending(report, ending, sources, missing, asides, stage.overlay)
            report = replace(report, notes=[*report.notes, *_spared_files(stage.overlay)])
            is_clean = report.verified and not (report.findings or report.crash)
            steps = None
            if is_clean and report.observed["env_steps"]:
                steps = " ".join(filter(None, [report.next_step, next_step(asides.env, sources)]))
            return replace(report, next_step=steps), missing

    @contextmanager
    def _staged(self, contents: Mapping[Path, bytes], task: Settings) -> Iterator[_Stage]:
        """`task` holds the settings that say what the recorder is to do."""
        program, folder = self._program, self._program.folder
        with ExitStack() as stack:
            scratch = _temporary_folder(stack, None)
            # The path of a socket in it may have only about 100 characters.
            tmp = _temporary_folder(stack, "/tmp" if os.access("/tmp", os.W_OK) else None)
            copy = scratch / "copy"
            left_out = copy_folder(folder, program.script, copy, self._megabytes, program.needs)
            for file, content in contents.items():
                (copy / file.relative_to(folder)).write_bytes(content)
            script, sources = _script_in_copy(program, copy)
            cwd = copy / program.cwd.relative_to(folder)
            neighbours = sorted(
                (script.parent if script else copy).rglob("*.py"), key=lambda file: len(file.parts)
            )
            used = usage([*filter(None, [script]), *neighbours[:_MAX_SOURCES]])
            start = ["-m", program.module] if program.module else [str(script)]
            command = [self._python, *start, *(_in_copy(x, folder, copy) for x in self._arguments)]
            roots = [program.import_root, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
            import_path = [_in_copy(str(Path(x).resolve()), folder, copy) for x in roots if x]
            settings = replace(
                task, folder=str(folder), copy=f"{copy}{os.sep}", tmp=str(tmp), **used._asdict()
            )

            def run(stopwatch: Stopwatch | None = None) -> process.Ending:
                with ExitStack() as watching:
                    changed_files: list[ChangedFile] = []
                    if landlock.unprotected(folder):
                        changed_files = watching.enter_context(backed_up(folder, [scratch, tmp]))
                    ending = process.run(
                        command, cwd, scratch, self._budget, settings, import_path, stopwatch
                    )
                self.changed_files += changed_files
                return ending

            overlay = Overlay(str(folder), str(copy), str(scratch), str(tmp))
            yield _Stage(scratch, cwd, sources, left_out, overlay, run)


def _temporary_folder(stack: ExitStack, parent: str | None) -> Path:
    folder = tempfile.TemporaryDirectory(prefix="upslope-", dir=parent, ignore_cleanup_errors=True)
    return Path(stack.enter_context(folder)).resolve()


def _in_copy(text: str, folder: Path, copy: Path) -> str:
    """Points the folder's full path at the copy."""
    return re.sub(rf"(?<![^=:,\s]){re.escape(str(folder))}(?=/|$)", lambda _: str(copy), text)


def _script_in_copy(program: Program, copy: Path) -> tuple[Path | None, Sources]:
    """A notebook is written out as a script."""
    folder, here = program.folder, Path.cwd().resolve()
    near = folder.is_relative_to(here) or here.is_relative_to(folder)
    shown_as = Path(os.path.relpath(folder)) if near else folder
    sources = Sources(copy, folder, shown_as, script=program.script)
    if program.script is None:
        return None, sources
    name = program.script.relative_to(folder)
    if not (copy / name).exists():
        raise InputError(f"{program.script} could not be read. Check its permissions.")
    if not program.is_notebook:
        return copy / name, sources
    notebook = read_notebook(copy / name, program.script, lambda x: _in_copy(x, folder, copy))
    script = copy / f"{name}.py"
    script.write_text(notebook.code, encoding="utf-8", errors="replace")
    return script, replace(sources, notebook=(script, notebook, str(sources.shown_as / name)))


def _spared_files(overlay: Overlay) -> Iterator[str]:
    """Name the files that the script would have overwritten, apart from libraries' caches."""
    files = []
    for file in overlay.replaced_files():
        if "/." not in file and "/__pycache__/" not in file:
            files.append(file)
    if files:
        yield (
            f"The script wrote to {counted(len(files), 'file')} outside its folder, such as "
            f"{files[0]}. The doctor sent that to a copy, which only the script's Python code saw."
        )


def _notes(
    traces: list[Trace], asides: Asides, sources: Sources, left_out: list[Path]
) -> Iterator[str]:
    if asides.stand_in_values:
        yield (
            f"`gym` is not installed, so Gymnasium stood in for it, with "
            f"{asides.stand_in_values} values from `step`."
        )
    if sources.notebook and (skipped := sources.notebook[1].skipped):
        places = ", ".join(f"cell {cell} line {line}" for cell, line in skipped[:10])
        yield (
            f"Magics and shell commands were skipped: {places}{', and more' * (len(skipped) > 10)}."
        )
    if left_out:
        yield (
            f"The script's copy of its folder lacks {counted(len(left_out), 'file')}, such as "
            f"{left_out[0]}. Python reads the real ones, but compiled libraries and other "
            f"programs miss them. The copy takes up to {MAX_FILES:,} files and --copy-mb."
        )
    for trouble in [each for trace in traces for each in trace.troubles][:1]:
        yield f"The recorder missed some calls: {trouble.strip().splitlines()[-1]}"
