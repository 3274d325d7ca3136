"""`--seeds`: one run for each seed, trained side by side and then compared."""

import json
import os
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from upslope.cli.report import compare
from upslope.cli.terminal import Outcome, say
from upslope.config.env_options import encoded
from upslope.config.run import RunConfig, wrapper_flags
from upslope.config.validation import has_thousands_comma
from upslope.credentials import secret_options
from upslope.errors import InputError, RunError, ending, log
from upslope.files import FollowedFolder
from upslope.parallel.processes import JOB_NUMBER, cores
from upslope.storage.folder import REPORT, holds_run, read_run_config, requested
from upslope.text import command_line, counted


def train_seeds(parent: Path, config: RunConfig, words: list[str]) -> Outcome:
    """Every seed's request is noted first, so that `resume` also finds those that never began."""
    for word in filter(has_thousands_comma, words):
        raise InputError(f"In --seeds {word}, a comma parts two seeds. Write each without one.")
    seeds = " ".join(words).replace(",", " ").split()
    configs = {each.seed: each for each in (config.replace(seed=seed) for seed in seeds)}
    if len(configs) < len(seeds) or not seeds:
        raise InputError("Give each seed once, as in --seeds 1 2 3. Equal seeds make equal runs.")
    if holds_run(parent):
        raise InputError(f"{parent} already holds a run. Name another folder.")
    folders = {parent / f"seed-{seed}": each for seed, each in configs.items()}
    with ExitStack() as stack:
        for folder, each in folders.items():
            stack.enter_context(requested(folder, each))
        # The folders alone would not do: they hold no secrets, and their code needs trust.
        flags = [f"--env={config.env}", *wrapper_flags(config.wrappers)]
        if config.network is not None:
            flags.append(f"--network={config.network}")
        names = secret_options(config.env_options)
        secrets = {name: config.env_options[name] for name in names}
        return train_together(parent, list(folders), flags, secrets)


def train_together(
    parent: Path, folders: list[Path], flags: list[str], options: dict[str, Any]
) -> Outcome:
    """Run `upslope resume` on each folder, with these flags and these further env options."""
    with closing(FollowedFolder(parent)) as followed:
        pool = SeedPool(followed, [folder.name for folder in folders], flags, options, say)
        say(f"Training {counted(len(folders), 'run')} in {parent}, {pool.width} at a time")
        failures = pool.train()
        parent = followed.name
    outcome = compare([parent], parent / REPORT)
    if failures:
        raise RunError("\n".join([*failures, f"The rest have finished. Report: {parent / REPORT}"]))
    text = f"{outcome.text!s}\n{_verdict([parent / folder.name for folder in folders])}"
    return Outcome({"path": str(parent), **outcome.result}, text, outcome.status)


def _verdict(folders: list[Path]) -> str:
    from upslope.report.learning import NO_VERDICT, check_command, learning_of
    from upslope.report.run_data import read_run_data

    runs = [read_run_data(folder) for folder in folders]
    judged = list(filter(None, map(learning_of, runs)))
    counts = Counter(
        f"{each.headline}{f', and {each.trend}' if each.trend else ''}" for each in judged
    )
    verdict = " ".join(f"{text}: {count} of {len(runs)}." for text, count in counts.items())
    if judged and all(each.needs_check for each in judged):
        verdict += f" To find out why: {check_command(runs[0].config)}"
    return verdict or NO_VERDICT


SEED_WORKER = "UPSLOPE_SEED_WORKER"
"""The environment variable that tells a process to stop when its standard input closes. It holds
env options as JSON, since other users could read a secret on a command line."""

_ERROR = "error: "
_REFUSED = 2


class SeedPool:
    def __init__(
        self,
        parent: FollowedFolder,
        names: list[str],
        flags: list[str],
        options: dict[str, Any],
        say: Callable[[str], None],
    ) -> None:
        """`names` are those of the run folders in `parent`."""
        self._parent, self._names, self._flags, self._say = parent, names, flags, say
        self._options = options
        folders = [parent.name / name for name in names]
        each = max(getattr(read_run_config(folder).algorithm, "workers", 1) for folder in folders)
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
                log.warning("Saving each run. To go on: %s", command)
                raise
            finally:
                with self._starting:
                    self._stopped = True
                for process in self._processes:
                    assert process.stdin is not None
                    process.stdin.close()

    def _resume(self, name: str) -> str | None:
        folder = self._parent.name / name
        variables = {
            "OMP_NUM_THREADS": str(self._threads),
            SEED_WORKER: json.dumps(encoded(self._options)),
            JOB_NUMBER: str(self._names.index(name)),
        }
        with self._starting:
            if self._stopped:
                return None
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "upslope", "resume", *self._flags, "--", folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env=os.environ | variables,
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
