"""Tells how a script ended early, and whether the script or the doctor is to blame."""

import os
import re
from dataclasses import replace
from pathlib import Path

from upslope.doctor.analysis.trace import Asides
from upslope.doctor.locations import Sources
from upslope.doctor.recorder.overlay import REFUSAL, Overlay
from upslope.doctor.report import Report
from upslope.doctor.supervisor import landlock
from upslope.doctor.supervisor.process import CRASH_MARK, Ending, tells_of_a_crash
from upslope.extras import has_extra, how_to_install

_MAX_LINES = 30
_MAX_OUTPUT_LINES = 40
_DENIED = re.compile(
    r"(?i)permission denied|permissionerror|readonly database|unable to open database"
)
_AFTERMATH = re.compile(r"CalledProcessError|AssertionError|FileNotFoundError|FileExistsError")
"""How a script fails once another program, or a library that only prints, could not write."""
_REPAIR = "Give it a relative path, which leads into the copy that the script runs in."


def with_ending(
    report: Report,
    ending: Ending,
    sources: Sources,
    missing: Path | None,
    asides: Asides,
    overlay: Overlay,
) -> Report:
    """`missing` is the file, if any, for want of which the script crashed."""
    if ending.status is not None and not report.observed["backward_passes"]:
        printed = ending.stdout.strip() or ("" if ending.status else ending.stderr.strip())
        output = _in_users_terms(printed, sources, _MAX_OUTPUT_LINES)
        report = replace(report, output=output or None)
    traceback = _last_traceback(ending)
    if traceback is None:
        return report
    crash = _in_users_terms(traceback, sources, _MAX_LINES)
    report = replace(report, crash=crash or f"The script ended with status {ending.status}.")
    if missing:
        cause: str | None = _why_missing(missing, sources.folder)
    else:
        cause = guards_doing(ending, overlay) or _doctors_doing(traceback, asides)
    if cause and report.reason is None:  # What was seen until then stands.
        return replace(report, notes=[*report.notes, cause])
    reason = "The script crashed." if "Traceback (most" in traceback else "The script exited early."
    if "usage" in f"{ending.stdout} {ending.stderr}".lower() and "Traceback (most" not in traceback:
        reason += " Its own arguments go after `--`."
    if "ModuleNotFoundError" in traceback or "No module named" in traceback:
        reason += " To run it in its own environment, name that Python with --python."
    if "No module named 'torch'" in traceback and not has_extra("torch"):
        reason += f" To run it in Upslope's, that needs the torch extra. {how_to_install('torch')}"
    if "CalledProcessError" in traceback and landlock.version():
        reason += " If that program writes outside the script's folder, the doctor stopped it."
    if report.findings and report.reason:
        return replace(report, reason=f"{report.reason} {cause or reason}")
    return replace(report, reason=cause or reason)


def _last_traceback(ending: Ending) -> str | None:
    """None if nothing crashed. A worker's counts too, though the exit status may not show it."""
    if not ending.status and not tells_of_a_crash(ending.stderr):
        return None
    stderr = ending.stderr.rpartition(CRASH_MARK)[2]
    return stderr[max(stderr.rfind("Traceback (most recent call last)"), 0) :]


def guards_doing(ending: Ending, overlay: Overlay) -> str | None:
    """Say how the guard on the user's files ended the script, if it did."""
    traceback = _last_traceback(ending)
    if traceback is None:
        return None
    message = _message_of(traceback)
    no_fault = "That is no fault of the script's."
    if refusal := re.search(f"{REFUSAL}.*", message):
        return f"{refusal[0]} {no_fault}"
    paths = _full_paths_in(message)
    if not _is_from_python(traceback):
        for path in paths:
            if overlay.has_only_a_shadow(path) or overlay.has_only_a_shadow(str(Path(path).parent)):
                return (
                    f"The doctor sent the script's writes to a copy, so a compiled library or "
                    f"another program did not find {path}. {no_fault} {_REPAIR}"
                )
    if not landlock.version() or any(map(_is_forbidden_anyway, paths)):
        return None
    is_aftermath = "Traceback (most" not in traceback or _AFTERMATH.search(message)
    output = ending.stderr if is_aftermath else message
    denials = [line for line in output.splitlines() if _DENIED.search(line)]
    if re.search("FileNotFoundError|FileExistsError", message):  # The script may have a typo.
        denials = [line for line in denials if _is_about(line, message)]
    if denials:
        return (
            "The script most likely stopped because the doctor lets no compiled library or other "
            f"program write to your files. {no_fault} {_REPAIR}"
        )
    return None


def _full_paths_in(text: str) -> list[str]:
    quoted = re.findall(r"['\"](/[^'\"\n]+)['\"]", text)
    return quoted + re.findall(r"(?<![\w./])/[\w./-]*\w", text)


