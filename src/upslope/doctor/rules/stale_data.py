"""Finds old rollouts that are trained on without a correction.

An *update* is all the backward passes between two env steps, and a *batch* is what one of those
passes trains on. Each *row* of a batch is traced to the env step that it came from. A row is
*matched* if it can be no other step, and *fresh* if the weights have not moved since it acted.
"""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.batches import LossBatch
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.sites import loss_sites
from upslope.doctor.analysis.trace import Array, Site
from upslope.doctor.analysis.updates import LearnerUpdate
from upslope.doctor.edits import memory
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip


def check(facts: Facts) -> Result:
    """Check that each update trains on new steps, and reuses them only behind a ratio."""
    old_shares, updates_per_step = _measure_reuse(facts)
    if not old_shares:
        return Skip("no row of the loss could be matched to an env step")

    old_share = old_shares[-1]
    most_updates = int(updates_per_step.max())
    keeps_old_steps = old_share > thresholds.OLD_ROWS
    policy_has_changed = len(facts.policy_moves) >= 2
    if keeps_old_steps and most_updates >= thresholds.MIN_REPEATS and policy_has_changed:
        return _never_emptied_fault(facts, old_share, most_updates)
    if fault := _epochs_without_ratio(facts):
        return fault

    # No fault was found. That is a pass only if enough was seen to rule one out.
    if len(old_shares) < 2:
        return Skip("too few updates were seen")
    if keeps_old_steps:
        return Skip("some steps are trained on twice, and too few updates were seen")
    is_fresh = np.concatenate(
        [batch.has_acting_weights[batch.is_matched] for batch in facts.batches]
    )
    if facts.batches[-1].ratios is None and is_fresh.mean() < 0.5:
        return Skip("the weights move between acting and learning")
    return Pass(
        measured=f"{1 - old_share:.0%} of the last of {len(old_shares):,} updates was new data",
        evidence={"new_share": 1 - old_share, "updates": len(old_shares)},
    )


def _measure_reuse(facts: Facts) -> tuple[list[float], Array]:
    """Return each update's share of old rows, and the number of updates that held each env step.

    A row is old if an earlier update also held its step.
    """
    old_shares = []
    updates_per_step = np.zeros(len(facts.steps), int)
    for update in facts.updates:
        steps = _trained_steps(update)
        if len(steps):
            old_shares.append(float((updates_per_step[steps] > 0).mean()))
            updates_per_step[steps] += 1
    return old_shares, updates_per_step


def _trained_steps(update: LearnerUpdate) -> Array:
    """Return the index of the env step behind each matched row of an update."""
    steps = []
    for batch in update.batches:
        steps += batch.steps[batch.is_matched].tolist()
    return np.array(steps, int)


def _never_emptied_fault(facts: Facts, old_share: float, most_updates: int) -> Fault:
    """Describe a memory that keeps the steps of earlier policies. A ratio lessens the harm."""
    last_batch = facts.batches[-1]
    edits = []
    if facts.trace.optimizer_steps:
        storing_sites = [stored.site for stored in facts.trace.stored]
        edits.append(memory.empty_memory(storing_sites, facts.trace.optimizer_steps[-1].site))
    return Fault(
        message="steps from earlier policies are trained on again and again",
        measured=f"{old_share:.0%} of the last update's rows were old, and some had been used in "
        f"{most_updates} updates",
        evidence={"old_share": old_share, "most_updates": most_updates},
        sites=_data_sites(last_batch),
        severity="error" if last_batch.ratios is None else "warning",
        edits=edits,
        around=True,  # The report also shows the lines around the sites.
    )


def _data_sites(batch: LossBatch) -> list[Site | None]:
    """Return where the batch's data entered torch, where it was scored, and its backward pass."""
    log_prob = batch.scores[0].op
    for op in ancestors([log_prob]):
        is_made_from_data = not op.parents and op.name != "parameter"
        if is_made_from_data:
            return [op.site, log_prob.site, batch.backward.site]
    return [log_prob.site, batch.backward.site]


def _epochs_without_ratio(facts: Facts) -> Fault | None:
    """Report an update that goes over its rollout several times, with no ratio in the loss."""
    extra_passes = 0
    for update in facts.updates:
        extra_passes = max(extra_passes, _count_uncorrected_passes(update))
    all_passes = 1 + extra_passes  # The first pass is on fresh rows.
    if all_passes < thresholds.MIN_REPEATS:
        return None
    return Fault(
        message="one rollout is used for several steps, with no ratio to correct for that",
        measured=f"each row is trained on {extra_passes} more times after the weights have moved",
        evidence={"extra_passes": extra_passes},
        sites=loss_sites(facts),
        severity="warning",
    )


def _count_uncorrected_passes(update: LearnerUpdate) -> int:
    """Return how often a step is typically trained on with no ratio, once it is no longer fresh."""
    stale_steps = []
    for batch in update.batches:
        if batch.ratios is None:
            stale_steps += batch.steps[batch.is_matched & ~batch.has_acting_weights].tolist()
    if not stale_steps:
        return 0
    _, passes_per_step = np.unique(stale_steps, return_counts=True)
    return int(np.median(passes_per_step))


RULE = Rule(
    name="stale-data",
    family="Data",
    tier="sampling",
    needs=(needs.matched_steps,),
    summary="Old rollouts are trained on without correction",
    verified="the data comes from the current policy, or a ratio corrects for its age",
    measures="For each row of a loss, how many times the policy has changed since it acted, and "
    "whether the row has been trained on before.",
    why="A policy gradient is an average over what the current policy does. Steps from earlier "
    "policies pull toward what was good for those, and a memory that is never emptied soon holds "
    "little else.",
    fix="Empty the memory after each update. To reuse one rollout for several steps, use the "
    "clipped ratio of PPO.",
    bad="agent.learn(memory)",
    good="agent.learn(memory)\nmemory.clear()",
    check=check,
)
