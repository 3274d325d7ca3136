"""The entropy bonus outweighs the advantages."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis import dynamics
from upslope.doctor.analysis.bootstraps import SOFT
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.replay import Replay
from upslope.doctor.analysis.return_models import rewards_of
from upslope.doctor.analysis.sites import return_sites
from upslope.doctor.edits import settings
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip


def check(facts: Facts) -> Result:
    if facts.replay:
        return _in_targets(facts, facts.replay)
    entropy = dynamics.entropy(facts)
    if entropy is None or entropy.weight * facts.direction <= 0:
        return Skip("the loss has no entropy bonus", applies=False)
    batches = [each for each in facts.batches if np.any(each.advantages)]
    if not batches:
        return Skip("all advantages are zero")
    # Both are gradients on one row, so it does not matter whether the loss is a sum or a mean.
    batch = next(each for each in facts.batches if entropy.op in each.backward.reached)
    pull = float(np.abs(batch.backward.gradient(entropy.op)).max())  # type: ignore[arg-type]
    is_mean = entropy.weight * facts.direction > 1.5 * pull
    weight = pull * (len(batch.rows) if is_mean else 1)
    sizes = [np.abs(each.advantages) * (len(each.rows) if is_mean else 1) for each in batches]
    ratio = weight / float(np.sqrt(np.mean(np.concatenate(sizes) ** 2)))
    measured = f"the entropy's weight is {ratio:.2g} times the size of the advantages"
    if ratio < thresholds.LARGE_ENTROPY:
        return Pass(measured, {"ratio": ratio})
    is_blank = len({(step.reward, step.terminated) for step in facts.steps}) == 1
    if facts.play.improves or is_blank:
        return Skip("the entropy bonus is large, but the returns rise or have not yet varied")
    uses = [
        *(loss.site for loss in batch.backward.losses),
        *(step.built_at for step in facts.trace.optimizer_steps[:1]),
    ]
    factor = float(f"{ratio / thresholds.USUAL_ENTROPY:.1g}")
    old = abs(entropy.weight)
    sites = [*facts.definitions.of_value(old, uses), *uses[:1]]
    return Fault(
        "the entropy bonus keeps the policy near random",
        measured,
        {"ratio": ratio, "factor": factor},
        sites,
        edits=[settings.set_weight(sites, old, float(f"{old / factor:.1g}"))],
        severity="warning",
        fix=f"Divide the entropy's weight by about {factor:,g}.",
        last_resort=True,
    )


def _in_targets(facts: Facts, replay: Replay) -> Result:
    audit = facts.audit
    name = audit.fit.model.values if audit and audit.exact else ""
    if audit is None or not name.endswith(SOFT):
        return Skip("the targets have no entropy term", applies=False)
    if {node for move in facts.trace.moves for node in move.along_gradient} - facts.parameters(
        facts.graph.calls
    ):
        return Skip("the entropy's weight is learned", applies=False)
    values = audit.rollouts.values
    bonus = float(np.nanstd(values[name][1] - values[name.removesuffix(SOFT)][1]))
    spread = float(np.std(rewards_of(audit.rollouts, "env"))) * audit.fit.scale
    if not spread or audit.fit.model.rewards != "env":
        return Skip("the rewards have not varied, or are not the env's")
    ratio = bonus / spread
    measured = f"the entropy term of the targets varies {ratio:.2g} times as much as the rewards"
    if ratio < thresholds.SOFT_ENTROPY or facts.play.improves:
        return Pass(measured, {"ratio": ratio})
    uses, factor = return_sites(facts, audit), float(f"{10 * ratio:.1g}")
    products = (
        op
        for op in ancestors([replay.ours[0].target])
        if op.name == "mul" and op.layers and op.layers <= facts.graph.actors
    )
    factors = ((op.value, each.value) for op in products for each in op.parents if each.layers)
    weight = next(
        (np.median(np.abs(a / b)) for a, b in factors if a is not None and b is not None), np.nan
    )
    return Fault(
        "the entropy bonus keeps the policy near random",
        measured,
        {"ratio": ratio, "factor": factor},
        [
            *facts.definitions.of_value(
                float(weight), [*uses, *(each.built_at for each in facts.trace.optimizer_steps[:1])]
            ),
            *uses,
        ],
        severity="warning",
        fix=f"Divide the entropy's weight by about {factor:,g}, or learn it.",
        last_resort=True,
    )


RULE = Rule(
    name="entropy-too-large",
    family="Settings",
    tier="sampling",
    needs=(needs.objective,),
    summary="The entropy bonus outweighs the advantages",
    verified="the entropy bonus is small beside the advantages",
    measures="The gradient that reaches a row's entropy, against the root mean square of those "
    "that reach the log-probabilities. In SAC with a fixed weight, the spread of the targets' "
    "entropy term against that of the rewards.",
    why="With a bonus of weight β, the best policy prefers one action to another only by a factor "
    "of exp(gain / β). The true gain is a small part of a noisy advantage, so a large β leaves the "
    "policy near uniform.",
    fix="Lower the entropy's weight to about a hundredth of the advantages' size.",
    bad="loss = policy_loss - 1.0 * entropy",
    good="loss = policy_loss - 0.01 * entropy",
    check=check,
)
