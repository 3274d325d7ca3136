"""Where a learning curve is heading: up, flat, or down from its best.

Each *row* of the metrics gives the mean return of the latest `RECENT` episodes, so rows that are
near each other share episodes. A *gain* is measured from the baseline's return, which is usually
random play's. A change counts only if it is both a fair share of the gain and more than noise.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from upslope.arrays import Array
from upslope.report.run_data import Metrics
from upslope.stats import welch_interval
from upslope.storage.logs import RECENT, Returns, warm_up_episodes

Trend = Literal["still improving", "levelled off", "fallen", "collapsed"]

_WINDOW_SHARE = 0.2
"""A *window* is this share of the run's steps. The *latest change* is the difference in mean return
between the last window and the window before it."""
_FLAT_SHARE = 0.05
"""A latest change of up to this share of the whole gain counts as none."""
_COLLAPSED_SHARE = 0.5
"""A run has collapsed if it has lost this share of its highest gain again."""
_FALLEN_SHARE = 0.15
"""A run that has lost this share of its highest gain has not levelled off."""
_CLEAR_ERRORS = 3
"""A difference is clear if it is this many standard errors."""
_PEAK_ERRORS = 4
"""The highest of many returns is high by chance, so a peak has to stand out by more."""
_PEAK_SAMPLES = 3
"""One lucky episode lifts every row that covers it. So a peak has to last for this many rows that
share no episode."""
_FEWEST_FLAT_ROWS = 10
"""A shorter curve that rises within its noise is not called flat."""


@dataclass(frozen=True)
class _Curve:
    """Three columns of the metrics, each `[row]`."""

    steps: Array
    returns: Array
    episodes: Array
    """How many episodes had ended by then."""

    @property
    def jitter(self) -> float:
        """The standard error of one row's return, estimated from the jumps between rows.

        The difference of two equally noisy rows has √2 times the noise of one. This estimate also
        captures the noise from rare rewards, which may be absent from both the last episodes and
        the baseline's episodes.
        """
        return float(np.diff(self.returns).std() / math.sqrt(2))


class _LatestChange(NamedTuple):
    """How the last window of the steps compares with the one before it."""

    level: float
    """The last window's mean return."""
    rise: float
    """`level` minus the mean return of the window before. It is negative for a fall."""
    standard_error: float
    """The standard error of `rise`."""


class _Peak(NamedTuple):
    """The highest return that the curve held for a while."""

    gain: float
    """How far it was above the baseline."""
    loss: float
    """How far below it the last episodes are."""
    standard_error: float

    @property
    def stands_out(self) -> bool:
        return self.gain > _PEAK_ERRORS * self.standard_error

    @property
    def has_collapsed(self) -> bool:
        is_loss_clear = self.loss > _PEAK_ERRORS * self.standard_error
        return self.stands_out and is_loss_clear and self.loss > _COLLAPSED_SHARE * self.gain


def trend_of(metrics: Metrics, last: Returns, baseline: Returns, envs: int) -> Trend | None:
    """Name a run's trend. Returns None if the curve is too short or too noisy to tell.

    `last` summarizes the returns of the run's last episodes, and `baseline` those of random play or
    of its first episodes. `envs` is the number of parallel envs.
    """
    curve = _curve_after_warm_up(metrics, envs)
    change = _latest_change(curve, last)
    if change is None:
        return None
    peak = _peak(curve, last, baseline)
    gain = change.level - baseline.mean
    flat_limit = _FLAT_SHARE * abs(gain)
    noise_limit = _CLEAR_ERRORS * change.standard_error

    if peak.has_collapsed:
        return "collapsed"
    is_falling_now = -change.rise > max(flat_limit, noise_limit)
    if is_falling_now:
        return "fallen"
    is_well_below_peak = peak.stands_out and peak.loss > _FALLEN_SHARE * peak.gain
    if is_well_below_peak:
        is_loss_clear = peak.loss > _CLEAR_ERRORS * peak.standard_error
        return "fallen" if is_loss_clear else None
    if change.rise <= flat_limit:
        return "levelled off"

    # The curve rises, but that may be noise. If the run has clearly learned, further progress is
    # plausible, so a rise of one standard error is enough. Otherwise the rise has to be clear.
    has_learned = welch_interval(last, baseline).is_above_zero and gain >= noise_limit
    if has_learned:
        return "still improving" if change.rise > change.standard_error else None
    if change.rise > noise_limit:
        return "still improving"
    if len(curve.returns) >= _FEWEST_FLAT_ROWS:
        return "levelled off"
    return None


def _curve_after_warm_up(metrics: Metrics, envs: int) -> _Curve:
    """Keep the rows with a return, from when enough episodes had ended to be a fair sample."""
    returns = metrics.column("return")
    episodes = metrics.column("episodes")
    is_fair = np.isfinite(returns) & (episodes >= warm_up_episodes(envs))
    return _Curve(metrics.column("step")[is_fair], returns[is_fair], episodes[is_fair])


def _latest_change(curve: _Curve, last: Returns) -> _LatestChange | None:
    """Compare the last two windows of the steps. Returns None if the earlier one has no row."""
    if len(curve.steps) == 0:
        return None
    final_step = curve.steps[-1]
    windows_ago = ((final_step - curve.steps) / (_WINDOW_SHARE * final_step)).astype(int)
    in_last_window = windows_ago == 0
    in_window_before = windows_ago == 1
    if not in_window_before.any():
        return None
    level = curve.returns[in_last_window].mean()
    rise = level - curve.returns[in_window_before].mean()

    # Count the episodes behind the last window's mean. Each row averages `RECENT` episodes, so
    # there are at least that many, and at most that many for each row of the window.
    episodes_ended = np.ptp(curve.episodes[in_last_window])
    episodes_averaged = np.clip(episodes_ended, RECENT, RECENT * np.sum(in_last_window))
    episode_std = max(last.std, curve.jitter * math.sqrt(RECENT))
    # The rise is a difference of two such means, which doubles the variance.
    standard_error = episode_std * math.sqrt(2 / episodes_averaged)
    return _LatestChange(level, rise, standard_error)


def _peak(curve: _Curve, last: Returns, baseline: Returns) -> _Peak:
    """Find the curve's peak, and compare it with the baseline and with the last episodes.

    The peak is the highest median of any stretch of consecutive rows, so that one lucky episode
    does not make a peak.
    """
    row_count = len(curve.returns)
    episodes_ended = max(np.ptp(curve.episodes), 1)
    # Rows that are this far apart share no episode, and so are independent samples.
    rows_per_sample = max(RECENT * row_count / episodes_ended, 1)
    widest_stretch = row_count / 4 + 1
    width = int(min(_PEAK_SAMPLES * rows_per_sample, widest_stretch))
    stride = max(1, width // 8)  # Stretches that overlap by more have nearly the same median.
    stretches = sliding_window_view(curve.returns, width)[::stride]
    height = np.median(stretches, axis=1).max()

    # This is the standard error of a difference between two means of `RECENT` episodes each.
    sampling_error = max(last.std, baseline.std) * math.sqrt(2 / RECENT)
    return _Peak(
        gain=height - baseline.mean,
        loss=height - last.mean,
        standard_error=max(sampling_error, curve.jitter),
    )
