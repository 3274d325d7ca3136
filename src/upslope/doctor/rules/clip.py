"""PPO's clipped objective is wrong.

For a ratio r of the new probability to the old, and an advantage A, the objective should be

    min(r A, clip(r, low, high) A)

Its gradient at r is 0 where r > high and A > 0, or where r < low and A < 0. Everywhere else it is
A. The check first reads the clamp's range and its input. It then compares the gradient that each
row's ratio really got with that pattern. A *row* is one step in one batch, and a `Surrogate` lists
the ops of the policy's loss: its ratios, its clamps, and its `weightings` by the advantage.
"""

from typing import NamedTuple

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.batches import LossBatch
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import by_row
from upslope.doctor.analysis.sites import loss_sites, sites_of
from upslope.doctor.analysis.surrogate import Surrogate
from upslope.doctor.analysis.trace import Array, Site
from upslope.doctor.edits.edit import Edits
from upslope.doctor.edits.surrogate import (
    add_minimum,
    clip_around_one,
    clip_before_weighting,
    swap_min_and_max,
    weight_before_choosing,
)
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip

_MARGIN = 1e-4
"""A ratio must be this far past a bound to count as outside, and not as rounded."""
_CAUSES = ("ratio", "wrong-sign", "broadcast", "old-policy-grad")


class _Rows(NamedTuple):
    """The rows of all the batches. Each array is `[row]`."""

    ratios: Array
    gradients: Array
    """The objective's gradient at the ratio: the advantage, or 0 where the clip stopped it."""
    advantages: Array
    """What the ratio was multiplied by, or 0 where that is not known."""


def check(facts: Facts) -> Result:
    """Check the clamp itself, and then which rows it stops."""
    batches = []
    for batch in facts.batches:
        if batch.ratios is not None and batch.surrogate.clamps and batch.ratios_per_row == 1:
            batches.append(batch)
    if not batches:
        return Skip("the loss has no clipped ratio for each step", applies=False)
    surrogate = batches[0].surrogate
    if fault := _find_misplaced_range(facts, surrogate) or _find_clamped_product(facts, surrogate):
        return fault
    return _check_stopped_rows(facts, surrogate, _read_rows(facts, batches))


def _find_misplaced_range(facts: Facts, surrogate: Surrogate) -> Fault | None:
    """Return a fault if the clamp has two bounds, and 1 does not lie between them."""
    clamp = surrogate.clamps[0]
    low, high = clamp.arguments.bounds
    if low is None or high is None or low < 1 < high:
        return None
    return Fault(
        message="the clip's range is not a band around 1",
        measured=f"the ratio is clamped to between {low:g} and {high:g}",
        evidence={"low": low, "high": high},
        sites=[clamp.site, *_locate_objective(facts, surrogate)],
        caused_by=("ratio",),
        edits=[clip_around_one(clamp, low, high)],
    )


def _find_clamped_product(facts: Facts, surrogate: Surrogate) -> Fault | None:
    """Return a fault if the script clamps `ratio * advantages`, where it should clamp the ratio.

    `surrogate` lists the torch calls that make up the policy's loss.
    """
    clamp = surrogate.clamps[0]
    clamped = clamp.parents[0]
    holds_log_prob = clamped in surrogate.scored
    # A product is not always ratio × advantage. If it is listed among the ratios, it is the ratio
    # itself, and clamping it is right.
    if clamped.name != "mul" or not holds_log_prob or clamped in surrogate.ratios:
        return None
    edits = []
    for factor in clamped.parents:
        if factor in surrogate.scored:  # A log-probability goes into it, so it is the ratio.
            edits.append(clip_before_weighting(clamp, factor))
    low, high = clamp.arguments.bounds
    return Fault(
        message="the clamp is applied to the product, and not to the ratio",
        measured="its input is the ratio already multiplied by the advantage",
        evidence={"low": low, "high": high},
        sites=[clamp.site, *_locate_objective(facts, surrogate)],
        edits=edits,
    )


