"""Which tensor in a loss is a Gaussian's log-density, if the script wrote the formula by hand?

With the gap d = action − mean, the log-density of one dimension is

    log p = −d² / (2 σ²) − log σ − log(2 π) / 2,    so that    ∂ log p / ∂d = −d / σ²

Suppose that some tensor after d is log p. The gradients of the loss L at both are recorded, so

    σ² = −d (∂L / ∂ log p) / (∂L / ∂d)

The guess is right if that σ reproduces the tensor's own values. An *op* is a tensor with the call
that made it, and a *row* is one input in one forward pass.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.graph import Graph, by_row
from upslope.doctor.analysis.log_probs import LogProb
from upslope.doctor.analysis.trace import Array, Backward, Op

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# The density is a few ops after the gap, so the search for it is kept short and narrow.
_MAX_DEPTH = 12
_MAX_BREADTH = 8


class _Gap(NamedTuple):
    """A subtraction that may be d = action − mean. All but `rows` are `[row, dimension]`."""

    sample: Op
    """The tensor of the actions."""
    rows: Array
    values: Array
    gradient: Array
    actions: Array
    means: Array


def find_gaussians(graph: Graph, backward: Backward, differences: list[Op]) -> list[LogProb]:
    """Return the Gaussian log-densities in a loss, where the script wrote the formula by hand.

    An example is `-((action - mean) ** 2) / (2 * var) - log_std`. `differences` are the loss's
    subtractions that may be `action - mean`. For each, the tensors computed from it are searched
    for one that is the log-density.
    """
    children = defaultdict(list)
    for op in backward.reached:
        for parent in op.parents:
            children[parent].append(op)

    densities = []
    for difference in differences:
        gap = _read_gap(graph, backward, difference)
        if gap is None:
            continue
        density = _find_density(graph, backward, gap, _descendants(difference, children))
        if density is not None:
            densities.append(density)
    return densities


def _read_gap(graph: Graph, backward: Backward, difference: Op) -> _Gap | None:
    """Read a subtraction as action − mean, in either order. None if a value was not kept."""
    if len(difference.parents) != 2:
        return None
    # The action is the side with no gradient, or else the later one, since it comes from the mean.
    sample, mean = sorted(difference.parents, key=lambda side: (side.requires_grad, -side.time))
    if not sample.size == mean.size == difference.size:
        return None
    gradient = backward.gradient(difference)
    if difference.value is None or gradient is None or sample.value is None or mean.value is None:
        return None
    grouped = by_row(graph.rows(difference), difference.value, gradient, sample.value, mean.value)
    if grouped is None:
        return None
    return _Gap(sample, *grouped)


def _descendants(op: Op, children: dict[Op, list[Op]]) -> Iterator[Op]:
    """Yield the ops that are computed from an op, nearest first."""
    level = children[op]
    for _ in range(_MAX_DEPTH):
        yield from level
        next_level = []
        for parent in level[:_MAX_BREADTH]:
            next_level += children[parent]
        level = list(dict.fromkeys(next_level))


def _find_density(
    graph: Graph, backward: Backward, gap: _Gap, candidates: Iterator[Op]
) -> LogProb | None:
    """Return the first of the candidate tensors that is a Gaussian log-density for this gap.

    `gap` is the subtraction `action - mean`, and `candidates` are the tensors computed from it.
    Scripts may leave out the term log(2 π) / 2, which has no gradient. So if no candidate is exact,
    this returns the last one that is off by only a constant, and failing that None.
    """
    fallback = None
    for op in candidates:
        guess = _guess_density(graph, backward, gap, op)
        if guess is None:
            continue
        density, constants = guess
        if np.median(np.abs(constants + _HALF_LOG_TWO_PI)) < thresholds.RECOMPUTED:
            return density
        if len(constants) <= 2:  # Too few rows to show that they share one constant.
            continue
        scatter = np.median(np.abs(constants - np.median(constants)))
        # A critic's squared error can pass for a density too. But the loss weights all its rows
        # alike, whereas each log p is weighted by its own advantage.
        weights = density.advantages
        weights_vary = np.ptp(weights) > thresholds.RECOMPUTED * np.abs(weights).max()
        if scatter < thresholds.SAME_LOG_PROBABILITY and weights_vary:
            fallback = density
    return fallback


def _guess_density(
    graph: Graph, backward: Backward, gap: _Gap, op: Op
) -> tuple[LogProb, Array] | None:
    """Suppose that the tensor `op` is the log-density log p, and work out what σ must then be.

    With d = action − mean, the gradients of the loss L give σ² = −d (∂L / ∂ log p) / (∂L / ∂d).
    Returns None if that is not positive, or the tensor has the wrong shape.

    Otherwise returns the supposed density, and numbers by which the caller can test it. They are
    log p + d² / (2 σ²) + log σ, per dimension, for each input whose σ could be worked out. For a
    true log-density they all equal −log(2 π) / 2.
    """
    values = op.value
    gradient = backward.gradient(op)
    if values is None or gradient is None:
        return None
    grouped = by_row(graph.rows(op), values, gradient)
    if grouped is None:
        return None
    _, values, gradient = grouped
    shape_per_dimension = gap.values.shape
    shape_when_summed = (len(gap.rows), 1)
    if values.shape not in (shape_per_dimension, shape_when_summed):
        return None
    variances = -gap.values * gradient / gap.gradient  # [row, dimension]
    is_known = np.isfinite(variances).all(axis=1)
    if not is_known.any() or (variances[is_known] <= 0).any():
        return None

    log_probs = values.sum(axis=1, dtype=float)
    varying_terms = (gap.values**2 / (2 * variances) + 0.5 * np.log(variances)).sum(axis=1)
    num_dimensions = gap.values.shape[1]
    constants = (log_probs + varying_terms)[is_known] / num_dimensions
    density = LogProb(
        op=op,
        rows=gap.rows,
        log_probs=log_probs,
        advantages=-gradient.mean(axis=1, dtype=float),
        actions=gap.actions,
        means=gap.means,
        deviations=np.sqrt(variances),
        sample=gap.sample,
    )
    return density, constants
