"""Is there a copy of the policy, such as PPO's old policy, that never gets the trained weights?

A *head* is a network's last layer, and is known by the number of its weight. A copy is a head of
the policy that has the shape of a trained one, and whose weights stay the same while those change.
Weights are compared by their checksums. A *version* of the trained policy lasts from one change of
its weights to the next.
"""

from typing import NamedTuple

import numpy as np

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import Graph
from upslope.doctor.analysis.trace import Op, Site


class UnsyncedCopy(NamedTuple):
    """A copy of the policy that is in use, and has kept its first weights."""

    heads: set[int]
    acts: bool
    """Whether it chooses the actions that are trained on."""
    updates: int
    """How many versions of the trained policy it was used beside."""
    sites: list[Site | None]
    """The line that built it."""


def unsynced_copy(facts: Facts) -> UnsyncedCopy | None:
    """Find a copy of the policy that stays in use, and never gets the trained weights.

    That happens if a script builds `old_policy = Policy()`, and its training loop lacks
    `old_policy.load_state_dict(policy.state_dict())`. The copy is reported only if it was called
    both before and after a change of the trained policy's weights. Otherwise this returns None.
    """
    graph = facts.graph
    trained_by_shape = {}
    for head in facts.policy & facts.trained & graph.ops.keys():
        weight = graph.ops[head]
        trained_by_shape[weight.shape] = head
    copies = set()
    for head in facts.policy & graph.ops.keys():
        weight = graph.ops[head]
        has_moved = any(head in move.along_gradient for move in facts.trace.moves)
        if weight.shape in trained_by_shape and not has_moved:
            copies.add(head)
    if not copies:
        return None

    first_copy = min(copies)
    original = trained_by_shape[graph.ops[first_copy].shape]
    # If the original never changes either, as when its units are dead, then even a copy that is
    # kept up to date stays the same.
    if not _weights_change(graph, graph.checksums({original})):
        return None
    checksum_by_call = graph.checksums(copies)
    versions = {facts.version(call.time) for call in checksum_by_call}
    if len(versions) < 2 or _weights_change(graph, checksum_by_call):
        return None
    return UnsyncedCopy(
        heads=copies,
        acts=_chose_a_trained_step(facts, list(checksum_by_call)),
        updates=min(len(versions), facts.update_count),
        sites=building_sites(graph, first_copy, original),
    )


def _weights_change(graph: Graph, checksums: dict[Op, int]) -> bool:
    """Tell whether any two of these calls, of heads with one shape, used different weights."""
    first_by_shape: dict[tuple[int, ...], int] = {}
    for call, checksum in checksums.items():
        weight = graph.ops[call.layer]
        first_checksum = first_by_shape.setdefault(weight.shape, checksum)
        if checksum != first_checksum:
            return True
    return False


def _chose_a_trained_step(facts: Facts, calls: list[Op]) -> bool:
    """Tell whether one of these calls chose an action that some loss holds."""
    rows = [np.empty(0, int)]
    for call in calls:
        call_rows = facts.graph.rows(call)
        if call_rows is not None:
            rows.append(call_rows.ravel())
    rows_that_chose = facts.steps.rows[facts.trained_steps]
    return bool(np.isin(rows_that_chose, np.concatenate(rows)).any())


def building_sites(graph: Graph, copy: int, original: int) -> list[Site | None]:
    """Return the line that built one layer and not another, such as `old_policy = Policy()`.

    If the same lines built both, returns the line that first calls the copy.
    """
    original_stack = graph.ops[original].parameter.stack
    for site in graph.ops[copy].parameter.stack:
        if site not in original_stack:
            return [site]
    return [graph.calls[copy][0].site]
