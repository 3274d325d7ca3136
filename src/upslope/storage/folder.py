"""The run folder: creating it, locking it, and following it if it moves."""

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
from upslope.storage.trust import code_named, remember_code, require_trust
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

_TRAINED = (METRICS, POLICY, BEST, CHECKPOINTS)

_PAGE_TITLE = " · Upslope</title>".encode()
_PAGE_HEAD_BYTES = 8192

_RELEASE_SECONDS = 3.0
"""`resume` waits this long for a process that has just been stopped to save and leave."""

T = TypeVar("T")


class RunFolder:
    """It holds the folder's lock until `stack` closes, and follows the folder if that is moved."""

    def __init__(
        self, name: Path, config: RunConfig, stack: ExitStack, patience: float = 0
    ) -> None:
        self.config, self._stack = config, stack
        self.step: int | None = None
        """Of the newest checkpoint, once this process has begun to train."""
        self.fingerprints: dict[str, str] = {}
        """Of the code that the run has been trained on, for `settle`."""
        self._hold(name, patience)

    @property
    def path(self) -> Path:
        """Absolute. It raises `FolderGoneError` if there is no such folder any more."""
        return self._folder.path

    @property
    def name(self) -> Path:
        """For messages and results."""
        return self._folder.name

    def write(self, action: Callable[[Path], T]) -> T:
        """Call `action` with the folder's path, and again if the folder moves from under it."""
        while True:
            path = self.path
            try:
                return action(path)
            except (Error, OSError):
                if self.path == path:
                    raise

    def settle(self, config: RunConfig) -> None:
        """Record the settings that the run will use."""
        text = config_text(config, fingerprints=self.fingerprints)
        self.write(lambda path: replace_file(path / SETTINGS, text.encode()))
        delete_file(self.path / REQUEST)
        self.config = config
        remember_code(config)

    def require_contents(self) -> None:
        """A folder that has been emptied is as good as deleted."""
        if not any((self.path / name).exists() for name in (SETTINGS, METRICS)):
            raise self._folder.gone()

    def replace(self) -> None:
        """Take a new folder beside the one that is gone, whose name another run may want."""
        lost = absolute(self.name)
        rescued = self._stack.enter_context(fresh_folder(lost.parent, f"{lost.name}-rescued"))
        self._hold(shown(rescued), 0)
        self.step = None
        self.settle(self.config)

    def set_aside(self, names: Sequence[str]) -> Path:
        """Copy these files into a new folder inside this one, and return that folder's name."""
        with fresh_folder(self.path, "before-resume") as aside:
            for name in names:
                if (self.path / name).exists():
                    with writing(aside / name):
                        replace_file(aside / name, (self.path / name).read_bytes())
        return self.name / aside.name

    def resume_command(self) -> str:
        unnamed = {"env": self.config.env is None, "network": self.config.network == UNNAMED}
        unnamed["env_options"] = bool(unnamed_options(self.config))
        unnamed["wrappers"] = UNNAMED in self.config.wrappers
        flags = secret_flags(self.config.env_options)
        if not any(unnamed.values()):
            return command_line("upslope", "resume", self.name, *flags)
        unnamed["env_options"] |= bool(flags)
        objects = [name for name in unnamed if unnamed[name]]
        return f"upslope.resume({str(self.name)!r}, {'=..., '.join(objects)}=...)"

    def _hold(self, name: Path, patience: float) -> None:
        with _claiming(name):
            self._folder = self._stack.enter_context(locked(name, patience))


@contextmanager
def new_folder(name: Path, config: RunConfig) -> Iterator[RunFolder]:
    """The request is noted at once, so that a run killed while it loads can be resumed too. If the
    run is then refused, the folder is left as it was found."""
    path = absolute(name)
    with _claiming(name):
        made = _missing(path)
        path.mkdir(parents=True, exist_ok=True)
        if not _has_any(path, SETTINGS, *_TRAINED):
            _require_no_namesakes(name, path)
    with _held(name, config) as folder:
        if _has_any(path, SETTINGS, *_TRAINED):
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
                _withdraw(folder.path, made)
            raise


def _require_no_namesakes(name: Path, path: Path) -> None:
    """Refuse a folder in which a run would replace a file of the user's own."""
    taken = [file for file in (STATUS, REPORT, BASELINES) if (path / file).is_file()]
    if (path / REQUEST).exists():
        try:
            is_request = "upslope" in read_versions(path / REQUEST)
        except InputError:
            is_request = False
        if not is_request:
            taken.append(REQUEST)
    if taken:
        raise InputError(
            f"{name} already has {' and '.join(taken)}, which the run would replace. Name another "
            "folder, such as a new one inside it."
        )


@contextmanager
def requested(name: Path, config: RunConfig) -> Iterator[None]:
    """Create the folder and its request, and leave it unlocked for a child process."""
    with _claiming(name):
        made = _missing(path := absolute(name))
    with new_folder(name, config):
        pass
    try:
        yield
    except InputError:
        _withdraw(path, made)
        raise


@contextmanager
def old_folder(name: Path) -> Iterator[RunFolder]:
    with _held(name, read_run_config(name), _RELEASE_SECONDS) as folder:
        folder.config = read_run_config(name)  # It may have changed during the wait for the lock.
        yield folder


def holds_run(path: Path) -> bool:
    return any(os.path.exists(path / name) for name in (SETTINGS, REQUEST))  # noqa: PTH110  It never raises.


