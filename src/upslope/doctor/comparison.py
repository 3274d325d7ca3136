"""`--compare`: runs the original and the patched script, and says whether the patched one learns
better. That is another question than whether the fault is gone."""

import math
import statistics
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from upslope.doctor.findings import labelled
from upslope.doctor.recorder.episodes import SUFFIX
from upslope.errors import log
from upslope.stats import Difference, paired_difference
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
    processes: list[str] = field(default_factory=list)
    """The process that played each. It may be empty if there was one."""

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
        """Tell whether each process played what one of the other run's did, as far as both got.

        Which of two processes ends an episode first is a matter of timing, and does not count.
        """
        ours, theirs = self._by_process(), other._by_process()
        if not (ours and theirs):
            return ours == theirs
        for episodes in ours:
            if not any(episodes[: len(twin)] == twin[: len(episodes)] for twin in theirs):
                return False
        return True

    @property
    def varies(self) -> bool:
        """Whether its episodes differ. If not, as when all fail alike, any seed might give them."""
        return len(set(self.returns)) > 1

    def _by_process(self) -> list[list[tuple[int, float]]]:
        played: dict[str, list[tuple[int, float]]] = {}
        processes = self.processes or [""] * len(self.returns)
        for process, length, total in zip(processes, self.lengths, self.returns, strict=True):
            played.setdefault(process, []).append((length, total))
        return list(played.values())


def read_episodes(traces: Path, crashed: bool) -> Episodes:
    rows = []
    for file in traces.glob(f"*{SUFFIX}"):
        for line in file.read_text().split("\n")[:-1]:
            ended, steps, total = line.split()
            if int(steps) and math.isfinite(float(total)):
                rows.append((float(ended), int(steps), float(total), file.stem))
    rows.sort(key=lambda row: row[0])
    lengths = [row[1] for row in rows]
    returns = [row[2] for row in rows]
    return Episodes(lengths, returns, crashed, [row[3] for row in rows])


Run = Callable[[Mapping[Path, bytes], float, int, threading.Event], Episodes]
"""Takes the files to replace, the seconds, a seed, and an event that says to stop at once."""


@dataclass(frozen=True)
class Comparison:
    seconds: float
    original: list[Episodes]
    patched: list[Episodes]
    repeats: int = 0
    """How many more seeds were run, and left out because they repeated one of these."""

    @property
    def gain(self) -> Difference | None:
        return paired_difference(
            *([run.score for run in runs] for runs in (self.patched, self.original))
        )

    @property
    def learns_better(self) -> bool:
        """A patched run that crashed, or that ended no episode, counts against it."""
        gain, all_ran = self.gain, all(run.returns and not run.crashed for run in self.patched)
        return gain is not None and gain.is_above_zero and all_ran

    @property
    def does_harm(self) -> bool:
        """Whether the patched script clearly learns worse, or crashed in more runs."""
        gain = self.gain
        if gain is not None and gain.is_below_zero:
            return True
        return _crashes(self.patched) > _crashes(self.original)

    def as_json(self) -> dict[str, Any]:
        def side(runs: list[Episodes]) -> dict[str, Any]:
            return {
                "scores": [run.score if run.returns else None for run in runs],
                "crashes": _crashes(runs),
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
        crashes = ""
        for name, side in ("original", self.original), ("patched script", self.patched):
            if _crashes(side):
                crashes += f" The {name} crashed in {counted(_crashes(side), 'run')}."
        if gain is None:
            text = f"unknown. No episode ended in one of the two scripts.{crashes}"
            return labelled("Learns better", text)

        if gain.interval is None:
            answer = "unknown"
        elif self.learns_better:
            answer = "yes"
        elif gain.is_below_zero:
            answer = "no"
        else:
            answer = "not shown"
        text = (
            f"{answer}. Over {counted(gain.pairs, 'seed')} of up to "
            f"{counted(self.seconds, 'second')}, the last episodes paid {figure(gain.policy)} with "
            f"the patch and {figure(gain.baseline)} without ({gain})."
        )
        if self.repeats and len(self.original) == 1:
            text += " The script repeats itself whatever torch's seed is, so it counts only once."
        elif self.repeats:
            text += f" {counted(self.repeats, 'more seed')} only repeated one of those."
        if unscored := len(self.original) - gain.pairs:
            text += f" On {counted(unscored, 'more seed')}, one of the two ended no episode."
        return "\n".join([*self._plot(), labelled("Learns better", text + crashes)])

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


def _crashes(runs: list[Episodes]) -> int:
    return sum(run.crashed for run in runs)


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
    repeats = 0
    stop = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        try:
            for seed in range(SEEDS):
                log.info("Comparing them on seed %d of %d...", seed + 1, SEEDS)
                started = [pool.submit(run, files, seconds, seed, stop) for files in ({}, patched)]
                pair = [each.result() for each in started]
                if not any(_is_a_repeat(pair, earlier) for earlier in pairs):
                    pairs.append(pair)
                    continue
                repeats += 1
                if len(pairs) == 1:  # The seed has no effect, so the others would repeat it too.
                    break
        finally:
            stop.set()
    return Comparison(seconds, [pair[0] for pair in pairs], [pair[1] for pair in pairs], repeats)


def _is_a_repeat(pair: list[Episodes], earlier: list[Episodes]) -> bool:
    """Tell whether either script only played an earlier run again.

    One whose episodes are all alike does not count as that, if the seed did change the other.
    """
    repeated = [run for run, old in zip(pair, earlier, strict=True) if run.repeats(old)]
    return len(repeated) == len(pair) or any(run.varies for run in repeated)
