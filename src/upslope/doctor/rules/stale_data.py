"""Old rollouts are trained on without correction."""

import numpy as np

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.sites import loss_sites
from upslope.doctor.rules.rule import Fault, Results, Rule, Skip

_MIN_REPEATS = 3


def check(facts: Facts) -> Results:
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
        yield Skip("no row of the loss could be matched to an env step")
        return
    batch = facts.batches[-1]
    corrected = batch.ratios is not None
    entered = [
        op.site
        for op in ancestors([batch.scores[0].op])
        if not op.parents and op.name != "parameter"
    ]
    sites = [*entered[:1], batch.scores[0].op.site, batch.backward.site]
    if times_used.max() >= _MIN_REPEATS and shares[-1] > 0.3 and len(facts.policy_moves) >= 2:
        yield Fault(
            "steps from earlier policies are trained on again and again",
            f"{shares[-1]:.0%} of the last update's rows were old, and some had been used in "
            f"{times_used.max()} updates",
            {"old_share": shares[-1], "most_updates": int(times_used.max())},
            sites,
            severity="warning" if corrected else "error",
            around=True,
        )
    if passes >= _MIN_REPEATS - 1:
        yield Fault(
            "one rollout is used for several steps, with no ratio to correct for that",
            f"each row is trained on {passes} more times after the weights have moved",
            {"extra_passes": passes},
            loss_sites(facts),
            severity="warning",
        )


RULE = Rule(
    name="stale-data",
    family="Data",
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
