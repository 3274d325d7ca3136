"""Gradients pile up across optimizer steps."""

from collections import Counter

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.trace import Backward, Move, OptimizerStep
from upslope.doctor.edits import training
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip


def check(facts: Facts) -> Result:
    trace = facts.trace
    if any(peer.trace.process == trace.process for peer in facts.co_learners):
        return Skip("several threads add to the same gradients")
    stepped = {node for step in trace.optimizer_steps for node in step.gradient_sizes}
    applied, just_stepped = set[int](), set[int]()
    carried: dict[int, Backward] = {}
    repeats: Counter[int] = Counter()
    culprits: dict[int, Backward] = {}
    events: list[Backward | Move | OptimizerStep] = [
        *trace.backwards,
        *trace.moves,
        *trace.optimizer_steps,
    ]
    for event in sorted(events, key=lambda each: each.time):
        if isinstance(event, Backward):
            for node in event.gradient_sizes:
                if not event.prior_gradient_sizes.get(node):
                    carried.pop(node, None)
                elif node in applied:
                    carried[node] = event
                applied.discard(node)
        elif isinstance(event, Move):
            # What an optimizer holds may also move for other reasons, as in a soft update.
            moved = event.along_gradient.keys() - (stepped - just_stepped)
            applied.update(moved)
            just_stepped.clear()
            for node in moved & carried.keys():
                repeats[node] += 1
                culprits[node] = carried.pop(node)
        else:
            just_stepped.update(event.gradient_sizes)
            carried = {
                node: each for node, each in carried.items() if event.gradient_sizes.get(node, 1)
            }
    # Only what an optimizer steps, or hands on to a shared model, can be harmed.
    pulled = {node for each in trace.backwards for node in each.gradient_sizes}
    own = stepped & pulled
    for node, count in repeats.most_common():
        moves = sum(node in move.along_gradient for move in trace.moves)
        if count >= max(2, moves / 2) and (node in own or not own):
            backward = culprits[node]
            later = [step for step in trace.optimizer_steps if step.time > backward.time]
            following = [step.site for step in later]
            holding = [step.site for step in later if node in step.gradient_sizes]
            return Fault(
                "gradients that were already applied are applied again",
                f"in {count} of {moves} updates, `.grad` still held the previous update's gradient",
                {"stale_updates": count, "updates": moves},
                [backward.site, *following[:1]],
                edits=[training.clear_gradients(backward.site, holding)],
            )
    updates = max(
        Counter(node for move in trace.moves for node in move.along_gradient).values(), default=0
    )
    if updates < 2 or any(count and (node in own or not own) for node, count in repeats.items()):
        return Skip("too few updates were seen")
    return Pass(f"each of {updates:,} gradient steps used new gradients only", {"updates": updates})


RULE = Rule(
    name="stale-gradients",
    family="Gradients",
    tier="general",
    needs=(needs.gradients,),
    summary="Gradients pile up across optimizer steps",
    verified="no gradient is applied twice",
    measures="Each parameter's `.grad` before every backward pass, and whether its weights have "
    "moved since that gradient was made.",
    why="`backward()` adds to `.grad`. Unless it is cleared after a step, every update repeats "
    "all the earlier ones, and new experience counts for less and less. Adding up several passes "
    "before one step is fine.",
    fix="Call `optimizer.zero_grad()` before `backward()`. In A3C, call `zero_grad()` on the "
    "worker's own model too.",
    bad="loss.backward()\noptimizer.step()",
    good="optimizer.zero_grad()\nloss.backward()\noptimizer.step()",
    check=check,
)
