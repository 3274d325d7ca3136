"""Which settings a study varies, and over which values.

A *search* is a list of *dimensions*, one for each setting. For each trial, the sampler draws a
*parameter* in every dimension, which is then turned into the setting's *value*. The two may differ:
for `gamma`, the parameter 0.01 gives the value 0.99.
"""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from upslope.config.algorithms import Algorithm, name_of
from upslope.config.run import RunConfig
from upslope.errors import InputError

Settings = dict[str, Any]
"""Some of an algorithm's settings, by name, in values that JSON can hold."""

_SHARED = ("gamma=0.95:0.9995", "entropy=1e-4:0.2")
_LAMBDA = "gae_lambda=0.8:0.99"
DEFAULT_SEARCH = {
    "reinforce": ("lr=3e-4:2e-2", *_SHARED, "horizon=32:512"),
    "a2c": ("lr=1e-4:1e-2", *_SHARED, _LAMBDA, "horizon=4:64"),
    "a3c": ("lr=1e-4:1e-2", *_SHARED, "horizon=4:64"),
    "ppo": ("lr=1e-4:5e-3", *_SHARED, _LAMBDA, "horizon=16:512", "epochs=3:16", "minibatches=2:32"),
    "geppo": ("lr=5e-4:1e-2", *_SHARED, _LAMBDA, "horizon=16:256", "reuse=2:16", "minibatches=1:8"),
}

MAX_CHOICES = 1000

_LOG_RATIO = 5
"""A range whose ends are this many times apart is searched on a log scale."""

_NEAR_ONE = ("gamma", "gae_lambda")
"""Settings that are searched by their distance from 1. A `gamma` of 0.999 looks ten times as far
ahead as one of 0.99, although the two numbers are close."""

_DIGITS = 3
"""A value from a wide range is rounded to this many digits, so that people can read it."""

_LENIENT = {"lr": 1e30, "envs": 2**20, "minibatches": 1}
"""Values so extreme that no other setting can conflict with them. They let one setting be validated
alone: with this `lr`, for example, no `lr_final` is refused for being above it."""

_SPACED_SIGN = re.compile(r" ?([=:,]) ?(?![\w-]+ ?=)")
"""An `=`, `:` or `,` with the spaces around it, as in `lr = 1 : 2`. A space before the next
setting's `NAME=` is not matched, since it separates two settings."""
_MISWRITTEN_RANGE = re.compile(r"\d(-|\u2013|\.\.)[\d.]")
"""A range with a dash or two dots where its colon should be, such as `2-8` or `2..8`."""
_ONE_CHOICE = re.compile(r"\[[^]]*]|\([^)]*\)|[^,]+")
"""A list in brackets, such as `[64,64]`, or else the text up to the next comma."""


@dataclass(frozen=True)
class Range:
    """A setting that may have any value from `low` to `high`, or any whole one if they are ints."""

    name: str
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.name}={self.low}:{self.high}"

    @property
    def is_mirrored(self) -> bool:
        """Whether the parameter is 1 minus the value."""
        return self.name in _NEAR_ONE and self.high < 1

    @property
    def parameter_bounds(self) -> tuple[Any, Any]:
        """The lowest and the highest parameter. Both are ints, or both are floats."""
        if self.is_mirrored:
            return 1 - self.high, 1 - self.low
        return self.low, self.high

    @property
    def is_log(self) -> bool:
        """Whether the parameter is drawn on a log scale."""
        low, high = self.parameter_bounds
        return bool(low > 0 and high >= _LOG_RATIO * low)

    def parameter_of(self, value: float | str) -> float | None:
        """Return the parameter that gives this value, or None if the range does not hold it."""
        if isinstance(value, str) or not self.low <= value <= self.high:
            return None
        if self.is_mirrored:
            return 1 - value
        return value

    def value_of(self, parameter: Any) -> Any:
        """Return a parameter's value, rounded to three digits, or more if the range is narrow."""
        if isinstance(self.low, int):
            return parameter
        low, high = self.parameter_bounds
        # In a narrow range, such as 1.001 to 1.002, all values begin with the same digits.
        shared_digits = int(math.log10(high / (high - low)))
        digits = _DIGITS + shared_digits
        value = float(f"{parameter:.{digits}g}")
        if self.is_mirrored:
            value = round(1 - value, 12)  # Drops the rounding error of the subtraction.
        return min(max(value, self.low), self.high)


@dataclass(frozen=True)
class Choice:
    """A setting that has one of some listed values. Its parameter is that value as text."""

    name: str
    values: list[Any]

    def __str__(self) -> str:
        return f"{self.name}={','.join(self.parameters)}"

    @property
    def parameters(self) -> list[str]:
        return [spell_value(value) for value in self.values]

    def parameter_of(self, value: Any) -> str | None:
        """Return the parameter that gives this value, or None if it is not one of the choices."""
        if value not in self.values:
            return None
        return spell_value(value)

    def value_of(self, parameter: str) -> Any:
        return self.values[self.parameters.index(parameter)]


