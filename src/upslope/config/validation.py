"""The base of all settings: reads values as people type them, and explains what it refuses."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from upslope.errors import InputError, did_you_mean


def has_thousands_dot(text: str) -> bool:
    """`1.000` is one in some countries, and a thousand in others."""
    return bool(re.fullmatch(r"\s*[1-9]\d{0,2}(\.\d{3})+\s*", text))


def has_thousands_comma(text: str) -> bool:
    """`1,024` is no list of 1 and 24."""
    return bool(re.search(r"\d,0\d\d(?!\d)", text))


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    if isinstance(value, str) and "," in value:
        raise ValueError("it should be a number with no comma, such as 0.001")
    return value


def _whole_number(value: Any) -> Any:
    """Read text such as `1e5` or `100_000`. Pydantic then refuses any fraction."""
    if not isinstance(value, str) or value.isdecimal():
        return _number(value)
    if has_thousands_dot(value):
        raise ValueError(
            f"its dot could mark decimals or thousands. Write {value.replace('.', '').strip()}, "
            f"or {value.partition('.')[0].strip()}"
        )
    try:
        return float(value)
    except ValueError:
        raise ValueError("it should be a whole number, such as 100000, 100_000 or 1e5") from None


def _sequence(value: Any) -> Any:
    """Read `64`, `"64,64"` and `"64x64"` as well as lists."""
    if isinstance(value, str):
        if has_thousands_comma(value):
            raise ValueError("a comma parts two numbers here, so write each without one")
        return re.findall(r"[^\s,x()\[\]]+", value)
    return [value] if isinstance(value, int) else value


def _folded(value: Any) -> Any:
    return value.strip().casefold() if isinstance(value, str) else value


Number = Annotated[float, BeforeValidator(_number)]
Whole = Annotated[int, BeforeValidator(_whole_number)]
OneOrMore = BeforeValidator(_sequence)
AnyCase = BeforeValidator(_folded)


class Validated(BaseModel):
    """Frozen, keyword-only values. A wrong one raises `upslope.Error`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def replace(self, **changes: Any) -> Self:
        """A copy with some values changed, validated like any other."""
        given = {name: value for name, value in self if name in self.model_fields_set}
        return type(self)(**{**given, **changes})

    @classmethod
    def _explain_unknown(cls, name: str) -> str:
        advice = did_you_mean(name, cls.model_fields) or f" It has {', '.join(cls.model_fields)}."
        return f"{cls.__name__} has no setting {name!r}.{advice}"

    @model_validator(mode="wrap")
    @classmethod
    def _explain(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        try:
            return validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            raise InputError(cls._explain_unknown(name))
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise InputError(f"{name} cannot be {problem['input']!r:.80}: {reason}.")


# What Stable-Baselines3 and CleanRL call our settings, so that an error can give our name.
_OURS = {
    "total_timesteps": "steps",
    "learning_rate": "lr",
    "anneal_lr": "lr_final",
    "n_envs": "envs",
    "num_envs": "envs",
    "n_steps": "horizon",
    "num_steps": "horizon",
    "batch_size": "minibatches",
    "num_minibatches": "minibatches",
    "n_epochs": "epochs",
    "update_epochs": "epochs",
    "clip_range": "clip",
    "clip_coef": "clip",
    "ent_coef": "entropy",
    "vf_coef": "value_weight",
    "normalize_advantage": "normalize_advantages",
    "norm_adv": "normalize_advantages",
    "net_arch": "hidden",
    "policy_kwargs": "hidden",
}
_DIFFERENCES = {
    "batch_size": "It is the number of minibatches, and not their size: envs × horizon ÷ the size.",
    "anneal_lr": "It is the rate at the last step: 0 to anneal, or the same as lr for a constant.",
    "normalize_advantage": "It applies to the whole rollout, and not to each minibatch.",
    "norm_adv": "It applies to the whole rollout, and not to each minibatch.",
    "policy_kwargs": "It gives the layers' widths. For other changes, use network.",
}


def our_name(name: str, as_flag: bool = False) -> str:
    """A sentence, with a leading space, that gives our name for a setting; empty if unknown."""
    name = name.lstrip("-").casefold().replace("-", "_")
    if name not in _OURS:
        return ""
    ours = f"--{_OURS[name].replace('_', '-')}" if as_flag else repr(_OURS[name])
    return f" In Upslope, use {ours}. {_DIFFERENCES.get(name, '')}".rstrip()
