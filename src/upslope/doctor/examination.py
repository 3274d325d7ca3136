"""One examination, from a script's path to its report."""

import gc
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from upslope.doctor.analysis.trace import Trace, read
from upslope.doctor.diagnosis import diagnose
from upslope.doctor.locations import Sources
from upslope.doctor.report import Report
from upslope.doctor.supervisor import process
from upslope.doctor.supervisor.notebook import read_notebook
from upslope.doctor.supervisor.process import Budget, Ending
from upslope.doctor.supervisor.scratch import MAX_FILES, copy_folder
from upslope.doctor.supervisor.script import gym_usage
from upslope.errors import InputError
from upslope.wording import counted

_MAX_SOURCES = 200
_CRASH_LINES = 30


def examine(
    script: Path,
    arguments: Sequence[str] = (),
    *,
    python: str = sys.executable,
    budget: Budget = Budget(),  # noqa: B008
    megabytes: float = 200,
) -> Report:
    interpreter = _check(script, python)
    here, script = Path.cwd().resolve(), script.absolute().parent.resolve() / script.name
    is_notebook = script.suffix.lower() == ".ipynb"
    notebook = read_notebook(script) if is_notebook else None
    # Jupyter runs a notebook in its own folder.
    folder = here if here in script.parents and not is_notebook else script.parent
    shown_as = folder.relative_to(here) if folder.is_relative_to(here) else folder
    with tempfile.TemporaryDirectory(prefix="upslope-", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        copy = scratch / "copy"
        left_out = copy_folder(folder, script, copy, megabytes)
        program = copy / script.relative_to(folder)
        if not program.exists():
            raise InputError(f"{script} could not be read. Check its permissions.")
        sources = Sources(copy, shown_as)
        if notebook:
            program = program.with_name(f"{program.name}.py")
            program.write_text(notebook.code, errors="replace")
            sources = Sources(copy, shown_as, (program, notebook, str(shown_as / script.name)))
        neighbours = sorted(program.parent.rglob("*.py"), key=lambda file: len(file.parts))
        imports_gym, four_values = gym_usage([program, *neighbours[:_MAX_SOURCES]])
        settings = {
            "folder": str(folder),
            "copy": f"{copy}{os.sep}",
            "imports_gym": imports_gym,
            "four_values": four_values,
        }
        inside = re.compile(rf"(?<![^=:,\s]){re.escape(str(folder))}(?=/|$)")
        given = [inside.sub(lambda _: str(copy), argument) for argument in arguments]
        ending = process.run([interpreter, str(program), *given], copy, scratch, budget, settings)
        gc.disable()  # A trace is many small objects and no garbage.
        try:
            traces = [read(file) for file in sorted((scratch / "traces").glob("*.trace"))]
            report = diagnose(traces, sources)
        finally:
            gc.enable()
        notes = list(_notes(traces, ending, budget, sources, left_out))
        return _with_crash(replace(report, notes=notes), ending, sources)


def _check(script: Path, python: str) -> str:
    if os.name != "posix":
        raise InputError("The doctor needs Linux or macOS. On Windows, run it under WSL.")
    if not script.is_file():
        what = "is a folder" if script.is_dir() else "does not exist"
        raise InputError(f"{script} {what}. Name the script or notebook that starts your training.")
    interpreter = shutil.which(Path(python).expanduser())
    if interpreter is None:
        raise InputError(f"--python {python} is not a program. Name one such as .venv/bin/python.")
    return str(Path(interpreter).absolute())


def _notes(
    traces: list[Trace], ending: Ending, budget: Budget, sources: Sources, left_out: list[Path]
) -> Iterator[str]:
    for count in {trace.gym_values for trace in traces if trace.gym_values}:
        yield (
            f"`gym` is not installed, so Gymnasium stood in for it, with {count} values from "
            "`step`."
        )
    if sources.notebook and (skipped := sources.notebook[1].skipped):
        places = ", ".join(f"cell {cell} line {line}" for cell, line in skipped[:10])
        yield (
            f"Magics and shell commands were skipped: {places}{', and more' * (len(skipped) > 10)}."
        )
    if left_out:
        yield (
            f"The script's copy of its folder lacks {counted(len(left_out), 'file')}, such as "
            f"{left_out[0]}. It takes what can be read, up to {MAX_FILES:,} files and --copy-mb."
        )
    if ending.out_of_time:
        yield f"The script was stopped after {counted(budget.seconds, 'second')}."
    for trouble in [each for trace in traces for each in trace.troubles][:1]:
        yield f"The recorder missed some calls: {trouble.strip().splitlines()[-1]}"


def _with_crash(report: Report, ending: Ending, sources: Sources) -> Report:
    """A traceback from a worker counts too, though the script's status may not show it."""
    if not ending.status and not process.tells_of_a_crash(ending.stderr):
        return report
    stderr = ending.stderr.rpartition(process.CRASH_MARK)[2]
    start = stderr.rfind("Traceback (most recent call last)")
    crash = _in_users_terms(stderr[max(start, 0) :], sources)
    crash = crash or f"The script ended with status {ending.status}."
    if report.verdict == "faulty":
        return replace(report, crash=crash)
    reason = "The script crashed."
    if "EOFError: EOF when reading a line" in crash:
        reason = "The script waits for input, and the doctor gives it none."
    elif "ModuleNotFoundError" in crash:
        reason += " To run it in its own environment, name that Python with --python."
    return replace(report, verdict="inconclusive", reason=reason, crash=crash)


def _in_users_terms(traceback: str, sources: Sources) -> str:
    """Without the recorder's frames, and with the user's own paths and cells."""
    traceback = re.sub(r'  File "[^"]*upslope_recorder[^\n]*\n(    [^\n]*\n)*', "", traceback)
    if sources.notebook:
        program, notebook, name = sources.notebook

        def in_cell(match: re.Match[str]) -> str:
            cell, line = notebook.places[min(int(match[1]), len(notebook.places)) - 1]
            return f'"{name}", cell {cell}, line {line}'

        traceback = re.sub(rf'"{re.escape(str(program))}", line (\d+)', in_cell, traceback)
    prefix = "" if sources.shown_as == Path() else f"{sources.shown_as}{os.sep}"
    lines = traceback.replace(f"{sources.copy}{os.sep}", prefix).strip().splitlines()
    if len(lines) > _CRASH_LINES:
        lines[_CRASH_LINES // 2 : -_CRASH_LINES // 2] = ["  ..."]
    return "\n".join(line[:500] for line in lines)