def _is_about(denial: str, message: str) -> bool:
    """Say whether a refused write was to the path that an error names, or above or below it."""
    for refused in map(Path, _full_paths_in(denial)):
        for failed in map(Path, _full_paths_in(message)):
            if refused.is_relative_to(failed) or failed.is_relative_to(refused):
                return True
    return False


def _is_forbidden_anyway(path: str) -> bool:
    """Whether the user could not write to the file without the doctor either."""
    return os.path.lexists(path) and not os.access(path, os.R_OK | os.W_OK)


def _message_of(traceback: str) -> str:
    return "\n".join(line for line in traceback.splitlines() if not line.startswith(" "))


def _is_from_python(traceback: str) -> bool:
    """Whether one of Python's file operations failed in the overlay, as it would have outside."""
    files = re.findall(r'  File "([^"]*)", line ', traceback)
    in_guard = files and re.search(r"upslope_recorder/.*/(write_guard|overlay)\.py$", files[-1])
    return bool(in_guard and re.search(r"\[Errno \d+\]|TypeError", _message_of(traceback)))


def _doctors_doing(traceback: str, asides: Asides) -> str | None:
    frames = re.findall(r'  File "([^"]*)", line \d+, in \S+\n(?:    (.*)\n)?', traceback)
    file, statement = frames[-1] if frames else ("", "")
    error = next(iter(re.findall(r"(?m)^\w[\w.]*(?:Error|Exception|Env|Found)\b.*", traceback)), "")
    if error.startswith("EOFError: EOF when reading a line"):
        return "The script waits for input, and the doctor gives it none."
    if _is_from_python(traceback):
        return None
    names_gym = re.search(r"\bgym(nasium)?\b", error) or "/gymnasium/" in file
    in_recorder = "upslope_recorder" in file and not _passes_on(statement)
    if asides.stand_in_values and (names_gym or (in_recorder and "old_gym" in file)):
        return (
            "The script crashed where it uses `gym`, most likely through the doctor's fault: `gym` "
            "is not installed, and the doctor's stand-in lacks some of it. Install the script's "
            "own `gym`, and name that Python with --python."
        )
    if asides.uses_jit and (
        "/torch/jit/" in file or re.search(r"AttributeError.*'(_?save\w*|graph|code|_c)'", error)
    ):
        return (
            "The script stopped where it uses TorchScript, which the doctor switches off. That is "
            "no fault of the script's."
        )
    if in_recorder:
        return "The doctor's recorder crashed. That is a fault of the doctor's, not the script's."
    return None


def _passes_on(statement: str) -> bool:
    """Whether the recorder was only making a call that the script had asked for."""
    return bool(re.search(r"\(.*\*args, \*\*kwargs\)|self\.env\b", statement))


def missing_file(ending: Ending, sources: Sources, cwd: Path) -> Path | None:
    """The real file that an error names, if the copy lacks it."""
    message = _message_of(_last_traceback(ending) or "")
    names = re.findall(r"'([^'\n]+)'", message) + re.findall(r"[\w./-]*[./][\w-]+", message)
    for module in re.findall(r"No module named '(\w+)", message):  # As after `sys.path.append`.
        names += [f"{up}{module}{end}" for up in ("../", "../../") for end in (".py", "")]
    for name in names:
        wanted = os.path.normpath(cwd / name)
        real = os.path.normpath(sources.folder / os.path.relpath(wanted, sources.copy))
        from_the_copy = (cwd / name).is_relative_to(sources.copy.parent)
        if from_the_copy and os.path.lexists(real) and not os.path.lexists(wanted):
            return Path(real)
    return None


def _why_missing(file: Path, folder: Path) -> str:
    if not file.is_relative_to(folder):
        repair = "it lies outside the folder. Start the doctor in a folder that holds both"
    elif any(part.startswith(".") for part in file.relative_to(folder).parts):
        repair = "hidden folders are left out. Move it out of there"
    else:
        repair = "the copy is limited in size. Raise --copy-mb"
    return f"The script runs in a copy of its folder, and the doctor did not copy {file}: {repair}."


def _in_users_terms(text: str, sources: Sources, most_lines: int) -> str:
    """Without the recorder's frames, and with the user's own paths and cells."""
    text = re.sub(r'  File "[^"]*upslope_recorder[^\n]*\n(    [^\n]*\n)*', "", text)
    if sources.notebook:
        program, notebook, name = sources.notebook

        def in_cell(match: re.Match[str]) -> str:
            cell, line = notebook.places[min(int(match[1]), len(notebook.places)) - 1]
            return f'"{name}", cell {cell}, line {line}'

        text = re.sub(rf'"{re.escape(str(program))}", line (\d+)', in_cell, text)
    prefix = "" if sources.shown_as == Path() else f"{sources.shown_as}{os.sep}"
    lines = text.replace(f"{sources.copy}{os.sep}", prefix).strip().splitlines()
    if len(lines) > most_lines:
        lines[most_lines // 2 : -most_lines // 2] = ["  ..."]
    return "\n".join(line[:500] for line in lines)
