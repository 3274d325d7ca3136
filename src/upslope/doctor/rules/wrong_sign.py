"""The policy or entropy term points the wrong way."""

from upslope.doctor.analysis import dynamics
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.sites import loss_sites
from upslope.doctor.rules import needs
from upslope.doctor.rules.audited import passed, residuals
from upslope.doctor.rules.rule import Fault, Result, Rule, Skip


def check(facts: Facts) -> Result:
    audit, direction = facts.policy_audit, facts.direction
    if not facts.policy_moves and not facts.trace.optimizer_steps:
        return Skip("no update showed whether the script minimizes or maximizes")
    if audit and audit.exact and audit.fit.negative:
        subtracted = audit.fit.uses_critic and facts.batches[0].surrogate.weightings
        behind = [
            op.site
            for _, _, advantages in facts.batches[0].surrogate.weightings[:1]
            for op in ancestors([advantages])
            if subtracted and op.name in ("sub", "rsub") and op.layers
        ]
        return Fault(
            "the policy learns to lower its return",
            f"the advantages that your loss uses fit the returns to {audit.fit.residual:.0e}, "
            "with the opposite sign",
            {"residual": audit.fit.residual, "slope": -1},
            [*loss_sites(facts), *behind[:2]]
            if direction > 0
            else [step.made for step in facts.trace.optimizer_steps[:1]] + loss_sites(facts),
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
        )
    if audit and audit.exact and audit.faults.get("rewards") == "negated":
        return Fault(
            "the script negates the env's rewards, which is right only if they are costs",
            *residuals("the advantages that your loss uses", audit),
            [audit.fit.model.rewards[0]],
            severity="warning",
            fix="Store the reward as the env gives it.",
        )
    return needs.env(facts) or passed(facts, " and with a positive slope")


RULE = Rule(
    name="wrong-sign",
    family="Objective",
    tier="returns",
    needs=(needs.log_probs,),
    summary="The policy or entropy term points the wrong way",
    verified="higher returns make their actions likelier",
    measures="The slope from returns to the advantages that your loss uses, the gradient on the "
    "entropy, and the direction in which the weights then move.",
    why="An optimizer minimizes. With one minus sign too many or too few, the agent learns to do "
    "as badly as it can, or is rewarded for giving up exploration. `cross_entropy` and `nll_loss` "
    "already hold a minus.",
    fix="The loss is `-(log_prob * advantage).mean() - weight * entropy`, where the advantage is "
    "the return minus the value.",
    bad="loss = (log_probs * advantages).mean()",
    good="loss = -(log_probs * advantages).mean()",
    check=check,
)
