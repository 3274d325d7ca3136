"""Finds a hidden state in learning that is not the one that acted, or one that crosses a reset.

A *row* is one input in one forward pass. `consistency` makes a *pair* of each row in a loss and the
row that chose its action, where both went through the same weights. If the two read the same
observation and give different outputs, their hidden states differed. An *op* is one recorded torch
call, and a *site* is a line of the script.
"""

from itertools import islice

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.consistency import Consistency, Pair, consistency
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import Graph, ancestors
from upslope.doctor.analysis.trace import Op, Site
from upslope.doctor.rules import needs
from upslope.doctor.rules.policy_mismatch import agreement
from upslope.doctor.rules.rule import Fault, Result, Rule, Skip

_NEAREST_OPS = 30
"""How far back from a recurrent layer to look for the line that made its hidden state."""


def check(facts: Facts) -> Result:
    """Check that learning sees the hidden state that acted, and that each episode starts anew."""
    layers = facts.graph.recurrent_layers(facts.policy)
    if not layers:
        return Skip("the policy has no recurrent layer", applies=False)
    comparison = consistency(facts)
    # Dropout and batch norm also change the outputs, and have a rule of their own.
    has_dropout_or_batch_norm = bool(comparison.noise)
    if comparison.other_outputs and not has_dropout_or_batch_norm:
        return _other_state_fault(facts.graph, comparison, layers)
    return _state_crosses_resets(facts, layers) or agreement(comparison)


def _other_state_fault(graph: Graph, comparison: Consistency, layers: set[int]) -> Fault:
    """Describe how far the recurrent policy's outputs differ between acting and learning."""
    differing = comparison.other_outputs
    rows = len(comparison.pairs)
    gap = float(np.median([pair.output_gap for pair in differing]))
    return Fault(
        message="the hidden state in learning is not the one that acted",
        measured="for the same observation and weights, the outputs differ in "
        f"{len(differing):,} of {rows:,} rows, typically by {gap:.0%} of their size",
        evidence={"differing": len(differing), "rows": rows, "relative_gap": gap},
        sites=_hidden_state_sites(graph, differing[0], layers),
        around=True,  # The report also shows the lines around the sites.
    )


def _state_crosses_resets(facts: Facts, layers: set[int]) -> Fault | None:
    """Report episodes that nearly always begin with the hidden state that the last one left."""
    trained_steps = set(facts.trained_steps.tolist())
    episodes = 0
    carried_from = []  # The last steps of those episodes whose hidden state was carried on.
    for step in facts.steps:
        if step.following not in trained_steps:  # `following` is the index of its env's next step.
            continue
        next_step = facts.steps[step.following]
        rows_are_known = step.row >= 0 and next_step.row >= 0
        if next_step.episode == step.episode or not rows_are_known:
            continue
        # For each recurrent layer, these hold a hash of its state `before` and `after` the step.
        at_end = facts.graph.memories(step.row)
        at_start = facts.graph.memories(next_step.row)
        recorded_layers = layers & at_end.keys() & at_start.keys()
        if recorded_layers:
            episodes += 1
        if any(at_end[layer].after == at_start[layer].before for layer in recorded_layers):
            carried_from.append(step)

    carried = len(carried_from)
    if carried < max(thresholds.MIN_REPEATS, thresholds.NEARLY_ALL * episodes):
        return None
    return Fault(
        message="the hidden state is carried from one episode into the next",
        measured=f"{carried:,} of {episodes:,} episodes began with the state that the last one "
        "left",
        evidence={"carried": carried, "episodes": episodes},
        sites=[carried_from[0].reset_after or carried_from[0].site],
        severity="warning",
        fix="Set the hidden state to zero whenever its env is reset, in acting and in learning.",
        around=True,
    )


def _hidden_state_sites(graph: Graph, pair: Pair, layers: set[int]) -> list[Site | None]:
    """Return the lines that may explain why learning has another hidden state than acting had.

    They are the line that shuffles single steps and the line that makes the hidden state, where
    those are found, and then the line that runs the recurrent layer. `pair` is a step whose outputs
    differ between acting and learning, and `layers` identifies the recurrent layers.
    """
    log_prob = pair.log_prob
    batch_start = graph.row_times[pair.batch.rows].min()
    recurrent_calls = []
    for op in ancestors([log_prob], through=lambda op: op.time >= batch_start):
        if op.applies_any(layers):
            recurrent_calls.append(op)
    if not recurrent_calls:
        return [log_prob.site]
    first_call = min(recurrent_calls, key=lambda op: op.time)

    sites = []
    if shuffle := _find_shuffle(graph, pair):
        sites.append(shuffle.site)
    if state_source := _find_state_source(graph, pair, first_call):
        sites.append(state_source.site)
    return [*sites, first_call.site]


def _find_shuffle(graph: Graph, pair: Pair) -> Op | None:
    """Return the op that picks the batch's inputs with one index for each step, if any does.

    An example is `states[indices]` with shuffled indices, which breaks up the sequences that a
    recurrent layer needs.
    """
    network_entry = graph.passes[graph.pass_of[pair.row]]
    network_input = network_entry.parents[:1]
    for op in ancestors(network_input, through=lambda op: op.name not in ("stack", "cat")):
        if op.name not in ("getitem", "index_select"):
            continue
        # An index that is a list or an array is among the arguments. A tensor is the last parent.
        index = op.arguments.array_index
        if not index and len(op.parents) > 1:
            index = op.parents[-1].packed
        if index and index.shape == (len(pair.batch.rows),):
            return op
    return None


def _find_state_source(graph: Graph, pair: Pair, recurrent_call: Op) -> Op | None:
    """Return the nearest op behind a call's hidden state whose line does not run in acting.

    Acting often runs the same `forward`, so the lines that only learning runs are the suspects.
    """
    acting_calls = [memory.call for memory in graph.memories(pair.acting_row).values()]
    acting_sites = {op.site for op in islice(ancestors(acting_calls), _NEAREST_OPS)}
    hidden_state = recurrent_call.parents[1:2]  # It is the layer's second input, if there is one.
    layer_calls = graph.entries.keys()
    history = ancestors(hidden_state, through=lambda op: op not in layer_calls)
    for op in islice(history, _NEAREST_OPS):
        if op.site not in acting_sites:
            return op
    return None


RULE = Rule(
    name="recurrent-state",
    family="Data",
    tier="sampling",
    needs=(needs.log_probs,),
    summary="The hidden state in learning is not the one that acted, or it crosses a reset",
    verified="learning sees the hidden state that acted",
    measures="A recurrent policy's outputs for the same step and the same weights, when acting "
    "and when learning, and the hidden state with which each episode begins. Truncated "
    "backpropagation changes neither.",
    why="A recurrent policy acts on its memory. If learning starts from another hidden state, or "
    "reads shuffled steps as a sequence, it trains a policy that never acted, and the memory "
    "learns nothing.",
    fix="Store the hidden state at the start of each sequence, and replay the steps from it in "
    "order. Shuffle whole sequences, and zero the state at the same resets as in acting.",
    bad="outputs, _ = gru(states[shuffled_steps])",
    good="outputs, _ = gru(states[:, shuffled_envs], first_hidden[:, shuffled_envs])",
    check=check,
)
