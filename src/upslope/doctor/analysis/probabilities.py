"""Does a tensor hold the probabilities of actions, or their logarithms?

Scripts compute these in many ways, so they are recognized by their values. An *op* is a tensor with
the call that made it, and a *table* is an array of probabilities, `[..., action]`.
"""

from typing import NamedTuple

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.graph import SOFTMAXES, ancestors, ancestors_since_draw
from upslope.doctor.analysis.trace import Array, Op


class Table(NamedTuple):
    """The probabilities that an op stands for."""

    probabilities: Array
    """`[..., action]`."""
    is_logarithmic: bool
    """Whether the op itself holds their logarithms."""


def is_probabilities(values: Array) -> bool:
    """Tell whether no value is negative, and they sum to 1 along the last axis."""
    if not values.min() >= 0:  # Written so that NaN fails too.
        return False
    return bool(np.abs(values.sum(axis=-1) - 1).max() < thresholds.PROBABILITY_TOLERANCE)


def _is_log_probabilities(values: Array) -> bool:
    if not values.max() < thresholds.PROBABILITY_TOLERANCE:
        return False
    return is_probabilities(np.exp(values))


def softmax(logits: Array) -> Array:
    """Return exp(x) / Σ exp(x) along the last axis, in double precision."""
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=float)
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def sigmoid(logits: Array) -> Array:
    """Return 1 / (1 + exp(−x))."""
    return np.asarray(1 / (1 + np.exp(-logits)))


def coin_table(chance_of_one: Array) -> Array:
    """Return the probabilities of the actions 0 and 1, along a new last axis."""
    return np.stack([1 - chance_of_one, chance_of_one], axis=-1)


def behind(op: Op, *names: str) -> Op | None:
    """Return the nearest op with one of these names, from this one back to the network's end."""
    for earlier in ancestors([op], _follows_last_layer):
        if earlier.name in names and earlier.layers:
            return earlier
    return None


def _follows_last_layer(op: Op) -> bool:
    return bool(op.layers) and not op.layer_call


def table(op: Op) -> Table | None:
    """Return the probabilities that an op holds, plainly or as logarithms. None if it holds none.

    Both `logits.softmax(-1)` and `logits.log_softmax(-1)` give the same probabilities, and the
    result says which form the op has. After a softmax over the wrong axis, such as
    `logits.softmax(0)` on a batch, they do not sum to 1. They are returned all the same, so that a
    rule can report that mistake.
    """
    values = op.value
    if values is None or not values.ndim or values.shape[-1] < 2 or not values.size:
        return None
    values = values.astype(float)
    if is_probabilities(values):
        return Table(values, is_logarithmic=False)
    if _is_log_probabilities(values):
        return Table(np.exp(values), is_logarithmic=True)

    # The values do not sum to 1. If a softmax made them, the calls since then tell their form.
    last_change = behind(op, *SOFTMAXES, "log", "exp")
    if last_change is None or behind(op, *SOFTMAXES) is None:
        return None
    if last_change.name in ("softmax", "exp"):
        return Table(values, is_logarithmic=False)
    return Table(np.exp(values), is_logarithmic=True)


def of_distribution(call: Op) -> Array | None:
    """Return the `[..., action]` probabilities of the torch distribution that a call was made on.

    `call` is an op such as `dist.sample()` or `dist.log_prob(action)`. A `Bernoulli` counts as a
    choice between the actions 0 and 1. Returns None for any family but that and `Categorical`, or
    if the recorder kept neither the distribution's `probs` nor its `logits`.
    """
    assert call.distribution is not None
    family = call.distribution.family
    if family not in ("Categorical", "Bernoulli"):
        return None
    held = parameters(call)
    if "probs" in held:
        probs = held["probs"].astype(float)
    elif "logits" not in held:
        return None
    elif family == "Categorical":  # It keeps its logits normalized, as log-probabilities.
        probs = np.exp(held["logits"].astype(float))
    else:
        probs = sigmoid(held["logits"].astype(float))
    if family == "Bernoulli":
        return coin_table(probs)
    return probs


def parameters(call: Op) -> dict[str, Array]:
    """Return the kept tensors of the distribution in a call, such as `loc` and `scale`."""
    parents = {parent.time: parent for parent in call.parents}
    held = {}
    for name, time in call.distribution_parameters.items():  # An op is known by its time.
        value = parents[time].value
        if value is not None:
            held[name] = value
    return held


def made_from(op: Op, *names: str) -> bool:
    """Tell whether one of these calls lies between an op and the drawn action that it is from."""
    return any(earlier.name in names for earlier in ancestors_since_draw([op]))
