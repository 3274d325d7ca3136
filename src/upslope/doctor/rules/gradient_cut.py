"""The graph is broken between the policy and the loss."""

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.trace import Op
from upslope.doctor.edits import expressions
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.text import counted


def check(facts: Facts) -> Result:
    graph, backwards = facts.graph, facts.trace.backwards
    if len(backwards) < 2:
        return Skip("too few backward passes were seen")
    reached = {node for backward in backwards for node in backward.gradient_sizes}
    trained = facts.acting & facts.trained
    subject = "policy" if facts.policy else "network"
    # An acting copy gets no gradient either, but it has a trained twin of the same shape.
    twins = {graph.ops[layer].shape for layer in graph.body(trained) & reached}
    used = trained | {
        head
        for head in facts.policy
        or (set() if trained or reached & graph.calls.keys() else graph.heads)
        if head in graph.ops and (graph.ops[head].shape not in twins or _in_loss(facts, head))
    }
    cut = {
        layer
        for layer in graph.body(used) - reached
        if layer in graph.ops and graph.ops[layer].requires_grad
    }
    # Other kinds of training stop gradients inside a network on purpose, as before an encoder.
    if cut and (facts.policy or not trained):
        breaks = _breaks(facts, cut)
        return Fault(
            f"no gradient reaches the {subject}"
            if not trained
            else "the gradient stops partway through the policy",
            f"{len(cut)} of its {counted(len(graph.body(used)), 'layer')} got none in "
            + counted(len(backwards), "backward pass", "backward passes"),
            {"layers_without_gradient": len(cut), "backward_passes": len(backwards)},
            [op.site for op in breaks],
            edits=[expressions.keep_the_graph(breaks)],
            around=not trained,
        )

    held = {node for step in facts.trace.optimizer_steps for node in step.gradient_sizes}
    idle = facts.critic & held
    if (
        idle
        and not facts.critic & facts.trained
        and facts.update_count >= thresholds.UNSYNCED_UPDATES
    ):
        return Fault(
            "no gradient reaches the critic",
            f"an optimizer holds it, but it got none in {len(backwards):,} backward passes",
            {"backward_passes": len(backwards)},
            [op.site for op in _breaks(facts, idle)],
            edits=[expressions.keep_the_graph(_breaks(facts, idle))],
            fix="Keep the critic's output in torch for its own loss, and detach only the copy that "
            "goes into the advantages.",
            around=True,
        )

    losses = (
        facts.replay.actor_losses if facts.replay and facts.trace.asides.continuous_actions else []
    )
    if len(losses) >= thresholds.MIN_REPEATS and not any(
        _reaches_actor(facts, o.op) for _, o in losses
    ):
        backward, output = losses[0]
        behind = ancestors([output.op])
        cuts = [
            op
            for op in behind
            if not op.requires_grad and any(p.requires_grad and p.layers for p in op.parents)
        ]
        return Fault(
            "the critic's gradient does not reach the actor",
            f"in {len(losses)} passes that raise the critic's value, its action has no gradient",
            {"backward_passes": len(losses)},
            [*(op.site for op in cuts[:1]), *(loss.site for loss in backward.losses)],
            fix="Give the critic `actor(states)` itself, or a draw by `rsample()`.",
            edits=[expressions.keep_the_graph(cuts)],
            around=True,
        )

    # An entropy term can keep the layers moving after the log-probabilities have been cut off.
    scores = graph.on(facts.policy, "log_prob", "gather", "log")
    if (
        scores
        and not facts.batches
        and set(scores).isdisjoint(op for each in backwards for op in each.reached)
    ):
        after, ends = set(scores), []
        for op in graph.ops.values():
            if op.time < backwards[0].time and not after.isdisjoint(op.parents):
                after.update([op] if op.requires_grad else [])
                ends += [] if op.requires_grad else [op]
        return Fault(
            "no gradient reaches the log-probabilities",
            f"they were computed, but got none in {len(backwards)} backward passes",
            {"backward_passes": len(backwards)},
            [op.site for op in (ends or scores)[:1]],
            edits=[expressions.keep_the_graph(ends)],
            around=True,
        )
    layers = len(graph.body(used) & reached)
    if cut or not layers:
        return Skip("some layers get no gradient, which may be meant")
    return Pass(f"{counted(layers, 'layer')} got a gradient", {"layers": layers})


def _reaches_actor(facts: Facts, value: Op) -> bool:
    behind = ancestors([value], lambda op: op.requires_grad)
    critic = facts.graph.body(value.layers)
    calls = [op for op in behind if op.requires_grad and op.layer_call]
    return len({op.layer for op in calls} - critic) > 0


def _in_loss(facts: Facts, head: int) -> bool:
    """Whether the head feeds a log-probability that was trained, as a deviation's head does."""
    return any(
        head in score.op.layers
        and score.sample is not None
        and any(head in each.layers for each in score.op.parents[:-1])
        for batch in facts.batches[:1]
        for score in batch.scores[:1]
    )


def _breaks(facts: Facts, cut: set[int]) -> list[Op]:
    backwards = facts.trace.backwards[:8]
    inside = list(ancestors(loss for each in backwards for loss in each.losses))
    ours = [op for op in inside if any(parent.layers & cut for parent in op.parents)]
    broken = [
        op
        for op in ours
        if not op.live_layers
        and op.name != "sample"
        and op.layers
        and any(p.live_layers & cut for p in op.parents)
    ]
    if broken:
        return broken
    # The numbers left torch and came back, or were made under `no_grad`.
    before = [
        op
        for op in facts.graph.ops.values()
        if op.time < backwards[0].time and any(p.layers & cut for p in op.parents)
    ]
    dropped = [
        op
        for op in before
        if not op.requires_grad
        and op.name != "sample"
        and any(p.live_layers & cut for p in op.parents)
    ]
    dropped = [op for op in dropped if op.layers or op.name == "exit"]
    scoring = [op for op in ours if op.name in ("log_prob", "log", "gather")]
    return (dropped[::-1] or scoring or ours or before[::-1])[:1]


RULE = Rule(
    name="gradient-cut",
    family="Gradients",
    tier="general",
    needs=(needs.network, needs.gradients),
    summary="The graph is broken between the policy and the loss",
    verified="the gradient reaches every layer that is trained",
    measures="Which of the layers behind the actions ever get a gradient, and the operation at "
    "which their graph ends.",
    why="`.item()`, `.numpy()`, `.detach()`, `.data`, `torch.tensor(...)` and `torch.no_grad()` "
    "all keep a number and drop its history. The loss still has a value, and `backward()` still "
    "runs if anything else in it has a graph, but the policy learns nothing.",
    fix="Keep the path from the network to the loss in torch: join tensors with `torch.stack`, "
    "and detach only the copy that goes to the env. To differentiate through a drawn action, "
    "as SAC does, use `rsample()`.",
    bad="log_probs = torch.tensor(log_probs, requires_grad=True)",
    good="log_probs = torch.stack(log_probs)",
    check=check,
)
