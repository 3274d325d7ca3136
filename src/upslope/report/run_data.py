"""What a page needs of one run, read from its folder. The run may be going on, or have crashed."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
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

_SHOWN = {
    *("step", "seconds", "return", "eval_return", "length", "episodes"),
    *("entropy", "approx_kl", "clip_fraction", "explained_variance", "grad_norm"),
}


class Metrics:
    """Rows as columns, which take a tenth of their memory."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._columns = {name: array("d") for name in _SHOWN}
        self.info_keys: list[str] = []
        """Each `info/KEY` that training or an evaluation gave."""
        known: set[str] = set()
        for index, row in enumerate(rows):
            if not row.keys() <= known:
                known.update(row)
                self._add_info_columns(row, index)
            for name, column in self._columns.items():
                column.append(_number(row.get(name)))

    def _add_info_columns(self, row: Row, length: int) -> None:
        for name in (key.removeprefix(EVAL) for key in row):
            is_new = name.startswith(INFO) and name not in self._columns
            if is_new and len(self.info_keys) <= MAX_KEYS:  # The metric's key may be one more.
                self.info_keys.append(name)
                for key in name, EVAL + name:
                    self._columns[key] = array("d", [math.nan]) * length

    def __len__(self) -> int:
        return len(self._columns["step"])

    def column(self, name: str) -> Array:
        """NaN where it is not defined."""
        if name not in self._columns:
            return np.full(len(self), math.nan)
        return np.frombuffer(self._columns[name])

    def curve(self, name: str, against: str = "step") -> tuple[Array, Array]:
        """x and y, wherever both are defined."""
        x, y = self.column(against), self.column(name)
        defined = np.isfinite(x) & np.isfinite(y)
        return x[defined], y[defined]

    def last(self, name: str) -> float | None:
        _, values = self.curve(name)
        return float(values[-1]) if len(values) else None


@dataclass(frozen=True)
class RunData:
    path: Path
    config: RunConfig
    versions: dict[str, Any]
    status: Status
    metrics: Metrics
    begun: bool

    @property
    def env(self) -> str:
        return self.status.env or (self.config.env or "an unnamed env").rpartition(":")[2]

    @property
    def ending(self) -> str:
        reached = (self.metrics.last("step") or 0) >= self.config.steps
        return self.status.ending or ("finished" if reached else "unfinished")

    @property
    def highest_return(self) -> float | None:
        """Once enough episodes have ended to be a fair sample, as for the best policy. In a run
        with fewer, it is the last return."""
        enough = min(
            warm_up_episodes(self.config.algorithm.envs), self.metrics.last("episodes") or 0
        )
        returns = self.metrics.column("return")[~(self.metrics.column("episodes") < enough)]
        return max(returns[np.isfinite(returns)].tolist(), default=None)

    @property
    def settings(self) -> dict[str, Any]:
        """With each of the env's options as a setting of its own."""
        flat = self.config.flat()
        given = redacted(flat.pop("env_options"))  # An earlier release stored secrets.
        options = {f"env_options.{name}": value for name, value in given.items()}
        flat["wrappers"] = ", ".join(self.config.wrappers) or "none"
        return flat | options

    @property
    def experiment(self) -> dict[str, Any]:
        """The settings, and the fingerprints of the code that they name."""
        return self.settings | fingerprints_in(self.versions)


def read_run_data(folder: Path) -> RunData:
    config, file = read_run_config(folder), settings_file(folder)
    metrics = Metrics(read_rows(folder / METRICS))
    return RunData(
        folder, config, read_versions(file), read_status(folder), metrics, file.name == SETTINGS
    )


def _number(value: Any) -> float:
    """NaN for anything else, and for a number too large to take differences of."""
    return value if isinstance(value, float | int) and -1e300 < value < 1e300 else math.nan