def is_record_of_a_run(file: Path) -> bool:
    """Tell a run's `settings.toml` from a config file that someone wrote."""
    return file.name in (SETTINGS, REQUEST) and _has_any(file.parent, *_TRAINED)


def require_own_page(page: Path) -> None:
    """Refuse to replace a file that Upslope did not write, unless the user has named it."""
    with suppress(OSError), absolute(page).open("rb") as file:
        if _PAGE_TITLE not in file.read(_PAGE_HEAD_BYTES):
            raise InputError(
                f"{page} is not a page of Upslope's, and would be replaced. Move it, or give "
                "another --out."
            )


def runs_in(path: Path) -> list[Path]:
    """The run folder itself; or else those in it, and in its folders of seeds."""
    inside = [*path.glob("*"), *path.glob("*/seed-*")]
    runs = [path] if holds_run(path) else sorted(filter(holds_run, inside), key=_natural)
    if not runs:
        raise InputError(f"There is no run in {path}. Give a folder that holds {SETTINGS}.")
    return runs


def settings_file(path: Path) -> Path:
    return path / (SETTINGS if (path / SETTINGS).exists() else REQUEST)


def read_run_config(path: Path) -> RunConfig:
    if not holds_run(path):
        raise InputError(f"There is no run in {path}. Give a folder that holds {SETTINGS}.")
    flat = read_config(file := settings_file(path))
    if "algorithm" not in flat:
        raise InputError(f'{file} names no algorithm. Add a line such as algorithm = "ppo".')
    try:
        return RunConfig.from_flat(flat)
    except InputError as error:
        raise InputError(f"In {file}: {error}") from None


def require_trusted_run(
    path: Path, env: str | None = None, wrappers: Sequence[str] = (), network: str | None = None
) -> None:
    """Refuse to import these names on a folder's word alone. Leave out those that the user gave."""
    wanted = code_named(env, wrappers, network)
    if not wanted:
        return
    settings = None
    with suppress(InputError):
        config = read_run_config(path)
        if set(wanted) <= set(code_named(config.env, config.wrappers, config.network)):
            settings = absolute(path) / SETTINGS
    require_trust(path, wanted, settings)


@contextmanager
def fresh_folder(parent: Path, title: str) -> Iterator[Path]:
    """Make `parent/title-N` for the lowest free N. Commands started together get one each. What
    stays empty is removed again."""
    stem = re.sub(r"[^\w.]+", "-", title)[:100]
    with _claiming(parent):
        path = absolute(parent)
        made = [] if path.exists() else [path]
        for number in itertools.count(1):
            path.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (folder := path / f"{stem}-{number}").mkdir()
                break
    try:
        yield parent / folder.name
    finally:
        with suppress(OSError):
            for empty in folder, *made:
                empty.rmdir()


def policy_file(path: Path) -> Path:
    """The policy file that a run folder holds, or the file itself."""
    file = path / POLICY if path.is_dir() else path
    if not file.exists():
        inside = min(path.glob(f"*/{POLICY}"), default=None)
        example = f", such as {inside.parent}" if inside else ""
        raise InputError(
            f"There is no policy at {file}. Give a run folder or a policy file{example}."
        )
    return file


def _has_any(path: Path, *files: str) -> bool:
    return any((path / file).exists() for file in files)


def _missing(path: Path) -> list[Path]:
    return [folder for folder in (path, *path.parents) if not folder.exists()]


def _withdraw(path: Path, made: list[Path]) -> None:
    """Remove the request and any empty folders, if the run never started."""
    if not (path / SETTINGS).exists():
        with suppress(OSError):
            for name in REQUEST, LOCK, HOLDER:
                (path / name).unlink(missing_ok=True)
            for empty in made:
                empty.rmdir()


def _natural(path: Path) -> str:
    """seed-9 comes before seed-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))


@contextmanager
def _held(name: Path, config: RunConfig, patience: float = 0) -> Iterator[RunFolder]:
    """If the run is stopped, it says how to go on."""
    with ExitStack() as stack:
        folder = RunFolder(name, config, stack, patience)
        try:
            yield folder
        except BaseException as error:
            stopped = folder.step is not None or not isinstance(error, Exception)
            if stopped and holds_run(absolute(folder.name)):
                saved = "" if folder.step is None else f"The run is saved at step {folder.step:,}. "
                command = folder.resume_command()
                log.warning("%sTo go on: %s", saved, command)
            raise


@contextmanager
def _claiming(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"A run cannot be written to {folder}: {error.strerror}. Name another folder."
        ) from error


LOCK = ".lock"
HOLDER = ".holder"
"""Names the process that has the lock. On Windows, nobody else could read that from `LOCK`."""


@contextmanager
def locked(name: Path, patience: float = 0) -> Iterator[FollowedFolder]:
    """Waits for `patience` seconds. The system drops a lock however its process ends."""
    from filelock import FileLock, Timeout  # Too slow an import for `--help`.

    with closing(FollowedFolder(name)) as folder:
        lock = FileLock(folder.path / LOCK, timeout=patience)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"{name} is in use by another process{_holder(folder.path)}. Stop that one, or "
                "let it finish."
            ) from None
        try:
            with suppress(OSError):
                (folder.path / HOLDER).write_text(f"pid {os.getpid()} on {socket.gethostname()}")
            yield folder
        finally:
            with suppress(OSError, FolderGoneError):
                (folder.path / HOLDER).unlink()
            lock.release()


def _holder(folder: Path) -> str:
    with suppress(OSError, ValueError):
        if text := (folder / HOLDER).read_text():
            return f" ({text:.300})"
    return ""
