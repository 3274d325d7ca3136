"""Observations leave their space, or its dtype rounds them away."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...portable.spaces import Array, bounds_of, kind_of, leaves
from .. import source, thresholds
from ..episode import PlayedEpisode
from ..results import Fault, Page, Pass, Result, Skip
from ..survey import Survey
from ..variables import Value, Variable
from ..visibility import TRIALS, play_pinned, with_elements

_MAX_NUMBERS = 2_000_000
_MAX_MATCHED = 256
"""The most numbers in an observation for each to be compared with each attribute."""
_MAGNIFIED = 30, 1_000
_EXPLAINED_BY = "action-scale", "incomplete-reset"


def check(survey: Survey) -> Result:
    subject, space = survey.subject, survey.subject.driver.observation_space
    episodes = [each for each in survey.episodes + survey.consecutive if each.observations]
    if kind_of(space) is None or not episodes:
        return Skip("the env declares no observation space", applies=False)
    parts = list(leaves(space, space.sample()))
    bounds = [bounds_of(part) for _, part, _ in parts]
    if not all(bounds):
        return Skip("the observation space has a part without bounds", applies=False)
    fault = _wrong_shape(survey, episodes[0])
    if fault:
        return fault
    low, high = (
        np.concatenate([np.ravel(each[side]) for each in bounds if each]) for side in (0, 1)
    )
    owners = [(name, part, at) for name, part, _ in parts for at in np.ndindex(part.shape)]
    # An episode's final state is often out of bounds, as the reason for its end. Nothing acts on
    # it.
    rows = [row for e in episodes for row in e.observations[: len(e.observations) - e.terminated]]
    rows = [row for row in rows if row.size == low.size]
    table = np.array(rows[:: 1 + len(rows) * low.size // _MAX_NUMBERS], float)
    made = source.origin(subject, episodes[0], min(1, len(episodes[0])), source.OBSERVATION)
    declared = source.declaration(subject, "observation_space") or made

    def named(column: int) -> str:
        name, _, index = owners[column]
        return f"`obs{name}{list(index) if index else ''}`"

    if not np.isfinite(table).all():
        column = int(np.isfinite(table).all(axis=0).argmin())
        count = int((~np.isfinite(table[:, column])).sum())
        return Fault(
            f"{named(column)} is not always finite",
            f"it was NaN or infinite in {count:,} of {len(table):,} observations",
            {"index": column, "count": count},
            made,
            fix="Look for a division by zero, a logarithm of zero, or a gap in the env's data.",
            caused_by=_EXPLAINED_BY,
        )
    whole = np.array([part.dtype.kind in "biu" for _, part, _ in owners])
    fractions = (whole & (table != table.round())).mean(axis=0)
    if fractions.max() > thresholds.OFTEN_OUTSIDE:
        column = int(fractions.argmax())
        example = table[table[:, column] != table[:, column].round(), column][0]
        dtype = owners[column][1].dtype
        return Fault(
            f"the space's dtype, {dtype}, rounds {named(column)} away",
            f"{fractions[column]:.0%} of its values are not whole numbers, such as {example:.4g}",
            {"index": column, "share": fractions[column], "declared": str(dtype)},
            declared,
            fix="Declare a Box with `dtype=np.float32`.",
        )
    is_box = np.array([kind_of(part) == "Box" for _, part, _ in owners])
    width = np.where(np.isfinite(high - low), high - low, table.std(axis=0))
    outside = np.maximum(low - table, table - high) > thresholds.OUTSIDE * width * is_box + 1e-6
    shares = outside.mean(axis=0)
    wrong = shares > thresholds.OFTEN_OUTSIDE * is_box
    if wrong.any():
        column = int((wrong * (shares + ~is_box)).argmax())
        seen = table[:, column].min(), table[:, column].max()
        return Fault(
            f"{named(column)} leaves the observation space",
            f"it ran from {seen[0]:.4g} to {seen[1]:.4g} where the space declares {low[column]:g} "
            f"to {high[column]:g}, and lay outside in {outside[:, column].sum():,} of "
            f"{len(table):,} observations",
            {"index": column, "seen": seen, "declared": (low[column], high[column])},
            declared,
            severity="warning" if is_box[column] and whole[column] == 0 else "error",
            caused_by=_EXPLAINED_BY,
        )
    if (whole & is_box).any() and not survey.unreadable:
        fault = _rounded_by_the_env(survey, [np.dtype(part.dtype) for _, part, _ in owners])
    return fault or Pass(f"{len(table):,} observations lay in it", {"observations": len(table)})


def _wrong_shape(survey: Survey, episode: PlayedEpisode) -> Fault | None:
    subject, seen = survey.subject, []
    policy = subject.random_policy(episode.seed)

    def look(observation: Any, mask: Array) -> Any:
        parts = leaves(subject.driver.observation_space, observation)
        seen.append([(name, space, np.shape(value), value is None) for name, space, value in parts])
        return policy(observation, mask)

    subject.play(episode.seed, look, steps=2, before=lambda: None)
    for time, parts in enumerate(seen):
        for name, space, shape, is_missing in parts:
            if is_missing or shape != (space.shape or ()):
                return Fault(
                    f"`obs{name}` does not have the shape of its space",
                    f"`{'step' if time else 'reset'}` gave {'nothing' if is_missing else shape} "
                    f"where the space declares {space.shape}",
                    {"shape": shape, "declared": space.shape},
                    source.declaration(subject, "observation_space"),
                    fix="Make the space and the observations agree, in `reset` and in `step`.",
                )
    return None


def _rounded_by_the_env(survey: Survey, dtypes: list[Any]) -> Fault | None:
    """An env that casts to the space's integer dtype itself, and so stays inside the space."""
    episodes = [each for each in survey.starts if each.rewards]
    moments = [(e, t) for e in episodes for t in range(0, len(e.values), 1 + len(e) // 8)]
    table = np.array([e.observations[t] for e, t in moments], float)
    for variable in with_elements(survey.variables):
        values = [episode.value(variable, time) for episode, time in moments]
        if not all(each and isinstance(each.copy, (int, float, np.number)) for each in values):
            continue
        numbers = np.array([each and each.copy for each in values], float)
        if not 0 < numbers.std() < np.inf:
            continue
        column = _lossy_column(numbers, table, dtypes) if len(dtypes) <= _MAX_MATCHED else None
        if column is not None or _shows_only_if_magnified(survey, variable, numbers):
            dtype = dtypes[column or 0]
            return Fault(
                f"the observation's dtype, {dtype}, loses `{variable.name}`",
                f"the attribute ran from {numbers.min():.4g} to {numbers.max():.4g}, and the cast "
                "leaves little or nothing of that",
                {"attribute": variable.name, "dtype": str(dtype)},
                [
                    *source.origin(survey.subject, episodes[0], 1, source.OBSERVATION),
                    *source.declaration(survey.subject, "observation_space"),
                ],
                fix="Use `np.float32`, in the observation and in its space.",
            )
    return None


def _lossy_column(numbers: Array, table: Array, dtypes: list[Any]) -> int | None:
    """A column that is the cast of these numbers, and far from them."""
    for column, dtype in enumerate(dtypes):
        if dtype.kind in "iu":
            cast = numbers.astype(np.int64).astype(dtype).astype(float)
            loss = (cast - numbers).std() / numbers.std()
            if loss > thresholds.ROUNDING_LOSS and cast.std() and (cast == table[:, column]).all():
                return column
    return None


def _shows_only_if_magnified(survey: Survey, variable: Variable, numbers: Array) -> bool:
    """The observation reads the attribute, but scales it so that the cast leaves a constant."""
    usual = np.quantile(np.unique(numbers), np.linspace(0.1, 0.9, TRIALS)).tolist()
    if survey.is_clock(variable):
        return False
    kind = int if (numbers == numbers.round()).all() else float

    def starts(factor: float) -> int:
        """How many different observations one episode can start with."""
        seed = survey.starts[0].seed
        values = (kind(factor * number) for number in usual)
        pinned = [play_pinned(survey.subject, seed, variable, Value(x, x), steps=0) for x in values]
        return len({each.observations[0].tobytes() for each in pinned if not each.error})

    # A flag, or a sign, has up to three values however large the attribute is.
    return starts(1) == 1 and any(starts(factor) > 3 for factor in _MAGNIFIED)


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
