"""Finds a loss that scores an action under another distribution than it was drawn from.

A *row* is one input in one forward pass. `consistency` makes a *pair* of each row in a loss and the
row that chose its action, where both went through the same weights. The two of a pair must give the
same probabilities. An *op* is one recorded torch call, and a *site* is a line of the script.
"""

from dataclasses import replace

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.consistency import Consistency, Pair, consistency
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import Graph, ancestors
from upslope.doctor.analysis.trace import Op, Site
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip

_CAUSES = ("softmax-axis", "double-softmax", "stale-observation", "action-mismatch", "squash")
"""The rules whose faults would explain this one."""
_RESCALING_OPS = ("sub", "div", "mul", "clamp")
_NEAREST_OPS = 20
"""How far back from the network's input to look for an op that rescales it."""


def check(facts: Facts) -> Result:
    """Report probabilities that differ between acting and learning, under the same weights."""
    comparison = consistency(facts)
    differing = comparison.other_distributions
    if not differing or _is_left_to_another_rule(facts, comparison):
        return agreement(comparison)

    rows = len(comparison.pairs)
    if rows < thresholds.MIN_ROWS:
        return Skip("too few rows were trained on under the weights that acted")
    gap = float(np.median([pair.distribution_gap for pair in differing]))
    fault = Fault(
        message="the loss uses other probabilities than those that the actions were drawn from",
        measured=f"under the same weights, the probabilities differ for {len(differing):,} of "
        f"{rows:,} rows, typically by {gap:.2g}",
        evidence={"differing": len(differing), "rows": rows, "typical_gap": gap},
        sites=[],
        severity="error" if gap > thresholds.MATERIAL_GAP else "warning",
        around=True,  # The report also shows the lines around the sites.
        caused_by=_CAUSES,
        only_if_unexplained=True,
    )
    with_other_input = [pair for pair in differing if not pair.same_input]
    if len(with_other_input) > len(differing) / 2:
        return replace(
            fault,
            message="the policy reads other inputs in learning than it did in acting",
            sites=_input_sites(facts.graph, with_other_input[0]),
            severity="warning",
            fix="Store the input just as the policy read it, after any normalization or scaling.",
        )
    return replace(fault, sites=_output_sites(facts, differing[0]))


def agreement(comparison: Consistency) -> Pass | Skip:
    """Pass if acting and learning were seen to agree, and skip otherwise.

    This is the result of a rule that looks for one cause of a difference, and did not find it.
    """
    if not comparison.holds:
        return Skip("acting and learning differ, but not in a way that this rule names")
    rows = len(comparison.pairs)
    if rows < thresholds.MIN_ROWS:
        return Skip("too few rows were trained on under the weights that acted")

    agreeing = 0
    for pair in comparison.pairs:
        if not pair.outputs_differ and not pair.distributions_differ:
            agreeing += 1
    return Pass(
        measured=f"under the same weights, acting and learning agree on {agreeing:,} of "
        f"{rows:,} rows",
        evidence={"agreeing": agreeing, "rows": rows},
    )


def _is_left_to_another_rule(facts: Facts, comparison: Consistency) -> bool:
    """Tell whether dropout, batch norm or a hidden state can explain outputs that differ."""
    if not comparison.other_outputs:
        return False
    has_dropout_or_batch_norm = bool(comparison.noise)
    return has_dropout_or_batch_norm or bool(facts.graph.recurrent_layers(facts.policy))


def _input_sites(graph: Graph, pair: Pair) -> list[Site | None]:
    """Return where either input was last rescaled, and where the learning one entered torch."""
    # An entry is the call of a network's first layer. Its first parent is the network's input.
    learning_entry = graph.passes[graph.pass_of[pair.row]]
    acting_entry = graph.passes[graph.pass_of[pair.acting_row]]
    learning_history = list(ancestors(learning_entry.parents[:1]))
    acting_history = list(ancestors(acting_entry.parents[:1]))

    sites = []
    for op in learning_history[:_NEAREST_OPS] + acting_history[:_NEAREST_OPS]:
        if op.name in _RESCALING_OPS:
            sites.append(op.site)
            break
    for op in learning_history:
        if not op.parents:  # It was made from data, and not from another tensor.
            sites.append(op.site)
    return [*sites, learning_entry.site]


def _output_sites(facts: Facts, pair: Pair) -> list[Site | None]:
    """Return the line where learning first departs from acting, and that of the log-probability.

    `pair` is one step as it was seen in acting and in learning. Of the torch calls that follow the
    network in learning, the first whose line does not run in acting is the likely cause.
    """
    log_prob = pair.log_prob
    acting_samples = facts.sampled.samples[pair.acting_row]  # One for each part of the action.
    draw = acting_samples[0].op
    acting_sites = {op.site for op in _path_from_network(facts.graph, draw)}
    for op in _path_from_network(facts.graph, log_prob):
        if op.site not in acting_sites:
            return [op.site, log_prob.site]
    return [log_prob.site]


def _path_from_network(graph: Graph, end: Op) -> list[Op]:
    """Return the ops that lead from a network's last layer to `end`, in the order of running."""
    layer_calls = graph.entries.keys()
    path = []
    for op in ancestors([end], through=lambda op: op not in layer_calls):
        if op.layers:  # It comes from the network, unlike a mask or an action.
            path.append(op)
    return sorted(path, key=lambda op: op.time)


RULE = Rule(
    name="policy-mismatch",
    family="Objective",
    tier="sampling",
    needs=(needs.log_probs,),
    summary="The loss scores an action under another distribution than it was drawn from",
    verified="the policy in the loss is the one that acted",
    measures="For rows that are trained on under the weights that acted, the probabilities in the "
    "loss against those that the action was drawn from. Where NumPy draws the action, the "
    "network's outputs are compared instead.",
    why="The gradient is right only for the distribution that chose the action. An action mask, a "
    "temperature or a normalization that differs between acting and learning makes it the "
    "gradient of another policy, and moves PPO's ratio away from 1 before anything is learned.",
    fix="Build the distribution in one function, and call it for both acting and learning. Store "
    "what it needs, such as the action mask, with each step.",
    bad="acting = Categorical(logits=logits.masked_fill(illegal, -1e9))\n"
    "learning = Categorical(logits=net(states))",
    good="acting = Categorical(logits=logits.masked_fill(illegal, -1e9))\n"
    "learning = Categorical(logits=net(states).masked_fill(stored_illegal, -1e9))",
    check=check,
)
