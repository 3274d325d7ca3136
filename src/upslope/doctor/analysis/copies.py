"""Finds a copy of the policy, such as PPO's old policy, that never gets the trained weights."""

from typing import NamedTuple

import numpy as np

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import Graph
from upslope.doctor.analysis.trace import Site


class UnsyncedCopy(NamedTuple):
    heads: set[int]
    acts: bool
    """Whether it chooses the actions that are trained on."""
    updates: int
    """How many versions of the trained policy it was used beside."""
    sites: list[Site | None]


def unsynced_copy(facts: Facts) -> UnsyncedCopy | None:
    graph = facts.graph
    originals = {
        graph.ops[head].shape: head for head in facts.policy & facts.trained & graph.ops.keys()
    }
    heads = {
        head
        for head in facts.policy & graph.ops.keys()
        if graph.ops[head].shape in originals and not _moves(facts, head)
    }
    if not heads:
        return None
    # Where the trained weights stand still too, as behind dead units, a lag would not show.
    trained = graph.checksums({originals[graph.ops[min(heads)].shape]})
    if len(set(trained.values())) < 2:
        return None
    checksums = graph.checksums(heads)
    by_shape = {(graph.ops[call.layer].shape, each) for call, each in checksums.items()}
    updates = len({facts.version(call.time) for call in checksums})
    if updates < 2 or len(by_shape) > len({shape for shape, _ in by_shape}):
        return None
    rows = [each.ravel() for call in checksums if (each := graph.rows(call)) is not None]
    acts = np.isin(facts.steps.rows[facts.trained_steps], np.concatenate([[], *rows])).any()
    head = min(heads)
    built = building_sites(graph, head, originals[graph.ops[head].shape])
    return UnsyncedCopy(heads, bool(acts), min(updates, facts.update_count), built)


def building_sites(graph: Graph, copy: int, original: int) -> list[Site | None]:
    """The line that built the copy and not the original, such as `old_policy = Policy()`."""
    ours, theirs = (graph.ops[each].parameter.stack for each in (copy, original))
    sites: list[Site | None] = [site for site in ours if site not in theirs]
    return sites[:1] or [graph.calls[copy][0].site]


def _moves(facts: Facts, head: int) -> bool:
    return any(head in move.along_gradient for move in facts.trace.moves)
