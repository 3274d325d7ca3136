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
    """Return the last layers of the policy and of its copies, such as PPO's old policy.

    The set is empty if the script is no policy gradient, as with DQN or SAC. `batches` holds the
    log-probabilities that were found in each loss, and `trained` holds the last layers that some
    gradient reached.
    """
    heads = _candidate_heads(trace, graph, batches, trained)
    if not trace.env_steps and not graph.ops_after(heads, *SAMPLERS):
        return set()  # Nothing acts: no env is stepped, and no action is drawn.
    if _critic_reads_draws(graph) or _log_probs_are_only_entropy(graph, batches):
        return set()  # The actor learns through its critic, as in SAC.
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
    """Return the last layers that would be the policy's, if the script is a policy gradient.

    A last layer counts if a softmax or a random draw reads it, as in
    `Categorical(logits=actor(state)).sample()`, or if a log-probability in a loss comes from it.
    Some untrained layers count too, as copies of the policy. A critic that reads an action never
    does.
    """
    heads = _heads_behind(graph, *SOFTMAXES, *SAMPLERS)
    for batch in batches:
        for log_prob in batch.scores:
            heads |= log_prob.op.live_layers  # The layers that its gradient reaches.
    # An untrained head with several outputs may be a copy of the policy. A critic has one output.
    untrained = graph.heads - trained
    heads |= graph.wide(untrained)

    acting = _heads_that_may_act(trace, graph)
    has_sign_of_policy = bool(heads) or graph.has_any("log_prob", *SAMPLERS)
    if has_sign_of_policy and heads.isdisjoint(acting):
        # No head found so far is called often enough to choose the actions, so another must. It was
        # missed if its output leaves torch before the draw, as with `np.random.choice`.
        heads |= untrained & acting
    return (heads & graph.heads) - graph.action_critics


def _heads_that_may_act(trace: Trace, graph: Graph) -> set[int]:
    """Return the heads that are called at least once for every two steps of an env."""
    num_envs = len({event.env for event in trace.env_steps})
    acting = set()
    for head in graph.heads:
        if 2 * len(graph.calls[head]) * num_envs >= len(trace.env_steps):
            acting.add(head)
    return acting


def _critic_reads_draws(graph: Graph) -> bool:
    """Tell whether a differentiable draw comes from a layer that is no head.

    SAC's actor is such a layer: it does not count as a head, because the critic reads its draws.
    """
    return any(draw.live_layers - graph.heads for draw in graph.named.get("rsample", []))


def _log_probs_are_only_entropy(graph: Graph, batches: list[LossBatch]) -> bool:
    """Tell whether the log-probabilities in the losses are only an entropy bonus, as in SAC.

    SAC's actor minimizes `(alpha * log_prob - critic(state, action)).mean()`. This differs from a
    policy gradient in two ways, and both must be seen. Every log-probability has the same weight,
    where advantages would vary. And the drawn action goes into a network in the same loss.
    """
    evenly_weighted = []
    for batch in batches[:_TELLING_BATCHES]:
        if len(batch.rows) > 1:  # A single row cannot show whether the weights vary.
            if np.ptp(batch.advantages):
                return False
            evenly_weighted.append(batch)
    if not evenly_weighted:
        return False

    # See whether the scored action goes into the first layer of some network in the same loss.
    batch = evenly_weighted[0]
    first_layer_calls: list[Op] = []
    for op in batch.backward.reached:
        first_layer_calls += graph.entries.get(op, ())
    scored_action = batch.scores[0].sample
    return scored_action in set(ancestors_since_draw(first_layer_calls))


def _learns_action_values(
    trace: Trace, graph: Graph, candidates: set[int], trained: set[int]
) -> bool:
    """Tell whether a script whose losses hold no log-probability is learning Q-values.

    Q-learning may explore by drawing from a softmax of its values, and so look like a policy. But
    its loss picks one output for each input and regresses that on a target, as in
    `mse_loss(q(states).gather(1, actions), targets)`. `candidates` are the last layers that look
    like a policy's, and `trained` are those that some gradient reached.
    """
    per_action_heads = (trained & candidates) | graph.wide(trained)
    if not per_action_heads:
        return False
    if not graph.ops_after(candidates, *SAMPLERS, "softmax", "log_softmax", "log_prob"):
        return True  # Nothing treats the outputs as a distribution.
    outputs = find_outputs(graph)
    for backward in trace.backwards[:TELLING_PASSES]:
        for estimates in find_estimates(graph, outputs, backward):
            trains_one_action_per_input = estimates.trained_per_row == 1
            if estimates.network & per_action_heads and trains_one_action_per_input:
                return True
    return False
