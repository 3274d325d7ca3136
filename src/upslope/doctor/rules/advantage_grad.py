"""An advantage or a critic's target keeps its graph, so a gradient passes through it.

The check follows the recorded backward passes. It looks for a gradient that enters the critic
through the advantage in the policy's loss, or through both sides of the critic's own error. In a
value-based script, it looks for one that enters the trained network through its target.

An op's `live_layers` are the nearest layers that its gradient would reach. A backward pass *pulls*
an op if it gives it a gradient other than zero.
"""

import numpy as np

from upslope.doctor.analysis.batches import LossBatch
from upslope.doctor.analysis.estimates import Estimates
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.replay import Replay
from upslope.doctor.analysis.sites import sites_of
from upslope.doctor.analysis.trace import Backward, Op
from upslope.doctor.edits.gradients import detach
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule
from upslope.portable.wording import counted

_DIFFERENCES = {"sub", "rsub", "mse_loss", "smooth_l1_loss", "huber_loss", "l1_loss"}
_LINEAR = {
    "add", "sub", "rsub", "neg", "mul", "div", "squeeze", "unsqueeze", "view", "reshape",
    "flatten", "getitem", "cat", "stack", "clone", "setitem", "to", "float", "unbind", "where",
    "flip", "t", "T", "transpose", "view_as", "buffer",
}  # fmt: skip

# The fault shows in a script's first losses, so only those are read.
_MAX_POLICY_LOSSES = 20
_MAX_VALUE_LOSSES = 60


def check(facts: Facts) -> Result:
    """Look for a gradient that passes through an advantage or a target."""
    if facts.replay:
        return _check_replay(facts.replay)
    batches = facts.batches[:_MAX_POLICY_LOSSES]
    for batch in batches:
        if fault := _find_leak_through_advantage(facts, batch):
            return fault
    for backward in facts.trace.backwards[:_MAX_VALUE_LOSSES]:
        if fault := _find_leak_through_target(facts, backward):
            return fault
    return Pass(
        measured=f"in {counted(len(batches), 'backward pass', 'backward passes')}, no applied "
        "gradient reached the critic through an advantage or a target",
        evidence={"backward_passes": len(batches)},
    )


def _find_leak_through_advantage(facts: Facts, batch: LossBatch) -> Fault | None:
    """Return a fault if this policy loss trains the critic through its advantages.

    That happens in `-log_probs * (returns - values)` if `values` is not detached.
    """
    # Find each product with the log-probabilities whose advantages keep the critic's graph.
    attached = []
    for product, _, advantages in batch.surrogate.weightings:
        if advantages.live_layers & facts.critic:
            attached.append((product, advantages))

    for product, advantages in attached:
        if batch.backward.pulls(advantages) and _is_applied_to_critic(facts, batch.backward):
            return Fault(
                message="the policy's loss also trains the critic",
                measured="a gradient passes through the advantage into the critic, and is applied",
                evidence={"gradient": _largest_gradient(batch.backward, advantages)},
                sites=[product.site, advantages.site],
                fix="Multiply by `advantage.detach()`.",
                edits=[detach(attached)],
            )
    return None


def _is_applied_to_critic(facts: Facts, backward: Backward) -> bool:
    """Tell whether the gradient that a backward pass leaves on the critic changes any weights.

    A script with two optimizers may call `critic_optimizer.zero_grad()` after the policy's backward
    pass, which discards the stray gradient. This function assumes so if a later backward pass,
    before the critic's weights next change, finds the critic's `.grad` cleared.
    """
    shared_layers = facts.graph.body(facts.critic) & facts.graph.body(facts.policy)
    if shared_layers:  # The policy's own step applies the gradient to these.
        return True
    # `facts.critic` holds the last layer of each critic. One is watched, if possible a trained one.
    last_layer = min((facts.critic & facts.trained) or facts.critic)
    change_time = _next_change_of(facts, last_layer, after=backward.time)
    if change_time is None:
        return True
    for later in facts.trace.backwards:
        was_zeroed = later.prior_gradient_sizes.get(last_layer) == 0
        if was_zeroed and backward.time < later.time < change_time:
            return False
    return True


def _next_change_of(facts: Facts, layer: int, after: int) -> int | None:
    """Return when a layer's weights next changed after a given time, if they did."""
    for move in facts.trace.moves:
        changed_parameters = move.along_gradient.keys()
        if move.time > after and layer in changed_parameters:
            return move.time
    return None


