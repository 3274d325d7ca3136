"""An advantage or critic target keeps its graph."""

import numpy as np

from upslope.doctor.analysis.estimates import Estimates
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.replay import Replay
from upslope.doctor.analysis.trace import Backward, Op
from upslope.doctor.edits import expressions
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule
from upslope.text import counted

_ERRORS = {"sub", "rsub", "mse_loss", "smooth_l1_loss", "huber_loss", "l1_loss"}
_LINEAR = {
    *("add", "sub", "rsub", "neg", "mul", "div", "squeeze", "unsqueeze", "view", "reshape"),
    *("flatten", "getitem", "cat", "stack", "clone", "setitem", "to", "float", "unbind", "where"),
    *("flip", "t", "T", "transpose", "view_as", "buffer"),
}


def check(facts: Facts) -> Result:
    if facts.replay:
        return _in_targets(facts.replay)
    for batch in facts.batches[:20]:
        for product, _, advantages in batch.surrogate.weightings:
            leaks = advantages.live_layers & facts.critic and batch.backward.pulls(advantages)
            if leaks and _applied(facts, batch.backward):
                return Fault(
                    "the policy's loss also trains the critic",
                    "a gradient passes through the advantage into the critic, and is applied",
                    {"gradient": _largest(batch.backward, advantages)},
                    [product.site, advantages.site],
                    fix="Multiply by `advantage.detach()`.",
                    edits=[
                        expressions.detach(
                            (op, factor)
                            for op, _, factor in batch.surrogate.weightings
                            if factor.live_layers & facts.critic
                        )
                    ],
                )
    for backward in facts.trace.backwards[:60]:
        linear: set[Op] = set()
        for op in backward.reached:
            sides = [parent for parent in op.parents if parent in linear]
            two_sided = len(sides) == 2 and op.name in _ERRORS and all(map(backward.pulls, sides))
            if two_sided and _squared(op, backward):
                return Fault(
                    "the critic's target is trained along with its estimate",
                    "a gradient passes into the critic through both sides of its error",
                    {"gradient": min(_largest(backward, side) for side in sides)},
                    [op.site, *(side.site for side in sides)],
                    fix="Detach the target, or the next state's value in it.",
                    edits=[expressions.detach([(op, target)]) for target in _target_among(sides)],
                )
            straight = op.name in _LINEAR and not (op.name == "mul" and len(sides) == 2)
            if op.applies_any(facts.critic) or (sides and straight):
                linear.add(op)
    passes = min(len(facts.batches), 20)
    return Pass(
        f"in {counted(passes, 'backward pass', 'backward passes')}, no applied gradient reached "
        "the critic through an advantage or a target",
        {"backward_passes": passes},
    )


def _target_among(sides: list[Op]) -> list[Op]:
    """The side with more arithmetic after the critic, which is where the rewards are added."""
    tails = (ancestors([side], lambda op: op.requires_grad and not op.layer_call) for side in sides)
    counts = [sum(op.requires_grad and op.name in ("add", "mul") for op in tail) for tail in tails]
    return [side for side, count in zip(sides, counts, strict=True) if count > min(counts)]


def _in_targets(replay: Replay) -> Result:
    """A gradient that reaches only a target network does no harm, since nothing applies it."""
    regressions = replay.regressions[:60]
    for each in regressions:
        if each.target.live_layers & each.network and _is_pulled_apart(each):
            return Fault(
                "the target is trained along with its estimate",
                "a gradient passes into the network through both sides of its error",
                {"gradient": _largest(each.backward, each.target)},
                [each.target.site, each.error.site],
                fix="Detach the target, or compute it under `torch.no_grad()`.",
                around=True,
                edits=[expressions.detach([(each.error, each.target)])],
            )
    return Pass(
        f"in {counted(len(regressions), 'regression')}, no gradient reached the trained network "
        "through its target",
        {"regressions": len(regressions)},
    )


def _is_pulled_apart(each: Estimates) -> bool:
    """A target may be a copy of the estimates with one column replaced. The others then cancel."""
    behind = ancestors([each.target], lambda op: op.requires_grad and not op.layer_call)
    calls = [op for op in behind if op.applies_any(each.network)]
    return any(
        each.backward.pulls(op)
        for op in calls
        if all(op not in ancestors([o.op]) for o in each.outputs)
    )


def _squared(difference: Op, backward: Backward) -> bool:
    """Whether it ends in the critic's own loss."""
    after = {difference}
    for op in backward.reached:
        sides = [parent for parent in op.parents if parent in after]
        if sides or op is difference:
            after.add(op)
            if (
                op.name in ("pow", "square", "abs")
                or op.name.endswith("_loss")
                or (op.name == "mul" and len(sides) == 2)
            ):
                return True
    return False


def _applied(facts: Facts, backward: Backward) -> bool:
    """A leak does no harm if it is zeroed before the critic's next step."""
    shared = facts.graph.body(facts.critic) & facts.graph.body(facts.policy)
    head = min(facts.critic & facts.trained or facts.critic)
    moves = [
        move.time
        for move in facts.trace.moves
        if move.time > backward.time and head in move.along_gradient
    ]
    between = [
        each for each in facts.trace.backwards if moves and backward.time < each.time < moves[0]
    ]
    return bool(shared) or all(each.gradient_sizes.get(head, 1) for each in between)


def _largest(backward: Backward, op: Op) -> float:
    gradient = backward.gradient(op)
    return 0.0 if gradient is None else float(np.abs(gradient).max())


RULE = Rule(
    name="advantage-grad",
    family="Gradients",
    tier="sampling",
    needs=(needs.values, needs.objective),
    summary="An advantage or critic target keeps its graph",
    verified="advantages and critic targets are constants in the loss",
    measures="Whether a gradient passes from the policy's term into the critic, or from the "
    "critic's error into its own target.",
    why="An advantage that keeps its graph lets the policy's loss train the critic, which learns "
    "to distort the advantage and not to predict returns. A target that keeps its graph is pulled "
    "toward the estimate, so values flow backward in time.",
    fix="Detach the advantage in the policy's loss, and compute targets under `torch.no_grad()`.",
    bad="loss = -(log_probs * (returns - values)).mean()",
    good="loss = -(log_probs * (returns - values).detach()).mean()",
    check=check,
)
