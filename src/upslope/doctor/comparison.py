"""`--compare`: runs the original and the patched script, and says whether the patched one learns
better. That is another question than whether the fault is gone."""

import math
import statistics
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from upslope.doctor.findings import labelled
from upslope.doctor.recorder.episodes import SUFFIX
from upslope.errors import log
from upslope.intervals import Difference, paired_difference
from upslope.text import counted, figure

SEEDS = 5
LAST_SHARE = 0.25
"""A run's score is the mean return of the episodes that ended in this last share of its steps."""

_POINTS, _ROWS = 60, 10


@dataclass(frozen=True)
class Episodes:
    """One run's, in the order of their ending."""

    lengths: list[int]
    returns: list[float]
    crashed: bool = False

    @property
    def steps(self) -> Any:
        return np.cumsum(self.lengths)

    @property
    def score(self) -> float:
        if not self.returns:
            return math.nan
        return float(
            np.mean(np.compress(self.steps >= (1 - LAST_SHARE) * self.steps[-1], self.returns))
        )

    def repeats(self, other: "Episodes") -> bool:
        shared = min(len(self.returns), len(other.returns))
        is_telling = len(set(self.returns[:shared])) > 1
        return is_telling and self.returns[:shared] == other.returns[:shared]


def read_episodes(traces: Path, crashed: bool) -> Episodes:
    lines = (
        line for file in traces.glob(f"*{SUFFIX}") for line in file.read_text().split("\n")[:-1]
    )
    rows = sorted(
        (float(at), int(steps), float(total)) for at, steps, total in map(str.split, lines)
    )
    rows = [row for row in rows if row[1] and math.isfinite(row[2])]
    return Episodes([row[1] for row in rows], [row[2] for row in rows], crashed)


Run = Callable[[Mapping[Path, bytes], float, int, threading.Event], Episodes]
"""Takes the files to replace, the seconds, a seed, and an event that says to stop at once."""


@dataclass(frozen=True)
class Comparison:
    seconds: float
    original: list[Episodes]
    patched: list[Episodes]

    @property
    def gain(self) -> Difference | None:
        return paired_difference(
            *([run.score for run in runs] for runs in (self.patched, self.original))
        )

    @property
    def learns_better(self) -> bool:
        """A patched run that crashed, or that ended no episode, counts against it."""
        gain, all_ran = self.gain, all(run.returns and not run.crashed for run in self.patched)
        return gain is not None and gain.is_clear and gain.mean > 0 and all_ran

    def as_json(self) -> dict[str, Any]:
        def side(runs: list[Episodes]) -> dict[str, Any]:
            return {
                "scores": [run.score if run.returns else None for run in runs],
                "crashes": sum(run.crashed for run in runs),
                "curve": _curve(runs),
            }

        gain = self.gain
        return {
            "seconds": self.seconds,
            "seeds": len(self.original),
            "original": side(self.original),
            "patched": side(self.patched),
            "difference": gain and gain.mean,
            "interval": gain and gain.interval,
            "learns_better": self.learns_better,
        }

    def __str__(self) -> str:
        gain = self.gain
        if gain is None:
            return labelled("Learns better", "unknown. No episode ended in one of the two scripts.")
        is_worse, runs = gain.is_clear and gain.mean < 0, counted(gain.pairs, "seed")
        answer = "yes" if self.learns_better else "no" if is_worse else "not shown"
        text = (
            f"{answer}. Over {runs} of up to {counted(self.seconds, 'second')}, the last episodes "
            f"paid {figure(gain.policy)} with the patch and {figure(gain.baseline)} without "
            f"({gain})."
        )
        if len(self.original) == 1:
            text += " The script repeats itself whatever torch's seed is, so it ran only once."
        if unscored := len(self.original) - gain.pairs:
            text += f" On {counted(unscored, 'more seed')}, one of the two ended no episode."
        for name, side in ("original", self.original), ("patched script", self.patched):
            crashes = sum(run.crashed for run in side)
            text += f" The {name} crashed in {counted(crashes, 'run')}." * bool(crashes)
        return "\n".join([*self._plot(), labelled("Learns better", text)])

    def _plot(self) -> Iterator[str]:
        curves = {"o": _curve(self.original), "#": _curve(self.patched)}
        steps, returns = zip(*(point for curve in curves.values() for point in curve), strict=True)
        low, high, end = min(returns), max(returns), max(steps)
        grid = [[" "] * _POINTS for _ in range(_ROWS)]
        for mark, curve in curves.items():
            for step, value in curve:
                row = round((_ROWS - 1) * (high - value) / (high - low or 1))
                grid[row][min(int(_POINTS * (step - 0.5) / end), _POINTS - 1)] = mark
        labels = {0: figure(high), _ROWS - 1: figure(low)}
        yield f"{'return':>9}   # patched   o original"
        for index, row_marks in enumerate(grid):
            yield f"{labels.get(index, ''):>9} |{''.join(row_marks)}".rstrip()
        yield f"{'':9} +{'-' * _POINTS}"
        yield f"{'':11}0{counted(end, 'env step'):>{_POINTS - 1}}"


def _curve(runs: list[Episodes]) -> list[tuple[int, float]]:
    """The mean return by env steps, over the stretch that all the runs cover."""
    runs = [run for run in runs if run.returns]
    end = min((int(run.steps[-1]) for run in runs), default=0)
    means: dict[int, list[float]] = {}
    for run in runs:
        parts = np.ceil(_POINTS * run.steps / end).astype(int)
        sums, counts = np.bincount(parts, run.returns), np.bincount(parts)
        known = counts.nonzero()[0]
        smooth = np.interp(np.arange(1, _POINTS + 1), known, sums[known] / counts[known])
        for part, value in enumerate(smooth.tolist(), 1):
            means.setdefault(part, []).append(value)
    return [(round(end * part / _POINTS), statistics.fmean(each)) for part, each in means.items()]


def compare(run: Run, patched: Mapping[Path, bytes], seconds: float) -> Comparison:
    """The two scripts run at the same time, so that other work on the machine slows both alike."""
    pairs: list[list[Episodes]] = []
    stop = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        try:
            for seed in range(SEEDS):
                log.info("Comparing them on seed %d of %d...", seed + 1, SEEDS)
                started = [pool.submit(run, files, seconds, seed, stop) for files in ({}, patched)]
                pair = [each.result() for each in started]
                if pairs and pair[1].repeats(pairs[0][1]):
                    break
                pairs.append(pair)
        finally:
            stop.set()
    return Comparison(seconds, [pair[0] for pair in pairs], [pair[1] for pair in pairs])
