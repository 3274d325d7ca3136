"""The run folder: finding and reading one, creating it, locking it, and following it if it moves.

A new folder first holds only the *request*: the settings that the user gave, so that a run killed
while it starts can be resumed. Once they have been checked against the env, the run is *settled*:
`settings.toml`, with every setting resolved, takes the request's place.

A folder's `name` is its path as the user gave it, for messages. Its `path` is absolute.
"""

import itertools
import os
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from upslope.config.env_options import secret_flags
from upslope.config.file import config_text, read_config, read_versions
from upslope.config.run import UNNAMED, RunConfig, unnamed_options
from upslope.errors import Error, InputError, log
from upslope.files import (
    FolderGoneError,
    FollowedFolder,
    absolute,
    delete_file,
    replace_file,
    shown,
    writing,
)
from upslope.storage.trust import code_named, code_named_in, remember_code, require_trust
from upslope.text import command_line

REQUEST = "request.toml"
SETTINGS = "settings.toml"
METRICS = "metrics.jsonl"
POLICY = "policy.safetensors"
BEST = "best.safetensors"
CHECKPOINTS = "checkpoints"
STATUS = "status.json"
REPORT = "report.html"
BASELINES = "baselines.json"
LOCK = ".lock"
HOLDER = ".holder"
"""Names the process that has the lock. On Windows, nobody else could read that from `LOCK`."""

_TRAINING_OUTPUTS = (METRICS, POLICY, BEST, CHECKPOINTS)

_PAGE_TITLE_ENDING = " · Upslope</title>".encode()
_PAGE_HEAD_BYTES = 8192
_LONGEST_FOLDER_TITLE = 100
_RESUME_PATIENCE_SECONDS = 3.0
"""`resume` waits this long for a process that has just been stopped to save and leave."""

T = TypeVar("T")


class RunFolder:
    """The folder of a run in progress. It stays locked until `stack` closes, even if it moves."""

    def __init__(
        self, name: Path, config: RunConfig, stack: ExitStack, patience: float = 0
    ) -> None:
        self.config = config
        self.step: int | None = None
        """The step of the newest checkpoint, once this process has begun to train."""
        self.fingerprints: dict[str, str] = {}
        """The fingerprints of the code that the run has been trained on, which `settle` records."""
        self._stack = stack
        self._folder = self._lock(name, patience)

    @property
    def path(self) -> Path:
        """The absolute path at this moment. Raises `FolderGoneError` if the folder is gone."""
        return self._folder.path

    @property
    def name(self) -> Path:
        """What messages and results call the folder."""
        return self._folder.name

    def write(self, action: Callable[[Path], T]) -> T:
        """Call `action` with the folder's path, and again if it fails because the folder moved."""
        while True:
            path = self.path
            try:
                return action(path)
            except (Error, OSError):
                has_moved = self.path != path
                if not has_moved:
                    raise

    def settle(self, config: RunConfig) -> None:
        """Record the settings that the run will use, in place of its request."""
        text = config_text(config, fingerprints=self.fingerprints)
        self.write(lambda path: replace_file(path / SETTINGS, text.encode()))
        delete_file(self.path / REQUEST)
        self.config = config
        remember_code(config)

    def require_contents(self) -> None:
        """Raise `FolderGoneError` if the folder has been emptied, which is as good as deleted."""
        if not _has_any(self.path, SETTINGS, METRICS):
            raise self._folder.gone()

    def replace(self) -> None:
        """Move the run to a new folder, `NAME-rescued-N`, after its own folder has been deleted.

        The old name is not used again, since the user may want it for another run.
        """
        lost = absolute(self.name)
        rescued = self._stack.enter_context(fresh_folder(lost.parent, f"{lost.name}-rescued"))
        self._folder = self._lock(shown(rescued), patience=0)
        self.step = None
        self.settle(self.config)

    def set_aside(self, names: Sequence[str]) -> Path:
        """Copy these files into a new folder inside this one, and return that folder's name."""
        with fresh_folder(self.path, "before-resume") as backup:
            for name in names:
                original = self.path / name
                if original.exists():
                    with writing(backup / name):
                        replace_file(backup / name, original.read_bytes())
        return self.name / backup.name

    def resume_command(self) -> str:
        """Write the command that goes on with this run.

        If the run was given Python objects that its settings cannot name, that is a Python call.
        """
        config = self.config
        eval_options = config.eval_env_options or {}
        was_python_object = {
            "env": config.env is None,
            "network": config.network == UNNAMED,
            "env_options": bool(unnamed_options(config.env_options)),
            "wrappers": UNNAMED in config.wrappers,
            "eval_env": config.eval_env == UNNAMED,
            "eval_env_options": bool(unnamed_options(eval_options)),
        }
        # Options that hold a key or a password are never stored, so they have to be given again.
        secrets = {
            "env_options": secret_flags(config.env_options),
            "eval_env_options": secret_flags(eval_options, "--eval-env-option"),
        }
        if not any(was_python_object.values()):
            return command_line("upslope", "resume", self.name, *itertools.chain(*secrets.values()))

        arguments = [repr(str(self.name))]
        for name, is_lacking in was_python_object.items():
            if is_lacking or secrets.get(name):
                arguments.append(f"{name}=...")
        return f"upslope.resume({', '.join(arguments)})"

    def _lock(self, name: Path, patience: float) -> FollowedFolder:
        with _refusing_unwritable(name):
            return self._stack.enter_context(locked(name, patience))


