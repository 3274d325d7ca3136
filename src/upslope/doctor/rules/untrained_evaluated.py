"""The network that plays the evaluation is not the one that learned."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.copies import building_sites
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import Graph
from upslope.doctor.analysis.trace import Array, Op, unpacked
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip


def check(facts: Facts) -> Result:
    play, graph = facts.play, facts.play.graph
    moved = {node for move in facts.run.moves for node in move.along_gradient}
    trained = {graph.ops[head].shape: head for head in facts.learning & moved}
    players = {
        call.layer: call
        for steps in play.evaluations.values()
        for step in steps
        for call in play.calls[step.row]
        if call.layer in graph.ops and graph.ops[call.layer].shape in trained
    }
    if not players:
        return Skip("no evaluation by a network like the trained one was seen")
    likeness = {
        head: _likeness(facts, call, trained[graph.ops[head].shape])
        for head, call in players.items()
    }
    # Beside the trained network, any other is an opponent or a reference.
    best = float(np.max(list(likeness.values())))
    if np.isnan(best):
        return Skip("the evaluated network is too small to be compared with the trained one")
    if best > thresholds.RELATED_WEIGHTS:
        return Pass(
            f"the evaluated weights correlate with the trained ones at {best:.2f}",
            {"correlation": best},
        )
    head = min(players)
    # The trained network may yet be evaluated too, or this one may yet learn.
    is_open = facts.run.play_ahead or not play.is_training[-1]
    return Fault(
        "the evaluation plays a network that has not been trained",
        "its weights are still those from before the first update"
        if best < -1
        else f"its weights are unrelated to the trained ones, with a correlation of {best:.2f}",
        {"correlation": max(best, -1)},
        building_sites(graph, head, trained[graph.ops[head].shape]),
        severity="warning" if is_open and not play.ended else "error",
        around=True,
    )


def _likeness(facts: Facts, call: Op, original: int) -> float:
    """Of a call's weights to the trained ones, at any time. −inf if it has only their first
    values."""
    graph, head = facts.play.graph, call.layer
    if head == original:
        return 1.0
    first = graph.calls[original][0].checksum
    if call.checksum == first != graph.calls[original][-1].checksum:
        return -np.inf
    copy, trained = (_largest_layer(graph, each) for each in (head, original))
    ours, theirs = _samples(graph, copy)[-1], _samples(graph, trained)
    marks = (each.weights for each in facts.run.milestones)
    theirs += [unpacked(each[trained]) for each in marks if trained in each]
    if ours.size < thresholds.MIN_WEIGHTS or ours.size != theirs[-1].size:
        checksums = {each.checksum for each in graph.calls[original]}
        return 1.0 if call.checksum in checksums else np.nan
    return max(float(np.corrcoef(ours, each)[0, 1]) for each in theirs)


def _largest_layer(graph: Graph, head: int) -> int:
    layers = sorted(graph.body([head]) & graph.ops.keys())
    return max(layers, key=lambda layer: graph.ops[layer].size)


def _samples(graph: Graph, layer: int) -> list[Array]:
    calls = graph.calls[layer]
    kept = (call.layer_call.weights for call in calls if call.layer_call)
    return [unpacked(weights) for weights in kept if weights]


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
