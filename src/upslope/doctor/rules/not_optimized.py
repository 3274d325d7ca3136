"""Parameters in use never change, or gradients miss the shared model."""

from collections import Counter

import numpy as np

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.trace import Site
from upslope.doctor.rules.rule import Fault, Results, Rule, Skip
from upslope.wording import counted

_MIN_PASSES = 3
_LONG_ACCUMULATION = 40


def check(facts: Facts) -> Results:
    trace, ops = facts.trace, facts.graph.ops
    moved = {node for move in trace.moves for node in move.along}
    pulled = Counter(
        node for each in trace.backwards[:-1] for node, size in each.fresh.items() if size > 0
    )
    if not trace.optimizer_steps and not moved and len(trace.backwards) < _LONG_ACCUMULATION:
        yield Skip("no optimizer step was seen, but the script may still be adding up gradients")
        return
    stuck = [node for node, count in pulled.items() if count >= _MIN_PASSES and node not in moved]
    if stuck and not _is_a_copy(facts, moved):
        yield _stuck(facts, sorted(stuck), max(pulled[node] for node in stuck))
    copies = facts.policy - facts.trained
    calls = [call for head in copies for call in facts.graph.calls[head]]
    rows = [each.flat[0] for call in calls if (each := facts.graph.rows(call)) is not None]
    acts = np.isin(facts.steps.rows[facts.trained_steps], rows).any()
    updates = len({facts.version(update.time) for update in facts.updates})
    if acts and updates > _MIN_PASSES + 2 and moved.isdisjoint(facts.graph.body(copies)):
        yield Fault(
            "the copy of the policy that acts never gets the trained weights",
            f"it stayed the same through {counted(updates, 'update')} of the trained one",
            {"updates": updates},
            [trace.optimizer_steps[0].site if trace.optimizer_steps else calls[0].site],
            fix="After each update, call `acting.load_state_dict(trained.state_dict())`.",
            around=True,
        )
    workers = {peer.trace.process for peer in facts.peers if peer.batches}
    for step in trace.optimizer_steps[:1] if len(workers) > 1 else ():
        private = [node for node in step.held if not ops[node].details["shared"]]
        if private and set(private).isdisjoint(pulled):
            yield Fault(
                "each worker trains a private copy of the shared model",
                f"{len(private)} of the optimizer's tensors are not in shared memory",
                {"private_tensors": len(private)},
                [step.made, step.site],
                fix="Call `model.share_memory()` before you start the workers.",
                around=True,
            )


def _is_a_copy(facts: Facts, moved: set[int]) -> bool:
    """An old policy or a target network may get gradients, and yet be updated only rarely."""
    ops, heads = facts.graph.ops, facts.trained & set(facts.graph.ops)
    moving, still = (
        {(ops[head].site, ops[head].shape) for head in part}
        for part in (heads & moved, heads - moved)
    )
    return bool(still) and still <= moving


def _stuck(facts: Facts, stuck: list[int], passes: int) -> Fault:
    steps, first = facts.trace.optimizer_steps, facts.graph.ops[stuck[0]]
    holding = [step for step in steps if stuck[0] in step.held]
    idle = [step for step in steps if not any(step.held.values())]
    backward = next(each for each in facts.trace.backwards if stuck[0] in each.fresh)
    whole = any(node in facts.graph.heads for node in stuck)
    sites: list[Site | None] = [backward.site, *(step.site for step in steps[:2])]
    fix = None
    if holding and holding[0].held[stuck[0]]:
        reason, sites = f"their optimizer steps at a rate of {holding[0].rate:g}", [holding[0].made]
    elif holding:
        reason = "their gradients are gone by the time that the optimizer steps"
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
        sites = [step.made for step in steps[:2]] if whole else [first.site]
        sites += [first.site]
    return Fault(
        "parameters get gradients but never change",
        f"{counted(len(stuck), 'tensor')}, the first of shape {first.shape}, stayed the same "
        f"through {counted(passes, 'backward pass', 'backward passes')}: {reason}",
        {"tensors": len(stuck), "backward_passes": passes},
        sites,
        fix=fix,
    )


RULE = Rule(
    name="not-optimized",
    family="Gradients",
    summary="Parameters in use never change, or gradients miss the shared model",
    verified="every parameter that gets a gradient moves",
    measures="The weights themselves, before and after each update, beside the gradients that "
    "they got and the optimizers that hold them.",
    why="A parameter that no optimizer holds, or whose gradient is cleared before the step, keeps "
    "its random start. So does a copy that acts but is never given the trained weights. Layers in "
    "a plain list, and tensors that are not an `nn.Parameter`, are missing from `parameters()`.",
    fix="Give every parameter to an optimizer, and call `zero_grad()`, `backward()` and `step()` "
    "in that order.",
    bad="self.layers = [nn.Linear(4, 64), nn.Linear(64, 2)]",
    good="self.layers = nn.ModuleList([nn.Linear(4, 64), nn.Linear(64, 2)])",
    check=check,
)