def _check_stopped_rows(facts: Facts, surrogate: Surrogate, rows: _Rows) -> Result:
    """Check that rows outside the range get a gradient just where it points back inside.

    A row is one step in one batch. Once its ratio is past a bound, PPO should not push it further
    out, but should still pull it back if its advantage points the other way. Each of these two
    requirements has a fault of its own here.
    """
    low, high = surrogate.clamps[0].arguments.bounds
    is_above = rows.ratios > (high or np.inf) + _MARGIN
    is_below = rows.ratios < (low or -np.inf) - _MARGIN
    outside = int((is_above | is_below).sum())

    is_pushed_out = (is_above & (rows.gradients > 0)) | (is_below & (rows.gradients < 0))
    pushed = int(is_pushed_out.sum())
    if pushed >= thresholds.MIN_REPEATS:
        return Fault(
            message="steps that are past the clip keep being pushed",
            measured=f"{pushed:,} of the {outside:,} rows outside the range were pushed "
            "further out",
            evidence={"pushed": pushed, "outside": outside},
            sites=_locate_objective(facts, surrogate),
            edits=_offer_edits(surrogate),
            caused_by=_CAUSES,
        )

    # Dual-clip PPO has a second, wider range, outside which a row rightly gets no gradient.
    dual_low, dual_high = thresholds.DUAL_CLIP
    should_fall = is_above & (rows.advantages < 0) & (rows.ratios < dual_high)
    should_rise = is_below & (rows.advantages > 0) & (rows.ratios > dual_low)
    silenced = int(((should_fall | should_rise) & (rows.gradients == 0)).sum())
    if silenced >= thresholds.MIN_REPEATS:
        return Fault(
            message="steps that moved the wrong way are never pulled back",
            measured=f"{silenced:,} rows whose advantage points back into the range got no "
            "gradient",
            evidence={"silenced": silenced},
            sites=_locate_objective(facts, surrogate),
            edits=_offer_edits(surrogate),
            caused_by=_CAUSES,
        )

    if outside < thresholds.MIN_REPEATS:
        return Skip("no ratio left the clip's range")
    return Pass(
        measured=f"of {outside:,} rows outside the range, the right ones got no gradient",
        evidence={"outside": outside},
    )


def _read_rows(facts: Facts, batches: list[LossBatch]) -> _Rows:
    """Gather the ratios, their gradients and the advantages of all the batches into flat arrays.

    If the whole loss has the wrong sign, the gradients are negated here. `wrong-sign` reports that
    mistake, and the clip can then be judged apart from it.
    """
    sign = facts.direction  # 1 if the weights move down the loss's gradient, and -1 if up it.
    if facts.audit and facts.audit.exact and facts.audit.fit.negative:
        sign = -sign  # The advantages in the loss fall as the returns rise.
    ratios = []
    gradients = []
    advantages = []
    for batch in batches:
        assert batch.ratios is not None
        batch_gradients = batch.advantages * sign  # These were measured as gradients at the ratio.
        ratios.append(batch.ratios)
        gradients.append(batch_gradients)
        advantages.append(_read_advantages(facts, batch, batch_gradients))
    return _Rows(np.concatenate(ratios), np.concatenate(gradients), np.concatenate(advantages))


def _read_advantages(facts: Facts, batch: LossBatch, gradients: Array) -> Array:
    """Return each row's advantage, signed to agree with the gradients, or zeros if unknown."""
    assert batch.ratios is not None
    unknown = np.zeros(len(gradients))
    factors = _find_ratio_factors(facts, batch)
    if factors is None:
        return unknown
    advantages: Array = factors * np.sign(factors @ gradients)

    # With `ratio * advantages * mask`, the ratio's own factor is not the whole weight, and a masked
    # step would look as if it had been clipped. A mask shows as a step that gets no gradient
    # although its ratio is too near 1 for any clip.
    is_unclipped = np.abs(batch.ratios - 1) < thresholds.INSIDE_ANY_CLIP
    is_masked = is_unclipped & (gradients == 0) & (advantages != 0)
    if is_masked.any():
        return unknown
    return advantages


def _find_ratio_factors(facts: Facts, batch: LossBatch) -> Array | None:
    """Return the number that each row's ratio was multiplied by, `[row]`, if that was recorded."""
    for product, ratio, factor in batch.surrogate.weightings:
        if factor.value is None or factor.size != product.size:
            continue
        grouped = by_row(facts.graph.rows(ratio), factor.value)
        if not grouped:
            continue
        rows, values = grouped  # [row] and [row, number in that row].
        if np.array_equal(rows, batch.rows) and values.shape[1] == 1:
            return values[:, 0]
    return None


def _locate_objective(facts: Facts, surrogate: Surrogate) -> list[Site | None]:
    """List the lines of any minimum or maximum, of the clamp, and of the loss."""
    return [*sites_of(surrogate.min_max_ops[:1]), surrogate.clamps[0].site, *loss_sites(facts)]


def _offer_edits(surrogate: Surrogate) -> list[Edits]:
    """Offer the edits that could turn the objective into the minimum of its two products."""
    edits = []
    if not surrogate.min_max_ops:  # No minimum or maximum is taken at all.
        clamp = surrogate.clamps[0]
        for product, ratio, advantages in surrogate.weightings:
            edits.append(add_minimum(clamp, product, ratio, advantages))
        return edits

    for min_or_max in surrogate.min_max_ops:
        for product, ratio, advantages in surrogate.weightings:
            if ratio is min_or_max:  # As in `min(ratio, clipped) * advantages`.
                edits.append(weight_before_choosing(min_or_max, product, advantages))
    edits.append(swap_min_and_max(surrogate.min_max_ops[0]))
    return edits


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
