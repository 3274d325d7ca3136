"""A tanh saturates, or its log-probability is wrong."""

from collections import defaultdict

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis import dynamics, probabilities
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.trace import Array, Op, Site
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip


def check(facts: Facts) -> Result:
    worst: tuple[float, Op] | None = None
    for ops in _by_update(facts):
        share = float(np.mean(np.concatenate([saturated for _, saturated in ops])))
        if sum(len(saturated) for _, saturated in ops) >= thresholds.MIN_STEPS and (
            worst is None or share > worst[0]
        ):
            worst = share, ops[0][0]
    if worst and worst[0] > thresholds.SATURATED:
        share, op = worst
        return Fault(
            "the tanh is saturated, so the actions pile up at their bounds",
            f"in one rollout, {share:.0%} of its outputs were beyond ±{thresholds.FLAT_TANH}",
            {"saturated": share},
            [op.parents[0].site if op.name == "sample" else op.origin, op.site],
            severity="warning",
            caused_by=("unscaled-input",),
        )
    scored, samples = dynamics.scored_actions(facts), facts.sampled.samples
    pairs = [
        (action, samples[row][0])
        for step, action in scored.items()
        if (row := facts.steps[step].row) in samples
    ]
    pairs = [
        (action, sample)
        for action, sample in pairs
        if action.size == sample.action.size and action.dtype.kind == "f"
    ]
    if len(pairs) >= thresholds.MIN_STEPS:
        ours, raw = (
            np.array([action for action, _ in pairs]),
            np.array([s.action for _, s in pairs]),
        )
        scales = ours / np.tanh(raw)
        if (
            np.nanmax(np.abs(scales / np.nanmedian(scales, axis=0) - 1)) < thresholds.RECOMPUTED
            and np.abs(ours - raw).max() > 10 * thresholds.RECOMPUTED
        ):
            return Fault(
                "the squashed action is scored under the distribution of the raw sample",
                f"in all {len(pairs):,} steps, the action that the loss scores is the tanh of the "
                "sample",
                {"steps": len(pairs)},
                [facts.batches[0].scores[0].op.site, pairs[0][1].op.site],
                around=True,
            )

    for batch in facts.batches[:1]:
        if (
            batch.ratios is not None
            and batch.actions.dtype.kind == "f"
            and batch.fresh.sum() >= thresholds.MIN_ROWS
        ):
            slopes = np.log(1 - np.tanh(batch.actions) ** 2 + 1e-6).sum(axis=1)[batch.fresh]
            gaps = np.abs(np.log(batch.ratios[batch.fresh]))
            if np.median(np.abs(gaps / -slopes - 1)) < thresholds.TANH_CORRECTION_MISS:
                return Fault(
                    "only one side of the ratio is corrected for the tanh",
                    "before any weight has changed, the log-ratio equals the correction itself",
                    {"typical_log_ratio": float(np.median(gaps))},
                    [op.site for op in batch.surrogate.ratios],
                    fix="Subtract `log(1 - tanh(raw) ** 2)` on both sides, or on neither.",
                )
    if worst is None:
        return Skip("no tanh was seen on the way to an action", applies=False)
    return Pass(f"at most {worst[0]:.0%} of a rollout's outputs were flat", {"saturated": worst[0]})


def _by_update(facts: Facts) -> list[list[tuple[Op, Array]]]:
    """Each tanh on a mean or a sample, with which of its outputs are flat."""
    groups: dict[tuple[int, Site | None], list[tuple[Op, Array]]] = defaultdict(list)
    drawn = {sample.op for samples in facts.sampled.samples.values() for sample in samples}
    for op in facts.graph.named.get("tanh", []) + facts.graph.named.get("sample", []):
        values = op.value
        if op.name == "sample":
            held = probabilities.parameters(op)
            is_squashed = op.distribution and "TanhTransform" in op.distribution.transforms
            if not is_squashed or "loc" not in held:
                continue
            values = np.tanh(np.abs(held["loc"]) + 0.67 * held.get("scale", 0))
        elif not (op.layers & facts.policy or op.parents[0] in drawn):
            continue
        if values is not None:
            groups[facts.version(op.time), op.site].append(
                (op, np.abs(values).ravel() > thresholds.FLAT_TANH)
            )
    return list(groups.values())


RULE = Rule(
    name="squash",
    family="Numerics",
    tier="sampling",
    needs=(needs.policy,),
    summary="A tanh saturates, or its log-probability is wrong",
    verified="no tanh on the way to an action is saturated",
    measures="How many outputs of each tanh after the policy lie at ±1, and whether a squashed "
    "action is scored as if it were the raw sample.",
    why="Far from zero a tanh is flat. Actions pile up at their bounds, the gradient through it "
    "vanishes, and in float32 it cannot be inverted: from 9 upward it is exactly 1, whose inverse "
    "is infinite. The log-probability then turns to NaN.",
    fix="Store the sample from before the tanh and score that. Bound the log-deviation, and start "
    "the last layer small. For an angle that wraps, use a von Mises distribution.",
    bad="log_prob = normal.log_prob(torch.atanh(action))",
    good="raw = normal.sample()\nlog_prob, action = normal.log_prob(raw), torch.tanh(raw)",
    check=check,
)
