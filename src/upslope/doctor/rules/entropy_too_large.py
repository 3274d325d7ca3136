"""The entropy bonus outweighs the advantages.

In a policy gradient, the check compares the gradient at one step's entropy with the root mean
square of those at the log-probabilities. In SAC with a fixed weight w, it compares the spread of
the targets' term −w log π with that of the rewards.
"""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis import dynamics
from upslope.doctor.analysis.audit import Audit
from upslope.doctor.analysis.batches import LossBatch
from upslope.doctor.analysis.bootstraps import SOFT
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.replay import Replay
from upslope.doctor.analysis.return_models import rewards_of
from upslope.doctor.analysis.sites import return_sites, settings_sites, sites_of
from upslope.doctor.edits import settings
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.doctor.rules.wording import round_to_one_digit

_MESSAGE = "the entropy bonus keeps the policy near random"


def check(facts: Facts) -> Result:
    """Compare the entropy bonus with the advantages, or with a value-based script's rewards."""
    if facts.replay:
        return _check_replay(facts, facts.replay)
    entropy = dynamics.entropy(facts)
    # The direction is -1 if the script climbs its loss, which turns a bonus into a penalty.
    if entropy is None or entropy.weight * facts.direction <= 0:
        return Skip("the loss has no entropy bonus", applies=False)
    if not any(np.any(batch.advantages) for batch in facts.batches):
        return Skip("all advantages are zero")

    first_batch = next(batch for batch in facts.batches if entropy.op in batch.backward.reached)
    ratio = _compare_with_advantages(facts, entropy, first_batch)
    measured = f"the entropy's weight is {ratio:.2g} times the size of the advantages"
    if ratio < thresholds.LARGE_ENTROPY:
        return Pass(measured=measured, evidence={"ratio": ratio})
    # If every step has had the same reward and outcome, the advantages may be small only because
    # there has been nothing to learn from yet.
    outcomes = {(step.reward, step.terminated) for step in facts.steps}
    if facts.play.improves or len(outcomes) == 1:
        return Skip("the entropy bonus is large, but the returns rise or have not yet varied")

    weight = abs(entropy.weight)
    factor = round_to_one_digit(ratio / thresholds.USUAL_ENTROPY)
    # Blame the line that sets the weight, which is sought from the lines that use it, and the loss.
    uses = sites_of(first_batch.backward.losses) + settings_sites(facts)
    sites = [*facts.definitions.of_value(weight, uses), *uses[:1]]
    return Fault(
        message=_MESSAGE,
        measured=measured,
        evidence={"ratio": ratio, "factor": factor},
        sites=sites,
        edits=[settings.set_weight(sites, weight, round_to_one_digit(weight / factor))],
        severity="warning",
        fix=f"Divide the entropy's weight by about {factor:,g}.",
        last_resort=True,  # It is reported only if no rule finds an error.
    )


def _compare_with_advantages(
    facts: Facts, entropy: dynamics.Entropy, first_batch: LossBatch
) -> float:
    """Return the entropy's weight divided by the root mean square of the advantages.

    Both are read as gradients on one step, so it does not matter whether the loss is a sum or a
    mean. `first_batch` is the first whose loss holds the entropy.
    """
    gradient = first_batch.backward.gradient(entropy.op)
    assert gradient is not None  # The entropy was found by its gradient.
    step_weight = float(np.abs(gradient).max())
    # In `0.01 * entropy.mean()`, each step's entropy gets the weight 0.01 / batch size, which is at
    # most half of the script's 0.01. That is how a mean is told from a sum. For a mean, all the
    # gradients are multiplied by their batch's size, since the batches may differ in size.
    scripts_weight = entropy.weight * facts.direction
    is_mean = scripts_weight > 1.5 * step_weight
    if is_mean:
        step_weight *= len(first_batch.rows)

    advantages = []
    for batch in facts.batches:
        if np.any(batch.advantages):
            scale = len(batch.rows) if is_mean else 1
            advantages.append(batch.advantages * scale)
    return step_weight / float(np.sqrt(np.mean(np.concatenate(advantages) ** 2)))


def _check_replay(facts: Facts, replay: Replay) -> Result:
    """Compare the entropy term in SAC's targets with the rewards.

    The targets are r + γ (Q − w log π). If the term −w log π varies much more than the rewards r
    do, the agent learns mainly to keep its entropy high.
    """
    # The audit finds the model that explains the targets. The name of the model's values ends in
    # `SOFT` if they hold an entropy term.
    audit = facts.audit
    if audit is None or not audit.exact or not audit.fit.model.values.endswith(SOFT):
        return Skip("the targets have no entropy term", applies=False)
    if _trains_a_free_parameter(facts):
        return Skip("the entropy's weight is learned", applies=False)
    reward_scale = audit.fit.scale  # What the script multiplies the env's rewards by.
    reward_spread = float(np.std(rewards_of(audit.rollouts, "env"))) * reward_scale
    if not reward_spread or audit.fit.model.rewards != "env":
        return Skip("the rewards have not varied, or are not the env's")

    ratio = _entropy_term_spread(audit) / reward_spread
    measured = f"the entropy term of the targets varies {ratio:.2g} times as much as the rewards"
    if ratio < thresholds.SOFT_ENTROPY or facts.play.improves:
        return Pass(measured=measured, evidence={"ratio": ratio})

    factor = round_to_one_digit(10 * ratio)  # It brings the term to a tenth of the rewards' spread.
    target_sites = return_sites(facts, audit)
    weight = _read_weight_in_target(facts, replay)
    weight_sites = facts.definitions.of_value(weight, [*target_sites, *settings_sites(facts)])
    return Fault(
        message=_MESSAGE,
        measured=measured,
        evidence={"ratio": ratio, "factor": factor},
        sites=[*weight_sites, *target_sites],
        severity="warning",
        fix=f"Divide the entropy's weight by about {factor:,g}, or learn it.",
        last_resort=True,  # It is reported only if no rule finds an error.
    )


def _trains_a_free_parameter(facts: Facts) -> bool:
    """Tell whether a parameter that belongs to no layer is trained, as SAC's entropy weight is."""
    changed_parameters: set[int] = set()
    for move in facts.trace.moves:
        changed_parameters.update(move.along_gradient.keys())
    all_layers = facts.graph.calls.keys()
    return bool(changed_parameters - facts.parameters(all_layers))


def _entropy_term_spread(audit: Audit) -> float:
    """Return the deviation of −w log π: the next states' soft values, less their plain ones."""
    name = audit.fit.model.values
    soft_values = audit.rollouts.values[name].reached
    plain_values = audit.rollouts.values[name.removesuffix(SOFT)].reached
    return float(np.nanstd(soft_values - plain_values))


def _read_weight_in_target(facts: Facts, replay: Replay) -> float:
    """Return the weight w of the product w log π in the first target, or NaN if none is found."""
    for op in ancestors([replay.audited_regressions[0].target]):
        is_from_actor_alone = bool(op.layers) and op.layers <= facts.graph.actors
        if op.name != "mul" or not is_from_actor_alone or op.value is None:
            continue
        for factor in op.parents:
            if factor.layers and factor.value is not None:  # It comes from a layer, so it is log π.
                return float(np.median(np.abs(op.value / factor.value)))
    return np.nan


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
