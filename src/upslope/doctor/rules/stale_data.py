"""Old rollouts are trained on without correction."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.sites import loss_sites
from upslope.doctor.edits import memory
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip


def check(facts: Facts) -> Result:
    times_used = np.zeros(len(facts.steps), int)
    shares, passes = [], 0
    for update in facts.updates:
        parts = [batch.steps[batch.certain] for batch in update.batches]
        steps = np.concatenate([np.empty(0, int), *parts])
        if len(steps):
            shares.append(float((times_used[steps] > 0).mean()))
            times_used[steps] += 1
            stale = [b.steps[b.certain & ~b.fresh] for b in update.batches if b.ratios is None]
            _, counts = np.unique(np.concatenate([[], *stale]), return_counts=True)
            passes = max(passes, int(np.median(counts)) if len(counts) else 0)
    if not shares:
        return Skip("no row of the loss could be matched to an env step")
    batch = facts.batches[-1]
    corrected = batch.ratios is not None
    entered = [
        op.site
        for op in ancestors([batch.scores[0].op])
        if not op.parents and op.name != "parameter"
    ]
    sites = [*entered[:1], batch.scores[0].op.site, batch.backward.site]
    if (
        times_used.max() >= thresholds.MIN_REPEATS
        and shares[-1] > thresholds.OLD_ROWS
        and len(facts.policy_moves) >= 2
    ):
        return Fault(
            "steps from earlier policies are trained on again and again",
            f"{shares[-1]:.0%} of the last update's rows were old, and some had been used in "
            f"{times_used.max()} updates",
            {"old_share": shares[-1], "most_updates": int(times_used.max())},
            sites,
            severity="warning" if corrected else "error",
            edits=[
                memory.empty_memory((note.site for note in facts.trace.stored), step.site)
                for step in facts.trace.optimizer_steps[-1:]
            ],
            around=True,
        )
    if passes >= thresholds.MIN_REPEATS - 1:
        return Fault(
            "one rollout is used for several steps, with no ratio to correct for that",
            f"each row is trained on {passes} more times after the weights have moved",
            {"extra_passes": passes},
            loss_sites(facts),
            severity="warning",
        )
    if len(shares) < 2:
        return Skip("too few updates were seen")
    if shares[-1] > thresholds.OLD_ROWS:
        return Skip("some steps are trained on twice, and too few updates were seen")
    fresh = np.concatenate([each.fresh[each.certain] for each in facts.batches])
    if not corrected and fresh.mean() < 0.5:
        return Skip("the weights move between acting and learning")
    return Pass(
        f"{1 - shares[-1]:.0%} of the last of {len(shares):,} updates was new data",
        {"new_share": 1 - shares[-1], "updates": len(shares)},
    )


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
