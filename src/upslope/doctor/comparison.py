"""`--compare`: runs the original and the patched script, and says whether the patch helps learning.

That is another question than whether the fault is gone. Both scripts run on each of a few seeds,
and the answer comes from the paired differences of the runs' scores, which are their last returns.
"""

import statistics
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from upslope.doctor.episodes import Episodes
from upslope.doctor.findings import labelled
from upslope.doctor.report import json_ready
from upslope.errors import log
from upslope.portable.wording import counted
from upslope.stats import Difference, paired_difference
from upslope.text import figure

SEEDS = 5

_CURVE_POINTS = 60
"""The points of a learning curve, which are also the columns of its plot."""
_PLOT_ROWS = 10

Run = Callable[[Mapping[Path, bytes], float, int, threading.Event], Episodes]
"""Runs the script. It takes the files to replace, the seconds, a seed, and an event that says to
stop at once."""


@dataclass(frozen=True)
class Comparison:
    """The runs of both scripts. Those at the same index had the same seed."""

    seconds: float
    original: list[Episodes]
    patched: list[Episodes]
    repeats: int = 0
    """How many more seeds were run, and left out because they repeated one of these."""

    @property
    def gain(self) -> Difference | None:
        """Return the patched scores less the original ones, or None if no seed has both."""
        return paired_difference(_scores(self.patched), _scores(self.original))

    @property
    def learns_better(self) -> bool:
        """Tell whether the gain is clear, and every patched run ended an episode with no crash."""
        gain = self.gain
        if gain is None or not gain.is_above_zero:
            return False
        return all(run.returns and not run.crashed for run in self.patched)

    @property
    def does_harm(self) -> bool:
        """Tell whether the patched script clearly learns worse, or crashed in more runs."""
        gain = self.gain
        if gain is not None and gain.is_below_zero:
            return True
        return _count_crashes(self.patched) > _count_crashes(self.original)

    def as_json(self) -> dict[str, Any]:
        """Return the value of the key `comparison` in the command's JSON."""
        difference = None
        interval = None
        if gain := self.gain:
            difference = gain.mean
            interval = gain.interval
        return {
            "seconds": self.seconds,
            "seeds": len(self.original),
            "original": _runs_as_json(self.original),
            "patched": _runs_as_json(self.patched),
            "difference": difference,
            "interval": interval,
            "learns_better": self.learns_better,
        }

    def __str__(self) -> str:
        gain = self.gain
        if gain is None:
            lines = []
            sentences = ["unknown. No episode ended in one of the two scripts."]
        else:
            lines = _plot(_mean_curve(self.original), _mean_curve(self.patched))
            sentences = [f"{self._answer(gain)}.", *self._describe_gain(gain)]
        for name, runs in ("original", self.original), ("patched script", self.patched):
            if crashes := _count_crashes(runs):
                sentences.append(f"The {name} crashed in {counted(crashes, 'run')}.")
        lines.append(labelled("Learns better", " ".join(sentences)))
        return "\n".join(lines)

    def _answer(self, gain: Difference) -> str:
        """Answer, in a word or two, whether the patched script learns better."""
        if gain.interval is None:
            return "unknown"
        if self.learns_better:
            return "yes"
        if gain.is_below_zero:
            return "no"
        return "not shown"

    def _describe_gain(self, gain: Difference) -> list[str]:
        """Return a sentence on the scores, and one on each kind of seed that did not count."""
        sentences = [
            f"Over {counted(gain.pairs, 'seed')} of up to {counted(self.seconds, 'second')}, "
            f"the last episodes paid {figure(gain.policy)} with the patch and "
            f"{figure(gain.baseline)} without ({gain})."
        ]
        if self.repeats and len(self.original) == 1:
            sentences.append(
                "The script repeats itself whatever torch's seed is, so it counts only once."
            )
        elif self.repeats:
            sentences.append(f"{counted(self.repeats, 'more seed')} only repeated one of those.")
        if unscored := len(self.original) - gain.pairs:
            seeds = counted(unscored, "more seed")
            sentences.append(f"On {seeds}, one of the two ended no episode.")
        return sentences


class _Pair(NamedTuple):
    """The two scripts' runs on one seed."""

    original: Episodes
    patched: Episodes

    def repeats(self, earlier: "_Pair") -> bool:
        """Tell whether either script only played its run of an earlier seed again.

        If only one script repeats, its returns must also vary within the run. A script that earns
        the same in every episode, as when all fail, looks like a repeat under any seed.
        """
        original_repeats = self.original.repeats(earlier.original)
        patched_repeats = self.patched.repeats(earlier.patched)
        if original_repeats and patched_repeats:
            return True
        if original_repeats:
            return self.original.varies
        return patched_repeats and self.patched.varies


