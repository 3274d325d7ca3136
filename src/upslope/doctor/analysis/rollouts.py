"""What does the audit need to know? Runs of env steps, and the weights measured on some of them.

These are the records. `rollout_builder.py` fills them for a policy gradient, and `targets.py` for a
value-based script. An *update* is the backward passes between two env steps, and its *rollout* is
the steps that it learns from. A *batch* is the steps in one loss. A *series* is the numbers that
one line of the script stored, one for each env step.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from upslope.doctor.analysis.fields import times_of
from upslope.doctor.analysis.steps import Steps
from upslope.doctor.analysis.trace import Array, Backward, Packed, Site, Trace, unpacked

# The ways in which a step of a rollout ends.
GOES_ON = 0
"""The rollout's next step is the episode's next."""
TERMINAL = 1
"""The env terminated, so nothing follows."""
LIMIT = 2
"""A time limit or a reset stopped the episode, in a state that still has a value."""
CUT = 3
"""The episode goes on, but the rollout does not."""

MAX_STEPS = 3000
"""About how many steps an audit is given. Every model that it tries runs over all of them."""
_MAX_SERIES = 24
_MIN_SHARE_STORED = 0.1
"""A series that covers less of the audit's steps than this cannot be tested as their rewards."""

SeriesKey = tuple[Site, int]
"""The file and line that stored a series, and its position among the things stored there."""


@dataclass(frozen=True)
class Measured:
    """The weights that one loss gave to env steps, in the policy or in the critic."""

    backward: Backward
    steps: Array
    """`[row]`."""
    advantages: Array
    """`[row]`, up to a factor."""
    log_probs: Array
    """`[row]`. They are zeros for a critic."""
    batch_size: int
    """How many rows the loss held, including any that are left out here."""

    def select(self, is_kept: Array) -> "Measured":
        """Return the same with only some of the rows."""
        return replace(
            self,
            steps=self.steps[is_kept],
            advantages=self.advantages[is_kept],
            log_probs=self.log_probs[is_kept],
        )


class StepValues(NamedTuple):
    """A critic's values around each step. Both are `[step]`, with NaN where none was computed."""

    left: Array
    """V(s), of the state acted in."""
    reached: Array
    """V(s'), of the state that the step led to."""


@dataclass(frozen=True)
class Rollouts:
    """The evidence for one audit.

    The `[step]` arrays hold the rollouts of several updates end to end, each of them env by env.
    The `[row]` arrays hold the measurements, each of which is on one of those steps.
    """

    steps: Array
    """`[step]`: its index among all the env steps of the trace."""
    rewards: Array
    """`[step]`: as the env gave them."""
    ends: Array
    """`[step]`: `GOES_ON`, `TERMINAL`, `LIMIT` or `CUT`."""
    ages: Array
    """`[step]`: how many steps of its episode came before it."""
    updates: Array
    """`[step]`: a number for its update, counting from 0."""
    env_indices: Array
    """`[step]`: a rising number for each env's part of each rollout. For a policy gradient, it is
    the position of that part's first step."""
    values: dict[str, StepValues]
    """Each set of values that the script may have used, by a name for when or how it took them."""

    positions: Array
    """`[row]`: the position of its step in the `[step]` arrays."""
    advantages: Array
    """`[row]`: the weight that was measured."""
    log_probs: Array
    """`[row]`: that of the action."""
    batches: Array
    """`[row]`: a number for its batch, counting from 0."""
    versions: Array
    """`[row]`: how often any weights had moved by then."""
    sizes: Array
    """`[row]`: how many rows its loss held."""
    is_first_batch: Array
    """`[row]`: whether it is from its update's first batch."""
    current_values: Array
    """`[row]`: the critic's newest value for its state, at the time of the loss."""

    stored: dict[SeriesKey, Array]
    """The `[step]` series that the script stored, any of which might be its rewards."""
    weights_probabilities: bool = False
    """Whether some loss holds an action's probability, with no logarithm and no ratio."""
    span: int = 0
    """For replayed rows, each of which is a rollout of its own: the n of n-step. Otherwise 0."""
    mistaken_rewards: dict[str, Array] = field(default_factory=dict)
    """Replayed rows lack their neighbours, so the rewards that depend on those are given here."""
    mistaken_values: tuple[str, ...] = ()
    """The keys of `values` that no target should use."""

    @property
    def is_replayed(self) -> bool:
        """Whether these are the rows of a value-based script."""
        return self.span > 0

    @cached_property
    def runs(self) -> Array:
        """`[step]`: a number for each unbroken run of steps, which is an episode or part of one."""
        return number_runs(self.ends != GOES_ON)


