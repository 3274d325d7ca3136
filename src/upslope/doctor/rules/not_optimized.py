"""Parameters in use never change, or gradients miss the shared model."""

from collections import Counter

from upslope.doctor import thresholds
from upslope.doctor.analysis.copies import unsynced_copy
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.trace import Site
from upslope.doctor.analysis.warm_up import closed_gate
from upslope.doctor.edits import training
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.text import counted


def check(facts: Facts) -> Result:
    trace, ops = facts.trace, facts.graph.ops
    moved = {node for move in trace.moves for node in move.along_gradient}
    pulled = Counter(
        node
        for each in trace.backwards[:-1]
        for node, size in each.gradient_sizes.items()
        if size > 0
    )
    if len(trace.optimizer_steps) >= thresholds.MIN_REPEATS and not _any_gradient(facts):
        return Fault(
            "the optimizer steps, but no gradient is ever computed",
            f"there were {len(trace.optimizer_steps):,} steps and no backward pass",
            {"optimizer_steps": len(trace.optimizer_steps), "backward_passes": 0},
            [trace.optimizer_steps[0].site],
            fix="Call `loss.backward()`, with its brackets, before `optimizer.step()`.",
            around=True,
            edits=[training.add_brackets(trace.optimizer_steps[0].site, "backward")],
        )
    if skip := needs.gradients(facts):
        return _never_begins(facts) or skip
    if (
        not trace.optimizer_steps
        and not moved
        and len(trace.backwards) < thresholds.LONG_ACCUMULATION
    ):
        return Skip("no optimizer step was seen, but the script may still be adding up gradients")
    stuck = [
        node
        for node, count in pulled.items()
        if count >= thresholds.MIN_REPEATS and node not in moved
    ]
    stuck = [node for node in stuck if not _cancels(facts, node, moved)]
    if stuck and not _is_a_copy(facts, moved):
        return _stuck(facts, sorted(stuck), max(pulled[node] for node in stuck))
    if strays := _strays(facts, moved):
        return strays
    copy = unsynced_copy(facts)
    # Where the same thread trains on a ratio, the rule for ratios sees it sooner.
    has_ratio = any(batch.ratios is not None for batch in facts.batches) and not trace.has_actors
    least = thresholds.UNSYNCED_UPDATES if has_ratio else thresholds.MIN_REPEATS
    if copy and copy.acts and copy.updates >= least:
        return Fault(
            "the copy of the policy that acts never gets the trained weights",
            f"it stayed the same through {counted(copy.updates, 'update')} of the trained one",
            {"updates": copy.updates},
            copy.sites,
            severity="error" if copy.updates >= thresholds.UNSYNCED_UPDATES else "warning",
            fix="After each update, call `acting.load_state_dict(trained.state_dict())`.",
            around=True,
        )
    workers = {peer.trace.process for peer in facts.peers if peer.batches}
    for step in trace.optimizer_steps[:1] if len(workers) > 1 else ():
        private = [node for node in step.gradient_sizes if not ops[node].parameter.is_shared]
        if private and set(private).isdisjoint(pulled):
            return Fault(
                "each worker trains a private copy of the shared model",
                f"{len(private)} of the optimizer's tensors are not in shared memory",
                {"private_tensors": len(private)},
                [step.built_at, step.site],
                fix="Call `model.share_memory()` before you start the workers.",
                around=True,
            )
    if not pulled or not moved.issuperset(pulled) or (copy and copy.acts):
        return Skip("too few updates were seen to tell whether all that is in use gets trained")
    count = len(pulled.keys() & moved)
    return Pass(
        f"{counted(count, 'tensor')} got gradients, and each one changed", {"tensors": count}
    )


def _strays(facts: Facts, moved: set[int]) -> Fault | None:
    """An optimizer of look-alikes. The weights in use may get only zeros, if they start as such."""
    trace, ops = facts.trace, facts.graph.ops
    reached = {node for each in trace.backwards for node in each.gradient_sizes}
    held = {node for step in trace.optimizer_steps for node in step.gradient_sizes}
    orphans = {ops[node].shape for node in reached - held - moved}
    idle = [
        step
        for step in trace.optimizer_steps
        if step.gradient_sizes.keys().isdisjoint(reached | moved)
        if {ops[node].shape for node in step.gradient_sizes if len(ops[node].shape) > 1} & orphans
    ]
    if len(idle) < thresholds.MIN_REPEATS or len(facts.peers) > 1:
        return None
    return Fault(
        "the optimizer holds other tensors than those that the network uses",
        f"in {len(idle):,} steps, none of its {len(idle[0].gradient_sizes)} tensors "
        "got a gradient, and those of the same shapes that did never changed",
        {"optimizer_steps": len(idle)},
        [idle[0].built_at, idle[0].site],
        fix="Build the optimizer from the very tensors that `forward` reads, after any are "
        "replaced.",
    )


