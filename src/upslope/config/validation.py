"""The base of all settings: reads values as people type them, and explains what it refuses."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from upslope.errors import InputError, did_you_mean


def has_thousands_dot(text: str) -> bool:
    """Return whether the text is like `1.000`: one in some countries, and a thousand in others."""
    return bool(re.fullmatch(r"\s*[1-9]\d{0,2}(\.\d{3})+\s*", text))


def has_thousands_comma(text: str) -> bool:
    """Return whether the text holds a number like `1,024`, which cannot mean the list 1 and 24."""
    return bool(re.search(r"\d,0\d\d(?!\d)", text))


def _check_number(value: Any) -> Any:
    """Refuse a bool, which Pydantic would take for 0 or 1, and text with a decimal comma."""
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    if isinstance(value, str) and "," in value:
        raise ValueError("it should be a number with no comma, such as 0.001")
    return value


def _read_whole_number(value: Any) -> Any:
    """Turn text such as `1e5` or `100_000` into a number. Pydantic then refuses any fraction."""
    if not isinstance(value, str) or value.isdecimal():
        return _check_number(value)
    if has_thousands_dot(value):
        as_thousands = value.replace(".", "").strip()
        as_decimals = value.partition(".")[0].strip()
        raise ValueError(
            f"its dot could mark decimals or thousands. Write {as_thousands}, or {as_decimals}"
        )
    try:
        return float(value)
    except ValueError:
        raise ValueError("it should be a whole number, such as 100000, 100_000 or 1e5") from None


def _read_sequence(value: Any) -> Any:
    """Turn `64`, `"64,64"` or `"64x64"` into a list. Any other value is left as it is."""
    if isinstance(value, int):
        return [value]
    if not isinstance(value, str):
        return value
    if has_thousands_comma(value):
        raise ValueError("a comma parts two numbers here, so write each without one")
    return re.findall(r"[^\s,x()\[\]]+", value)


def _fold_case(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip().casefold()
    return value


Number = Annotated[float, BeforeValidator(_check_number)]
Whole = Annotated[int, BeforeValidator(_read_whole_number)]
OneOrMore = BeforeValidator(_read_sequence)
AnyCase = BeforeValidator(_fold_case)


class Validated(BaseModel):
    """Frozen, keyword-only values. A wrong one raises `upslope.Error`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def given(self) -> dict[str, Any]:
        """Return the values that were given, without those that were left at their defaults."""
        given = {}
        for name, value in self:
            if name in self.model_fields_set:
                given[name] = value
        return given

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with some values changed. Defaults still count as not given."""
        return type(self)(**self.given() | changes)

    @classmethod
    def _explain_unknown(cls, name: str) -> str:
        """Write the message for a name that is none of this class's settings."""
        advice = did_you_mean(name, cls.model_fields)
        if not advice:
            advice = f" It has {', '.join(cls.model_fields)}."
        return f"{cls.__name__} has no setting {name!r}.{advice}"

    @model_validator(mode="wrap")
    @classmethod
    def _validate_or_explain(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        """Run Pydantic's validation, and turn its first complaint into a one-line `InputError`."""
        try:
            return validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            raise InputError(cls._explain_unknown(name))
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise InputError(f"{name} cannot be {problem['input']!r:.80}: {reason}.")
