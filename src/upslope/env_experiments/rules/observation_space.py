"""Finds observations that leave their space, or that its dtype rounds away.

The survey's observations are laid out as a table, `[observation, column]`, with a *column* for each
number of the space. Each column is compared with its dtype and its bounds.

An env may also cast to an integer dtype itself, and so lose its state while it stays inside the
space. To find that, the columns are compared with the env's attributes.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...portable.spaces import Array, Leaf, bounds_of, kind_of, leaves
from .. import source, thresholds
from ..episode import Moment, PlayedEpisode, with_steps
from ..results import Fault, Page, Pass, Result, Site, Skip
from ..subject import Subject
from ..survey import Survey
from ..variables import Value, Variable
from ..visibility import TRIALS, play_pinned, with_elements

_MAX_TABLE_NUMBERS = 2_000_000
_MAX_MATCHED_COLUMNS = 256
"""With more columns than this, comparing each with each attribute would take too long."""
_MOMENTS_PER_EPISODE = 8
_FLOAT_TOLERANCE = 1e-6
_MAGNIFICATIONS = (30, 1_000)
_MAX_VALUES_OF_A_SIGN = 3
"""A flag or a sign has up to this many values, however large the attribute behind it is."""
_EXPLAINED_BY = ("action-scale", "incomplete-reset")


class _Columns:
    """What a space declares for each number of a flat observation. The arrays are `[column]`."""

    def __init__(self, parts: list[Leaf]) -> None:
        self._places: list[tuple[str, tuple[int, ...]]] = []
        self.dtypes: list[Any] = []
        is_box = []
        is_integer = []
        lows = []
        highs = []
        for part in parts:
            bounds = bounds_of(part.space)
            assert bounds is not None
            lows.append(np.ravel(bounds.low))
            highs.append(np.ravel(bounds.high))
            part_is_box = kind_of(part.space) == "Box"
            for index in np.ndindex(part.space.shape):
                self._places.append((part.subscripts, index))
                self.dtypes.append(np.dtype(part.space.dtype))
                is_box.append(part_is_box)
                is_integer.append(part.space.dtype.kind in "biu")
        self.low = np.concatenate(lows)
        self.high = np.concatenate(highs)
        self.is_box = np.array(is_box)
        self.is_integer = np.array(is_integer)

    def name(self, column: int) -> str:
        """Write a column as the user would index it, as in "`obs['arm'][2]`"."""
        subscripts, index = self._places[column]
        if index:
            subscripts += str(list(index))
        return f"`obs{subscripts}`"


def check(survey: Survey) -> Result:
    """Compare the observations with their space: its shape, then its dtype, then its bounds."""
    subject = survey.subject
    space = subject.driver.observation_space
    episodes = list(survey.episodes)
    for episode in survey.consecutive:
        if episode.observations:
            episodes.append(episode)
    if kind_of(space) is None or not episodes:
        return Skip("the env declares no observation space", applies=False)
    parts = list(leaves(space, space.sample()))
    if any(bounds_of(part.space) is None for part in parts):
        return Skip("the observation space has a part without bounds", applies=False)
    declared_at = source.declaration(subject, "observation_space")
    fault = _find_wrong_shape(subject, episodes[0].seed, declared_at)
    if fault:
        return fault

    columns = _Columns(parts)
    table = _tabulate(episodes, num_columns=columns.low.size)
    time_to_trace = min(1, len(episodes[0]))  # The first step, or `reset` if there was no step.
    made_at = source.origin(subject, episodes[0], time_to_trace, source.OBSERVATION)
    return (
        _find_not_finite(table, columns, made_at)
        or _find_fractions(table, columns, declared_at or made_at)
        or _find_out_of_bounds(table, columns, declared_at or made_at)
        or _find_attribute_lost_in_cast(survey, columns)
        or Pass(f"{len(table):,} observations lay in it", {"observations": len(table)})
    )


def _find_wrong_shape(subject: Subject, seed: int, sites: list[Site]) -> Fault | None:
    """Compare the shapes of an episode's first two observations with those of their space."""
    random_policy = subject.random_policy(seed)
    faults = []
    methods = iter(["reset", "step"])

    def compare_and_act(observation: Any, mask: Array) -> Any:
        method = next(methods)  # The env's method that returned this observation.
        parts = list(leaves(subject.driver.observation_space, observation))
        # For a ragged part, `np.shape` raises. That ends the episode with no fault noted here.
        shapes = [np.shape(part.value) for part in parts]
        for part, shape in zip(parts, shapes):
            if part.value is None or shape != (part.space.shape or ()):
                faults.append(_wrong_shape_fault(part, method, sites))
        return random_policy(observation, mask)

    # Passing any `before` marks the episode as tampered with, so an error is no crash of the env.
    subject.play(seed, compare_and_act, steps=2, before=lambda: None)
    if faults:
        return faults[0]
    return None


