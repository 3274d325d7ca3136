"""How do the policy, its ratios and its entropy term behave from one gradient step to the next?

A *row* is one input in one forward pass, and its *state* is that input's fingerprint. A *batch* is
the rows of one loss, and an *update* is the batches that learn from one rollout. An *op* is a
tensor with the call that made it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from upslope.doctor.analysis import probabilities
from upslope.doctor.analysis.batches import LossBatch
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.fields import by_time
from upslope.doctor.analysis.graph import SUMS, ancestors
from upslope.doctor.analysis.trace import Array, Backward, Op

_BATCHES_SEARCHED_FOR_ENTROPY = 20


class Revisit(NamedTuple):
    """The rows of a batch whose state and action an earlier batch of its update also held."""

    batch: LossBatch
    log_prob_changes: Array
    """`[row]`: the log-probability, less what it was the first time."""
    ratios: Array
    """`[row]`: π / π_old, or NaN if the loss has no ratio."""
    earlier_ratios: Array
    """`[row]`: what that was the first time."""


class Entropy(NamedTuple):
    """The term −weight × entropy in a loss."""

    op: Op
    """The entropy, or the terms p log p that are summed to it."""
    weight: float
    """The script's coefficient, which is above zero for a bonus."""


def revisits(facts: Facts) -> Iterator[Revisit]:
    """Yield each batch that scores actions again within an update, as PPO's later epochs do.

    An action is recognized by its numbers and the fingerprint of its observation. With each batch
    comes how much the log-probabilities of such actions have changed since the update first scored
    them, and the ratios π / π_old now and then.
    """
    for update in facts.updates:
        # By state and action: the log-probability and the ratio in the first batch that held them.
        first_seen: dict[tuple[int, bytes], tuple[float, float]] = {}
        for batch in update.batches:
            ratios = batch.ratios
            if ratios is None:
                ratios = np.full(len(batch.rows), np.nan)
            repeated = []
            earlier = []
            newly_seen = {}
            for position, state in enumerate(facts.graph.states[batch.rows].tolist()):
                key = (state, batch.actions[position].tobytes())
                if key in first_seen:
                    repeated.append(position)
                    earlier.append(first_seen[key])
                else:
                    newly_seen[key] = (batch.log_probs[position], ratios[position])
            first_seen |= newly_seen  # Only now, since a repeat within one batch is no revisit.
            if repeated:
                earlier_log_probs, earlier_ratios = np.array(earlier).T
                changes = batch.log_probs[repeated] - earlier_log_probs
                yield Revisit(batch, changes, ratios[repeated], earlier_ratios)


def scored_actions(facts: Facts) -> dict[int, Array]:
    """Return, by step, the action that the first loss to hold that step scored."""
    actions: dict[int, Array] = {}
    for batch in reversed(facts.batches):  # In reverse, so that the first loss writes last.
        usable = batch.is_matched & np.isfinite(batch.actions).all(axis=1)
        for step, action in zip(batch.steps[usable].tolist(), batch.actions[usable], strict=True):
            env_ignored_action = facts.steps[step].filler
            if not env_ignored_action:
                actions[step] = action
    return actions


def acting_tables(facts: Facts) -> dict[int, Array]:
    """Return, for each step that was trained on, the probabilities that the policy acted by.

    Where torch did not compute them at the time, those in a loss with the same weights stand in.
    """
    tables = {}
    for batch in facts.batches:
        if batch.table is not None:
            for position in np.flatnonzero(batch.has_acting_weights):
                tables[int(batch.steps[position])] = batch.table[position]
    for step in facts.trained_steps.tolist():
        row = facts.steps[step].row
        if row in facts.sampled.tables:
            tables[step] = facts.sampled.tables[row]
    return tables


def entropy(facts: Facts) -> Entropy | None:
    """Return the entropy term of the first loss that has one.

    For `loss = policy_loss - 0.01 * distribution.entropy().mean()`, the result has the weight 0.01.
    The weight is measured from the gradient: if the loss holds −c mean(H) over n entropies H, the
    gradient at each is −c / n. Only the first few losses are searched.
    """
    for batch in facts.batches[:_BATCHES_SEARCHED_FOR_ENTROPY]:
        for op in batch.backward.reached:
            # An entropy term has a gradient for the policy, but does not depend on the action
            # taken.
            trains_policy = bool(op.live_layers & facts.policy)
            comes_from_actions_log_prob = op in batch.surrogate.scored
            if not trains_policy or comes_from_actions_log_prob:
                continue
            gradient = batch.backward.gradient(op)
            if gradient is None or not gradient.any():
                continue
            sign = _entropy_sign(op)
            if sign:
                largest_gradient = float(gradient.flat[np.abs(gradient).argmax()])
                weight = -sign * largest_gradient * _count_averaged(op, batch.backward)
                return Entropy(op, weight)
    return None


def _entropy_sign(op: Op) -> int:
    """Return 1 for an entropy or for −p log p, −1 for p log p, and 0 for anything else.

    The op may be `distribution.entropy()`, or a product written by hand, such as
    `probs * probs.log()`. A product is recognized by its values.
    """
    if op.name == "entropy":
        return 1
    values = op.value
    if op.name not in ("mul", "xlogy") or len(op.parents) != 2 or values is None:
        return 0
    # Find a factor that holds p or log p, and see whether the product is ±p log p for that p.
    for factor in op.parents:
        distribution = probabilities.table(factor)
        # A negated factor, as in −p × log p, would give the wrong p. The other factor serves then.
        if distribution is None or factor.name == "neg":
            continue
        p = distribution.probabilities
        entropy_terms = -np.nan_to_num(p * np.log(p))
        is_same_shape = entropy_terms.shape == values.shape
        if is_same_shape and np.allclose(np.abs(values), entropy_terms, atol=1e-3):
            return int(np.sign(values.sum()))
    return 0


def _count_averaged(op: Op, backward: Backward) -> float:
    """Return how many numbers a tensor is averaged over, on its way into the loss.

    For `entropy.mean()` over 64 entropies that is 64, and for `entropy.sum()` it is 1. A broadcast
    undoes a mean: in `(losses - 0.01 * entropy.mean()).mean()`, the subtraction repeats the mean
    entropy once for each loss, so the outer mean does not divide it again.
    """
    since_op = ancestors(
        backward.losses, lambda later: later.requires_grad and later.time > op.time
    )
    count = 1.0
    downstream = {op}
    for later in sorted(set(since_op), key=by_time):
        input_sizes = [parent.size for parent in later.parents if parent in downstream]
        if not input_sizes:  # It is not computed from the op.
            continue
        downstream.add(later)
        if later.name in SUMS:
            count /= max(1, later.size / max(input_sizes))
        elif later.name == "mean":
            count *= later.parents[0].size / later.size
    return count
