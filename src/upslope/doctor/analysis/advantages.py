"""What weight did the losses of one update give each env step, in the policy and in the critic?

For the policy that is the advantage, A = −∂L / ∂ log π. For a critic with the loss L = (V − y)² / 2
it is the error, y − V = −∂L / ∂V, which is an advantage too. Each is known only up to a factor.

An *update* is the backward passes between two env steps. Only its first *epoch* is read, which ends
when a step comes up again: by then the weights have moved. A *row* is one input in one forward
pass, a *state* is that input's fingerprint, and a *head* is a network's last layer.
"""

from collections import defaultdict

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.graph import Graph
from upslope.doctor.analysis.rollouts import Measured
from upslope.doctor.analysis.steps import Steps
from upslope.doctor.analysis.trace import Array, Backward
from upslope.doctor.analysis.updates import LearnerUpdate


def policy_advantages(update: LearnerUpdate, steps: Steps, direction: int) -> list[Measured]:
    """Return the advantage that each env step got, for each policy loss in an update's first epoch.

    Steps are left out where the gradient does not show the advantage reliably. `direction` is 1 if
    the script descends the gradient of its loss, and -1 if it climbs it.
    """
    measurements = []
    for batch in update.batches:
        is_usable = batch.is_matched & np.isfinite(batch.log_probs)
        is_discrete = batch.table is not None
        if is_discrete:
            # Scripts often take log(p + 1e-8), which distorts the gradient where p is tiny.
            is_usable &= batch.log_probs > thresholds.MIN_LOG_PROBABILITY
        if batch.ratios is not None:
            # A row whose ratio π / π_old was clipped gets no gradient, which hides its advantage.
            is_usable &= batch.advantages != 0
            # A row has one ratio, or one for each dimension of its action. If it has more, the
            # script broadcast two shapes by mistake, and the gradient mixes the rows.
            action_dimensions = batch.actions.shape[1]
            is_usable &= batch.ratios_per_row <= action_dimensions
        measured = Measured(
            backward=batch.backward,
            steps=batch.steps,
            advantages=direction * batch.advantages,
            log_probs=batch.log_probs,
            batch_size=len(batch.rows),
        )
        measurements.append(measured.select(is_usable))
    return _first_epoch(measurements, steps)


def critic_errors(
    update: LearnerUpdate, graph: Graph, steps: Steps, heads: set[int]
) -> list[Measured]:
    """Return the critic's error at each env step, for each loss in an update's first epoch.

    For `F.mse_loss(values, returns)`, minus the gradient at `values` is proportional to
    `returns - values`, and that is what is measured. `heads` are the critic's last layers. Returns
    an empty list if the gradients turn out not to be such errors.
    """
    # The critic's inputs are recognized by their fingerprints, among those that the policy acted
    # on.
    steps_by_state: dict[int, set[int]] = defaultdict(set)
    for batch in update.batches:
        for step in batch.steps[batch.steps >= 0].tolist():
            steps_by_state[graph.states[steps.rows[step]]].add(step)
    uses_huber = graph.has_any("smooth_l1_loss", "huber_loss")

    measurements = []
    for backward in update.backwards:
        rows, gradients = _gradients_at(heads, graph, backward)
        if not len(rows):
            continue
        row_steps = _match_steps(graph.states[rows], steps_by_state, update, graph)
        is_matched = row_steps >= 0
        repeats_a_step = len(np.unique(row_steps[is_matched])) < is_matched.sum()
        if repeats_a_step:
            # The same step's value got a gradient twice. That happens when it is also part of a
            # target that was not detached, as in `reward + gamma * critic(next_state)`. The
            # gradients are then no longer the errors.
            return []
        measured = Measured(
            backward=backward,
            steps=row_steps,
            advantages=-gradients.astype(float),
            log_probs=np.zeros(len(rows)),
            batch_size=len(rows),
        )
        is_usable = is_matched & _are_proportional_to_errors(gradients, uses_huber)
        measurements.append(measured.select(is_usable))
    return _first_epoch(measurements, steps)


def _gradients_at(heads: set[int], graph: Graph, backward: Backward) -> tuple[Array, Array]:
    """Return the rows of these heads that a backward pass reached, and the gradient at each."""
    all_rows = []
    all_gradients = []
    for op in backward.reached:
        if not op.applies_any(heads):
            continue
        rows = graph.rows(op)
        gradient = backward.gradient(op)
        if rows is not None and gradient is not None:
            all_rows.append(rows.ravel())
            all_gradients.append(gradient.ravel())
    if not all_rows:
        return np.empty(0, int), np.empty(0)
    return np.concatenate(all_rows), np.concatenate(all_gradients)


def _are_proportional_to_errors(gradients: Array, uses_huber: bool) -> Array:
    """Tell which gradients are proportional to their errors.

    A Huber loss gives every large error the same gradient, and a clipped value gets none.
    """
    sizes = np.abs(gradients)
    is_largest = sizes >= sizes.max() * (1 - 1e-6)
    # Several equal largest gradients suggest a Huber loss that the script wrote by hand.
    is_saturated = is_largest & (uses_huber or is_largest.sum() > 1)
    return np.asarray(~is_saturated & (sizes != 0))


def _match_steps(
    states: Array, steps_by_state: dict[int, set[int]], update: LearnerUpdate, graph: Graph
) -> Array:
    """Return the index of the env step behind each input that a critic read, or -1 if unknown.

    `states` are the fingerprints of those inputs. If a policy loss of this update read the same
    inputs in the same order, the critic is taken to have the same steps. Otherwise an input is
    matched only if it occurs at exactly one step.
    """
    for batch in update.batches:
        if batch.is_matched.all() and np.array_equal(graph.states[batch.rows], states):
            return batch.steps
    steps = np.full(len(states), -1)
    for position, state in enumerate(states.tolist()):
        candidates = steps_by_state.get(state, set())
        if len(candidates) == 1:
            steps[position] = min(candidates)
    return steps


def _first_epoch(measurements: list[Measured], steps: Steps) -> list[Measured]:
    """Keep the measurements of an update's first pass over its data.

    `measurements` has one item for each loss, in order. The first pass ends at a loss that holds an
    env step again, as PPO's second epoch does, or that has a non-finite advantage. Steps outside of
    any real episode, such as one that a vector env spent on a reset, are left out.
    """
    epoch = []
    seen: set[int] = set()
    for measured in measurements:
        indices = measured.steps.tolist()
        if not seen.isdisjoint(indices) or not np.isfinite(measured.advantages).all():
            break
        seen.update(indices)
        is_real = ~steps.is_idle[measured.steps]
        if is_real.any():
            epoch.append(measured.select(is_real))
    return epoch
