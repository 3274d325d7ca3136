"""Prepares one run of a script: a fresh copy of the user's folder, in a scratch folder."""

import ast
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from upslope.doctor.locations import NotebookScript, Sources
from upslope.doctor.recorder.overlay import Overlay
from upslope.doctor.recorder.settings import Settings
from upslope.doctor.supervisor import env_search, landlock
from upslope.doctor.supervisor.acting_loops import find_acting_loops
from upslope.doctor.supervisor.backup import ChangedFile, backed_up
from upslope.doctor.supervisor.environment import instrumented_command
from upslope.doctor.supervisor.interpreter import find_python
from upslope.doctor.supervisor.notebook import read_notebook
from upslope.doctor.supervisor.program import UserProgram, find_program
from upslope.doctor.supervisor.scratch import SCRATCH_PREFIX, copy_folder
from upslope.doctor.supervisor.source_files import parse_sources
from upslope.doctor.supervisor.source_hints import read_source_hints
from upslope.errors import InputError


@dataclass(frozen=True)
class Launch:
    """One version of the user's program, and how to start it. Nothing of it is copied yet."""

    program: UserProgram
    arguments: Sequence[str]
    python: str
    megabytes: float
    """The most to copy of the program's folder."""
    reward: str | None = None
    """The name of the function that returns the reward, if the user has given it."""
    contents: Mapping[Path, bytes | None] = field(default_factory=dict)
    """What some of the user's files are to hold in the copy. With None, the file is absent."""


def plan_launch(
    target: Path | str,
    arguments: Sequence[str],
    python: str,
    megabytes: float = 200,
    reward: str | None = None,
) -> Launch:
    """Check what the user asked to run: the path of a script or a notebook, or a module's name."""
    if os.name != "posix":
        raise InputError("The doctor needs Linux or macOS. On Windows, run it under WSL.")
    return Launch(find_program(target), arguments, find_python(python), megabytes, reward)


