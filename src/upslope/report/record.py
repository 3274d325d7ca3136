"""What a page needs of one run, read from its folder. The run may be going on, or have crashed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from upslope.arrays import Array
from upslope.runs.config import fingerprints_in, read_versions
from upslope.runs.folder import METRICS, SETTINGS, read_job, settings_file
from upslope.runs.metrics import Row, fair_sample, read_rows
from upslope.runs.status import Status, read_status
from upslope.settings.job import Job

_SHOWN = (
    *("step", "seconds", "return", "eval_return", "length", "episodes"),
    *("entropy", "approx_kl", "clip_fraction", "explained_variance", "grad_norm"),
)


class Metrics:
    """Rows as columns, which take a tenth of their memory."""

    def __init__(self, rows: Iterable[Row]) -> None:
        numbers = (tuple(map(_number, map(row.get, _SHOWN))) for row in rows)
        self._table = np.fromiter(numbers, [(name, float) for name in _SHOWN])

    def __len__(self) -> int:
        return len(self._table)

    def column(self, name: str) -> Array:
        """NaN where it is not defined."""
        return self._table[name]

    def curve(self, name: str, against: str = "step") -> tuple[Array, Array]:
        """x and y, wherever both are defined."""
        x, y = self._table[against], self._table[name]
        defined = np.isfinite(x) & np.isfinite(y)
        return x[defined], y[defined]

    def last(self, name: str) -> float | None:
        _, values = self.curve(name)
        return float(values[-1]) if len(values) else None


@dataclass(frozen=True)
class Record:
    path: Path
    job: Job
    versions: dict[str, Any]
    status: Status
    metrics: Metrics
    begun: bool

    @property
    def env(self) -> str:
        return self.status.env or (self.job.env or "an unnamed env").rpartition(":")[2]

    @property
    def ending(self) -> str:
        reached = (self.metrics.last("step") or 0) >= self.job.steps
        return self.status.ending or ("finished" if reached else "unfinished")

    @property
    def highest_return(self) -> float | None:
        """Once enough episodes have ended to be a fair sample, as for the best policy. In a run
        with fewer, it is the last return."""
        enough = min(fair_sample(self.job.algorithm.envs), self.metrics.last("episodes") or 0)
        returns = self.metrics.column("return")[~(self.metrics.column("episodes") < enough)]
        return max(returns[np.isfinite(returns)].tolist(), default=None)

    @property
    def settings(self) -> dict[str, Any]:
        """With each of the env's options as a setting of its own."""
        flat = self.job.flat()
        options = {f"env_options.{name}": value for name, value in flat.pop("env_options").items()}
        return flat | options

    @property
    def experiment(self) -> dict[str, Any]:
        """The settings, and the fingerprints of the code that they name."""
        return self.settings | fingerprints_in(self.versions)


def read_record(folder: Path) -> Record:
    job, file = read_job(folder), settings_file(folder)
    metrics = Metrics(read_rows(folder / METRICS))
    return Record(
        folder, job, read_versions(file), read_status(folder), metrics, file.name == SETTINGS
    )


def _number(value: Any) -> float:
    """NaN for anything else, and for a number too large to take differences of."""
    return value if isinstance(value, float | int) and -1e300 < value < 1e300 else math.nan
