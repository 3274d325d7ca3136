"""Finds episodes that merely repeat an earlier one, and so do not count as a new sample.

An episode is recognized by its *outline*: its return, its length and its *glimpses*, which are a
few numbers from the first and the last observation that were acted on.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from upslope.arrays import Array
from upslope.envs.info import Episode
from upslope.policy.observation_layout import columns
from upslope.stats import can_recur_by_chance

_GLIMPSED_NUMBERS = 8
"""About this many numbers are taken from each part of an observation."""

_TELLING_VARIETY = 4
"""This many different episodes do not come again in the same order by chance."""


def sample_labels(policy: Sequence[Episode], baseline: Sequence[Episode]) -> list[Hashable]:
    """Label each pair of episodes, so that pairs which repeat each other share a label.

    A pair is the policy's episode `i` with the baseline's episode `i`.

    Two tosses of a coin may be equal and are still two samples. So equal episodes count as one only
    if the whole series runs in a cycle, or if they hold a number too exact to recur by chance, such
    as a return of 17.38291.
    """
    policy_outlines = [_outline(episode) for episode in policy]
    baseline_outlines = [_outline(episode) for episode in baseline]
    pairs = list(zip(policy_outlines, baseline_outlines, strict=True))
    cycle = _cycle_length(pairs)
    labels: list[Hashable] = [index % cycle for index in range(len(pairs))]
    for side, outlines in ("baseline", baseline_outlines), ("policy", policy_outlines):
        counts = Counter(outlines)
        for index, outline in enumerate(outlines):
            if counts[outline] > 1 and _is_too_exact_for_chance(outline):
                labels[index] = (side, outline)
    return labels


def glimpse_of(observations: Array, env_index: int) -> tuple[float, ...]:
    """Return a few evenly spaced numbers of one env's observation, which tell episodes apart."""
    numbers = []
    for column in columns(observations):
        values = np.ravel(column[env_index])
        stride = max(1, len(values) // _GLIMPSED_NUMBERS)
        numbers += values[::stride].tolist()
    return tuple(numbers)


def _outline(episode: Episode) -> tuple[float, ...]:
    return episode.total, episode.length, *episode.glimpses


def _is_too_exact_for_chance(outline: tuple[float, ...]) -> bool:
    return not all(can_recur_by_chance(number) for number in outline)


def _cycle_length(series: Sequence[Hashable]) -> int:
    """Return the period with which a series repeats, or its whole length if it does not repeat.

    A short match between its end and its start may be chance. So a period counts only if the series
    holds it twice, as `abab` does, or if enough different items come again, as in `abcdeabcd`.
    """
    period = len(series) - _overlap_with_itself(series)
    comes_twice = 2 * period <= len(series)
    repeated_items = set(series[period:])
    if comes_twice or len(repeated_items) >= _TELLING_VARIETY:
        return period
    return len(series)


def _overlap_with_itself(series: Sequence[Hashable]) -> int:
    """Return the length of the longest start of a series that is also its end: 2 for `abcab`.

    `overlaps[i]` is that length for the series up to `i`, as in Knuth, Morris and Pratt's search.
    """
    overlaps = [0] * len(series)
    for index in range(1, len(series)):
        overlap = overlaps[index - 1]
        while overlap and series[index] != series[overlap]:
            overlap = overlaps[overlap - 1]
        if series[index] == series[overlap]:
            overlap += 1
        overlaps[index] = overlap
    return overlaps[-1]
