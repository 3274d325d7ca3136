"""Runs that train side by side, each as an `upslope resume` of its own folder."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed

from upslope.errors import InputError, ending
from upslope.paths import FollowedFolder
from upslope.runs.folder import read_job
from upslope.wording import command_line
from upslope.workers import cores

MEMBER = "UPSLOPE_TEAM_MEMBER"
"""The environment variable that tells a process to stop when its standard input closes."""

_ERROR = "error: "
_REFUSED = 2


class Team:
    def __init__(
        self, parent: FollowedFolder, names: list[str], flags: list[str], say: Callable[[str], None]
    ) -> None:
        """`names` are those of the run folders in `parent`."""
        self._parent, self._names, self._flags, self._say = parent, names, flags, say
        folders = [parent.name / name for name in names]
        each = max(getattr(read_job(folder).algorithm, "workers", 1) for folder in folders)
        self.width = max(1, min(len(folders), cores() // each))
        self._threads = cores() // self.width
        self._processes: list[subprocess.Popen[str]] = []
        self._starting, self._stopped = threading.Lock(), False

    def train(self) -> list[str]:
        """Why each run that failed did so. The others go on; but a refusal stops them all."""
        with ThreadPoolExecutor(self.width) as pool:
            try:
                futures = [pool.submit(self._resume, name) for name in self._names]
                return [failure for done in as_completed(futures) if (failure := done.result())]
            except (KeyboardInterrupt, SystemExit):
                command = command_line("upslope", "resume", self._parent.name)
                logging.getLogger("upslope").warning("Saving each run. To go on: %s", command)
                raise
            finally:
                with self._starting:
                    self._stopped = True
                for process in self._processes:
                    assert process.stdin is not None
                    process.stdin.close()

    def _resume(self, name: str) -> str | None:
        folder = self._parent.name / name
        with self._starting:
            if self._stopped:
                return None
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "upslope", "resume", *self._flags, "--", folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env={**os.environ, "OMP_NUM_THREADS": str(self._threads), MEMBER: "1"},
                errors="replace",
            )
            self._processes.append(process)
        error = ""
        with process:
            for line in process.stderr or ():
                if error or line.startswith(_ERROR):
                    error += line
                elif not self._stopped:
                    self._say(f"{folder.name}: {line.rstrip()}")
        reason = error.removeprefix(_ERROR).strip() or f"It {ending(process.returncode)}."
        if process.returncode == _REFUSED:
            raise InputError(reason)
        return f"{folder}: {reason}" if process.returncode else None
