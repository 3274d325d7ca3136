"""Converts between an env's numbers and the network's, inside a kernel.

An observation, and an action for the env, are each one flat row of 8-byte numbers. The kernels
here repeat the arithmetic of `Encoder.encode` and of the distributions' `to_env` to the last bit.
They follow *tables* with a record for each number, so one kernel serves every space.
"""

import math

import numpy as np
from gymnasium.spaces import Box

from upslope.arrays import Array
from upslope.backends.numba import kernel
from upslope.backends.numba.distributions import CIRCULAR, SQUASHED, Head
from upslope.backends.numba.pointers import Pointer, as_integers
from upslope.policy.action_bounds import first_choices, holds_integers, integer_bounds
from upslope.policy.action_layout import ActionLayout
from upslope.policy.distributions import Distribution, parts_of
from upslope.policy.observation_encoder import FEATURE_LIMIT, Encoder, OneHot, Part, scale_of

_ENCODING = np.dtype(
    [
        ("place", "i8"),  # Its feature, or the first of its one-hot features.
        ("count", "i8"),  # The number of its one-hot features, or 0 if it is a quantity.
        ("mean", "f8"),  # What is subtracted. For a one-hot number, that is its lowest value.
        ("scale", "f8"),
        ("limit", "f8"),  # The feature is clipped to plus or minus this.
    ]
)
"""How one number of an observation becomes features."""

_DECODING = np.dtype(
    [
        ("place", "i8"),  # Where it goes in the env's action.
        ("is_integer", "i8"),
        ("is_float32", "i8"),
        ("centre", "f8"),  # The middle of its bounds. For a choice, the value of the first one.
        ("radius", "f8"),
        ("low", "f8"),
        ("high", "f8"),
    ]
)
"""How one number of a sampled action becomes a number of the env's action."""


def encoding_table(encoder: Encoder) -> Array:
    """Return an `_ENCODING` record for each number of an observation, by the statistics in use."""
    tables = []
    first_feature = 0
    for part in encoder.parts:
        tables.append(_encoding_of_part(part, first_feature))
        first_feature += part.size
    if len(tables) == 1:  # Joining records is slow, and this runs for every rollout.
        return tables[0]
    return np.concatenate(tables)


def _encoding_of_part(part: Part, first_feature: int) -> Array:
    """Return the records for one leaf of the observation, whose features start at this index."""
    if isinstance(part, OneHot):
        table = np.zeros(len(part.counts), _ENCODING)
        table["place"] = first_feature + part.offsets
        table["count"] = part.counts
        table["mean"] = part.starts
        table["scale"] = 1
        return table

    table = np.zeros(part.size, _ENCODING)
    table["place"] = first_feature + np.arange(part.size)
    if part.moments is None:
        table["scale"] = 1
        table["limit"] = np.inf
    else:
        table["mean"] = part.moments.mean
        table["scale"] = scale_of(part.moments)
        table["limit"] = FEATURE_LIMIT
    return table


def decoding_table(distribution: Distribution) -> Array:
    """Return a `_DECODING` record for each number of a sampled action.

    A sampled action has all its choices first, and then its continuous axes. The env's action has
    them in the order of the space's leaves.
    """
    choice_tables = [np.zeros(0, _DECODING)]
    axis_tables = [np.zeros(0, _DECODING)]
    place = 0
    for leaf in ActionLayout(distribution.space).leaves.values():
        table = np.zeros(math.prod(leaf.shape), _DECODING)
        table["place"] = place + np.arange(len(table))
        place += len(table)
        if isinstance(leaf, Box):
            _fill_limits(table, leaf)
            axis_tables.append(table)
        else:
            table["centre"] = first_choices(leaf)
            choice_tables.append(table)

    axes = np.concatenate(axis_tables)
    _, continuous = parts_of(distribution)
    if continuous is not None:
        axes["centre"] = continuous.bounds.centre.ravel()
        axes["radius"] = continuous.bounds.radius.ravel()
    return np.concatenate([*choice_tables, axes])


def _fill_limits(table: Array, box: Box) -> None:
    """Write the bounds of a Box, and the type of its numbers, into its `_DECODING` records."""
    if holds_integers(box):
        table["is_integer"] = True
        table["low"], table["high"] = integer_bounds(box)
    else:
        table["is_float32"] = box.dtype == np.float32
        table["low"] = box.low.ravel()
        table["high"] = box.high.ravel()


@kernel(inner=True)
def encode(encoding: Array, observation: Pointer, features: Pointer) -> bool:
    """Write one observation's features, which must start as zeros. Return whether it was valid.

    It is invalid if a number is not finite, or a discrete one lies outside its space.
    """
    for index in range(len(encoding)):
        rule = encoding[index]
        if not math.isfinite(observation[index]):
            return False
        number = (observation[index] - rule["mean"]) * rule["scale"]
        if rule["count"] == 0:
            features[rule["place"]] = _clamp(number, -rule["limit"], rule["limit"])
        elif 0 <= number < rule["count"] and number == np.int64(number):
            features[rule["place"] + np.int64(number)] = 1
        else:
            return False
    return True


@kernel(inner=True)
def decode(decoding: Array, head: Head, sampled: Pointer, action: Pointer) -> None:
    """Write the env's action for a sampled one. Its integers are int64, and the others float64."""
    discrete_count = len(head.edges) - 1  # The action's discrete choices come first.
    for index in range(len(decoding)):
        rule = decoding[index]
        number = np.float64(sampled[index])
        if index < discrete_count:
            as_integers(action)[rule["place"]] = np.int64(rule["centre"] + number)
            continue

        # Bring a continuous number to the scale on which its bounds are ±1, and then to the env's.
        if head.kind == SQUASHED:
            number = np.float64(math.tanh(number))
        elif head.kind == CIRCULAR:
            number = number / math.pi
        bounded = _clamp(rule["centre"] + rule["radius"] * number, rule["low"], rule["high"])
        if rule["is_integer"]:
            as_integers(action)[rule["place"]] = round(bounded)
        elif rule["is_float32"]:
            action[rule["place"]] = np.float32(bounded)
        else:
            action[rule["place"]] = bounded


@kernel(inner=True)
def read_mask(edges: Array, numbers: Pointer, mask: Pointer) -> bool:
    """Copy the env's action mask from `numbers` into `mask`, and return whether it was valid.

    A valid one is all 0 and 1, with a legal choice in each group. Group g has the choices from
    `edges[g]` up to `edges[g + 1]`.
    """
    for group in range(len(edges) - 1):
        legal_choices = 0.0
        for choice in range(edges[group], edges[group + 1]):
            if numbers[choice] != 0 and numbers[choice] != 1:
                return False
            mask[choice] = numbers[choice]
            legal_choices += numbers[choice]
        if legal_choices == 0:
            return False
    return True


@kernel(inline=True)
def _clamp(number: float, low: float, high: float) -> float:
    """Return the number, limited to these bounds. A NaN stays a NaN."""
    if number < low:
        return low
    if number > high:
        return high
    return number
