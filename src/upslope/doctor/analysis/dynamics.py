"""How the policy, its ratios and its entropy term behave from one gradient step to the next."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from upslope.doctor.analysis import probabilities
from upslope.doctor.analysis.batches import Batch
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.trace import Array, Op


class Revisit(NamedTuple):
    """Rows of a batch that an earlier batch of the same update also held."""

    batch: Batch
    log_prob_changes: Array
    ratios: Array
    earlier_ratios: Array


class Entropy(NamedTuple):
    op: Op
    weight: float
    """Above zero for a bonus."""


def revisits(facts: Facts) -> Iterator[Revisit]:
    for update in facts.updates:
        first: dict[tuple[int, bytes], tuple[float, float]] = {}
        for batch in update.batches:
            ratios = np.full(len(batch.rows), np.nan) if batch.ratios is None else batch.ratios
            states = facts.graph.states[batch.rows].tolist()
            keys = [(s, a.tobytes()) for s, a in zip(states, batch.actions, strict=True)]
            again = [index for index, key in enumerate(keys) if key in first]
            if again:
                log_probs, earlier = np.array([first[keys[index]] for index in again]).T
                yield Revisit(batch, batch.log_probs[again] - log_probs, ratios[again], earlier)
            first = dict(zip(keys, zip(batch.log_probs, ratios, strict=True), strict=True)) | first


def scored_actions(facts: Facts) -> dict[int, Array]:
    """For each step, the action that the first loss to hold it scored."""
    found: dict[int, Array] = {}
    for batch in reversed(facts.batches):
        kept = batch.certain & np.isfinite(batch.actions).all(axis=1)
        found.update(zip(batch.steps[kept].tolist(), batch.actions[kept], strict=True))
    return {step: action for step, action in found.items() if not facts.steps[step].filler}


def acting_tables(facts: Facts) -> dict[int, Array]:
    """For each step that was trained on, the probabilities that the policy gave when it acted."""
    found = {}
    for batch in facts.batches:
        for index in np.flatnonzero(batch.fresh) if batch.table is not None else ():
            found[int(batch.steps[index])] = batch.table[index]  # type: ignore[index]
    known = facts.sampled.tables
    rows = facts.steps.rows.tolist()
    return found | {s: known[rows[s]] for s in facts.trained_steps.tolist() if rows[s] in known}


def entropy(facts: Facts) -> Entropy | None:
    """The entropy term of the first loss that has one."""
    for batch in facts.batches[:20]:
        backward = batch.backward
        for op in backward.reached:
            gradient = backward.gradient(op)
            if (
                not op.live_layers & facts.policy
                or op in batch.surrogate.scored
                or gradient is None
            ):
                continue
            sign = _entropy_sign(op)
            if sign and gradient.any():
                weight = -sign * float(gradient.flat[np.abs(gradient).argmax()])
                return Entropy(op, weight * _averaged_over(op, batch))
    return None


def _entropy_sign(op: Op) -> int:
    """1 for an entropy or for −p log p, −1 for p log p, and 0 for anything else."""
    values = op.value
    if op.name not in ("mul", "xlogy") or len(op.parents) != 2 or values is None:
        return int(op.name == "entropy")
    for found in filter(
        None, (probabilities.table(parent) for parent in op.parents if parent.name != "neg")
    ):
        terms = -np.nan_to_num(found[0] * np.log(found[0]))
        if terms.shape == values.shape and np.allclose(np.abs(values), terms, atol=1e-3):
            return int(np.sign(values.sum()))
    return 0


def _averaged_over(op: Op, batch: Batch) -> float:
    """How many numbers the means between an op and the loss divide by."""
    count, current = 1.0, {op}
    path = set(
        ancestors(batch.backward.losses, lambda each: each.requires_grad and each.time > op.time)
    )
    for later in sorted(path, key=lambda each: each.time):
        if not current.isdisjoint(later.parents):
            widest = max(parent.size for parent in later.parents if parent in current)
            count /= max(1, later.size / widest) if later.name in ("add", "sub", "rsub") else 1
            current.add(later)
            count *= later.parents[0].size / later.size if later.name == "mean" else 1
    return count
