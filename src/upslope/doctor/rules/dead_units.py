"""Dead units or a bottleneck leave the policy blind to the state."""

from collections import defaultdict

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import SOFTMAXES, by_row
from upslope.doctor.analysis.trace import Op, unpacked
from upslope.doctor.edits import network
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip


def check(facts: Facts) -> Result:
    graph = facts.graph
    body = graph.body(facts.learning)
    layers: dict[frozenset[int], list[Op]] = defaultdict(list)
    for op in graph.on(body, "relu"):
        layers[op.layers].append(op)
    distinct = len(
        np.unique(graph.states[facts.steps.rows] if facts.policy and facts.steps else graph.states)
    )
    if fault := _relu_on_logits(facts):
        return fault
    if distinct < thresholds.MIN_STATES:
        return Skip("too few distinct states were seen")
    for behind, calls in layers.items():
        # The last third of the run: a unit that wakes up later does no harm.
        masks = [unpacked(op.alive_units) for op in calls if op.alive_units]
        masks = [mask for mask in masks if mask.shape == masks[0].shape]
        late, early = (
            np.any(part, axis=0)
            for part in (masks[len(masks) * 2 // 3 :], masks[: len(masks) // 10 + 1])
        )
        last = bool(behind & facts.policy)
        if len(masks) >= thresholds.MIN_STATES and (
            not late.all() if last else late.sum() <= 1 or late.mean() < thresholds.DEAD_LAYER
        ):
            where = "on the policy's outputs" if last else f"after a layer of {late.size} units"
            built = graph.calls[min(behind)][0].origin
            return Fault(
                "the policy is blind to the state"
                if not late.any()
                else "dead units block most of what the policy reads",
                f"the ReLU {where} is zero in every state for {(~late).sum()} of its {late.size} "
                "units",
                {"dead": int((~late).sum()), "units": late.size},
                [calls[0].origin, built] if early.any() else [built, calls[0].origin],
                severity="warning",
                around=not early.any(),
                edits=[network.remove_layers(calls)] * last,
                caused_by=("step-too-large", "unscaled-input") if early.sum() > late.sum() else (),
            )
    varied = 0
    for head in facts.learning:
        calls = graph.calls[head]
        version = facts.version(calls[len(calls) * 2 // 3].time)
        recent = [call for call in calls if facts.version(call.time) == version][:200]
        parts = [by_row(graph.rows(call), call.value) for call in recent if call.value is not None]
        known = [part for part in parts if part]
        if not known:
            continue
        rows, outputs = map(np.concatenate, zip(*known, strict=True))
        states = len(np.unique(graph.states[rows]))
        if np.ptp(outputs, axis=0).max() >= thresholds.CONSTANT_OUTPUT:
            varied = max(varied, states)
        elif states >= thresholds.MIN_STATES and version >= 2:
            return Fault(
                "the policy is blind to the state",
                f"it gives the same output for {states} different states",
                {"states": states},
                [calls[0].origin, calls[0].site],
                severity="warning",
                caused_by=("step-too-large", "unscaled-input"),
                around=True,
            )
    for layer in sorted(body - facts.policy - facts.learning):
        call = graph.calls[layer][0]
        if call.name == "linear" and call.shape[-1] == 1:
            return Fault(
                "all that the policy reads passes through a single unit",
                "a hidden layer has a width of 1",
                {"units": 1},
                [call.origin],
                severity="warning",
            )
    if not varied:
        return Skip("too few distinct states were seen under one set of weights")
    return Pass(
        f"the output varies over {varied:,} states, and no layer is dead", {"states": varied}
    )


def _relu_on_logits(facts: Facts) -> Fault | None:
    """A ReLU on a deviation or a concentration keeps it positive, and is not meant here."""
    entering = (op.parents[0] for op in facts.graph.on(facts.policy, *SOFTMAXES))
    relus = [op for op in entering if op.name == "relu" and op.value is not None][:2000]
    logits = np.concatenate([[], *(np.ravel(np.asarray(op.value)) for op in relus)])
    share = float((logits == 0).mean()) if len(logits) >= thresholds.MIN_STEPS else 0
    if share < thresholds.CUT_LOGITS:
        return None
    return Fault(
        "a ReLU on the logits cuts off their gradient",
        f"it turns {share:.0%} of {len(logits):,} logits into zero",
        {"zeroed": share, "logits": len(logits)},
        [relus[0].origin, relus[0].site],
        severity="warning",
        fix="Remove the ReLU after the last layer. Logits may be negative.",
        edits=[network.remove_layers(relus)],
    )


RULE = Rule(
    name="dead-units",
    family="Numerics",
    tier="progress",
    needs=(needs.learner,),
    summary="Dead units or a bottleneck leave the policy blind to the state",
    verified="the policy's output depends on the state",
    measures="Which units of each ReLU in the policy are ever above zero during a rollout, and "
    "whether different states get different outputs.",
    why="A ReLU that is zero for every state passes no signal forward and no gradient back, so it "
    "stays dead. A narrow layer can die whole, and a ReLU on the outputs kills actions. The "
    "policy then does the same in every state.",
    fix="Use two or three wide layers, with tanh or ReLU between them and nothing after the last.",
    bad="logits = F.relu(self.last(hidden))",
    good="logits = self.last(hidden)",
    check=check,
)