def _wrong_shape_fault(part: Leaf, method: str, sites: list[Site]) -> Fault:
    """Describe a part of an observation that is missing, or has another shape than its space."""
    shape = np.shape(part.value)
    given = "nothing" if part.value is None else shape
    return Fault(
        f"`obs{part.subscripts}` does not have the shape of its space",
        f"`{method}` gave {given} where the space declares {part.space.shape}",
        {"shape": shape, "declared": part.space.shape},
        sites,
        fix="Make the space and the observations agree, in `reset` and in `step`.",
    )


def _tabulate(episodes: list[PlayedEpisode], num_columns: int) -> Array:
    """Return the observations as `[observation, column]`, thinned out if they are too many."""
    rows = []
    for episode in episodes:
        observations = episode.observations
        if episode.terminated:
            # A final state is often out of bounds, as the reason for the end. Nothing acts on it.
            observations = observations[:-1]
        for observation in observations:
            if observation.size == num_columns:
                rows.append(observation)
    stride = 1 + len(rows) * num_columns // _MAX_TABLE_NUMBERS
    return np.array(rows[::stride], float)


def _find_not_finite(table: Array, columns: _Columns, sites: list[Site]) -> Fault | None:
    """Report the first column that is ever NaN or infinite."""
    is_finite = np.isfinite(table)
    if is_finite.all():
        return None
    is_always_finite = is_finite.all(axis=0)
    column = int(is_always_finite.argmin())
    count = int((~is_finite[:, column]).sum())
    return Fault(
        f"{columns.name(column)} is not always finite",
        f"it was NaN or infinite in {count:,} of {len(table):,} observations",
        {"index": column, "count": count},
        sites,
        fix="Look for a division by zero, a logarithm of zero, or a gap in the env's data.",
        caused_by=_EXPLAINED_BY,
    )


def _find_fractions(table: Array, columns: _Columns, sites: list[Site]) -> Fault | None:
    """Report the column of an integer dtype that most often holds a fraction, if any often does."""
    if not len(table):
        return None
    is_fraction = columns.is_integer & (table != table.round())
    shares = is_fraction.mean(axis=0)
    if shares.max() <= thresholds.OFTEN_OUTSIDE:
        return None
    column = int(shares.argmax())
    example = table[is_fraction[:, column], column][0]
    dtype = columns.dtypes[column]
    return Fault(
        f"the space's dtype, {dtype}, rounds {columns.name(column)} away",
        f"{shares[column]:.0%} of its values are not whole numbers, such as {example:.4g}",
        {"index": column, "share": shares[column], "declared": str(dtype)},
        sites,
        fix="Declare a Box with `dtype=np.float32`.",
    )


def _find_out_of_bounds(table: Array, columns: _Columns, sites: list[Site]) -> Fault | None:
    """Report the column that is most often out of bounds.

    A Box may be overstepped slightly, or rarely. A discrete space may not, and is reported first.
    """
    width = columns.high - columns.low
    # Where a bound is infinite, the spread of the column's values stands in for its width.
    width = np.where(np.isfinite(width), width, table.std(axis=0))
    allowed_excess = np.where(columns.is_box, thresholds.OUTSIDE * width, 0) + _FLOAT_TOLERANCE
    allowed_share = np.where(columns.is_box, thresholds.OFTEN_OUTSIDE, 0)

    excess = np.maximum(columns.low - table, table - columns.high)
    is_outside = excess > allowed_excess
    shares = is_outside.mean(axis=0)
    is_wrong = shares > allowed_share
    if not is_wrong.any():
        return None
    # No share is above 1, so adding 1 puts every discrete column before every column of a Box.
    priority = np.where(columns.is_box, shares, shares + 1)
    column = int(np.where(is_wrong, priority, 0).argmax())

    lowest = table[:, column].min()
    highest = table[:, column].max()
    low = columns.low[column]
    high = columns.high[column]
    is_box_of_floats = columns.is_box[column] and not columns.is_integer[column]
    return Fault(
        f"{columns.name(column)} leaves the observation space",
        f"it ran from {lowest:.4g} to {highest:.4g} where the space declares {low:g} to {high:g}, "
        f"and lay outside in {is_outside[:, column].sum():,} of {len(table):,} observations",
        {"index": column, "seen": (lowest, highest), "declared": (low, high)},
        sites,
        severity="warning" if is_box_of_floats else "error",
        caused_by=_EXPLAINED_BY,
    )


