"""The clipped objective is wrong."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.batches import Batch
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import by_row
from upslope.doctor.analysis.sites import loss_sites
from upslope.doctor.analysis.trace import Array
from upslope.doctor.edits import expressions
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip


def check(facts: Facts) -> Result:
    batches = [
        b
        for b in facts.batches
        if b.ratios is not None and b.surrogate.clamps and b.ratios_per_row == 1
    ]
    if not batches:
        return Skip("the loss has no clipped ratio for each step", applies=False)
    surrogate = batches[0].surrogate
    clamp = surrogate.clamps[0]
    low, high = clamp.arguments.bounds
    sites = [*(op.site for op in surrogate.choices[:1]), clamp.site, *loss_sites(facts)]
    if low is not None and high is not None and not low < 1 < high:
        return Fault(
            "the clip's range is not a band around 1",
            f"the ratio is clamped to between {low:g} and {high:g}",
            {"low": low, "high": high},
            [clamp.site, *sites],
            caused_by=("ratio",),
            edits=[expressions.clip_around_one(clamp, low, high)],
        )
    if clamp.parents[0] in surrogate.scored - set(surrogate.ratios) and any(
        p.name == "mul" for p in clamp.parents[:1]
    ):
        return Fault(
            "the clamp is applied to the product, and not to the ratio",
            "its input is the ratio already multiplied by the advantage",
            {"low": low, "high": high},
            [clamp.site, *sites],
            edits=[
                expressions.clip_before_weighting(clamp, each)
                for each in clamp.parents[0].parents
                if each in surrogate.scored
            ],
        )
    ratios, advantages, factors = map(
        np.concatenate, zip(*(_rows(facts, b) for b in batches), strict=True)
    )
    above, below = ratios > (high or np.inf) + 1e-4, ratios < (low or -np.inf) - 1e-4
    pushed = (above & (advantages > 0)) | (below & (advantages < 0))
    # A dual clip rightly silences the largest ratios.
    silenced = (advantages == 0) & (
        (above & (factors < 0) & (ratios < thresholds.DUAL_CLIP[1]))
        | (below & (factors > 0) & (ratios > thresholds.DUAL_CLIP[0]))
    )
    edits = [
        expressions.weight_before_choosing(choice, product, factor)
        for choice in surrogate.choices
        for product, ours, factor in surrogate.weightings
        if ours is choice
    ]
    edits += [expressions.swap_min_and_max(op) for op in surrogate.choices[:1]]
    edits += [
        expressions.choose_the_worse(clamp, *each)
        for each in surrogate.weightings
        if not surrogate.choices
    ]
    if pushed.sum() >= thresholds.MIN_REPEATS:
        return Fault(
            "steps that are past the clip keep being pushed",
            f"{pushed.sum():,} of the {(above | below).sum():,} rows outside the range were "
            "pushed further out",
            {"pushed": int(pushed.sum()), "outside": int((above | below).sum())},
            sites,
            edits=edits,
            caused_by=("ratio", "wrong-sign", "broadcast", "old-policy-grad"),
        )
    if silenced.sum() >= thresholds.MIN_REPEATS:
        return Fault(
            "steps that moved the wrong way are never pulled back",
            f"{silenced.sum():,} rows whose advantage points back into the range got no gradient",
            {"silenced": int(silenced.sum())},
            sites,
            edits=edits,
            caused_by=("ratio", "wrong-sign", "broadcast", "old-policy-grad"),
        )
    if (above | below).sum() < thresholds.MIN_REPEATS:
        return Skip("no ratio left the clip's range")
    outside = int((above | below).sum())
    return Pass(
        f"of {outside:,} rows outside the range, the right ones got no gradient",
        {"outside": outside},
    )


def _rows(facts: Facts, batch: Batch) -> tuple[Array, Array, Array]:
    """Ratios, weights and advantages, with any wrong sign taken out. An unknown advantage is 0."""
    assert batch.ratios is not None
    audit = facts.audit
    negative = audit and audit.exact and audit.fit.negative
    advantages = batch.advantages * facts.direction * (-1 if negative else 1)
    for product, ratio, factor in batch.surrogate.weightings:
        values = factor.value
        grouped = (
            by_row(facts.graph.rows(ratio), values)
            if values is not None and factor.size == product.size
            else None
        )
        if grouped and np.array_equal(grouped[0], batch.rows) and grouped[1].shape[1] == 1:
            factors = grouped[1][:, 0] * np.sign(grouped[1][:, 0] @ advantages)
            # A mask may silence a row after the product.
            masked = (
                (advantages == 0)
                & (np.abs(batch.ratios - 1) < thresholds.INSIDE_ANY_CLIP)
                & (factors != 0)
            )
            return batch.ratios, advantages, factors * (not masked.any())
    return batch.ratios, advantages, np.zeros(len(advantages))


RULE = Rule(
    name="clip",
    family="Objective",
    tier="sampling",
    needs=(needs.ratio,),
    summary="The clipped objective is wrong",
    verified="the clip stops just the steps that have gone far enough",
    measures="Which rows get no gradient, against each row's ratio and the sign of its advantage.",
    why="PPO should stop pushing an action only once its ratio has left the range in the "
    "direction that its advantage wants. Any other pattern either lets the policy run away, or "
    "silences the steps that would bring it back.",
    fix="Use `-torch.min(ratio * advantage, ratio.clamp(1 - eps, 1 + eps) * advantage).mean()`.",
    bad="loss = -torch.max(ratio * advantage, clipped * advantage).mean()",
    good="loss = -torch.min(ratio * advantage, clipped * advantage).mean()",
    check=check,
)