# Opening a folder to train in.


@contextmanager
def new_folder(name: Path, config: RunConfig) -> Iterator[RunFolder]:
    """Create and lock the folder of a new run, and write its request at once.

    If the block fails before the run is settled, the folder is left as it was found.
    """
    path = absolute(name)
    with _refusing_unwritable(name):
        created_folders = _missing_folders(path)
        path.mkdir(parents=True, exist_ok=True)
        if not _has_begun(path):
            _require_no_clashing_files(name, path)

    with _open_run(name, config) as folder:
        # This is asked again under the lock, since another process may just have begun a run here.
        if _has_begun(path):
            raise InputError(
                f"{name} already holds a run. Name another folder, or go on with it: "
                f"{command_line('upslope', 'resume', name)}"
            )
        remember_code(config)
        try:
            replace_file(path / REQUEST, config_text(config, given_only=True).encode())
            yield folder
        except Exception:
            with suppress(FolderGoneError):
                _withdraw_request(folder.path, created_folders)
            raise


@contextmanager
def requested(name: Path, config: RunConfig) -> Iterator[None]:
    """Create a folder with its request, and leave it unlocked for a child process to train in.

    If the block raises `InputError` before the run is settled, the folder is left as it was found.
    """
    with _refusing_unwritable(name):
        path = absolute(name)
        created_folders = _missing_folders(path)
    with new_folder(name, config):  # Entering writes the request, and leaving releases the lock.
        pass
    try:
        yield
    except InputError:
        _withdraw_request(path, created_folders)
        raise


@contextmanager
def existing_folder(name: Path) -> Iterator[RunFolder]:
    """Lock the folder of an existing run, to resume it."""
    with _open_run(name, read_run_config(name), _RESUME_PATIENCE_SECONDS) as folder:
        folder.config = read_run_config(name)  # It may have changed during the wait for the lock.
        yield folder


@contextmanager
def fresh_folder(parent: Path, title: str) -> Iterator[Path]:
    """Make `parent/title-N` for the lowest free N, and remove it afterwards if it is still empty.

    Commands that start together get one folder each.
    """
    stem = re.sub(r"[^\w.]+", "-", title)[:_LONGEST_FOLDER_TITLE]
    with _refusing_unwritable(parent):
        parent_path = absolute(parent)
        is_parent_new = not parent_path.exists()
        for number in itertools.count(1):
            # The parent is made at each attempt, since another command may have removed it.
            parent_path.mkdir(parents=True, exist_ok=True)
            folder = parent_path / f"{stem}-{number}"
            with suppress(FileExistsError):
                folder.mkdir()
                break
    try:
        yield parent / folder.name
    finally:
        with suppress(OSError):  # A folder that is not empty stays.
            folder.rmdir()
            if is_parent_new:
                parent_path.rmdir()