def number_runs(is_last: Array) -> Array:
    """Number the runs that end at each set flag: `[0, 1, 0, 0, 1]` gives `[0, 0, 1, 1, 1]`."""
    return np.append(0, is_last.cumsum()[:-1])


def first_of_group(groups: Array) -> Array:
    """Return the position at which each element's group starts. `groups` must be sorted."""
    return np.searchsorted(groups, groups)


def last_of_group(groups: Array) -> Array:
    """Return the position of the last element of each element's group. `groups` must be sorted."""
    return np.searchsorted(groups, groups, "right") - 1


def reward_candidates(
    all_series: dict[SeriesKey, Array], steps: Array, ends: Array
) -> dict[SeriesKey, Array]:
    """Return those of the script's stored series that might be its rewards, at these steps.

    A script may train on rewards of its own, as in `rewards.append(reward - abs(angle))`. A series
    is ruled out if it covers too few of the steps, if it is constant, or if it only flags the ends
    of episodes. Of several series with the same numbers, the last is kept.
    """
    end_flags = [ends == TERMINAL, ends == LIMIT, (ends == TERMINAL) | (ends == LIMIT)]
    by_content = {}
    for key, series in all_series.items():
        values = series[steps]
        is_known = np.isfinite(values)
        known_values = values[is_known]
        if is_known.mean() < _MIN_SHARE_STORED or np.ptp(known_values) == 0:
            continue
        if not any(np.array_equal(known_values, flag[is_known]) for flag in end_flags):
            by_content[values.astype(np.float32).tobytes()] = (key, values)
    return dict(list(by_content.values())[:_MAX_SERIES])


def stored_series(trace: Trace, steps: Steps) -> dict[SeriesKey, Array]:
    """Return the numbers that each line of the script stored, as one for each env step.

    A line such as `memory.append((state, action, reward))` can give a series for each thing that it
    stores. A series is `[step]`, with NaN for gaps, and is left out if it misses most steps.

    A stored number belongs to its thread's latest step. A stored array of n numbers, such as a
    vector env's rewards, belongs to the latest n steps, provided that they are of n different envs.
    """
    all_series: dict[SeriesKey, Array] = defaultdict(lambda: np.full(len(steps), np.nan))
    threads = steps.column("thread")
    for thread in np.unique(threads):
        thread_steps = np.flatnonzero(threads == thread)
        events = [event for event in trace.stored if event.thread == thread]
        step_counts = np.searchsorted(steps.times[thread_steps], times_of(events))
        for event, steps_so_far in zip(events, step_counts.tolist(), strict=True):
            for position, value in enumerate(event.values):
                if isinstance(value, float) and steps_so_far:
                    all_series[event.site, position][thread_steps[steps_so_far - 1]] = value
                elif isinstance(value, Packed):
                    values = unpacked(value).ravel()
                    latest = thread_steps[max(0, steps_so_far - len(values)) : steps_so_far]
                    if len(set(steps.env_indices[latest])) == len(values):
                        all_series[event.site, position][latest] = values
    return {key: series for key, series in all_series.items() if _is_dense(series)}


def _is_dense(series: Array) -> bool:
    """Tell whether a series has a number for most steps, up to the last step that has one.

    Later steps do not count, because the recorder stops following a line after a while.
    """
    covered = np.flatnonzero(~np.isnan(series))
    return bool(len(covered) and 2 * len(covered) > covered[-1] + 1)
