"""What a page needs of one run, read from its folder. The run may be going on, or have crashed.

A *row* is the metrics of one update, by name: one line of `metrics.jsonl`.
"""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from upslope.arrays import Array
from upslope.config.file import fingerprints_in, read_versions
from upslope.config.goal import EVAL, INFO
from upslope.config.run import RunConfig
from upslope.credentials import redacted
from upslope.envs.info import MAX_KEYS
from upslope.storage.folder import METRICS, SETTINGS, read_run_config, settings_file
from upslope.storage.logs import Row, Status, read_rows, read_status, warm_up_episodes

_STANDARD_COLUMNS = (
    "step",
    "seconds",
    "return",
    "eval_return",
    "length",
    "episodes",
    "entropy",
    "approx_kl",
    "clip_fraction",
    "explained_variance",
    "grad_norm",
)
_MAX_INFO_KEYS = MAX_KEYS + 1
"""A run logs up to `MAX_KEYS` of the env's own metrics, plus the one that its `metric` names."""
_LARGEST_NUMBER = 1e300
"""Differences of larger numbers could overflow."""


class Metrics:
    """The metrics that pages show, as one column each. Rows would take ten times the memory."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._columns = {name: array("d") for name in _STANDARD_COLUMNS}
        self.info_keys: list[str] = []
        """The env's own metrics, each as `info/KEY`, whether training or an evaluation gave it."""

        seen_keys: set[str] = set()
        for row in rows:
            has_new_key = not row.keys() <= seen_keys
            if has_new_key:
                seen_keys.update(row)
                self._add_info_columns(row)
            for name, column in self._columns.items():
                column.append(_number_or_nan(row.get(name)))

    def __len__(self) -> int:
        return len(self._columns["step"])

    def column(self, name: str) -> Array:
        """Return a metric's value in each row, with NaN where it is not defined."""
        if name not in self._columns:
            return np.full(len(self), math.nan)
        return np.frombuffer(self._columns[name])

    def curve(self, name: str, against: str = "step") -> tuple[Array, Array]:
        """Return x and y for a plot of one metric against another, wherever both are defined."""
        x = self.column(against)
        y = self.column(name)
        is_defined = np.isfinite(x) & np.isfinite(y)
        return x[is_defined], y[is_defined]

    def last(self, name: str) -> float | None:
        """Return a metric's latest value, or None if it has never been defined."""
        _, values = self.curve(name)
        if len(values) == 0:
            return None
        return float(values[-1])

    def varies(self, name: str) -> bool:
        """Say whether a metric has had more than one value, in training or in evaluations."""
        values = np.concatenate([self.curve(name)[1], self.curve(EVAL + name)[1]])
        return len(values) > 0 and not np.allclose(values, values[0], rtol=1e-9, atol=0)

    def _add_info_columns(self, row: Row) -> None:
        """Start the columns `info/KEY` and `eval_info/KEY` for each such key that is new."""
        for key in row:
            name = key.removeprefix(EVAL)
            is_new = name.startswith(INFO) and name not in self._columns
            if is_new and len(self.info_keys) < _MAX_INFO_KEYS:
                self.info_keys.append(name)
                undefined_so_far = [math.nan] * len(self)
                self._columns[name] = array("d", undefined_so_far)
                self._columns[EVAL + name] = array("d", undefined_so_far)


def _number_or_nan(value: object) -> float:
    """Return a number of a usable size as it is, and NaN for anything else."""
    if isinstance(value, float | int) and abs(value) < _LARGEST_NUMBER:
        return value
    return math.nan


@dataclass(frozen=True)
class RunData:
    """A run's settings, status and metrics, as they stood when its folder was read."""

    path: Path
    config: RunConfig
    versions: dict[str, Any]
    """The versions of the libraries that it trained with, and the fingerprints of its code."""
    status: Status
    metrics: Metrics
    begun: bool
    """Whether the run has resolved its settings, such as each `auto`, and saved them. Until then,
    its folder holds only the settings that were requested."""

    @property
    def env(self) -> str:
        """The env's short name, without its file or module."""
        if self.status.env:
            return self.status.env
        if not self.config.env:
            return "an unnamed env"
        return self.config.env.rpartition(":")[2]

    @property
    def ending(self) -> str:
        """How the run ended: finished, stopped or failed. One that has not is unfinished."""
        if self.status.ending is not None:
            return self.status.ending
        steps_taken = self.metrics.last("step") or 0
        return "finished" if steps_taken >= self.config.steps else "unfinished"

    @property
    def highest_return(self) -> float | None:
        """The highest mean return in any row, leaving out the run's earliest rows.

        Those rows average too few episodes to be a fair sample, and training skips them too when it
        chooses its best policy. If the whole run has too few episodes, this is its last return.
        """
        total_episodes = self.metrics.last("episodes") or 0
        enough_episodes = min(warm_up_episodes(self.config.algorithm.envs), total_episodes)
        is_too_early = self.metrics.column("episodes") < enough_episodes
        returns = self.metrics.column("return")
        return max(returns[np.isfinite(returns) & ~is_too_early].tolist(), default=None)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Every setting by name, with each of the env's options as `env_options.NAME`."""
        settings = self.config.flat()
        env_options = redacted(settings.pop("env_options"))  # An earlier release stored secrets.
        settings["wrappers"] = ", ".join(self.config.wrappers) or "none"
        for name, value in env_options.items():
            settings[f"env_options.{name}"] = value
        for name, value in redacted(settings.pop("eval_env_options", {})).items():
            settings[f"eval_env_options.{name}"] = value
        return settings

    @cached_property
    def experiment(self) -> dict[str, Any]:
        """All that defines the run: its settings, and the fingerprints of the code they name."""
        return self.settings | fingerprints_in(self.versions)


def read_run_data(folder: Path) -> RunData:
    """Read a run folder. Raises `InputError` if it holds no run."""
    config = read_run_config(folder)
    file = settings_file(folder)
    return RunData(
        path=folder,
        config=config,
        metrics=Metrics(read_rows(folder / METRICS)),
        versions=read_versions(file),
        status=read_status(folder),
        begun=file.name == SETTINGS,
    )