@contextmanager
def _open_run(name: Path, config: RunConfig, patience: float = 0) -> Iterator[RunFolder]:
    """Lock a run's folder for the block.

    If the block is interrupted, or fails after training has begun, log how to resume the run.
    """
    with ExitStack() as stack:
        folder = RunFolder(name, config, stack, patience)
        try:
            yield folder
        except BaseException as error:
            is_saved = folder.step is not None
            is_interrupted = not isinstance(error, Exception)
            if (is_saved or is_interrupted) and holds_run(absolute(folder.name)):
                saved_at = f"The run is saved at step {folder.step:,}. " if is_saved else ""
                log.warning("%sTo go on: %s", saved_at, folder.resume_command())
            raise


def _require_no_clashing_files(name: Path, path: Path) -> None:
    """Refuse a folder in which a new run would replace a file of the user's own."""
    clashing = []
    for file in STATUS, REPORT, BASELINES:
        if (path / file).is_file():
            clashing.append(file)
    if (path / REQUEST).exists() and not _is_written_by_upslope(path / REQUEST):
        clashing.append(REQUEST)
    if clashing:
        raise InputError(
            f"{name} already has {' and '.join(clashing)}, which the run would replace. Name "
            "another folder, such as a new one inside it."
        )


def _is_written_by_upslope(config_file: Path) -> bool:
    try:
        return "upslope" in read_versions(config_file)
    except InputError:
        return False


def _missing_folders(path: Path) -> list[Path]:
    """List the folders that making this one would create, from the innermost outwards."""
    return [folder for folder in (path, *path.parents) if not folder.exists()]


def _withdraw_request(path: Path, created_folders: list[Path]) -> None:
    """Remove the request, the lock and the folders made for them, unless the run is settled."""
    if (path / SETTINGS).exists():
        return
    with suppress(OSError):
        for name in REQUEST, LOCK, HOLDER:
            (path / name).unlink(missing_ok=True)
        for folder in created_folders:
            folder.rmdir()


@contextmanager
def _refusing_unwritable(name: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into an `InputError` that asks for another folder."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"A run cannot be written to {name}: {error.strerror}. Name another folder."
        ) from error


@contextmanager
def locked(name: Path, patience: float = 0) -> Iterator[FollowedFolder]:
    """Hold a folder's lock. Raises `InputError` if it is still taken after `patience` seconds.

    The system drops a lock however its process ends, so a crash leaves no stale one.
    """
    from filelock import FileLock, Timeout  # Too slow an import for `--help`.

    with closing(FollowedFolder(name)) as folder:
        lock = FileLock(folder.path / LOCK, timeout=patience)
        try:
            lock.acquire()
        except Timeout:
            raise _in_use_error(name, folder.path) from None
        try:
            with suppress(OSError):
                (folder.path / HOLDER).write_text(f"pid {os.getpid()} on {socket.gethostname()}")
            yield folder
        finally:
            with suppress(OSError, FolderGoneError):
                (folder.path / HOLDER).unlink()
            lock.release()


def _in_use_error(name: Path, path: Path) -> InputError:
    """Return the error for a folder that is locked, which names the process if that is known."""
    process = "another process"
    with suppress(OSError, ValueError):
        holder = (path / HOLDER).read_text()
        if holder:
            process += f" ({holder:.300})"
    return InputError(f"{name} is in use by {process}. Stop that one, or let it finish.")


# Finding and reading runs, which needs no lock.


def holds_run(path: Path) -> bool:
    """Say whether a folder has a run's settings or request."""
    # For a folder that cannot be read, this returns False, where `Path.exists` would raise.
    return os.path.exists(path / SETTINGS) or os.path.exists(path / REQUEST)  # noqa: PTH110


