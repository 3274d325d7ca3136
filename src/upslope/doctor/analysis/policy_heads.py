"""Is the script a policy gradient, and which of its networks is the policy?

A *head* is a network's last layer. A head is the policy's if a softmax, a random draw or a
log-probability follows it. But value-based scripts use those too, so their signs are looked for as
well. A *batch* is the log-probabilities in one loss.
"""

import numpy as np

from upslope.doctor.analysis.batches import LossBatch
from upslope.doctor.analysis.estimates import find_estimates, find_outputs
from upslope.doctor.analysis.graph import SOFTMAXES, Graph, ancestors_since_draw, layers_read_by
from upslope.doctor.analysis.samples import SAMPLERS
from upslope.doctor.analysis.trace import Op, Trace

TELLING_PASSES = 40
"""Enough backward passes to tell a policy gradient from other training."""
_TELLING_BATCHES = 5
"""Enough batches to see that the weights on the log-probabilities vary."""


def find_logit_heads(graph: Graph) -> set[int]:
    """Return the heads whose output becomes the probabilities of discrete actions."""
    return _heads_behind(graph, *SOFTMAXES, "Categorical.probs", "multinomial")


def find_policy_heads(
    trace: Trace, graph: Graph, batches: list[LossBatch], trained: set[int]
) -> set[int]:
    """Return the heads of the policy and of its copies, or none if there is no policy gradient.

    `trained` holds the heads that some gradient reached.
    """
    heads = _candidate_heads(trace, graph, batches, trained)
    if not trace.env_steps and not graph.ops_after(heads, *SAMPLERS):
        return set()
    if _critic_reads_draws(graph) or _log_probs_are_only_entropy(graph, batches):
        return set()
    if not batches and _learns_action_values(trace, graph, heads, trained):
        return set()
    return heads


def _heads_behind(graph: Graph, *names: str) -> set[int]:
    """Return the heads whose output goes into a call with one of these names."""
    layers: set[int] = set()
    for op in graph.ops_after(graph.heads, *names):
        layers |= layers_read_by(op)
    return layers & graph.heads


def _candidate_heads(
    trace: Trace, graph: Graph, batches: list[LossBatch], trained: set[int]
) -> set[int]:
    """Return the heads that would be the policy's, if the script is a policy gradient."""
    heads = _heads_behind(graph, *SOFTMAXES, *SAMPLERS)
    for batch in batches:
        for score in batch.scores:
            heads |= score.op.live_layers
    untrained = graph.heads - trained
    heads |= graph.wide(untrained)  # A critic would give one number.

    # A head that acts runs about once for each step of an env.
    num_envs = len({event.env for event in trace.env_steps})
    acting = set()
    for head in graph.heads:
        if 2 * len(graph.calls[head]) * num_envs >= len(trace.env_steps):
            acting.add(head)
    has_distribution = graph.has_any("log_prob", *SAMPLERS)
    if not heads & acting and (heads or has_distribution):
        heads |= untrained & acting  # Its output leaves torch on the way to the sampler.
    return (heads & graph.heads) - graph.action_critics


def _critic_reads_draws(graph: Graph) -> bool:
    """Tell whether a draw's gradient goes to a layer that another reads, as SAC's actor is."""
    return any(draw.live_layers - graph.heads for draw in graph.named.get("rsample", []))


def _log_probs_are_only_entropy(graph: Graph, batches: list[LossBatch]) -> bool:
    """Tell whether, as in SAC, all log-probabilities weigh the same and a critic reads the draw."""
    telling = []
    for batch in batches[:_TELLING_BATCHES]:
        if len(batch.rows) > 1:
            if np.ptp(batch.advantages):
                return False
            telling.append(batch)
    if not telling:
        return False
    entries: list[Op] = []
    for op in telling[0].backward.reached:
        entries += graph.entries.get(op, ())
    return telling[0].scores[0].sample in set(ancestors_since_draw(entries))


def _learns_action_values(
    trace: Trace, graph: Graph, candidates: set[int], trained: set[int]
) -> bool:
    """Tell whether a script whose losses hold no log-probability is learning Q-values.

    Q-learning may draw its actions from a softmax, but its loss never goes through one. It picks
    one output for each input, and regresses that on a target.
    """
    per_action_heads = (trained & candidates) | graph.wide(trained)
    if not per_action_heads:
        return False
    if not graph.ops_after(candidates, *SAMPLERS, "softmax", "log_softmax", "log_prob"):
        return True
    outputs = find_outputs(graph)
    for backward in trace.backwards[:TELLING_PASSES]:
        for estimates in find_estimates(graph, outputs, backward):
            if estimates.network & per_action_heads and estimates.trained_per_row == 1:
                return True
    return False
