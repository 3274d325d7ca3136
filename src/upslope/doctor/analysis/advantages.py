"""The loss's advantages and critic errors, from each update's first pass over its data."""

from collections import defaultdict

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.graph import Graph
from upslope.doctor.analysis.rollouts import Measured
from upslope.doctor.analysis.steps import Steps
from upslope.doctor.analysis.trace import Array
from upslope.doctor.analysis.updates import Update


def policy_advantages(update: Update, steps: Steps, direction: int) -> list[Measured]:
    found = []
    for batch in update.batches:
        kept = batch.certain & np.isfinite(batch.log_probs)
        if batch.table is not None:
            kept &= batch.log_probs > thresholds.MIN_LOG_PROBABILITY
        if batch.ratios is not None:  # A clipped row has no weight to read.
            kept &= (batch.advantages != 0) & (batch.ratios_per_row <= batch.actions.shape[1])
        arrays = batch.steps[kept], direction * batch.advantages[kept], batch.log_probs[kept]
        found.append(Measured(batch.backward, *arrays, len(batch.rows)))
    return _first_pass(found, steps)


def critic_errors(update: Update, graph: Graph, steps: Steps, heads: set[int]) -> list[Measured]:
    """Under a squared error, minus the gradient at an estimate is its target less itself."""
    by_state = defaultdict(list)
    trained = {step for batch in update.batches for step in batch.steps.tolist() if step >= 0}
    for step in trained:
        by_state[graph.states[steps.rows[step]]].append(step)
    found, huber = [], bool(graph.named.get("smooth_l1_loss") or graph.named.get("huber_loss"))
    for backward in update.backwards:
        parts = [
            (rows.ravel(), gradient.ravel())
            for op in backward.reached
            if op.applies_any(heads)
            if (rows := graph.rows(op)) is not None
            if (gradient := backward.gradient(op)) is not None
        ]
        if not parts:
            continue
        rows, gradients = map(np.concatenate, zip(*parts, strict=True))
        matched = _steps_of(graph.states[rows], by_state, update, graph)
        if len(np.unique(matched[matched >= 0])) < (matched >= 0).sum():
            return []  # The targets get gradients too.
        # A Huber loss gives every large error the same gradient, and a clipped value gets none.
        sizes = np.abs(gradients)
        level = sizes >= sizes.max() * (1 - 1e-6)
        saturated = level & (level.sum() > 1 or huber)
        kept = (matched >= 0) & ~saturated & (sizes != 0)
        advantages = -gradients[kept].astype(float)
        found.append(
            Measured(backward, matched[kept], advantages, np.zeros(len(advantages)), len(rows))
        )
    return _first_pass(found, steps)


def _steps_of(states: Array, by_state: dict[int, list[int]], update: Update, graph: Graph) -> Array:
    for batch in update.batches:
        if batch.certain.all() and np.array_equal(graph.states[batch.rows], states):
            return batch.steps
    candidates = (by_state.get(state, ()) for state in states.tolist())
    return np.array([each[0] if len(each) == 1 else -1 for each in candidates])


def _first_pass(measured: list[Measured], steps: Steps) -> list[Measured]:
    found, seen = [], set[int]()
    for part in measured:
        if not seen.isdisjoint(part.steps.tolist()) or not np.isfinite(part.advantages).all():
            break
        seen.update(part.steps.tolist())
        idle = np.array([steps[i].filler or steps[i].overrun for i in part.steps], bool)
        arrays = part.steps[~idle], part.advantages[~idle], part.log_probs[~idle]
        found += [] if idle.all() else [Measured(part.backward, *arrays, part.size)]
    return found