def _find_leak_through_target(facts: Facts, backward: Backward) -> Fault | None:
    """Return a fault if this pass enters the critic through both sides of a squared error.

    That happens in `(reward + gamma * critic(next_state) - critic(state)) ** 2` if the next state's
    value is not detached.
    """
    # Go forward through the loss, and collect the critic's outputs and the ops that are linear in
    # them. An op with two inputs among those may be the error between an estimate and its target.
    linear_in_critic: set[Op] = set()
    for op in backward.reached:
        sides = [parent for parent in op.parents if parent in linear_in_critic]
        is_two_sided = len(sides) == 2
        if is_two_sided and _is_error_pulled_both_ways(op, sides, backward):
            return _report_trained_target(op, sides, backward)
        is_product_of_values = op.name == "mul" and is_two_sided
        stays_linear = bool(sides) and op.name in _LINEAR and not is_product_of_values
        if stays_linear or op.applies_any(facts.critic):
            linear_in_critic.add(op)
    return None


def _is_error_pulled_both_ways(op: Op, sides: list[Op], backward: Backward) -> bool:
    """Tell whether an op is the error in a regression, and both of its sides get a gradient."""
    if op.name not in _DIFFERENCES:
        return False
    return backward.pulls(sides[0]) and backward.pulls(sides[1]) and _is_squared(op, backward)


def _is_squared(difference: Op, backward: Backward) -> bool:
    """Tell whether a difference ends in a square or the like, as in the critic's own loss."""
    downstream = {difference}
    for op in backward.reached:
        inputs = [parent for parent in op.parents if parent in downstream]
        if not inputs and op is not difference:
            continue
        downstream.add(op)
        if op.name in ("pow", "square", "abs") or op.name.endswith("_loss"):
            return True
        if op.name == "mul" and len(inputs) == 2:  # As in `error * error`.
            return True
    return False


def _report_trained_target(error: Op, sides: list[Op], backward: Backward) -> Fault:
    """Describe an error whose two sides both send a gradient into the critic."""
    left, right = sides
    # The target is the side with more arithmetic, because that is where the rewards are added.
    edits = []
    if _count_arithmetic(left) != _count_arithmetic(right):
        target = max(sides, key=_count_arithmetic)
        edits.append(detach([(error, target)]))
    gradient = min(_largest_gradient(backward, left), _largest_gradient(backward, right))
    return Fault(
        message="the critic's target is trained along with its estimate",
        measured="a gradient passes into the critic through both sides of its error",
        evidence={"gradient": gradient},
        sites=sites_of([error, left, right]),
        fix="Detach the target, or the next state's value in it.",
        edits=edits,
    )


def _count_arithmetic(result: Op) -> int:
    """Count the sums and products that lie between the network and an op."""
    count = 0
    for op in ancestors([result], through=_is_after_network):
        if op.requires_grad and op.name in ("add", "mul"):
            count += 1
    return count


def _is_after_network(op: Op) -> bool:
    """Tell whether an op has a gradient and is no layer, as are those that follow a network."""
    return op.requires_grad and not op.layer_call


def _check_replay(replay: Replay) -> Result:
    """Look for a gradient that enters a value-based script's network through its target.

    One that reaches only a target network does no harm, since nothing applies it.
    """
    regressions = replay.regressions[:_MAX_VALUE_LOSSES]
    for regression in regressions:
        target = regression.target
        if target.live_layers & regression.network and _pulls_another_forward_pass(regression):
            return Fault(
                message="the target is trained along with its estimate",
                measured="a gradient passes into the network through both sides of its error",
                evidence={"gradient": _largest_gradient(regression.backward, target)},
                sites=[target.site, regression.error.site],
                fix="Detach the target, or compute it under `torch.no_grad()`.",
                around=True,  # The report also shows the neighbouring lines.
                edits=[detach([(regression.error, target)])],
            )
    return Pass(
        measured=f"in {counted(len(regressions), 'regression')}, no gradient reached the trained "
        "network through its target",
        evidence={"regressions": len(regressions)},
    )


def _pulls_another_forward_pass(regression: Estimates) -> bool:
    """Tell whether a gradient flows through the target into a second run of the trained network.

    The second run is usually `q(next_states)`. The run that gave the estimates does not count,
    because a correct script may build its target as `q_values.clone()` with the taken action's
    column replaced. The other columns then cancel in the error.
    """
    behind_estimates: set[Op] = set()
    for output in regression.outputs:
        behind_estimates.update(ancestors([output.op]))
    for op in ancestors([regression.target], through=_is_after_network):
        is_other_pass = op.applies_any(regression.network) and op not in behind_estimates
        if is_other_pass and regression.backward.pulls(op):
            return True
    return False


def _largest_gradient(backward: Backward, op: Op) -> float:
    """Return the largest absolute value in an op's gradient, or 0 if that was not recorded."""
    gradient = backward.gradient(op)
    if gradient is None:
        return 0.0
    return float(np.abs(gradient).max())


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
