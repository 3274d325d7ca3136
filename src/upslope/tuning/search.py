"""Which settings a study varies, and over which values."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from upslope.config.algorithms import Algorithm, name_of
from upslope.config.run import RunConfig
from upslope.errors import InputError

Settings = dict[str, Any]
"""Some of an algorithm's, as JSON."""

_SHARED = ("gamma=0.95:0.9995", "entropy=1e-4:0.2")
_LAMBDA = "gae_lambda=0.8:0.99"
DEFAULT_SEARCH = {
    "reinforce": ("lr=3e-4:2e-2", *_SHARED, "horizon=32:512"),
    "a2c": ("lr=1e-4:1e-2", *_SHARED, _LAMBDA, "horizon=4:64"),
    "a3c": ("lr=1e-4:1e-2", *_SHARED, "horizon=4:64"),
    "ppo": ("lr=1e-4:5e-3", *_SHARED, _LAMBDA, "horizon=16:512", "epochs=3:16", "minibatches=2:32"),
}

MAX_CHOICES = 1000
_LOG_RATIO = 5
"""A range whose ends are this many times apart is searched on a log scale."""
_NEAR_ONE = ("gamma", "gae_lambda")
"""What counts in these is the distance from 1."""


@dataclass(frozen=True)
class Range:
    name: str
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.name}={self.low}:{self.high}"

    @property
    def is_mirrored(self) -> bool:
        return self.name in _NEAR_ONE and self.high < 1

    @property
    def ends(self) -> list[Any]:
        """Of the parameter that the sampler draws."""
        return sorted(map(self.parameter_of, (self.low, self.high)))

    @property
    def is_log(self) -> bool:
        low, high = self.ends
        return bool(low > 0 and high >= _LOG_RATIO * low)

    def parameter_of(self, value: Any) -> Any:
        """None for a value outside the range."""
        if isinstance(value, str) or not self.low <= value <= self.high:
            return None
        return 1 - value if self.is_mirrored else value

    def value_of(self, parameter: Any) -> Any:
        """To three digits, or as many as a narrow range needs, so that people can read it."""
        if isinstance(self.low, int):
            return parameter
        low, high = self.ends
        rounded = float(f"{parameter:.{3 + int(math.log10(high / (high - low)))}g}")
        value = round(1 - rounded, 12) if self.is_mirrored else rounded
        return min(max(value, self.low), self.high)


@dataclass(frozen=True)
class Choice:
    name: str
    values: list[Any]

    def __str__(self) -> str:
        return f"{self.name}={','.join(map(typed, self.values))}"

    def parameter_of(self, value: Any) -> str | None:
        return typed(value) if value in self.values else None

    def value_of(self, parameter: str) -> Any:
        return next(value for value in self.values if typed(value) == parameter)


Dimension = Range | Choice


def typed(value: Any) -> str:
    """As it is written after `--search`."""
    return "x".join(map(str, value)) or "[]" if isinstance(value, list) else str(value).lower()


def settings_of(algorithm: Algorithm, names: Collection[str]) -> Settings:
    """JSON has no tuples and no infinity."""
    values = {name: getattr(algorithm, name) for name in names}
    return {
        name: list(value) if isinstance(value, tuple) else "inf" if value == math.inf else value
        for name, value in values.items()
    }


def default_search(algorithm: Algorithm, fixed: Collection[str] = ()) -> list[Dimension]:
    words = DEFAULT_SEARCH[name_of(algorithm)]
    return read_search([word for word in words if word.partition("=")[0] not in fixed], algorithm)


def read_search(words: Sequence[str], algorithm: Algorithm) -> list[Dimension]:
    """`NAME=LOW:HIGH` or `NAME=A,B,...`, with any spaces around the signs."""
    dimensions: dict[str, Dimension] = {}
    line = " ".join(" ".join(words).split())
    for word in re.sub(r" ?([=:,]) ?(?![\w-]+ ?=)", r"\1", line).split():
        name, _, text = word.partition("=")
        name = name.lstrip("-").casefold().replace("-", "_")
        if name in dimensions:
            raise InputError(f"--search has {name} twice. Remove one.")
        try:
            dimensions[name] = _dimension(name, text.rstrip(","), algorithm)
        except InputError as error:
            raise InputError(f"In --search {word:.200}: {error}") from None
    if not dimensions:
        raise InputError(
            "There is no setting left to search. Name some, as in --search clip=0.1:0.4"
        )
    return [dimensions[name] for name in sorted(dimensions)]


def _dimension(name: str, text: str, algorithm: Algorithm) -> Dimension:
    has_other_dash = re.search(r"\d(-|\u2013|\.\.)[\d.]", text)
    if not text or has_other_dash or (":" in text and ("," in text or text.count(":") > 1)):
        raise InputError(
            "Write a range, as in lr=1e-4:1e-2, or choices, as in epochs=4,8. A dot marks decimals."
        )
    if name in RunConfig.model_fields:
        raise InputError(f"{name} is the same for every trial. Search the algorithm's settings.")
    if ":" in text:
        low, high = (_value(name, end, algorithm) for end in text.split(":"))
        if not {type(low), type(high)} <= {int, float}:
            raise InputError(
                "A range needs a finite number at each end. List choices, with commas."
            )
        if low >= high:
            raise InputError("A range runs from a lower number to a higher one.")
        return Range(name, low, high)
    items = re.findall(r"\[[^]]*]|\([^)]*\)|[^,]+", text)
    if any(re.match(r"0\d", item) for item in items):
        raise InputError(
            "A comma parts two choices, and a dot marks decimals. Write 0.01, or 1000."
        )
    if len(items) > MAX_CHOICES:
        raise InputError(f"There are over {MAX_CHOICES:,} choices. Give a range.")
    values = {typed(value): value for value in (_value(name, item, algorithm) for item in items)}
    return Choice(name, list(values.values()))


def _value(name: str, text: str, algorithm: Algorithm) -> Any:
    """Checked alone. Whether it fits the other settings shows in each trial."""
    lenient = {"lr": 1e30, "envs": 2**20, "minibatches": 1}
    return settings_of(algorithm.model_validate(lenient | {name: text}), [name])[name]
