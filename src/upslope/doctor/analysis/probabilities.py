"""Recognizes a tensor of action probabilities, or of their logarithms, by its values."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.graph import SOFTMAXES, ancestors
from upslope.doctor.analysis.trace import Array, Op


def is_probabilities(values: Array) -> bool:
    return bool(
        values.min() >= 0
        and np.abs(values.sum(axis=-1) - 1).max() < thresholds.PROBABILITY_TOLERANCE
    )


def is_logarithms(values: Array) -> bool:
    return bool(values.max() < thresholds.PROBABILITY_TOLERANCE) and is_probabilities(
        np.exp(values)
    )


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=float)
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def behind(op: Op, *names: str) -> Op | None:
    """The nearest op with one of these names, from this one back to its head."""
    tail = ancestors([op], lambda each: bool(each.layers) and not each.layer_call)
    return next((each for each in tail if each.name in names and each.layers), None)


def table(op: Op) -> tuple[Array, bool] | None:
    """The probabilities, `[..., action]`, and whether the op holds their logarithms.

    After a softmax over the wrong axis they do not sum to 1.
    """
    values = op.value
    if values is None or not values.ndim or values.shape[-1] < 2 or not values.size:
        return None
    values = values.astype(float)
    if is_probabilities(values):
        return values, False
    if is_logarithms(values):
        return np.exp(values), True
    last = behind(op, *SOFTMAXES, "log", "exp")
    if last is None or behind(op, *SOFTMAXES) is None:
        return None
    return (values, False) if last.name in ("softmax", "exp") else (np.exp(values), True)


def of_distribution(call: Op) -> Array | None:
    """The probabilities behind a call on a discrete `torch.distributions` object."""
    assert call.distribution is not None
    family, held = call.distribution.family, parameters(call)
    if family not in ("Categorical", "Bernoulli"):
        return None
    given = held.get("probs", held.get("logits"))
    if given is None:
        return None
    values = given.astype(float)
    if family == "Categorical":
        return values if "probs" in held else np.exp(values)
    ones = values if "probs" in held else 1 / (1 + np.exp(-values))
    return np.stack([1 - ones, ones], axis=-1)


def parameters(call: Op) -> dict[str, Array]:
    nodes = {parent.time: parent.value for parent in call.parents}
    named = ((name, nodes[node]) for name, node in call.distribution_parameters.items())
    return {name: value for name, value in named if value is not None}


def made_from(op: Op, *names: str) -> bool:
    """Whether one of these calls lies between the op and the sample that it comes from."""
    return any(each.name in names for each in ancestors([op], lambda each: each.name != "sample"))