@dataclass(frozen=True)
class Stage:
    """A copy of the user's folder, and how to start the script in it."""

    launch: Launch
    scratch: Path
    """The folder that holds the copy, the recorder and its traces."""
    tmp: Path
    """The script's folder for temporary files."""
    sources: Sources
    left_out: list[Path]
    """The files that the copy lacks, relative to the user's folder."""
    overlay: Overlay
    """It keeps what the script's Python code writes outside the copy."""

    @property
    def program(self) -> UserProgram:
        return self.launch.program

    @property
    def traces(self) -> Path:
        return self.scratch / "traces"

    @property
    def cwd(self) -> Path:
        """Return the folder in the copy where the script starts."""
        return self.sources.copy / self.program.cwd.relative_to(self.program.folder)

    @property
    def script(self) -> Path | None:
        """Return the Python file in the copy that runs, or None for a module from elsewhere."""
        if self.sources.notebook_script:
            return self.sources.notebook_script.path
        if self.program.script is None:
            return None
        return self.sources.copy / self.program.script.relative_to(self.program.folder)

    @property
    def arguments(self) -> list[str]:
        """Return the script's arguments, with any path in the user's folder pointed at the copy."""
        return [_point_at_copy(argument, self.sources) for argument in self.launch.arguments]

    def command(self) -> list[str]:
        """Return the command that starts the script."""
        if self.program.module:
            return [self.launch.python, "-m", self.program.module, *self.arguments]
        start = [self.launch.python]
        files = self.recorder_settings.instrumented_files
        if self.script in {self.sources.copy / file for file in files}:
            start = instrumented_command(self.launch.python)
        return [*start, str(self.script), *self.arguments]

    def import_path(self) -> list[str]:
        """Return the script's package root and the user's PYTHONPATH, pointed at the copy."""
        entries = [self.program.import_root, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        folders = []
        for entry in entries:
            if entry:
                folders.append(_point_at_copy(str(Path(entry).resolve()), self.sources))
        return folders

    @cached_property
    def recorder_settings(self) -> Settings:
        """What the recorder must know of the folders, and of the script's source."""
        trees = {str(self.sources.copy / file): tree for file, tree in self.trees.items()}
        settings = Settings(
            folder=str(self.program.folder),
            copy=f"{self.sources.copy}{os.sep}",
            tmp=str(self.tmp),
            **read_source_hints(trees)._asdict(),
        )
        if self.launch.reward:
            settings.candidates = env_search.named_candidates(self.trees, self.launch.reward)
        elif env_search.has_usual_env(self.trees):
            settings.late_ending = env_search.find_late_ending(self.trees)
        else:
            settings.candidates = env_search.find_candidates(self.trees)
            settings.acting_loops = find_acting_loops(self.trees)
        return settings

    @cached_property
    def trees(self) -> dict[Path, ast.Module]:
        """The syntax of the script and of the files that it may use, by their paths in the copy."""
        return parse_sources(self.sources.copy, self.script)


@contextmanager
def staged(launch: Launch, inside: Stage | None = None) -> Iterator[Stage]:
    """Copy a program's folder for the length of a `with` block.

    With `inside`, another stage's copy is copied, so the user's later edits change nothing. The
    new folders are then made within that stage's, for a process which may write only there.
    """
    program = launch.program
    folder = program.folder
    # The script's temporary folder needs a short path. The script may make a socket in it, and a
    # socket's path is limited to about 100 characters.
    short_parent = Path("/tmp") if os.access("/tmp", os.W_OK) else None
    with (
        _temporary_folder(inside.scratch if inside else None) as scratch,
        _temporary_folder(inside.tmp if inside else short_parent) as tmp,
    ):
        copy = scratch / "copy"
        if inside:
            left_out = inside.left_out
            shutil.copytree(inside.sources.copy, copy, symlinks=True)
        else:
            left_out = copy_folder(folder, program.script, copy, launch.megabytes, program.needs)
        # The overlay hides a real file only if the copy has lost it, so each is first put there.
        for file, content in launch.contents.items():
            _write_file(copy / file.relative_to(folder), content or b"")
        overlay = Overlay(str(folder), str(copy), str(scratch), str(tmp))
        overlay.create()
        (scratch / "traces").mkdir()
        for file, content in launch.contents.items():
            if content is None and _is_own_file(copy / file.relative_to(folder)):
                (copy / file.relative_to(folder)).unlink(missing_ok=True)

        sources = Sources(copy, folder, _name_for_user(folder), script=program.script)
        if program.script and not (copy / program.script.relative_to(folder)).exists():
            raise InputError(f"{program.script} could not be read. Check its permissions.")
        if program.script and program.is_notebook:
            notebook_script = _write_notebook_script(program.script, sources)
            sources = replace(sources, notebook_script=notebook_script)
        yield Stage(launch, scratch, tmp, sources, left_out, overlay)


@contextmanager
def backed_up_if_unprotected(stages: Sequence[Stage]) -> Iterator[list[ChangedFile]]:
    """Back up the folders that were staged, unless the kernel protects them.

    The list that this yields is filled with the user's changed files when the block ends.
    """
    scratch_folders = []
    for stage in stages:
        scratch_folders += [stage.scratch, stage.tmp]
    changed_files: list[ChangedFile] = []
    changes_by_folder = []
    with ExitStack() as stack:
        for folder in dict.fromkeys(stage.program.folder for stage in stages):
            if landlock.unprotected(folder):
                changes_by_folder.append(stack.enter_context(backed_up(folder, scratch_folders)))
        yield changed_files
    for changes in changes_by_folder:
        changed_files += changes


def _is_own_file(path: Path) -> bool:
    """Tell whether a path in the copy is no folder, and leads through no link."""
    return path.parent.resolve() == path.parent and not path.is_dir()


def _write_file(file: Path, content: bytes) -> None:
    """Give a file of the copy other content. A link is replaced, and not followed."""
    if _is_own_file(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.is_symlink():
            file.unlink()
        file.write_bytes(content)


@contextmanager
def _temporary_folder(parent: Path | None) -> Iterator[Path]:
    """Make a folder under `parent`, or in the usual place, and delete it after the block."""
    with tempfile.TemporaryDirectory(
        prefix=SCRATCH_PREFIX, dir=parent, ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder).resolve()


def _name_for_user(folder: Path) -> Path:
    """Name a folder relative to the working directory if one holds the other, or else in full."""
    here = Path.cwd().resolve()
    if folder.is_relative_to(here) or here.is_relative_to(folder):
        return Path(os.path.relpath(folder))
    return folder


def _write_notebook_script(users_notebook: Path, sources: Sources) -> NotebookScript:
    """Write the copy of a notebook out as a script, which goes beside it."""
    name = users_notebook.relative_to(sources.folder)
    notebook = read_notebook(
        sources.copy / name, users_notebook, relocate=lambda path: _point_at_copy(path, sources)
    )
    script = sources.copy / f"{name}.py"
    script.write_text(notebook.code, encoding="utf-8", errors="replace")
    return NotebookScript(script, notebook, str(sources.shown_as / name))


def _point_at_copy(text: str, sources: Sources) -> str:
    """Replace the full path of the user's folder by the copy's, as in `--data=/home/me/project/x`.

    The path must stand at the start of the text, or after `=`, `:`, a comma or a space.
    """
    pattern = rf"(?<![^=:,\s]){re.escape(str(sources.folder))}(?=/|$)"
    # The replacement is a function, because `re.sub` would read backslashes in a string as escapes.
    return re.sub(pattern, lambda _: str(sources.copy), text)