def runs_in(path: Path) -> list[Path]:
    """List the run folders that a path stands for. Raises `InputError` if there are none.

    That is the path itself if it holds a run. Otherwise it is every run at `path/*` or at
    `path/*/seed-N`.
    """
    if holds_run(path):
        return [path]
    runs = []
    for folder in [*path.glob("*"), *path.glob("*/seed-*")]:
        if holds_run(folder):
            runs.append(folder)
    if not runs:
        raise _no_run_error(path)
    return sorted(runs, key=_with_padded_numbers)


def settings_file(path: Path) -> Path:
    """Return the file that has a run's settings, which is its request until it is settled."""
    if (path / SETTINGS).exists():
        return path / SETTINGS
    return path / REQUEST


def read_run_config(path: Path) -> RunConfig:
    """Read and validate the settings in a run folder. Raises `InputError` if it has none."""
    if not holds_run(path):
        raise _no_run_error(path)
    file = settings_file(path)
    settings = read_config(file)
    if "algorithm" not in settings:
        raise InputError(f'{file} names no algorithm. Add a line such as algorithm = "ppo".')
    try:
        return RunConfig.from_flat(settings)
    except InputError as error:
        raise InputError(f"In {file}: {error}") from None


def policy_file(path: Path) -> Path:
    """Return the policy file in a run folder. A path that is already a file is returned as is."""
    file = path / POLICY if path.is_dir() else path
    if file.exists():
        return file
    advice = "Give a run folder or a policy file"
    nested_policy = min(path.glob(f"*/{POLICY}"), default=None)
    if nested_policy is not None:
        advice += f", such as {nested_policy.parent}"
    raise InputError(f"There is no policy at {file}. {advice}.")


def is_record_of_a_run(file: Path) -> bool:
    """Say whether a config file is a trained run's own, and not one that someone wrote."""
    return file.name in (SETTINGS, REQUEST) and _has_any(file.parent, *_TRAINING_OUTPUTS)


def require_own_page(page: Path) -> None:
    """Raise `InputError` if the file exists, and is not a page that Upslope wrote.

    Call this before writing a page to a path that the user has not named.
    """
    try:
        with absolute(page).open("rb") as file:
            head = file.read(_PAGE_HEAD_BYTES)
    except OSError:
        return
    if _PAGE_TITLE_ENDING not in head:
        raise InputError(
            f"{page} is not a page of Upslope's, and would be replaced. Move it, or give "
            "another --out."
        )


def require_trusted_run(
    path: Path,
    env: str | None = None,
    wrappers: Sequence[str] = (),
    network: str | None = None,
    eval_env: str | None = None,
    init: str | None = None,
) -> None:
    """Raise `InputError` unless the code that a run folder names is trusted.

    Importing a name such as `maze.py:Maze` runs code, and the folder may come from someone else.
    `trust.py` has the rules. Pass only the names that came from the folder, and not those that the
    user gave.
    """
    wanted = code_named(env, wrappers, network, eval_env, init)
    if not wanted:
        return
    # Code is trusted if the user's own training wrote the settings that name it. So the settings
    # file is passed on as evidence, but only if it names all of the wanted code.
    settings = None
    with suppress(InputError):
        in_settings = {(code.role, code.name) for code in code_named_in(read_run_config(path))}
        if all((code.role, code.name) in in_settings for code in wanted):
            settings = absolute(path) / SETTINGS
    require_trust(path, wanted, settings)


def _no_run_error(path: Path) -> InputError:
    return InputError(f"There is no run in {path}. Give a folder that holds {SETTINGS}.")


def _has_begun(path: Path) -> bool:
    """Say whether a run in this folder has got further than its request."""
    return _has_any(path, SETTINGS, *_TRAINING_OUTPUTS)


def _has_any(folder: Path, *names: str) -> bool:
    return any((folder / name).exists() for name in names)


def _with_padded_numbers(path: Path) -> str:
    """Pad each number in a path with zeros, so that `seed-9` sorts before `seed-10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))
