"""Finds the log-probabilities of actions in a loss, however the script computed them.

The gradient that reaches one is the weight that the script gave to that action. An entropy term
takes another path, and so stays out of it.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis import probabilities
from upslope.doctor.analysis.graph import SOFTMAXES, Graph, by_row
from upslope.doctor.analysis.trace import Array, Backward, Op, unpacked

_PICKS = {"getitem", "gather", "index_select", "take", "take_along_dim", "masked_select", "select"}
_LOSSES = {"cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


@dataclass(frozen=True, eq=False)
class LogProb:
    op: Op
    rows: Array
    log_probs: Array
    advantages: Array
    """Minus the loss's gradient at the log-probability: above zero, the action is encouraged."""
    actions: Array
    """`[row, dimension]`."""
    table: Array | None = None
    """`[row, action]`, for a choice from one set."""
    means: Array | None = None
    deviations: Array | None = None
    """These two are for a Gaussian, `[row, dimension]`."""
    logarithmic: bool = True
    """False where the op holds the probability itself."""
    normalized: bool = True
    """False where the op holds a logit."""
    sample: Op | None = None
    """The tensor of continuous actions."""


def find_log_probs(graph: Graph, backward: Backward, choosing: set[int]) -> list[LogProb]:
    """`choosing` holds the heads known to give logits."""
    scores, differences = [], []
    for op in backward.reached:
        gradient, score = backward.gradient(op), None
        if not op.live_layers or gradient is None or op.packed is None or not op.size:
            continue
        if op.name == "log_prob":
            score = _from_distribution(graph, op, gradient)
        elif op.name in _PICKS and op.taken:
            picked = unpacked(op.taken)
            score = _picked(graph, op, op.parents[0], picked, gradient, choosing)
        elif op.name == "mul":
            score = _masked(graph, op, gradient, choosing)
        elif op.name in _LOSSES:
            score = _from_loss(graph, op, gradient)
        elif op.name == "log":
            score = _coin(graph, op, gradient)
        elif op.name in ("sub", "rsub") and not op.live_layers & choosing:
            differences.append(op)
        scores += [score] if score else []
    if differences and not scores:
        children = defaultdict(list)
        for op in backward.reached:
            for parent in op.parents:
                children[parent].append(op)
        scores += filter(None, (_gaussian(graph, op, backward, children) for op in differences))
    return scores


def _from_distribution(graph: Graph, op: Op, gradient: Array) -> LogProb | None:
    values, sample = op.value, op.parents[-1]
    actions, held = sample.value, probabilities.parameters(op)
    if values is None or actions is None:
        return None
    if actions.size < values.size:
        actions = np.broadcast_to(actions, values.shape)
    table = probabilities.of_distribution(op)
    if table is not None and actions.size == table.size:  # One-hot.
        actions = actions.argmax(axis=-1)
    extras = {}
    if table is not None and table.size == values.size * table.shape[-1]:
        extras["table"] = table
    elif (
        "loc" in held
        and held["loc"].size == actions.size
        and not (op.distribution and op.distribution.transforms)
    ):
        extras["means"] = held["loc"]
        if "scale" in held:
            extras["deviations"] = held["scale"]
    if actions.size % values.size:
        return None
    grouped = by_row(graph.rows(op), values, gradient, actions, *extras.values())
    if grouped is None:
        return None
    rows, values, gradient, actions, *rest = grouped
    more = dict(zip(extras, rest, strict=True))
    return LogProb(
        op,
        rows,
        values.sum(axis=1, dtype=float),
        -gradient.mean(axis=1, dtype=float),
        actions,
        table=more.get("table") if values.shape[1] == 1 else None,
        means=more.get("means"),
        deviations=more.get("deviations"),
        sample=sample if table is None else None,
    )


def _picked(
    graph: Graph, op: Op, source: Op, picked: Array, gradient: Array, choosing: set[int]
) -> LogProb | None:
    """One element from each row of a table. `picked` counts through the flattened table."""
    count = source.shape[-1] if source.shape else 0
    rows, values = graph.rows(source), source.value
    if count < 2 or rows is None or values is None:
        return None
    lines, actions = np.divmod(picked.ravel(), count)
    rows = rows.reshape(-1, count)
    if (rows[:, 0] != rows[:, -1]).any() or len(set(lines.tolist())) < len(lines):
        return None
    found = probabilities.table(source)
    if found is None and not source.live_layers <= choosing:
        return None
    table, logarithmic = found or (probabilities.softmax(values), True)
    table = table.reshape(-1, count)[lines]
    chosen = table[np.arange(len(lines)), actions]
    log_probs = values.ravel()[picked.ravel()] if found and logarithmic else np.log(chosen)
    advantages = -gradient.ravel() * (1 if logarithmic else chosen)
    grouped = by_row(rows[lines, 0], log_probs, advantages, actions, table)
    if grouped is None:
        return None
    rows, log_probs, advantages, actions, table = grouped
    return LogProb(
        op,
        rows,
        log_probs.sum(axis=1, dtype=float),
        advantages.mean(axis=1, dtype=float),
        actions,
        table=table if actions.shape[1] == 1 else None,
        logarithmic=logarithmic,
        normalized=found is not None,
    )


def _masked(graph: Graph, op: Op, gradient: Array, choosing: set[int]) -> LogProb | None:
    """A table times one-hot actions."""
    if len(op.parents) != 2 or not op.shape or op.shape[-1] < 2:
        return None
    source, mask = sorted(op.parents, key=lambda parent: not parent.requires_grad)
    marks = mask.value
    if mask.requires_grad or marks is None or not source.size == mask.size == op.size:
        return None
    counts = np.count_nonzero(marks.reshape(-1, op.shape[-1]), axis=1)
    if (counts > 1).any() or not counts.any():
        return None
    picked = np.flatnonzero(marks)
    return _picked(graph, op, source, picked, (gradient.ravel() * marks.ravel())[picked], choosing)


