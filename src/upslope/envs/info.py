"""Reads the user's own measures of an episode: the numbers in `info` at its last step."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from upslope.text import printable

Info = Mapping[str, float]
"""The numbers in an env's `info`, by key. NaN stands for any number that is not finite."""

MAX_KEYS = 100
MAX_KEY_LENGTH = 200
MAX_DEPTH = 4
"""Nested dicts are opened this many levels deep, counting the outermost."""

# The keys that the `EpisodeTotals` wrapper adds
SUM = "episode_sum"
MEAN = "episode_mean"

ABSENT = -math.inf
"""Stands for an episode that does not have a key. No number in an `Info` is infinite."""

TOO_MANY_KEYS = (
    f"`info` has over {MAX_KEYS} numbers, and only the first {MAX_KEYS} are tracked. Put the "
    "others in an array or a list, which are passed over."
)


class Episode(NamedTuple):
    """The outcome of one finished episode."""

    total: float
    """Its return, which is the sum of its rewards."""
    length: float
    info: Info
    glimpses: tuple[float, ...] = ()
    """A few numbers from the first and the last observation that the policy acted on. Only an
    evaluation records them, to tell apart episodes that have the same return and length."""


def numbers_in(info: Mapping[Any, Any], depth: int = MAX_DEPTH) -> dict[str, float]:
    """Return the numbers in an env's `info`, as one flat dict. Truth values count as 0 and 1.

    For example, `{"won": True, "cost": {"fuel": 2}, "map": "A"}` gives
    `{"won": 1.0, "cost/fuel": 2.0}`.
    """
    numbers = {}
    for key, value in info.items():
        if type(value) is float:  # The usual case comes first, since this may run at every step.
            numbers[_name_of(key)] = value if math.isfinite(value) else math.nan
        elif isinstance(value, Mapping):
            if depth > 1:
                for inner_name, inner_number in numbers_in(value, depth - 1).items():
                    numbers[_name_of(f"{key}/{inner_name}")] = inner_number
        else:
            number = _as_number(value)
            if number is not None:
                numbers[_name_of(key)] = number
    return numbers


def _name_of(key: object) -> str:
    """Return a key as one printable line of limited length."""
    name = str(key)[:MAX_KEY_LENGTH]
    if name.isprintable():
        return name
    return printable(name).replace("\n", "\\n")


def _as_number(value: Any) -> float | None:
    """Return a number as a float, and None for anything else, such as text or an array.

    An array or a tensor with no axes counts as a number. One that is not finite becomes NaN.
    """
    with suppress(TypeError, ValueError, OverflowError, RuntimeError, AttributeError):
        if getattr(value, "shape", None) == () and not np.ma.is_masked(value):
            value = value.item()
        if isinstance(value, Real | Decimal):
            if math.isfinite(value):
                return float(value)
            return math.nan
    return None


def copy_info(info: Mapping[Any, Any], depth: int = MAX_DEPTH) -> dict[Any, Any]:
    """Copy an `info` and the dicts in it, which the env's `reset` may clear or reuse."""
    copied = {}
    for key, value in info.items():
        if isinstance(value, dict) and depth > 1:
            copied[key] = copy_info(value, depth - 1)
        else:
            copied[key] = value
    return copied


class InfoKeys:
    """The keys that are tracked: the first `MAX_KEYS` to appear, and the one that is `wanted`."""

    def __init__(self, wanted: str | None = None) -> None:
        self.wanted = wanted
        self.names: dict[str, None] = {}
        """The tracked keys, as a set that keeps their order."""
        self.overflowed = False
        """Whether any key has been left out."""

    def admit(self, episode: Episode) -> Episode:
        """Track the episode's keys while there is room, and return it without the others."""
        if episode.info.keys() <= self.names.keys():
            return episode
        tracked_info = {}
        for key, value in episode.info.items():
            if key in self.names or len(self.names) < MAX_KEYS or key == self.wanted:
                self.names[key] = None
                tracked_info[key] = value
            else:
                self.overflowed = True
        return episode._replace(info=tracked_info)


def values_of(key: str, episodes: Iterable[Episode]) -> list[float]:
    """Return a key's value in each episode, with NaN for those that do not count in a mean."""
    values = [episode.info.get(key, ABSENT) for episode in episodes]
    return filled_in(key, values)


def filled_in(key: str, values: Sequence[float]) -> list[float]:
    """Return a key's values with each `ABSENT` replaced by 0 or by NaN.

    `values` has one entry for each episode, which is `ABSENT` if its info lacked the key. That
    means 0 for two kinds of key:

    - A sum over the episode, such as `episode_sum/crashes`, since no step added anything to it.
    - A flag that the env sets only when it is true, as in `if won: info["success"] = True`.

    For any other key the value is unknown. It becomes NaN, and is left out of means.
    """
    is_sum = key.startswith(f"{SUM}/")
    given_values = {value for value in values if math.isfinite(value)}
    is_flag_given_only_when_true = given_values == {1}
    replacement = math.nan
    if is_sum or is_flag_given_only_when_true:
        replacement = 0.0

    filled = list(values)
    for index, value in enumerate(values):
        if value == ABSENT:
            filled[index] = replacement
    return filled


def mean_of(values: Sequence[float]) -> float | None:
    """Return the mean of the values that are not NaN, or None if there are none."""
    total = sum(values)
    if not math.isfinite(total):  # Either a value is NaN, or the sum has overflowed.
        values = [value for value in values if not math.isnan(value)]
        total = sum(values)
    if not values:
        return None
    if math.isfinite(total):
        return total / len(values)
    return sum(value / len(values) for value in values)  # Dividing first avoids the overflow.