Dimension = Range | Choice


def spell_value(value: Any) -> str:
    """Write a value as it is typed after `--search`: `0.01`, `true`, or `64x64` for a list."""
    if not isinstance(value, list):
        return str(value).lower()
    if not value:
        return "[]"
    return "x".join(map(str, value))


def settings_of(algorithm: Algorithm, names: Collection[str]) -> Settings:
    """Return the algorithm's values for these settings, as JSON, which has no tuple or infinity."""
    settings = {}
    for name in names:
        value = getattr(algorithm, name)
        if isinstance(value, tuple):
            value = list(value)
        elif value == math.inf:
            value = "inf"
        settings[name] = value
    return settings


def default_search(algorithm: Algorithm, fixed: Collection[str] = ()) -> list[Dimension]:
    """Return the algorithm's usual search, without the settings that the user has `fixed`."""
    words = []
    for word in DEFAULT_SEARCH[name_of(algorithm)]:
        name, _, _ = word.partition("=")
        if name not in fixed:
            words.append(word)
    return read_search(words, algorithm)


def read_search(words: Sequence[str], algorithm: Algorithm) -> list[Dimension]:
    """Read the words after `--search`, and return the dimensions in the order of their names.

    Each is `NAME=LOW:HIGH` or `NAME=A,B,...`, with any spaces around the signs.
    """
    single_spaced = " ".join(" ".join(words).split())
    dimensions: dict[str, Dimension] = {}
    one_word_per_setting = _SPACED_SIGN.sub(r"\1", single_spaced).split()
    for word in one_word_per_setting:
        name, _, text = word.partition("=")
        name = name.lstrip("-").casefold().replace("-", "_")
        if name in dimensions:
            raise InputError(f"--search has {name} twice. Remove one.")
        try:
            dimensions[name] = _read_dimension(name, text.rstrip(","), algorithm)
        except InputError as error:
            raise InputError(f"In --search {word:.200}: {error}") from None
    if not dimensions:
        raise InputError(
            "There is no setting left to search. Name some, as in --search clip=0.1:0.4"
        )
    return [dimensions[name] for name in sorted(dimensions)]


def _read_dimension(name: str, text: str, algorithm: Algorithm) -> Dimension:
    """Read the text after `NAME=` as a range if it has a colon, and otherwise as choices."""
    is_range = ":" in text
    has_extra_signs = is_range and ("," in text or text.count(":") > 1)
    if not text or has_extra_signs or _MISWRITTEN_RANGE.search(text):
        raise InputError(
            "Write a range, as in lr=1e-4:1e-2, or choices, as in epochs=4,8. A dot marks decimals."
        )
    if name in RunConfig.model_fields:
        raise InputError(f"{name} is the same for every trial. Search the algorithm's settings.")
    if is_range:
        return _read_range(name, text, algorithm)
    return _read_choice(name, text, algorithm)


def _read_range(name: str, text: str, algorithm: Algorithm) -> Range:
    """Read `LOW:HIGH`."""
    low_text, high_text = text.split(":")
    low = _read_value(name, low_text, algorithm)
    high = _read_value(name, high_text, algorithm)
    if type(low) not in (int, float) or type(high) not in (int, float):
        raise InputError("A range needs a finite number at each end. List choices, with commas.")
    if low >= high:
        raise InputError("A range runs from a lower number to a higher one.")
    return Range(name, low, high)


def _read_choice(name: str, text: str, algorithm: Algorithm) -> Choice:
    """Read `A,B,...`. A value that is listed twice counts once."""
    choice_texts = _ONE_CHOICE.findall(text)
    # A leading zero shows that the comma was part of a number, as in `0,01` or `1,000`.
    for choice_text in choice_texts:
        if re.match(r"0\d", choice_text):
            raise InputError(
                "A comma parts two choices, and a dot marks decimals. Write 0.01, or 1000."
            )
    if len(choice_texts) > MAX_CHOICES:
        raise InputError(f"There are over {MAX_CHOICES:,} choices. Give a range.")
    by_spelling = {}
    for choice_text in choice_texts:
        value = _read_value(name, choice_text, algorithm)
        by_spelling[spell_value(value)] = value
    return Choice(name, list(by_spelling.values()))


def _read_value(name: str, text: str, algorithm: Algorithm) -> Any:
    """Turn the text of one value into the setting's type, or raise `InputError` if it is invalid.

    A conflict with another setting is not checked here. It shows as an error of the trial that has
    both values.
    """
    validated = algorithm.model_validate(_LENIENT | {name: text})
    return settings_of(validated, [name])[name]