def _never_begins(facts: Facts) -> Fault | None:
    gate, steps = closed_gate(facts), len(facts.steps)
    if any(each.backward_passes for each in facts.trace.milestones):
        return None
    if gate and (gate.is_stalled or facts.play.ended):
        limit = facts.definitions.of_value(gate.limit, [gate.site])
        return Fault(
            "the warm-up can never end"
            if gate.is_stalled
            else "the script ends before its warm-up does",
            f"learning waits for a count to reach {gate.limit:,g}, and it "
            + (
                f"has not passed {gate.reached:,g} from step {gate.since:,} to step {steps:,}"
                if gate.is_stalled
                else f"had reached about {gate.reached:,g} when the script ended"
            ),
            {"count": gate.reached, "limit": gate.limit, "env_steps": steps},
            [*(limit if gate.reached else []), gate.site],
            fix=f"Start learning at a count below {gate.reached:,g}, or let the count grow: see "
            "that the memory is filled, and is large enough."
            if gate.reached
            else "See that each step is added to what is counted here.",
        )
    built = facts.trace.asides.optimizer_stack
    if built and facts.play.ended and steps >= thresholds.LONG_PLAY:
        return Fault(
            "the script ends without ever learning",
            f"it builds an optimizer and takes {steps:,} env steps, but makes no backward pass",
            {"env_steps": steps, "backward_passes": 0},
            [*facts.definitions.of_at_least(steps, built), built[0], facts.steps[0].site],
            severity="warning",
            fix="See that the update is called, and that any warm-up is far shorter than the run.",
            around=True,
        )
    return None


def _cancels(facts: Facts, node: int, moved: set[int]) -> bool:
    """A bias may cancel in the loss that its optimizer minimizes, while its weight moves."""
    held = any(node in step.gradient_sizes for step in facts.trace.optimizer_steps)
    layers = (layer for layer in moved if layer in facts.graph.calls)
    return held and any(
        facts.graph.ops[node] in facts.graph.calls[each][0].parents for each in layers
    )


def _is_a_copy(facts: Facts, moved: set[int]) -> bool:
    """An old policy or a target network may get gradients, and yet be updated only rarely."""
    ops, heads = facts.graph.ops, facts.trained & set(facts.graph.ops)
    moving, still = (
        {(ops[head].site, ops[head].shape) for head in part}
        for part in (heads & moved, heads - moved)
    )
    checksums = [
        {call.checksum for head in part for call in facts.graph.calls[head]}
        for part in (heads & moved, heads - moved)
    ]
    return bool(still) and (still <= moving or checksums[1] <= checksums[0])


def _any_gradient(facts: Facts) -> bool:
    """Scripts may also work gradients out by hand, or get them from workers."""
    held = any(any(step.gradient_sizes.values()) for step in facts.trace.optimizer_steps)
    return held or any(peer.trace.backwards or peer.trace.moves for peer in facts.peers)


def _stuck(facts: Facts, stuck: list[int], passes: int) -> Fault:
    steps, first = facts.trace.optimizer_steps, facts.graph.ops[stuck[0]]
    holding = [step for step in steps if stuck[0] in step.gradient_sizes]
    idle = [step for step in steps if not any(step.gradient_sizes.values())]
    backward = next(each for each in facts.trace.backwards if stuck[0] in each.gradient_sizes)
    whole = any(node in facts.graph.heads for node in stuck)
    sites: list[Site | None] = [backward.site, *(step.site for step in steps[:2])]
    fix, edits = (
        None,
        [training.optimize(first.site, backward.site, steps[0].built_at if steps else None)],
    )
    if holding and holding[0].gradient_sizes[stuck[0]]:
        reason, sites = (
            f"their optimizer steps at a rate of {holding[0].rate:g}",
            [holding[0].built_at],
        )
    elif holding:
        reason = "their gradients are gone by the time that the optimizer steps"
        sites = [holding[0].cleared_at, *sites]
        edits = [training.clear_earlier(holding[0].cleared_at, backward.site)]
    elif idle or not steps:
        reason = (
            "the optimizer steps other tensors, which have no gradient"
            if idle
            else "nothing steps them"
        )
        fix = (
            "Step the optimizer that holds them. In A3C, hand each gradient to the shared model "
            "first, and load the shared weights afterwards."
        )
    else:
        reason = "no optimizer that steps holds them"
        sites = [step.built_at for step in steps[:2]] if whole else [first.site]
        sites += [first.site]
    return Fault(
        "parameters get gradients but never change",
        f"{counted(len(stuck), 'tensor')}, the first of shape {first.shape}, stayed the same "
        f"through {counted(passes, 'backward pass', 'backward passes')}: {reason}",
        {"tensors": len(stuck), "backward_passes": passes},
        sites,
        fix=fix,
        edits=edits,
    )


RULE = Rule(
    name="not-optimized",
    family="Gradients",
    tier="general",
    needs=(),
    summary="Parameters in use never change, a warm-up never ends, or gradients miss the shared "
    "model",
    verified="every parameter that gets a gradient moves",
    measures="The weights themselves, before and after each update, beside the gradients that "
    "they got and the optimizers that hold them. Before any update, whether the count that "
    "learning waits for still grows.",
    why="A parameter that no optimizer holds, or whose gradient is cleared before the step, keeps "
    "its random start. So does a copy that acts but is never given the trained weights. Layers in "
    "a plain list, and tensors that are not an `nn.Parameter`, are missing from `parameters()`.",
    fix="Give every parameter to an optimizer, and call `zero_grad()`, `backward()` and `step()` "
    "in that order.",
    bad="self.layers = [nn.Linear(4, 64), nn.Linear(64, 2)]",
    good="self.layers = nn.ModuleList([nn.Linear(4, 64), nn.Linear(64, 2)])",
    check=check,
)
