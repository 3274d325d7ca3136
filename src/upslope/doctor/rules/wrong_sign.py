"""The policy or entropy term points the wrong way."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis import dynamics
from upslope.doctor.analysis.exploration import choices
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.replay import Replay
from upslope.doctor.analysis.sites import action_sites, loss_sites, target_sites
from upslope.doctor.edits import expressions
from upslope.doctor.edits.edit import Edits
from upslope.doctor.rules import needs
from upslope.doctor.rules.audited import passed, residuals, subject
from upslope.doctor.rules.rule import Fault, Result, Rule, Skip


def check(facts: Facts) -> Result:
    audit, direction = facts.audit, facts.direction
    if not facts.policy_moves and not facts.trace.optimizer_steps:
        return Skip("no update showed whether the script minimizes or maximizes")
    if facts.replay and (fault := _against_values(facts, facts.replay)):
        return fault
    if audit and audit.exact and audit.fit.negative:
        weightings = [each for b in facts.batches[:1] for each in b.surrogate.weightings[:1]]
        behind = [
            op.site
            for _, _, advantages in weightings
            for op in ancestors([advantages])
            if audit.fit.uses_critic and op.name in ("sub", "rsub") and op.layers
        ]
        return Fault(
            "the policy learns to lower its return",
            f"{subject(facts)} fit the returns to {audit.fit.residual:.0e}, with the opposite sign",
            {"residual": audit.fit.residual, "slope": -1},
            [*loss_sites(facts), *behind[:2], *target_sites(facts)]
            if direction > 0
            else [step.built_at for step in facts.trace.optimizer_steps[:1]] + loss_sites(facts),
            edits=_sign_edits(facts),
        )
    entropy = dynamics.entropy(facts)
    if entropy and entropy.weight * direction < 0:
        batch = next(each for each in facts.batches if entropy.op in each.backward.reached)
        return Fault(
            "entropy is penalized, so the policy stops exploring",
            f"the entropy's weight as a bonus is {entropy.weight * direction:.3g}",
            {"entropy_weight": entropy.weight * direction},
            [*(loss.site for loss in batch.backward.losses), entropy.op.site],
            fix="Subtract the entropy from the loss. Written by hand, it is `-(p * "
            "p.log()).sum(-1)`.",
            edits=[expressions.flip_term(entropy.op, batch.backward.reached)],
        )
    if audit and audit.exact and audit.faults.get("rewards") == "negated":
        return Fault(
            "the script negates the env's rewards, which is right only if they are costs",
            *residuals(subject(facts), audit),
            [audit.fit.model.rewards[0]],
            severity="warning",
            fix="Store the reward as the env gives it.",
        )
    return needs.env(facts) or passed(facts, " and with a positive slope")


def _sign_edits(facts: Facts) -> list[Edits]:
    """A value less its return; a minus too many; a minus too few."""
    if not facts.batches:
        return []
    surrogate = facts.batches[0].surrogate
    differences = [
        op
        for _, _, advantages in surrogate.weightings[:1]
        for op in ancestors([advantages])
        if op.name == "sub" and len(op.parents) == 2
        if op.parents[0].layers and not op.parents[1].layers
    ]
    last = sorted(surrogate.scored, key=lambda op: -op.time)
    terms = surrogate.choices or [product for product, _, _ in surrogate.weightings]
    return [
        *map(expressions.swap_operands, differences[:1]),
        *map(expressions.drop_minus, [op for op in last if op.name == "neg"][:1]),
        *map(expressions.negate, terms[:1]),
    ]


def _against_values(facts: Facts, replay: Replay) -> Fault | None:
    ours = facts.parameters(facts.learning)
    moves = [sum(move.along_gradient.get(node, 0) for node in ours) for move in facts.trace.moves]
    descends = np.mean([move < 0 for move in moves if move] or [False]) > thresholds.ONE_SIGN
    pulls = [np.sum(backward.gradient(output.op)) for backward, output in replay.actor_losses]  # type: ignore[arg-type]
    if len(pulls) >= thresholds.MIN_REPEATS and min(pulls) > 0 and descends:
        backward, _ = replay.actor_losses[0]
        return Fault(
            "the actor learns to lower the critic's value",
            f"in {len(pulls)} passes, the actor's loss rises with that value, and is minimized",
            {"backward_passes": len(pulls)},
            [loss.site for loss in backward.losses],
            fix="The actor's loss is `-critic(states, actor(states)).mean()`.",
            around=True,
            edits=[expressions.negate(loss) for loss in backward.losses],
        )
    found = choices(facts)
    if found and found.worst > thresholds.NEARLY_ALL:
        return Fault(
            "the action of lowest value is taken, which is right only if rewards are costs",
            f"it was taken in {found.worst:.0%} of the steps in which the network was asked",
            {"taken": found.worst},
            action_sites(facts),
            severity="warning",
            fix="Take the `argmax` of the values.",
            edits=[expressions.take_the_highest(action_sites(facts))],
        )
    return None


RULE = Rule(
    name="wrong-sign",
    family="Objective",
    tier="returns",
    needs=(needs.objective,),
    summary="The policy or entropy term points the wrong way",
    verified="higher returns make their actions likelier",
    measures="The slope from returns to the advantages that your loss uses, the gradient on the "
    "entropy, and the direction in which the weights then move. In a value-based script, also the "
    "gradient of the actor's loss at the critic's value, and the rank of the action taken.",
    why="An optimizer minimizes. With one minus sign too many or too few, the agent learns to do "
    "as badly as it can, or is rewarded for giving up exploration. `cross_entropy` and `nll_loss` "
    "already hold a minus.",
    fix="The loss is `-(log_prob * advantage).mean() - weight * entropy`, where the advantage is "
    "the return minus the value.",
    bad="loss = (log_probs * advantages).mean()",
    good="loss = -(log_probs * advantages).mean()",
    check=check,
)