def _find_attribute_lost_in_cast(survey: Survey, columns: _Columns) -> Fault | None:
    """Report an attribute of which little is left once the env has cast it to an integer Box."""
    has_integer_box = (columns.is_integer & columns.is_box).any()
    if not has_integer_box or survey.unreadable:
        return None
    episodes = with_steps(survey.starts)
    moments = []
    observations = []
    for episode in episodes:
        stride = 1 + len(episode) // _MOMENTS_PER_EPISODE
        for time in range(0, len(episode.values), stride):
            moments.append(Moment(episode, time))
            observations.append(episode.observations[time])
    table = np.array(observations, float)

    for variable in with_elements(survey.variables):
        numbers = _varying_numbers(variable, moments)
        if numbers is None:
            continue
        dtype = _dtype_of_lossy_column(numbers, table, columns.dtypes)
        if dtype is None and _shows_only_if_magnified(survey, variable, numbers):
            dtype = columns.dtypes[0]  # Which column shows the attribute is not known.
        if dtype is not None:
            sites = source.origin(survey.subject, episodes[0], 1, source.OBSERVATION)
            return Fault(
                f"the observation's dtype, {dtype}, loses `{variable.name}`",
                f"the attribute ran from {numbers.min():.4g} to {numbers.max():.4g}, and the cast "
                "leaves little or nothing of that",
                {"attribute": variable.name, "dtype": str(dtype)},
                sites + source.declaration(survey.subject, "observation_space"),
                fix="Use `np.float32`, in the observation and in its space.",
            )
    return None


def _varying_numbers(variable: Variable, moments: list[Moment]) -> Array | None:
    """Return a variable's value at each moment, or None unless those are numbers that vary."""
    numbers = []
    for episode, time in moments:
        value = episode.value(variable, time)
        if value is None or not isinstance(value.copy, (int, float, np.number)):
            return None
        numbers.append(value.copy)
    array = np.array(numbers, float)
    if 0 < array.std() < np.inf:
        return array
    return None


def _dtype_of_lossy_column(numbers: Array, table: Array, dtypes: list[Any]) -> Any:
    """Find an integer column that holds these numbers, but with much lost. Return its dtype.

    `numbers` has an attribute's value for each row of `table`. Returns None without such a column.
    """
    if len(dtypes) > _MAX_MATCHED_COLUMNS:
        return None
    for column, dtype in enumerate(dtypes):
        if dtype.kind not in "iu":
            continue
        cast = numbers.astype(np.int64).astype(dtype).astype(float)
        loss = (cast - numbers).std() / numbers.std()
        cast_varies = cast.std() > 0  # A constant cast could match a column by chance.
        if loss > thresholds.ROUNDING_LOSS and cast_varies and (cast == table[:, column]).all():
            return dtype
    return None


def _shows_only_if_magnified(survey: Survey, variable: Variable, numbers: Array) -> bool:
    """Return whether an attribute is in the observation, but so small that the cast wipes it out.

    To test that, `reset` is made to start with several of the attribute's usual `numbers`, times a
    factor. They must all give one observation as they are, and many once they are magnified.
    """
    if survey.is_clock(variable):
        return False
    usual_values = np.quantile(np.unique(numbers), np.linspace(0.1, 0.9, TRIALS)).tolist()
    number_type = int if (numbers == numbers.round()).all() else float
    seed = survey.starts[0].seed

    def count_first_observations(factor: float) -> int:
        observations = set()
        for usual_value in usual_values:
            number = number_type(factor * usual_value)
            value = Value(key=number, copy=number)
            episode = play_pinned(survey.subject, seed, variable, value, steps=0)
            if not episode.error:
                observations.add(episode.observations[0].tobytes())
        return len(observations)

    if count_first_observations(factor=1) != 1:
        return False
    for factor in _MAGNIFICATIONS:
        if count_first_observations(factor) > _MAX_VALUES_OF_A_SIGN:
            return True
    return False


PAGE = Page(
    summary="Observations leave their space, or its dtype rounds them away",
    verified="observations lie in their space",
    measures="Each observation against the space's shape, bounds and dtype. With an integer dtype, "
    "also whether the cast loses an attribute. An episode's final state may lie outside. A Box of "
    "floats that is overstepped is a warning.",
    why="Libraries trust the space: they store observations in its dtype, scale images by its "
    "bounds, and make one input for each value of a Discrete. A fraction in an integer dtype "
    "reaches the network as 0, and a value far beyond the bounds swamps the other inputs.",
    fix="Scale the observation into its space, or declare the bounds that it really has.",
    bad="self.observation_space = Box(0, 1, (2,), np.uint8)",
    good="self.observation_space = Box(0, 1, (2,), np.float32)",
)
