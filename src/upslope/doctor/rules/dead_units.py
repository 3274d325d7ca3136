"""Dead units or a bottleneck leave the policy blind to the state."""

from collections import defaultdict

import numpy as np

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import by_row
from upslope.doctor.analysis.trace import Op, unpacked
from upslope.doctor.rules.rule import Fault, Results, Rule, Skip

_MIN_STATES = 8


def check(facts: Facts) -> Results:
    graph = facts.graph
    body = graph.body(facts.policy & facts.trained or facts.policy)
    layers: dict[frozenset[int], list[Op]] = defaultdict(list)
    for op in graph.on(body, "relu"):
        layers[op.layers].append(op)
    distinct = len(np.unique(graph.states[facts.steps.rows]))
    if distinct < _MIN_STATES:
        yield Skip("too few distinct states were seen")
        return
    for behind, calls in layers.items():
        # The last third of the run: a unit that wakes up later does no harm.
        masks = [unpacked(op.details["alive"]) for op in calls if "alive" in op.details]
        masks = [mask for mask in masks if mask.shape == masks[0].shape]
        late, early = (
            np.any(part, axis=0)
            for part in (masks[len(masks) * 2 // 3 :], masks[: len(masks) // 10 + 1])
        )
        last = bool(behind & facts.policy)
        if len(masks) >= _MIN_STATES and (
            not late.all() if last else late.sum() <= 1 or late.mean() < 0.05
        ):
            where = "on the policy's outputs" if last else f"after a layer of {late.size} units"
            built = graph.calls[min(behind)][0].origin
            yield Fault(
                "the policy is blind to the state"
                if not late.any()
                else "dead units block most of what the policy reads",
                f"the ReLU {where} is zero in every state for {(~late).sum()} of its {late.size} "
                "units",
                {"dead": int((~late).sum()), "units": late.size},
                [calls[0].origin, built],
                severity="warning",
                caused_by=("step-too-large", "unscaled-input") if early.sum() > late.sum() else (),
            )
    for head in facts.policy & facts.trained:
        calls = graph.calls[head]
        version = facts.version(calls[len(calls) * 2 // 3].time)
        recent = [call for call in calls if facts.version(call.time) == version][:200]
        parts = [by_row(graph.rows(call), call.value) for call in recent if call.value is not None]
        known = [part for part in parts if part]
        if not known or version < 2:
            continue
        rows, outputs = map(np.concatenate, zip(*known, strict=True))
        states = len(np.unique(graph.states[rows]))
        if states >= _MIN_STATES and np.ptp(outputs, axis=0).max() < 1e-7:
            yield Fault(
                "the policy is blind to the state",
                f"it gives the same output for {states} different states",
                {"states": states},
                [calls[0].origin, calls[0].site],
                severity="warning",
                caused_by=("step-too-large", "unscaled-input"),
                around=True,
            )
    for layer in sorted(body - facts.policy):
        call = graph.calls[layer][0]
        if call.name == "linear" and call.shape[-1] == 1:
            yield Fault(
                "all that the policy reads passes through a single unit",
                "a hidden layer has a width of 1",
                {"units": 1},
                [call.origin],
                severity="warning",
            )


RULE = Rule(
    name="dead-units",
    family="Numerics",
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