def compare(run: Run, patched: Mapping[Path, bytes], seconds: float) -> Comparison:
    """Run the script with and without the patched files on each seed, leaving out repeated runs.

    The two run at the same time, so that other work on the machine slows both alike.
    """
    pairs: list[_Pair] = []
    repeats = 0
    stop = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        try:
            for seed in range(SEEDS):
                log.info("Comparing them on seed %d of %d...", seed + 1, SEEDS)
                original_run = pool.submit(run, {}, seconds, seed, stop)
                patched_run = pool.submit(run, patched, seconds, seed, stop)
                pair = _Pair(original_run.result(), patched_run.result())
                if not any(pair.repeats(earlier) for earlier in pairs):
                    pairs.append(pair)
                    continue
                repeats += 1
                if len(pairs) == 1:  # The seed has no effect, so the others would repeat it too.
                    break
        finally:
            stop.set()  # After an error or Ctrl-C, the pool would wait for the runs to finish.

    original_runs = []
    patched_runs = []
    for pair in pairs:
        original_runs.append(pair.original)
        patched_runs.append(pair.patched)
    return Comparison(seconds, original_runs, patched_runs, repeats)


def _scores(runs: list[Episodes]) -> list[float]:
    return [run.score for run in runs]


def _count_crashes(runs: list[Episodes]) -> int:
    return sum(run.crashed for run in runs)


def _runs_as_json(runs: list[Episodes]) -> dict[str, Any]:
    """Describe one script's runs. A run that ended no episode has the score None."""
    scores = json_ready(_scores(runs))
    return {"scores": scores, "crashes": _count_crashes(runs), "curve": _mean_curve(runs)}


class _Point(NamedTuple):
    """A point of a learning curve."""

    step: int
    mean_return: float


def _mean_curve(runs: list[Episodes]) -> list[_Point]:
    """Average the runs' returns at evenly spaced env steps, over the stretch that all cover."""
    runs_with_episodes = []
    step_totals = []
    for run in runs:
        if run.returns:
            runs_with_episodes.append(run)
            step_totals.append(sum(run.lengths))
    last_step = min(step_totals, default=0)
    curves = [_binned_returns(run, last_step) for run in runs_with_episodes]
    points = []
    for bin_number, return_of_each_run in enumerate(zip(*curves, strict=True), start=1):
        step = round(last_step * bin_number / _CURVE_POINTS)
        points.append(_Point(step, statistics.fmean(return_of_each_run)))
    return points


def _binned_returns(run: Episodes, last_step: int) -> list[float]:
    """Cut the steps up to `last_step` into equal bins, and return each bin's mean return.

    An episode belongs to the bin in which it ended. A bin with none is interpolated.
    """
    bins = np.ceil(_CURVE_POINTS * run.end_steps / last_step).astype(int)  # They count from 1.
    sums = np.bincount(bins, weights=run.returns)
    counts = np.bincount(bins)
    filled = np.flatnonzero(counts)
    all_bins = np.arange(1, _CURVE_POINTS + 1)
    means: list[float] = np.interp(all_bins, filled, sums[filled] / counts[filled]).tolist()
    return means


def _plot(original: list[_Point], patched: list[_Point]) -> list[str]:
    """Draw two learning curves as lines of text. Where they meet, the patched one is on top."""
    steps, returns = zip(*original, *patched, strict=True)
    last_step = max(steps)
    highest = max(returns)
    lowest = min(returns)
    spread = (highest - lowest) or 1

    grid = [[" "] * _CURVE_POINTS for _ in range(_PLOT_ROWS)]
    for symbol, curve in ("o", original), ("#", patched):
        for point in curve:
            row = round((_PLOT_ROWS - 1) * (highest - point.mean_return) / spread)
            column = int(_CURVE_POINTS * (point.step - 0.5) / last_step)
            grid[row][min(column, _CURVE_POINTS - 1)] = symbol

    row_labels = {0: figure(highest), _PLOT_ROWS - 1: figure(lowest)}
    lines = [f"{'return':>9}   # patched   o original"]
    for row, symbols in enumerate(grid):
        lines.append(f"{row_labels.get(row, ''):>9} |{''.join(symbols)}".rstrip())
    # The horizontal axis, and under it the steps at its two ends.
    lines.append(f"{'':9} +{'-' * _CURVE_POINTS}")
    lines.append(f"{'':11}0{counted(last_step, 'env step'):>{_CURVE_POINTS - 1}}")
    return lines
