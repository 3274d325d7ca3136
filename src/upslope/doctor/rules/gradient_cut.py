"""The graph is broken between the policy and the loss.

The check asks, in turn, whether a gradient ever reaches the layers behind the actions, the critic,
an actor that learns through its critic, and the log-probabilities. Where none does, it looks for
the op at which the graph ends.

A *head* is a network's last layer, and its *body* is the head with all the layers behind it. An
op's `layers` are the nearest layers that it comes from, and its `live_layers` are those of them
that its gradient would reach. A layer is *cut* if no gradient reaches it, and a *break* is an op
that has lost the graph of its input, such as a `detach`.
"""

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.sites import sites_of
from upslope.doctor.analysis.trace import Op
from upslope.doctor.edits.gradients import restore_gradient
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.portable.wording import counted

_SCORING = ("log_prob", "gather", "log")
"""The ops that may give the log-probability of an action."""
_LEAVES_TORCH = "exit"
"""The name of the op that is recorded where a value leaves torch, as through `item()`."""
_MAX_BACKWARD_PASSES = 8
"""How many of the first losses are searched for the op that breaks the graph."""


def check(facts: Facts) -> Result:
    """Check that a gradient reaches each part of the script that is meant to learn."""
    graph = facts.graph
    if len(facts.trace.backwards) < 2:
        return Skip("too few backward passes were seen")
    reached: set[int] = set()  # The parameters that got a gradient. A layer is known by its weight.
    for backward in facts.trace.backwards:
        reached.update(backward.gradient_sizes)
    trained_heads = facts.acting & facts.trained  # They choose actions, and got a gradient.
    layers = graph.body(trained_heads | _heads_meant_to_learn(facts, reached))
    cut_layers = set()
    for layer in layers - reached:
        if layer in graph.ops and graph.ops[layer].requires_grad:  # It is not frozen on purpose.
            cut_layers.add(layer)

    # A value-based script may stop the gradient partway on purpose, as in
    # `head(encoder(states).detach())`. So unless the script is a policy gradient, layers without a
    # gradient are a fault only if no network's last layer is trained at all.
    if cut_layers and (facts.policy or not trained_heads):
        return _report_cut_layers(facts, cut_layers, len(layers), is_partway=bool(trained_heads))
    if fault := _find_cut_critic(facts) or _find_cut_actor(facts) or _find_cut_log_probs(facts):
        return fault

    reached_count = len(layers & reached)
    if cut_layers or not reached_count:
        return Skip("some layers get no gradient, which may be meant")
    return Pass(
        measured=f"{counted(reached_count, 'layer')} got a gradient",
        evidence={"layers": reached_count},
    )


def _heads_meant_to_learn(facts: Facts, reached: set[int]) -> set[int]:
    """Return the last layers of the networks that ought to get a gradient.

    These are the policy's or, if no layer at all gets a gradient, those of every network. `reached`
    holds the parameters that did get one.

    A script may act with a copy such as `old_policy`, which rightly gets no gradient. So a last
    layer is left out if a trained layer has weights of the same shape.
    """
    graph = facts.graph
    trained_heads = facts.acting & facts.trained
    candidates = facts.policy
    all_layers = graph.calls.keys()
    if not candidates and not trained_heads and reached.isdisjoint(all_layers):
        candidates = graph.heads

    trained_shapes = set()
    for layer in graph.body(trained_heads) & reached:
        trained_shapes.add(graph.ops[layer].shape)

    heads = set()
    for head in candidates:
        if head not in graph.ops:  # Its weight is no parameter.
            continue
        has_twin = graph.ops[head].shape in trained_shapes
        # A Gaussian policy's layers for the mean and the deviation also have the same shape, but
        # neither is a copy. Both feed the distribution in the loss.
        if not has_twin or _feeds_trained_distribution(facts, head):
            heads.add(head)
    return heads


def _feeds_trained_distribution(facts: Facts, head: int) -> bool:
    """Tell whether a head sets the distribution in the first loss, as a deviation's head does."""
    if not facts.batches:
        return False
    score = facts.batches[0].scores[0]  # The first log-probability in that loss.
    is_discrete = score.sample is None
    if is_discrete or head not in score.op.layers:
        return False
    distribution_inputs = score.op.parents[:-1]  # The last is the action.
    return any(head in parent.layers for parent in distribution_inputs)


