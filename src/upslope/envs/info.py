"""The user's own measures: the numbers in `info` at an episode's last step."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from upslope.text import printable

Info = Mapping[str, float]
"""NaN stands for a number that is not finite."""

MAX_KEYS = 100
MAX_KEY_LENGTH = 200
MAX_DEPTH = 4

SUM, MEAN = "episode_sum", "episode_mean"
"""The keys that the `EpisodeTotals` wrapper adds."""


class Episode(NamedTuple):
    total: float
    """Its return."""
    length: float
    info: Info
    glimpses: tuple[float, ...] = ()
    """In an evaluation: some numbers of the first and the last observation that were acted on."""


def numbers_in(info: Mapping[Any, Any], depth: int = MAX_DEPTH) -> dict[str, float]:
    """Truth values count as 0 and 1, and a nested dict's keys are joined with a slash."""
    numbers = {}
    for key, value in info.items():
        if type(value) is float:
            numbers[_name(key)] = value if math.isfinite(value) else math.nan
        elif isinstance(value, Mapping):
            inner = numbers_in(value, depth - 1) if depth > 1 else {}
            numbers |= {_name(f"{key}/{name}"): number for name, number in inner.items()}
        elif (number := _number(value)) is not None:
            numbers[_name(key)] = number
    return numbers


def detached(info: Mapping[Any, Any], depth: int = MAX_DEPTH) -> dict[Any, Any]:
    """A copy that stays as it is when the env's `reset` clears or reuses its dicts."""
    return {
        key: detached(value, depth - 1) if isinstance(value, dict) and depth > 1 else value
        for key, value in info.items()
    }


def _name(key: object) -> str:
    name = str(key)[:MAX_KEY_LENGTH]
    return name if name.isprintable() else printable(name).replace("\n", "\\n")


def _number(value: Any) -> float | None:
    """None for text and for arrays. An array or a tensor with no axes is a number."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError, AttributeError):
        if getattr(value, "shape", None) == () and not np.ma.is_masked(value):
            value = value.item()
        if isinstance(value, Real | Decimal):
            return float(value) if math.isfinite(value) else math.nan
    return None


class InfoKeys:
    """The keys that are tracked: the first `MAX_KEYS` to appear, and the one that is `wanted`."""

    def __init__(self, wanted: str | None = None) -> None:
        self.names: dict[str, None] = {}
        self.wanted, self.overflowed = wanted, False

    def admit(self, episode: Episode) -> Episode:
        """Notes the episode's keys, and returns it without those that are over the limit."""
        if episode.info.keys() <= self.names.keys():
            return episode
        for key in episode.info:
            if len(self.names) < MAX_KEYS or key == self.wanted:
                self.names[key] = None
        kept = {key: value for key, value in episode.info.items() if key in self.names}
        self.overflowed |= len(kept) < len(episode.info)
        return episode._replace(info=kept)


TOO_MANY_KEYS = (
    f"`info` has over {MAX_KEYS} numbers, and only the first {MAX_KEYS} are tracked. Put the "
    "others in an array or a list, which are passed over."
)


ABSENT = -math.inf
"""Stands for an episode that does not have a key. No number in an `Info` is infinite."""


def values_of(key: str, episodes: Iterable[Episode]) -> list[float]:
    """Return one value for each episode, with NaN for those that do not count in a mean."""
    return filled_in(key, [episode.info.get(key, ABSENT) for episode in episodes])


def filled_in(key: str, values: Sequence[float]) -> list[float]:
    """Replace `ABSENT` with 0 in a sum to which no step added, and in a flag that an env gives only
    when it is true. In any other key, replace it with NaN."""
    given = {value for value in values if math.isfinite(value)}
    counts_as_zero = key.startswith(f"{SUM}/") or given == {1}
    missing = 0.0 if counts_as_zero else math.nan
    return [missing if value == ABSENT else value for value in values]


def mean_of(values: Sequence[float]) -> float | None:
    """Of those that are not NaN. None if there are none."""
    if not math.isfinite(total := sum(values)):
        values = [value for value in values if not math.isnan(value)]
        if not math.isfinite(total := sum(values)):
            return sum(value / len(values) for value in values)
    return total / len(values) if values else None