def _from_loss(graph: Graph, op: Op, gradient: Array) -> LogProb | None:
    given, rows = [parent.value for parent in op.parents], graph.rows(op.parents[0])
    total = op.value
    if rows is None or total is None or len(given) < 2 or given[0] is None or given[1] is None:
        return None
    values, actions = given[0].astype(float), given[1].ravel()
    scale: Array | float = 1.0
    if op.name.startswith("binary"):
        ones = values.ravel() if op.name.endswith("entropy") else 1 / (1 + np.exp(-values.ravel()))
        table, rows = np.stack([1 - ones, ones], axis=1), rows.ravel()
        scale = given[2].ravel() if len(given) > 2 and given[2] is not None else 1.0
    else:
        values, rows = values.reshape(-1, values.shape[-1]), rows[..., 0].ravel()
        table = probabilities.softmax(values)
        if actions.size == values.size:
            actions = actions.reshape(values.shape).argmax(axis=1)
    if len(actions) != len(table) or not np.isin(actions, range(table.shape[1])).all():
        return None
    at = np.arange(len(table)), actions.astype(int)
    terms, logarithmic = np.log(table[at]), True
    if op.name == "nll_loss":
        terms, logarithmic = values[at], not probabilities.is_probabilities(values)
        table = table if logarithmic else values
    advantages = np.ones(len(table)) * gradient.ravel() * scale * (1 if logarithmic else terms)
    if total.size == 1 and not np.isclose(total.item(), -(terms * scale).sum(), rtol=1e-3, atol=0):
        advantages /= len(table)
    grouped = by_row(rows, np.log(table[at]), advantages, actions, table)
    if grouped is None or grouped[1].shape[1] != 1:
        return None
    rows, log_probs, advantages, actions, table = grouped
    raw = op.name == "nll_loss" and probabilities.table(op.parents[0]) is None
    return LogProb(
        op,
        rows,
        log_probs[:, 0],
        advantages[:, 0],
        actions,
        table,
        None,
        None,
        logarithmic,
        not raw,
    )


def _coin(graph: Graph, op: Op, gradient: Array) -> LogProb | None:
    """The logarithm of a sigmoid, or of one minus it."""
    sigmoid, values = probabilities.behind(op, "sigmoid", *SOFTMAXES), op.value
    if sigmoid is None or sigmoid.name != "sigmoid" or sigmoid.value is None or values is None:
        return None
    ours = by_row(graph.rows(op), values, gradient)
    theirs = by_row(graph.rows(sigmoid), sigmoid.value)
    if ours is None or theirs is None or not ours[1].shape == theirs[1].shape == (len(ours[0]), 1):
        return None
    table = np.hstack([1 - theirs[1], theirs[1]]).astype(float)
    misses = np.abs(table - np.exp(ours[1]))
    if misses.min(axis=1).max() > thresholds.SAME_LOG_PROBABILITY:
        return None
    actions = misses.argmin(axis=1)[:, None]
    return LogProb(op, ours[0], ours[1][:, 0].astype(float), -ours[2][:, 0], actions, table)


def _gaussian(
    graph: Graph, difference: Op, backward: Backward, children: dict[Op, list[Op]]
) -> LogProb | None:
    """A density written out by hand, from `d = action − mean`.

    If some later tensor is the log-density, its derivative by d is −d/σ², which the two gradients
    give. That σ must then reproduce the tensor's own values.
    """
    if len(difference.parents) != 2 or any(p.size != difference.size for p in difference.parents):
        return None
    sample, mean = sorted(
        difference.parents, key=lambda parent: (parent.requires_grad, -parent.time)
    )
    given = [difference.value, backward.gradient(difference), sample.value, mean.value]
    arrays = [array for array in given if array is not None]
    grouped = by_row(graph.rows(difference), *arrays) if len(arrays) == 4 else None
    if grouped is None:
        return None
    rows, gaps, pulls, actions, means = grouped
    best, frontier = None, children[difference]
    for _ in range(12):
        for op in frontier:
            values, gradient = op.value, backward.gradient(op)
            if values is None or gradient is None:
                continue
            later = by_row(graph.rows(op), values, gradient)
            if later is None or later[1].shape not in (gaps.shape, (len(rows), 1)):
                continue
            variances = -gaps * later[2] / pulls
            known = np.isfinite(variances).all(axis=1)
            if not known.any() or (variances[known] <= 0).any():
                continue
            log_probs = later[1].sum(axis=1, dtype=float)
            spread = (gaps**2 / (2 * variances) + 0.5 * np.log(variances)).sum(axis=1)
            offsets = (log_probs + spread)[known] / gaps.shape[1]
            advantages, deviations = -later[2].mean(axis=1, dtype=float), np.sqrt(variances)
            score = LogProb(
                op, rows, log_probs, advantages, actions, None, means, deviations, sample=sample
            )
            if np.median(np.abs(offsets + _HALF_LOG_TWO_PI)) < thresholds.RECOMPUTED:
                return score
            if (
                len(offsets) > 2
                and np.median(np.abs(offsets - np.median(offsets)))
                < thresholds.SAME_LOG_PROBABILITY
            ):
                # A critic's squared error can pass for a density, but has one weight throughout.
                best = (
                    score
                    if np.ptp(advantages) > thresholds.RECOMPUTED * np.abs(advantages).max()
                    else best
                )
        frontier = list(dict.fromkeys(child for op in frontier[:8] for child in children[op]))
    return best
