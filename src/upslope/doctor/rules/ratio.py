"""PPO's ratio is wrong, or stays 1 after the weights have moved."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis import dynamics
from upslope.doctor.analysis.copies import unsynced_copy
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.trace import Op
from upslope.doctor.edits import expressions
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.text import counted

_OTHER_POLICY = (
    *("train-mode-noise", "softmax-axis", "double-softmax", "action-mismatch", "squash"),
    *("stale-observation", "not-optimized", "stale-data", "broadcast"),
    *("recurrent-state", "policy-mismatch"),
)


def check(facts: Facts) -> Result:
    # With more ratios than dimensions for a step, there is a broadcast, and nothing to compare.
    batches = [
        b for b in facts.batches if b.ratios is not None and b.ratios_per_row <= b.actions.shape[1]
    ]
    if not batches:
        return Skip("a broadcast hides the ratio")
    sites = [op.site for pair in list(batches[0].surrogate.ratios.items())[:1] for op in pair]
    comparison = next(iter(batches[0].surrogate.ratios.values()))
    sites += [side.site for side in comparison.parents[::-1]]
    ratio = next(iter(batches[0].surrogate.ratios))
    edits = [expressions.ratio_from_logs(ratio, comparison), expressions.swap_operands(comparison)]
    if fault := _against_an_unsynced_copy(facts, comparison):
        return fault
    moved = [
        each
        for each in dynamics.revisits(facts)
        if np.abs(each.log_prob_changes).max() > thresholds.PROBABILITY_TOLERANCE
    ]
    later = np.concatenate([[], *(b.ratios[~b.fresh] for b in batches if b.ratios is not None)])
    if (
        len(later) > thresholds.MIN_LATER_RATIOS
        and np.abs(later - 1).max() < thresholds.ROUNDING
        and (moved or _single_epoch(facts))
    ):
        return Fault(
            "the ratio stays 1, so nothing is ever clipped",
            f"it is 1 for all {len(later):,} rows that were trained on after the weights had moved",
            {"rows": len(later)},
            sites,
            caused_by=("old-policy-grad",),
        )
    misses = [miss for each in moved[:40] if (miss := _miss(each)) is not None]
    if misses and np.median(misses) > thresholds.RATIO_MISS:
        miss = float(min(np.median(misses), 99))
        return Fault(
            "the ratio is not the new probability over the old",
            f"as the weights move, its change misses that of the probability by {miss:.0%}",
            {"relative_miss": miss},
            sites,
            edits=edits,
            caused_by=_OTHER_POLICY,
        )
    fresh = np.concatenate([b.ratios[b.fresh] for b in batches if b.ratios is not None])
    share = thresholds.DISAGREEING_IN_A_RACE if facts.weights_race else thresholds.DISAGREEING
    off = np.abs(fresh - 1) > thresholds.PROBABILITY_TOLERANCE
    if len(fresh) >= thresholds.MIN_ROWS and off.mean() > share:
        gap = float(np.median(np.abs(fresh[off] - 1)))
        same = [
            facts.graph.states[b.rows[b.fresh]]
            == facts.graph.states[facts.steps.rows[b.steps[b.fresh]]]
            for b in batches
        ]
        return Fault(
            "the ratio is not 1 before the weights have changed",
            f"for {off.mean():.0%} of such rows it is off, typically by {gap:.2g}",
            {"share": float(off.mean()), "typical_gap": gap},
            sites,
            severity="error" if np.concatenate(same).all() else "warning",
            fix="Compute the old and the new log-probability from the same input, action and "
            "distribution, and keep them in the same order.",
            edits=edits[:1],
            caused_by=_OTHER_POLICY,
        )
    if batches[0].ratios_per_row > 1:
        return Fault(
            "each dimension of the action has a ratio of its own",
            f"there are {batches[0].ratios_per_row} ratios for each step",
            {"ratios_per_step": batches[0].ratios_per_row},
            sites,
            severity="warning",
        )
    if len(fresh) < thresholds.MIN_ROWS:
        return Skip("too few rows were trained on under the weights that acted")
    follows = f", and then follows the probability in {len(misses)} passes" if misses else ""
    return Pass(
        f"the ratio is 1 for {(~off).sum():,} rows under the weights that acted{follows}",
        {"rows": int((~off).sum()), "later_passes": len(misses)},
    )


def _against_an_unsynced_copy(facts: Facts, comparison: Op) -> Fault | None:
    copy = unsynced_copy(facts)
    if copy is None or facts.trace.has_actors:
        return None
    firsts = [update.batches[0] for update in facts.updates if update.batches][1:]
    gaps = np.abs(np.concatenate([[], *(b.ratios for b in firsts if b.ratios is not None)]) - 1)
    in_ratio = copy.acts or any(side.layers & copy.heads for side in comparison.parents)
    if not in_ratio or (gaps > thresholds.PROBABILITY_TOLERANCE).sum() < thresholds.MIN_ROWS:
        return None
    return Fault(
        "the ratio's old policy is a copy that never gets the trained weights",
        f"it stayed the same through {counted(copy.updates, 'update')}, so later ones start with "
        f"ratios that are typically {np.median(gaps):.2g} away from 1",
        {"updates": copy.updates, "typical_gap": float(np.median(gaps))},
        copy.sites,
        fix="After each update, call `old_policy.load_state_dict(policy.state_dict())`.",
        around=True,
        caused_by=("not-optimized",),
    )


def _miss(revisit: dynamics.Revisit) -> float | None:
    """Judged on the rows that have not moved so far as to overflow."""
    changes = revisit.log_prob_changes
    sane = (np.abs(changes) < 5) & np.isfinite(revisit.ratios / revisit.earlier_ratios)
    gaps = np.abs(np.log(np.abs(revisit.ratios / revisit.earlier_ratios)) - changes)
    return float(np.median((gaps / (np.abs(changes) + 1e-4))[sane])) if sane.any() else None


def _single_epoch(facts: Facts) -> bool:
    """With no row seen twice, only the weights can show that the policy moved within a round."""
    versions = {facts.version(batch.backward.time) for batch in facts.updates[0].batches}
    return len(versions) > 1 and next(dynamics.revisits(facts), None) is None


RULE = Rule(
    name="ratio",
    family="Objective",
    tier="sampling",
    needs=(needs.ratio,),
    summary="PPO's ratio is wrong, or stays 1 after the weights have moved",
    verified="the ratio is the new probability over the old",
    measures="That the ratio is 1 while the weights are still those that acted, and that it then "
    "changes by the same factor as the action's probability.",
    why="The ratio tells the clip how far the policy has moved from the one that collected the "
    "data. If it is built wrongly, or its old side is recomputed with the current weights, the "
    "clip holds nothing back or holds back the wrong steps.",
    fix="Store each action's log-probability, summed over its dimensions, when you act. The ratio "
    "is `exp(new - old)`.",
    bad="ratio = new_log_probs / old_log_probs",
    good="ratio = torch.exp(new_log_probs - old_log_probs)",
    check=check,
)