def _report_cut_layers(
    facts: Facts, cut_layers: set[int], layer_count: int, is_partway: bool
) -> Fault:
    """Describe a network of this many layers, of which some or all get no gradient."""
    if is_partway:
        message = "the gradient stops partway through the policy"
    elif facts.policy:
        message = "no gradient reaches the policy"
    else:
        message = "no gradient reaches the network"
    passes = len(facts.trace.backwards)
    breaks = _find_breaks(facts, cut_layers)
    return Fault(
        message=message,
        measured=f"{len(cut_layers)} of its {counted(layer_count, 'layer')} got none in "
        + counted(passes, "backward pass", "backward passes"),
        evidence={"layers_without_gradient": len(cut_layers), "backward_passes": passes},
        sites=sites_of(breaks),
        edits=[restore_gradient(breaks)],
        around=not is_partway,  # The report also shows the neighbouring lines.
    )


def _find_cut_critic(facts: Facts) -> Fault | None:
    """Return a fault if an optimizer holds the critic, and several updates gave it no gradient."""
    held: set[int] = set()  # The parameters that any optimizer holds.
    for optimizer_step in facts.trace.optimizer_steps:
        held.update(optimizer_step.gradient_sizes)
    held_heads = facts.critic & held
    if not held_heads or facts.critic & facts.trained:
        return None
    if facts.update_count < thresholds.UNSYNCED_UPDATES:  # Its turn to be trained may yet come.
        return None
    passes = len(facts.trace.backwards)
    breaks = _find_breaks(facts, held_heads)
    return Fault(
        message="no gradient reaches the critic",
        measured=f"an optimizer holds it, but it got none in {passes:,} backward passes",
        evidence={"backward_passes": passes},
        sites=sites_of(breaks),
        edits=[restore_gradient(breaks)],
        fix="Keep the critic's output in torch for its own loss, and detach only the copy that "
        "goes into the advantages.",
        around=True,
    )


def _find_cut_actor(facts: Facts) -> Fault | None:
    """Return a fault if a loss raises a critic's value, as in DDPG, but trains no actor.

    The actor learns only through the action in `-critic(states, actions).mean()`. It gets no
    gradient if that action is detached, or is drawn with `sample()` in place of `rsample()`.
    """
    if not facts.replay or not facts.trace.asides.continuous_actions:
        return None
    actor_losses = facts.replay.actor_losses  # Each backward pass, with the value that it raises.
    if len(actor_losses) < thresholds.MIN_REPEATS:
        return None
    for _, value in actor_losses:
        if _reaches_actor(facts, value.op):
            return None

    backward, value = actor_losses[0]
    breaks = [op for op in ancestors([value.op]) if _drops_a_networks_graph(op)]
    return Fault(
        message="the critic's gradient does not reach the actor",
        measured=f"in {len(actor_losses)} passes that raise the critic's value, its action has no "
        "gradient",
        evidence={"backward_passes": len(actor_losses)},
        sites=sites_of(breaks[:1] + backward.losses),
        fix="Give the critic `actor(states)` itself, or a draw by `rsample()`.",
        edits=[restore_gradient(breaks)],
        around=True,
    )


def _reaches_actor(facts: Facts, value: Op) -> bool:
    """Tell whether the gradient of a critic's value reaches any layer but the critic's own."""
    critic_layers = facts.graph.body(value.layers)
    for op in ancestors([value], through=lambda op: op.requires_grad):
        if op.requires_grad and op.layer_call and op.layer not in critic_layers:
            return True
    return False


def _drops_a_networks_graph(op: Op) -> bool:
    """Tell whether an op has no gradient, though an input that comes from a network has."""
    if op.requires_grad:
        return False
    return any(parent.requires_grad and parent.layers for parent in op.parents)


