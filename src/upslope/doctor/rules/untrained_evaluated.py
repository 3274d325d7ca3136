"""Finds an evaluation that is played by another network than the one that learned.

A network is known by its *head*, which is its last layer, and a *call* is one forward pass through
a layer. The check takes each network that plays an evaluation and has the shape of a trained one.
It correlates a sample of its weights with those that the trained one has had at any time.
"""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.copies import building_sites
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import Graph
from upslope.doctor.analysis.play import Play
from upslope.doctor.analysis.trace import Array, Op, unpacked
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip

_STILL_INITIAL = -np.inf
"""The likeness of weights that equal the trained network's from before its first update."""


def check(facts: Facts) -> Result:
    """Check that some network in the evaluation has weights like the trained ones."""
    graph = facts.play.graph
    trained_by_shape = _trained_heads_by_shape(facts)
    originals = {}  # For each evaluated head, the trained one of its shape.
    likenesses = []
    for head, call in _last_evaluation_calls(facts.play).items():
        if head in graph.ops and graph.ops[head].shape in trained_by_shape:
            originals[head] = trained_by_shape[graph.ops[head].shape]
            likenesses.append(_likeness(facts, call, originals[head]))
    if not originals:
        return Skip("no evaluation by a network like the trained one was seen")

    # The most alike counts. If the trained network plays too, any other is an opponent or a
    # reference.
    likeness = float(np.max(likenesses))
    if np.isnan(likeness):
        return Skip("the evaluated network is too small to be compared with the trained one")
    if likeness > thresholds.RELATED_WEIGHTS:
        return Pass(
            measured=f"the evaluated weights correlate with the trained ones at {likeness:.2f}",
            evidence={"correlation": likeness},
        )
    head = min(originals)  # Heads are numbered in the order in which they were first seen.
    return _untrained_fault(facts, head, originals[head], likeness)


def _trained_heads_by_shape(facts: Facts) -> dict[tuple[int, ...], int]:
    """Return the heads that learn to choose the actions and did move, by their weights' shape."""
    moved: set[int] = set()
    for move in facts.whole_trace.moves:
        moved.update(move.along_gradient)
    heads_by_shape = {}
    for head in facts.learning & moved:
        heads_by_shape[facts.play.graph.ops[head].shape] = head
    return heads_by_shape


def _last_evaluation_calls(play: Play) -> dict[int, Op]:
    """Return each head that chose an action in an evaluation, with its last call that did."""
    last_calls = {}
    for steps in play.evaluations.values():
        for step in steps:
            for call in play.calls[step.row]:
                last_calls[call.layer] = call
    return last_calls


def _likeness(facts: Facts, call: Op, trained_head: int) -> float:
    """Measure how closely an evaluated network's weights resemble those of the trained network.

    `call` is a run of the evaluated network's last layer, and `trained_head` identifies the trained
    network's last layer. The result is the highest correlation with the weights that the trained
    network had at any time, since a script may evaluate an earlier checkpoint. It is
    `_STILL_INITIAL` for a copy from before training, and NaN if the two cannot be compared.
    """
    if call.layer == trained_head:
        return 1.0
    graph = facts.play.graph
    trained_checksums = [trained_call.checksum for trained_call in graph.calls[trained_head]]
    has_learned = trained_checksums[0] != trained_checksums[-1]
    if has_learned and call.checksum == trained_checksums[0]:
        return _STILL_INITIAL

    evaluated_weights = _weight_samples(graph, _largest_layer(graph, call.layer))[-1]
    history = _weight_history(facts, _largest_layer(graph, trained_head))
    size = evaluated_weights.size
    if size >= thresholds.MIN_WEIGHTS and size == history[-1].size:
        return max(float(np.corrcoef(evaluated_weights, weights)[0, 1]) for weights in history)
    # With no correlation to go by, only an exact copy can be recognized.
    if call.checksum in trained_checksums:
        return 1.0
    return np.nan


def _weight_history(facts: Facts, layer: int) -> list[Array]:
    """Return every sample of a trained layer's weights that was taken during the run."""
    history = _weight_samples(facts.play.graph, layer)
    # Not every call is recorded. In between, the recorder's milestones sample the weights too.
    for milestone in facts.whole_trace.milestones:
        if layer in milestone.weights:
            history.append(unpacked(milestone.weights[layer]))
    return history


def _largest_layer(graph: Graph, head: int) -> int:
    """Return the layer with the most weights in the network that ends in this head."""
    layers = sorted(graph.body([head]) & graph.ops.keys())
    return max(layers, key=lambda layer: graph.ops[layer].size)


def _weight_samples(graph: Graph, layer: int) -> list[Array]:
    """Return the sample of a layer's weights from each call for which the recorder kept one."""
    samples = []
    for call in graph.calls[layer]:
        if call.layer_call and call.layer_call.weights:
            samples.append(unpacked(call.layer_call.weights))
    return samples


def _untrained_fault(facts: Facts, head: int, trained_head: int, likeness: float) -> Fault:
    """Describe an evaluated head unlike the trained one, and point to where it was built."""
    play = facts.play
    if likeness == _STILL_INITIAL:
        measured = "its weights are still those from before the first update"
    else:
        measured = (
            f"its weights are unrelated to the trained ones, with a correlation of {likeness:.2f}"
        )
    # If the script was stopped early, the trained network may yet be evaluated too, or this one may
    # yet learn.
    more_play_lies_ahead = facts.whole_trace.play_ahead
    stopped_outside_training = not play.is_training[-1]
    may_yet_change = not play.ended and (more_play_lies_ahead or stopped_outside_training)
    return Fault(
        message="the evaluation plays a network that has not been trained",
        measured=measured,
        evidence={"correlation": max(likeness, -1)},  # `_STILL_INITIAL` is reported as -1.
        sites=building_sites(play.graph, head, trained_head),
        severity="warning" if may_yet_change else "error",
        around=True,  # The report also shows the lines around the sites.
    )


RULE = Rule(
    name="untrained-evaluated",
    family="Evaluation",
    tier="progress",
    needs=(needs.evaluation,),
    summary="The network that plays the evaluation is not the one that learned",
    verified="the evaluation plays the trained weights",
    measures="The weights of each network that steps an env outside of training, against those "
    "that the trained network has had. An earlier checkpoint or an average passes, and so does an "
    "opponent or a reference that is evaluated beside the trained network.",
    why="The training may have worked. The score comes from a new network, whose weights were "
    "never loaded, or were loaded into an object that was then dropped.",
    fix="Evaluate the trained network, or see that loading takes effect. Stable-Baselines3's "
    "`load` returns a new model, and `strict=False` hides keys that do not match.",
    bad='model = PPO("MlpPolicy", env)\nmodel.load("agent")',
    good='model = PPO.load("agent", env)',
    check=check,
)
