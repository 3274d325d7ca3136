"""Where in a loss are the log-probabilities of the actions, and what weight did each get?

A policy gradient's loss is L = −Σ A log π(a | s), however the script writes it. So

    A = −∂L / ∂ log π(a | s)

and the gradient that reaches a log-probability reveals its advantage. An entropy term takes another
path, and so stays out of it. If the loss holds the probability itself, then A = −π ∂L / ∂π.

Each function here recognizes one way of writing log π. `hand_gaussian.py` has one more. An *op* is
a tensor with the call that made it, a *row* is one input in one forward pass, and a *table* is the
probabilities of all the actions.
"""

from dataclasses import dataclass

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis import probabilities
from upslope.doctor.analysis.graph import SOFTMAXES, Graph, by_row
from upslope.doctor.analysis.trace import Array, Op, unpacked

_PICKS = {"getitem", "gather", "index_select", "take", "take_along_dim", "masked_select", "select"}
_BINARY_LOSSES = {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
_LOSSES = {"cross_entropy", "nll_loss", *_BINARY_LOSSES}


@dataclass(frozen=True, eq=False)
class LogProb:
    """An op in a loss that scores actions, and what it says of each of its rows."""

    op: Op
    rows: Array
    """`[row]`, in ascending order."""
    log_probs: Array
    """`[row]`: log π of the whole action."""
    advantages: Array
    """`[row]`: −∂L / ∂ log π. Above zero, the action is encouraged."""
    actions: Array
    """`[row, dimension]`: the action that is scored."""
    table: Array | None = None
    """`[row, action]`: all the probabilities, for a choice from one set."""
    means: Array | None = None
    """`[row, dimension]`, for a Gaussian."""
    deviations: Array | None = None
    """`[row, dimension]`, for a Gaussian."""
    logarithmic: bool = True
    """False where the op holds the probability itself."""
    normalized: bool = True
    """False where the op holds a logit, which no softmax has normalized."""
    sample: Op | None = None
    """The tensor of the actions, if they are continuous."""


def read_log_prob(graph: Graph, op: Op, gradient: Array, logit_heads: set[int]) -> LogProb | None:
    """Read an op that got this gradient as log-probabilities, or return None if it holds none.

    `logit_heads` are the last layers that are known to give logits.
    """
    if op.name == "log_prob":
        return _read_distribution(graph, op, gradient)
    if op.name in _PICKS and op.taken:
        source = op.parents[0]
        picked = unpacked(op.taken)
        return _read_picks(graph, op, source, picked, gradient, logit_heads)
    if op.name == "mul":
        return _read_one_hot_product(graph, op, gradient, logit_heads)
    if op.name in _LOSSES:
        return _read_cross_entropy(graph, op, gradient)
    if op.name == "log":
        return _read_log_of_sigmoid(graph, op, gradient)
    return None


def _read_distribution(graph: Graph, op: Op, gradient: Array) -> LogProb | None:
    """Read `distribution.log_prob(actions)`."""
    sample = op.parents[-1]  # The argument comes after the distribution's own tensors.
    values = op.value
    actions = sample.value
    if values is None or actions is None:
        return None
    if actions.size < values.size:
        actions = np.broadcast_to(actions, values.shape)
    table = probabilities.of_distribution(op)
    if table is not None and actions.size == table.size:  # They are one-hot.
        actions = actions.argmax(axis=-1)
    if actions.size % values.size:  # Each log-probability must score equally many numbers.
        return None

    if table is not None and table.size == values.size * table.shape[-1]:
        parameters = {"table": table}
    else:
        parameters = _gaussian_parameters(op, actions)
    grouped = by_row(graph.rows(op), values, gradient, actions, *parameters.values())
    if grouped is None:
        return None
    rows, values, gradient, actions, *grouped_parameters = grouped
    parameters = dict(zip(parameters, grouped_parameters, strict=True))
    if values.shape[1] > 1:  # A row makes several choices, so no one table describes it.
        parameters.pop("table", None)
    return LogProb(
        op=op,
        rows=rows,
        log_probs=values.sum(axis=1, dtype=float),
        advantages=-gradient.mean(axis=1, dtype=float),
        actions=actions,
        table=parameters.get("table"),
        means=parameters.get("loc"),
        deviations=parameters.get("scale"),
        sample=sample if table is None else None,
    )


def _gaussian_parameters(call: Op, actions: Array) -> dict[str, Array]:
    """Return a distribution's `loc` and `scale`, as far as they describe these very actions."""
    # After a transform, such as a tanh, they describe the Gaussian's draws and not the actions.
    if call.distribution and call.distribution.transforms:
        return {}
    held = probabilities.parameters(call)
    if "loc" not in held or held["loc"].size != actions.size:
        return {}
    if "scale" not in held:
        return {"loc": held["loc"]}
    return {"loc": held["loc"], "scale": held["scale"]}


def _read_picks(
    graph: Graph, op: Op, source: Op, picked: Array, gradient: Array, logit_heads: set[int]
) -> LogProb | None:
    """Read an op that picks one element from each line of `source`, as `gather` does.

    `source` is `[..., action]`, and a *line* is its numbers for one choice, along that last axis.
    `picked` holds positions in `source`, as if it were flat.
    """
    line_rows = _row_of_each_line(graph, source)
    values = source.value
    if line_rows is None or values is None:
        return None
    num_actions = source.shape[-1]
    lines, actions = np.divmod(picked.ravel(), num_actions)
    if len(set(lines.tolist())) < len(lines):  # It picks twice from some line.
        return None

    recognized = probabilities.table(source)
    is_normalized = recognized is not None
    if recognized is None:  # The source holds no probabilities, but it may hold raw logits.
        if not source.live_layers <= logit_heads:
            return None
        recognized = probabilities.Table(probabilities.softmax(values), is_logarithmic=True)
    table = recognized.probabilities.reshape(-1, num_actions)[lines]
    chosen = table[np.arange(len(lines)), actions]
    if is_normalized and recognized.is_logarithmic:
        log_probs = values.ravel()[picked.ravel()]
    else:
        log_probs = np.log(chosen)
    advantages = -gradient.ravel()
    if not recognized.is_logarithmic:  # The op holds π itself, so A = −π ∂L / ∂π.
        advantages = advantages * chosen

    grouped = by_row(line_rows[lines], log_probs, advantages, actions, table)
    if grouped is None:
        return None
    rows, log_probs, advantages, actions, table = grouped
    return LogProb(
        op=op,
        rows=rows,
        log_probs=log_probs.sum(axis=1, dtype=float),
        advantages=advantages.mean(axis=1, dtype=float),
        actions=actions,
        table=table if actions.shape[1] == 1 else None,
        logarithmic=recognized.is_logarithmic,
        normalized=is_normalized,
    )


def _row_of_each_line(graph: Graph, source: Op) -> Array | None:
    """Return the row of each line of a `[..., action]` tensor. None if a line mixes rows."""
    rows = graph.rows(source)
    if rows is None or not source.shape or source.shape[-1] < 2:
        return None
    rows = rows.reshape(-1, source.shape[-1])
    if (rows[:, 0] != rows[:, -1]).any():
        return None
    return rows[:, 0]


def _read_one_hot_product(
    graph: Graph, op: Op, gradient: Array, logit_heads: set[int]
) -> LogProb | None:
    """Read a table times one-hot actions. The ones may already be scaled by the advantages."""
    if len(op.parents) != 2 or not op.shape or op.shape[-1] < 2:
        return None
    # The table is the factor that has a gradient.
    source, one_hot = sorted(op.parents, key=lambda parent: not parent.requires_grad)
    factors = one_hot.value
    if one_hot.requires_grad or factors is None or not source.size == one_hot.size == op.size:
        return None
    picks_per_line = np.count_nonzero(factors.reshape(-1, op.shape[-1]), axis=1)
    if (picks_per_line > 1).any() or not picks_per_line.any():
        return None
    picked = np.flatnonzero(factors)
    gradient_at_source = gradient.ravel() * factors.ravel()
    return _read_picks(graph, op, source, picked, gradient_at_source[picked], logit_heads)


def _read_cross_entropy(graph: Graph, op: Op, gradient: Array) -> LogProb | None:
    """Read one of torch's classification losses, with the actions as its labels.

    For each example it is −w log π(a), and those may be summed or averaged.
    """
    rows = graph.rows(op.parents[0])
    if rows is None or op.value is None or len(op.parents) < 2:
        return None
    predictions = op.parents[0].value
    labels = op.parents[1].value
    if predictions is None or labels is None:
        return None

    predictions = predictions.astype(float)
    actions = labels.ravel()
    if op.name in _BINARY_LOSSES:
        rows = rows.ravel()
    else:
        rows = rows[..., 0].ravel()  # All the actions of one example have the same row.
        predictions = predictions.reshape(-1, predictions.shape[-1])
        if actions.size == predictions.size:  # They are one-hot.
            actions = actions.reshape(predictions.shape).argmax(axis=1)
    table, is_logarithmic = _table_of_loss(op, predictions)
    if len(actions) != len(table) or not np.isin(actions, range(table.shape[1])).all():
        return None

    chosen = (np.arange(len(table)), actions.astype(int))
    log_probs = np.log(table[chosen])
    # `nll_loss` takes no logarithm of its own, so its terms are whatever it was given.
    is_nll = op.name == "nll_loss"
    terms = predictions[chosen] if is_nll else log_probs
    advantages = _advantages_in_loss(op, gradient, terms, is_logarithmic)

    grouped = by_row(rows, log_probs, advantages, actions, table)
    if grouped is None:
        return None
    rows, log_probs, advantages, actions, table = grouped
    examples_per_row = log_probs.shape[1]
    if examples_per_row != 1:
        return None
    return LogProb(
        op=op,
        rows=rows,
        log_probs=log_probs[:, 0],
        advantages=advantages[:, 0],
        actions=actions,
        table=table,
        logarithmic=is_logarithmic,
        normalized=not is_nll or probabilities.table(op.parents[0]) is not None,
    )


def _table_of_loss(loss: Op, predictions: Array) -> probabilities.Table:
    """Return the `[example, action]` probabilities that a classification loss was given.

    They count as logarithmic unless the loss adds them up with no logarithm.
    """
    if loss.name == "binary_cross_entropy":
        table = probabilities.coin_table(predictions.ravel())
    elif loss.name == "binary_cross_entropy_with_logits":
        table = probabilities.coin_table(probabilities.sigmoid(predictions.ravel()))
    elif loss.name == "nll_loss" and probabilities.is_probabilities(predictions):
        return probabilities.Table(predictions, is_logarithmic=False)
    else:
        table = probabilities.softmax(predictions)
    return probabilities.Table(table, is_logarithmic=True)


def _advantages_in_loss(loss: Op, gradient: Array, terms: Array, is_logarithmic: bool) -> Array:
    """Return each example's advantage in a loss of −w × term, where a term is log π(a) or π(a)."""
    weights: Array | float = 1.0
    if loss.name in _BINARY_LOSSES and len(loss.parents) > 2:
        weight_argument = loss.parents[2].value  # It follows the predictions and the labels.
        if weight_argument is not None:
            weights = weight_argument.ravel()
    advantages: Array = np.ones(len(terms)) * gradient.ravel() * weights
    if not is_logarithmic:
        advantages = advantages * terms
    total = loss.value
    if total is not None and total.size == 1:
        is_sum = np.isclose(total.item(), -(terms * weights).sum(), rtol=1e-3, atol=0)
        if not is_sum:  # Then it is their mean.
            advantages /= len(terms)
    return advantages


def _read_log_of_sigmoid(graph: Graph, op: Op, gradient: Array) -> LogProb | None:
    """Read log(p) or log(1 − p), where a sigmoid gives the chance p of action 1.

    Each row's action is the one whose probability the op's value matches.
    """
    # Find the nearest sigmoid or softmax that the op comes from. Only a sigmoid will do.
    sigmoid = probabilities.behind(op, "sigmoid", *SOFTMAXES)
    if sigmoid is None or sigmoid.name != "sigmoid" or sigmoid.value is None or op.value is None:
        return None
    grouped_logarithm = by_row(graph.rows(op), op.value, gradient)
    grouped_sigmoid = by_row(graph.rows(sigmoid), sigmoid.value)
    if grouped_logarithm is None or grouped_sigmoid is None:
        return None
    rows, log_probs, gradient = grouped_logarithm
    _, chance_of_one = grouped_sigmoid
    if not log_probs.shape == chance_of_one.shape == (len(rows), 1):
        return None

    table = probabilities.coin_table(chance_of_one[:, 0]).astype(float)
    misses = np.abs(table - np.exp(log_probs))  # [row, action]
    if misses.min(axis=1).max() > thresholds.SAME_LOG_PROBABILITY:
        return None
    return LogProb(
        op=op,
        rows=rows,
        log_probs=log_probs[:, 0].astype(float),
        advantages=-gradient[:, 0],
        actions=misses.argmin(axis=1)[:, None],
        table=table,
    )