def _find_cut_log_probs(facts: Facts) -> Fault | None:
    """Return a fault if log-probabilities were computed, and no backward pass reached them.

    The layers need not show that, because an entropy term can keep them moving.
    """
    backwards = facts.trace.backwards
    scores = facts.graph.ops_after(facts.policy, *_SCORING)
    if not scores or facts.batches:  # A batch is a loss in which log-probabilities got a gradient.
        return None
    score_set = set(scores)
    for backward in backwards:
        if not score_set.isdisjoint(backward.reached):
            return None

    breaks = _find_breaks_after(facts, scores)
    blamed = (breaks or scores)[0]
    return Fault(
        message="no gradient reaches the log-probabilities",
        measured=f"they were computed, but got none in {len(backwards)} backward passes",
        evidence={"backward_passes": len(backwards)},
        sites=[blamed.site],
        edits=[restore_gradient(breaks)],
        around=True,
    )


def _find_breaks_after(facts: Facts, scores: list[Op]) -> list[Op]:
    """Follow these ops forward, up to the first backward pass, to those that lose their graph."""
    first_backward_time = facts.trace.backwards[0].time
    attached = set(scores)
    breaks = []
    for op in facts.graph.ops.values():
        if op.time >= first_backward_time or attached.isdisjoint(op.parents):
            continue
        if op.requires_grad:
            attached.add(op)
        else:
            breaks.append(op)
    return breaks


def _find_breaks(facts: Facts, cut_layers: set[int]) -> list[Op]:
    """Return the torch calls, such as `detach()`, that keep the gradient from these layers.

    `cut_layers` are the layers that got no gradient. If no such call is found, the result is the
    one call that is the best place to start looking, or is empty.
    """
    ops_in_losses = _list_ops_in_losses(facts, cut_layers)
    if breaks := _find_breaks_in_losses(ops_in_losses, cut_layers):
        return breaks

    # After `torch.tensor(log_prob.item())`, the loss has no recorded link to the network. So search
    # the calls that followed the network, and not those that led to the loss.
    ops_before_learning = _list_ops_before_learning(facts, cut_layers)
    if latest_break := _find_latest_break(ops_before_learning, cut_layers):
        return [latest_break]

    # There may never have been a graph, as under `no_grad`. Then blame a log-probability
    # in a loss, or else the op nearest to a loss, or else the last op before learning.
    for op in ops_in_losses:
        if op.name in _SCORING:
            return [op]
    if ops_in_losses:
        return [ops_in_losses[0]]
    if ops_before_learning:
        return [ops_before_learning[-1]]
    return []


def _list_ops_in_losses(facts: Facts, layers: set[int]) -> list[Op]:
    """List the ops between these layers and the first few losses, the nearest to a loss first."""
    losses = []
    for backward in facts.trace.backwards[:_MAX_BACKWARD_PASSES]:
        losses += backward.losses
    return [op for op in ancestors(losses) if _comes_from(op, layers)]


def _list_ops_before_learning(facts: Facts, layers: set[int]) -> list[Op]:
    """List, in order, the ops that come from these layers before the first backward pass."""
    first_backward_time = facts.trace.backwards[0].time
    ops = []
    for op in facts.graph.ops.values():
        if op.time < first_backward_time and _comes_from(op, layers):
            ops.append(op)
    return ops


def _find_breaks_in_losses(ops: list[Op], cut_layers: set[int]) -> list[Op]:
    """Return the ops whose gradient would reach no layer, though an input's reaches a cut one."""
    breaks = []
    for op in ops:
        if op.name == "sample":  # A drawn action is meant to have no gradient.
            continue
        reaches_no_layer = bool(op.layers) and not op.live_layers
        if reaches_no_layer and _has_live_input(op, cut_layers):
            breaks.append(op)
    return breaks


def _find_latest_break(ops: list[Op], cut_layers: set[int]) -> Op | None:
    """Return the last op that has no gradient, though an input's would reach a cut layer."""
    for op in reversed(ops):
        if op.name == "sample":  # A drawn action is meant to have no gradient.
            continue
        holds_networks_numbers = bool(op.layers) or op.name == _LEAVES_TORCH
        if holds_networks_numbers and not op.requires_grad and _has_live_input(op, cut_layers):
            return op
    return None


def _comes_from(op: Op, layers: set[int]) -> bool:
    """Tell whether any input of an op comes from one of these layers."""
    return any(parent.layers & layers for parent in op.parents)


def _has_live_input(op: Op, layers: set[int]) -> bool:
    """Tell whether the gradient of any input of an op would reach one of these layers."""
    return any(parent.live_layers & layers for parent in op.parents)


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
